import sys

import pytest
import torch
from PIL import Image

from tests.support.data import ROOT, python


def test_it_fits_and_validates_on_real_coco(coco, tmp_path):
    settings = ["dataset.batch_size=8", "trainer.max_steps=8", f"output_dir={tmp_path}"]
    environment = {"DATASET_PREFIX": str(coco.parent)}
    result = python(
        "scripts/train.py", "dataset=coco", "recipe=dinosaur_coco", *settings, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert "val/fg_ari" in result.stdout and Image.open(tmp_path / "slots.png").height > 700


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "message"),
    [(None, "DATASET_PREFIX is not set"), ("nowhere", "ocl-data convert shapes")],
)
def test_bad_input_gets_one_line(tmp_path, prefix, message):
    result = python(
        "scripts/train.py", f"output_dir={tmp_path}", env=prefix and {"DATASET_PREFIX": prefix}
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_foreground_ari(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts"), *sys.path])
    from slot_attention import foreground_ari

    truth = torch.tensor([0, 1, 1, 1, 2, 2, 2]).view(1, 1, 1, 7) == torch.tensor([1, 2]).view(
        2, 1, 1
    )
    scores = [
        foreground_ari(truth, torch.tensor([[slots]])).item()
        for slots in ([3, 2, 2, 2, 0, 0, 0], [0, 0, 0, 1, 1, 2, 2])
    ]
    assert scores == pytest.approx([1, 8 / 33])  # Worked out by hand from the pair counts.
