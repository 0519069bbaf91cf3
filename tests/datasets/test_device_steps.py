"""Device steps run or the loop stops, and no two batches get the same draws."""

import importlib
import itertools

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from pytorch_lightning.callbacks import ModelCheckpoint

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from tests.support.data import numbered
from tests.support.training import MODELS, QUIET, Model

NOISE = [T.Map(lambda batch: batch | {"noise": torch.rand(len(batch["x"]))}, ["x"], True)]


def module(count=12, batch_size=2, of=WebdatasetDataModule, keys=True, **options):
    samples = list(numbered(count))
    made = of(samples, samples, None, batch_size, num_workers=0, device_transforms=NOISE, **options)
    if not keys:
        made.collate_fn = lambda some: {"x": torch.stack([torch.tensor(s["x"]) for s in some])}
    return made


def refused():
    return pytest.raises(ConfigError, match=r"`device_transforms` .* have not run")


class Draws(Model):
    def training_step(self, batch):
        self.steps.append(batch["noise"][0].item())
        return self.weight.sum()


def trainer(package=pl, **options):
    return package.Trainer(**QUIET | {"max_epochs": 1, "enable_checkpointing": False} | options)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_lightning_refuses_a_bare_loader_at_its_first_batch_unless_the_model_runs_them(
    family, stage
):
    class Applies(MODELS[family]):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return made.apply_device_transforms(batch, training=self.trainer.training)

    made, package = module(2), importlib.import_module(family)
    loader = made.train_dataloader if stage == "fit" else made.val_dataloader
    getattr(trainer(package), stage)(Applies(), loader())
    with refused():
        getattr(trainer(package), stage)(MODELS[family](), loader())


def test_a_step_that_fetches_for_itself_is_refused_before_a_checkpoint_is_written(tmp_path):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    saving = ModelCheckpoint(tmp_path, every_n_train_steps=1)
    with refused():
        trainer(callbacks=saving, enable_checkpointing=True).fit(Fetching(), module())
    assert not list(tmp_path.iterdir())


def test_they_run_beside_a_subclasss_hooks_and_leave_nothing_in_a_checkpoint(tmp_path):
    class Own(WebdatasetDataModule):
        def setup(self, stage):
            pass

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"noise": batch["noise"] + 1}

    (fitter := trainer()).fit(model := Draws(), module(of=Own))
    assert len(model.steps) == 6 and min(model.steps) >= 1
    fitter.save_checkpoint(tmp_path / "saved")
    assert torch.load(tmp_path / "saved", weights_only=True)["callbacks"] == {}


def test_they_run_on_a_wrapper_that_reads_a_whole_pass_ahead():
    class Wrapper:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            yield from list(self.loader)

    class Wrapping(WebdatasetDataModule):
        def train_dataloader(self):
            return Wrapper(super().train_dataloader())

    trainer(limit_val_batches=0).fit(model := Draws(), module(of=Wrapping, keys=False))
    assert len(set(model.steps)) == 6


def test_another_datamodules_loader_gets_none_of_our_steps_and_needs_its_own():
    class Both(WebdatasetDataModule):
        def val_dataloader(self):
            return [super().val_dataloader(), other.val_dataloader()]

    class Notes(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.steps.append("noise" in batch)

    other = WebdatasetDataModule(val_shards=list(numbered(2)), num_workers=0)
    trainer().validate(model := Notes(), module(2, of=Both))
    assert model.steps == [True, False]
    other = module(2)
    with refused():
        trainer().validate(Notes(), module(2, of=Both))


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("fabric", [False, True])
def test_any_pass_of_a_plain_loop_is_refused_without_them(count, fabric):
    made = module(count)
    loaders = made.train_dataloader(), made.val_dataloader()
    train, val = Fabric(accelerator="cpu").setup_dataloaders(*loaders) if fabric else loaders
    assert all("noise" in made.apply_device_transforms(batch) for batch in train)
    with refused():
        list(itertools.islice(val, 10))
    loaders[1].check_device_transforms = False
    assert len(list(val)) == count // 2


@pytest.mark.parametrize(
    "options",
    [
        {"keys": False},
        {"count": 2, "batch_size": 1, "train_transforms": [T.Repeat(6)]},
        {"count": 4, "shuffle_train": False, "train_transforms": [T.Repeat(3)]},
    ],
    ids=["no keys", "single repeats", "unshuffled repeats"],
)
def test_each_batch_of_each_rank_has_its_own_draws_also_when_read_ahead(options):
    def draws(rank, ahead):
        made = module(**options, rank=rank, world_size=2)
        loader = made.train_dataloader()
        loader.check_device_transforms = False
        batches = (batch for _ in range(2) for batch in (list(loader) if ahead else loader))
        return [made.apply_device_transforms(batch)["noise"][0].item() for batch in batches]

    found = draws(0, False) + draws(1, False)
    assert len(set(found)) == len(found) >= 12 and found == draws(0, True) + draws(1, True)


@pytest.mark.parametrize("steps", [[], [T.Stream(iter)]], ids=["planned", "unsized"])
def test_draws_without_keys_differ_while_accumulating_and_resume(tmp_path, steps):
    def run(checkpoint=None, **options):
        settings = {"max_epochs": 2, "accumulate_grad_batches": 3, "limit_val_batches": 0}
        made = module(keys=False, train_transforms=steps)
        trainer(**settings, **options).fit(model := Draws(), made, ckpt_path=checkpoint)
        return model.steps

    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = run(callbacks=saving, enable_checkpointing=True)
    assert len(set(whole)) == 12 and run(tmp_path / "step=3.ckpt") == whole[9:]


@pytest.mark.parametrize("keys", [True, False])
def test_steps_know_whether_a_batch_is_for_training(keys):
    mode = [T.Map(lambda batch, training: batch | {"training": training}, ["x"], True)]
    samples = list(numbered(6))
    made = WebdatasetDataModule(samples, samples, None, 3, 2, num_workers=0, device_transforms=mode)
    if not keys:
        made.collate_fn = lambda some: {"x": torch.stack([torch.tensor(s["x"]) for s in some])}

    def is_training(batch, **given):
        return made.apply_device_transforms(dict(batch), **given)["training"]

    for batch in made.train_dataloader():
        assert is_training(batch)
        assert list(map(is_training, made.val_dataloader())) == [False] * 3
    train, val = next(iter(made.train_dataloader())), next(iter(made.val_dataloader()))
    if keys:
        assert is_training(train) and not is_training(val) and not is_training(val)
    else:
        with pytest.raises(ConfigError, match="training=True or training=False"):
            is_training(val)
        assert not is_training(val, training=False)
