"""A real Ray that stays on loopback, of one node or two; and a Tune trial that needs no Ray."""

import contextlib
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

_NODE: dict[str, Any] = {
    "include_dashboard": False,
    "num_gpus": 0,
    "object_store_memory": 100 * 2**20,
}


def loopback_settings(home: Path) -> dict[str, str]:
    """Return the environment in which Ray and S3 clients contact no other machine.

    Set it before Ray is imported. `home` becomes the home folder, and gets one file.
    """
    # Without this file, Ray asks three metadata addresses which cloud it is on.
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Which would move with the home folder.
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this stops Ray from finding its own address by way of a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }


@contextlib.contextmanager
def local_ray(*, cpus: int = 4, quiet: bool = False) -> Iterator[Path]:
    """Run a Ray of one node, connect this process to it, and yield its workers' temp folder."""
    with _private_ray() as (ray, folder):
        try:
            ray.init("local", num_cpus=cpus, log_to_driver=not quiet, **_NODE)
            yield folder
        finally:
            ray.shutdown()


@contextlib.contextmanager
def two_nodes(*, cpus: int = 1) -> Iterator[Path]:
    """As `local_ray`, for a cluster of two nodes on this machine, with `cpus` each."""
    with _private_ray() as (ray, folder):
        from ray.cluster_utils import Cluster

        cluster: Any = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=cpus, **_NODE)
            ray.init(cluster.address)
            yield folder
        finally:
            ray.shutdown()
            cluster.shutdown()


class StubTrial:
    """Stands in for Tune's session behind `ray.tune.report` and `ray.tune.get_checkpoint`.

    Attributes:
        reports: The metrics of each report, over all attempts.
        folders: For each report, the stored copy of its checkpoint, or None.
        checkpoint: What the next attempt starts from.
    """

    def __init__(self, storage: Path) -> None:
        self.reports: list[dict[str, Any]] = []
        self.folders: list[Path | None] = []
        self.checkpoint: Any = None
        self._storage = storage

    @contextlib.contextmanager
    def attempt(self, *, stop_after: int | None = None) -> Iterator[None]:
        """Run the block as the trial, and stop it as Tune does, inside its Nth report."""
        from ray.tune import Checkpoint

        last = None if stop_after is None else len(self.reports) + stop_after

        def report(metrics: dict[str, Any], checkpoint: Any = None) -> None:
            folder = None
            if checkpoint is not None:
                folder = shutil.copytree(checkpoint.path, self._storage / str(len(self.reports)))
                self.checkpoint = session.loaded_checkpoint = Checkpoint.from_directory(folder)
            self.reports.append(metrics)
            self.folders.append(folder)
            if len(self.reports) == last:
                sys.exit(0)

        session = SimpleNamespace(world_rank=None, loaded_checkpoint=self.checkpoint, report=report)
        with (
            mock.patch("ray.train._internal.session._session", session),
            contextlib.suppress(SystemExit),
        ):
            yield


@contextlib.contextmanager
def _private_ray() -> Iterator[tuple[Any, Path]]:
    # Not under pytest's folder, whose name is too long for the path of a socket.
    tempfile.gettempdir()  # So that this process settles on its temp folder before that changes.
    with tempfile.TemporaryDirectory("", "ray", "/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name, "tmp")
        folder.mkdir()
        # With this process's path, the workers can import test modules.
        own = {"RAY_TMPDIR": name, "TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
        with mock.patch.dict(os.environ, loopback_settings(Path(name, "home")) | own):
            import ray

            # Ray reads that setting on import, which may be long past.
            with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                yield ray, folder
