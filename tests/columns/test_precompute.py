"""The command, and when a loader takes a column."""

import logging
import shutil

import numpy as np
import pytest
import torch
from torchvision.transforms import Compose

import ocl_data
from ocl_data import compact, derive, drop_column, open_shards, precompute, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.columns import precomputed_rows
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, StorageError
from ocl_data.shards import manifest
from ocl_data.storage import Store
from tests.support.data import cli, foreign_numbered, picture, snapshot, write_videos
from tests.support.recipes import assert_identical, reopened, sample_of, unread, write_dataset
from tests.support.videos import encode, moving


def photo(number, seed=0):
    return {"__key__": str(number), "image.jpg": picture(20 + number, 30, seed=seed + number)}


@pytest.fixture
def split(tmp_path):
    samples = (photo(number) | {"label": number} for number in range(8))
    write_shards(samples, tmp_path / "split", samples_per_shard=3)
    return tmp_path / "split"


def prepare(size=12, field="image", **more):
    function = P.PrepareImage(size, **{"crop": "center", "flip": True} | more)
    return T.SimpleTransform({field: function}, False)


def module(shards, *steps, **more):
    settings = {"batch_size": 2, "num_workers": 0, "train_transforms": steps or [prepare()]}
    return WebdatasetDataModule(shards, **settings | more)


def check(data, *replaced):
    """The batches are those without columns, and each input leaves these fields unread."""
    wanted, fast = list(reopened(data, False).train_dataloader()), reopened(data)
    assert unread(fast, "train") == [set(fields) for fields in replaced]
    assert_identical(list(fast.train_dataloader()), wanted)


def columns(split):
    return manifest.require(Store(), str(split)).precomputed


class Halved:
    """A user's function that notes the heights of the pictures that it was run on."""

    seen, stops_at = [], None

    def __call__(self, image):
        if len(image) == Halved.stops_at:
            raise KeyboardInterrupt
        Halved.seen.append(len(image))
        return image[:10:2, :10:2]

    def halves(self):
        return T.Halves("v1", self)


@pytest.fixture
def halved(monkeypatch):
    monkeypatch.setattr(Halved, "seen", [])
    monkeypatch.setattr(Halved, "stops_at", None)
    monkeypatch.setattr("ocl_data.columns.precompute._PROBED_ROWS", 1)
    return T.SimpleTransform({"image": Halved()}, False)


def test_the_command_says_the_room_and_a_second_call_does_nothing(tmp_path):
    overrides = *write_dataset("coco", tmp_path), "recipe=spot_coco"
    before = snapshot(tmp_path)
    said = cli("precompute", *overrides, "--dry-run").output
    assert said.count("needs about") == 2 and "image: precomputed-" in said
    assert snapshot(tmp_path) == before
    cli("precompute", *overrides, "--workers", 2)
    [pixels] = (c for c in columns(tmp_path).values() if "PrepareImage" in str(c.derived))
    estimate = float(said.split("needs about ")[1].split()[0]) * 1e3
    assert estimate == pytest.approx(sum(shard.size for shard in pixels.shards), rel=0.05)
    made = snapshot(tmp_path)
    assert cli("precompute", *overrides).output.count("is up to date") == 2
    assert snapshot(tmp_path) == made
    assert "0 of 6 shard(s) are damaged" in cli("verify", tmp_path).output
    assert cli("info", tmp_path).output.count("Precomputed") == 2
    cli("precompute", *overrides, "--drop")
    assert snapshot(tmp_path) == before


def test_it_stops_before_writing_if_there_is_no_room(split, monkeypatch):
    usage, before = shutil.disk_usage(split), snapshot(split)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=5000))
    with pytest.raises(StorageError, match=r"needs about .* has 5.0 kB free"):
        precompute(module(split))
    assert snapshot(split) == before


def test_the_data_its_pin_and_its_states_stay_and_the_pictures_are_not_read(split, caplog):
    fingerprint, fields = open_shards(split).fingerprint, list(open_shards(split)[0])
    loader = module(split).train_dataloader()
    batches = iter(loader)
    next(batches)
    state, wanted = loader.state_dict(), list(batches)
    precompute(module(split))
    assert (open_shards(split).fingerprint, list(open_shards(split)[0])) == (fingerprint, fields)
    assert manifest.require(Store(), str(split)).is_as_written
    assert compact(split) == 0
    for shard in split.glob("*.tar"):
        shard.unlink()
    with caplog.at_level(logging.INFO, "ocl_data"):
        loader = module(split, train_fingerprint=fingerprint).train_dataloader()
    assert f"reads the column {min(columns(split))} in place of image" in caplog.text
    loader.load_state_dict(state)
    assert_identical(list(loader), wanted)


