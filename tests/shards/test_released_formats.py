import numpy as np

from ocl_data import open_shards
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from tests.support.data import (
    ROOT,
    assert_same,
    cli,
)


def test_format_version_1_still_opens():
    """Written by the first release. Never write it again: add a fixture for a new version."""
    folder = ROOT / "tests/fixtures/format-1"
    shards = open_shards(folder)
    assert (
        shards.fingerprint == "bd7d10a16a20ce32e79230beca21489d"
        and "0 of 4" in cli("verify", folder).output
    )
    assert [sample["text"] for sample in shards] == ["a", "corrected", "c"]
    assert [sample["length"] for sample in shards] == [1, 9, 1]
    assert_same(shards.by_key("2")["video"], np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3) + 2)
    assert shards[0]["clip"].shape == (2, 2, 2, 3) and shards.metadata("text")[2]["text"] == "c"
    assert open_shards(folder, fingerprint="1ae783db34a142715460b86d04f26528")[1]["text"] == "b"
    made = WebdatasetDataModule(
        folder,
        batch_size=1,
        num_workers=0,
        train_transforms=[T.SampleSlices(-1, ["video", "clip"])],
    )
    made.load_state_dict(
        {
            "version": 1,
            "seed": 0,
            "epoch": 0,
            "step": 2,
            "first_step": 0,
            "earlier": [],
            "fingerprint": "bd7d10a16a20ce32e79230beca21489d",
            "order": "6 samples, global order, planned",
            "world": 1,
            "batch": 1,
            "workers": None,
            "length": 6,
            "closed": False,
        }
    )
    assert [batch["__key__"][0] for batch in made.train_dataloader()] == [
        "2_1",
        "2_0",
        "0_1",
        "0_0",
    ]
