import importlib
import warnings

import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateFinder, ModelCheckpoint

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, OclDataError
from tests.support.data import jitter, write_numbered
from tests.support.training import MODELS, QUIET, Model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 9)


def module(data, kind="planned", batch_size=2, **options):
    """An epoch has four batches."""
    steps = {"b": T.Map(jitter, ["x"], False)} | (
        {} if kind == "planned" else {"a": T.Stream(iter)}
    )
    size = 9 if kind == "sized" else None
    return WebdatasetDataModule(data, data, None, batch_size, None, steps, None, 0, size, **options)


def fit(made, checkpoint=None, saving=None, model=None, **options):
    model = model or Model()
    trainer = pl.Trainer(callbacks=saving, enable_checkpointing=bool(saving), **QUIET | options)
    trainer.fit(model, datamodule=made, ckpt_path=checkpoint)
    return model


def plain(made, epochs):
    loader = made.train_dataloader()
    return [(b["__key__"], b["noise"].tolist()) for _ in range(epochs) for b in loader]


EPOCHS, STEPS = {"max_epochs": 3}, {"max_steps": 12}
# How the checkpoint is taken, how the run is resumed, and the batch that it must go on with.
CASES = {
    "after batch 2, epochs": ({"every_n_train_steps": 2}, 2, EPOCHS, 2),
    "after batch 2, steps": ({"every_n_train_steps": 2}, 2, STEPS, 2),
    "after batch 4, epochs": ({"every_n_train_steps": 4}, 4, EPOCHS, 4),
    "after batch 4, steps": ({"every_n_train_steps": 4}, 4, STEPS, 4),
    "validation end, epochs": ({"save_on_train_epoch_end": False}, 4, EPOCHS, 4),
    "validation end, steps": ({"save_on_train_epoch_end": False}, 4, STEPS, 4),
    "epoch end, epochs": ({}, 4, EPOCHS, 4),
    "epoch end, steps": ({}, 4, STEPS, 4),
    "max_steps hit, steps": ({}, 2, STEPS, 2),
    "max_steps hit, epochs": ({}, 2, EPOCHS, 2),
    "in the second epoch": ({"every_n_train_steps": 1}, 7, EPOCHS, 7),
}


@pytest.mark.parametrize("kind", ["planned", "sized", "unsized"])
@pytest.mark.parametrize("case", CASES)
def test_resume_gives_the_batches_of_an_unbroken_run(data, tmp_path, case, kind):
    saving, step, limit, first = CASES[case]
    callback = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    stop = {"max_steps": 2} if "max_steps hit" in case else limit
    unbroken = plain(module(data, kind), 3)
    before = fit(module(data, kind), saving=callback, **stop)
    assert before.steps == unbroken[: len(before.steps)]
    resumed = fit(module(data, kind, seed=5), tmp_path / f"step={step}.ckpt", **limit)
    assert resumed.steps == unbroken[first:]
    assert {n - first for n in (4, 8, 12) if n > first} <= set(resumed.validated)


@pytest.mark.parametrize("kind", ["planned", "unsized"])
@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 3},
        {"val_check_interval": 2},
        {"reload_dataloaders_every_n_epochs": 1},
        {"accumulate_grad_batches": 2, "num_sanity_val_steps": 2},
    ],
    ids=str,
)
def test_resume_with_other_trainer_settings(data, tmp_path, kind, options):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(module(data, kind), saving=saving, **EPOCHS, **options).steps
    taken = options.get("limit_train_batches", 4)
    assert whole == [s for n, s in enumerate(plain(module(data, kind), 3)) if n % 4 < taken]
    for step in (2, 3, 5):
        resumed = fit(module(data, kind), tmp_path / f"step={step}.ckpt", **EPOCHS, **options)
        assert resumed.steps == whole[step * options.get("accumulate_grad_batches", 1) :]


