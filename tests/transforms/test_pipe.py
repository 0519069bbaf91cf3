import gzip
import io
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ocl_data import open_shards, write_shards
from ocl_data import transforms as T
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.transforms import Pipe
from tests.support.data import assert_same


def samples(pipe):
    return pipe.map(lambda n: {"__key__": str(n), "v": np.full(1 + n % 3, n), "n": np.array([n])})


def values(pipe, field="v"):
    return pipe.map(lambda sample: sample[field].tolist())


# Each operation, and what it makes of 0 to 5 when nothing is shuffled.
OPERATIONS = {
    "map": (lambda p: p.map(lambda n: -n), [0, -1, -2, -3, -4, -5]),
    "map_dict": (lambda p: p.take(2).named("a").map_dict(a=str), [{"a": "0"}, {"a": "1"}]),
    "filter": (lambda p: p.filter(lambda n: n % 2), [1, 3, 5]),
    "flatmap": (
        lambda p: p.take(3).flatmap(lambda n: Pipe(range(n + 1)).shuffle()),
        [0, 0, 1, 0, 1, 2],
    ),
    "then": (lambda p: p.then(itertools.accumulate), [0, 1, 3, 6, 10, 15]),
    "take": (lambda p: p.take(4), [0, 1, 2, 3]),
    "skip": (lambda p: p.skip(4), [4, 5]),
    "repeat": (lambda p: p.skip(4).repeat(2), [4, 5, 4, 5]),
    "repeat for ever": (lambda p: p.repeat().take(8), [0, 1, 2, 3, 4, 5, 0, 1]),
    "shard": (lambda p: p.shard(4, 1), [1, 5]),
    "shuffle": (lambda p: p.shuffle(3), [0, 1, 2, 3, 4, 5]),
    "sort": (lambda p: p.sort(lambda n: -n, 4), [3, 2, 1, 0, 5, 4]),
    "enumerate": (lambda p: p.skip(4).enumerate(1), [(1, 4), (2, 5)]),
    "batch": (lambda p: p.batch(4), [[0, 1, 2, 3], [4, 5]]),
    "unbatch": (lambda p: p.batch(4, drop_last=True).unbatch(), [0, 1, 2, 3]),
    "zip strict": (lambda p: p.take(2).zip("ab"), [(0, "a"), (1, "b")]),
    "zip shortest": (lambda p: p.zip("ab", mode="shortest"), [(0, "a"), (1, "b")]),
    "zip padded": (lambda p: p.take(2).zip("a", mode="padded", fill=""), [(0, "a"), (1, "")]),
    "concat": (lambda p: p.take(2).concat(p.take(1), "a"), [0, 1, 0, "a"]),
    "interleave": (lambda p: p.interleave("ab", weights=[2, 1]), [0, "a", 1, 2, "b", 3, 4, 5]),
    "Take, Skip, Repeat": (lambda p: T.Repeat(2)(T.Take(2)(T.Skip(1)(p))), [1, 2, 1, 2]),
    "Shuffle": (lambda p: T.Shuffle(2)(p), [0, 1, 2, 3, 4, 5]),
    "Stream": (
        lambda p: values(T.Stream(lambda s: list(s)[::-2])(samples(p))),
        [[5] * 3, [3], [1, 1]],
    ),
    "Unbatch": (
        lambda p: T.Unbatch("l")(p.named("n").batch(3).map(lambda b: {"__key__": "k", "l": b})).map(
            lambda s: s["n"]
        ),
        [0, 1, 2, 3, 4, 5],
    ),
    "Bucket": (
        lambda p: T.Bucket("v", budget=4, buffer_size=4)(samples(p)).map(
            lambda b: [s["__key__"] for s in b]
        ),
        [["0", "3"], ["1"], ["4"], ["2"], ["5"]],
    ),
    "ConcatSequences": (
        lambda p: values(T.ConcatSequences(["v"], 4)(samples(p))),
        [[0, 1, 1], [2, 2, 2, 3], [4, 4], [5, 5, 5]],
    ),
    "Mixup": (lambda p: values(T.Mixup(["n"], alpha=1)(samples(p)), "n"), None),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_contract(name):
    operation, unshuffled = OPERATIONS[name]

    def build(seed=None, **options):
        pipe = operation(Pipe(range(6)).shuffle(4))
        return pipe if seed is None else pipe.seeded(seed, **options)

    assert list(build(1)) == list(build(1))
    assert len({str(list(build(seed))) for seed in range(12)}) > 1
    if unshuffled is not None:
        assert list(build(1, shuffle=False)) == list(build(2, shuffle=False)) == unshuffled
    pipe = build()
    whole = list(pipe)
    assert list(pipe) == whole
    for position in range(len(whole) + 1):
        stopped = build()
        stopped.load_state_dict(pipe.state_dict() | {"position": 0})
        taken = list(itertools.islice(stopped, position))
        resumed = build()
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        assert taken + list(resumed) == whole


@given(st.integers(0, 50), st.integers(1, 60), st.integers(0, 999))
def test_a_shuffle_loses_nothing_and_differs_between_rounds(count, buffer_size, seed):
    found = list(Pipe(range(count)).shuffle(buffer_size).repeat(2).seeded(seed))
    assert sorted(found[:count]) == sorted(found[count:]) == list(range(count))
    assert count < 20 or buffer_size < 5 or found[:count] != found[count:]


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
        lambda t: gzip.compress(t.encode()),
    ],
)
def test_lines_at_any_url_go_to_shards(tmp_path, serve, saved):
    (tmp_path / "a.txt").write_bytes(saved("één\n\nthree\u2028lines"))
    write_shards(Pipe.from_lines(f"{serve(tmp_path).url}/a.txt").named("text"), tmp_path / "out")
    assert [sample["text"] for sample in open_shards(tmp_path / "out")] == [
        "één",
        "",
        "three\u2028lines",
    ]


