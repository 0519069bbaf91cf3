import gzip
import io
import os
import pickle
import resource
import tarfile
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from ocl_data import open_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError
from tests.support.data import (
    assert_same,
    foreign_numbered,
    keys,
    make_tar,
    npy,
    picture,
    snapshot,
    write_numbered,
)


def loaded(location):
    return list(WebdatasetDataModule(None, location, num_workers=0).val_data_iterator())


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz", "w:bz2"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_untidy_names(tmp_path, mode, format):
    long = "ü" * 120
    members = {
        "./0001.JPG": picture(),
        "./._0001.JPG": b"fork",
        "./0001.cls": b"3\n",
        "__index__.json": b"{}",
    }
    members |= {f"a.b/{long}/{long}.Meta.JSON": b"[1]", "__MACOSX/x.jpg": b"", "a.b/.DS_Store": b""}
    first, second = loaded(make_tar(tmp_path / "a.tar", members, mode, format=format))
    assert (first["__key__"], first["jpg"].shape, first["cls"]) == ("0001", (12, 16, 3), 3)
    assert second == {"__key__": long, "Meta": [1]}


def test_the_same_key_in_several_shards_and_a_replaced_tar(tmp_path):
    for name in "ab":
        foreign_numbered(tmp_path / f"{name}.tar", range(2))
    before = snapshot(tmp_path)
    assert [sample["__key__"] for sample in loaded(tmp_path)] == ["0", "1", "0", "1"]
    assert snapshot(tmp_path) == before
    with pytest.raises(ConfigError, match=r"\[1, 3\]"):
        open_shards(tmp_path).by_key("1")
    foreign_numbered(tmp_path / "b.tar", [5, 6])
    assert open_shards(tmp_path)[3]["__key__"] == "6"


def test_a_raw_npy_video_is_frame_addressable_as_it_stands(tmp_path, monkeypatch):
    video = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
    path, sizes, pread = make_tar(tmp_path / "a.tar", {"7.video.npy": npy(video)}), [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, n, at: sizes.append(n) or pread(fd, n, at))
    steps = [T.SampleSlices(3, ["video"])]
    [batch] = WebdatasetDataModule(
        None, path, eval_transforms=steps, num_workers=0
    ).val_dataloader()
    assert_same(batch["video"].numpy(), video[[int(key[2:]) for key in batch["__key__"]]])
    assert sizes == [8 * 8 * 3] * 3


@pytest.mark.parametrize(
    ("name", "count", "fields"),
    [
        ("webdataset/sample.tgz", 90, {"cls": int, "png": np.ndarray}),
        ("webdataset/compressed.tar", 3, {"txt": str}),
        ("webdataset/mpdata.tar", 100, {"mp": bytes}),
        ("clip-retrieval/image{1,2}.tar", 7, {"jpg": np.ndarray}),
        ("lhotse/features.000000.tar", 2, {"npy": np.ndarray, "json": dict}),
        ("torchdata/json.tar", 3, {"json": (dict, list)}),
    ],
)
def test_other_projects_tars(shared, name, count, fields):
    samples = loaded(f"{shared}/foreign-tars/{name}")
    assert len(samples) == count
    for sample in samples:
        assert set(sample) == {"__key__", *fields} and all(
            isinstance(sample[f], t) for f, t in fields.items()
        )


class Creates:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def saved(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("extension", "save"),
    [
        ("pyd", pickle.dump),
        ("pt", torch.save),
        ("npy", lambda value, file: np.save(file, np.array([value]))),
        ("npz", lambda value, file: np.savez(file, a=np.array([value]))),
    ],
)
def test_data_is_not_code(tmp_path, extension, save):
    path = make_tar(
        tmp_path / "a.tar", {f"0.x.{extension}": saved(save, Creates(str(tmp_path / "ran")))}
    )
    with pytest.raises(DataError, match="allow_pickle"):
        open_shards(path)[0]
    assert not (tmp_path / "ran").exists()
    open_shards(path, allow_pickle=True)[0]
    assert (tmp_path / "ran").exists()


