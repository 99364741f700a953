"""The pytest plugin: the shared fixtures, the `cuda` marker and seeded property tests."""

import importlib.util
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from testkit.s3 import MISSING_SERVER, S3Server
from testkit.web import WebServer


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="what the device fixture gives"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda: needs a GPU, and runs only with --device=cuda")
    if config.getoption("device") == "cuda":
        # cuBLAS is deterministic only with a fixed workspace, set before it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"--device=cuda, but torch {torch.__version__} sees no GPU.")
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("seeded")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("device") != "cuda":
        config.hook.pytest_deselected(items=[item for item in items if _needs_gpu(item)])
        items[:] = [item for item in items if not _needs_gpu(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Fail a GPU test that skips, so that a green run means that it ran."""
    report = yield
    if report.skipped and _needs_gpu(item):
        report.outcome = "failed"
        report.longrepr = f"A GPU test may not skip: {report.longrepr}"
    return report


@pytest.fixture
def device(request: pytest.FixtureRequest) -> str:
    """The device that a test puts its tensors on: "cpu", or "cuda" with `--device=cuda`."""
    return str(request.config.getoption("device"))


@pytest.fixture
def web(tmp_path: Path) -> Iterator[WebServer]:
    """An HTTP server on loopback that serves a folder of its own."""
    with WebServer(tmp_path / "www") as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    """A real S3 server on loopback."""
    if not S3Server.is_installed():
        (pytest.fail if os.environ.get("TESTKIT_REQUIRE_S3") else pytest.skip)(MISSING_SERVER)
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def _needs_gpu(item: pytest.Item) -> bool:
    return item.get_closest_marker("cuda") is not None