def test_pipes_made_from_one_shuffled_pipe_see_one_order():
    whole = Pipe(range(100)).shuffle()
    assert sorted([*whole.take(30).shuffle(), *whole.skip(30)]) == list(range(100))


@given(st.integers(0, 999))
def test_a_pipe_that_is_used_twice_has_one_order_and_two_shuffles_have_two(seed):
    plain = Pipe(range(30))
    whole, twice = plain.shuffle(), plain.shuffle().repeat(2)
    for parts in (
        whole.take(9).concat(whole.skip(9)),
        whole.shard(2, 0).interleave(whole.shard(2, 1)),
    ):
        assert sorted(parts.seeded(seed)) == list(plain)
    for pipe in (whole, twice):
        assert all(a == -b for a, b in pipe.zip(pipe.map(lambda n: -n)).seeded(seed))
    assert any(a != b for a, b in whole.zip(plain.shuffle()).seeded(seed))


@pytest.mark.parametrize(
    "shuffled",
    [
        Pipe(range(30)).shuffle().seeded(1),
        Pipe(range(30)).shuffle(seed=1),
        Pipe(range(30)).shuffle(),
    ],
)
def test_every_round_has_an_order_of_its_own(shuffled):
    assert len(set(shuffled.repeat(2).repeat(2).batch(30).map(tuple))) == 4


def test_joined_texts_count_their_spaces():
    texts = Pipe(["abc", "de", "fg"]).named("a")
    assert [sample["a"] for sample in T.ConcatSequences(["a"], 5)(texts)] == ["abc", "de fg"]


def test_other_sources(tmp_path, monkeypatch):
    for name in "ba":
        write_shards(Pipe(np.eye(2)).named(name), tmp_path / name)
    archives = Pipe.from_glob(tmp_path / "*/*.tar").flatmap(Pipe.from_shards)
    assert_same([s.get("a", s.get("b")) for s in archives], [*np.eye(2)] * 2)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\r\nb\n"))
    typed = Pipe(range(2)).zip(Pipe.from_stdin().map(str.upper))
    assert list(typed) == [(0, "A"), (1, "B")]
    with pytest.raises(ConfigError, match="standard input cannot be resumed"):
        typed.load_state_dict(typed.state_dict())
    with pytest.raises(DataError, match="Standard input can be read only once"):
        list(typed)
    with pytest.raises(NotFoundError, match="Nothing matches"):
        Pipe.from_glob(tmp_path / "*.jpg")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipe("abc").zip("ab"), "stream 1 ended after 2"),
        (
            lambda: Pipe("a").interleave("b", weights=[1, 0]),
            r"weights\[1\]` must be a number above zero",
        ),
        (
            lambda: T.Bucket("v", budget=2)(samples(Pipe(range(3)))),
            "'2' has 3 entries.*budget of 2",
        ),
        (lambda: T.ConcatSequences(["v"], 2)(samples(Pipe(range(3)))), "more than max_length"),
        (
            lambda: T.Stream(lambda given: (1 for _ in given))([{}]),
            "gave a int, but a sample is a dict",
        ),
        (lambda: T.Mixup(["v"])(samples(Pipe(range(3)))), "Resize before Mixup"),
        (lambda: Pipe(iter("ab")).repeat(2), "only once"),
    ],
)
def test_clear_errors(make, message):
    with pytest.raises(ValueError, match=message):
        list(make())


def test_mixup_blends_with_an_earlier_sample():
    for sample in T.Mixup(["n"], alpha=1, buffer_size=3)(samples(Pipe(range(20)))):
        own = int(sample["__key__"])
        other = int(sample["mixup_key"])
        weight = sample["mixup_weight"]
        assert own - 3 <= other < own or own == other == 0
        assert sample["n"] == pytest.approx(weight * own + (1 - weight) * other, abs=1e-4)
