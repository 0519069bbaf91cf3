import itertools
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data import write_shards
from ocl_data.datasets import Mix, WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, MissingFieldError, TransformError
from ocl_data.shards.codecs.npy import in_blocks
from ocl_data.storage import RangeReader
from tests.support.data import assert_same, keys, make_tar, npy
from tests.support.videos import encode, moving, played

PER_STEP = ["front", "action", "reward", "said"]
KINDS = {"front": "image", "action": "array", "reward": "array", "said": "text", "task": "text"}


def episode(number, steps, more=0, side=4):
    """`front` has `more` steps than the others. 600 bytes a row put 13 actions in a block."""
    rng = np.random.default_rng(number)
    return {
        "__key__": f"e{number}",
        "front": rng.integers(0, 256, (steps + more, side, side, 3), np.uint8),
        "action": rng.random((steps, 150), np.float32),
        "reward": rng.random(steps),
        "said": np.array([f"{number}:{step}" for step in range(steps)]),
        "task": "push" if number % 3 else "stack",
    }


def store(folder, episodes):
    small = [n for n in PER_STEP[1:] if n in episodes[0]]
    samples = (one | {name: in_blocks(name, one[name]) for name in small} for one in episodes)
    kinds = {name: kind for name, kind in KINDS.items() if name in episodes[0]}
    write_shards(samples, folder, frame_fields=["front", *small], kinds=kinds, samples_per_shard=3)
    return folder


def indexed(episodes, offsets, edges="pad", step=1):
    """Every window by its key, by plain indexing."""
    found = {}
    for one in episodes:
        for frame in range(0, min(len(one[name]) for name in PER_STEP), step):
            window, is_whole = {"task": one["task"]}, True
            for name in PER_STEP:
                steps, length = frame + np.array(offsets.get(name, 0)), len(one[name])
                window[name] = one[name][steps.clip(0, length - 1)]
                outside = (steps < 0) | (steps >= length)
                is_whole &= not outside.any()
                if edges == "pad" and offsets.get(name, 0) != 0:
                    window[f"{name}_padding"] = outside
            if edges == "pad" or is_whole:
                found[f"{one['__key__']}_{frame}"] = window
    return found


def assert_windows(batches, wanted):
    for batch in batches:
        for row, key in enumerate(batch["__key__"]):
            got = {n: v[row] for n, v in batch.items() if n not in ("__key__", "batch_size")}
            assert sorted(got) == sorted(wanted[key])
            for name, value in wanted[key].items():
                if name in ("said", "task"):
                    assert got[name] == np.asarray(value).tolist(), key
                else:
                    assert_same(got[name].numpy(), np.asarray(value), path=f"{key} {name}")


def module(data, steps, **options):
    options = {"batch_size": 4, "num_workers": 0, "fields": [*PER_STEP, "task"]} | options
    return WebdatasetDataModule(
        data, data, train_transforms=steps, eval_transforms=steps, **options
    )


def draw_offsets(rng):
    def some(count):
        return [rng.randint(-4, 6) for _ in range(count)]

    forms = [some(1)[0], some(1), some(3), range(rng.randint(1, 16)), [some(3), some(3)]]
    return rng.choice(forms)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 24))]
)
def test_every_window_equals_plain_indexing_and_comes_once_across_a_resume(tmp_path, seed):
    rng = random.Random(seed)
    lengths = [60, *(rng.choice([1, 2, 5, 14, 31]) for _ in range(rng.randint(0, 6)))]
    episodes = [episode(n, length, rng.choice([0, 0, 1])) for n, length in enumerate(lengths)]
    offsets = {name: draw_offsets(rng) for name in rng.sample(PER_STEP, rng.randint(1, 4))}
    settings = {"edges": rng.choice(["pad", "drop"]), "step": rng.choice([1, 1, 2, 3])}
    wanted, data = indexed(episodes, offsets, **settings), store(tmp_path, episodes)
    world, size = rng.randint(1, 3), rng.randint(1, 4)

    def ranks():
        steps, workers = [T.Windows(offsets, **settings)], rng.choice([0, 0, 0, 0, 1, 2])
        options = {"world_size": world, "batch_size": size, "num_workers": workers, "seed": seed}
        return [module(data, steps, rank=rank, **options) for rank in range(world)]

    evaluated = [batch for one in ranks() for batch in one.val_dataloader()]
    assert sorted(keys(evaluated)) == sorted(wanted)
    assert_windows(evaluated, wanted)

    count = len(wanted) // (world * size)
    stop, trained = rng.randrange(count), []
    for first, second in zip(ranks(), ranks(), strict=True):
        loader, resumed = first.train_dataloader(), second.train_dataloader()
        assert len(loader) == count
        before = list(itertools.islice(batches := iter(loader), stop))
        resumed.load_state_dict(loader.state_dict())
        after = list(resumed)
        assert keys(after) == keys(batches)
        trained += before + after
    assert len(set(keys(trained))) == len(keys(trained)) == count * world * size
    assert_windows(trained, wanted)


