"""What is known of a sample's fields at one place in a chain."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ocl_data.steps.effect import Effect, has_method
from ocl_data.types import Kind

_TRUE_OF_ANY = ("assumed", "read", "copied", "padded", "in_column", "in_picture_files")


@dataclass(frozen=True)
class FieldInfo:
    """One field, as its split and the steps so far declare it.

    Attributes:
        kind: None if none was declared.
        per_frame: Whether its first axis in a sample counts frames. None if that is not known.
        frame_axes: How many of its first axes then do. Nested offsets of a window give several.
        assumed: A step that declares no kinds may have changed it. The rest is as before that step.
        read: Whether the loader reads or makes it, so that samples can have it.
        copied: A step made it as a copy of another field.
        padded: In a batch, the ends of its axes may be padding.
        in_column: It is stored in a column.
        in_picture_files: It is stored as picture files, such as PNGs.
        stored_dtype: Such as "float32". None if it is not known, or may have changed.
        stored_axes: Their number, without that of the frames. Likewise.
        stored_last_axis: Its length, such as a picture's channels. Likewise.
    """

    kind: Kind | None = None
    per_frame: bool | None = None
    assumed: bool = False
    read: bool = True
    copied: bool = False
    padded: bool = False
    in_column: bool = False
    in_picture_files: bool = False
    stored_dtype: str | None = None
    stored_axes: int | None = None
    stored_last_axis: int | None = None
    frame_axes: int | None = 1

    def holds(self, *kinds: str) -> bool:
        """Whether it is declared as one of these kinds, such as "ids" and "planes"."""
        return self.kind is not None and self.kind.name in kinds


class Fields(dict[str, FieldInfo]):
    """The fields by name. Some may be absent from a sample.

    Attributes:
        complete: No sample has any other field. False without an index, and behind a step that
            does not say what it writes.
    """

    def __init__(self, known: Mapping[str, FieldInfo] | None = None, complete: bool = False):
        super().__init__(known or {})
        self.complete = complete

    def lacks(self, name: str) -> bool:
        """Whether it is certain that no sample has this field."""
        return self.complete and name not in self

    def after(self, effect: Effect) -> "Fields":
        """The fields behind a step."""
        replaced = {*effect.renames, *effect.renames.values()}
        made = {name: info for name, info in self.items() if name not in replaced}
        made |= {new: self[old] for old, new in effect.renames.items() if old in self}
        for name, info in made.items():
            if info.kind and info.kind.of and (picture := effect.renames.get(info.kind.of)):
                made[name] = replace(info, kind=replace(info.kind, of=picture))
        for old, new in effect.copies.items():
            made[new] = replace(made.get(old, FieldInfo()), copied=True)
        written = list(made if effect.writes is None else effect.writes)
        for name in written:
            info = made.get(name, FieldInfo())
            made[name] = _changed(info, assumed=True) if effect.kinds is None else info
        for name, text in _by_field(effect.kinds, written).items():
            kind = None if text is None else Kind.parse(text)
            info = _changed(made.get(name, FieldInfo(read=False)), kind=kind, assumed=False)
            made[name] = info if kind is None else replace(info, read=True)
        for name, per_frame in _by_field(effect.per_frame, written).items():
            axes = effect.frame_axes.get(name, 1)
            made[name] = replace(made.get(name, FieldInfo()), per_frame=per_frame, frame_axes=axes)
        made.pop("__key__", None)
        return Fields(made, self.complete and effect.writes is not None)

    def reading(self, read: Collection[str]) -> "Fields":
        """The same fields, of which just these are read."""
        marked = {name: replace(info, read=name in read) for name, info in self.items()}
        return Fields(marked, self.complete)

    def described(self) -> str:
        """For an error message."""
        listed = (f"{n!r} ({info.kind})" if info.kind else repr(n) for n, info in self.items())
        return ", ".join(listed) or "no field"


def _changed(info: FieldInfo, **changes: Any) -> FieldInfo:
    return replace(info, stored_dtype=None, stored_axes=None, stored_last_axis=None, **changes)


def _by_field(declared: Any, written: Iterable[str]) -> Mapping[str, Any]:
    """One value stands for every field that is written."""
    if declared is None:
        return {}
    return declared if isinstance(declared, Mapping) else dict.fromkeys(written, declared)


def united(parts: Sequence[Fields]) -> Fields:
    """The fields of a mix. What its parts disagree on is not known."""
    made: dict[str, FieldInfo] = {}
    for part in parts:
        for name, info in part.items():
            first = made.setdefault(name, info)
            differing = (key for key, value in vars(info).items() if value != vars(first)[key])
            changes = {key: True if key in _TRUE_OF_ANY else None for key in differing}
            made[name] = replace(first, **changes)  # type: ignore[arg-type]
    return Fields(made, all(part.complete for part in parts))


def for_fields(declarer: Any, fields: Fields) -> Any:
    """A step or a function of samples as it is to run on these fields, by its `for_fields`."""
    return declarer.for_fields(fields) if has_method(declarer, "for_fields", 1) else declarer


def for_field(function: Any, info: FieldInfo) -> Any:
    """Likewise for a function of one value, by its `for_field`."""
    return function.for_field(info) if has_method(function, "for_field", 1) else function
