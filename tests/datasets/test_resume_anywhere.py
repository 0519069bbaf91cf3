"""A fit that is resumed from any checkpoint trains on the batches of an unbroken one."""

import itertools
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from pytorch_lightning.utilities import CombinedLoader

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from tests.support.data import jitter, numbered
from tests.support.training import QUIET

EXAMPLES = int(os.environ.get("OCL_DATA_EXAMPLES", 80))
CALLBACK_HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_start", "on_validation_batch_start", "on_validation_batch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end"),
]
HOOKS = [*CALLBACK_HOOKS, "before_transfer", "training_step", "after_manual_step", "after_fit"]
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:pytorch_lightning", "error::UserWarning:ocl_data"
)


@dataclass(frozen=True)
class Setup:
    loaders: tuple = (("planned", 4),)  # Each one's kind and batches.
    given_as: str = "datamodule"
    mode: str = "max_size_cycle"
    max_steps: int = -1
    limit_train: int | None = None
    limit_val: int | None = None
    val_interval: int | None = None
    val_every: int | None = 1
    accumulate: int = 1
    reload: int = 0
    manual: bool = False
    asks_for_length: bool = False


@st.composite
def setups(draw):
    loader = st.tuples(st.sampled_from(["planned", "sized", "unsized"]), st.integers(1, 5))
    loaders = tuple(draw(st.lists(loader, min_size=1, max_size=draw(st.sampled_from([1, 2, 3])))))
    manual, limit = draw(st.sampled_from([False] * 4 + [True])), draw(st.none() | st.integers(1, 4))
    shortest = min(limit or 9, *(count for _, count in loaders))
    interval = draw(st.none() | st.integers(1, shortest))
    return Setup(
        loaders,
        draw(st.sampled_from(["datamodule", "bare", "other datamodule"])),
        draw(st.sampled_from(["max_size_cycle", "min_size", "max_size"])),
        draw(st.just(-1) | st.integers(5, 12)),
        limit,
        draw(st.sampled_from([None, 0, 1])),
        interval,
        draw(st.sampled_from([1, 1, 2, None if interval else 1])),
        1 if manual else draw(st.sampled_from([1, 1, 2, 3])),
        draw(st.sampled_from([0, 0, 1, 2])),
        manual,
        draw(st.booleans()),
    )


def module(kind, batches, seed, of=WebdatasetDataModule):
    steps = [T.Map(jitter, ["x"], False)] + ([] if kind == "planned" else [T.Stream(iter)])
    size = 2 * batches if kind == "sized" else None
    train, val = list(numbered(2 * batches)), list(numbered(6))
    return of(train, val, None, 2, None, steps, None, 0, size, seed=seed)


def sources(setup, seed):
    """The arguments for `fit`."""

    def combined(first):
        loaders = [first, *(other.train_dataloader() for other in others)]
        return CombinedLoader(dict(enumerate(loaders)), setup.mode) if others else first

    class Own(WebdatasetDataModule):
        def train_dataloader(self):
            return combined(super().train_dataloader())

    class Other(pl.LightningDataModule):
        def train_dataloader(self):
            return combined(plain.train_dataloader())

        def val_dataloader(self):
            return plain.val_dataloader()

    plain, *others = (module(*one, seed + n) for n, one in enumerate(setup.loaders))
    if setup.given_as == "bare":
        return combined(plain.train_dataloader()), plain.val_dataloader()
    return (module(*setup.loaders[0], seed, Own) if setup.given_as == "datamodule" else Other(),)


def content(batch):
    if batch is None or "noise" in batch:
        return batch and (batch["__key__"], batch["noise"].tolist())
    return list(map(content, batch.values()))


class Model(pl.LightningModule):
    """`trained` lists what the weights were trained on, and is saved with them."""

    def __init__(self, setup, reached):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.automatic_optimization = not setup.manual
        self.asks_for_length, self.reached = setup.asks_for_length, reached
        self.trained, self.pending, self.validations = [], [], []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.reached("before_transfer")
        return batch

    def training_step(self, batch, batch_idx):
        self.reached("training_step")
        if batch_idx % self.trainer.accumulate_grad_batches == 0:  # Gradients are zeroed.
            self.pending = []
        self.pending.append((self.current_epoch, batch_idx, self.global_step, content(batch)))
        loss = (self.weight - 1) ** 2
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            self.trained, self.pending = self.trained + self.pending, []
            self.reached("after_manual_step")
        return loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.trained, self.pending = self.trained + self.pending, []

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch, batch_idx):
        self.validations[-1] += batch["__key__"]

    def configure_optimizers(self):
        if self.asks_for_length:  # Which sets the loaders up before the loop is restored.
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trained"] = list(self.trained)

    def on_load_checkpoint(self, checkpoint):
        self.trained = checkpoint["trained"]


