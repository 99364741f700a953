"""`StoreServer`: what the servers that play an object store on loopback have in common."""

import abc
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, TypeVar
from unittest import mock

MISSING_SERVER = "which docs/contributing.md says how to install"

_Self = TypeVar("_Self", bound="StoreServer")


class StoreServer(abc.ABC):
    """Runs a server while its `with` block lasts, and points this process's clients at it.

    Attributes:
        program: What must be on the PATH.
        scheme: How the URLs of its buckets start.
        port: Where it listens on 127.0.0.1.
    """

    program: ClassVar[str]
    scheme: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    @classmethod
    def is_installed(cls) -> bool:
        return shutil.which(cls.program) is not None

    def __enter__(self: _Self) -> _Self:
        with contextlib.ExitStack() as stack:
            settings = self._settings() | {"no_proxy": "127.0.0.1,localhost"}
            stack.enter_context(mock.patch.dict(os.environ, settings))
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            command = [self.program, *self._arguments()]
            self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            deadline = time.monotonic() + 60
            while not self._is_ready():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{self.program} did not start.")
                time.sleep(0.05)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    def new_bucket(self) -> str:
        """Create an empty bucket, and return its URL."""
        name = uuid.uuid4().hex
        self._create(name)
        return f"{self.scheme}://{name}"

    def freeze(self) -> None:
        """Stop the server's process. The kernel still accepts its connections."""
        self._process.send_signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def thawing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @abc.abstractmethod
    def _settings(self) -> dict[str, str]:
        """Return the environment variables for the server and its clients."""

    @abc.abstractmethod
    def _arguments(self) -> list[str]: ...

    @abc.abstractmethod
    def _create(self, bucket: str) -> None: ...
