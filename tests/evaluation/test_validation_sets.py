"""Protocols as the validation sets of one Lightning run."""

import pickle

import pytest
import pytorch_lightning as pl
import torch

from ocl_data import from_config
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.metrics import ObjectDiscovery
from ocl_data.transforms import Take
from tests.evaluation.scenes import QUICK, by_colour

COCO, MOVI = ["dataset=coco", "recipe=spot_coco"], ["dataset=movi_c", "recipe=videosaur_movi"]


class Model(pl.LightningModule):
    def __init__(self, names):
        super().__init__()
        self.metrics = torch.nn.ModuleList(map(ObjectDiscovery, names))

    def validation_step(self, batch, number, dataloader_idx):
        self.metrics[dataloader_idx].update(by_colour(batch), batch)


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_run_validates_on_several_protocols(scenes, results, on_device):
    """The run's own recipe, fields and collation are another dataset's, and reach neither set."""
    sets = (f"{{overrides:{[*one, *QUICK]}}}".replace(" ", "") for one in (COCO, MOVI))
    own = (
        "dataset=clevr6",
        "recipe=slot_attention_clevr",
        f"dataset.normalize_on_device={on_device}",
    )
    data = from_config(*own, "dataset.val_shards={{a:{},b:{}}}".format(*sets), QUICK[0])
    model, options = Model(results.scores), {"logger": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", **options).validate(model, pickle.loads(pickle.dumps(data)))
    found = [{n: v.item() for n, v in metric.compute().items()} for metric in model.metrics]
    assert found == list(results.scores.values())


def test_a_sets_own_settings_go_first(scenes):
    few = {"overrides": COCO, "transforms": {"a": Take(4)}, "batch_size": 3}
    sets = {"few": few, "coco": {"overrides": COCO}, "movi": {"overrides": MOVI}}
    loaders = WebdatasetDataModule(val_shards=sets, eval_batch_size=5).val_dataloader()
    assert [(one.batch_size, len(one)) for one in loaders.values()] == [(3, 2), (5, 3), (8, 1)]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"overrides": COCO, "shards": "a"}, "`shards` and `overrides`"),
        ({"overrides": "dataset=coco recipe=spot_coco"}, "a list of texts"),
        ({"overrides": ["dataset=cocoo"]}, "The set 'a' of `val_shards`: There is no dataset"),
        ({"overrides": [*COCO, "dataset.val_shards=null"]}, "must have one val split"),
        ({"overrides": [*COCO, "dataset.normalize_on_device=true"]}, "has device steps"),
    ],
)
def test_bad_sets_are_refused(scenes, entry, message):
    with pytest.raises(ConfigError, match=message):
        WebdatasetDataModule(val_shards={"a": entry})