def test_resume_when_the_model_asks_for_the_step_count_early(data, tmp_path):
    class Scheduled(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12
            return super().configure_optimizers()

    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(module(data), saving=saving, model=Scheduled(), **EPOCHS).steps
    assert (
        fit(module(data), tmp_path / "step=6.ckpt", model=Scheduled(), **EPOCHS).steps == whole[6:]
    )


@pytest.mark.parametrize(("step", "batch_size"), [(1, 1), (1, 4), (3, 1), (3, 4), (4, 1), (4, 4)])
def test_another_batch_size_warns_finishes_the_epoch_and_validates(
    data, tmp_path, step, batch_size
):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(module(data), saving=saving, max_epochs=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit(
            module(data, batch_size=batch_size), tmp_path / f"step={step}.ckpt", max_epochs=2
        )
    rest = (9 - 2 * step) // batch_size if step < 4 else 0
    assert model.validated == ([rest] if rest else []) + [rest + 9 // batch_size]
    assert any("global batch size of 2" in str(w.message) for w in caught) == (step < 4)


def test_validating_a_checkpoint_does_not_move_a_later_fit(data, tmp_path):
    fit(module(data, seed=5), saving=ModelCheckpoint(tmp_path, "{step}"), max_steps=6)
    made = module(data)
    pl.Trainer(**QUIET).validate(Model(), made, tmp_path / "step=6.ckpt", verbose=False)
    assert fit(made, max_epochs=1).steps == plain(module(data), 1)


def test_device_steps_know_their_epoch_and_a_spec_does_not_run_them_twice(data):
    def stamp(batch, epoch):
        return batch | {"noise": batch["noise"].mul_(-1).sign() * (epoch + 1)}

    spec = {"noise": {"dtype": "float32", "shape": [2]}}
    made = module(data, device_transforms=[T.Map(stamp, [], True)], train_spec=spec)
    assert [noise[0] for _, noise in fit(made, max_epochs=2, limit_val_batches=0).steps] == [
        -1
    ] * 4 + [-2] * 4


def test_a_look_at_the_data_does_not_move_training(data):
    class Peeking(Model):
        def on_train_batch_end(self, *args):
            next(iter(self.trainer.datamodule.train_dataloader()))

    made = module(data)
    next(iter(made.train_dataloader()))
    assert fit(made, model=Peeking(), **EPOCHS).steps == plain(module(data), 3)


def test_a_loader_can_be_passed_without_its_datamodule(data):
    model = Model()
    pl.Trainer(enable_checkpointing=False, **QUIET, **EPOCHS).fit(
        model, module(data).train_dataloader()
    )
    assert model.steps == plain(module(data), 3)


def test_the_seed_defaults_to_that_of_seed_everything(data, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "11")
    assert (
        plain(module(data), 1) == plain(module(data, seed=11), 1) != plain(module(data, seed=0), 1)
    )


@pytest.mark.parametrize("family", MODELS)
def test_all_stages_under_both_packages_without_warnings_or_leftovers(data, family):
    trainer = importlib.import_module(family).Trainer(
        max_steps=2, enable_checkpointing=False, **QUIET
    )
    made = WebdatasetDataModule(data, data, data, 2, persistent_workers=True)
    model = MODELS[family]()
    before = psutil.Process().children()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer.fit(model, made)
        for stage in (trainer.validate, trainer.test):
            assert stage(model, made, verbose=False) == [{"mean": pytest.approx(4)}]
        assert [key for batch in trainer.predict(model, made) for key in batch] == list("012345678")
    assert set(psutil.Process().children()) <= set(before)


def test_fit_needs_no_validation_split_and_predict_falls_back_to_it(data):
    assert (
        len(fit(WebdatasetDataModule(data, batch_size=2, num_workers=0), max_epochs=1).steps) == 4
    )
    made = WebdatasetDataModule("never opened", data, num_workers=0)
    assert len(pl.Trainer(**QUIET).predict(Model(), made)[0]) == 9


def test_a_lightning_that_has_moved_its_counters_is_refused(data, monkeypatch):
    monkeypatch.delattr(type(pl.Trainer(**QUIET).fit_loop), "restarted_mid_epoch")
    for given in (module(data), module(data).train_dataloader()):
        with pytest.raises(OclDataError, match=r"restarted_mid_epoch.*Install a version from 2\.5"):
            pl.Trainer(**QUIET, **EPOCHS).fit(Model(), given)


@pytest.mark.parametrize("kind", ["planned", "unsized"])
def test_a_state_from_a_plain_loop_goes_on_under_a_trainer(data, kind):
    loader, made = module(data, kind).train_dataloader(), module(data, kind)
    list(loader), next(iter(loader))
    made.load_state_dict(loader.state_dict())
    model = fit(made, max_epochs=2)
    assert model.steps == plain(module(data, kind), 3)[5:] and model.validated == [3, 7]


def test_a_second_fit_of_one_trainer_takes_the_next_epochs(data):
    made, model = module(data), Model()
    trainer = pl.Trainer(enable_checkpointing=False, max_epochs=1, **QUIET)
    trainer.fit(model, made)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, made)
    assert model.steps == plain(module(data), 3)


def test_two_loaders_of_one_datamodule_resume_apart(data, tmp_path):
    class Twice(WebdatasetDataModule):
        def train_dataloader(self):
            loaders = []
            for self.batch_size in (2, 4):
                loaders.append(super().train_dataloader())
            return loaders

    class Both(Model):
        def training_step(self, batch, batch_idx):
            return sum(super(Both, self).training_step(part, batch_idx) for part in batch)

    def made():
        return Twice(data, num_workers=0)

    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(made(), saving=saving, model=Both(), **EPOCHS).steps
    for step in (1, 2, 3, 4, 7):
        resumed = fit(made(), tmp_path / f"step={step}.ckpt", model=Both(), **EPOCHS)
        assert resumed.steps == whole[2 * step :]


def test_a_checkpoint_of_another_loader_is_refused_or_begins_its_epoch_again(data, tmp_path):
    batches = torch.utils.data.DataLoader(list(module(data).val_dataloader()), None)
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    pl.Trainer(callbacks=saving, max_epochs=2, **QUIET).fit(Model(), batches)
    with pytest.raises(ConfigError, match="holds no position"):
        fit(module(data), tmp_path / "step=7.ckpt", **EPOCHS)
    resumed = fit(module(data, allow_data_change=True), tmp_path / "step=7.ckpt", **EPOCHS)
    assert resumed.steps == plain(module(data), 3)[4:]


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        ahead = next(batches)
        for batch in batches:
            yield ahead
            ahead = batch
        yield ahead


class Proxy(Prefetcher):
    def __getattr__(self, name):
        return getattr(self.loader, name)


@pytest.mark.parametrize("limit", [4, 2])
@pytest.mark.parametrize(
    ("wrapper", "bare"), [(Prefetcher, False), (Prefetcher, True), (Proxy, False)]
)
def test_a_wrapped_loader_resumes_at_an_epochs_end_and_is_refused_within_one(
    data, tmp_path, wrapper, bare, limit
):
    class Wrapping(WebdatasetDataModule):
        def train_dataloader(self):
            return wrapper(super().train_dataloader())

    def run(step=None, saving=None, **options):
        steps, model = [T.Map(jitter, ["x"], False)], Model()
        made = Wrapping(data, None, None, 2, None, steps, num_workers=0, **options)
        settings = {"enable_checkpointing": bool(saving), "limit_train_batches": limit}
        pl.Trainer(callbacks=saving, **QUIET, **EPOCHS, **settings).fit(
            model,
            made.train_dataloader() if bare else made,
            ckpt_path=step and tmp_path / f"step={step}.ckpt",
        )
        return model.steps

    whole = run(saving=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1))
    steps = [T.Map(jitter, ["x"], False)]
    unwrapped = plain(WebdatasetDataModule(data, None, None, 2, None, steps, num_workers=0), 3)
    assert whole == [step for n, step in enumerate(unwrapped) if n % 4 < limit]
    assert run(2 * limit) == whole[2 * limit :]
    with pytest.raises(ConfigError, match="another iterable"):
        run(2 * limit - 1)  # The wrapper has read on to the next batch, or the next epoch.
    if not bare:
        assert run(2 * limit - 1, allow_data_change=True) == whole[limit:]


@pytest.mark.parametrize("per_step", [1, 2])
def test_steps_that_fetch_for_themselves_resume_or_are_refused(data, tmp_path, per_step):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            batches = [next(dataloader_iter)[0] for _ in range(per_step)]
            return sum(super(Fetching, self).training_step(batch, 0) for batch in batches)

    def resume(step):
        checkpoint = tmp_path / f"step={step}.ckpt"
        return fit(module(data), checkpoint, model=Fetching(), limit_val_batches=0, **EPOCHS).steps

    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(module(data), saving=saving, model=Fetching(), limit_val_batches=0, **EPOCHS).steps
    assert whole == plain(module(data), 3) and resume(4 // per_step) == whole[4:]
    if per_step == 1:
        assert resume(1) == whole[1:]
    else:
        with pytest.raises(ConfigError, match="Resume from the end of an epoch"):
            resume(1)


@pytest.mark.parametrize(
    ("state", "message"), [({"version": 99}, "Upgrade ocl_data"), ({"epoch": 1}, "not the state")]
)
def test_a_state_that_cannot_be_read_is_refused(data, state, message):
    with pytest.raises(ConfigError, match=message):
        module(data).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize("kind", ["planned", "unsized"])
@pytest.mark.parametrize(
    "hook", ["on_fit_start", "on_train_start", "on_train_epoch_start", "on_validation_start"]
)
def test_a_pass_from_a_hook_is_whole_and_does_not_move_a_resume(data, tmp_path, kind, hook):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole, model = fit(module(data, kind), saving=saving, **EPOCHS).steps, Model()
    made, passes = module(data, kind), []
    setattr(model, hook, lambda: passes.append(plain(made, 1)))
    resumed = fit(made, tmp_path / "step=6.ckpt", model=model, val_check_interval=3, **EPOCHS)
    assert resumed.steps == whole[6:]
    assert passes and all(one in (whole[4:8], whole[8:]) for one in passes)


@pytest.mark.parametrize("kind", ["planned", "unsized"])
@pytest.mark.parametrize("bare", [False, True])
def test_a_search_for_the_learning_rate_between_epochs_moves_nothing(data, tmp_path, kind, bare):
    class Finder(LearningRateFinder):
        def on_fit_start(self, trainer, model):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                before = len(model.steps)
                self.lr_find(trainer, model)
                del model.steps[before:]

    model, made = Model(), module(data, kind)
    model.lr, finder = 0.1, Finder(max_lr=1e-3, num_training_steps=10, update_attr=False)
    options = {"default_root_dir": tmp_path, "limit_val_batches": 0, **QUIET, **EPOCHS}
    pl.Trainer(callbacks=finder, **options).fit(model, made.train_dataloader() if bare else made)
    assert model.steps == plain(module(data, kind), 3)
