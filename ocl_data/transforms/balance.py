"""A step that draws classes evenly."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, require_count, require_positive, suggest
from ocl_data.plan.items import Items
from ocl_data.steps.base import Transform
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.pipe import Pipe
from ocl_data.steps.stored_fields import StoredFields
from ocl_data.types import Sample


class Balance(Transform):
    """Draws the classes of a small stored field evenly, or by `weights`. It must lead its chain.

    Args:
        field: One class per sample or, as in COCO's categories, a list of them. A sample belongs
            to each class in its list, and to the class None if it has none.
        weights: Class to weight. Classes that it does not name are left out.
        size: Samples per epoch. By default, as many as the split has.
    """

    def __init__(
        self, field: str, weights: Mapping[Any, float] | None = None, size: int | None = None
    ) -> None:
        require_positive(size=size, **{f"weights[{k!r}]": w for k, w in (weights or {}).items()})
        require_count(size=size)
        self.fields = (field,)
        self.weights = None if weights is None else dict(weights)
        self.size = size

    @staticmethod
    def classes(value: Any) -> list[Hashable]:
        return list(dict.fromkeys(np.ravel(value).tolist())) or [None]

    def __call__(self, input_pipe: Iterable[Sample]) -> Pipe:
        raise ConfigError(
            f"Balance needs to know {self.fields[0]!r} of all samples ahead. Use it in the "
            "DataModule on indexed shards, after nothing but filters, renames and slicing. After "
            "Windows, it takes a field of the whole episode, and not one of each step."
        )

    def effect(self) -> Effect:
        return CHOOSES

    def plan(self, items: Items, stored: StoredFields) -> Items | None:
        [field] = self.fields
        key = "values" if self.classes is Balance.classes else None  # A subclass's is unknown.
        by_text = stored.classes(lambda sample: self.classes(sample.get(field)), key)
        if by_text is None:
            return None
        weights = list((self.weights or dict.fromkeys(by_text, 1.0)).items())
        for label, _ in weights:
            if str(label) not in by_text:  # YAML and the command line may give 3 as "3".
                raise ConfigError(
                    f"Balance has a weight for {label!r}, but no {field!r} is that; there are "
                    f"{sorted(by_text)[:20]}.{suggest(str(label), by_text)}"
                )
        if not weights:
            return items.span(0, 0)
        groups = (by_text[str(label)] for label, _ in weights)
        return items.resample(groups, [weight for _, weight in weights], self.size or items.size)
