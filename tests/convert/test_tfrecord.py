import gzip
import hashlib
import json
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_data import open_shards
from ocl_data.convert.formats import tfds, tfrecord
from ocl_data.convert.published.multi_object import Cater, Clevr, Tetrominoes
from ocl_data.convert.splitting import assign
from ocl_data.errors import DataError
from ocl_data.storage.store import Store
from tests.support import records
from tests.support.data import assert_described, convert


def load(path):
    return json.loads(path.read_text())


def test_a_known_record(tmp_path):
    data = "12000000 00000000 241f6425 0a100a0e 0a037569 6412070a 050a0333 3036b309 3108"
    (tmp_path / "a").write_bytes(bytes.fromhex(data))
    [payload] = tfrecord.read_records(tmp_path / "a")
    assert tfrecord.parse_example(payload)["uid"].strings() == [b"306"]


@given(
    st.lists(st.integers(0, 2**21 - 1)) | st.lists(st.integers(-(2**63), 2**63 - 1)), st.booleans()
)
def test_integers_packed_or_not(values, packed):
    coded = list(map(records.varint, values))
    runs = [b"".join(coded[:2]), b"".join(coded[2:])]
    content = (
        b"".join(records.field(1, run) for run in runs)
        if packed
        else b"".join(b"\x08" + c for c in coded)
    )
    parsed = tfrecord.parse_example(memoryview(records.example({"n": records.field(3, content)})))
    assert parsed["n"].ints(np.int64).tolist() == values


@given(
    st.sampled_from([bytes, gzip.compress, zlib.compress, "by range"]),
    st.floats(0, 1, exclude_max=True),
    st.integers(0, 8),
)
@settings(max_examples=400)
def test_damage_gives_the_right_records_or_a_named_error(tmp_path, packing, place, bit):
    payloads = [bytes([n]) * (20 + n) for n in range(4)]
    data = bytearray((bytes if packing == "by range" else packing)(records.framed(payloads)))
    at, path, got = int(place * len(data)), tmp_path / "damaged.tfrecords", []
    data[at:] = b"" if bit == 8 else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    path.write_bytes(data)
    try:
        if packing == "by range":
            got.extend(map(tfrecord.RecordFile(Store(), str(path), 4).read, range(4)))
        else:
            got.extend(tfrecord.read_records(path))
    except DataError as error:
        assert "damaged.tfrecords, record" in str(error)
    else:  # A plain file that is cut between records is caught by the source's count.
        assert len(got) == 4 or (bit == 8 and (packing is bytes or not at))
    assert got == payloads[: len(got)]


@pytest.mark.parametrize(
    ("count", "message"), [(8, "ends after 8 of the 10"), (11, "goes on at record 10")]
)
def test_a_wrong_count_stops_the_run_and_finished_shards_stay(
    tmp_path, monkeypatch, count, message
):
    monkeypatch.setattr(Tetrominoes, "groups", [Tetrominoes.groups[0]._replace(size=10)])
    pixels = {name: np.zeros(shape, np.uint8) for name, shape in Tetrominoes.pixels.items()}
    floats = {name: np.zeros(np.abs(shape)) for name, shape in Tetrominoes.floats.items()}
    payload = records.example({name: records.feature(a) for name, a in (pixels | floats).items()})
    (tmp_path / "tetrominoes_train.tfrecords").write_bytes(
        gzip.compress(records.framed([payload] * count))
    )
    output = convert(
        "tetrominoes", False, raw=tmp_path, out=tmp_path / "out", samples_per_shard=4, workers=2
    )
    assert f"tetrominoes_train.tfrecords {message}" in output
    assert len(list(tmp_path.glob("out/tetrominoes/train/*.tar"))) == 2


def test_the_read_order_of_tfds(shared):
    for split in load(shared / "tfrecords/interleave/interleave_probe/expected.json")[
        "splits"
    ].values():
        assert list(map(list, tfds.read_order(split["shard_lengths"]))) == split["file_and_record"]


