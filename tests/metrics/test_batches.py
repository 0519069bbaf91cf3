"""What the loader's evaluation batches tell the metric of their masks."""

import numpy as np
import pytest
import torch

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.metrics import ObjectDiscovery, Protocol

IDS = np.uint8([[0, 1], [2, 255]])
SLOTS = torch.eye(4)[[0, 1, 2, 2]].T.reshape(4, 2, 2)  # The slot of object 2 covers the void too.


def module(folder, masks, kind=None, **options):
    write_shards([{"m": mask} for mask in masks], folder, kinds={"m": kind} if kind else None)
    usual = {"val_shards": folder, "batch_size": 2, "num_workers": 0, "use_autopadding": True}
    return WebdatasetDataModule(folder, **usual | options)


def mbo(data, slots, field="m", video=False):
    metric = ObjectDiscovery(Protocol(("mbo",), instances=field, video=video))
    for batch in data.val_dataloader():
        metric.update(slots.expand(batch["batch_size"], *slots.shape), batch)
    return metric.compute()["mbo"].item()


@pytest.mark.parametrize(
    ("masks", "kind", "wanted"),
    [
        ([IDS] * 2, "ids", 2 / 3),
        ([IDS[..., None]] * 2, "ids:void=255", 1),
        ([np.stack([IDS < 1, IDS > 1]), np.stack([IDS < 1, IDS == 1, IDS > 1])], "planes", 1),
        ([np.stack([IDS != 1, IDS == 1])] * 2, "planes:background", 1),
    ],
)
def test_the_declared_kind_reaches_the_metric(tmp_path, masks, kind, wanted):
    data = module(tmp_path, masks, kind)
    assert mbo(data, SLOTS) == pytest.approx(wanted)
    [batch], [training] = data.val_dataloader(), data.train_dataloader()
    assert ("__kinds__" in batch, "__shapes__" in batch) == (kind != "ids", False)
    assert {*training} == {*data.element_spec("val")} == {"__key__", "m", "batch_size"}


def test_padded_pixels_are_refused_also_under_a_new_name(tmp_path):
    rename = T.Map(P.RenameFields({"m": "n"}), ["m"], batch_transform=True)
    data = module(tmp_path, [IDS, IDS[:1]], eval_transforms=[rename], num_workers=1)
    with pytest.raises(ConfigError, match=r"'n' have unequal sizes.*eval_batch_size"):
        mbo(data, SLOTS, "n")


def test_padded_frames_are_left_out(tmp_path):
    data = module(tmp_path, [np.stack([IDS] * length) for length in (1, 3)], "ids:void=255")
    assert mbo(data, SLOTS.expand(3, 4, 2, 2), video=True) == 1
