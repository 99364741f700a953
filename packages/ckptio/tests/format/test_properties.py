"""Property tests of the file format, on inputs that Hypothesis generates."""

import zlib

import pytest
import torch

import ckptio
from ckptio._base import crc
from testkit.compare import assert_identical
from testkit.zoo import DTYPES, random_bits

pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st


@st.composite
def tensor_families(draw):
    """One storage, seen through up to three views."""
    numel = draw(st.integers(0, 60) | st.just(150_001))
    base = random_bits(draw(st.sampled_from(DTYPES)), numel, seed=draw(st.integers(0, 9)))
    spans = st.builds(slice, st.integers(0, 60), st.none() | st.integers(0, 60), st.integers(1, 3))
    return [base[span] for span in draw(st.lists(spans, min_size=1, max_size=3))]


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | tensor_families()
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=5) | st.integers(), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(tree=trees)
def test_any_tree_round_trips(tree, path):
    ckptio.save(tree, path, durable=False)
    assert_identical(ckptio.load(path), tree)
    assert_identical(torch.load(path), tree)


@given(first=st.binary(), second=st.binary(max_size=5000))
def test_the_portable_crc_combination_agrees_with_zlib(first, second):
    combined = crc.portable_combine(zlib.crc32(first), zlib.crc32(second), len(second))
    assert combined == zlib.crc32(first + second)
