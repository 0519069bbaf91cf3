"""Video files with a packet table: every frame is that of a full decode."""

import json
import os
import random

import numpy as np
import pytest

import ocl_data
from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import DataError
from ocl_data.shards import manifest
from ocl_data.storage.on_disk import OnDisk
from tests.support.data import cli, keys, make_tar, snapshot, stock_samples
from tests.support.server import Server
from tests.support.videos import drawn, encode, moving, played

SEEDS = int(os.environ.get("OCL_DATA_VIDEO_SEEDS", 400))


def loader(shards, *steps, **options):
    options = {"batch_size": 1, "num_workers": 0, "eval_transforms": steps} | options
    return WebdatasetDataModule(val_shards=shards, **options).val_dataloader()


def write(folder, files, **options):
    samples = ({"__key__": str(n), "video.mp4": data} for n, data in enumerate(files))
    write_shards(samples, folder, frame_fields=["video"], **options)
    return folder


def assert_clips(batches, videos):
    for batch in batches:
        for key, clip, frames in zip(
            *map(batch.get, ("__key__", "video", "frame_index")), strict=True
        ):
            number, first = key.split("_")
            assert int(first) == frames[0]
            assert np.array_equal(clip, videos[int(number)][frames.numpy()]), key


@pytest.fixture(scope="module")
def files():
    return [encode(moving(count, seed=count), more=":open-gop=1") for count in (20, 9, 26)]


@pytest.mark.parametrize(
    "seeds",
    [range(24), *(pytest.param(range(n, SEEDS, 4), marks=pytest.mark.slow) for n in range(24, 28))],
)
def test_every_clip_of_a_drawn_video_is_that_of_a_full_decode(tmp_path, seeds):
    for seed in seeds:
        extension, data, frames, settings = drawn(seed)
        name, rng, folder = f"video.{extension}", random.Random(seed), tmp_path / str(seed)
        write_shards([{"__key__": "0", name: data}], folder, frame_fields=["video"])
        assert np.array_equal(open_shards(folder)[0]["video"], frames), (seed, settings)
        step = T.SplitClips(rng.randint(1, 4), "video", rng.randint(1, 3), 1, "keep")
        batches = loader(folder, step)
        assert len(batches) == step.count(len(frames))
        assert_clips(batches, [frames])
        steps = [T.VideoDecoder(name), T.DecodeRandomWindow(min(3, len(frames)), name)]
        for step, times in zip(steps, (1, 4), strict=True):
            for made in step([{"__key__": "0", name: data}] * times):
                assert np.array_equal(made["video"], frames[made["decoded_indices"]]), seed


