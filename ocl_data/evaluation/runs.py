"""One pass of a model, or of saved masks, over a split."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ocl_data.errors import ConfigError, EvaluationError
from ocl_data.evaluation.splits import BatchNumber, ScoredSplit
from ocl_data.loading import ranks
from ocl_data.metrics import ObjectDiscovery, Protocol
from ocl_data.runtime.progress import progress_bar
from ocl_data.types import Sample


class Predictor(ABC):
    """Gives the slot masks of a batch."""

    device = torch.device("cpu")

    @abstractmethod
    def ready(self) -> AbstractContextManager[None]:
        """Surrounds all calls of `slots`."""

    @abstractmethod
    def slots(self, batch: Sample, number: BatchNumber) -> Tensor | None:
        """None leaves the batch out."""

    def explained(self, refusal: ConfigError, batch: Sample, name: str) -> Exception:
        """The error for masks that the protocol `name` has refused."""
        return refusal


@dataclass(frozen=True)
class Origin:
    """What it takes to make a sample's masks again. So no masks have to be kept for figures."""

    predictor: Predictor
    split: ScoredSplit
    batch_of: dict[str, BatchNumber]


@dataclass(frozen=True)
class RunScores:
    """One model's scores under one protocol."""

    protocol: Protocol
    dataset: str
    fingerprint: str
    scores: dict[str, float]
    per_sample: dict[str, dict[str, float]]
    samples: int  # In the split. `per_sample` lacks those without masks, and skipped bad ones.
    origin: Origin | None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}


def keys_of(batch: Sample) -> list[str]:
    return [str(key) for key in batch["__key__"]]


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """A frame is too little work for several threads, which would wait for the loader's cores."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _score_share(
    predictor: Predictor, split: ScoredSplit, metric: ObjectDiscovery, title: str
) -> tuple[dict[str, BatchNumber], int]:
    """The batch of each key that this rank has scored, and the number of samples that it read."""
    batch_of, seen = dict[str, BatchNumber](), 0
    bar = progress_bar(title, split.size_of_share())
    with (
        predictor.ready(),
        contextlib.closing(split.batches(predictor.device)) as batches,
        contextlib.nullcontext(None) if ranks.rank_and_world()[0] else bar as advance,
    ):
        for number, batch in batches:
            keys = keys_of(batch)
            if (slots := predictor.slots(batch, number)) is not None:
                try:
                    with on_one_thread():
                        metric.update(slots, batch)
                except ConfigError as refusal:
                    raise predictor.explained(refusal, batch, split.entry.name) from None
                batch_of |= dict.fromkeys(keys, number)
            seen += len(keys)
            if advance:
                advance(len(keys))
    return batch_of, seen


def score_run(predictor: Predictor, split: ScoredSplit, title: str) -> RunScores:
    """All ranks call it, and all get the same scores, or all fail."""
    protocol = split.entry.protocol
    metric = ObjectDiscovery(protocol, per_sample=True)
    if ranks.connected():
        metric.to(ranks.device_for(dist.get_backend()))
    try:
        share = _score_share(predictor, split, metric, title)
    except Exception as error:
        ranks.gather(f"{type(error).__name__}: {error}")
        raise
    shares = ranks.gather(share)
    for rank, problem in enumerate(shares):
        if isinstance(problem, str):
            raise EvaluationError(f"Rank {rank} failed with {problem}")
    batch_of = {key: number for found, _ in shares for key, number in found.items()}
    return RunScores(
        protocol,
        split.dataset,
        split.pipeline.fingerprint,
        {name: value.item() for name, value in metric.compute().items()},
        metric.per_sample,
        split.pipeline.size or sum(seen for _, seen in shares),
        Origin(predictor, split, batch_of),
    )
