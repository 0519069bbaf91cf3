"""What is written reads back as it was, but for the manual's conversions, or is refused."""

import enum
import gzip
import io
import math
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

from ocl_data import open_shards, update, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.stream import StreamReader
from ocl_data.shards.write.encoding import encode_sample
from ocl_data.storage.store import Store
from tests.support.data import convert, npy, picture

Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
Plain = enum.Enum("Plain", {"WORD": "a", "NUMBER": 3, "TABLE": {1: 2}})
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
WORDS = "x", "X", "ü 1", "_x", "id", "ID", "text", "count", "json", "png", "npy", "gz", "000000"
EXTENSIONS = "txt", "id", "json", "JSON", "npy", "npz", "png", "PNG", "gz", "bin", "000000", ""
DTYPES = ["?", "u1", "u2", ">i2", "i4", "u8", "f2", ">f4", "f8", "g", "c8", "U3", "S3", "V2"]
DTYPES += ["M8[ns]", "m8[D]", [("a", ">i2"), ("b", "f4", (2,))]]
SCALARS = [None, True, 0, -7, 2**53 + 1, 2**63, 10**30, 0.1, float("nan"), float("inf"), 1j]
SCALARS += ["", "a", "ü\n", "a\0", "\udc80", "12", Colour.RED, np.float32(0.1), np.int64(3)]
SCALARS += [np.timedelta64(1, "ns"), b"", b"12", b"[1]", b"\xff", npy(PIXELS), gzip.compress(b"1")]
KEYS = ["a", "b", "c.d", "", "ü", "a/b", "a\0b", 1, None]


def any_array(rng, dtype, shape):
    values = np.array([rng.choice([0, 1, 20, 255]) for _ in range(math.prod(shape))], np.uint8)
    array = (values.astype("S2") if dtype == "V2" else values).astype(dtype).reshape(shape)
    return rng.choice([array, array.T.copy().T, np.flip(array)]) if shape else array


def any_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 4)
    if kind < 2:
        return rng.choice(SCALARS)
    if kind == 2:
        return any_array(rng, rng.choice(DTYPES), rng.choices(range(4), k=rng.randrange(4)))
    if kind == 3:
        shape = rng.choice([(2, 3), (2, 3, 1), (2, 3, 3), (2, 3, 4), (20, 30)])
        return any_array(rng, rng.choice(["u1", "u1", "u2", "i4", "f4", "?"]), shape)
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return (items, tuple(items), {rng.choice(KEYS): item for item in items})[kind - 4]


def any_entries(count):
    rng = random.Random(0)
    for _ in range(count):
        name = ".".join([rng.choice([*WORDS, ""]), *rng.choices(EXTENSIONS, k=rng.randrange(3))])
        yield name, any_value(rng)


