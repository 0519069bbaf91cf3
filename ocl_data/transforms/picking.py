"""A step that finds a split's picture or mask by its kind."""

import copy
from dataclasses import replace
from typing import Literal

from ocl_data.errors import ConfigError, MissingFieldError, require_choice, suggest
from ocl_data.steps.base import OneToOne
from ocl_data.steps.effect import CHOOSES, Effect
from ocl_data.steps.fields import Fields
from ocl_data.types import KINDS, Sample

_MASKS = ("ids", "planes")


class PickField(OneToOne):
    """Reads the split's one field of a kind, and calls it `name`.

    A field that has this name already is taken, unless it is declared as another kind. A
    picture in a column is a copy, such as a smaller one, and is taken only by its name.

    Args:
        name: What later steps call it.
        kind: Such as "image" or "ids".
        field: The field to take, where several fit or none has a kind.
        per_frame: Whether it must have an entry for each frame, or must not.
        absent: What to do if there is no such field. "skip_if_declared" goes without it only in a
            split that declares kinds, since any field of another split may be the one.
        setting: How errors tell the user to set `field`.
        advice: The end of the error for a field that is nearly the one, such as a video.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        field: str | None = None,
        per_frame: bool = False,
        absent: Literal["error", "skip", "skip_if_declared"] = "error",
        setting: str = "field",
        advice: str = "",
    ) -> None:
        require_choice("kind", kind, KINDS)
        require_choice("absent", absent, ("error", "skip", "skip_if_declared"))
        self.name, self.kind, self.per_frame, self.absent = name, kind, per_frame, absent
        self.setting, self.advice = setting, advice
        self.fields = () if field is None else (str(field),)
        self._overwrites = True

    def for_fields(self, fields: Fields) -> "PickField | None":
        chosen = self._given(fields) if self.fields else self._found(fields)
        if chosen is None or chosen == self.name:
            return None
        step = copy.copy(self)
        step.fields = (chosen,)
        step._overwrites = bool(self.fields) or self.name in fields  # Else a user's step made it.
        return step

    def _given(self, fields: Fields) -> str:
        [field] = self.fields
        if fields.lacks(field):
            raise MissingFieldError(
                f"{self.setting}={field} names no field of the split, which has "
                f"{fields.described()}.{suggest(field, fields)}"
            )
        return field

    def _found(self, fields: Fields) -> str | None:
        named = fields.get(self.name)
        if named and (named.kind is None or named.holds(self.kind, "array")):
            return self.name
        found = [
            name
            for name, info in fields.items()
            if info.holds(self.kind) and info.per_frame in (None, self.per_frame)
            if not (info.in_column and self.kind == "image")
        ]
        if len(found) > 1:
            choices = " or ".join(f"{self.setting}={name}" for name in found)
            raise ConfigError(
                f"Several fields could be {self.name!r}, as each is of the kind {self.kind}. "
                f"Choose one with {choices}."
            )
        if found:
            return found[0]
        related = _MASKS if self.kind in _MASKS else (self.kind,)
        if named.holds(*related) if named else not fields.complete:
            return None  # Later steps see what the samples have.
        self._refuse_unless_optional(fields, any(i.holds(*related) for i in fields.values()))
        return None

    def _refuse_unless_optional(self, fields: Fields, has_related: bool) -> None:
        declares = any(info.kind for info in fields.values())
        optional = self.absent == "skip" or (self.absent == "skip_if_declared" and declares)
        # A mask of the first frame alone is none of a clip's masks.
        fitting = (info for info in fields.values() if info.per_frame in (None, self.per_frame))
        other_masks = any(info.holds(*_MASKS) for info in fitting)
        if optional and not other_masks and self.name not in fields:
            return
        what = f"{self.kind} per frame" if self.per_frame else self.kind
        remedy = (
            f"Choose the field to rename to it with {self.setting}=NAME, or declare its kind with "
            f"`ocl-data index SHARDS --kind NAME={self.kind}`."
        )
        raise MissingFieldError(
            f"There is no field {self.name!r} of the kind {what}, nor any other. The split has "
            f"{fields.described()}. {self.advice if has_related and self.advice else remedy}"
        )

    def apply(self, sample: Sample) -> Sample:
        if self.fields in ((), (self.name,)) or (self.name in sample and not self._overwrites):
            return sample
        made = dict(sample)
        made.pop(self.name, None)
        if self.fields[0] in made:
            made[self.name] = made.pop(self.fields[0])
        return made

    def effect(self) -> Effect:
        return replace(CHOOSES, requires=False, renames=dict.fromkeys(self.fields, self.name))