def fit(setup, folder=None, checkpoint=None, stop_after=None, seed=0):
    """The model, and by hook the checkpoints that were saved in each of its calls."""
    saved, callback, batches = {}, pl.Callback(), itertools.count(1)

    def reached(hook):
        if hook == "on_train_batch_end" and next(batches) == stop_after:
            trainer.should_stop = True  # As `max_time` does.
        if folder is not None and hook in folder[1]:
            paths = saved.setdefault(hook, [])
            paths.append(Path(folder[0], f"{hook}-{len(paths)}.ckpt"))
            trainer.save_checkpoint(paths[-1])

    for hook in CALLBACK_HOOKS:
        setattr(callback, hook, lambda *_, hook=hook, **__: reached(hook))
    trainer = pl.Trainer(
        callbacks=[callback],
        enable_checkpointing=False,
        max_epochs=3 if setup.max_steps == -1 else 12,
        max_steps=setup.max_steps,
        limit_train_batches=setup.limit_train,
        limit_val_batches=setup.limit_val,
        val_check_interval=setup.val_interval,
        check_val_every_n_epoch=setup.val_every,
        accumulate_grad_batches=setup.accumulate,
        reload_dataloaders_every_n_epochs=setup.reload,
        **QUIET,
    )
    model = Model(setup, reached)
    trainer.fit(model, *sources(setup, seed), ckpt_path=checkpoint)
    reached("after_fit")
    return model, saved


stops = st.tuples(
    st.sampled_from(HOOKS),
    st.integers(0, 30),  # Which of that hook's calls.
    st.sampled_from([None, None, "max_steps", "should_stop"]),
    st.integers(1, 7),  # When the run is stopped in that way.
)


@given(setups(), st.lists(stops, min_size=1, max_size=2))
@settings(max_examples=EXAMPLES, phases=[Phase.explicit, Phase.generate])
@example(Setup(limit_val=0, max_steps=12), [("on_train_epoch_end", 0, "max_steps", 4)])
@example(Setup(), [("training_step", 3, None, 1), ("before_transfer", 0, None, 1)])
@example(Setup(given_as="bare", limit_train=2), [("on_train_batch_end", 1, None, 1)])
@example(Setup(asks_for_length=True), [("on_train_end", 0, "should_stop", 10)])
@example(Setup(accumulate=3), [("on_train_batch_end", 5, None, 1)])
@example(Setup(manual=True), [("after_manual_step", 3, None, 1)])
@example(Setup((("unsized", 2), ("unsized", 5))), [("on_train_batch_end", 2, None, 1)])
@example(Setup((("planned", 2), ("sized", 5)), mode="max_size"), [("training_step", 3, None, 1)])
def test_a_resumed_fit_equals_the_unbroken_one(setup, stops):
    unbroken, checkpoint = fit(setup)[0], None
    with tempfile.TemporaryDirectory() as folder:
        for number, (hook, call, how, when) in enumerate(stops):
            early = setup
            if how == "max_steps":
                early = replace(setup, max_steps=min(when, unbroken.global_step) or setup.max_steps)
            stop_after = when if how == "should_stop" else None
            saving = Path(folder, str(number)), {hook, "after_fit"}
            # The checkpoint's seed wins over that of a later run.
            saved = fit(early, saving, checkpoint, stop_after, 50 * number)[1]
            paths = saved.get(hook, saved["after_fit"])
            checkpoint = paths[call % len(paths)]
        resumed = fit(setup, None, checkpoint, seed=99)[0]
    assert resumed.trained == unbroken.trained
    assert all(keys == unbroken.validations[0] for keys in resumed.validations)
    if setup.max_steps == -1:
        assert resumed.current_epoch == 3


@given(setups())
@settings(max_examples=EXAMPLES // 4)
def test_each_loader_gives_the_epochs_of_a_plain_loop_and_a_new_order_when_cycled(setup):
    setup = replace(setup, max_steps=-1, accumulate=1)
    trained, lengths = fit(setup)[0].trained, [count for _, count in setup.loaders]
    length = min((min if setup.mode == "min_size" else max)(lengths), setup.limit_train or 9)
    assert [step[:2] for step in trained] == [(e, n) for e in range(3) for n in range(length)]
    for number, (kind, count) in enumerate(setup.loaders):
        loader = module(kind, count, number).train_dataloader()
        plain = [list(map(content, loader)) for _ in range(3)]
        own = [(e, n, batch[number] if lengths[1:] else batch) for e, n, _, batch in trained]
        assert all(batch == plain[e][n] for e, n, batch in own if n < count)
        noises = [noise for *_, batch in own if batch for noise in batch[1]]
        assert len(set(noises)) == len(noises)
