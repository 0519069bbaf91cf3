"""From an episode's values to its sample. Every episode must agree with the first one."""

import fnmatch
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ocl_data.convert import notes
from ocl_data.convert.episodes.tree import naming
from ocl_data.convert.episodes.values import (
    IMAGE,
    TEXT,
    ArrayRows,
    FieldValue,
    Single,
    Texts,
    field_name,
)
from ocl_data.convert.source import as_key
from ocl_data.errors import ConfigError, DataError, require_known
from ocl_data.shards.write.encoding import Encoded, encode_sample
from ocl_data.types import Kind

TASK, ATTRIBUTES = "task", "attributes"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
_AS_LONG_AS_CAMERAS = ("image", "ids", "depth")
_COMPARED = 16  # The episodes that may show an array to be a constant.


class Episode(NamedTuple):
    """Where an episode lies. `address` is for the reader that listed it."""

    key: str
    split: str
    origin: str
    address: Any


@dataclass(frozen=True)
class Contents:
    """An open episode.

    Attributes:
        values: By the source's names. Each is read only if it is called.
        steps: The length that the metadata gives it, with the name of that entry.
        kinds: What the layout says, by the source's names.
        extras: Its task and its attributes, which some episodes may lack.
        is_invalid: The source marks it as one to drop.
    """

    values: Mapping[str, Callable[[], FieldValue]]
    steps: tuple[int, str] | None = None
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    extras: Mapping[str, FieldValue] = field(default_factory=dict)
    is_invalid: bool = False


OpenEpisode = Callable[[Episode], AbstractContextManager[Contents]]


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == one or fnmatch.fnmatchcase(name, one) for one in patterns)


def fields_of(names: Iterable[str], ignore: Collection[str]) -> dict[str, str]:
    """The source's name of each field that is not ignored."""
    found: dict[str, str] = {}
    for name in names:
        own = field_name(name)
        is_kept = not (matches(name, ignore) or matches(own, ignore))
        if is_kept and found.setdefault(own, name) != name:
            raise DataError(
                f"{found[own]!r} and {name!r} would both be the field {own!r}. Rename one, or "
                "leave it out with --ignore."
            )
    return found


@dataclass(frozen=True)
class EpisodeReader:
    """Opens episodes, with the flags that say how to read their fields."""

    open: OpenEpisode
    ignore: Sequence[str] = ()
    whole: Sequence[str] = ()
    channels_first: Sequence[str] = ()
    flip_rows: Sequence[str] = ()

    @contextmanager
    def __call__(self, episode: Episode) -> Iterator[tuple[Contents, dict[str, FieldValue]]]:
        with naming(f"Episode {episode.key!r} ({episode.origin})"), self.open(episode) as contents:
            values = {}
            if not contents.is_invalid:
                for own, name in fields_of(contents.values, self.ignore).items():
                    with naming(f"the field {own!r}"):
                        values[own] = self._arranged(own, contents.values[name]())
            yield contents, values

    def _arranged(self, name: str, value: FieldValue) -> FieldValue:
        first, flip = matches(name, self.channels_first), matches(name, self.flip_rows)
        if first or flip:
            if not isinstance(value, ArrayRows) or len(value.shape) not in (
                (4,) if first else (3, 4)
            ):
                flag = "--channels-first" if first else "--flip-rows"
                raise ConfigError(f"it is no array of frames, so {flag} cannot be applied to it.")
            value.channels_first, value.flip_rows = first, flip
        return value

    def lengths(self, values: Mapping[str, FieldValue], names: Iterable[str]) -> dict[str, int]:
        """Of those fields that have a first axis and are not declared whole."""
        found = {}
        for name in (name for name in names if not matches(name, self.whole)):
            with naming(f"the field {name!r}"):
                if (steps := values[name].steps) is not None:
                    found[name] = steps
        return found


def _listed(lengths: Mapping[str, int]) -> str:
    groups = itertools.groupby(sorted(lengths, key=lengths.__getitem__), lengths.__getitem__)
    return "; ".join(f"{length} in {notes.some(list(names))}" for length, names in groups)


def _longer_fields(
    lengths: Mapping[str, int], kinds: Mapping[str, Kind], declared: tuple[int, str] | None
) -> frozenset[str]:
    """Those with T+1 steps, as observations may have. Any other difference is refused."""
    if not lengths:
        raise DataError("it has no field with a value for each step. Check --raw and --ignore.")
    steps = min(lengths.values())
    pictures = {n for name, n in lengths.items() if kinds[name].name in _AS_LONG_AS_CAMERAS}
    tables = [n for name, n in lengths.items() if kinds[name].name not in _AS_LONG_AS_CAMERAS]
    problem = ""
    if declared and declared[0] != steps:
        problem = f"{declared[1]} gives it {declared[0]} steps, and its fields contradict that"
    elif len(pictures) > 1:
        problem = "its cameras differ in length"
    elif pictures and tables and min(pictures) < min(tables):
        problem = "a camera has fewer frames than its other fields have rows"
    elif max(lengths.values()) > steps + 1:
        problem = "its fields differ in length by more than one step"
    elif not steps:
        raise DataError("it has no steps. Leave it out with --skip.")
    if problem:
        raise DataError(
            f"{problem}. The steps are {_listed(lengths)}. If a field is not per step, name it in "
            "--whole or --ignore. Otherwise restore the episode, or leave it out with --skip."
        )
    return frozenset(name for name, length in lengths.items() if length > steps)


