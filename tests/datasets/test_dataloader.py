"""The loader in the places where a torch DataLoader goes."""

import copy
import pickle
from collections.abc import Sized
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState
from lightning_fabric import Fabric
from pytorch_lightning.strategies import DeepSpeedStrategy
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.loading import ranks
from ocl_data.loading.loader import Loader
from tests.support.data import assert_same, jitter, keys, write_numbered
from tests.support.training import QUIET, Model

KINDS = pytest.mark.parametrize("kind", ["planned", "unsized"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 25)


def module(data, kind="planned", batch_size=4, **options):
    """An epoch has six batches."""
    steps = [T.Map(jitter, ["x"], False)] + ([] if kind == "planned" else [T.Stream(iter)])
    return WebdatasetDataModule(data, data, None, batch_size, None, steps, steps, 0, **options)


def trainer(**options):
    return pl.Trainer(enable_checkpointing=False, **QUIET | options)


def plain(made, epochs):
    loader = made.train_dataloader()
    return [(b["__key__"], b["noise"].tolist()) for _ in range(epochs) for b in loader]


def test_it_has_the_attributes_of_a_dataloader_and_refuses_changes_that_it_would_ignore(data):
    loader = module(data).train_dataloader()
    assert isinstance(loader, DataLoader) and isinstance(loader, Loader)
    assert (loader.batch_size, loader.num_workers, loader.drop_last) == (4, 0, True)
    assert "train split: 6 batches of 4 on rank 0 of 1, planned" in repr(loader)
    for name in ("batch_size", "num_workers", "sampler", "worker_init_fn", "dataset"):
        with pytest.raises(AttributeError, match=f"`{name}` .* DataModule's arguments"):
            setattr(loader, name, 2)
    with pytest.raises(ConfigError, match="no other DataLoader can be built"):
        list(DataLoader(loader.dataset, sampler=loader.sampler))


def test_a_loader_without_a_length_says_so_in_every_way(data):
    loader = module(data, "unsized").train_dataloader()
    assert loader and not isinstance(loader, Sized) and not isinstance(loader.dataset, Sized)
    with pytest.raises(TypeError):
        len(loader)
    assert len(list(loader)) == 6 and len(list(loader.dataset)) == 25
    with pytest.raises(ConfigError, match="no positions"):
        loader.dataset[0]


def test_the_dataset_holds_the_samples_of_all_ranks(data):
    made = module(data, rank=1, world_size=2)
    train, val = made.train_dataloader().dataset, made.val_dataloader().dataset
    assert len(train) == len(val) == 25 and train[-1]["__key__"] == "24"
    assert train[3]["noise"] != train[3]["noise"]
    whole = [noise for batch in module(data).val_dataloader() for noise in batch["noise"].tolist()]
    assert [sample["noise"] for sample in val] == whole
    with pytest.raises(IndexError):
        val[25]


@KINDS
def test_a_loader_that_is_pickled_or_copied_goes_on_alike(data, kind):
    loader = module(data, kind).train_dataloader()
    list(loader)
    copies = pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)
    assert_same(list(map(list, copies)), [list(loader)] * 2)


@KINDS
def test_a_collate_fn_on_the_datamodule_or_on_the_loader_makes_the_batches(data, kind):
    made = module(data, kind)
    wanted = [batch["__key__"] for batch in made.val_dataloader()]
    loader = made.val_dataloader()
    list(loader)
    loader.collate_fn = made.collate_fn = lambda samples: [s["__key__"] for s in samples]
    assert list(loader) == list(made.val_dataloader()) == wanted


def test_printing_a_datamodule_opens_nothing_and_shows_no_secret():
    made = WebdatasetDataModule("s3://me:secret@nowhere/train", {"a": [{}]}, batch_size=4)
    assert "train: s3://nowhere/train in batches of 4" in str(made) and "val/a: list" in str(made)


