"""Computed schedules and selections equal the lists that they stand for."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_data.plan.items import Flagged, Rows
from ocl_data.plan.schedule import Schedule
from ocl_data.plan.seeds import EpochSeed

COUNTS = st.integers(0, 12) | st.sampled_from([15, 45, 100, 101]) | st.integers(0, 1500)


@settings(max_examples=150)
@given(st.lists(COUNTS, min_size=1, max_size=30), st.integers(0, 1 << 30))
def test_the_schedule_is_the_one_that_the_first_release_stored(counts, seed):
    times = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    order, starts = np.argsort(times, kind="stable"), np.cumsum([0, *counts])
    groups = starts.searchsorted(order, "right") - 1
    schedule, positions = Schedule(counts), np.random.default_rng(seed).permutation(sum(counts))
    found = schedule.at(positions)
    assert np.array_equal(found[0], groups[positions])
    assert np.array_equal(found[1], (order - starts[groups])[positions])
    for position in (0, *positions[:10], sum(counts)):
        wanted = np.bincount(groups[:position], minlength=len(counts))
        assert schedule.before(position) == wanted.tolist()


def test_a_schedule_of_billions_is_in_the_order_of_its_float_times():
    counts = [7_000_000_001, 3, 2_999_999_999, 7_000_000_001]
    schedule = Schedule(counts)
    for start in (0, sum(counts) // 2 - 500, sum(counts) - 1000):
        taken, wanted = schedule.before(start), []
        assert sum(taken) == start
        for _ in range(1000):
            group = min(range(4), key=lambda g: (taken[g] + 0.5) / counts[g])
            wanted.append((group, taken[group]))
            taken[group] += 1
        assert list(zip(*schedule.at(start + np.arange(1000)), strict=True)) == wanted


@given(st.integers(0, 700), st.sampled_from([0, 0.01, 0.5, 1]), st.integers(0, 1 << 30))
def test_flagged_items_are_those_whose_bit_is_set(size, share, seed):
    rng = np.random.default_rng(seed)
    flags = rng.random(size) < share
    items, wanted = Flagged(Rows(size), np.packbits(flags)), np.flatnonzero(flags)
    assert items.rows().tolist() == wanted.tolist()
    if items.size:
        assert np.array_equal(
            items.count_before(rows := np.arange(size + 1)), wanted.searchsorted(rows)
        )
    some = rng.integers(items.size, size=20) if items.size else np.zeros(0, int)
    assert items.take(some, EpochSeed())["row"].tolist() == wanted[some].tolist()
