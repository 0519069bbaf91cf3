"""Validates stored predictions with Lightning: `validating.py FOLDER RANKS`."""

import json
import sys
from pathlib import Path

import numpy as np

from ocl_data.metrics import ObjectDiscovery, Protocol

SCORES = ("fg_ari", "ari", "mbo", "mbo_class", "miou", "pq", "image_fg_ari", "image_mbo")
PROTOCOL = Protocol(SCORES, video=True, instances="ids", ignore="ignore_mask")


def scene(seed, frames=None):
    """A video of a few frames, with slots that are related to its objects."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 2 + seed % 4, (frames or 1 + seed % 3, 4, 4), np.uint8)
    ids = coarse.repeat(3, 1).repeat(3, 2)
    slots = (coarse[:, None] == np.arange(4)[:, None, None]) + rng.random((len(ids), 4, 4, 4))
    return {
        "ids": ids,
        "class_mask": (ids + 1) // 2,
        "ignore_mask": rng.random(ids.shape) < 0.1,
        "labelled": np.ones(len(ids), bool),
        "slots": (slots / 2).astype(np.float32),
    }


def main(folder, ranks):
    import pytorch_lightning as pl

    from ocl_data.datasets import WebdatasetDataModule

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.metric, self.found = ObjectDiscovery(PROTOCOL, per_sample=True), []

        def validation_step(self, batch):
            self.metric.update(batch["slots"], batch)

        def on_validation_end(self):
            self.found.append({name: v.item() for name, v in self.metric.compute().items()})
            self.found.append(str(self.metric.per_sample))
            self.metric.reset()

    model = Model()
    strategy = "ddp" if ranks > 1 else "auto"
    trainer = pl.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, logger=False)
    for name, size in (("11", ranks + 1), ("4", 1)):
        options = {"batch_size": size, "num_workers": 0, "use_autopadding": True}
        trainer.validate(model, WebdatasetDataModule(val_shards=folder / name, **options))
    (folder / f"{ranks}-{trainer.global_rank}.json").write_text(json.dumps(model.found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
