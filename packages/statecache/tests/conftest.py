"""Fixtures for statecache's tests."""

import pytest

from statecache import StateCacher

MODES = {"memory": {}, "disk": {"in_memory": False}, "spilling": {"max_memory": 300}}


@pytest.fixture(params=MODES)
def cacher(request, tmp_path):
    with StateCacher(cache_dir=tmp_path, **MODES[request.param]) as cacher:
        yield cacher