@pytest.mark.parametrize(
    "setting",
    [
        {"size": 13},
        {"crop": "random"},
        {"crop_first": 18},
        {"interpolation": "bicubic"},
        {"antialias": True},
        {"offset": "floor"},
        {"long_side": "round"},
        {"flip_first": True},
        {"max_value": 200},
    ],
    ids=str,
)
def test_another_setting_does_not_take_the_column(split, setting):
    precompute(module(split))
    check(module(split, prepare(**setting)), [])


def test_flips_and_statistics_share_a_column(split):
    precompute(module(split))
    check(module(split, prepare(flip=False, mean=[0.1, 0.2, 0.3], std=0.5)), ["image"])
    check(module(split, prepare(normalize=False)), ["image"])


def test_grey_pictures_for_three_colours_are_not_taken_from_a_column(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (4, 20, 30), np.uint8)
    write_shards(({"image": image} for image in grey), tmp_path)
    precompute(module(tmp_path))
    check(module(tmp_path), ["image"])
    check(module(tmp_path, prepare(mean=[0.1, 0.2, 0.3])), [])


def test_a_stopped_run_goes_on_and_an_update_costs_only_its_rows(split, halved, caplog):
    Halved.stops_at = 24
    with pytest.raises(KeyboardInterrupt):
        precompute(module(split, halved))
    assert not columns(split)
    Halved.seen, Halved.stops_at = [], None
    precompute(module(split, halved))
    assert Halved.seen == [20, 23, 24, 25, 26, 27]  # The probe, and the shards after the first.
    update(split, [{"__key__": "1", "label": 9}], merge=True, remove=["7"])
    check(module(split, halved), ["image"])
    update(split, [photo(4, seed=50), photo(9) | {"label": 9}], merge=True)
    check(module(split, halved), [])
    assert "2 of its rows are stale" in caplog.text
    Halved.seen = []
    precompute(module(split, halved))
    assert Halved.seen == [24, 29]
    compact(split)
    check(module(split, halved), ["image"])


def test_a_column_whose_folder_was_deleted_is_passed_over_and_made_again(split, caplog):
    precompute(module(split))
    shutil.rmtree(split / "columns")
    check(module(split), [])
    assert "files in" in caplog.text
    precompute(module(split))
    check(module(split), ["image"])
    shutil.rmtree(split / "columns")
    update(split, remove=["0"])
    assert not columns(split)


def test_columns_may_lie_behind_a_link(split, tmp_path, halved):
    (tmp_path / "large").mkdir()
    (split / "columns").symlink_to(tmp_path / "large")
    Halved.stops_at = 27
    with pytest.raises(KeyboardInterrupt):
        precompute(module(split, halved))
    Halved.seen, Halved.stops_at = [], None
    precompute(module(split, halved))
    assert Halved.seen == [20, 26, 27]
    check(module(split, halved), ["image"])
    precompute(module(split, halved), drop=True)
    assert not snapshot(tmp_path / "large")


def test_a_sample_that_fails_is_loaded_as_without_the_column(split, capsys):
    deep = np.random.default_rng(0).integers(0, 65536, (20, 30, 3), np.uint16)
    update(
        split,
        [{"__key__": "2", "image": deep}, {"__key__": "5", "label": 5}],
        drop=["image"],
        merge=True,
    )
    data = module(split, on_error="skip", max_error_share=1)
    precompute(data)
    assert "2 sample(s) could not be precomputed" in capsys.readouterr().err
    check(data, ["image"])
    assert "2" in [key for batch in reopened(data).train_dataloader() for key in batch["__key__"]]


def test_a_damaged_column_is_an_error(split):
    precompute(module(split))
    shard = split / next(iter(columns(split).values())).shards[0].path
    data = bytearray(shard.read_bytes())
    data[data.index(b"NUMPY") + 200] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DataError, match="fails the checksum"):
        list(module(split).train_dataloader())


class Brighter(P.PrepareImage):
    def __call__(self, image):
        return super().__call__(image // 2 + 100)


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, value):
        return value + self.rng.random()