def same(got, wanted, lists=False):
    """With `lists`, arrays may have become lists."""
    if isinstance(wanted, np.ndarray | np.generic):
        if isinstance(got, np.ndarray):
            alike = (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            return alike and repr(got.tolist()) == repr(wanted.tolist())
        return (lists or not wanted.ndim) and same(got, wanted.tolist(), lists)
    if isinstance(got, np.ndarray):
        return same(got.tolist(), wanted, True)
    if isinstance(wanted, dict):
        return list(got) == list(wanted) and all(same(got[k], wanted[k], lists) for k in wanted)
    if isinstance(wanted, list | tuple):
        pairs = zip(got, wanted, strict=True)
        return isinstance(got, list | tuple) and all(same(*pair, lists) for pair in pairs)
    return got == wanted or (got != got and wanted != wanted)


def as_rgb(pixels):
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    if pixels.shape[2] in (2, 4):
        assert (pixels[..., -1] == 255).all()
        pixels = pixels[..., :-1]
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def is_accepted(name, value):
    try:
        return bool(encode_sample({"__key__": "0", name: value}, ["X"]))
    except DataError:
        return False


def reads_back(name, value, sample):
    [field] = sample.keys() - {"__key__"}
    got, extension = sample[field], name[len(field) :].lower()
    if not name.startswith(field):
        return False
    if isinstance(value, bytes):  # A file of a known format is decoded.
        return bool(extension) or field in ("json", "npy", "gz") or got == value
    if "png" in extension or name == "png.gz":
        is_video = isinstance(value, list | tuple)
        return same(got, np.stack(list(map(as_rgb, value))) if is_video else as_rgb(value))
    if "." not in name and isinstance(value, np.ndarray) != isinstance(got, np.ndarray):
        return isinstance(value, np.generic) and same(got, value)
    return same(got, value, lists="json" in extension or name == "json.gz")


def test_any_name_with_any_value(tmp_path):
    entries = [entry for entry in any_entries(4000) if is_accepted(*entry)]
    assert 1500 < len(entries) < 3500
    write_shards((dict([entry]) for entry in entries), tmp_path, frame_fields=["X"])
    reader, tars = StreamReader(None, Store(), Limits()), sorted(map(str, tmp_path.glob("*.tar")))
    streamed = (reader.decode(tar, *found) for tar in tars for found in reader.undecoded(tar))
    for samples in (open_shards(tmp_path), streamed):
        for entry, sample in zip(entries, samples, strict=True):
            assert reads_back(*entry, sample), (entry, sample)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_single_frames_of_any_array(tmp_path, dtype):
    rng = random.Random(0)
    videos = [any_array(rng, dtype, shape) for shape in ((3,), (3, 2), (3, 0), (0, 2))]
    samples = [{name: video} for name in ("x", "x.npy") for video in videos]
    write_shards(samples, tmp_path, frame_fields=["x"])
    assert same([sample["x"] for sample in open_shards(tmp_path)], videos * 2)
    filled = open_shards(tmp_path).where(lambda shape: shape[0], "x.shape")
    steps = [T.SplitConsecutive(1, ["x"])]
    made = WebdatasetDataModule(filled, filled, batch_size=1, eval_transforms=steps, num_workers=0)
    clips = [sample["x"] for sample in made.val_data_iterator()]
    assert same(clips, [video[n : n + 1] for video in videos * 2 for n in range(len(video))])


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


FILES = {
    "jpg": picture(64, 64),
    "png": picture(format="PNG"),
    "npy": npy(PIXELS),
    "npy.gz": gzip.compress(npy(PIXELS)),
    "npz": saved(lambda file: np.savez(file, a=PIXELS)),
    "json": b'{"a": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]}',
    "txt": "ü".encode() * 20,
    "cls": b"-" + b"1" * 25,
    "json.gz": gzip.compress(b"[1, 2]"),
    "gz": gzip.compress(bytes(range(99))),
    "pt": saved(lambda file: torch.save(torch.ones(1), file)),
    "pkl": pickle.dumps(list(range(20))),
}


@pytest.mark.parametrize("extension", FILES)
def test_a_file_must_be_whole_and_of_its_format(tmp_path, extension):
    write_shards([{f"x.{extension}": FILES[extension]}], tmp_path)
    assert "x" in open_shards(tmp_path, allow_pickle=True)[0]
    for data in (FILES[extension][:-25], bytes(range(240, 256))):
        with pytest.raises(DataError, match=rf"cannot store.*'x.{extension}.bin'"):
            write_shards([{f"x.{extension}": data}], tmp_path)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"id": b"12"}, "'id.bin'"),
        ({"Text": b"abc"}, "'Text.bin'"),
        ({"JPG": picture()}, "as the field 'jpg'"),
        ({"_x": b"abc"}, "read back as text"),
        ({"x": {"a": [{1: 2}]}}, "the key 1"),
        ({"x": {1: PIXELS}}, "the key 1"),
        ({"x": {"a": {"b": PIXELS}}}, "come back as a list"),
        ({"x": [torch.ones(2)]}, "come back as a list"),
        ({"x": {"a": PIXELS, "b": [1, "c"]}}, "would change"),
        ({"x.npy": [2**53 + 1, 0.5]}, "would change"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, "lose its mask"),
        ({"x": np.zeros(1, [(f"field{n}", "u1") for n in range(999)])}, "cannot hold the dtype"),
        ({"x": torch.ones(1, dtype=torch.bfloat16)}, "BFloat16"),
        ({"x.png": np.int32([[70_000]])}, "int32 pixels"),
        ({"x": Image.fromarray(np.int32([[70_000]]))}, "int32 pixels"),
        ({"x.png": np.zeros((2, 2, 4), np.uint8)}, "would not read back"),
        ({"x": Image.new("RGBA", (2, 2), (1, 2, 3, 254))}, "lose its transparency"),
        ({"v.png": [Image.new("LA", (2, 2))]}, "lose its transparency"),
        ({"x.png": Image.new("RGBA", (2, 2)).convert("P")}, "lose its transparency"),
        ({"x": [Plain.TABLE]}, "the key 1"),
        ({"__key__": torch.tensor([3]), "x": 1}, "is an array"),
        ({"__key__": b"\xff", "x": 1}, "not UTF-8"),
        ({"video.000000.jpg": picture()}, "a list under 'video.jpg'"),
        ({"v.png": [PIXELS], "v.000001.png": PIXELS}, "a list under 'v.png'"),
        ({"v.jpg": [picture(64, 64), picture(64, 64)[:-99]]}, "truncated"),
        ({"v.ppm": [PIXELS]}, "a name like 'video.jpg'"),
    ],
)
def test_a_refusal_says_why(tmp_path, sample, message):
    with pytest.raises(DataError, match=message):
        write_shards([sample], tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("x", Plain.WORD, "a"),
        ("x", {"a": [Plain.NUMBER]}, {"a": [3]}),
        ("x.cls", Plain.NUMBER, 3),
        ("x.cls", torch.tensor(3), 3),
        ("x.png", np.array([[True, False]]), np.uint8([[[255] * 3, [0] * 3]])),
        ("x", Image.new("RGBA", (1, 1), (1, 2, 3, 255)), np.uint8([[[1, 2, 3]]])),
    ],
)
def test_a_conversion_of_the_manual(tmp_path, name, value, wanted):
    write_shards([{name: value}], tmp_path)
    got = open_shards(tmp_path)[0]["x"]
    assert type(got) is type(wanted) and same(got, wanted)


