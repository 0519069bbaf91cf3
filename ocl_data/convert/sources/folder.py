"""A user's own folder of files."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.convert import pictures, splitting
from ocl_data.convert.files import Files
from ocl_data.convert.source import Job, OwnSource, Raw, as_key, choose, option
from ocl_data.convert.text import as_utf8_json, decode_text
from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.encoding import TextFile
from ocl_data.types import Sample

log = logging.getLogger(__name__)
_LAYOUTS = ("paired", "classes", "flat", "oclf")
_OCLF = re.compile(r"([^/]+)_(\d{7})\.[^/]+")
_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.IGNORECASE)
_FIELD_LIKE = re.compile(
    r"(.*[_ -])?(im(a?ge?)?|jpegimage|rgb|mask|label|annotation|depth|caption|seg.*)s?",
    re.IGNORECASE,
)
Record = tuple[str, dict[str, str], int | None]  # Key, path by field, class.


def _split_extension(path: str) -> tuple[str, str]:
    """The path without its extension, and that extension."""
    match = _EXTENSION.fullmatch(path)
    return (match[1], match[2].lower()) if match else (path, "")


def _guess_layout(paths: Sequence[str]) -> str:
    nested = [path.split("/", 1) for path in paths if "/" in path]
    if not nested:
        return "oclf" if sum(bool(_OCLF.fullmatch(p)) for p in paths) > len(paths) / 2 else "flat"
    extensions, folders = defaultdict(set), defaultdict(set)
    for folder, rest in nested:
        extensions[folder].add(_split_extension(rest)[1])
        folders[_split_extension(rest)[0]].add(folder)
    shared = any(len(some) > 1 for some in folders.values())
    unlike = not set.intersection(*extensions.values())
    if any(map(_FIELD_LIKE.fullmatch, extensions)) or (shared and unlike):
        return "paired"
    if shared:
        log.warning("Taking the subfolders for classes. If they are fields, pass --layout paired.")
    return "classes"


def _key_and_field(path: str, layout: str) -> tuple[str, str] | None:
    """The sample and the field that a file belongs to. None if it does not fit the layout."""
    stem, extension = _split_extension(path)
    if layout == "oclf":
        match = _OCLF.fullmatch(path)
        return (match[2], match[1]) if match else None
    if not extension or (layout != "flat" and "/" not in path):
        return None
    if layout == "paired":
        folder, _, rest = stem.partition("/")
        return rest, folder
    return stem, "image" if extension in pictures.SUFFIXES else extension.partition(".")[0]


def _make(files: Files, masks: Sequence[str], record: Record) -> Sample:
    key, paths, label = record
    sample: Sample = {"__key__": as_key(key), "__origin__": ", ".join(paths.values())}
    for field, path in paths.items():
        data: Any = files.read(path)
        extension, where = _split_extension(path)[1], files.where(path)
        name = extension if extension.partition(".")[0] == field else f"{field}.{extension}"
        if field in masks:
            name, data = f"{field}.npy.gz", pictures.read_ids(data, where)
        elif extension in pictures.SUFFIXES:
            name, data = pictures.image_entry(field, path, data, where)
        elif not extension.endswith(".gz") and codec_of(name).kind == "json":
            data = as_utf8_json(data, where)
        elif not extension.endswith(".gz") and codec_of(name).kind in ("text", "int"):
            data = TextFile(decode_text(data, where).replace("\r\n", "\n").encode())
        sample[name] = data
    return sample if label is None else sample | {"label.cls": label}


@dataclass(frozen=True)
class Folder(OwnSource):
    """Your own files: paired by name across subfolders, in class folders, or named as for OCLF."""

    name = "folder"
    example = "--raw photos --out outputs/mine --ratios train=0.9,val=0.1"

    layout: str | None = option(None, "paired, classes, flat or oclf. Default: recognised.")
    masks: str | None = option(None, "Fields whose palette or grey images hold ids, not colours.")
    frame_fields: str | None = option(None, "Fields whose arrays are videos.")
    ratios: str | None = option(None, "Divide into splits, such as train=0.9,val=0.1.")
    seed: int = option(0, "The seed of that division.")
    allow_missing: bool = option(False, "Accept samples that lack a field which others have.")

    def all_splits(self) -> Sequence[str]:
        return list(splitting.parse_ratios(self.ratios)) if self.ratios else self.splits

    def _samples(
        self, files: Files, layout: str, paths: Sequence[str]
    ) -> dict[str, dict[str, str]]:
        samples: dict[str, dict[str, str]] = defaultdict(dict)
        for path in paths:
            if (place := _key_and_field(path, layout)) is None:
                where = files.where(path)
                log.warning("%s does not fit the %s layout and is left out.", where, layout)
            elif (other := samples[place[0]].setdefault(place[1], path)) != path:
                raise DataError(
                    f"{files.where(path)} and {other} are the same field of one sample. Rename one."
                )
        fields = {field for found in samples.values() for field in found}
        for found in () if self.allow_missing else samples.values():
            for field in sorted(fields - set(found)):
                raise DataError(
                    f"{files.where(min(found.values()))} has no partner for the field {field!r} in "
                    f"the {layout} layout. Add one, remove the file, or pass --allow-missing."
                )
        return dict(sorted(samples.items()))

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files = Files(raw.root)
        paths = files.list()
        [layout] = choose(self.layout or _guess_layout(paths), _LAYOUTS, "layout")
        if not (samples := self._samples(files, layout, paths)):
            raise NotFoundError(f"{raw.root} holds no samples. Name your files' folder with --raw.")
        fields = sorted({field for found in samples.values() for field in found})
        classes = sorted({key.split("/")[0] for key in samples}) if layout == "classes" else []
        numbers = {name: number for number, name in enumerate(classes)}
        records = [(key, found, numbers.get(key.split("/")[0])) for key, found in samples.items()]
        ratios = splitting.parse_ratios(self.ratios) if self.ratios else {"": 1.0}
        assigned = splitting.assign(len(records), ratios, self.seed)
        make = functools.partial(_make, files, choose(self.masks or "", fields, "field"))
        videos, inputs = tuple(choose(self.frame_fields or "", fields, "field")), files.stamp()
        for split in splits:
            chosen = [record for n, record in enumerate(records) if assigned[n] == split]
            labels = {"label": classes} if classes else {}
            yield Job.of(split, chosen.copy, make, inputs, 500, frame_fields=videos, labels=labels)