def darker(sample):
    return sample | {"image": sample["image"] // 2}


def test_users_steps_before_it_prevent_it_and_those_after_it_draw_the_same(split, capsys):
    precompute(module(split))
    check(module(split, T.Map(darker, ["image"], False), prepare()), [])
    check(module(split, T.SimpleTransform({"image": Brighter(12, crop="center")}, False)), [])
    assert not precompute(module(split, T.Map(darker, ["image"], False), prepare()))
    assert "does not begin with steps" in capsys.readouterr().err
    image = Compose([P.PrepareImage(12, crop="center", flip=True), Noise(), torch.sin])
    check(module(split, T.SimpleTransform({"label": Noise(), "image": image}, False)), ["image"])


def test_shapes_copies_and_buckets_see_the_stored_picture(split):
    sized = T.Map(P.AddImageSize(), ["image"], False)
    precompute(module(split))
    check(module(split, sized, prepare()), ["image"])
    copied = T.DuplicateFields({"image": "raw"}, False)
    check(module(split, copied, prepare(), use_autopadding=True), [])
    bucketed = module(split, T.Bucket("image", by="aspect", n_buckets=2), prepare())
    check(bucketed, ["image"])
    wanted, got = (list(reopened(bucketed, use).train_data_iterator()) for use in (False, None))
    assert_identical(got, wanted)


def test_masks_are_not_taken_from_a_column_after_a_step_dropped_their_input(tmp_path):
    write_dataset("coco", tmp_path)
    masks = T.Map(P.PrepareCocoMasks(P.MaskGrid(8)), [], False)
    precompute(module(tmp_path, masks, prepare()))
    objects = ["instance_mask", "instance_category", "instance_iscrowd"]
    check(module(tmp_path, masks, prepare()), ["image", *objects])
    check(module(tmp_path, T.Map(P.DropEntries(objects), [], False), masks, prepare()), ["image"])


def test_parts_of_a_mix_and_named_sets_each_get_theirs(split, tmp_path):
    write_shards([photo(n, seed=20) for n in range(4)], other := tmp_path / "other")
    write_shards([{"rgb.jpg": picture(seed=n)} for n in range(3)], third := tmp_path / "third")
    rename = T.Map(P.RenameFields({"rgb": "image"}), ["rgb"], False)
    parts = {"a": {"shards": split}, "b": {"shards": third, "transforms": [rename]}}
    parts["c"] = {"shards": [{"image": np.zeros((14, 14, 3), np.uint8)}]}
    sets = {"other": other, "absent": tmp_path / "absent"}
    data = module(Mix(parts, 12), val_shards=sets, eval_transforms=[prepare(10)])
    assert list(precompute(data)) == list(map(str, [split, third, other]))
    check(data, ["image"], ["rgb"], [])
    assert unread(reopened(data), "val/other") == [{"image"}]
    check(module([split, other]), [])
    precompute(module([split, other]))
    check(module([other, split / "shard-000001.tar"]), ["image"])


def test_a_column_of_a_derived_field_goes_stale_and_away_with_it(split):
    derive(split, "dark", lambda sample: {"dark": sample["image"] // 2}, fields=["image"])
    precompute(data := module(split, prepare(field="dark")))
    check(data, ["dark"])
    derive(split, "dark", lambda sample: {"dark": sample["image"] // 3}, fields=["image"])
    check(data, [])
    drop_column(split, "dark")
    assert not columns(split)


def test_what_cannot_be_stored_is_named(split, tmp_path, capsys):
    fingerprint = open_shards(split).fingerprint
    update(split, remove=["0"])
    assert not precompute(module(split, train_fingerprint=fingerprint))
    foreign_numbered(tmp_path / "loose.tar", range(3))
    assert not precompute(module(tmp_path / "loose.tar", prepare(field="x")))
    write_shards([{"image.npy": np.zeros((40, 40, 3), np.uint8)}] * 2, tmp_path / "raw")
    assert not precompute(module(tmp_path / "raw", prepare(40)))
    said = capsys.readouterr().err
    assert "is pinned" in said and "`ocl-data index`" in said and "stored uncompressed" in said
    with pytest.raises(ocl_data.errors.NotFoundError):
        precompute(module(tmp_path / "absent"))
    with pytest.raises(ConfigError, match="Give overrides"):
        precompute(["dataset=coco"])


@pytest.mark.parametrize("stored_as", ["arrays", "mp4"])
def test_a_video_is_computed_in_groups_and_a_clip_reads_only_its_frames(
    tmp_path, serve, monkeypatch, stored_as
):
    def video(seed):
        frames = moving(20, 32, 48, seed)
        return {"video": frames} if stored_as == "arrays" else {"video.mp4": encode(frames)}

    write_shards(map(video, range(2)), tmp_path, frame_fields=["video"])
    lengths, call = [], P.PrepareImage.__call__
    with monkeypatch.context() as patch:
        patch.setattr(precomputed_rows, "_GROUP_BYTES", 3 * 32 * 48 * 3)
        patch.setattr(P.PrepareImage, "__call__", lambda s, v: lengths.append(len(v)) or call(s, v))
        steps = T.SampleClips(4, ["video"], stride=2), prepare(16, "video")
        precompute(module(tmp_path, *steps))
        update(tmp_path, [video(7) | {"__key__": open_shards(tmp_path)[0]["__key__"]}])
        precompute(module(tmp_path, *steps))
    assert max(lengths) == 3
    check(module(tmp_path, *steps), ["video"])
    check(module(tmp_path, T.SplitClips(8, ["video"], remainder="pad"), steps[1]), ["video"])
    check(module(tmp_path, T.SampleSlices(3, ["video"]), steps[1]), ["video"])
    check(module(tmp_path, steps[1]), ["video"])
    server = serve(tmp_path)
    list(module(server.url, *steps, use_precomputed=True).train_dataloader())
    assert server.bytes_sent() < 2 * 8 * 16 * 16 * 3


def test_a_function_that_is_not_framewise_after_all_is_not_cut(tmp_path, capsys):
    class Centred:
        def __call__(self, video):
            return video - video.mean(0)

        def halves(self):
            return T.Halves("v1", self, framewise=True)

    write_videos(tmp_path, 2)
    steps = T.SampleClips(2, ["video"]), T.SimpleTransform({"video": Centred()}, False)
    assert not precompute(module(tmp_path, *steps))
    assert "another result alone" in capsys.readouterr().err


def test_large_masks_are_gzipped_frame_by_frame(tmp_path):
    write_videos(tmp_path, 2, frames=3)
    planes = P.PrepareMask(200, "ids", max_instances=3)
    steps = T.SampleClips(2, ["segmentations"]), T.SimpleTransform({"segmentations": planes}, False)
    for data in module(tmp_path, *steps), module(tmp_path, steps[1]):
        precompute(data)
        check(data, ["segmentations"])
    [column] = columns(tmp_path).values()
    assert column.shards[0].size < 4 * 200 * 200


def test_a_column_on_an_object_store_is_written_and_read(tmp_path):
    url = f"memory://{tmp_path.name}/val"
    write_shards((sample_of("coco", number) for number in range(4)), url)
    data = module(url, T.Map(P.PrepareCocoMasks(P.MaskGrid(8)), [], False), prepare(64))
    assert not precompute(data)
    data.use_precomputed = True
    assert len(precompute(data)[url]) == 2
    wanted, got = (list(reopened(data, use).train_dataloader()) for use in (False, True))
    assert "image" in unread(reopened(data, True), "train")[0]
    assert_identical(got, wanted)


def test_a_remote_column_is_read_if_it_is_smaller_or_cached(split, serve, tmp_path):
    url = serve(split).url
    for size in 4, 64:
        precompute(module(split, prepare(size)))
    check(module(url, prepare(4)), ["image"])
    check(module(url, prepare(64)), [])
    check(module(url, prepare(64), cache_dir=tmp_path / "cache"), ["image"])
    check(module(url, prepare(64), cache_dir=tmp_path / "cache", cache_size=20_000), [])
    assert unread(module(url, prepare(64), use_precomputed=True), "train") == [{"image"}]


@pytest.mark.slow
def test_workers_and_dask_write_the_same_bytes(tmp_path):
    from distributed import LocalCluster

    def checksums(name, **where):
        precompute(*write_dataset("movi_c", tmp_path / name), "recipe=videosaur_movi", **where)
        return {n: [s.checksum for s in c.shards] for n, c in columns(tmp_path / name).items()}

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        there = checksums("dask", scheduler=cluster.scheduler_address)
    assert len(there) == 2 and there == checksums("here") == checksums("pool", workers=2)


@pytest.mark.slow
def test_spawned_workers_read_it(split):
    precompute(module(split))
    wanted = list(module(split, use_precomputed=False).train_dataloader())
    data = module(split, num_workers=1, multiprocessing_context="spawn")
    assert_identical(list(data.train_dataloader()), wanted)
