"""Callables on the entries of a sample, whatever they hold. None changes its input."""

import random
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ocl_data.errors import MissingFieldError, suggest
from ocl_data.steps.effect import CHOOSES, Deterministic, Effect
from ocl_data.types import Sample, names


class DropEntries(Deterministic):
    """Removes these keys from the sample, where it has them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = names(keys)

    def effect(self) -> Effect:
        return replace(super().effect(), kinds=dict.fromkeys(self.keys), uses=())

    def __call__(self, sample: Sample) -> Sample:
        return {name: value for name, value in sample.items() if name not in self.keys}


class RenameFields:
    """Renames all sources to their targets at once, overwriting what the targets held."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = dict(mapping)

    def __call__(self, sample: Sample) -> Sample:
        if absent := self.mapping.keys() - sample.keys():
            source = min(absent)
            raise MissingFieldError(
                f"There is no field {source!r} to rename, only {sorted(sample)}."
                + suggest(source, sample)
            )
        kept = {name: value for name, value in sample.items() if name not in self.mapping}
        return kept | {target: sample[source] for source, target in self.mapping.items()}

    def effect(self) -> Effect:
        own = replace(CHOOSES, requires=False, renames=self.mapping, uses=())
        return own if type(self) is RenameFields else Effect()  # Saved positions rely on this.


class AddFields(Deterministic):
    """Adds the same entries to every sample."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def effect(self) -> Effect:
        return replace(super().effect(), uses=tuple(self.values))

    def __call__(self, sample: Sample) -> Sample:
        return sample | self.values


class CheckFormat(Deterministic):
    """Returns its input if it has this shape and, with `one_hot`, sums to 1 along `class_dim`."""

    def __init__(self, shape: Sequence[int], one_hot: bool = False, class_dim: int = 0) -> None:
        self.shape, self.one_hot, self.class_dim = tuple(shape), one_hot, class_dim

    def __call__(self, data: Any) -> Any:
        if tuple(data.shape) != self.shape:
            raise ValueError(f"Expected the shape {self.shape}, but got {tuple(data.shape)}.")
        if self.one_hot and not (data.sum(self.class_dim) == 1).all():
            raise ValueError(
                f"Expected a one-hot array, but axis {self.class_dim} does not sum to 1."
            )
        return data


class RandomSample:
    """One item of a sequence, by Python's global generator. A bare text is one item."""

    def __call__(self, items: Sequence[Any]) -> Any:
        return random.choice([items] if isinstance(items, str) else items)


class IsElementOfList(Deterministic):
    """Whether a value is in `list`."""

    def __init__(self, list: Sequence[Any]) -> None:
        self.list = (list,) if isinstance(list, str) else list

    def cache_key(self) -> str | None:
        is_list = isinstance(self.list, Sequence | Set)
        is_plain = is_list and all(type(value) in (str, int, float, bool) for value in self.list)
        return repr(sorted(map(repr, self.list))) if is_plain else None

    def __call__(self, value: Any) -> bool:
        return value in self.list


class HasAtMostObjects(Deterministic):
    """Whether a field with a slot for each object has at most `count` objects.

    The field is a `visibility` of flags or, as in CATER, T,K,3 positions that are infinite in
    unused slots. With `background`, one of the slots in use is not an object.
    """

    def __init__(self, count: int, background: bool = True) -> None:
        self.count, self.background = count, background

    def cache_key(self) -> str:
        return f"{self.count!r} {self.background!r}"

    def __call__(self, slots: Any) -> bool:
        used = slots if slots.ndim == 1 else (slots != np.inf).all(axis=(0, 2))
        return bool(used.sum() - self.background <= self.count)


class KeyInRange(Deterministic):
    """Whether a numeric key is from `start` up to, but not including, `stop`."""

    def __init__(self, start: int = 0, stop: int | None = None) -> None:
        self.start, self.stop = start, stop

    def cache_key(self) -> str:
        return f"{self.start!r} {self.stop!r}"

    def __call__(self, key: str) -> bool:
        return self.start <= int(key) and (self.stop is None or int(key) < self.stop)


class SampleFramesUsingIndices(Deterministic):
    """Indexes axis 0 of each of `frame_fields` by the sample's `index_field`."""

    def __init__(self, frame_fields: Iterable[str], index_field: str) -> None:
        self.frame_fields, self.index_field = names(frame_fields), index_field

    def effect(self) -> Effect:
        return replace(super().effect(), kinds=None)

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: sample[name][sample[self.index_field]] for name in self.frame_fields}


class MaskInstances(Deterministic):
    """Fills float fields with NaN unless the sample's key is in `keys_to_keep`.

    With `mask_video`, entries read `{video}_{frame}`, and only those frames keep their values.
    """

    def __init__(
        self, fields: Iterable[str], keys_to_keep: Iterable[str], mask_video: bool = False
    ) -> None:
        self.fields, self.mask_video = names(fields), mask_video
        self.keys_to_keep = set(map(str, names(keys_to_keep)))
        self._frames: dict[str, list[int]] = {}
        for key in self.keys_to_keep if mask_video else ():
            video, _, frame = key.rpartition("_")
            self._frames.setdefault(video, []).append(int(frame))

    def _kept_frames(self, sample: Sample) -> list[int]:
        key = sample["__key__"]
        if "decoded_indices" not in sample:
            return self._frames.get(key, [])
        listed = self._frames.get(key.partition("_")[0].lstrip("0") or "0", [])
        return [frame for frame in listed if frame in sample["decoded_indices"]]

    def __call__(self, sample: Sample) -> Sample:
        masked = {}
        for name in self.fields:
            value = sample[name]
            tensor = isinstance(value, torch.Tensor)
            if not (value.is_floating_point() if tensor else value.dtype.kind == "f"):
                raise ValueError(
                    f"{name!r} is {value.dtype}, which has no NaN. Make it a float first."
                )
            if self.mask_video or sample["__key__"] not in self.keys_to_keep:
                masked[name] = (torch if tensor else np).full_like(value, float("nan"))
                if self.mask_video and (frames := self._kept_frames(sample)):
                    masked[name][frames] = value[frames]
        return sample | masked
