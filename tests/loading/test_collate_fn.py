from typing import NamedTuple

import numpy as np
import pytest
import torch

from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import (
    WebdatasetDataModule,
    collate_with_autopadding,
    collate_with_batch_size,
)
from ocl_data.errors import TransformError
from ocl_data.loading.workers.pinning import pinned

PASS = T.Stream(lambda samples: samples, ["x"])
CHAINS = {
    "planned": [],
    "streamed": [PASS],
    "planned buckets": [T.Bucket("x")],
    "streamed buckets": [PASS, T.Bucket("x")],
}
chains = pytest.mark.parametrize("steps", CHAINS.values(), ids=CHAINS)
pytestmark = pytest.mark.timeout(120)


class Pair(NamedTuple):
    keys: tuple
    values: torch.Tensor


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    samples = ({"__key__": str(n), "x": np.full(1 + n % 3, n, np.float32)} for n in range(14))
    write_shards(samples, folder)
    return folder


def loader(data, collate_fn, steps=(), workers=0, training=False, **options):
    module = WebdatasetDataModule(data, data, None, 4, None, steps, steps, workers, **options)
    module.collate_fn = collate_fn
    return module.train_dataloader() if training else module.val_dataloader()


def as_tuple(samples):
    assert type(samples) is list and type(samples[0]["x"]) is np.ndarray
    return tuple(s["__key__"] for s in samples), np.float32([s["x"][0] for s in samples])


@chains
@pytest.mark.parametrize("workers", [0, 2])
def test_it_makes_every_batch_before_the_batch_steps(data, steps, workers):
    double = T.Map(lambda batch: (batch[0], 2 * batch[1]), [], True)
    batches = list(loader(data, as_tuple, [*steps, double], workers))
    assert {(type(b), type(b[0]), type(b[1])) for b in batches} == {(tuple, tuple, torch.Tensor)}
    found = [(int(k), v) for keys, values in batches for k, v in zip(keys, values, strict=True)]
    assert sorted(found) == [(n, 2 * n) for n in range(14)]


@chains
def test_it_may_return_none(data, steps):
    assert list(loader(data, lambda samples: None, steps, 1)) == [None] * 4


@chains
def test_its_draws_follow_from_the_seed_and_the_epoch(data, steps):
    def draws(workers):
        made = loader(data, lambda samples: np.random.rand(), steps, workers, training=True)
        return [*made, *made]

    first = draws(0)
    assert len(set(first)) == len(first) >= 6 and draws(1) == first


@chains
def test_errors_name_the_keys(data, steps):
    with pytest.raises(TransformError, match=r"Collation failed on the batch with the keys \['\d"):
        list(loader(data, lambda samples: samples.clear() or 1 / 0, steps))
    with pytest.raises(TransformError, match=r"\(Map\) failed on the batch with the keys \['\d"):
        list(loader(data, as_tuple, [*steps, T.Map(lambda batch: 1 / 0, [], True)]))


@pytest.mark.parametrize("steps", [[], [PASS]])
def test_our_own_functions_decide_on_padding(data, steps):
    assert next(iter(loader(data, collate_with_autopadding, steps)))["x"].shape == (4, 3)
    with pytest.raises(TransformError, match="unequal shapes"):
        list(loader(data, collate_with_batch_size, steps, use_autopadding=True))


def test_pinning_keeps_the_containers(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    [(pair, [other])] = pinned(iter([(Pair(("a",), torch.zeros(())), [torch.ones(())])]))
    assert type(pair) is Pair and pair == (("a",), 1) and other == 2
