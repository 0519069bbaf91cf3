import inspect
import os
import pickle

import pytest
import torch
from omegaconf import OmegaConf

from ocl_data import from_config, register_resolvers
from ocl_data.config import instantiate
from ocl_data.config.compose import compose, shipped
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from tests.support.data import ROOT, cli, python


def test_the_base_config_lists_every_argument_with_its_default():
    base = OmegaConf.to_container(OmegaConf.load(ROOT / "configs/dataset/base.yaml"))
    listed = {
        name: value if value != {} else None for name, value in base.items() if name[0] != "_"
    }
    parameters = dict(inspect.signature(WebdatasetDataModule).parameters)
    del parameters["encoder"]  # Its own group sets it, also from before the dataset's.
    assert listed == {name: parameter.default for name, parameter in parameters.items()}


def test_every_dataset_config_builds_and_pickles_without_opening_anything(monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", "/nowhere")
    for name in shipped("dataset").keys() - {"folder"}:  # That one has no path of its own.
        made = pickle.loads(pickle.dumps(from_config(f"dataset={name}", "dataset.batch_size=3")))
        assert made.batch_size == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Name a dataset"),
        (["dataset=cocoo"], "no dataset called 'cocoo'. Did you mean 'coco'"),
        (["dataset=coco", "recipe=dinosaur_cocco"], "Did you mean 'dinosaur_coco'"),
        (["dataset=coco", "dataset.batchsize=3"], "Did you mean 'batch_size'"),
        (
            ["dataset=coco", "+dataset.batchsize=3"],
            "no argument 'batchsize'. Did you mean 'batch_size'",
        ),
        (
            ["dataset=coco", "+dataset.train_transforms.a._target_=ocl_data.transforms.Filtre"],
            "'Filter'",
        ),
        (["dataset=coco", "dataset.shuffle=windows"], "Did you mean 'window'"),
        (["dataset=coco", "dataset.batch_size=0"], "above zero"),
    ],
)
def test_mistakes_are_explained(monkeypatch, overrides, message):
    monkeypatch.setenv("DATASET_PREFIX", "/nowhere")
    with pytest.raises(ConfigError, match=message):
        from_config(*overrides)


def test_an_unset_prefix_is_named():
    with pytest.raises(ConfigError, match="DATASET_PREFIX is not set"):
        from_config("dataset=coco")


def test_one_override_sets_each_size():
    steps = compose(
        "dataset=coco", "recipe=dinosaur_coco", "dataset.image_size=448", "dataset.mask_size=320"
    )
    found = steps.dataset.eval_transforms
    assert found["03b_preprocessing"].transforms.image.size == 448
    assert found["03a_preprocessing"].transform.size == 320


def test_resolvers(monkeypatch, tmp_path):
    register_resolvers()
    register_resolvers()
    monkeypatch.setenv("RUNNING_TESTS", "Yes")
    (tmp_path / "a.yaml").write_text("[1, 2]")
    config = OmegaConf.create(
        {
            "f": "${lambda_fn:'lambda x: {k: float(\"inf\") for k in x}'}",
            "bad": "${lambda_fn:'1 + 1'}",
            "values": [
                "${eval_lambda:'lambda a, b: a * b', 3, 4}",
                "${torchvision_interpolation_mode:bicubic}",
                f"${{read_yaml:{tmp_path}/a.yaml}}",
                "${when_testing:1,2}",
            ],
        }
    )
    assert pickle.loads(pickle.dumps(config.f))("a") == {"a": float("inf")}
    twelve, mode, listed, one = config["values"]
    assert (twelve, mode.value, listed, one) == (12, "bicubic", [1, 2], 1)
    with pytest.raises(ValueError, match="not one lambda"):
        _ = config.bad


OCLF_STYLE = """
_target_: ocl.datasets.WebdatasetDataModule
train_shards: ${oc.env:DATASET_PREFIX}/clevr_with_masks/train/shard-{000000..000000}.tar
train_size: 14
val_shards: ${oc.env:DATASET_PREFIX}/clevr_with_masks/val/shard-{000000..000000}.tar
val_size: 3
batch_size: 4
train_transforms: &steps
  01_subset:
    _target_: ocl.transforms.Filter
    predicate: "${lambda_fn:'lambda visibility: visibility.sum() < 99'}"
    fields: [visibility]
  03_preprocessing:
    _target_: ocl.transforms.SimpleTransform
    batch_transform: false
    transforms:
      image:
        _target_: torchvision.transforms.Compose
        transforms:
          - _target_: torchvision.transforms.ToTensor
          - _target_: torchvision.transforms.Resize
            size: 128
            interpolation: ${torchvision_interpolation_mode:BICUBIC}
          - {_target_: torchvision.transforms.Normalize, mean: [0.5], std: [0.5]}
eval_transforms: *steps
"""


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_config_in_oclfs_style_runs_after_the_rename(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET_PREFIX", str(shared / "oclf-shards"))
    (tmp_path / "a.yaml").write_text(OCLF_STYLE)
    cli("migrate", tmp_path, "--write")
    images = []
    for config in (
        OmegaConf.create(OCLF_STYLE.replace("ocl.", "ocl_data.")),
        OmegaConf.load(tmp_path / "a.yaml"),
    ):
        loader = instantiate(config).train_dataloader()
        assert [batch["image"].shape for batch in loader] == [(4, 3, 128, 170)] * len(loader)
        images.append(next(iter(loader))["image"])
    assert not torch.equal(*images)  # Only the migrated one does without antialiasing, as OCLF did.


@pytest.mark.slow
def test_from_config_inside_a_users_hydra_program(tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "main.yaml").write_text("defaults: [dataset: shapes, recipe: null]\n")
    (tmp_path / "dataset/mine.yaml").write_text("defaults: [coco, _self_]\nbatch_size: 5\n")
    (tmp_path / "main.py").write_text(
        "import hydra, ocl_data\n"
        "@hydra.main('.', 'main', version_base='1.3')\n"
        "def main(config):\n"
        "    print(config.dataset.val_shards, ocl_data.from_config('dataset=mine').batch_size)\n"
        "main()\n"
    )
    result = python("main.py", cwd=tmp_path, env={"DATASET_PREFIX": "p", "PYTHONPATH": os.devnull})
    assert result.stdout == "p/shapes/val 5\n", result.stderr