def test_the_full_size_splits_are_oclfs(shared):
    expected = load(shared / "tfrecords/full-size-splits.json")
    for source in (Clevr(), Cater()):
        for group in source.groups:
            assigned = assign(group.size, group.ratios, group.seed)
            for split in group.ratios:
                listed = ",".join(str(n) for n, name in enumerate(assigned) if name == split)
                wanted = expected[source.folder]["splits"][split]["sha256"]
                assert hashlib.sha256(listed.encode()).hexdigest() == wanted


def assert_members(shards, expected, extra=()):
    assert [sample["__key__"] for sample in shards] == sorted(expected, key=int)
    for sample in shards:
        members = {
            name.split(".")[0]: e for name, e in expected[sample["__key__"]]["members"].items()
        }
        assert set(sample) - set(extra) == {"__key__", *members}
        for name, entry in members.items():
            assert_described(sample[name], entry, name)


def test_clevr_and_cater_match_oclf(shared, tmp_path):
    raw = shared / "tfrecords/multi-object-datasets"
    convert("clevr+cater", raw=raw, out=tmp_path, partial=True, samples_per_shard=4, workers=2)
    for folder in ("clevr_with_masks", "cater_with_masks"):
        for split, expected in load(raw / folder / "expected.json")["splits"].items():
            assert_members(open_shards(tmp_path / folder / split), expected)


@pytest.mark.parametrize(
    ("name", "file", "splits"),
    [
        ("multi_dsprites", "multi_dsprites_colored_on_colored", "train val test"),
        ("multi_dsprites_binarized", "multi_dsprites_binarized", "train val test"),
        (
            "multi_dsprites_colored_on_grayscale",
            "multi_dsprites_colored_on_grayscale",
            "train val test",
        ),
        ("tetrominoes", "tetrominoes_train", "train val test"),
        ("objects_room", "objects_room_train", "train val test"),
        ("objects_room", "objects_room_test_six_objects", "test_six_objects"),
        ("objects_room", "objects_room_test_empty_room", "test_empty_room"),
        ("objects_room", "objects_room_test_identical_color", "test_identical_color"),
    ],
)
def test_the_other_sets_match_deepminds_reader(shared, tmp_path, name, file, splits):
    [path] = shared.glob(f"tfrecords/multi-object-datasets/*/{file}.tfrecords")
    convert(name, raw=path.parent, out=tmp_path, partial=True)
    expected = load(path.parent / "expected.json")["files"][path.name]
    shards = open_shards([tmp_path / name / split for split in splits.split()])
    assert_members(shards, {key: {"members": fields} for key, fields in expected.items()})


MOVI = [f"small-movi/tfds-4.5.2/movi_{level}" for level in "abcdef"]
MOVI += [
    "small-movi/tfds-4.4.0/movi_c",
    "small-movi/tfds-4.9.10/movi_c",
    "kubric-public/tfds/movi_c",
]


@pytest.mark.parametrize("folder", MOVI)
def test_movi_matches_oclf_and_has_what_oclf_drops(shared, tmp_path, folder):
    raw, small = shared / "tfrecords" / folder, "small" in folder
    convert(
        raw.name,
        raw=raw,
        out=tmp_path,
        partial=True,
        resolution=16 if small else 128,
        samples_per_shard=3,
    )
    for split, expected in load(raw / "expected.json")["splits"].items():
        shards = open_shards(
            tmp_path / (raw.name + "_16" * small) / split.replace("validation", "val")
        )
        assert_members(
            shards, expected, ["instance_bboxes", "instance_bbox_frames", "background_color"]
        )
        assert shards.labels and all(len(names) > 1 for names in shards.labels.values())
        for sample in shards:
            dropped = expected[sample["__key__"]]["not_written"]
            objects, frames = np.nonzero(sample["instance_bbox_frames"].T)
            assert (
                sample["instance_bbox_frames"].sum(0).tolist()
                == dropped["instances/bboxes"]["row_lengths"]
            )
            assert_described(
                frames.astype(np.int32), dropped["instances/bbox_frames"]["flat_values"]
            )
            assert_described(
                sample["instance_bboxes"][frames, objects],
                dropped["instances/bboxes"]["flat_values"],
            )
            if "background_color" in dropped:
                assert_described(sample["background_color"], dropped["background_color"])


