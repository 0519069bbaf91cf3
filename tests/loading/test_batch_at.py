"""Any batch of a planned epoch can be made again, alone."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError
from tests.support.data import assert_same, jitter, write_numbered


def with_rng(batch, rng):
    return batch | {"drawn": rng.random(2), "global": torch.rand(2)}


STEPS = {"a": T.Map(jitter, ["x"], False), "b": T.Map(with_rng, [], True)}
BEFORE = [None, T.Repeat(2), T.Repeat(), T.Balance("label"), T.Filter(bool, ["label"])]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 41)


def module(data, steps=STEPS, **options):
    options = {"batch_size": 4, "num_workers": 0, **options}
    steps = {"train_transforms": steps, "eval_transforms": steps}
    return WebdatasetDataModule(data, data, **steps, **options)


@settings(max_examples=12)
@given(
    first=st.sampled_from(BEFORE),
    workers=st.sampled_from([0, 0, 2]),
    place=st.sampled_from([(0, 1), (1, 2)]),
    epoch=st.integers(0, 3),
    seed=st.integers(0, 9),
)
def test_each_batch_comes_again_and_the_pass_goes_on(data, first, workers, place, epoch, seed):
    options = {"num_workers": workers, "seed": seed, "rank": place[0], "world_size": place[1]}
    plain, loader = (module(data, STEPS | {"0": first}, **options).train_dataloader() for _ in "ab")
    for each in (plain, loader):
        each.set_epoch(epoch)
    expected = list(itertools.islice(plain, 3))
    for step, batch in enumerate(itertools.islice(loader, 3)):
        state = loader.state_dict()
        assert_same(loader.batch_at(epoch, 2 - step), expected[2 - step])
        assert loader.state_dict() == state
        assert_same(batch, expected[step])


def test_evaluation_has_one_epoch_and_a_short_last_batch(data):
    loader = module(data).val_dataloader()
    assert_same(loader.batch_at(7, 10), list(loader)[10])


def test_with_a_device_its_steps_draw_as_they_did(data):
    steps = {"0": T.Repeat(2)}
    made = module(data, steps, batch_size=1, device_transforms={"a": STEPS["b"]})
    loader = made.train_dataloader()
    loader.set_epoch(1)
    seen = [made.apply_device_transforms(batch) for batch in itertools.islice(loader, 3)]
    assert_same(loader.batch_at(1, 1, device="cpu"), seen[1])
    assert "drawn" not in loader.batch_at(1, 1)


def test_an_epoch_that_was_resumed_with_another_batch_size(data):
    before = module(data).train_dataloader()
    list(itertools.islice(before, 3))
    loader = module(data, batch_size=3).train_dataloader()
    with pytest.warns(UserWarning, match="global batch size"):
        loader.load_state_dict(before.state_dict())
    rest = list(loader)
    assert_same(loader.batch_at(0, len(loader) - 1), rest[-1])
    with pytest.raises(ConfigError, match="another batch size"):
        loader.batch_at(0, 0)


@pytest.mark.parametrize(("epoch", "step"), [(0, 10), (0, -1), (-1, 0)])
def test_a_step_that_does_not_exist_is_refused(data, epoch, step):
    with pytest.raises(ConfigError, match="0 to 9"):
        module(data).train_dataloader().batch_at(epoch, step)


def test_a_streamed_split_is_refused_with_the_reason(data):
    loader = module(data, {"mine": T.Stream(iter, ["x"])}).train_dataloader()
    with pytest.raises(ConfigError, match=r"streamed, because.*'mine'"):
        loader.batch_at(np.int64(0), 0)
