"""A step that normalises actions and states by a split's statistics, and can undo that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from ocl_data.errors import ConfigError, DataError, require_choice, suggest
from ocl_data.steps.base import OneToOne, get_field
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.fields import Fields
from ocl_data.storage import Store, urls
from ocl_data.types import Array, Sample, Url, names

Method = Literal["std", "range", "quantiles"]
_COMMAND = "`ocl-data stats SHARDS --json`"


def _load(url: Url) -> Any:
    place = urls.normalise(url)
    try:
        return json.loads(Store().read(place))  # As bytes, since a shell may have written UTF-16.
    except ValueError as error:
        raise DataError(
            f"{urls.redact(place)} is not JSON: {error}. Give the file that {_COMMAND} wrote."
        ) from None


def _centre_and_unit(found: Mapping[str, Any], by: Method) -> tuple[Array, Array]:
    """An entry that never changes has the unit 1, and so becomes 0."""

    def numbers(name: str) -> Array:
        if not np.isfinite(array := np.array(found[name], np.float64)).all():
            raise ValueError(f"{name!r} is not finite")
        return array

    if by == "std":
        centre, unit = numbers("mean"), numbers("std")
    else:
        low, high = numbers("min"), numbers("max")
        if by == "quantiles":  # An entry that seldom changes has equal ones, and keeps its range.
            differ = numbers("q01") < numbers("q99")
            low, high = (
                np.where(differ, numbers("q01"), low),
                np.where(differ, numbers("q99"), high),
            )
        centre, unit = (low + high) / 2, (high - low) / 2
    if centre.shape != unit.shape or (unit < 0).any():
        raise ValueError("its figures contradict each other")
    return centre, np.where(unit > 0, unit, 1.0)


class NormalizeVectors(OneToOne):
    """Shifts and scales each entry of these fields to float32. Nothing is clipped.

    Args:
        statistics: The file that `ocl-data stats --json` wrote for the training split, its content,
            or that one's entry `vectors`.
        fields: Their last axes are those of one step.
        by: "std" gives the mean 0 and the deviation 1. "range" maps the least and greatest value to
            -1 and 1, and "quantiles" the 1% and 99% quantiles. It may map each field to its own.
    """

    def __init__(
        self,
        statistics: Url | Mapping[str, Any] | None,
        fields: Sequence[str],
        by: Method | Mapping[str, Method] = "std",
    ) -> None:
        self.fields, self._scales = names(fields), dict[str, tuple[Array, Array]]()
        if (statistics is None) == bool(self.fields):
            raise ConfigError(
                f"NormalizeVectors needs both the `statistics` that {_COMMAND} writes and the "
                "`fields` to normalise. In recipe=basic_episodes they are under `normalize`."
            )
        if statistics is None:
            return
        report = statistics if isinstance(statistics, Mapping) else _load(statistics)
        known = report.get("vectors", report) if isinstance(report, Mapping) else {}
        for field in self.fields:
            method: Any = by.get(field) if isinstance(by, Mapping) else by
            require_choice(f"by[{field!r}]", method, ("std", "range", "quantiles"))
            if field not in known:
                raise ConfigError(
                    f"The statistics have no vector {field!r}, only {sorted(known)}."
                    f"{suggest(field, known)} Write them with {_COMMAND}."
                )
            try:
                self._scales[field] = _centre_and_unit(known[field], method)
            except (KeyError, TypeError, ValueError) as error:
                raise ConfigError(
                    f"The statistics of {field!r} cannot be used ({error!r}). Write them with "
                    f"{_COMMAND}."
                ) from None

    def for_fields(self, fields: Fields) -> "NormalizeVectors | None":
        return self if self.fields else None

    def effect(self) -> list[Effect]:
        own = replace(CHOOSES, framewise=True)
        return [replace(own, reads=(f,), writes=(f,), kinds={f: "array"}) for f in self.fields]

    def _operands(self, field: str, value: Any) -> tuple[Any, Any, Any]:
        centre, unit = self._scales[field]
        value = value if isinstance(value, torch.Tensor) else np.asarray(value)
        if tuple(value.shape[max(value.ndim - centre.ndim, 0) :]) != centre.shape:
            raise ConfigError(
                f"{field!r} has the shape {tuple(value.shape)}, but its statistics are for steps "
                f"of the shape {centre.shape}."
            )
        if not isinstance(value, torch.Tensor):
            return value, centre, unit
        dtype = torch.promote_types(value.dtype, torch.float32)
        constants = torch.tensor(np.stack([centre, unit]), dtype=dtype, device=value.device)
        return value.to(dtype), constants[0], constants[1]

    def apply(self, sample: Sample) -> Sample:
        made = dict(sample)
        for field in self.fields:
            value, centre, unit = self._operands(field, get_field(sample, field))
            value = (value - centre) / unit
            made[field] = value.float() if torch.is_tensor(value) else value.astype(np.float32)
        return made

    def undo(self, field: str, value: Any) -> Any:
        """The stored units again, for an array or a tensor on any device, with any leading axes."""
        require_choice("field", field, self.fields)
        value, centre, unit = self._operands(field, value)
        return value * unit + centre
