"""A step that refuses a split whose arrays are not those that a recipe is made for."""

from collections.abc import Mapping, Sequence

import numpy as np

from ocl_data.errors import ConfigError, MissingFieldError
from ocl_data.plan.items import Items
from ocl_data.steps.base import OneToOne
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Array, Sample, names

Shape = tuple[int, ...]


class RequireShapes(OneToOne):
    """Checks the shapes of stored arrays, and changes nothing. Put it first in a chain.

    With an index, it checks all samples at set-up and reads none. Without one, it checks each
    sample as it comes, so later steps must list these fields.

    Args:
        shapes: Field to axes, such as "T,H,W,3". A letter is one length throughout a sample.
        advice: The end of each error message, such as the dataset to use instead.
        without: Arrays that mark a split as being of another kind.
        clashing_step: The name of a step that the recipe cannot follow, if the dataset's config
            has one. Giving it is an error.
    """

    def __init__(
        self,
        shapes: Mapping[str, str],
        advice: str,
        without: Sequence[str] = (),
        clashing_step: str | None = None,
    ) -> None:
        if clashing_step is not None:
            raise ConfigError(
                f"The recipe needs {list(shapes)} as stored, but this dataset's config cuts its "
                f"samples with {clashing_step}. {advice}"
            )
        self.shapes, self.advice = dict(shapes), advice
        self.without, self.clashing_step = names(without), clashing_step

    def _missing(self, where: str, field: str) -> MissingFieldError:
        return MissingFieldError(
            f"{where} lacks the array {field!r}, {self.shapes[field]}. {self.advice}"
        )

    def _unwanted(self, field: str) -> ConfigError:
        return ConfigError(f"The recipe is not for a split that has {field!r}. {self.advice}")

    def _check(self, key: str, found: Sequence[Shape]) -> None:
        lengths: dict[str, int] = {}
        for (field, wanted), shape in zip(self.shapes.items(), found, strict=True):
            axes = [axis.strip() for axis in wanted.split(",")]
            if len(axes) != len(shape) or any(
                length != (int(axis) if axis.isdecimal() else lengths.setdefault(axis, length))
                for axis, length in zip(axes, shape, strict=True)
            ):
                needed = " and ".join(f"{name!r} as {form}" for name, form in self.shapes.items())
                raise ConfigError(
                    f"{field!r} of sample {key!r} has the shape {shape}, but the recipe needs "
                    f"{needed}. {self.advice}"
                )

    def apply(self, sample: Sample) -> Sample:
        key = str(sample.get("__key__"))
        for field in self.shapes:
            if not hasattr(sample.get(field), "shape"):
                raise self._missing(f"Sample {key!r}", field)
        for field in self.without:
            if field in sample:
                raise self._unwanted(field)
        self._check(key, [tuple(sample[field].shape) for field in self.shapes])
        return sample

    def effect(self) -> Effect:
        return CHOOSES

    def plan(self, items: Items, stored: StoredFields) -> Items | None:
        numbers: dict[Shape, int] = {}
        columns: list[Array] = []
        for field in self.shapes:
            column = stored.measure(field, lambda shape: numbers.setdefault(shape, len(numbers)))
            if column is None and stored.evaluate(bool) is None:
                return None  # Nothing is known of the stored fields, as behind a mix.
            if column is None:
                raise self._missing("The split, or a part of it,", field)
            columns.append(column)
        for field in self.without if items.size else ():
            if stored.measure(field, len) is not None:
                raise self._unwanted(field)
        shapes = list(numbers)
        distinct, firsts = np.unique(np.stack(columns, axis=1), axis=0, return_index=True)
        for row, first in zip(distinct.tolist(), firsts.tolist(), strict=True):
            self._check(stored.key(first), [shapes[number] for number in row])
        return items
