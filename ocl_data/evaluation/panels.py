"""Makes a scored sample's picture, truth and slots again, for a figure."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ocl_data.errors import ConfigError, DataError
from ocl_data.evaluation.runs import RunScores, keys_of
from ocl_data.evaluation.splits import ScoredSplit
from ocl_data.inspect.kinds import channels_last
from ocl_data.inspect.preview import normalisation
from ocl_data.loading.mask_notes import SHAPES
from ocl_data.metrics import ObjectDiscovery
from ocl_data.metrics.masks import best_slots
from ocl_data.metrics.truth import truth_of
from ocl_data.types import Array, Sample

log = logging.getLogger(__name__)
_NOISE = 1e-3  # By which a score may move if a GPU's kernels are not deterministic.


@dataclass(frozen=True)
class SamplePanels:
    """The arrays begin with an axis of the frames that are shown, which is 1 for an image."""

    protocol: str
    key: str
    frames: list[int] | None  # Their numbers in the video.
    pictures: Array | None  # uint8 T,H,W,3, of any size.
    truth: Array  # T,H,W, in which 0 is the background.
    ignored: Array
    slots: list[Array]  # For each run, the best slot of each pixel.
    score: str
    values: list[float]  # For each run.


def _row(batch: Sample, row: int) -> Sample:
    """A batch of one sample."""
    size, alone = len(batch["__key__"]), dict(batch)
    for name, value in batch.items():
        if isinstance(value, Tensor) and value.shape[:1] == (size,):
            alone[name] = value[row : row + 1].clone()  # The model may change the batch's own.
        elif isinstance(value, list) and len(value) == size:
            alone[name] = value[row : row + 1]
    if SHAPES in batch:
        alone[SHAPES] = {name: shapes[row : row + 1] for name, shapes in batch[SHAPES].items()}
    return alone


def _pictures(split: ScoredSplit, sample: Sample, frames: Sequence[int]) -> Array | None:
    """With the normalisation undone. None if the batch has no picture."""
    video, fields = split.entry.protocol.video, split.pipeline.batch_fields
    declared = [name for name, info in fields.items() if info.holds("image")]
    found = (name for name in (*declared, "video" if video else "image") if name in sample)
    if (name := next(found, None)) is None:
        return None
    pixels = (sample[name][0][list(frames)] if video else sample[name]).cpu()
    values = channels_last((pixels.float() if pixels.is_floating_point() else pixels).numpy(), True)
    if values.dtype != np.uint8:
        steps = *split.module._steps_of(split.name), *split.module._device_steps
        if statistics := normalisation([step.transform for step in steps]).get(name):
            values = values * statistics[1] + statistics[0]
        elif values.min() < 0 or values.max() > 1:  # A step of the user's own has scaled them.
            values = (values - values.min()) / (np.ptp(values) or 1)
        values = (255 * values.clip(0, 1)).round().astype(np.uint8)
    return np.ascontiguousarray(values[..., [0, 1, 2] if values.shape[-1] > 2 else [0, 0, 0]])


def _again(name: str, run: RunScores, key: str) -> tuple[ScoredSplit, Sample, Tensor]:
    """The sample as a batch of one, and its slot masks."""
    if run.origin is None:
        raise ConfigError(
            "These results were loaded from a file, and have no model to draw the slots with. "
            "Call `figure` on what `evaluate` returns."
        )
    predictor, split, number = run.origin.predictor, run.origin.split, run.origin.batch_of[key]
    with predictor.ready():
        batch = split.batch(number, predictor.device)
        if key not in keys_of(batch):
            raise DataError(f"The split of {name} has changed since it was scored. Evaluate again.")
        row = keys_of(batch).index(key)
        sample, slots = _row(batch, row), predictor.slots(batch, number)
    assert slots is not None
    return split, sample, slots[row : row + 1]


def _value(run: RunScores, key: str, score: str, slots: Tensor, sample: Sample) -> float:
    """The score of the very masks that are drawn."""
    if math.isnan(before := run.per_sample[key][score]):
        return before
    value = float(ObjectDiscovery(run.protocol)(slots, sample)[score])
    if abs(value - before) > _NOISE:
        log.warning(
            "The model now gives %r other masks than when it was scored. The figure shows the new "
            "ones, whose %s is %.3f and not %.3f.",
            *(key, score, value, before),
        )
    return value


def panels_of(
    name: str, runs: Sequence[RunScores], key: str, score: str, most_frames: int
) -> SamplePanels:
    protocol, predicted, values = runs[0].protocol, [], []
    for run in runs:
        split, sample, slots = _again(name, run, key)
        truth = truth_of(protocol, slots, sample)
        scored = truth.scored[0].nonzero()[:, 0].tolist() or [0]
        spread = np.linspace(0, len(scored) - 1, min(most_frames, len(scored))).round()
        frames = [scored[int(place)] for place in spread]
        chosen = slots.flatten(0, -4)[frames]
        predicted.append(best_slots(chosen, truth.size, protocol.upsample).cpu().numpy())
        values.append(_value(run, key, score, slots, sample))
    mask = next(
        (one for one in truth.masks if one.name == protocol.field_of(score)), truth.masks[0]
    )
    ignore = None if truth.ignore is None else truth.ignore[frames].to("cpu", torch.bool)
    ids, ignored = mask._replace(frames=mask.frames[frames]).ids(
        slice(None), ignore, torch.device("cpu")
    )
    is_numbered = protocol.video and "frame_index" in sample
    numbers = sample["frame_index"][0][frames].tolist() if is_numbered else frames
    return SamplePanels(
        name,
        key,
        numbers if protocol.video else None,
        _pictures(split, sample, frames),
        ids.numpy(),
        np.zeros(ids.shape, bool) if ignored is None else ignored.numpy(),
        predicted,
        score,
        values,
    )
