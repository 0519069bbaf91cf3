"""Large frames take shorter ways to their best slots and their counts, with the same results."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from ocl_data.metrics import slots_to_ids
from ocl_data.metrics.counts import count_frames
from ocl_data.metrics.enlarging import is_worth_it


@pytest.mark.parametrize(
    ("grid", "size"),
    [((14, 14), (320, 320)), ((14, 14), (224, 224)), ((2, 1), (129, 130)), ((43, 75), (215, 381))],
)
@pytest.mark.parametrize("count", [4, 7])
def test_the_best_slots_are_torchs_even_where_rounding_decides(grid, size, count):
    generator = torch.Generator().manual_seed(count)
    logits = 3 * torch.randn(count, *grid, generator=generator)
    logits[0, :, : grid[1] * 2 // 3] += 20  # Masks that change everywhere are left to torch.
    soft, hard = logits.softmax(0), (logits == logits.amax(0)).float()
    close = torch.cat([soft[:-1], soft[1:2] + 1e-8 * logits[-1:]])
    frames = torch.stack([soft, soft.bfloat16().float(), hard, close, 1e3 * logits, 0 * soft])
    assert is_worth_it(frames, *size)
    wanted = interpolate(frames, size, mode="bilinear").numpy().argmax(1)
    assert np.array_equal(slots_to_ids(frames, size), wanted)


@pytest.mark.parametrize("run", [1, 50])
@pytest.mark.parametrize("has_ignore", [False, True])
def test_runs_give_the_counts_of_pixels(run, has_ignore):
    rng = np.random.default_rng(run)
    truth, best, ignore = (
        rng.integers(0, n, (2, 200, 200 // run)).repeat(run, 2) for n in (250, 9, 2)
    )
    truth, best, ignore = truth.astype(np.uint8), np.roll(best, 7), ignore * has_ignore
    ignored = torch.tensor(ignore).bool() if has_ignore else None
    frames = count_frames(torch.tensor(truth), torch.tensor(best), ignored, 9)
    for counts, *frame in zip(frames, ignore, truth, best, strict=True):
        wanted = np.zeros_like(counts.table)
        np.add.at(wanted, tuple(frame), 1)
        assert np.array_equal(counts.table, wanted)
