"""A saved state identifies what the run reads, so a resume gives the rest once or is refused."""

import itertools
import json

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset

import ocl_data
from ocl_data import transforms as T
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError
from ocl_data.plan.items import Clips, Flagged, Rows
from ocl_data.shards.manifest import fingerprint
from tests.release.cases import fit
from tests.support.data import double, foreign_numbered, keys, numbered, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint is from step")
PASS = T.Stream(iter)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 24)


def loader(data, steps=(), batch_size=2, **options):
    options = {"num_workers": 0, "train_transforms": steps, "batch_size": batch_size} | options
    return WebdatasetDataModule(data, **options).train_dataloader()


def stopped(first, steps=2):
    """The state after some steps, and the keys that the epoch still had."""
    batches = iter(first)
    list(itertools.islice(batches, steps))
    return json.loads(json.dumps(first.state_dict())), keys(batches)


def resumed(second, state):
    second.load_state_dict(state)
    return keys(second)


STEPS = st.sampled_from(
    [
        *(T.Filter(lambda label, n=n: label != n, ["label"]) for n in (0, 1, 7)),
        *(T.Skip(n) for n in (1, 8)),
        *(T.Take(n) for n in (8, 16, 99)),
        *(T.Balance("label", weights, 16) for weights in (None, {0: 1, 1: 3}, {0: 3, 1: 1})),
        T.Repeat(2),
        T.Shuffle(3),
    ]
)


@given(st.lists(STEPS, max_size=2), st.lists(STEPS, max_size=2), st.lists(STEPS, max_size=1))
@settings(max_examples=60)
def test_other_steps_give_the_rest_of_the_epoch_or_are_refused(data, one, other, last):
    try:
        state, rest = stopped(loader(data, [*one, *last]))
    except (ConfigError, ocl_data.errors.TransformError):
        assume(False)
    assume(state["step"])
    assert resumed(loader(data, [*one, *last]), state) == rest
    try:
        found = resumed(loader(data, [*other, *last]), state)
    except (ConfigError, ocl_data.errors.TransformError):
        return
    if state["order"]["planned"]:
        assert found == rest
    else:  # What a stream gives after the saved step is up to its steps.
        assert found == keys(loader(data, [*other, *last]))[4:]
        assert keys(loader(data, [*other, *last]))[:4] == keys(loader(data, [*one, *last]))[:4]


def test_another_selection_of_the_same_size_is_refused_and_stays_so(data):
    state, _ = stopped(loader(data, [T.Take(8)]))
    other = loader(data, [T.Skip(8), T.Take(8)])
    with pytest.raises(ConfigError, match=r"other samples of the same data.*allow_data_change"):
        other.load_state_dict(state)
    with pytest.raises(ConfigError, match="other samples"):
        list(other)


def test_other_weights_of_a_mix_are_refused(data):
    def mix(weight):
        return Mix({"a": {"shards": data, "weight": weight}, "b": {"shards": data}}, 12)

    with pytest.raises(ConfigError, match="other samples"):
        resumed(loader(mix(2)), stopped(loader(mix(1)))[0])


def test_a_filter_resumes_with_and_without_its_key(data):
    state, rest = stopped(loader(data, [T.Filter(bool, ["label"])]))
    assert resumed(loader(data, [T.Filter(bool, ["label"], cache_key="v1")]), state) == rest


