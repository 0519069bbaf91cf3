"""Other programs' tars, whose members may have been damaged before they were packed."""

import io
import tarfile

import av
import numpy as np
import pytest

from ocl_data import open_shards
from ocl_data.errors import DataError
from tests.support.data import cli, make_tar


def mp4(sound=False):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac" if sound else "mpeg4", rate=8000 if sound else 10)
        if sound:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), "f4"), "fltp", "mono")
            frame.sample_rate = 8000
        else:
            stream.width = stream.height = 16
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def test_verify_names_cut_files_before_and_after_index(tmp_path):
    members = {"a.mp4": mp4(), "b.mp4": mp4()[:-100], "c.mp4": mp4(sound=True), "d.ts": b"0.04"}
    make_tar(tmp_path / "0.tar", members | {"e.json": b'{"a": '})
    before = cli("verify", tmp_path, ok=False).output
    cli("index", tmp_path, "--workers", 1)
    for output in before, cli("verify", tmp_path, ok=False).output:
        assert [key for key in "abcde" if f"sample '{key}'" in output] == ["b", "e"]


def test_neighbours_with_one_key_are_two_samples_only_if_both_are_whole(tmp_path):
    def opened(*names):
        with tarfile.open(path := tmp_path / f"{'-'.join(names)}.tar", "w") as tar:
            for number, name in enumerate(names):
                info = tarfile.TarInfo(name)
                info.size = 1
                tar.addfile(info, io.BytesIO(b"%d" % number))
        return open_shards(path)

    pairs = [(sample["cls"], sample["txt"]) for sample in opened(*["a.cls", "a.txt"] * 2)]
    assert pairs == [(0, "1"), (2, "3")]
    for names in ["a.cls", "a.cls", "a.txt", "a.txt"], ["a.cls", "a.txt", "a.txt"]:
        with pytest.raises(DataError, match="twice"):
            opened(*names)
