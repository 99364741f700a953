"""Specifiers and swaps on inputs that Hypothesis generates."""

import sys

import pytest
from packaging.requirements import InvalidRequirement, Requirement

import depcheck
from depcheck import swap_attributes

given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")


@given(
    st.lists(st.sampled_from([*"<>=!~, .*()1", ">=", "==", "8", "99", ".dev0", "+x"]), max_size=7)
)
def test_specifiers_mean_what_they_mean_to_packaging(pieces):
    text = "pytest " + "".join(pieces)
    try:
        expected = Requirement(text).specifier.contains(pytest.__version__, prereleases=True)
    except (InvalidRequirement, ValueError):
        with pytest.raises(ValueError, match="is not a requirement"):
            depcheck.check(text)
    else:
        assert depcheck.is_available(text) == expected


NAMES = st.sampled_from("abc")


@given(st.lists(st.dictionaries(NAMES, NAMES) | st.integers(0, 9), max_size=12))
def test_blocks_may_end_in_any_order(steps):
    module, opened = type(sys)("loose"), []
    vars(module).update(plain := {name: name for name in "abc"})
    for step in [*steps, *[0] * len(steps)]:
        if isinstance(step, dict):
            opened.append((step, swap_attributes(module, step)))
            opened[-1][1].__enter__()
        elif opened:
            opened.pop(step % len(opened))[1].__exit__(None, None, None)
        expected = plain | {k: v for mapping, _ in opened for k, v in mapping.items()}
        assert {name: getattr(module, name) for name in "abc"} == expected