@KINDS
@pytest.mark.parametrize("beside_torch", [False, True])
def test_overfit_batches_repeats_the_same_batches(data, kind, beside_torch):
    class First(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0] if beside_torch else batch, batch_idx)

    model, loader = First(), module(data, kind).train_dataloader()
    loaders = [loader, DataLoader(range(9), shuffle=True)] if beside_torch else loader
    trainer(overfit_batches=2, max_epochs=3).fit(model, loaders)
    assert model.steps == plain(module(data, kind), 1)[:2] * 3


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_tuner_stays_within_the_split_and_training_then_begins_at_its_start(
    data, tmp_path, mode
):
    made, model, fitter = module(data), Model(), trainer(max_epochs=2, default_root_dir=tmp_path)
    size = Tuner(fitter).scale_batch_size(model, datamodule=made, mode=mode)
    assert 16 < size == made.batch_size <= 25
    model.steps = []
    fitter.fit(model, made)
    assert model.steps == plain(module(data, batch_size=size), 2)


@KINDS
@pytest.mark.parametrize("bare", [False, True])
def test_a_search_for_the_learning_rate_uses_up_no_batch(data, tmp_path, kind, bare):
    made, model = module(data, kind), Model()
    model.lr, given = 0.1, made.train_dataloader() if bare else made
    fitter = trainer(max_epochs=2, default_root_dir=tmp_path, limit_val_batches=0)
    Tuner(fitter).lr_find(model, given, num_training=15, update_attr=False, max_lr=1e-3)
    model.steps = []
    fitter.fit(model, given)
    assert model.steps == plain(module(data, kind), 2)


def test_deepspeed_finds_the_batch_size(data):
    class Asks(Model):
        def on_fit_start(self):
            strategy = SimpleNamespace(lightning_module=self)
            self.found = DeepSpeedStrategy._auto_select_batch_size(strategy)

    trainer(max_epochs=1).fit(model := Asks(), module(data))
    assert model.found == 4 and model.steps == plain(module(data), 1)


def test_device_steps_run_on_their_own_loaders_batch_of_several(data):
    class Paired(WebdatasetDataModule):
        def train_dataloader(self):
            others = module(data, batch_size=3).train_dataloader()
            return CombinedLoader({"own": super().train_dataloader(), "b": [others]}, "max_size")

    class Notes(Model):
        def training_step(self, batch):
            self.steps.append((batch["own"] and "mark" in batch["own"], "mark" in batch["b"][0]))

    mark = [T.Map(lambda batch: batch | {"mark": 1}, ["x"], True)]
    made = Paired(data, batch_size=4, num_workers=0, device_transforms=mark)
    trainer(max_epochs=1).fit(model := Notes(), made)
    assert model.steps == [(True, False)] * 6 + [(None, False)] * 2


@KINDS
def test_fabric_gives_the_epochs_of_a_plain_loop_and_saves_the_position(data, tmp_path, kind):
    fabric, wanted = Fabric(accelerator="cpu"), module(data, kind).train_dataloader()
    loader = fabric.setup_dataloaders(module(data, kind).train_dataloader())
    assert_same([*loader, next(batches := iter(loader))], [*wanted, next(rest := iter(wanted))])
    fabric.save(tmp_path / "saved", {"loader": loader})
    resumed = fabric.setup_dataloaders(module(data, kind, seed=3).train_dataloader())
    fabric.load(tmp_path / "saved", {"loader": resumed})
    assert_same([*resumed, *resumed], [*rest, *wanted])
    batches.close()


@pytest.fixture
def accelerator():
    yield lambda **options: Accelerator(cpu=True, **options)
    AcceleratorState._reset_state(reset_partial_state=True)