def test_only_columns_that_are_read_count(tmp_path):
    split = write_numbered(tmp_path, 12)
    state, rest = stopped(loader(split, fields=["x"]))
    assert state["fingerprint"] == ocl_data.open_shards(split).fingerprint
    ocl_data.derive(split, "more", double, fields=["x"])
    assert stopped(loader(split, fields=["x"]))[0] == state
    assert resumed(loader(split, fields=["x"]), state) == rest
    with_column, _ = stopped(loader(split, fields=["double"]))
    ocl_data.drop_column(split, "more")
    ocl_data.derive(split, "more", lambda sample: {"double": -sample["x"]}, fields=["x"])
    with pytest.raises(ConfigError, match="on the data"):
        resumed(loader(split, fields=["double"]), with_column)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [{"x": np.array([k + n])} for k in range(8)],
        lambda n: [{"x": torch.tensor(k + n, dtype=torch.bfloat16), "y": {"z"}} for k in range(8)],
        lambda n: [{"__key__": str(k * (n or k != 2001))} for k in range(2004)],
        lambda n: Subset(list(numbered(9)), range(n, n + 8)),
    ],
)
def test_a_sequence_is_known_by_its_samples(make):
    def of(samples):
        made = WebdatasetDataModule(samples, batch_size=len(samples) // 4, num_workers=0)
        made.collate_fn = lambda batch: {"__key__": [sample["__key__"] for sample in batch]}
        return made.train_dataloader()

    state, rest = stopped(of(make(0)))
    assert resumed(of(make(0)), state) == rest
    with pytest.raises(ConfigError, match="on the data"):
        resumed(of(make(1)), state)


def test_the_identity_of_items_is_pinned_and_lists_none():
    """Saved states hold its digest, so a change here would refuse their resume."""
    huge = Rows(10**15).span(5, 10**14).repeat(3)
    assert huge.identity() == (
        "repeated(span(rows(1000000000000000), 5, 100000000000000, False), 300000000000000, False)"
    )
    few = Clips(Flagged(Rows(9), np.packbits([1, 0, 1] * 3)), np.arange(6))
    assert (
        fingerprint([few.resample([[3, 1], [2]], [1, 2], 6).identity()])
        == "609491495badcd46fae3ebf92a6672ac"
    )


def test_a_streamed_epoch_is_only_replayed_as_it_was(data):
    state, _ = stopped(loader(data, [PASS]))
    for change in ({"num_workers": 2}, {"batch_size": 3}):
        with pytest.raises(ConfigError, match="replayed as it was"):
            resumed(loader(data, [PASS], **change), state)
    assert len(resumed(loader(data, [PASS], num_workers=2, allow_data_change=True), state)) == 24


def test_another_train_size_ends_the_same_stream(data):
    state, rest = stopped(loader(data, [PASS], train_size=24), 4)
    assert resumed(loader(data, [PASS], train_size=20), state) == rest[:12]
    with pytest.raises(ConfigError, match="only 3 steps"):
        resumed(loader(data, [PASS], train_size=6), state)


def test_a_replay_that_gives_other_samples_is_refused(data, tmp_path):
    packed = foreign_numbered(tmp_path / "a.tgz", range(24), "w:gz")
    state, rest = stopped(loader(packed))
    again = loader(packed)
    again.load_state_dict(state)
    assert again.state_dict() == state and keys(again) == rest
    for other in (loader(packed, shuffle_buffer_size=20), loader(packed, [T.Take(2)])):
        with pytest.raises(ConfigError, match="does not give the samples that it gave"):
            resumed(other, state)
    with pytest.warns(UserWarning, match="may repeat or miss"):
        resumed(loader(packed, shuffle_buffer_size=20, allow_data_change=True), state)


def test_lightning_checks_a_replay_although_it_fetches_ahead(data, tmp_path):
    def module(buffer):
        return WebdatasetDataModule(data, None, None, 2, None, [T.Shuffle(buffer)], num_workers=0)

    def save(trainer, *arguments):
        if trainer.global_step == 3:
            trainer.save_checkpoint(path)

    path, saver = tmp_path / "3.ckpt", pl.Callback()
    saver.on_train_batch_end = save
    whole = fit(module(5), callbacks=[saver], max_epochs=1)
    assert fit(module(5), path, max_epochs=1) == whole[3:]
    with pytest.raises(ConfigError, match="does not give the samples that it gave"):
        fit(module(9), path, max_epochs=1)


def test_a_rest_smaller_than_the_new_batch_ends_the_epoch(data):
    state, _ = stopped(loader(data), 10)
    larger, fresh = loader(data, batch_size=6), loader(data, batch_size=6)
    assert resumed(larger, state) == []
    fresh.set_epoch(1)
    assert keys(larger) == keys(fresh)
    released = {name: value for name, value in state.items() if name != "selection"}
    assert len(resumed(loader(data, batch_size=6), released | {"version": 2})) == 6
