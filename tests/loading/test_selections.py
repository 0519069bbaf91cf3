"""A Filter or Balance with a key is evaluated once, and never answered from a stale result."""

import errno
import multiprocessing
import os
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_data import derive, open_shards, update, write_shards
from ocl_data import preprocessing as P
from ocl_data import transforms as T
from ocl_data.datasets import WebdatasetDataModule
from ocl_data.errors import ConfigError, DataError, TransformError
from ocl_data.loading import selections
from ocl_data.loading.evaluating import Evaluation
from ocl_data.loading.sources.shards import ShardSource
from ocl_data.plan import items
from tests.support.data import keys

COUNT = 60


def sample(n):
    tags = {"tags": np.arange(n % 4) * (n % 3)} if n % 7 else {}
    return {"__key__": str(n), "label": n % 5, "other": n % 3, "x": np.zeros(n % 4 + 1), **tags}


def below(limit, field="label"):
    return T.Filter(lambda value: value < limit, [field], cache_key=f"below {limit}")


class Below:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, value):
        return value < self.limit

    def cache_key(self):
        return str(self.limit)


def where(test):
    return [str(n) for n in range(COUNT) if test(n)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(items, "_PIECE", 32)


@pytest.fixture
def split(tmp_path):
    write_shards(map(sample, range(COUNT)), tmp_path / "split", samples_per_shard=20)
    return tmp_path / "split"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "selections"


@pytest.fixture
def evaluated(monkeypatch):
    seen, of_rows = [], Evaluation.of_rows
    monkeypatch.setattr(Evaluation, "of_rows", lambda e, r: seen.extend(r) or of_rows(e, r))
    return seen


def chosen(data, *steps, **options):
    options |= {"eval_transforms": steps, "batch_size": 1, "num_workers": 0}
    return keys(WebdatasetDataModule(val_shards=data, **options).val_dataloader())


def results(cache):
    return [path for path in cache.glob("*") if path.is_file()]


STEPS = [
    below(3),
    below(2, "other"),
    T.Filter(lambda shape, label: shape[0] != label, ["x.shape", "label"], "v1"),
    T.Filter(lambda key, label: int(key) % 4 != label, ["__key__", "label"], "v2"),
    T.FilterPresent(["tags"]),
    T.Skip(3),
    T.Repeat(2),
    T.Map(P.RenameFields({"label": "other", "other": "label"}), ["label", "other"], False),
]
LAST = [
    below(4),
    T.Balance("label"),
    T.Balance("tags", size=50),
    T.Balance("other", {"1": 2, 0: 1}),
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from(LAST), st.integers(0, 2))
def test_kept_results_equal_evaluating_each_sample(split, cache, monkeypatch, steps, last, kind):
    shards = sorted(split.glob("*.tar"))
    data = [split, shards[::-1], open_shards(split)[5:]][kind]
    with monkeypatch.context() as patch:
        patch.setattr(ShardSource, "lasting_identity", lambda _: None)
        wanted = chosen(data, *steps, last)
    assert chosen(data, *steps, last) == chosen(data, *steps, last) == wanted
    assert results(cache)


@pytest.mark.parametrize("step", [below(2), T.Filter(Below(2), ["label"]), T.Balance("label")])
def test_each_value_of_a_piece_is_evaluated_once_and_never_again(split, cache, evaluated, step):
    first = chosen(split, step)
    assert len(evaluated) == 2 * 5
    assert chosen(split, step) == first
    assert len(evaluated) == 2 * 5


def test_a_window_behind_kept_filters_has_the_same_order(split, cache, monkeypatch):
    def order():
        steps = [
            STEPS[3],
            below(2, "other"),
            T.Filter(lambda k: not 20 <= int(k) < 40, ["__key__"], "v1"),
        ]
        options = {"batch_size": 1, "num_workers": 0, "shuffle": "window"}
        return keys(
            WebdatasetDataModule(split, train_transforms=steps, **options).train_dataloader()
        )

    kept = order()
    monkeypatch.setattr(ShardSource, "lasting_identity", lambda _: None)
    assert len(results(cache)) == 3
    assert kept == order() != sorted(kept, key=int)


def test_another_rule_field_or_earlier_step_has_another_result(split, cache):
    assert chosen(split, below(2)) == where(lambda n: n % 5 < 2)
    assert chosen(split, below(1)) == where(lambda n: n % 5 < 1)
    assert chosen(split, below(1, "other")) == where(lambda n: n % 3 < 1)
    assert chosen(split, STEPS[-1], below(1)) == where(lambda n: n % 3 < 1)
    for start in (1, 2):
        wanted = where(lambda n, start=start: n % 5 < 1 and start <= n < start + 30)
        assert chosen(split, T.Skip(start), T.Take(30), below(1)) == wanted
    for fields in (["label", "other"], ["other", "label"]):
        wanted = where(lambda n, f=fields: sample(n)[f[0]] < sample(n)[f[1]])
        assert chosen(split, T.Filter(lambda a, b: a < b, fields, "v1")) == wanted


def doubled(sample):
    return {"twice": 2 * sample["label"]}


def test_updates_and_columns_are_seen(split, cache):
    derive(split, "twice", doubled, fields=["label"])
    wanted = where(lambda n: n % 5 < 1)
    assert chosen(split, below(1)) == chosen(split, below(1, "twice")) == wanted
    update(split, [{"__key__": "5", "label": 4}], merge=True)
    wanted.remove("5")
    assert chosen(split, below(1)) == wanted
    with pytest.raises(DataError, match=r"'5'.* is stale"):
        chosen(split, below(1, "twice"))
    derive(split, "twice", doubled, refresh=True)
    assert chosen(split, below(1, "twice")) == wanted


def test_a_filter_without_a_key_is_evaluated_at_each_start(split, cache, monkeypatch):
    step = T.Filter(lambda label: label < int(os.environ["LIMIT"]), ["label"])
    for limit in (1, 2):
        monkeypatch.setenv("LIMIT", str(limit))
        assert chosen(split, step) == where(lambda n, limit=limit: n % 5 < limit)
    assert not results(cache)


def test_a_predicate_with_state_and_a_subclass_see_every_sample(split, cache):
    class ByKey(T.Filter):
        def keeps(self, sample):
            return sample["__key__"].endswith("7")

    seen = set()
    first = T.Filter(lambda label: label not in seen and not seen.add(label), ["label"])
    assert chosen(split, first) == where(lambda n: n < 5)
    assert chosen(split, ByKey(Below(1), ["label"])) == where(lambda n: n % 10 == 7)
    assert not results(cache)


def test_a_predicate_brings_its_key_and_a_subclass_does_not_inherit_it(split, cache):
    class Shifted(Below):
        shift = 0

        def __call__(self, value):
            return super().__call__(value + self.shift)

    for number in (1, 2):
        Shifted.shift = 3 - number
        wanted = where(lambda n, limit=number: n % 5 < limit)
        assert chosen(split, T.Filter(Below(number), ["label"])) == wanted
        assert chosen(split, T.Filter(Shifted(3), ["label"])) == wanted
    assert len(results(cache)) == 2
    with pytest.raises(ConfigError, match="such as 'v2', not True"):
        T.Filter(bool, ["label"], cache_key=True)


def test_a_step_of_ones_own_can_keep_its_result_but_not_read_an_undeclared_key(split, cache):
    class Own(T.Transform):
        fields = ("label",)

        def __init__(self, test, key):
            self.test, self.key = test, key

        def __call__(self, samples):
            return filter(self.test, samples)

        def plan(self, items, stored):
            return stored.passing(self.test, self.key)

    wanted = where(lambda n: n % 5 == 1)
    assert chosen(split, Own(lambda s: s["label"] == 1, "v1")) == wanted
    assert chosen(split, Own(None, "v1")) == wanted
    with pytest.raises(TransformError, match="__key__"):
        chosen(split, Own(lambda s: s["__key__"] < "3", "v2"))


def test_balance_takes_all_nans_for_one_class(tmp_path, cache):
    write_shards(({"y": np.float32([np.nan if n % 2 else 1])} for n in range(12)), tmp_path / "y")
    assert sorted(map(int, chosen(tmp_path / "y", T.Balance("y")))) == list(range(12))


def test_a_result_without_its_bad_samples_is_not_kept(tmp_path, cache):
    samples = ({"__key__": str(n), "text": f"text {n % 5}"} for n in range(COUNT))
    write_shards(samples, tmp_path / "texts", metadata_fields=())
    [shard] = (tmp_path / "texts").glob("*.tar")
    sound, step = shard.read_bytes(), T.Filter(lambda text: text.endswith("1"), ["text"], "v1")
    shard.write_bytes(sound.replace(b"text 1", b"text ?", 1))
    assert chosen(shard.parent, step, on_error="skip") == where(lambda n: n % 5 == 1)[1:]
    shard.write_bytes(sound)
    assert chosen(shard.parent, step, on_error="skip") == where(lambda n: n % 5 == 1)


@pytest.mark.parametrize("damage", [lambda b: b[:-17] + b"\xff" + b[-16:], lambda b: b[:9]])
def test_a_damaged_result_is_replaced(split, cache, damage):
    wanted = chosen(split, below(2))
    [path] = results(cache)
    path.write_bytes(damage(sound := path.read_bytes()))
    assert chosen(split, below(2)) == wanted
    assert path.read_bytes() == sound


def test_an_unusable_or_full_folder_only_keeps_nothing(split, cache, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    assert chosen(split, below(2), cache_dir=tmp_path / "file") == where(lambda n: n % 5 < 2)
    monkeypatch.setattr(os, "fsync", full)
    assert chosen(split, below(2)) == where(lambda n: n % 5 < 2)
    assert not results(cache)


def test_the_results_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(selections, "MAX_BYTES", 2500)
    computed = []
    for key in "abacab":
        for path in results(tmp_path):
            os.utime(path, (0, path.stat().st_mtime - 10))
        selections.once(tmp_path, key, lambda k=key: (computed.append(k) or [np.ones(125)], True))
        assert sum(path.stat().st_size for path in results(tmp_path)) <= 2500
    assert computed == list("abcb")


def test_ranks_wait_for_the_one_that_evaluates(tmp_path):
    context = multiprocessing.get_context("fork")
    calls, together = context.Value("i"), context.Barrier(3)

    def compute():
        with calls.get_lock():
            calls.value += 1
        time.sleep(0.2)
        return [np.arange(3)], True

    def rank():
        together.wait(30)
        assert selections.once(tmp_path, "key", compute)[0].tolist() == [0, 1, 2]

    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(30)
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert calls.value == 1


def test_an_empty_key_keeps_nothing(tmp_path):
    write_shards(map(sample, range(10)), tmp_path / "split")
    for limit in (1, 3):
        steps = [T.Filter(Below(limit).__call__, ["label"], cache_key="")]
        made = WebdatasetDataModule(
            tmp_path / "split", batch_size=1, train_transforms=steps, cache_dir=tmp_path / "cache"
        )
        assert len(made.train_dataloader()) == 2 * limit