def _constants(read: EpisodeReader, episodes: Sequence[Episode]) -> set[str]:
    """Arrays of one length, which no episode has, although the episodes differ in length."""
    seen = []
    for episode in episodes[:_COMPARED]:
        with read(episode) as (_, values):
            seen += [read.lengths(values, values)] if values else []
    same = {name for name, n in seen[0].items() if all(one.get(name) == n for one in seen)}
    varying = {n for one in seen for name, n in one.items() if name not in same}
    near = {n + more for n in varying for more in (-1, 0, 1)}
    return {name for name in same if len(varying) > 1 and seen[0][name] not in near}


def _task(values: Mapping[str, FieldValue]) -> FieldValue | None:
    """The text of the field that is named as an instruction. Several texts take a line each."""
    for ending, (name, value) in itertools.product(_INSTRUCTIONS, values.items()):
        if f"_{name}".endswith(f"_{ending}"):
            if isinstance(value, Texts):
                return Single("txt", "\n".join(filter(None, dict.fromkeys(value.texts))))
            if isinstance(value, Single) and value.extension == "txt":
                return value
    return None


@dataclass(frozen=True)
class MakeEpisode:
    """Makes the sample of each episode. `of` reads its attributes from the first episode."""

    read: EpisodeReader
    first: str
    kinds: Mapping[str, Kind]  # Of the source's own fields.
    per_step: tuple[str, ...]
    longer: frozenset[str]
    extras: Mapping[str, Kind]
    names: tuple[str, ...]  # As the source has them, the ignored ones included.

    @classmethod
    def of(
        cls, read: EpisodeReader, episodes: Sequence[Episode], declared: Mapping[str, Kind]
    ) -> "MakeEpisode":
        for number, episode in enumerate(episodes):
            with read(episode) as (contents, values):
                if contents.is_invalid:
                    continue
                kinds = _kinds(contents, values) | {n: declared[n] for n in declared if n in values}
                lengths = read.lengths(values, values)
                if any(lengths.values()):  # An empty array, such as robomimic's `states`.
                    lengths = {name: n for name, n in lengths.items() if n or kinds[name] == IMAGE}
                extras = {n: v.kind() for n, v in _extras(contents, values).items()}
            require_known("--kind", declared, sorted({*kinds, *extras}))
            if max(lengths.values(), default=0) > min(lengths.values(), default=0) + 1:
                constants = _constants(read, episodes[number:])
                lengths = {
                    n: lengths[n] for n in lengths if n not in constants or kinds[n] == IMAGE
                }
            with naming(f"Episode {episode.key!r} ({episode.origin})"):
                longer = _longer_fields(lengths, kinds, contents.steps)
            per_step, names = tuple(sorted(lengths)), tuple(contents.values)
            return cls(read, episode.key, kinds, per_step, longer, extras, names)
        raise DataError("Every episode is marked as invalid. Check --raw.")

    @property
    def all_kinds(self) -> dict[str, Kind]:
        return {TASK: TEXT, **self.extras, **self.kinds}

    def _check(self, contents: Contents, values: Mapping[str, FieldValue]) -> None:
        if differing := sorted(values.keys() ^ self.kinds.keys()):
            verb, other = ("has", "lacks") if differing[0] in values else ("lacks", "has")
            raise DataError(
                f"it {verb} the field {differing[0]!r}, which episode {self.first!r} {other}. "
                "Leave out the field with --ignore, or the episode with --skip."
            )
        lengths = self.read.lengths(values, self.per_step)
        if single := sorted(set(self.per_step) - lengths.keys()):
            raise DataError(
                f"its field {single[0]!r} is one value, but episode {self.first!r} has one for "
                "each step. Name it in --whole or --ignore."
            )
        if differing := sorted(_longer_fields(lengths, self.kinds, contents.steps) ^ self.longer):
            raise DataError(
                f"its steps are {_listed(lengths)}, but in episode {self.first!r}, "
                f"{differing[0]!r} {'is' if differing[0] in self.longer else 'is not'} one longer "
                "than the shortest field. One of the two is cut: restore it, or leave it out with "
                "--skip."
            )

    def __call__(self, episode: Episode) -> Encoded | None:
        with self.read(episode) as (contents, values):
            if contents.is_invalid:
                return None
            self._check(contents, values)
            sample: dict[str, Any] = {}
            for name, value in (values | _extras(contents, values)).items():
                with naming(f"the field {name!r}"):
                    kind = self.kinds.get(name, Kind())
                    sample[name] = value.member(name, kind, name in self.per_step)
        origin = notes.origin(episode.origin, *(value.note for value in values.values()))
        return encode_sample(sample | {"__key__": as_key(episode.key), "__origin__": origin})


def _kinds(contents: Contents, values: Mapping[str, FieldValue]) -> dict[str, Kind]:
    by_layout, kinds = {field_name(name): kind for name, kind in contents.kinds.items()}, {}
    for name, value in values.items():
        with naming(f"the field {name!r}"):
            kind = by_layout.get(name) or value.kind()
        picture = field_name(kind.of) if kind.of else None
        kinds[name] = replace(kind, of=picture if picture in values else None)
    return kinds


def _extras(contents: Contents, values: Mapping[str, FieldValue]) -> dict[str, FieldValue]:
    """A field that the source itself calls `task` or `attributes` keeps that name."""
    extras = ({TASK: task} if (task := _task(values)) else {}) | dict(contents.extras)
    return {name: value for name, value in extras.items() if name not in values}
