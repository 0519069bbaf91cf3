"""The base class of converters. A `Source` names a raw dataset's files and makes its samples."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from ocl_data.convert.raw import Download, Raw
from ocl_data.convert.runner import Job
from ocl_data.errors import ConfigError, suggest
from ocl_data.types import Kind, Url

__all__ = ["Download", "Job", "Raw", "Source", "option"]
PICTURES, PICTURES_AND_MASKS = ("exif",), ("exif", "mask_values")


def option(default: Any, help: str, *, added: bool = False) -> Any:
    """A field of a source, which becomes an option of `ocl-data convert`.

    Mark one that a released source gains as `added`, so that its splits stay up to date.
    """
    return dataclasses.field(default=default, metadata={"help": help, "added": added})


@dataclasses.dataclass(frozen=True)
class Source:
    """A raw dataset. A subclass with options is a frozen dataclass, with an `option` field each.

    Attributes:
        name: As in `ocl-data convert NAME`.
        aliases: Other names, such as those of the dataset configs that read the same shards.
        also: Other sources that this name converts too.
        splits: All of its splits. The one split of a user's own data is called "".
        on_request: Splits that are converted only when named in `--splits`.
        revision: Raise it when the output changes, so that `convert` replaces older shards.
        raw_may_be_url: It reads `raw.given` itself, so `--raw` need not be a local folder.
        picture_options: Those of `exif` and `mask_values` that it takes from `raw`.
        example: The options that `--help` shows in its example.
        field_kinds: What its fields hold, for each `Job.kinds`, if that is known ahead.
        kinds: What the user declared with `--kind NAME=KIND`. These win over each `Job.kinds`.
    """

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    also: ClassVar[tuple[str, ...]] = ()
    splits: ClassVar[tuple[str, ...]] = ("train", "val", "test")
    on_request: ClassVar[tuple[str, ...]] = ()
    revision: ClassVar[int] = 1
    raw_may_be_url: ClassVar[bool] = False
    picture_options: ClassVar[tuple[str, ...]] = ()
    example: ClassVar[str] = "--out outputs --workers 8"
    _keep_shards: ClassVar[tuple[str, ...]] = ()  # Options that change no shard which is finished.
    field_kinds: ClassVar[Mapping[str, str]] = {}
    kinds: ClassVar[Mapping[str, Kind]] = {}  # No field, as it is no option. See `with_kinds`.

    def with_kinds(self, kinds: Mapping[str, str | Kind]) -> "Source":
        """A copy whose `kinds` are these."""
        made = copy.copy(self)
        object.__setattr__(made, "kinds", {name: Kind.parse(kind) for name, kind in kinds.items()})
        return made

    @property
    def folder(self) -> str:
        """The dataset's folder under the prefix. Empty to write straight into `--out`."""
        return self.name

    @property
    def raw_folder(self) -> str:
        """The default raw folder under `data`."""
        return self.name

    @classmethod
    def options_for(cls, folder: str) -> str | None:
        """The options with which this source writes `folder`, or None if it never does."""
        return "" if cls().folder == folder else None

    def all_splits(self) -> Sequence[str]:
        """The source's splits. Override it if they depend on its options."""
        return self.splits

    def splits_in(self, raw: Raw) -> Sequence[str]:
        """The splits that the raw files give. Override it if they depend on those."""
        return self.all_splits()

    def place_in(self, raw: Raw) -> Url:
        """Where a user's own data lies. A split is not replaced by one from another place."""
        return raw.given or raw.root

    def describe(self, raw: Raw) -> Iterable[str]:
        """Lines that tell the user how the raw files are understood, before anything is written."""
        return ()

    def _conclude(self, raw: Raw, folders: Mapping[str, str]) -> Iterable[str]:
        """Lines for the user once the splits are written, given the folder of each."""
        return ()

    def lacking(self, raw: Raw) -> str | None:
        """For a source in another's `also`: what the raw files lack, if it should be left out."""
        return None

    def downloads(self, split: str) -> Sequence[Download]:
        """The files that a split needs in the raw folder."""
        return ()

    def streams(self, raw: Raw, split: str) -> Sequence[str]:
        """What a split reads without keeping a copy, for `--dry-run` to list."""
        return ()

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterable[Job]:
        """The passes over the raw data that fill these splits."""
        raise NotImplementedError


class OwnSource(Source):
    """A user's own data, which is written straight into `--out`."""

    splits = ("",)
    folder = ""


def choose(names: str | Sequence[str], known: Sequence[str], what: str) -> list[str]:
    """The entries of a comma-separated option, each of which must be known."""
    given = names.split(",") if isinstance(names, str) else names
    chosen = list(dict.fromkeys(name.strip() for name in given if name.strip()))
    for name in chosen:
        if name not in known:
            fix = f"choose from {', '.join(known)}" if any(known) else "none has a name"
            raise ConfigError(f"There is no {what} {name!r}; {fix}.{suggest(name, known)}")
    return chosen


def as_key(text: object) -> str:
    """A key for any name: characters that a key cannot hold are percent-encoded."""
    signs = r"[%./\udc80-\udcff]|^_(?=_)"  # Those surrogates stand for bytes that are not UTF-8.
    return re.sub(signs, lambda sign: f"%{ord(sign[0]) & 0xFF:02X}", str(text))
