"""The sample files convert to the values that LeRobot, `datasets` and h5py read from them."""

import hashlib
import json
import re
import tarfile

import av
import cv2
import fsspec
import numpy as np
import pytest

import ocl_data
from tests.support.data import convert, snapshot

SOURCES = {
    "flat": ("episodes", "flat.h5"),
    "maniskill": ("episodes", "maniskill.h5"),
    "robomimic": ("episodes", "robomimic.hdf5"),
    "lerobot-v2.1": ("lerobot", "lerobot-v2.1"),
    "lerobot-v3": ("lerobot", "lerobot-v3"),
    "rlds": ("rlds", "rlds"),
    "parquet": ("parquet", "parquet"),
}


def field(name):
    return re.sub("[./]", "_", name)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def stored_bytes(folder, key, name):
    """The files of a field in the tars, joined in order."""
    found = b""
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            own = [m for m in tar if m.name.startswith(f"{key}.{field(name)}.")]
            found += b"".join(tar.extractfile(member).read() for member in own)
    return found


@pytest.mark.parametrize("name", list(SOURCES)[:-1])
def test_episodes_have_their_expected_values(shared, run, name):
    command, path = SOURCES[name]
    expected = json.loads((shared / f"episodes/{name}.expected.json").read_text())
    splits = run(command, shared / "episodes" / path)
    assert {s: list(own) for s, own in splits.items()} == {
        s: list(map(str, keys)) for s, keys in expected["splits"].items()
    }
    assert "recipe=basic_episodes" in run.output
    cameras = {field(n) for n, entry in expected["fields"].items() if entry["kind"] == "camera"}
    assert {name for name, kind in run.kinds.items() if kind == "image"} == cameras
    for episode in expected["episodes"]:
        key = str(episode["id"])
        split = episode.get("split") or next(s for s in splits if key in splits[s])
        sample, metadata = splits[split][key], episode.get("metadata", {})
        assert sample.keys() - {"__key__", "task", "attributes"} == set(
            map(field, expected["fields"])
        )
        assert sample.get("task") == episode["task"]
        for source, entry in expected["fields"].items():
            value = sample[field(source)]
            if source in metadata:
                assert value == metadata[source]
                assert entry["dtype"] == "str" or value.dtype == entry["dtype"]
                continue
            length = episode.get("longer_fields", {}).get(source, episode["length"])
            assert list(value.shape) == [length, *entry["shape"]]
            assert value.dtype.name.startswith(entry["dtype"])
        for source, digest in episode["sha256"].items():
            assert sha256(sample[field(source)].tobytes()) == digest, source
        for source, digest in episode.get("encoded_sha256", {}).items():
            assert sha256(stored_bytes(run.out / split, key, source)) == digest, source
        for source, colours in episode["mean_colour"].items():
            means = [cv2.mean(frame)[:3] for frame in sample[field(source)]]
            np.testing.assert_allclose(means, colours, 0, 3)


def test_joined_videos_keep_every_packet(shared, run, tmp_path):
    def packets(path):
        with av.open(path) as container:
            return [bytes(packet) for packet in container.demux(video=0) if packet.size]

    raw = shared / "episodes/lerobot-v3"
    keys = run("lerobot", raw)["train"]
    for camera in (raw / "videos").iterdir():
        kept = []
        for key in keys:
            (tmp_path / "cut.mp4").write_bytes(stored_bytes(run.out / "train", key, camera.name))
            kept += packets(tmp_path / "cut.mp4")
        assert kept == [
            packet for path in sorted(camera.rglob("*.mp4")) for packet in packets(path)
        ]


def test_parquet_rows_have_their_expected_values(shared, run):
    expected = json.loads((shared / "episodes/parquet.expected.json").read_text())
    splits = run("parquet", shared / "episodes/parquet")
    assert {s: list(map(int, own)) for s, own in splits.items()} == expected["splits"]
    assert [run.kinds[n] for n in ("image", "mask", "label", "caption")] == [
        *("image", "ids", "label", "text")
    ]
    names = expected["fields"]["label"]["names"]
    labels = ocl_data.open_shards(run.out / "train").labels
    assert labels == {"label": names, "objects_category": names}
    assert "recipe=basic_ids" in run.output
    for row in expected["rows"]:
        sample = splits[row["split"]][str(row["row"])]
        assert (sample["label"], sample["caption"]) == (row["label"], row["caption"])
        assert list(sample["image"].shape) == row["image"]["shape"]
        assert list(sample["mask"].shape) == [*row["mask"]["shape"], 1]
        assert sample["objects_bbox"].shape == (len(row["objects"]["bbox"]), 4)
        for source, digest in row["sha256"].items():
            assert sha256(sample[field(source)].tobytes()) == digest, source
        for source, digest in row["encoded_sha256"].items():
            assert sha256(stored_bytes(run.out / row["split"], row["row"], source)) == digest


@pytest.mark.parametrize("name", ["maniskill", "lerobot-v3", "rlds", "parquet"])
def test_a_url_and_workers_give_the_same_tars(shared, tmp_path, name):
    (command, path), url = SOURCES[name], f"memory://{tmp_path.name}"
    memory = fsspec.filesystem("memory")
    memory.put(f"{shared}/episodes/", f"{url}/", recursive=True)
    try:
        convert(command, raw=f"{url}/{path}", out=tmp_path / "remote", samples_per_shard=2)
    finally:
        memory.rm(url, recursive=True)
    raw = shared / "episodes" / path
    convert(command, raw=raw, out=tmp_path / "local", samples_per_shard=2, workers=2)
    local, remote = (
        {name: digest for name, digest in snapshot(tmp_path / out).items() if name.endswith(".tar")}
        for out in ("local", "remote")
    )
    assert local and local == remote
