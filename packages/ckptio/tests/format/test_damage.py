"""Damage is noticed, and a file's claims are checked before they cost memory."""

import io
import pickle
import random
import struct
import tracemalloc
import zipfile

import pytest
import torch

import ckptio
from ckptio import CorruptCheckpointError
from testkit.archives import damage_record, flip_bit, record_spans, rezip
from testkit.compare import assert_identical

SMALL = {
    "a": torch.arange(20.0),
    "b": [torch.ones(3, dtype=torch.int8), "text"],
    "c": torch.ones(0),
}
both_writers = pytest.mark.parametrize("save", [ckptio.save, torch.save], ids=["ours", "theirs"])


def assert_refused(path, match):
    for read in ckptio.load, ckptio.verify:
        with pytest.raises(CorruptCheckpointError, match=match) as caught:
            read(path)
        assert str(path) in str(caught.value)


def overwrite(path, magic, offset, layout, *values):
    """Overwrite a field of the last header that starts with `magic`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.rindex(magic) + offset, *values)
    path.write_bytes(data)


@both_writers
@pytest.mark.slow
@pytest.mark.compat
def test_a_flipped_bit_in_any_record_is_named(save, system, device, path):
    save([torch.ones(5, device=device), torch.ones(3_000_001, device=device)], path)
    rng = random.Random(0)
    for name, span in record_spans(path).items():
        for offset in span[0], rng.choice(span), span[-1]:
            flip_bit(path, offset)
            assert_refused(path, f"record {name} fails its checksum")
            flip_bit(path, offset)


def test_the_error_carries_the_file_and_record_through_a_pickle(state, path):
    ckptio.save(state, path)
    damage_record(path, "data/1")
    with pytest.raises(RuntimeError) as caught:
        ckptio.load(path, "meta")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.record, str(error)) == (str(path), "data/1", str(caught.value))


def test_verify_false_reads_a_damaged_file_as_it_is(path):
    ckptio.save(torch.zeros(3, dtype=torch.uint8), path)
    damage_record(path)
    assert ckptio.load(path, verify=False).tolist() == [0, 0, 1]


def test_verify_counts_the_records(state, path):
    ckptio.save(state, path)
    assert ckptio.verify(path) == ckptio.Verification(records=len(record_spans(path)), unchecked=0)


def test_a_file_without_crcs_loads_and_counts_as_unchecked(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(SMALL, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(ckptio.load(path), SMALL)
    report = ckptio.verify(path)
    assert report.unchecked == report.records == len(record_spans(path))
    damage_record(path, "data.pkl")
    assert_refused(path, "data.pkl is not a whole pickle")


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_cut_at_any_byte_is_refused(legacy):
    torch.save(SMALL, buffer := io.BytesIO(), _use_new_zipfile_serialization=not legacy)
    for size in range(buffer.tell()):
        with pytest.raises(CorruptCheckpointError):
            ckptio.load(io.BytesIO(buffer.getvalue()[:size]))


def test_a_cut_that_ends_in_a_checkpoint_inside_a_tensor_is_refused(path):
    ckptio.save(SMALL, path)
    ckptio.save(torch.tensor(list(path.read_bytes()), dtype=torch.uint8), path)
    path.write_bytes(path.read_bytes()[: record_spans(path)["data/0"].stop])
    assert_refused(path, "bytes were lost")


def test_a_file_that_shrinks_during_the_load_is_refused(path):
    ckptio.save([torch.ones(9), torch.ones(90_000)], path)
    with pytest.raises(CorruptCheckpointError, match="became shorter"):
        ckptio.load(path, lambda storage, location: path.write_bytes(b"") or None)


def archive_bytes(save, method=None):
    save(SMALL, buffer := io.BytesIO())
    if method is not None:
        with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(zipfile.ZipInfo(name), old.read(name), method)
    return buffer.getvalue()


ARCHIVES = [
    archive_bytes(ckptio.save),
    archive_bytes(torch.save),
    archive_bytes(ckptio.save, zipfile.ZIP_DEFLATED),
]


def assert_right_or_refused(data):
    try:
        loaded = ckptio.load(io.BytesIO(data))
    except CorruptCheckpointError:
        return
    assert_identical(loaded, SMALL)


@pytest.mark.parametrize("data", ARCHIVES, ids=["ours", "theirs", "deflated"])
@pytest.mark.slow
@pytest.mark.compat
def test_every_single_changed_byte_loads_right_or_is_refused(data):
    for offset, byte in enumerate(data):
        for other in byte ^ 1, byte ^ 8, 0, 255:
            assert_right_or_refused(data[:offset] + bytes([other]) + data[offset + 1 :])


def test_mutated_archives_load_right_or_are_refused():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @hypothesis.settings(max_examples=500)
    @hypothesis.given(st.data())
    def check(data):
        archive = bytearray(data.draw(st.sampled_from(ARCHIVES)))
        for _ in range(data.draw(st.integers(1, 3))):
            start = data.draw(st.integers(0, len(archive)))
            patch = data.draw(st.binary(max_size=8))
            archive[start : start + data.draw(st.sampled_from([len(patch), 0, 5]))] = patch
        assert_right_or_refused(archive)

    check()


@pytest.mark.parametrize(
    ("magic", "offset", "layout", "values", "match"),
    [
        (b"PK\6\6", 24, "<QQ", (2**60, 2**60), "claims 1152921504606846976 records"),
        (b"PK\6\6", 40, "<Q", (2**60,), "index is not where it says"),
        (b"PK\1\2", 20, "<II", (2**32 - 2, 2**32 - 2), "claims more bytes"),
        (b"PK\1\2", 24, "<I", (2**31,), "claims more bytes"),
        (b"PK\1\2", 42, "<I", (0,), "claims more bytes"),
    ],
    ids=["records", "index", "sizes", "size", "overlap"],
)
def test_a_header_that_claims_too_much_is_refused(magic, offset, layout, values, match, path):
    ckptio.save(SMALL, path)
    overwrite(path, magic, offset, layout, *values)
    assert_refused(path, match)


def replacing_in_pickle(old, new):
    def edit(records):
        assert old in records["data.pkl"]
        records["data.pkl"] = records["data.pkl"].replace(old, new, 1)

    return edit


SEVEN, HUGE = b"K\x07", b"\x8a\x07" + (2**50).to_bytes(7, "little")


def test_a_pickle_that_claims_more_than_its_record_is_refused(path):
    torch.save(torch.ones(7), path)
    rezip(path, replacing_in_pickle(SEVEN, HUGE))
    assert_refused(path, "data/0 holds 28 bytes where the pickle claims 4,503,599,627,370,496")


def test_a_legacy_pickle_that_claims_more_than_the_file_is_refused(path):
    torch.save(torch.ones(7), path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(SEVEN + b"N", HUGE + b"N"))
    assert_refused(path, "cut off at .* of 4,503,599")


def test_a_tensor_larger_than_its_storage_never_shows_other_memory(path):
    torch.save(torch.ones(7), path)
    rezip(path, replacing_in_pickle(SEVEN + b"\x85", b"K\xff\x85"))
    with pytest.raises(RuntimeError, match=r"not resizable|out of bounds"):
        ckptio.load(path)


def test_a_missing_record_is_named(state, path):
    ckptio.save(state, path)
    rezip(path, lambda records: records.pop("data/1"))
    assert_refused(path, "record data/1 is missing")


def test_a_deflate_bomb_is_refused_before_it_is_expanded(path):
    ckptio.save(SMALL, path)
    bomb = {"data.pkl": bytes(270 << 20)}
    rezip(path, lambda records: records.update(bomb), method=zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        assert_refused(path, "would expand.*record data.pkl.*100 times.*256 MiB")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_control_characters_from_a_file_are_escaped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("\x1b[2Jname", "")
    assert_refused(path, r"holds \\x1b\[2Jname")
