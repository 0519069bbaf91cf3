"""`convert videos`, and re-encoding as a column."""

import io
import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

import ocl_data
from ocl_data.convert.formats.frame_members import frames_at_rate
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.transforms import SplitClips
from ocl_data.video.encoding import reencode, resized, resized_ids, scaled_size
from tests.support import videos
from tests.support.data import cli, convert, npy, picture, python, snapshot, write

CLIP = videos.encode(videos.moving(10))


def mask(value, height=48, width=64):
    """Its left half is the object `value`."""
    ids = np.zeros((height, width), np.uint8 if value < 256 else np.uint16)
    ids[:, : width // 2] = value
    file = io.BytesIO()
    Image.fromarray(ids).save(file, "PNG")
    return file.getvalue()


def run(tmp_path, files, masks=None, out="out", **options):
    write(tmp_path / "raw", files)
    if masks:
        options["masks"] = write(tmp_path / "masks", masks)
    return convert("videos", raw=tmp_path / "raw", out=tmp_path / out, **options)


def read(folder, fields=None):
    return {s["__key__"]: s for s in ocl_data.open_shards(str(folder), fields=fields)}


def psnr(a, b):
    return 10 * np.log10(255**2 / np.mean((a.astype(float) - b) ** 2))


def test_mixed_containers_and_frame_folders_all_read_as_video(tmp_path):
    frames = videos.moving(5)
    kinds = {"mp4": "libx264", "webm": "libvpx", "avi": "mjpeg", "ts": "libx264", "gif": "gif"}
    files = {f"a.b/{e}.{e.upper()}": videos.encode(frames, e, c) for e, c in kinds.items()}
    pictures = {f"walk/f{n}.jpg": picture(seed=n) for n in (8, 9, 10)}
    mixed = {"run/1.jpg": picture(), "run/2.png": picture(format="PNG", seed=1)}
    output = run(tmp_path, files | pictures | mixed)
    assert f"dataset=folder dataset.path={tmp_path}/out recipe=basic_video" in output
    for found in read(tmp_path / "out"), read(tmp_path / "out", ["video"]):
        assert len(found) == 7
        for name, data in files.items():
            sample = found[f"a%2Eb%2F{name[4:].partition('.')[0]}"]
            assert sample.keys() == {"__key__", "video"}
            np.testing.assert_array_equal(sample["video"], videos.played(data))
        for key, own in ("walk", pictures), ("run", mixed):
            wanted = [np.array(Image.open(io.BytesIO(data))) for data in own.values()]
            np.testing.assert_allclose(found[key]["video"], wanted, atol=2)
    stored = ocl_data.open_shards(str(tmp_path / "out"), fields=["video.mp4"])
    assert stored.by_key("a%2Eb%2Fmp4")["video.mp4"] == files["a.b/mp4.MP4"]


def test_unlabelled_frames_are_marked_and_clips_cut_all_alike(tmp_path):
    masks = {f"a/frame_{n:03d}.png": mask(n + 1) for n in (0, 6)} | {"b/7.png": mask(300)}
    run(tmp_path, {"a.mp4": CLIP, "b.mp4": CLIP, "c.mp4": CLIP}, masks)
    found = read(tmp_path / "out")
    assert found["a"]["segmentations"][:, 0, 0, 0].tolist() == [1, *[255] * 5, 7, *[255] * 3]
    assert found["a"]["segmentations"][6, 0, -1, 0] == 0
    assert found["b"]["segmentations"][6:9, 0, 0, 0].tolist() == [255, 300, 255]
    assert (found["c"]["segmentations"] == 255).all() and not found["c"]["labelled"].any()
    steps = {"clips": SplitClips(3, ["video", "segmentations", "labelled"])}
    loader = WebdatasetDataModule(
        val_shards=str(tmp_path / "out"), batch_size=3, num_workers=0, eval_transforms=steps
    ).val_dataloader()
    batch = next(iter(loader))
    assert len(loader) == 3 and batch["labelled"].nonzero().tolist() == [[0, 0], [2, 0]]
    assert batch["segmentations"][2, 0, 0, 0] == 7
    for workers in 0, 1:  # One batch holds videos of uint8 and of int32.
        settings = {"batch_size": 3, "num_workers": workers, "fields": ["segmentations"]}
        [batch] = WebdatasetDataModule(
            val_shards=str(tmp_path / "out"), **settings
        ).val_dataloader()
        assert batch["segmentations"][:, 7, 0, 0, 0].tolist() == [255, 300, 255]


def test_masks_may_count_from_one(tmp_path):
    run(tmp_path, {"a.mp4": CLIP}, {f"a/{n}.png": mask(n) for n in range(1, 11)})
    assert read(tmp_path / "out")["a"]["segmentations"][:, 0, 0, 0].tolist() == [*range(1, 11)]
    run(tmp_path / "some", {"a.mp4": CLIP}, {"a/4.npy": npy(np.ones((48, 64), int))}, first_frame=1)
    assert np.flatnonzero(read(tmp_path / "some/out")["a"]["labelled"]).tolist() == [3]


FRAMES = {"a/0.jpg": picture(), "a/1.jpg": picture()}


@pytest.mark.parametrize(
    ("files", "masks", "options", "message"),
    [
        ({"a.mp4": CLIP}, {"a/5.png": mask(1)}, {}, "--first-frame 0 or"),
        ({"a.mp4": CLIP}, {"a/0.png": mask(1), "a/10.png": mask(1)}, {}, "the frames 0 to 9"),
        ({"a.mp4": CLIP}, {"a/0.png": mask(1)}, {"first_frame": 1}, "the frames 1 to 10"),
        ({"a.mp4": CLIP}, {"a/0.png": mask(1), "a/00.png": mask(1)}, {}, "of the same frame"),
        ({"a.mp4": CLIP}, {"a/first.png": mask(1)}, {}, "no frame number"),
        ({"a.mp4": CLIP}, {"a/0.png": mask(1, 64, 48)}, {"skip_damaged": True}, "upright"),
        ({"a.mp4": CLIP}, {"b/0.png": mask(1)}, {}, "belongs to no video"),
        (FRAMES, {"a/2.png": mask(1, 12, 16)}, {}, "no frame of the same name"),
        (FRAMES, {"a/1.png": mask(1)}, {"skip_damaged": True}, "is 16x12, but its mask"),
        (FRAMES | {"a/0_mask.png": mask(1)}, None, {}, "not named as two frames"),
        (FRAMES | {"a/2.jpg": picture(8, 8)}, None, {}, "2.jpg is 8x8"),
        (FRAMES | {"a/2.jpg": picture()[:400]}, None, {}, "2.jpg cannot be read"),
        (FRAMES | {"masks/a/0.png": mask(1)}, None, {}, "may hold masks"),
        (FRAMES | {"seg/0.png": mask(1)}, None, {}, "--masks none"),
        (FRAMES | {"a/preview.mp4": CLIP}, None, {}, "in no folder of a video's frames"),
        (FRAMES | {"b/0.heic": b""}, None, {}, "--ignore '*.heic'"),
        ({f"a/v{v}_{n}.jpg": picture() for v in "12" for n in "01"}, None, {}, "--join-frames"),
        ({"a.mp4": CLIP}, {f"a/{n}.png": mask(1) for n in range(5)}, {}, "at a lower rate"),
        (FRAMES, None, {"fps": 5}, "needs the frames' times"),
        ({"0.jpg": picture()}, None, {}, "name the folder around it"),
        ({"a.mp4": CLIP, "a.mov": CLIP}, None, {}, "both have the key 'a'"),
        ({"a.flv": CLIP}, None, {}, "Pass --reencode"),
        ({"a.mp4": b""}, None, {}, "a.mp4 cannot be read"),
        ({"a.mp4": b""}, None, {"skip_damaged": True}, "no video could be read"),
        ({"a.mp4": CLIP, "train/b.mp4": CLIP}, None, {}, "in no split's folder"),
        ({"a.mp4": CLIP}, None, {"ratios": "train=0.9,val=0.1"}, "leaves none"),
        ({"a.mp4": CLIP}, None, {"reencode": 255}, "even number"),
        ({"a.mp4": CLIP}, None, {"fps": 0}, "positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_input_is_refused(tmp_path, files, masks, options, message):
    assert message in " ".join(run(tmp_path, files, masks, ok=False, **options).split())


def test_a_flag_settles_each_doubt(tmp_path):
    stamps = {f"a/{time}.png": mask(n) for n, time in enumerate(["9-59", "10-00", "10-01"])}
    files = stamps | {"b.mp4": CLIP, "b.jpg": picture(), "b.srt": b""}
    write(tmp_path / "raw", files)
    convert("videos", raw=tmp_path / "raw", out=tmp_path / "out", masks="none", join_frames=True)
    assert read(tmp_path / "out")["a"]["video"][:, 0, 0, 0].tolist() == [0, 1, 2]
    masks = {f"{n}.png": mask(1) for n in range(2)}
    run(tmp_path / "first", {"a.mp4": CLIP}, masks, first_frame=0)
    assert read(tmp_path / "first/out")["a"]["labelled"].sum() == 2


def test_the_frames_of_one_video_may_lie_directly_in_jpegimages(tmp_path):
    files = {f"JPEGImages/{n}.jpg": picture() for n in range(2)}
    run(tmp_path, files | {"Annotations/1.png": mask(3, 12, 16), "Annotations/1.xml": b""})
    assert read(tmp_path / "out")["JPEGImages"]["segmentations"][:, 0, 0, 0].tolist() == [255, 3]
    assert ocl_data.open_shards(tmp_path / "out").kinds["segmentations"] == "ids"


def test_frames_without_a_mask_get_the_declared_void(tmp_path):
    files, masks = {"a.mp4": CLIP}, {"a/0.png": mask(300)}
    assert "no void value" in run(tmp_path, files, masks, ok=False, kind="segmentations=ids")
    run(tmp_path, files, masks, kind="segmentations=ids:void=-1")
    assert read(tmp_path / "out")["a"]["segmentations"][:2, 0, 0, 0].tolist() == [300, -1]


def test_splits_come_from_folders_or_ratios(tmp_path):
    files = {f"{split}/JPEGImages/v{split}/5.jpg": picture() for split in ("train", "valid")}
    output = run(tmp_path, files | {"train/Annotations/vtrain/5.png": mask(2, 12, 16)})
    assert f"dataset.val_shards={tmp_path}/out/valid" in output
    assert read(tmp_path / "out/train")["vtrain"]["segmentations"].max() == 2
    assert read(tmp_path / "out/valid")["vvalid"]["labelled"].tolist() == [False]
    assert "would mix" in run(tmp_path, {}, ok=False, ratios="a=0.5,b=0.5")
    files = {f"{n}/{m}.jpg": picture() for n in range(4) for m in range(2)}
    run(tmp_path / "b", files, ratios="train=0.75,val=0.25")
    train, val = (read(tmp_path / "b/out" / split) for split in ("train", "val"))
    assert len(val) == 1 and sorted([*train, *val]) == list("0123")


def test_a_damaged_video_is_named_and_skipping_it_keeps_finished_shards(tmp_path):
    files = {"a.mp4": CLIP, "b.mp4": CLIP[: len(CLIP) // 2], "c.mp4": CLIP}
    output = run(tmp_path, files, ok=False)
    assert "b.mp4 cannot be read" in output and "--skip-damaged" in output
    before = (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns
    for _ in range(2):
        assert f"absent from {tmp_path}/out: b.mp4" in run(tmp_path, {}, skip_damaged=True)
    assert (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns == before
    assert list(read(tmp_path / "out")) == ["a", "c"]
    steps = {"clips": SplitClips(5, ["video"])}
    for shuffle in "global", "window":
        data = WebdatasetDataModule(
            str(tmp_path / "out"),
            batch_size=4,
            num_workers=0,
            train_transforms=steps,
            shuffle=shuffle,
        )
        [batch] = data.train_dataloader()
        assert sorted(batch["__key__"]) == ["a_0", "a_5", "c_0", "c_5"]
    cli("verify", tmp_path / "out")


@pytest.mark.parametrize(
    ("times", "fps", "kept"),
    [
        (np.round(np.arange(9) / 30, 3), 15, [0, 2, 4, 6, 8]),
        (np.round(np.arange(9) / 30, 3), 30, range(9)),
        (np.arange(9) / 25, 10, [0, 2, 5, 7]),
        (np.arange(4) / 25, 1000, range(4)),
        ([0, 0.1, 0.2, 2.9, 3.0, 3.1], 1, [0, 2, 3, 4]),
        ([0.0], 5, [0]),
    ],
)
def test_the_frame_nearest_to_each_tick_is_kept_once(times, fps, kept):
    assert frames_at_rate(np.array(times), fps).tolist() == list(kept)


@pytest.mark.parametrize(("frame", "is_dropped"), [(5, False), (6, True)])
def test_masks_that_fps_drops_are_reported(tmp_path, caplog, frame, is_dropped):
    masks = {"a/0.png": mask(1), f"a/{frame}.png": mask(2)}
    run(tmp_path, {"a.mp4": CLIP}, masks, fps=5)
    assert ("such as a.mp4, have masks of frames that `--fps` drops" in caplog.text) == is_dropped
    assert read(tmp_path / "out")["a"]["labelled"].tolist() == [True, not is_dropped]


def test_fps_keeps_the_bytes_and_survives_every_way_to_a_new_index(tmp_path):
    run(tmp_path, {"a.mp4": CLIP}, {"a/0.png": mask(1), "a/5.png": mask(2)}, fps=10)
    out, kept = tmp_path / "out", [0, 2, 5, 7]

    def check(folder, fields=None):
        sample = read(folder, fields)["a"]
        np.testing.assert_array_equal(sample["video"], videos.played(CLIP)[kept])
        assert sample["source_frame"].tolist() == kept
        assert sample["segmentations"][:, 0, 0, 0].tolist() == [1, 255, 2, 255]
        assert read(folder, ["video.mp4"])["a"]["video.mp4"] == CLIP
        cli("verify", folder)

    check(out)
    convert("webdataset", raw=out, out=tmp_path / "repacked")
    check(tmp_path / "repacked")
    partial = {"raw": out, "out": tmp_path / "some", "fields": "video,segmentations"}
    assert "Add it to --fields" in convert("webdataset", ok=False, **partial)
    (tmp_path / "bare").mkdir()
    shutil.copy(out / "shard-000000.tar", tmp_path / "bare")
    cli("index", tmp_path / "bare", "--workers", 0)
    check(tmp_path / "bare", ["video", "source_frame", "segmentations"])
    ocl_data.update(str(out), [{"__key__": "a", "note": "seen"}], merge=True)
    cli("compact", out)
    check(out)


@pytest.mark.parametrize(
    ("size", "scaled"),
    [
        ((480, 854), (256, 456)),
        ((853, 480), (454, 256)),
        ((101, 203), (100, 202)),
        ((1, 9), (2, 8)),
    ],
)
def test_sizes_are_even_and_not_enlarged(size, scaled):
    assert scaled_size(*size, 256) == scaled
    ids = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    rows, columns = ((np.arange(m) + 0.5) * n // m for n, m in zip(size, scaled, strict=True))
    wanted = ids[np.ix_(rows.astype(int), columns.astype(int))]
    np.testing.assert_array_equal(resized_ids(ids, 256), wanted)


def test_reencoding_keeps_colours_and_times_and_has_short_groups():
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255), (200, 120, 40)]
    frames = np.array(colours * 3, np.uint8)[:, None, None].repeat(33, 1).repeat(45, 2)
    times = np.cumsum([0, *[0.04] * 10, *[0.5] * 7])
    data = reencode(frames, 256, times).data[:]
    np.testing.assert_allclose(videos.played(data), frames[:, :32, :44], atol=4)
    with av.open(io.BytesIO(data)) as file:
        found = list(file.decode(video=0))
    assert "".join(" IPB"[frame.pict_type] for frame in found) == "IPPPPPPPIPPPPPPPIP"
    np.testing.assert_allclose([frame.time for frame in found], times, atol=1e-4)
    tags = ("colorspace", "color_range", "color_primaries", "color_trc")
    assert [getattr(found[0], tag) for tag in tags] == [1, 1, 1, 1]
    assert b" cabac=0 " in data and b" crf=20.0 " in data and b" threads=1 " in data


def test_reencode_is_upright_resizes_masks_and_reports_its_quality(tmp_path):
    turned = videos.with_matrix(CLIP, (0, 1, -1, 0))
    masks = {"a/0.png": mask(1, 64, 48), "a/5.png": mask(2, 64, 48)}
    output = run(tmp_path, {"a.mov": turned}, masks, reencode=24, fps=5)
    sample = read(tmp_path / "out")["a"]
    upright = np.rot90(videos.played(CLIP)[[0, 5]], -1, (1, 2))
    quality = psnr(sample["video"], np.stack([resized(frame, 24) for frame in upright]))
    assert quality > 22 and f"{quality:.1f} dB at worst, in a.mov" in output
    assert sample["source_frame"].tolist() == [0, 5]
    assert sample["segmentations"][1, :, :, 0].tolist() == [[2] * 12 + [0] * 12] * 32


@pytest.mark.slow
def test_the_bytes_are_the_same_for_any_workers_and_cores_and_on_dask(tmp_path):
    distributed = pytest.importorskip("distributed")
    files = {f"{n}.mp4": videos.encode(videos.moving(20, 270, 480, n)) for n in range(3)}
    run(tmp_path, files, {"1/0.png": mask(1, 270, 480)}, reencode=256)
    options = {"raw": tmp_path / "raw", "masks": tmp_path / "masks", "reencode": 256}
    convert("videos", out=tmp_path / "two", workers=2, **options)
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with distributed.LocalCluster(n_workers=1, **local) as cluster:
        convert("videos", out=tmp_path / "dask", scheduler=cluster.scheduler_address, **options)
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from ocl_data.cli import main; main()"
    )
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    done = python("-c", script, "convert", "videos", "--out", tmp_path / "one", *words)
    assert done.returncode == 0, done.stderr
    for other in "two", "dask", "one":
        assert snapshot(tmp_path / other) == snapshot(tmp_path / "out")


@pytest.mark.parametrize("kind", ["file", "bytes", "array", "frames", "fps"])
def test_any_kind_of_video_field_is_reencoded_as_a_column(tmp_path, kind):
    frames, url = videos.moving(4, 270, 300), str(tmp_path / "out")
    ids = np.arange(4, dtype=np.uint8).reshape(4, 1, 1, 1).repeat(270, 1).repeat(300, 2)
    if kind == "fps":
        masks = {f"a/{n}.png": mask(n, 270, 300) for n in range(4)}
        run(tmp_path, {"a.mp4": videos.encode(frames)}, masks, fps=12.5)
        frames, ids = frames[::2], ids[::2]
    else:
        stored = {"array": {"video": frames}, "frames": {"video.jpg": list(frames)}}
        video = stored.get(kind) or {"video.mp4": videos.encode(frames)}
        framed = [] if kind == "bytes" else ["video", "segmentations"]
        sample = {"__key__": "a", "segmentations": ids, **video}
        ocl_data.write_shards([sample], url, frame_fields=framed)
    ocl_data.derive(url, "small", "reencoded_256")
    ocl_data.derive(url, "small_masks", "masks_256")
    steps = {"clips": SplitClips(1, ["video_256", "segmentations_256"])}
    data = WebdatasetDataModule(val_shards=url, batch_size=1, num_workers=0, eval_transforms=steps)
    loader = data.val_dataloader()
    assert len(loader) == len(frames)
    for batch, frame, own in zip(loader, frames, ids, strict=True):
        assert psnr(batch["video_256"][0, 0].numpy(), resized(frame, 256)) > 33
        assert batch["segmentations_256"].shape == (1, 1, 256, 284, 1)
        assert batch["segmentations_256"][0, 0, 0, 0] == own[0, 0]
    assert 33 < read(url, ["video_256_psnr"])["a"]["video_256_psnr"] < 60


def quadrants(frame):
    halves = np.array_split(frame, 2)
    return [quarter.mean() for half in halves for quarter in np.array_split(half, 2, axis=1)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"reencode": 256}], ids=["as it is", "reencoded"])
def test_real_video_files(tmp_path, shared, options):
    expected = json.loads((shared / "video-files/expected.json").read_text())
    convert("videos", raw=shared / "video-files/videos", out=tmp_path, **options)
    found = ocl_data.open_shards(str(tmp_path))
    assert len(found) == len(expected) == 11
    for name, entry in expected.items():
        video, size = found.by_key(name.partition(".")[0])["video"], entry["display_size"][::-1]
        assert video.shape == (entry["frames"], *(scaled_size(*size, 256) if options else size), 3)
        for number, which in (0, "first_quadrants"), (-1, "last_quadrants"):
            np.testing.assert_allclose(quadrants(video[number]), entry[which], 0, 2, err_msg=name)


def test_real_folders_of_frames(tmp_path, shared):
    root = shared / "vos-folders"
    convert("videos", raw=root, out=tmp_path / "out")
    found, expected = read(tmp_path / "out"), json.loads((root / "expected.json").read_text())
    assert found.keys() == expected.keys()
    for key, entry in expected.items():
        sample = found[key]
        assert sample["video"].shape == (len(entry["frames"]), *entry["size"][::-1], 3)
        assert sample["labelled"].tolist() == [name in entry["masks"] for name in entry["frames"]]
        for name, frame, ids in zip(
            entry["frames"], sample["video"], sample["segmentations"], strict=True
        ):
            assert (
                psnr(frame, np.array(Image.open(root / f"JPEGImages/{key}/{name}.jpg")) + 0.1) > 45
            )
            counts = {str(n): count for n, count in enumerate(np.bincount(ids.ravel())) if count}
            assert counts == entry["masks"].get(name, {"255": ids.size})
    masks = {f"chair/{p.name}": p.read_bytes() for p in (root / "Annotations/chair").iterdir()}
    masks["chair/frame_000000.png"] = (root / "extra/chair_frame_000000_rgba.png").read_bytes()
    clip = (shared / "video-files/videos/chair.mp4").read_bytes()
    run(tmp_path / "rgba", {"chair.mp4": clip}, masks)
    stored = read(tmp_path / "rgba/out", ["segmentations"])["chair"]["segmentations"]
    np.testing.assert_array_equal(stored[:11], found["chair"]["segmentations"])


def test_videos_256_gives_planned_clips_of_the_copy(tmp_path):
    masks = {"a/0.png": mask(1, 270, 300)}
    run(tmp_path, {"a.mp4": videos.encode(videos.moving(8, 270, 300))}, masks)
    url = str(tmp_path / "out")
    ocl_data.derive(url, "small", "reencoded_256")
    settings = ["recipe=basic_video", f"dataset.val_shards={url}", "dataset.num_workers=0"]
    loaders = [
        ocl_data.from_config(f"dataset={name}", *settings).val_dataloader()
        for name in ("videos", "videos_256")
    ]
    assert [len(loader.dataset) for loader in loaders] == [2, 2]
    [original], [copy] = loaders
    assert 0 < (original["video"] - copy["video"]).abs().mean() < 0.05
    assert copy["labelled"].nonzero().tolist() == [[0, 0]]
    assert (original["segmentations"] == copy["segmentations"]).all()