OFFSETS = {"front": [[-2, -1], [1, 0]], "action": range(4), "reward": -1, "said": [0, 1]}
EPISODES = [episode(n, length, n % 2) for n, length in enumerate([9, 1, 15, 3, 7, 2])]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return store(tmp_path_factory.mktemp("episodes"), EPISODES)


@pytest.mark.parametrize("edges", ["pad", "drop"])
@pytest.mark.parametrize("source", ["memory", "lists", "stream", "tar"])
def test_streams_and_data_in_memory_give_the_same_windows(data, tmp_path, source, edges):
    steps = [T.Windows(OFFSETS, edges)]
    if source == "memory":
        data = EPISODES
    elif source == "lists":
        lists = {"front": list, "action": torch.from_numpy, "said": np.ndarray.tolist}
        data = [one | {name: make(one[name]) for name, make in lists.items()} for one in EPISODES]
        steps.append(T.SimpleTransform({"said": np.array}, False))
    elif source == "stream":
        steps.insert(0, T.Stream(lambda samples: samples))
    else:
        members = {}
        for one in EPISODES:
            members |= {f"{one['__key__']}.{name}.npy": npy(one[name]) for name in PER_STEP}
            members[f"{one['__key__']}.task.txt"] = one["task"].encode()
        data = make_tar(tmp_path / "a.tgz", members, "w:gz")
    wanted, made = indexed(EPISODES, OFFSETS, edges), module(data, steps, batch_size=1)
    assert not made._open("val").planned
    evaluated = list(made.val_dataloader())
    assert keys(evaluated) == list(wanted)
    assert_windows(evaluated, wanted)
    trained = keys(made.train_dataloader())
    assert sorted(trained) == sorted(wanted) and trained != list(wanted)


def test_a_field_that_may_be_per_step_must_be_declared():
    one = {"__key__": "a", "action": np.arange(9), "state": np.arange(10), "goal": np.arange(3)}
    with pytest.raises(ConfigError, match=r"'state' of the episode 'a'.*offset 0.*`whole`"):
        list(T.Windows({"action": [0, 1]})([one]))
    made = {w["__key__"]: w for w in T.Windows({"action": [0, 1], "state": 0})([one])}
    assert sorted(made["a_4"]) == ["__key__", "action", "action_padding", "goal", "state"]
    assert made["a_4"]["state"] == 4 and len(made["a_4"]["goal"]) == 3 and len(made) == 9
    assert all(len(w["state"]) == 10 for w in T.Windows({"action": [0]}, whole=["state"])([one]))


def test_only_the_needed_frames_and_rows_are_read(tmp_path, monkeypatch):
    data, read = store(tmp_path, [episode(0, 400, side=32)]), []
    steps = [T.Windows({"front": [-50, 0, 0], "action": range(8)}), T.Skip(100), T.Take(1)]
    loader, submit = module(data, steps, fields=None).val_dataloader(), RangeReader.submit

    def counted(self, ranges, *others):
        read.extend(size for _, _, size in ranges)
        return submit(self, ranges, *others)

    monkeypatch.setattr(RangeReader, "submit", counted)
    assert keys(loader) == ["e0_100"]
    frames, blocks = [n for n in read if n < 3200], [n for n in read if n >= 3200]
    assert len(frames) == 2 and blocks == [13 * 600] * 2


def test_video_files_give_their_own_frames(tmp_path):
    video = encode(moving(20), keyint=5, b_frames=1)
    write_shards([{"__key__": "v", "front.mp4": video}], tmp_path, frame_fields=["front"])
    made = module(tmp_path, [T.Windows({"front": [3, -7, 0, 3]})], fields=None, batch_size=20)
    [batch], steps = made.val_dataloader(), np.arange(20)[:, None] + [3, -7, 0, 3]
    assert made._open("val").planned
    assert_same(batch["front"].numpy(), np.asarray(played(video))[steps.clip(0, 19)])