def test_movi_fields(shared, tmp_path):
    options = {
        "raw": shared / "tfrecords" / MOVI[2],
        "out": tmp_path,
        "partial": True,
        "resolution": 16,
    }
    convert("movi_c", **options, fields="video,depth")
    assert open_shards(tmp_path / "movi_c_16/train").fields == ["depth", "metadata", "video"]
    assert "Did you mean 'video'" in convert("movi_c", False, **options, fields="vidoe")


@pytest.mark.parametrize(
    ("dtype", "content", "message"),
    [
        ("int64", records.field(3, b"\x08" + b"\xff" * 10 + b"\1"), "more than 64 bits"),
        ("int64", records.field(3, records.field(1, b"\xff" * 10 + b"\1")), "more than 64 bits"),
        ("int64", records.field(3, records.field(1, b"\x80") + b"\x08\1"), "is cut"),
        ("int64", records.field(3, b"\x10\1"), "no field with the tag 16"),
        ("int64", records.field(3, b"\x08\1") * 2, "more than one"),
        ("uint16", records.field(3, b"\x08" + records.varint(65_536)), "does not fit uint16"),
        ("uint16", records.field(3, b"\x08" + records.varint(-1)), "does not fit uint16"),
        ("float32", records.field(2, records.field(1, b"ab") * 2), "is cut"),
    ],
)
def test_a_wrong_list_is_refused_and_not_misread(dtype, content, message):
    payload, leaf = memoryview(records.example({"n": content})), tfds.Leaf("Tensor", dtype, (), ())
    with pytest.raises(DataError, match=f"a.tfrecord, record 3: .*{message}"):
        tfrecord.decoded(payload, lambda found: tfds.decode(found, "n", leaf), "a.tfrecord", 3)


def test_wrong_rows_and_frames_are_refused():
    def decode(leaf, features):
        parsed = tfrecord.parse_example(memoryview(records.example(features)))
        return tfds.decode(parsed, "n", leaf)

    two = records.field(3, b"\x08\2")
    rows = {"n/ragged_flat_values": two, "n/ragged_row_lengths_0": two}
    with pytest.raises(ValueError, match="do not add up"):
        decode(tfds.Leaf("Tensor", "int32", (), (-1, -1)), rows)
    huge = b"\x89PNG" + bytes(8) + b"IHDR" + b"\0\1\0\0" * 2
    for png, message in ((b"", "not a PNG"), (huge, "limit image_pixels")):
        with pytest.raises(ValueError, match=message):
            decode(tfds.Leaf("Video", "", (), ()), {"n": records.field(1, records.field(1, png))})


def test_a_record_past_the_limit_is_not_read(tmp_path):
    length = (1 << 31).to_bytes(8, "little")
    (path := tmp_path / "a").write_bytes(length + tfrecord.masked_crc(length))
    with pytest.raises(DataError, match="past the limit member_bytes"):
        next(tfrecord.read_records(path))


def test_a_wrong_length_with_a_right_crc_allocates_little(tmp_path):
    length = (1 << 30).to_bytes(8, "little")
    (path := tmp_path / "a").write_bytes(length + tfrecord.masked_crc(length) + b"x")
    by_range = map(tfrecord.RecordFile(Store(), str(path), 1).read, [0])
    tracemalloc.start()
    try:
        for reader in (tfrecord.read_records(path), by_range):
            with pytest.raises(DataError, match="ends inside it"):
                next(reader)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
