import gc
import itertools
import json
import logging
import os
import random
import threading

import cv2
import numpy as np
import psutil
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, NotFoundError, OclDataError, TransformError
from ocl_data.shards.read.reader import Fetch
from tests.support.data import (
    assert_same,
    foreign_numbered,
    jitter,
    keys,
    write_numbered,
    write_videos,
)

JITTER = T.Map(jitter, ["x"], False)


def batch_jitter(batch):
    return batch | {"batch_noise": np.random.rand(2)}


def odd_twice(samples):
    for sample in samples:
        yield sample
        if int(sample["__key__"]) % 2:
            yield sample | {"__key__": sample["__key__"] + "b"}


PLANNED = {"a": JITTER, "b": T.Map(batch_jitter, [], True)}
STREAMED = {"0": T.Stream(odd_twice, ["x"]), "1": T.Shuffle(5), **PLANNED}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("data"), 41)


def module(data, steps=None, batch_size=4, num_workers=0, **options):
    return WebdatasetDataModule(
        data, data, None, batch_size, None, steps, steps, num_workers, **options
    )


def test_an_epoch_is_planned_with_an_exact_length_and_all_fields(data):
    loader = module(data).train_dataloader()
    first, second = list(loader), list(loader)
    assert loader.planned and len(loader) == len(first) == 10
    assert set(first[0]) == {"__key__", "x", "label", "batch_size"}
    assert len(set(keys(first))) == 40 and keys(first) != keys(second)
    assert len({int(key) // 10 for key in keys(first[:3])}) >= 3


def test_sample_steps_run_in_name_order_and_batch_steps_last(data):
    def note(name, batch):
        return T.Map(
            lambda s: s | {"log": (s["log"][0] if name == "0" else s.get("log", "")) + name},
            [],
            batch,
        )

    steps = {name: note(name, name == "0") for name in ("b", "2_", "B", "0", "10_", "03a", "03_")}
    assert next(iter(module(data, steps).val_dataloader()))["log"] == "03_03a10_2_Bb0"


@pytest.mark.parametrize(
    "running",
    [
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_planned_batches_do_not_depend_on_workers(data, running):
    loaders = [module(data, PLANNED, **chosen).train_dataloader() for chosen in ({}, running)]
    for _ in range(2):
        assert_same(list(loaders[1]), list(loaders[0]))
        assert_same(next(iter(loaders[1])), next(iter(loaders[0])))  # An epoch that is left early.
    loaders[1].close()


class Noisy(P.PrepareImage):
    def __call__(self, image):
        return super().__call__(image) + torch.rand(1)


@pytest.mark.parametrize(
    "step",
    [
        P.PrepareImage(8, crop="center"),
        P.PrepareImage(8, flip=True),
        P.PrepareImage(8, crop="random"),
        P.PrepareImage(8, crop="random_resized"),
        Noisy(8),
    ],
)
def test_seeding_is_left_out_only_where_nothing_draws(tmp_path, step):
    images = np.random.default_rng(0).integers(0, 256, (16, 9, 30, 3), np.uint8)
    write_shards(({"image": image} for image in images), tmp_path)
    alone = {"a": T.SimpleTransform({"image": step}, False)}
    seeded = alone | {"b": T.Map(dict, [], False)}
    assert_same(*(list(module(tmp_path, steps).train_dataloader()) for steps in (alone, seeded)))


def test_augmentation_follows_the_sample_and_the_epoch_but_not_the_rank(data):
    def noise(*loaders):
        return {
            k: float(n)
            for x in loaders
            for b in x
            for k, n in zip(b["__key__"], b["noise"], strict=True)
        }

    alone = module(data, PLANNED, 1)
    first, second = noise(alone.train_dataloader()), noise(alone.train_dataloader())
    shared = noise(
        *(module(data, PLANNED, 5, rank=r, world_size=2).train_dataloader() for r in (0, 1))
    )
    assert shared.items() <= first.items() and len(set(first.values())) == 41
    assert not first.items() & second.items()


@pytest.mark.parametrize("steps", [PLANNED, STREAMED], ids=["planned", "streamed"])
@pytest.mark.parametrize("workers", [0, 2])
def test_evaluation_repeats_and_loading_leaves_the_generators_alone(data, steps, workers):
    def states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()

    before, made = states(), module(data, steps, num_workers=workers)
    first = list(made.val_dataloader())
    list(made.train_dataloader())
    assert_same(list(made.val_dataloader()), first)
    assert_same(states(), before)


@pytest.mark.parametrize("kind", ["planned", "streamed", "unindexed"])
def test_one_shard_on_three_ranks_with_four_workers(tmp_path, kind):
    if kind == "unindexed":
        data = foreign_numbered(tmp_path / "a.tgz", range(25), "w:gz")
    else:
        data = write_numbered(tmp_path, 25, 100)
    steps = {"a": T.Stream(iter)} if kind == "streamed" else None
    ranks = [module(data, steps, 2, 4, rank=r, world_size=3, train_size=25) for r in range(3)]
    assert sorted(int(k) for m in ranks for k in keys(m.val_dataloader())) == list(range(25))
    epoch = [keys(made.train_dataloader()) for made in ranks]
    assert list(map(len, epoch)) == [8] * 3 and len(set(itertools.chain(*epoch))) == 24


@pytest.mark.parametrize("shuffle", ["global", "window"])
@pytest.mark.parametrize("steps", [PLANNED, STREAMED], ids=["planned", "streamed"])
def test_resume_at_every_step(data, steps, shuffle):
    loader = module(data, steps, shuffle=shuffle, seed=3).train_dataloader()
    saved = [(batch, json.dumps(loader.state_dict())) for _ in range(3) for batch in loader]
    unbroken, length = [batch for batch, _ in saved], len(saved) // 3
    for taken, (_, state) in enumerate(saved[: length + 2], 1):
        resumed = module(data, steps, shuffle=shuffle).train_dataloader()
        resumed.load_state_dict(json.loads(state))
        iter(resumed)
        assert_same([*resumed, *resumed][:length], unbroken[taken : taken + length])


@given(
    st.integers(1, 3), st.integers(0, 3), st.integers(0, 3), st.integers(1, 5), st.integers(1, 9)
)
@settings(max_examples=12)
def test_a_planned_resume_may_change_workers(data, world, before, after, batch, taken):
    assume(taken < 41 // (world * batch))
    place = {"rank": world - 1, "world_size": world}
    loader = module(data, PLANNED, batch, before, **place).train_dataloader()
    batches = iter(loader)
    list(itertools.islice(batches, taken))
    resumed = module(data, PLANNED, batch, after, **place).train_dataloader()
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


def state_after(made, steps):
    loader = made.train_dataloader()
    taken = keys(itertools.islice(loader, steps))
    return taken, loader.state_dict()


def test_a_planned_resume_reads_nothing_that_was_consumed(data, monkeypatch):
    taken, state = state_after(module(data), 7)
    read, original = [], Fetch.read
    monkeypatch.setattr(Fetch, "read", lambda f, n: read.append(f.keys[n]) or original(f, n))
    resumed = module(data)
    resumed.load_state_dict(state)
    assert (
        keys(resumed.train_dataloader()) == read and len(read) == 12 and not set(read) & set(taken)
    )


def test_a_mid_epoch_resume_on_other_data_is_refused_unless_allowed(data, tmp_path):
    other, (_, state) = write_numbered(tmp_path, 40), state_after(module(data), 3)
    with pytest.raises(ConfigError, match=f"{state['fingerprint']}.*allow_data_change"):
        module(other).train_dataloader().load_state_dict(state)
    loader = module(other, allow_data_change=True).train_dataloader()
    with pytest.warns(UserWarning, match="begins again"):
        loader.load_state_dict(state)
    assert len(list(loader)) == 10
    module(other).train_dataloader().load_state_dict(state_after(module(data), 10)[1])


def test_what_streamed_workers_leave_over_is_batched(data):
    made = module(data, {"a": T.Stream(iter)}, 16, 3)
    assert [batch["batch_size"] for batch in made.train_dataloader()] == [16, 16]
    assert sorted(map(int, keys(made.val_dataloader()))) == list(range(41))
    assert not hasattr(made.train_dataloader(), "__len__")


@pytest.mark.parametrize(("size", "message"), [(80, "repeats samples"), (20, "with data left")])
def test_a_streamed_epoch_keeps_to_its_size_and_reports_it(data, caplog, size, message):
    loader = module(data, {"a": T.Stream(iter)}, train_size=size).train_dataloader()
    assert len(list(loader)) == len(loader) == size // 4
    assert message in caplog.text


def test_the_log_names_the_step_that_makes_a_split_streamed(data, caplog):
    caplog.set_level(logging.INFO, "ocl_data")
    module(data, STREAMED).train_dataloader()
    assert "streamed, because the step '0' (Stream)" in caplog.text


def test_one_switch_turns_off_every_shuffle(tmp_path):
    write_videos(tmp_path)
    inner = T.Stream(
        lambda samples: T.Pipe(samples).batch(3).flatmap(lambda b: T.Pipe(b).shuffle())
    )
    steps = {"a": inner, "b": T.SplitConsecutive(4, ["video"]), "c": T.Shuffle()}
    stored = [f"{video:07d}_{clip}" for video in range(6) for clip in range(2)]
    assert keys(module(tmp_path, steps, shuffle_train=False).train_dataloader()) == stored
    assert keys(module(tmp_path, steps).val_dataloader()) == stored
    assert keys(module(tmp_path, steps).train_dataloader()) != stored


@pytest.mark.parametrize("steps", [PLANNED, STREAMED], ids=["planned", "streamed"])
def test_leaving_an_epoch_early_leaks_nothing(data, steps):
    def held():
        return psutil.Process().children(), threading.active_count(), psutil.Process().num_fds()

    loader = module(data, steps, num_workers=2).train_dataloader()
    list(loader)
    gc.collect()
    before = held()
    for _ in range(3):
        for _ in loader:
            assert len(held()[0]) == len(before[0]) + 2
            break
    assert held() == before


def test_workers_survive_thread_pools_that_ran_before_the_fork(data):
    def busy(sample):
        cv2.resize(np.zeros((900, 900, 3), np.uint8), (1000, 1000))
        return sample | {"sum": torch.ones(500, 500).exp().sum()}

    busy({})
    assert len(list(module(data, {"a": T.Map(busy, [], False)}, 16, 2).val_dataloader())) == 3


def fail_on_17(sample):
    return sample | {"y": 1 / (int(sample["__key__"]) - 17)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "steps",
    [
        {"bad": T.Map(fail_on_17, [], False)},
        {"a": T.Shuffle(30), "bad": T.Map(fail_on_17, [], False), "c": T.Stream(iter)},
        {"bad": T.Stream(lambda samples: map(fail_on_17, samples)), "c": T.Shuffle()},
        {"bad": T.Filter(lambda key: 1 / (int(key) - 17), ["__key__"])},
    ],
)
def test_an_error_names_the_step_the_shard_and_the_key(data, steps, workers):
    wanted = r"^Step 'bad' .* sample '17' of .*shard-000001.tar: ZeroDivisionError"
    with pytest.raises(TransformError, match=wanted):
        list(module(data, steps, 1, workers).train_dataloader())


def test_a_dead_worker_is_an_error(data):
    with pytest.raises(OclDataError, match="died with exit code 3"):
        list(module(data, {"a": T.Map(lambda s: os._exit(3), [], False)}, 4, 1).train_dataloader())


def test_splits_that_are_too_small_or_absent(data, tmp_path):
    with pytest.raises(ConfigError, match="41 samples, fewer than one batch of 64"):
        module(data, batch_size=64).train_dataloader()
    with pytest.raises(ConfigError, match="no full batch of 64"):
        list(module(data, {"a": T.Stream(iter)}, 64).train_dataloader())
    with pytest.raises(ConfigError, match="too few to give each of 42"):
        module(data, rank=0, world_size=42).val_dataloader()
    with pytest.raises(ConfigError, match="no test split"):
        module(data).test_dataloader()
    with pytest.raises(NotFoundError, match=f"ocl-data convert coco --out {tmp_path}`"):
        module(tmp_path / "coco2017/train").train_dataloader()


def test_a_wrong_size_warns_once(data):
    made = module(data, train_size=50)
    with pytest.warns(UserWarning, match="train_size is 50, but the split has 41") as caught:
        assert len(made.train_dataloader()) == len(made.train_dataloader()) == 10
    assert len(caught) == 1