def test_real_files_give_their_expected_values(tmp_path, shared):
    root = shared / "video-files"
    expected = json.loads((root / "expected.json").read_text())
    for name, wanted in expected.items():
        path = root / "videos" / name
        sample = {f"video{path.suffix}": path.read_bytes()}
        write_shards([sample], tmp_path / name, frame_fields=["video"])
        shards, (width, height) = open_shards(tmp_path / name), wanted["display_size"]
        count = wanted["frames"]
        assert shards.metadata("video.shape")[0]["video.shape"] == (count, height, width, 3)
        [batch] = loader(tmp_path / name, T.SplitClips(2, "video", stride=count - 1))
        for frame, which in zip(batch["video"][0].numpy(), ("first", "last"), strict=True):
            halves = np.split(frame, [height // 2])
            means = [q.mean() for half in halves for q in np.split(half, [width // 2], 1)]
            np.testing.assert_allclose(means, wanted[f"{which}_quadrants"], atol=2, err_msg=name)


def test_the_member_stays_the_file_that_was_given(tmp_path, files):
    write(tmp_path, files)
    assert [sample["video.mp4"] for sample in stock_samples(tmp_path)] == files
    assert open_shards(tmp_path, fields=["video.mp4"])[1] == {"__key__": "1", "video.mp4": files[1]}
    both = open_shards(tmp_path, fields=["video", "video.mp4"])[1]
    assert both["video.mp4"] == files[1] and np.array_equal(both["video"], played(files[1]))
    assert json.loads((tmp_path / manifest.NAME).read_text())["format_version"] == 2
    cli("verify", tmp_path)


def test_a_file_on_disk_is_stored_as_its_bytes_are(tmp_path, files):
    write(tmp_path / "disk", [OnDisk.spooled([data]) for data in files])
    assert snapshot(tmp_path / "disk") == snapshot(write(tmp_path / "bytes", files))


def test_without_frame_fields_a_video_file_is_bytes(tmp_path, files):
    write_shards([{"video.mp4": files[0]}], tmp_path)
    assert open_shards(tmp_path, fields=["video"])[0]["video.mp4"] == files[0]
    assert json.loads((tmp_path / manifest.NAME).read_text())["format_version"] == 1


@pytest.mark.parametrize(
    "step",
    [
        T.SampleSlices(3, ["video"]),
        T.SplitConsecutive(4, ["video"]),
        T.SampleConsecutive(4, ["video"]),
        T.SampleClips(3, ["video"], stride=2, clips_per_video=2),
    ],
)
def test_slicers_give_the_same_on_files_as_on_arrays(tmp_path, files, step):
    arrays = ({"__key__": str(n), "video": played(data)} for n, data in enumerate(files))
    write_shards(arrays, tmp_path / "arrays", frame_fields=["video"])
    got, wanted = loader(write(tmp_path / "files", files), step), loader(tmp_path / "arrays", step)
    assert len(got) == len(wanted) and keys(got) == keys(wanted)
    assert all(a["video"].equal(b["video"]) for a, b in zip(got, wanted, strict=True))


def test_over_http_a_clip_is_one_request_for_little_more_than_its_keyframe_groups(tmp_path):
    videos = [moving(64, 128, 160, seed) for seed in range(4)]
    write(tmp_path, files := [encode(frames, b_frames=0) for frames in videos])
    server = Server(tmp_path)
    batches = list(loader(server.url, T.SampleClips(4, "video", clips_per_video=3)))
    server.stop()
    assert_clips(batches, list(map(played, files)))
    index, used = open_shards(tmp_path)._catalog.tables[0].indexes[""], 0
    for batch in batches:
        packets = index.row(int(batch["__key__"][0].split("_")[0])).members[0].frames
        first, last = (batch["frame_index"][0, [0, -1]] // 8 * 8).tolist()
        used += sum(size for _, size, _ in packets[first : last + 8])
    assert server.bytes_sent() <= used
    assert sum(name.endswith(".tar") for name in server.requests) <= len(batches)


def test_a_filter_on_the_length_reads_no_tar(tmp_path, files):
    (write(tmp_path, files) / "shard-000000.tar").write_bytes(b"")
    long = T.Filter(lambda shape: shape[0] >= 20, ["video.shape"])
    assert keys(loader(tmp_path, long)) == ["0", "2"]
    assert len(loader(tmp_path, long, T.SplitClips(5, "video"))) == 4 + 5


def test_a_changed_packet_fails_only_the_clips_that_need_it(tmp_path):
    write(tmp_path, [data := encode(moving(32), b_frames=0)])
    offset = open_shards(tmp_path)._catalog.tables[0].indexes[""].row(0).members[0].frames[17][0]
    with open(tmp_path / "shard-000000.tar", "r+b") as file:
        file.seek(offset + 6)
        file.write(b"!!")
    with pytest.raises(DataError, match=r"checksum of 'video\.mp4' in sample '0'"):
        list(loader(tmp_path, T.SplitClips(8, "video")))
    batches = list(loader(tmp_path, T.SplitClips(8, "video"), on_error="skip"))
    assert keys(batches) == ["0_0", "0_8", "0_24"]
    assert_clips(batches, [played(data)])


def test_a_damaged_video_is_not_written(tmp_path, files):
    with pytest.raises(DataError, match=r"Sample '1': cannot store 'video\.mp4': it is cut"):
        write(tmp_path, [files[0], files[1][:-200]])


@pytest.mark.parametrize("name", ["mp4", "video.mp4"])
@pytest.mark.parametrize("way", ["indexed", "scanned", "streamed"])
def test_another_programs_tar_gives_clips_and_skips_a_damaged_video(
    tmp_path, files, name, way, caplog
):
    members = {f"{n}.{name}": data for n, data in enumerate([*files, files[0][:900]])}
    tar = tmp_path / ("a.tar.gz" if way == "streamed" else "a.tar")
    make_tar(tar, members, "w:gz" if way == "streamed" else "w")
    before, step = tar.read_bytes(), T.SplitClips(4, "video", stride=2)
    if way == "indexed":
        cli("index", tmp_path, "--workers", 0)
        assert "sample '3': it is cut" in caplog.text
        assert tar.read_bytes() == before
        assert open_shards(tmp_path)[0] == {"__key__": "0", name: files[0]}
        assert len(loader(tmp_path, step, on_error="skip")) == 6
    with pytest.raises(DataError, match=r"sample '3'.*it is cut"):
        list(loader(tmp_path, step))
    batches = list(loader(tmp_path, step, on_error="skip"))
    assert keys(batches) == ["0_0", "0_8", "1_0", "2_0", "2_8", "2_16"]
    assert_clips(batches, list(map(played, files)))
    long = T.Filter(lambda shape: shape[0] >= 20, ["video.shape"])
    assert keys(loader(tmp_path, long, on_error="skip")) == ["0", "2"]


def test_indexing_again_keeps_the_tables_and_adds_those_of_new_tars(tmp_path, files, monkeypatch):
    make_tar(tmp_path / "a.tar", {"0.mp4": files[0]})
    cli("index", tmp_path, "--workers", 2)
    make_tar(tmp_path / "b.tar", {"1.mp4": files[1]})
    seen, index_video = [], ocl_data.video.indexing.index_video
    monkeypatch.setattr(
        "ocl_data.video.indexing.index_video",
        lambda data, check: seen.append(data) or index_video(data, check),
    )
    cli("index", tmp_path, "--workers", 0)
    assert seen == [files[1]] and len(loader(tmp_path, T.SplitClips(4, "video"))) == 5 + 2


def test_files_that_are_no_videos_stay_bytes(tmp_path):
    make_tar(tmp_path / "a.tar", {"0.times.ts": b"1 2 3", "0.audio.mp4": b"sound"})
    assert "packet tables" not in cli("index", tmp_path, "--workers", 0).output
    assert open_shards(tmp_path, fields=["times"])[0] == {"__key__": "0", "times.ts": b"1 2 3"}
    assert "only in ['audio', 'times']" in cli("index", tmp_path, "--videos", "v", ok=False).output


@pytest.mark.parametrize("has_column", [False, True])
def test_index_adds_tables_to_a_split_of_ours(tmp_path, files, has_column):
    samples = ({"__key__": str(n), "video.mp4": data} for n, data in enumerate(files))
    write_shards(samples, tmp_path, samples_per_shard=2)
    if has_column:
        ocl_data.derive(tmp_path, "size", lambda sample: {"size": len(sample["video.mp4"])})
    before, tars = open_shards(tmp_path), {p: p.stat() for p in tmp_path.rglob("*.tar")}
    content, fingerprint = list(before), before.fingerprint
    cli("index", tmp_path, "--workers", 0)
    assert list(open_shards(tmp_path, fingerprint=fingerprint)) == content
    assert {p: s.st_mtime_ns for p, s in tars.items()} == {
        p: p.stat().st_mtime_ns for p in tmp_path.rglob("*.tar")
    }
    batches = loader(tmp_path, T.SplitClips(4, "video"))
    assert len(batches) == 5 + 2 + 6
    assert_clips(batches, list(map(played, files)))
    assert "already has an index" in cli("index", tmp_path, ok=False).output


def test_update_derive_compact_and_repack_keep_videos_readable(tmp_path, files):
    folder, other = write(tmp_path / "a", files), encode(moving(12), "mkv")
    ocl_data.derive(folder, "last", lambda s: {"last": s["video"][-1]}, fields=["video"])
    ocl_data.update(folder, [{"__key__": "1", "video.mkv": other}], merge=True)
    ocl_data.derive(folder, "last", lambda s: {"last": s["video"][-1]}, fields=["video"])
    ocl_data.compact(folder)
    videos = [played(files[0]), played(other), played(files[2])]
    for sample, video in zip(open_shards(folder), videos, strict=True):
        assert sorted(sample) == ["__key__", "last", "video"]
        assert np.array_equal(sample["last"], video[-1])
    repacked = ["--raw", folder / "shard-000000.tar", "--out", tmp_path / "b", "--fields", "video"]
    cli("convert", "webdataset", *repacked, "--frame-fields", "video", "--workers", 0)
    for split in (folder, tmp_path / "b"):
        batches = loader(split, T.SplitClips(4, "video"))
        assert len(batches) == 5 + 3 + 6
        assert_clips(batches, videos)


def test_too_long_a_video_is_refused_before_it_is_decoded(tmp_path, files):
    with pytest.raises(DataError, match=r"member_bytes.*SampleClips"):
        open_shards(write(tmp_path, files), limits={"member_bytes": 100_000})[0]


def test_derive_says_that_it_needs_the_whole_of_too_long_a_video(tmp_path, files):
    shards, limit = write(tmp_path, files), "member_bytes=100000"
    chain = tmp_path / "chain.yaml"
    chain.write_text(
        "transforms:\n  01_copy:\n    _target_: ocl_data.transforms.Map\n"
        "    batch_transform: false\n    fields: [video]\n    transform:\n"
        "      _target_: ocl_data.preprocessing.RenameFields\n"
        "      mapping: {video: copy.npy}\n"
    )
    said = cli("derive", shards, "copy", chain, "--workers", 0, "--limit", limit, ok=False).output
    assert "--limit member_bytes" in said and "`derive` decodes whole videos" in said


@pytest.mark.parametrize("extension", ["mp4", "ts"])
def test_a_crop_at_the_left_edge_is_applied(tmp_path, extension):
    """Left to itself, FFmpeg's decoder crops there only by multiples of its memory alignment."""
    frames = moving(12, 48, 96)
    whole = played(encode(frames, extension, keyint=4))
    data = encode(frames, extension, keyint=4, more=":crop-rect=6,4,2,0")
    write_shards([{"__key__": "0", f"video.{extension}": data}], tmp_path, frame_fields=["video"])
    video = open_shards(tmp_path)[0]["video"]
    assert video.shape == (12, 44, 88, 3)
    assert np.array_equal(video, whole[:, 4:, 6:-2])
    assert_clips(loader(tmp_path, T.SplitClips(3, "video")), [video])