def test_steps_before_it_run_on_the_chosen_frames_unless_they_join_fields(data):
    wanted = indexed(EPISODES, OFFSETS)
    there = P.RenameFields({"front": "a"})
    back = P.RenameFields({"a": "front", "a_padding": "front_padding"})
    windows = T.Windows({"a" if name == "front" else name: v for name, v in OFFSETS.items()})
    made = module(data, [T.Map(there, ["front"], False), windows, T.Map(back, [], False)])
    assert made._open("val").planned
    assert_windows(made.val_dataloader(), wanted)

    class AddReward:
        def effect(self):
            return T.Effect(writes=("action",), framewise=True)

        def __call__(self, sample):
            return sample | {"action": sample["action"] + sample["reward"][:, None]}

    made = module(data, [T.Map(AddReward(), ["action", "reward"], False), T.Windows(OFFSETS)])
    assert_windows(made.val_dataloader(), indexed(list(map(AddReward(), EPISODES)), OFFSETS))


@pytest.mark.parametrize("cache_key", [None, "v1"])
def test_filters_before_and_after_it_are_planned(data, cache_key):
    pushes = T.Filter(lambda task: task == "push", ["task"], cache_key)
    wanted = indexed([one for one in EPISODES if one["task"] == "push"], OFFSETS, "drop")
    for steps in itertools.permutations([pushes, T.Windows(OFFSETS, "drop")]):
        loader = module(data, steps, batch_size=1).val_dataloader()
        assert len(loader) == len(wanted) and keys(loader) == list(wanted)
        assert_windows(loader, wanted)


def test_balance_draws_windows_evenly_by_their_episodes_field(data):
    loader = module(data, [T.Windows(OFFSETS), T.Balance("task", size=24)]).train_dataloader()
    batches = list(loader)
    assert Counter(task for batch in batches for task in batch["task"]) == {"push": 12, "stack": 12}
    assert len(loader) == 6 and len(set(keys(batches))) == 24
    assert_windows(batches, indexed(EPISODES, OFFSETS))


def test_a_mix_of_windows_is_planned(data, tmp_path):
    others = [episode(7, 30)]
    parts = {"a": {"shards": data, "weight": 3}, "b": {"shards": store(tmp_path, others)}}
    parts = {name: part | {"transforms": [T.Windows(OFFSETS)]} for name, part in parts.items()}
    loader = module(Mix(parts, 40), []).train_dataloader()
    assert len(loader) == 10 and sum(key.startswith("e7_") for key in keys(loader)) == 10
    assert_windows(loader, indexed([*EPISODES, *others], OFFSETS))


def test_a_moving_window_of_shards_gives_each_window_once(data):
    made = module(data, [T.Windows(OFFSETS)], shuffle="window", shuffle_window=1, batch_size=1)
    assert sorted(keys(made.train_dataloader())) == sorted(indexed(EPISODES, OFFSETS))


def test_the_plan_holds_nothing_for_each_window(tmp_path):
    flags = in_blocks("flag", np.zeros(500_000, bool))
    samples = ({"flag": flags, "task": "abc"[number % 3]} for number in range(24))
    write_shards(samples, tmp_path, frame_fields=["flag"])
    kept = T.Filter(lambda task: task != "c", ["task"])
    for last in (kept, T.Balance("task", size=8_000_000)):
        made = module(tmp_path, [T.Windows({"flag": [-1, 0]}), last], fields=None)
        tracemalloc.start()
        try:
            loader = made.train_dataloader()
            assert len(loader) == 2_000_000 and len(next(iter(loader))["flag"]) == 4
            assert tracemalloc.get_traced_memory()[1] < 8_000_000  # A byte for each window.
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    "offsets", [[], [0.5], [-0.1, 0.0], [True], "0:8", [[0], [1, 2]], {"start": 1}, [2**40]]
)
def test_offsets_that_are_no_whole_steps_are_refused(offsets):
    with pytest.raises(ConfigError, match="offsets of 'action'"):
        T.Windows({"action": offsets})


def test_errors_name_the_field(data):
    with pytest.raises(ConfigError, match="at most 1,048,576 offsets"):
        T.Windows({"action": {"stop": 10**12}})
    with pytest.raises(MissingFieldError, match="Did you mean 'front'"):
        module(data, [T.Windows({"front_": [0]})]).val_dataloader()
    with pytest.raises(ConfigError, match="no field to cut"):
        module(data, [T.Windows({})], fields=["task"]).val_dataloader()
    with pytest.raises(TransformError, match="'task' of the episode 'e0' is one str"):
        list(module(data, [T.Windows({"task": [0]})]).val_dataloader())
    with pytest.raises(ConfigError, match="would replace 'a_padding'"):
        list(T.Windows({"a": [0]})([{"__key__": "k", "a": np.ones(5), "a_padding": 1}]))
    with pytest.raises(DataError, match="one int"):
        list(T.Windows({"a": [0]})([{"__key__": "k", "a": 1}]))
