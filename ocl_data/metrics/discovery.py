"""A protocol as a torchmetrics Metric."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ocl_data.errors import require_choice
from ocl_data.metrics.masks import contingency, numbered, slots_to_ids
from ocl_data.metrics.protocols import PANOPTIC, PER_FRAME, PROTOCOLS, Protocol
from ocl_data.metrics.rules import fraction
from ocl_data.metrics.truth import Truth, field_of, truth_of
from ocl_data.types import Array

# Scores are summed as whole multiples of 1 / _UNIT. Unlike a sum of floats, that sum does not
# depend on the order, so on neither batches nor ranks. int64 holds 500 million scores.
_UNIT = 1 << 34
_NO_OBJECTS = (
    "None of the {} scored samples has an object in {!r}, so these scores say nothing about the "
    "slots. If the split has only boxes, its masks are empty: use one with outlines, or convert "
    "it with `--fill-boxes`."
)


class ObjectDiscovery(Metric):
    """Scores slot masks as a paper does, and alike for any batch size and number of ranks.

    Args:
        protocol: The name of a paper's recipe, such as "spot_coco", or a `Protocol`.
        **options: Of `torchmetrics.Metric`.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    sums: Tensor
    counts: Tensor
    samples: Tensor  # The number that were scored, and of those with an object.

    def __init__(self, protocol: str | Protocol, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(protocol, Protocol):
            require_choice("protocol", protocol, PROTOCOLS)
        self.protocol = PROTOCOLS[protocol] if isinstance(protocol, str) else protocol
        for name in ("sums", "counts"):
            self.add_state(name, torch.zeros(len(self.protocol.scores), dtype=torch.int64), "sum")
        self.add_state("samples", torch.zeros(2, dtype=torch.int64), "sum")
        # A MetricCollection updates only one of the metrics whose states agree after the first
        # batch. This state keeps different protocols apart.
        digest = hashlib.sha256(repr(self.protocol).encode()).digest()
        self.add_state("rules", torch.tensor(list(digest[:8])), "max")

    def _tables(self, field: str, truth: Truth, slots: Tensor, count: int) -> Iterator[Array]:
        """For each sample that has any, the tables of its scored frames: T,2,rows,slots."""
        ids, ignore = truth.ids[field], truth.ignore
        if self.protocol.void is not None:
            # In a narrow type, a void of -1 would match 255.
            ids = ids if ids.is_floating_point() else ids.long()
            void = ids == self.protocol.void
            ids, ignore = ids * ~void, void if ignore is None else void | ignore
        true, predicted = (mask.flatten(2).flatten(0, 1) for mask in (ids, slots))
        ignore = None if ignore is None else ignore.reshape(true.shape)
        tables = contingency(*numbered(true, repr(field)), predicted, count, ignore)
        videos = tables.reshape(*ids.shape[:2], *tables.shape[1:])
        frames = zip(videos, truth.scored.numpy(), strict=True)
        return (video[scored] for video, scored in frames if scored.any())

    def update(self, slots: Tensor, batch: Mapping[str, Any]) -> None:
        """Adds soft slot masks B,K,h,w, or B,T,K,h,w for video, and the batch that they are of.

        Samples or frames are left out where the batch's `padding` is true or `labelled` is false.
        """
        protocol, truth = self.protocol, truth_of(self.protocol, slots, batch)
        shape = next(iter(truth.ids.values())).shape
        predicted = slots_to_ids(slots, shape[-2:], protocol.upsample).view(shape)
        tables = {f: list(self._tables(f, truth, predicted, slots.shape[-3])) for f in truth.ids}
        totals = []
        for name in protocol.scores:
            videos = tables[field_of(protocol, name)]
            is_per_frame = name.startswith(PER_FRAME)
            items = (t for video in videos for t in (video if is_per_frame else [video.sum(0)]))
            found = [fraction(protocol, name, table) for table in items]
            totals.append([sum(round(a * _UNIT) for a, _ in found), sum(b for _, b in found)])
        sums, counts = torch.tensor(totals, device=self.sums.device).T
        videos = tables[field_of(protocol, protocol.scores[0])]
        samples = [len(videos), sum(bool(video[:, :, 1:].any()) for video in videos)]
        # Not in place, which fails on states that were reset in inference mode.
        self.sums, self.counts = self.sums + sums, self.counts + counts
        self.samples = self.samples + self.samples.new_tensor(samples)

    def compute(self) -> dict[str, Tensor]:
        """Each score, from 0 to 1, over all ranks. ARI may be negative."""
        scored, with_objects = self.samples.tolist()
        if scored and not with_objects:
            field = field_of(self.protocol, self.protocol.scores[0])
            warnings.warn(_NO_OBJECTS.format(scored, field), stacklevel=3)
        dtype = torch.float32 if self.sums.is_mps else torch.float64
        found, rows = {}, zip(self.sums.tolist(), self.counts.tolist(), strict=True)
        for name, (total, count) in zip(self.protocol.scores, rows, strict=True):
            empty = None if name.endswith(PANOPTIC) else self.protocol.all_skipped
            score = total / (count * _UNIT) if count else math.nan if empty is None else empty
            found[name] = self.sums.new_tensor(score, dtype=dtype)
        return found
