import json
import zipfile

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from ocl_data import from_config, open_shards
from tests.support.data import cli, convert, snapshot, write
from tests.support.videos import encode, moving


@pytest.fixture(autouse=True)
def default_places(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path / "out"))


def clevrer(folder, number, frames):
    files = {"video": encode(frames), "annotation": json.dumps({"scene_index": number}).encode()}
    for (kind, data), extension in zip(files.items(), ("mp4", "json"), strict=True):
        write(
            folder / "data/clevrer", {f"{kind}_00000-01000/{kind}_{number:05d}.{extension}": data}
        )
    convert("clevrer", splits="train", partial=True)
    return folder / "out/clevrer/train"


def add_masks(split, *flags, ok=True):
    return cli("derive", split, "proposals", "clevrer_masks", "--workers", 0, *flags, ok=ok).output


def batch(dataset, recipe, *more):
    small = "dataset.num_workers=0", "dataset.batch_size=1", "dataset.image_size=16"
    data = from_config(f"dataset={dataset}", f"recipe={recipe}", *small, *more)
    return next(iter(data.train_dataloader()))


def test_the_masks_are_a_column_placed_by_frame_index(tmp_path):
    masks = np.random.default_rng(0).integers(0, 2, (2, 16, 16), np.uint8)
    runs = [coco_mask.encode(np.asfortranarray(mask)) for mask in masks]
    objects = [{"mask": run | {"counts": run["counts"].decode()}} for run in runs]
    frames = [{"frame_index": 2, "objects": objects}, {"frame_index": 1, "objects": objects[1:]}]

    def save(frames):
        with zipfile.ZipFile("data/clevrer/derender_proposals.zip", "w") as archive:
            text = json.dumps({"video_index": 5, "frames": frames})
            archive.writestr("any/proposal_00005.json", text)

    assert "CLEVRER_PROPOSALS" in add_masks(tmp_path, ok=False)
    (tmp_path / "data/clevrer").mkdir(parents=True)
    save(frames)
    split = clevrer(tmp_path, 5, moving(4, 16, 16))
    add_masks(split)
    files = snapshot(split)
    add_masks(split, "--refresh")
    convert("clevrer", splits="train", partial=True)
    assert snapshot(split) == files
    wanted = np.stack([0 * masks[0], masks[1], np.where(masks[0], 1, 2 * masks[1]), 0 * masks[0]])
    sample = open_shards(split)[0]
    assert np.array_equal(sample["proposal_ids"], wanted[..., None])
    assert sample["proposals"]["frames"] == frames
    cli("index", split, "--workers", 0)
    found = batch("clevrer_masks", "basic_clevrer_masks")
    assert np.array_equal(found["proposal_ids"][0], wanted) and "segmentations" not in found
    window = "dataset.train_transforms={02_decode_video:{n_consecutive_frames:2}}"
    plain = batch("clevrer", "savi_clevrer", window)
    assert plain["video"].shape[1] == 2 and "proposal_ids" not in plain
    save([*frames, {"frame_index": 4, "objects": []}])
    assert "frames 0 to 3" in add_masks(split, "--refresh", ok=False)


def test_the_published_masks(shared, tmp_path):
    split = clevrer(tmp_path, 0, moving(12, 320, 480))
    data = (shared / "clevrer-masks/proposal_00000.json").read_bytes()
    write(tmp_path / "data/clevrer", {"derender_proposals/proposal_00000.json": data})
    add_masks(split)
    expected = json.loads((shared / "clevrer-masks/expected.json").read_text())
    for number, ids in enumerate(open_shards(split)[0]["proposal_ids"][..., 0]):
        wanted = expected.get(str(number), {"areas": [], "boxes": []})
        assert np.bincount(ids.ravel())[1:].tolist() == wanted["areas"]
        for place, box in enumerate(wanted["boxes"], 1):
            y, x = np.nonzero(ids == place)
            assert [x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1] == box