def test_plain_tensors_need_no_pickle(tmp_path):
    path = make_tar(tmp_path / "a.tar", {"0.x.pt": saved(torch.save, {"a": torch.ones(2)})})
    assert_same(open_shards(path)[0]["x"], {"a": torch.ones(2)})


def header(shape):
    return saved(
        lambda s, f: np.lib.format.write_array_header_1_0(
            f, {"descr": "|u1", "fortran_order": False, "shape": s}
        ),
        shape,
    )


def huge_png():
    data = picture(format="PNG")
    return data[:16] + (60_000).to_bytes(4, "big") * 2 + data[24:]


ZEROS = gzip.compress(bytes(16 << 20), 6)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.txt.gz", ZEROS * 256, "member_bytes"),
        ("x.npy.gz", gzip.compress(header((8,))) + ZEROS * 256, "does not inflate to"),
        ("x.npy", header((10**6, 10**6)), "member_bytes"),
        ("x.npy.gz", gzip.compress(header((10**6, 10**6))), "member_bytes"),
        ("x.npy", header((10**8,)), "announces"),
        ("x.png", huge_png(), "image_pixels"),
        ("x.json", b"[" * 200_000, "json_depth"),
    ],
    ids=range(7),
)
def test_bombs_are_refused_in_bounded_memory(tmp_path, name, data, message):
    path = make_tar(tmp_path / "a.tar", {f"0.{name}": data})
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"a.tar, sample '0'.*{message}"):
            open_shards(path)[0]
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_gzipped_array_is_read_as_numpy_reads_it_or_refused(tmp_path):
    rng, members, arrays = np.random.default_rng(0), {}, {}
    for number in range(200):
        shape = rng.integers(0, 9, rng.integers(0, 4))
        array = rng.integers(0, 99, shape).astype(rng.choice(["u1", ">i2", "f8"]))
        np.save(file := io.BytesIO(), array := array.T if number % 2 else array)
        whole, cut = file.getvalue(), rng.integers(file.tell())
        damaged = bytearray(gzip.compress(whole))
        damaged[rng.integers(-8, 0)] ^= 1 << rng.integers(8)  # Its CRC, or its size.
        sound = [gzip.compress(whole), gzip.compress(whole[:cut]) + gzip.compress(whole[cut:])]
        unsound = [bytes(damaged), gzip.compress(whole[:cut]), gzip.compress(whole + b"?")]
        members[f"{number}.x.npy.gz"] = (sound + unsound)[number % 5]
        arrays[number] = array if number % 5 < len(sound) else None
    samples = open_shards(path := make_tar(tmp_path / "a.tar", members))
    for number, array in arrays.items():
        if array is None:
            with pytest.raises(DataError, match=f"sample '{number}'"):
                samples[number]
        else:
            assert samples[number]["x"].dtype == array.dtype
            assert np.array_equal(samples[number]["x"], array)
    with pytest.raises(DataError, match="member_bytes"):
        open_shards(path, limits={"member_bytes": 127})[0]


def test_limits_are_adjustable_and_brackets_in_strings_do_not_count(tmp_path):
    path = make_tar(
        tmp_path / "a.tar",
        {"0.a.json": b'["\\"' + b"[" * 500 + b'"]', "1.a.json": b"[" * 150 + b"]" * 150},
    )
    assert len(open_shards(path)[0]["a"][0]) == 501
    assert open_shards(path, limits={"json_depth": 150})[1]["a"]
    with pytest.raises(ConfigError, match="Did you mean 'json_depth'"):
        open_shards(path, limits={"jsondepth": 1})


def test_a_thousand_shards_under_256_open_files_with_flat_memory(tmp_path):
    loader = WebdatasetDataModule(
        write_numbered(tmp_path, 1000, 1), batch_size=100, num_workers=0
    ).train_dataloader()
    limit, sizes = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limit[1]))
    try:
        for _ in range(20):
            assert len(set(keys(loader))) == 1000
            sizes.append(psutil.Process().memory_info().rss)
        assert (
            len(set(keys(WebdatasetDataModule(tmp_path, batch_size=100).train_dataloader())))
            == 1000
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    assert sizes[-1] - sizes[2] < 3e6
