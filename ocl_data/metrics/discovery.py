"""A protocol as a torchmetrics Metric."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ocl_data.errors import ConfigError, DataError, MissingFieldError, require_choice
from ocl_data.metrics.counts import count_frames
from ocl_data.metrics.masks import best_slots, chunks
from ocl_data.metrics.protocols import PANOPTIC, PROTOCOLS, Protocol
from ocl_data.metrics.rules import UNIT, CountedFrame, SampleScores
from ocl_data.metrics.truth import Truth, truth_of


def _frames(protocol: Protocol, slots: Tensor, truth: Truth) -> Iterator[CountedFrame]:
    """Each frame of each sample. Only a few frames are held at once."""
    frames, device = slots.flatten(0, -4), slots.device
    for some in chunks(frames, math.prod(truth.size)):
        predicted = best_slots(frames[some], truth.size, protocol.upsample)
        ignore = None if truth.ignore is None else truth.ignore[some].to(device, torch.bool)
        true = {mask.name: mask.ids(some, ignore, device) for mask in truth.masks}
        by_field = [
            count_frames(ids, predicted, out, frames.shape[1]) for ids, out in true.values()
        ]
        objects, ignored = true.get(protocol.instances) or true[protocol.classes]
        for n, counts in enumerate(zip(*by_field, strict=True)):
            masks = objects[n], predicted[n], None if ignored is None else ignored[n]
            yield CountedFrame(dict(zip(true, counts, strict=True)), masks)


def _samples(protocol: Protocol, slots: Tensor, truth: Truth) -> Iterator[SampleScores]:
    frames = _frames(protocol, slots, truth)
    for flags in truth.scored.tolist():
        sample = SampleScores(protocol)
        for is_scored, frame in zip(flags, frames, strict=False):
            if is_scored:
                sample.add(frame)
        yield sample


def _keys(batch: Mapping[str, Any], count: int) -> list[str]:
    keys = batch.get("__key__")
    if keys is None or isinstance(keys, str) or len(keys) != count:
        raise MissingFieldError(
            f"`per_sample` needs the batch's `__key__`, with a key for each of its {count} samples."
        )
    return list(map(str, keys.tolist() if hasattr(keys, "tolist") else keys))


class ObjectDiscovery(Metric):
    """Scores slot masks as a paper does, and alike for any batch size and number of ranks.

    Args:
        protocol: The name of a paper's recipe, such as "spot_coco", or a `Protocol`.
        per_sample: Also keep each sample's scores, for the attribute `per_sample`.
        **options: Of `torchmetrics.Metric`.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    __jit_unused_properties__ = [*Metric.__jit_unused_properties__, "per_sample"]  # noqa: RUF012
    sums: Tensor
    counts: Tensor
    samples: Tensor  # The number that were scored, and of those with an object.
    lines: list[Tensor]  # A line of JSON for each sample, as bytes, which ranks can exchange.

    def __init__(self, protocol: str | Protocol, per_sample: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(protocol, Protocol):
            require_choice("protocol", protocol, PROTOCOLS)
        self.protocol = PROTOCOLS[protocol] if isinstance(protocol, str) else protocol
        self._keeps_samples, self._of_one_batch, self._gathered = per_sample, False, b""
        for name in ("sums", "counts"):
            self.add_state(name, torch.zeros(len(self.protocol.scores), dtype=torch.int64), "sum")
        self.add_state("samples", torch.zeros(2, dtype=torch.int64), "sum")
        # A MetricCollection updates only one of the metrics whose states agree after the first
        # batch. This state keeps different protocols apart.
        digest = hashlib.sha256(repr(self.protocol).encode()).digest()
        self.add_state("rules", torch.tensor(list(digest[:8])), "max")
        if per_sample:
            self.add_state("lines", [], "cat")
            self.reset()

    def reset(self) -> None:
        super().reset()
        if self._keeps_samples:  # So that a rank without samples also sends bytes, and no floats.
            self.lines = [self.sums.new_tensor(list(b"\n"), dtype=torch.uint8)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Like `update`, and it returns the scores of this batch."""
        self._of_one_batch = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._of_one_batch = False

    def update(self, slots: Tensor, batch: Mapping[str, Any]) -> None:
        """Adds soft slot masks B,K,h,w, or B,T,K,h,w for video, and the batch that they are of.

        Samples or frames are left out where the batch's `padding` is true or `labelled` is false.
        """
        truth = truth_of(self.protocol, slots, batch)
        fractions, scored, with_objects = [], 0, 0
        for sample in _samples(self.protocol, slots, truth):
            fractions.append(sample.fractions())
            scored, with_objects = scored + sample.is_scored, with_objects + sample.has_objects
        if self._keeps_samples:
            rows = zip(_keys(batch, len(slots)), fractions, truth.is_sample.tolist(), strict=True)
            text = "".join(f"{json.dumps([key, found])}\n" for key, found, real in rows if real)
            self.lines.append(self.sums.new_tensor(list(text.encode()), dtype=torch.uint8))
        sums, counts = self.sums.new_tensor(fractions).view(-1, len(self.sums), 2).sum(0).T
        # Not in place, which fails on states that were reset in inference mode.
        self.sums, self.counts = self.sums + sums, self.counts + counts
        self.samples = self.samples + self.samples.new_tensor([scored, with_objects])

    def _require_objects(self) -> None:
        """Some papers count an image without objects as 1, which empty masks would make a score."""
        protocol, (scored, with_objects) = self.protocol, self.samples.tolist()
        is_papers = protocol == PROTOCOLS.get(protocol.recipe or "")
        if is_papers and protocol.without_objects == "one" and scored and not with_objects:
            raise DataError(
                f"None of the {scored} scored samples has an object in {protocol.instances!r}, so "
                f"{protocol.recipe} would give any model an FG-ARI of 1. If the split has only "
                "boxes, use one with outlines, or convert it with `--fill-boxes`."
            )

    def compute(self) -> dict[str, Tensor]:
        """Each score, from 0 to 1, over all ranks. ARI may be negative."""
        if not self._of_one_batch:
            self._require_objects()
        if self._keeps_samples:  # Only in here do the states hold those of all ranks.
            self._gathered = dim_zero_cat(self.lines).cpu().numpy().tobytes()
        dtype = torch.float32 if self.sums.is_mps else torch.float64
        found, rows = {}, zip(self.sums.tolist(), self.counts.tolist(), strict=True)
        for name, (total, count) in zip(self.protocol.scores, rows, strict=True):
            empty = None if name.endswith(PANOPTIC) else self.protocol.all_skipped
            score = total / (count * UNIT) if count else math.nan if empty is None else empty
            found[name] = self.sums.new_tensor(score, dtype=dtype)
        return found

    @property
    def per_sample(self) -> dict[str, dict[str, float]]:
        """Key to score to value, over all ranks, and NaN where a score skips the sample.

        It calls `compute`. Once all ranks have called that, one rank may read it alone.
        """
        if not self._keeps_samples:
            raise ConfigError("Each sample's scores are kept only with `per_sample=True`.")
        self.compute()
        fractions: dict[str, list[list[int]]] = {}
        for key, found in map(json.loads, filter(None, self._gathered.splitlines())):
            if fractions.setdefault(key, found) != found:
                raise DataError(
                    f"The key {key!r} was scored twice, with different results. Give each sample "
                    "a key of its own, and call `reset` between two passes."
                )
        return {
            key: {
                name: total / (count * UNIT) if count else math.nan
                for name, (total, count) in zip(self.protocol.scores, found, strict=True)
            }
            for key, found in sorted(fractions.items())
        }
