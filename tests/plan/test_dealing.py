import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ocl_data.plan.dealing import EpochSegment, Plan, RankShare
from ocl_data.plan.items import Rows
from ocl_data.plan.order import Window
from ocl_data.plan.seeds import EpochSeed, permute

shard_sizes = st.lists(st.integers(1, 60), min_size=1, max_size=12)
worlds, batches, seeds = st.integers(1, 6), st.integers(1, 7), st.integers(0, 2**40)
windows = st.none() | st.integers(1, 4)


def training(sizes, window):
    return Plan(Rows(sum(sizes)), True, window and Window(np.cumsum([0, *sizes]), window))


def rows(plan, epoch, share, steps=None):
    at = plan.batches(epoch, share)
    return [at(step)["row"].tolist() for step in range(plan.steps(share))][:steps]


def flat(ranks):
    return [row for rank in ranks for batch in rank for row in batch]


@given(st.integers(1, 300) | st.integers(65_000, 300_000), seeds)
@settings(max_examples=30)
def test_permute_is_a_permutation(size, key):
    assert (np.sort(permute(np.arange(size), size, key)) == np.arange(size)).all()


def test_a_large_shuffle_is_well_mixed():
    order = permute(np.arange(200_000), 200_000, 1)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01
    table = np.histogram2d(np.arange(200_000), order, 20)[0]
    assert ((table - 500) ** 2 / 500).sum() < 470  # Chi-squared with 361 degrees of freedom.


def test_the_order_is_pinned():
    """Checkpoints hold only a position, so a change here would break their resume."""
    epoch = EpochSeed(7, 1, True, True)
    assert rows(training([10], None), epoch, RankShare(0, 1, 5)) == [
        [1, 3, 8, 4, 9],
        [7, 2, 0, 5, 6],
    ]
    assert rows(training([3, 3, 4], 2), epoch, RankShare(0, 1, 5)) == [
        [6, 1, 0, 2, 7],
        [5, 9, 8, 4, 3],
    ]
    large = training([10_000_000], None).batches(epoch, RankShare(700, 1024, 3))
    assert large(5)["row"].tolist() == [4819908, 2908428, 5975324]


@given(shard_sizes, windows, worlds, batches, seeds, st.booleans())
def test_training_takes_equal_steps_and_no_sample_twice(sizes, window, world, batch, seed, shuffle):
    assume(sum(sizes) >= world * batch)
    plan, epoch = training(sizes, window), EpochSeed(seed, 3, True, shuffle)
    ranks = [rows(plan, epoch, RankShare(rank, world, batch)) for rank in range(world)]
    assert {len(rank) for rank in ranks} == {sum(sizes) // (world * batch)}
    assert {len(one) for rank in ranks for one in rank} == {batch}
    assert len(set(flat(ranks))) == len(flat(ranks)) > sum(sizes) - world * batch


@given(st.integers(1, 200), worlds, batches)
@settings(max_examples=300)
def test_evaluation_has_every_sample_once_in_even_steps(size, world, batch):
    assume(size >= world)
    ranks = [
        rows(Plan(Rows(size), False), EpochSeed(), RankShare(r, world, batch)) for r in range(world)
    ]
    assert flat(ranks) == list(range(size))
    assert all(1 <= len(one) <= batch for rank in ranks for one in rank)
    counts = sorted(map(len, ranks))
    assert counts[-1] - counts[0] == (batch == 1 and size % world > 0)


@given(
    shard_sizes,
    windows,
    st.lists(st.tuples(worlds, batches, st.floats(0, 1)), min_size=2, max_size=4),
    seeds,
)
@settings(max_examples=300)
def test_resuming_with_other_ranks_gives_the_rest_once(sizes, window, segments, seed):
    plan, epoch, earlier, seen = training(sizes, window), EpochSeed(seed, 0, True, True), (), []
    for number, (world, batch, part) in enumerate(segments):
        assume(sum(sizes) - len(seen) >= world * batch)
        shares = [RankShare(rank, world, batch, earlier) for rank in range(world)]
        left = plan.steps(shares[0])
        steps = left if number == len(segments) - 1 else int(part * (left - 1))
        seen += flat(rows(plan, epoch, share, steps) for share in shares)
        earlier += (EpochSegment(world, batch, steps),)
    assert len(set(seen)) == len(seen) > sum(sizes) - world * batch


@pytest.mark.parametrize("window", [None, 2])
def test_a_rest_smaller_than_the_new_batch_is_filled_up(window):
    plan, epoch = training([10, 10], window), EpochSeed(0, 0, True, True)
    before = flat([rows(plan, epoch, RankShare(0, 1, 2), 9)])
    [after] = rows(plan, epoch, RankShare(0, 1, 8, (EpochSegment(1, 2, 9),)))
    assert len(after) == 8 and set(before + after) == set(range(20))


@given(shard_sizes, st.integers(1, 4), worlds, seeds)
def test_a_window_keeps_few_shards_open_and_ranks_apart(sizes, window, world, seed):
    assume(sum(sizes) >= world)
    plan, used = training(sizes, window), 0
    for rank in range(world):
        order = flat([rows(plan, EpochSeed(seed, 0, True, True), RankShare(rank, world, 1))])
        shards = np.searchsorted(np.cumsum(sizes), order, "right")
        spans = [np.flatnonzero(shards == shard)[[0, -1]] for shard in set(shards)]
        assert max(sum(a <= at <= b for a, b in spans) for at in range(len(order))) <= window
        used += len(spans)
    assert used <= len(sizes) + world - 1  # Only a shard at a border is shared.


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    plan = training([50], None)
    orders = [
        rows(plan, EpochSeed(s, e, True, True), RankShare(0, 1, 50))[0]
        for s in (0, 1)
        for e in (0, 1)
    ]
    assert len(set(map(tuple, orders))) == 4
