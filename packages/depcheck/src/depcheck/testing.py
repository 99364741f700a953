"""A pytest mark for tests of optional features. Importing it registers no plugin."""

import pytest

from depcheck import check

__all__ = ["needs"]


def needs(*requirements: str) -> pytest.MarkDecorator:
    """Return a mark that skips a test, with the reason, unless all requirements are satisfied.

    It fits wherever a mark does: on a function or a class, in `pytestmark`, or in `pytest.param`.

    Examples:
        >>> @needs("ray>=2.43")
        ... def test_sweep(): ...
    """
    if not requirements or not all(isinstance(each, str) for each in requirements):
        raise TypeError("@needs takes one or more requirements, as in @needs('numpy>=2').")
    unmet = [str(status) for status in map(check, requirements) if not status]
    return pytest.mark.skipif(bool(unmet), reason=" ".join(unmet))
