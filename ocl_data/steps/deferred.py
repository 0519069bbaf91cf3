"""How a step leaves the end of its work to the model's device, and what stands in meanwhile."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ocl_data.steps.effect import declares, effects_of

if TYPE_CHECKING:
    import torch


class Stacking(NamedTuple):
    """The collator's means for one field."""

    field: str
    pad: bool
    stack: Callable[[list[Any]], "torch.Tensor"]


class Job:
    """Turns a field's uint8 tensor into what the model gets. It holds no tensor of its own."""

    on_host = False  # It reads the tensor from the CPU's memory, wherever it runs.

    def run(self, data: "torch.Tensor", device: "torch.device", keys: Sequence[str]) -> Any:
        raise NotImplementedError


class Deferred:
    """Stands for a field's value in a sample or a batch, until the batch leaves the worker."""

    shape: tuple[int, ...]  # Of the finished value.

    def collated(self, values: Sequence[Any], stacking: Stacking) -> "DeferredBatch":
        """The batch of `values`, of which this is the first."""
        raise NotImplementedError


class DeferredBatch(Deferred):
    def __init__(self, data: "torch.Tensor", job: Job, shape: tuple[int, ...]) -> None:
        self.data, self.job, self.shape = data, job, shape


def deferring(declarer: Any, decode: bool, is_batch: bool) -> Any:
    """What its `_deferring` gives: a stand-in whose results are `Deferred`. None if it has none.

    A step gives its stand-in together with the fields that this defers.
    """
    return declarer._deferring(decode, is_batch) if declares(declarer, "_deferring", 2) else None


def values_used(declarer: Any, declared: Collection[str] = ()) -> set[str] | None:
    """The fields whose values a step or a function uses or replaces. None stands for any.

    To rename, copy or drop a field, or to take its `shape`, is no use. The answer is the
    effects' `uses`, or else follows from what they read and write and the `declared` fields.
    """
    found = set[str]()
    for effect in effects_of(declarer):
        if effect.uses is not None:
            found.update(effect.uses)
        elif effect.writes is None:
            return None
        else:
            found |= {*(effect.reads or declared), *effect.writes}
    return found
