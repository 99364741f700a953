"""Build wheels, and real virtual environments to put them in, with no network."""

import ast
import base64
import compileall
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
import venv
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_ANSWER = "\nanswer: "


def build_wheel(
    folder: Path,
    name: str,
    version: str = "1.0",
    files: Mapping[str, str] | None = None,
    *,
    requires: Iterable[str] = (),
    extras: Iterable[str] = (),
    info: Mapping[str, str] | None = None,
) -> Path:
    """Write a wheel into `folder`, and return its path.

    `files` is by default one package with a `VERSION`. `info` adds files to the `.dist-info`.
    """
    module = re.sub(r"[-_.]+", "_", name).lower()
    stem = f"{module}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Provides-Extra: {each}" for each in extras]
    fields += [f"Requires-Dist: {each}" for each in requires]
    metadata = {
        "METADATA": "\n".join(fields) + "\n\nVersion: 0 is only a line of the description.\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **(info or {}),
    }
    code = {f"{module}/__init__.py": f"VERSION = {version!r}\n"} if files is None else files
    contents = {**code, **{f"{stem}.dist-info/{path}": text for path, text in metadata.items()}}
    record = f"{stem}.dist-info/RECORD"
    rows = [_record_row(path, text.encode()) for path, text in contents.items()]
    contents[record] = "".join([*rows, f"{record},,\n"])
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in contents.items():
            archive.writestr(path, text)
    return wheel


def write_files(folder: Path, files: Mapping[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), "utf-8")
    return folder


def copy_packages(folder: Path, *names: str) -> Path:
    """Copy packages of this interpreter into `folder`, so that others can use and not harm them."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{name} is not installed, so it can't be copied.", name=name)
        if spec.submodule_search_locations:
            shutil.copytree(Path(spec.origin).parent, folder / name)
        else:
            shutil.copy(spec.origin, folder)
    compileall.compile_dir(folder, quiet=2)
    return folder


class Environment:
    """A new virtual environment without pip, which also imports from the folders `shared`.

    Attributes:
        python: Its interpreter.
        site: Its site-packages.
        work: The working folder of what runs in it.
        wheels: The only place in which its installers look, unless a test gives an index.
        variables: The environment variables of what runs in it.
    """

    def __init__(self, folder: Path, *shared: Path) -> None:
        self.prefix = folder / "env"
        self.work = folder / "work"
        self.wheels = folder / "wheels"
        venv.create(self.prefix, symlinks=os.name != "nt")
        self.work.mkdir()
        self.wheels.mkdir()
        self.python = self.prefix / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        (self.site,) = self.prefix.glob("[Ll]ib/**/site-packages")
        (self.site / "shared.pth").write_text("".join(f"{each}\n" for each in shared))
        foreign = ("PIP_", "PYPI_", "PYTHON", "UV_", "VIRTUAL_ENV", "CONDA")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_FIND_LINKS": self.wheels.as_uri(),
            "PIP_INDEX_URL": self.wheels.as_uri(),
            "PIP_NO_CACHE_DIR": "1",
            "PYTHONUTF8": "1",
            "UV_CACHE_DIR": str(folder / "cache"),
            "UV_DEFAULT_INDEX": self.wheels.as_uri(),
            "UV_FIND_LINKS": self.wheels.as_uri(),
            "UV_NO_CONFIG": "1",
        }

    def add(self, name: str, *details: Any, **options: Any) -> Path:
        """Unpack a new wheel here, as an installer would, and return its `.dist-info`."""
        wheel = build_wheel(self.wheels.with_name("unpacked"), name, *details, **options)
        shutil.unpack_archive(wheel, self.site, "zip")
        return self.site / wheel.name.replace("-py3-none-any.whl", ".dist-info")

    def offer(self, name: str, *details: Any, **options: Any) -> Path:
        """Build a wheel where installers will find it."""
        return build_wheel(self.wheels, name, *details, **options)

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(each) for each in (self.python, *arguments)]
        return subprocess.run(
            command, cwd=self.work, env=self.variables, capture_output=True, encoding="utf-8"
        )

    def evaluate(self, *pieces: str) -> Any:
        """Run code in a new process, and return the literal that its last expression gives."""
        *statements, last = ast.parse("\n".join(map(textwrap.dedent, pieces))).body
        answer = f"print({_ANSWER!r} + repr(({ast.unparse(last)})))"
        done = self.run("-c", "\n".join([*map(ast.unparse, statements), answer]))
        if done.returncode:
            raise RuntimeError(f"The child ended with status {done.returncode}:\n{done.stderr}")
        return ast.literal_eval(done.stdout.rpartition(_ANSWER)[2])


def _record_row(path: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(data)}\n"
