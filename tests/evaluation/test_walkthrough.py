from pathlib import Path

import pytest
import torch

from tests.support.data import ROOT
from tests.test_docs import run_page


class Patches(torch.nn.Module):
    """In place of DINO ViT-S/16, whose weights would be downloaded."""

    def forward(self, pictures):
        return torch.nn.functional.unfold(pictures, 16, stride=16).mT[..., ::2]


@pytest.mark.slow
def test_the_walk_through_gives_a_table_and_a_figure(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASET_PREFIX", "outputs")
    own = ["encoder=own", f"encoder.model._target_={__name__}.Patches", "encoder.version=v1"]
    text, local = (ROOT / "docs/walkthrough.md").read_text(), "--partial --no-download --raw"
    for written, small in {
        "convert coco": f"convert coco {local} {shared}/coco",
        "convert voc2012_trainaug": f"convert voc2012_trainaug {local} {shared}/voc",
        '"encoder=dino_vits16"': str(own)[1:-1],
        "encoder=dino_vits16": " ".join(own),
        "max_steps=50_000": "max_steps=1",
    }.items():
        assert written in text
        text = text.replace(written, small)
    (page := tmp_path / "page.md").write_text(text)
    run_page(page)
    rows = [line for line in Path("table.tex").read_text().splitlines() if line.startswith("spot")]
    assert [(row.split()[0], row.count(r"\pm")) for row in rows] == [
        (r"spot\_coco", 4),
        (r"spot\_voc", 4),
    ]
    assert Path("samples.pdf").read_bytes().count(b"/Subtype /Image") > 3 * 8
