"""Decides from the kinds what `ocl-data stats` measures in which field."""

from collections.abc import Mapping, Sequence
from typing import Any

from ocl_data.errors import ConfigError
from ocl_data.inspect import counting, layouts
from ocl_data.inspect.split import StoredSplit
from ocl_data.inspect.vectors import is_vector
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.read.catalog import missing_field
from ocl_data.types import Kind


def mask_kinds(split: StoredSplit, names: Sequence[str]) -> dict[str, Kind]:
    """For `--masks`: ids, or planes if there is one more axis than a picture has."""
    known, found = split.kinds({}, ()), {}
    pictures = (one for name, one in split.fields.items() if known.get(name) == Kind("image"))
    has_videos = any(one.axes == 4 for one in pictures)
    for name in names:
        one = split.fields.get(name)
        shape = max(one.shapes, key=len, default=()) if one else ()
        axes = len(shape) - (len(shape) > 2 and shape[-1] in (1, 3))
        kind = Kind("planes" if one and axes > 2 + (has_videos or one.per_frame) else "ids")
        found[name] = known[name] if known.get(name, Kind()).name in ("ids", "planes") else kind
    return found


class StatsPlan:
    """Fields by what is measured in them.

    Attributes:
        classes: Small fields, and entries of those, such as `objects.label`.
        per_slot: The classes that go with `visibility`.
        vectors: Those with a small array for each step, such as actions.
        objects: The field in which objects are counted, by `rule` unless it is a mask.
        small: The stored fields that are read of every sample.
        large: Those that are read of the drawn samples.
    """

    def __init__(
        self,
        split: StoredSplit,
        given: Mapping[str, Kind],
        fields: Sequence[str] | None,
        index_only: bool,
    ) -> None:
        self.split, self._fields, self._index_only = split, fields, index_only
        self._check_fields()
        chosen = list(filter(self._is_chosen, split.fields))
        self.kinds = split.kinds(given, () if index_only else chosen)
        self.names = layouts.class_names(split.source.get("labels", {}))
        self.images, self.id_maps, self.planes, self._boxes = (
            [name for name in chosen if self.kinds.get(name, Kind()).name == kind]
            for kind in ("image", "ids", "planes", "boxes")
        )
        for name in set(given) & {*self.images, *self.id_maps, *self.planes}:
            if split.fields[name].axes < 2 and name not in split.kinds({}, ()):
                raise ConfigError(f"{name!r} holds no arrays of pixels, so it is no image or mask.")
        self.undeclared = [n for n in chosen if n not in self.kinds and split.fields[n].axes > 1]
        self.classes, self.per_slot = self._find_classes()
        self.objects, self.rule = self._find_objects()
        readable = filter(self._can_read, chosen)
        self.vectors = [n for n in readable if is_vector(split.fields[n], self.kinds.get(n))]
        self.undeclared = [name for name in self.undeclared if name not in self.vectors]
        self.small = {*map(self._holder, self.classes), *self.vectors}
        self.small |= {"visibility"} if self.per_slot else set()
        large = [*self.images, *self.id_maps]
        if self.rule:
            self.small.add(self._holder(self.objects))
        elif self.objects:
            large.append(self.objects)
        self.large = {} if index_only else {name: self.kinds[name] for name in large}

    def _holder(self, name: str) -> str:
        return name if name in self.split.fields else name.partition(".")[0]

    def _is_chosen(self, name: str) -> bool:
        return self._fields is None or name in self._fields or self._holder(name) in self._fields

    def _can_read(self, name: str) -> bool:
        stored = self.split.fields.get(self._holder(name))
        if stored is None or any(codec_of(member).runs_code for member in stored.members):
            return False
        return stored.in_index or not self._index_only

    def _first(self, name: str) -> Any:
        """The first value of a field or an entry, or None if there is none that may be read."""
        if not self._can_read(name):
            return None
        return counting.entry({self._holder(name): self.split.first(self._holder(name))}, name)

    def _check_fields(self) -> None:
        stored = self.split.fields
        for name in set(self._fields or ()) - set(stored):
            if self._holder(name) not in stored or (
                self._can_read(name) and self._first(name) is None
            ):
                raise missing_field(name, list(stored), "The split")

    def _find_classes(self) -> tuple[list[str], list[str]]:
        stored, classes, per_slot = self.split.fields, [], []
        labels = [name for name, kind in self.kinds.items() if kind.name == "label"]
        asked = [name for name in self._fields or () if name not in counting.RULES]
        slots = stored["visibility"].shapes if "visibility" in stored else None
        for name in filter(self._is_chosen, dict.fromkeys([*labels, *self.names, *asked])):
            if not self._can_read(name) or (name in stored and stored[name].axes > 1):
                continue
            value = self._first(name)
            if (value is None and name not in stored) or counting.classes_in(value) is None:
                continue
            if slots and name in stored and stored[name].shapes == slots:
                if not self._can_read("visibility"):
                    continue
                per_slot.append(name)
            classes.append(name)
        return classes, per_slot

    def _find_objects(self) -> tuple[str, counting.Rule | None]:
        boxes = [name for name in self._boxes if name not in layouts.NO_OBJECTS]
        for name, rule in (counting.RULES | dict.fromkeys(boxes, counting.BOXES)).items():
            if self._is_chosen(name) and rule.fits(self._first(name)):
                return name, rule
        masks = [name for name in (*self.planes, *self.id_maps) if name not in layouts.NO_OBJECTS]
        masks.sort(key=lambda name: name in self.names)  # Ids that have names are classes.
        return masks[0] if masks and not self._index_only else "", None