@KINDS
def test_accelerate_sees_the_end_of_an_epoch_and_saves_the_position(
    data, tmp_path, accelerator, kind
):
    first, wanted = accelerator(gradient_accumulation_steps=4), plain(module(data, kind), 2)
    steps = []
    for number, _ in enumerate(first.prepare(module(data, kind).train_dataloader()), 1):
        with first.accumulate():
            steps += [number] if first.sync_gradients else []
        if number in (4, 6):
            first.save_state(tmp_path / str(number))
    assert steps == [4, 6] and not first.gradient_state.in_dataloader
    for number, passes in ((4, 2), (6, 1)):
        second = accelerator()
        loader = second.prepare(module(data, kind, seed=3).train_dataloader())
        second.load_state(tmp_path / str(number))
        assert keys(b for _ in range(passes) for b in loader) == [
            key for batch, _ in wanted[number:] for key in batch
        ]


def test_accelerate_moves_batches_unless_told_not_to(data, accelerator, monkeypatch):
    made = accelerator()
    monkeypatch.setattr(type(made), "device", torch.device("meta"))
    for placement, device in ((None, "meta"), (False, "cpu")):
        loader = made.prepare(module(data).val_dataloader(), device_placement=[placement])
        assert {batch["x"].device.type for batch in loader} == {device}


def test_what_accelerate_would_do_wrongly_is_refused(data, accelerator):
    loader = accelerator().prepare(module(data).train_dataloader())
    with pytest.raises(ConfigError, match="load_state_dict"):
        next(iter(skip_first_batches(loader, 2)))
    with pytest.raises(ConfigError, match="split_batches"):
        accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True)).prepare(loader)


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_ranks_agree_on_a_device_that_their_backend_can_send_from(backend, device):
    assert ranks.device_for(backend) == device


@KINDS
@pytest.mark.parametrize("through_sampler", [False, True])
@pytest.mark.parametrize("taken", [3, 6, 12])
def test_a_loop_that_sets_its_epochs_resumes_from_any_step(data, kind, through_sampler, taken):
    def loop(loader, epochs):
        for epoch in epochs:
            (loader.sampler if through_sampler else loader).set_epoch(epoch)
            yield from ((batch["__key__"], epoch, loader.state_dict()) for batch in loader)

    whole = list(loop(module(data, kind).train_dataloader(), [10, 20, 21]))
    resumed, (_, epoch, state) = module(data, kind).train_dataloader(), whole[taken - 1]
    resumed.load_state_dict(state)
    rest = loop(resumed, [one for one in (10, 20, 21) if one >= epoch])
    assert [step[:2] for step in rest] == [step[:2] for step in whole[taken:]]


def test_a_sampler_ignores_a_loop_that_counts_from_zero_after_a_resume(data):
    loader, resumed = module(data).train_dataloader(), module(data).train_dataloader()
    list(loader), list(loader)
    resumed.load_state_dict(loader.state_dict())
    for epoch in range(4):
        resumed.sampler.set_epoch(epoch)
        assert keys(resumed) == keys(loader)


def test_a_new_loader_follows_the_datamodules_attributes(data, tmp_path):
    made = module(data)
    made.train_dataloader()
    made.train_shards, made.shuffle_train = write_numbered(tmp_path, 8), False
    assert keys(made.train_dataloader()) == list("01234567")


def test_an_edit_in_place_reaches_the_next_loader_or_is_refused(data, tmp_path):
    more = write_numbered(tmp_path, 8)
    mix, samples = Mix({"a": {"shards": [more]}}, 4), [{"x": 0}]
    sets = {"mix": {"shards": mix}, "list": {"shards": samples}, "few": {"shards": data}}
    made = WebdatasetDataModule([data], sets, batch_size=1, num_workers=0)

    def lengths():
        return list(map(len, (made.train_dataloader(), *made.val_dataloader().values())))

    assert lengths() == [25, 4, 1, 25] and made._open("train") is made._open("train")
    made.train_shards += [more]
    mix.size, sets["few"]["transforms"] = 6, {"take": T.Take(3)}
    samples.append({"x": 1})
    assert lengths() == [33, 6, 2, 3]
    with pytest.raises(TypeError, match="Make a new one"):
        made.train_transforms.append(T.Take(3))