def test_keys_become_the_text_of_their_value(tmp_path):
    keys = torch.tensor(1), np.array(2), Plain.NUMBER, "ü".encode(), np.array(b"b"), Colour.RED
    write_shards([{"__key__": key, "x": 1} for key in keys], tmp_path)
    assert [sample["__key__"] for sample in open_shards(tmp_path)] == [*"123üb", "red"]
    assert [open_shards(tmp_path).by_key(key)["__key__"] for key in keys] == [*"123üb", "red"]
    update(tmp_path, remove=torch.tensor([1, 2]))
    update(tmp_path, remove="ü".encode())
    assert [sample["__key__"] for sample in open_shards(tmp_path)] == [*"3b", "red"]


SOUND = {
    "uuid": bytes(range(240, 256)),
    "id": "a-1",
    "txt": b"text",
    "photo.ppm": b"P5 1 1 255 x",
    "size": (3, 4.5, None, 10**30, float("nan"), np.float32(0.5)),
    "Nested": {"a": [{"b": "ü"}], "c": True},
    "lists.json": {"a": {"b": PIXELS}},
    "list.npy": [0.5, 1e300, float("nan")],
    "when": np.array(["2020-01-01"], "M8[D]"),
    "records": np.zeros(2, [("a", ">i2"), ("b", "U2")]),
    "label.cls": np.int64(3),
    "clip.npy": PIXELS,
    "_note": "kept",
    "photo.000003.npy": np.float16(1),
}


def test_sound_values_keep_the_bytes_that_the_first_release_gave_them(tmp_path):
    assert (
        write_shards([SOUND], tmp_path, frame_fields=["clip"]) == "e0b099e45ca2d86f914cbf63a3b43ee8"
    )


def test_text_files_of_a_folder_are_decoded_under_any_name(tmp_path):
    (tmp_path / "raw").mkdir()
    for extension in ("text", "class"):
        (tmp_path / f"raw/a.{extension}").write_text("7")
    convert("folder", raw=tmp_path / "raw", out=tmp_path / "out")
    assert open_shards(tmp_path / "out")[0] == {"__key__": "a", "text": "7", "class": 7}
