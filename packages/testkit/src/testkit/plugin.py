"""The pytest plugin: shared fixtures, markers, the rules for skips, and seeded property tests."""

import gc
import importlib.util
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from testkit import heap
from testkit.azure import AzureServer
from testkit.gcs import GcsServer
from testkit.kill import Child
from testkit.preloaded import Preloader
from testkit.s3 import S3Server
from testkit.server import MISSING_SERVER, StoreServer
from testkit.web import WebServer

_IMPORT_SKIP = "could not import"  # How the reason of `pytest.importorskip` starts.
_NOT_SIMULATED = "The simulation lacks"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device", choices=["cpu", "cuda", "simulated"], default="cpu", help="where the tests run"
    )
    parser.addoption("--huge", action="store_true", help="also run the tests marked huge")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda: needs a GPU, real or simulated")
    config.addinivalue_line("markers", "simulated: needs what only the simulated GPUs offer")
    config.addinivalue_line("markers", "real_gpu(reason): is skipped on the simulated GPUs")
    config.addinivalue_line("markers", "huge: needs many gigabytes, and runs only with --huge")
    config.addinivalue_line("markers", "slow: left out of `nox -s quick`")
    config.addinivalue_line("markers", "compat: runs on the oldest torch even if it is slow")
    config.option.loadscopereorder = False  # Or pytest-xdist would undo the order set below.
    if not config.pluginmanager.hasplugin("xdist"):
        config.addinivalue_line("markers", "xdist_group: has an effect only with pytest-xdist")
    # By default Ray lowers its workers' priority, so the tests beside them would starve them.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if config.getoption("device") != "cpu":
        # cuBLAS is deterministic only with a fixed workspace, set before it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no GPU.")
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("seeded")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[each for each in items if not _is_wanted(each)])
    items[:] = filter(_is_wanted, items)
    for item in items:
        gap = item.get_closest_marker("real_gpu")
        if gap and config.getoption("device") == "simulated":
            item.add_marker(pytest.mark.skip(f"{_NOT_SIMULATED} {gap.args[0]}"))
    # Once Ray has run in a process, its native code can crash the children that the process forks.
    items.sort(key=lambda item: pytest.mark.xdist_group("ray").mark in item.iter_markers())


def _is_wanted(item: pytest.Item) -> bool:
    device = item.config.getoption("device")
    if item.get_closest_marker("huge") and not item.config.getoption("huge"):
        return False
    if device == "simulated":  # Any other test would only repeat its run on the CPU.
        return _needs_gpu(item) or "device" in getattr(item, "fixturenames", ())
    if item.get_closest_marker("simulated"):
        return False
    return device == "cuda" or not _needs_gpu(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _fail_if_skipped(report, is_gpu_test=_needs_gpu(item))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _fail_if_skipped(report, is_gpu_test=False)
    return report


def _fail_if_skipped(
    report: pytest.TestReport | pytest.CollectReport, *, is_gpu_test: bool
) -> None:
    """Make a green run mean that the GPU tests ran, and in CI that nothing was left uninstalled."""
    reason = str(report.longrepr)
    if not report.skipped or _NOT_SIMULATED in reason:
        return
    lacks_a_dependency = _IMPORT_SKIP in reason or MISSING_SERVER in reason
    if os.environ.get("TESTKIT_REQUIRE_ALL") if lacks_a_dependency else is_gpu_test:
        report.outcome = "failed"
        report.longrepr = f"This test may not skip here: {reason}"


@pytest.fixture(scope="session", autouse=True)
def _preload_for_children(request: pytest.FixtureRequest) -> Iterator[None]:
    """Only on Linux and without a GPU is it safe to fork once torch is imported."""
    if sys.platform == "linux" and request.config.getoption("device") == "cpu":
        Child.preloader = Preloader()
    yield
    if Child.preloader:
        Child.preloader.close()


@pytest.fixture(scope="module", autouse=True)
def _small_heap() -> None:
    heap.hide_old_objects()


@pytest.fixture(autouse=True)
def _end_leftover_workers(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """If the collector frees an iterator, its queues close first, and torch waits 5 s a worker."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()


@pytest.fixture(autouse=True)
def _undo_what_frameworks_leave() -> Iterator[None]:
    """Lightning leaves its seed in the environment, and Ray Tune its signal handlers."""
    handlers = {each: signal.getsignal(each) for each in signal.valid_signals()}
    yield
    for each, handler in handlers.items():
        if handler is not None and signal.getsignal(each) is not handler:
            signal.signal(each, handler)
    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":
        os.environ.pop(name, None)


@pytest.fixture
def device(request: pytest.FixtureRequest) -> str:
    """The device that a test puts its tensors on: "cpu", or with a GPU "cuda"."""
    return "cpu" if request.config.getoption("device") == "cpu" else "cuda"


@pytest.fixture
def web(tmp_path: Path) -> Iterator[WebServer]:
    """An HTTP server on loopback that serves a folder of its own."""
    with WebServer(tmp_path / "www") as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[StoreServer]:
    """A real S3 server on loopback."""
    yield from _serving(S3Server, tmp_path_factory, "s3fs")


@pytest.fixture(scope="session")
def az(tmp_path_factory: pytest.TempPathFactory) -> Iterator[StoreServer]:
    """Azure's emulator on loopback."""
    yield from _serving(AzureServer, tmp_path_factory, "adlfs")


@pytest.fixture(scope="session")
def gs(tmp_path_factory: pytest.TempPathFactory) -> Iterator[StoreServer]:
    """An emulator of GCS on loopback."""
    yield from _serving(GcsServer, tmp_path_factory, "gcsfs", "gcp_storage_emulator")


def _serving(
    kind: type[StoreServer], folders: pytest.TempPathFactory, *modules: str
) -> Iterator[StoreServer]:
    for module in modules:
        pytest.importorskip(module)
    if not kind.is_installed():
        pytest.skip(f"needs `{kind.program}` on the PATH, {MISSING_SERVER}")
    with kind(folders.mktemp(kind.scheme)) as server:
        yield server


def _needs_gpu(item: pytest.Item) -> bool:
    return any(map(item.get_closest_marker, ("cuda", "simulated")))
