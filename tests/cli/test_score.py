import csv
import json

import numpy as np
import pytest

from ocl_data import write_shards
from ocl_data.metrics import PROTOCOLS
from tests.support.data import cli

QUICK = "dataset.num_workers=0"


def score(*arguments):
    return json.loads(cli("score", *arguments, QUICK, "--json").stdout)


def test_every_fitting_protocol_gives_its_papers_scores(shared, coco, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(coco.parent))
    case = shared / "peer-golden/videosaur_coco"
    found = score(case / "slots.npz", "dataset=coco", "--partial")
    images = {name for name, protocol in PROTOCOLS.items() if not protocol.video}
    assert set(found["protocols"]) == {name for name in images if PROTOCOLS[name].dataset == "coco"}
    assert set(found["unfit"]) == images - set(found["protocols"]) and not found["unused"]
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


def test_several_runs_with_their_samples_and_a_figure(tmp_path, tracks):
    (swept := tmp_path / "seed=1").mkdir()
    np.savez(swept / "slots.npz", a=tracks, b=tracks)
    np.savez(other := tmp_path / "slots.npz", a=tracks, b=tracks[:1].repeat(13, 0))
    files = "--per-sample", tmp_path / "samples.csv", "--figure", tmp_path / "worst.png"
    chosen = "--protocol", "videosaur_ytvis", "--protocol", "slotcontrast_ytvis", "--count", "1"
    small = "dataset.image_size=8", QUICK
    printed = cli("score", swept / "slots.npz", other, *small, *chosen, *files, "--format", "csv")
    _, whole = csv.DictReader(printed.stdout.splitlines())
    swapped = 100 / 13**2
    assert float(whole["fg_ari"]) == pytest.approx((3 * swapped + 100) / 4, abs=1e-3)
    assert float(whole["fg_ari_std"]) == pytest.approx((100 - swapped) / 2 / 2**0.5, abs=1e-3)
    rows = csv.DictReader((tmp_path / "samples.csv").read_text().splitlines())
    assert [row["key"] for row in rows] == ["a_0", "a_6", "b_0", "b_6", "a_0", "b_0"]
    assert (tmp_path / "worst.png").read_bytes().startswith(b"\x89PNG")


def test_runs_on_different_samples_have_no_mean(tmp_path, tracks):
    np.savez(first := tmp_path / "1.npz", a=tracks, b=tracks)
    np.savez(second := tmp_path / "2.npz", a=tracks)
    arguments = "--protocol", "videosaur_ytvis", "--partial", "dataset.image_size=8", QUICK
    assert "only some have 'b_0'" in cli("score", first, second, *arguments, ok=False).output
    assert "named twice" in cli("score", first, first, *arguments, ok=False).output
    assert "does not exist" in cli("score", first, "3.npz", *arguments, ok=False).output
