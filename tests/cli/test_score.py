import json

import numpy as np
import pytest

from ocl_data import write_shards
from tests.support.data import cli

QUICK = "dataset.num_workers=0"


def score(*arguments):
    return json.loads(cli("score", *arguments, QUICK, "--json").stdout)


def test_every_fitting_protocol_gives_its_papers_scores(shared, coco, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(coco.parent))
    case = shared / "peer-golden/videosaur_coco"
    found = score(case / "slots.npz", "dataset=coco", "--partial")
    assert set(found["unfit"]) == {"spot_voc", "ocb_coco", "ctrlo_coco_panoptic"}
    assert len(found["protocols"]) == 4 and not found["unused"]
    wanted = json.loads((case / "expected.json").read_text())["scores"]
    assert found["protocols"]["videosaur_coco"]["scores"] == pytest.approx(wanted, abs=1e-4)


@pytest.fixture
def tracks(tmp_path, monkeypatch):
    """Two videos of 13 frames, whose two objects' slots swap after frame 5."""
    masks = np.zeros((13, 2, 8, 8, 1), np.uint8)
    masks[:, 0, :4] = masks[:, 1, 4:] = 1
    sample = {"video": np.zeros((13, 8, 8, 3), np.uint8), "segmentations": masks}
    samples = [{"__key__": key, **sample, "instance_iscrowd": np.zeros(2, bool)} for key in "ab"]
    write_shards(samples, tmp_path / "ytvis2021/val", frame_fields=list(sample))
    monkeypatch.setenv("DATASET_PREFIX", str(tmp_path))
    return np.concatenate([masks[:6], masks[6:, ::-1]])[..., 0].astype(np.float32)


def test_clips_take_their_frames_from_whole_videos(tmp_path, tracks):
    (folder := tmp_path / "slots").mkdir()
    for key in ("a", "b_0", "stray"):
        np.save(folder / key, tracks)
    found = score(folder, "dataset=ytvis2021")
    clips, whole = (found["protocols"][f"{name}_ytvis"] for name in ("videosaur", "slotcontrast"))
    assert (clips["scored"], whole["scored"], found["unused"]) == (4, 2, ["stray"])
    assert clips["scores"]["fg_ari"] == whole["scores"]["image_fg_ari"] == 1
    assert whole["scores"]["fg_ari"] == pytest.approx(1 / 13**2, abs=1e-5)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda slots: {"a": slots}, "no masks for the sample 'b_0'"),
        (lambda slots: {"a": slots[:9], "b": slots}, "has 9 frames, but the protocol scores"),
        (lambda slots: {"a": slots[0, 0]}, "has the shape (8, 8)"),
        (lambda slots: {"a": slots.transpose(0, 2, 3, 1), "b": slots}, "K comes before"),
        (lambda slots: {"a": slots.argmax(1)[:, None] + 1}, "These look like ids"),
        (lambda slots: {"a": np.array([{}])}, "not a NumPy file of numbers"),
    ],
)
def test_bad_predictions_are_named(tmp_path, tracks, saved, message):
    np.savez(path := tmp_path / "slots.npz", **saved(tracks))
    arguments = path, "dataset=ytvis2021", QUICK, "--protocol", "videosaur_ytvis"
    assert message in cli("score", *arguments, ok=False).output


def test_it_says_how_it_read_predictions_that_fit_nothing(tmp_path, tracks):
    np.savez(path := tmp_path / "slots.npz", a=tracks.argmax(1))
    assert "they are of images" in cli("score", path, "dataset=ytvis2021", QUICK, ok=False).output
