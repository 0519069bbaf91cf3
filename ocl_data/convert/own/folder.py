"""A user's own folder of files."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ocl_data.convert import notes, splitting
from ocl_data.convert.files import Files
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import Annotated, read_picture
from ocl_data.convert.formats.text import as_utf8_json, decode_text
from ocl_data.convert.own import layouts, sequences
from ocl_data.convert.own.survey import Record, Survey, survey
from ocl_data.convert.source import PICTURES_AND_MASKS, Job, OwnSource, Raw, as_key, choose, option
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards.codecs import codec_of
from ocl_data.shards.write.encoding import TextFile
from ocl_data.types import Sample

log = logging.getLogger(__name__)
_UNREADABLE = ("heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw")  # Cameras' own formats.


def _unreadable(found: Survey) -> list[str]:
    paths = (path for record in found.records for path in record.paths.values())
    return [path for path in paths if layouts.split_extension(path)[1] in _UNREADABLE]


def _other_file(files: Files, field: str, path: str) -> tuple[str, Any]:
    data, extension, where = files.read(path), layouts.split_extension(path)[1], files.where(path)
    name = extension if extension.partition(".")[0] == field else f"{field}.{extension}"
    kind = "" if extension.endswith(".gz") else codec_of(name).kind
    if kind in ("text", "int"):
        return name, TextFile(re.sub("\r\n?", "\n", decode_text(data, where)).encode())
    return name, as_utf8_json(data, where) if kind == "json" else data


@dataclass(frozen=True)
class _MakeSample:
    files: Files
    exif: str | None
    masks: Mapping[str, MaskReader]
    check_sizes: bool
    classes: Mapping[str, int]

    def __call__(self, record: Record) -> Sample:
        sample: Sample = {"__key__": as_key(record.key)}
        pictures, annotations, noted = {}, list[Annotated](), []
        for field, path in record.paths.items():
            if field in self.masks:
                sample[f"{field}.npy.gz"], annotated, note = self.masks[field](path)
                annotations.append(annotated if self.check_sizes else Annotated(annotated.what))
                noted.append(note)
            elif not layouts.is_picture(path):
                sample.update([_other_file(self.files, field, path)])
                annotations += [Annotated(path)] * (layouts.field_word(field) != "caption")
            elif layouts.MASK_NAME.fullmatch(field) and record.picture:
                mask = read_picture(self.files, path, self.exif, [Annotated(record.picture)])
                sample[f"{field}.{mask.extension}"] = mask.data
                annotations.append(Annotated(path, mask.size if self.check_sizes else None))
            else:
                pictures[field] = path
        for field, path in pictures.items():
            others = [Annotated(other) for other in pictures.values() if other != path]
            found = read_picture(self.files, path, self.exif, [*annotations, *others])
            sample[f"{field}.{found.extension}"] = found.data
            noted.append(found.note)
        if record.label is not None:
            sample["label.cls"] = self.classes[record.label]
        return sample | {"__origin__": notes.origin(", ".join(record.paths.values()), *noted)}


@dataclass(frozen=True)
class Folder(OwnSource):
    """Your own files: in class folders, paired by name across folders, or side by side."""

    name, revision, picture_options = "folder", 2, PICTURES_AND_MASKS
    example = "--raw photos --out outputs/mine --ratios train=0.9,val=0.1"

    layout: str | None = option(None, f"{', '.join(layouts.LAYOUTS)}. Needed if several fit.")
    masks: str | None = option(None, "Fields whose pictures hold ids, not colours.")
    frame_fields: str | None = option(None, "Fields whose arrays are videos.")
    ratios: str | None = option(None, "Divide into splits, such as train=0.9,val=0.1.")
    seed: int = option(0, "The seed of that division.")
    allow_missing: bool = option(False, "Accept samples that lack a field which others have.")
    group: str | None = option(None, splitting.GROUP_HELP, added=True)
    split_folders: bool | None = option(None, "Whether the subfolders are splits.", added=True)
    ignore: str | None = option(None, "Leave out these, such as 'old,*.csv'.", added=True)
    any_mask_size: bool = option(
        False, "Accept masks of another size than their picture.", added=True
    )

    def _survey(self, raw: Raw) -> Survey:
        if "survey" not in raw.found:
            [layout] = (
                choose([self.layout], list(layouts.LAYOUTS), "layout") if self.layout else [None]
            )
            ignore = [pattern.strip() for pattern in (self.ignore or "").split(",") if pattern]
            files = Files(raw.root)
            found = survey(files, layout, self.split_folders, ignore, self.allow_missing)
            raw.found["survey"] = self._divided(files, found)
        result: Survey = raw.found["survey"]
        return result

    def _groups(self, files: Files, found: Survey) -> list[str]:
        """For each record, a name that it shares with those that must be in its split."""
        keys = [record.key for record in found.records]
        if self.group or found.layout == "frames":
            return splitting.groups_of(keys, self.group or "folder")
        pictures = {record.key: record.picture for record in found.records if record.picture}
        if not sequences.are_frames(files, pictures):
            return keys
        groups = list(map(sequences.sequence_of, keys))
        if len(set(groups)) > max(len({record.label for record in found.records}), 1):
            found.remarks.append(
                f"The pictures look like the frames of {len(set(groups)):,} videos, such as "
                f"{groups[0]}, and each goes whole into one split. `--group none` divides them."
            )
            return groups
        found.remarks.append(
            "The pictures look like the frames of a video, so the splits will hold frames that "
            "are nearly alike. To prevent that, say with --group which belong together."
        )
        return keys

    def _divided(self, files: Files, found: Survey) -> Survey:
        if not self.ratios:
            if self.group:
                raise ConfigError(
                    "--group says what --ratios keeps together. Give both or neither."
                )
            return found
        if folders := sorted({record.split for record in found.records} - {""}):
            found.remarks.append(f"--ratios pools the folders {folders} and divides them anew.")
            pooled = (r._replace(key=f"{r.split}/{r.key}") for r in found.records)
            found.records = sorted(pooled, key=lambda record: record.key)
        ratios = splitting.parse_ratios(self.ratios)
        splits = splitting.assign_groups(self._groups(files, found), ratios, self.seed)
        found.records = [r._replace(split=s) for r, s in zip(found.records, splits, strict=True)]
        return found

    def splits_in(self, raw: Raw) -> Sequence[str]:
        if self.ratios:
            return list(splitting.parse_ratios(self.ratios))
        return list(dict.fromkeys(record.split for record in self._survey(raw).records))

    def _fields(self, found: Survey) -> tuple[dict[str, list[str]], list[str], list[str]]:
        """The files of each field, the masks and the videos."""
        fields: dict[str, list[str]] = {}
        for field, path in (entry for record in found.records for entry in record.paths.items()):
            fields.setdefault(field, []).append(path)
        for path in _unreadable(found) if "image" in fields else ():
            raise DataError(f"{path} is in a format that Pillow lacks. Save it as JPEG or PNG.")
        if found.classes and "label" in fields:
            raise DataError(f"{fields['label'][0]} would be the field `label` too. Rename it.")
        known = sorted(fields)
        chosen = (choose(given or "", known, "field") for given in (self.masks, self.frame_fields))
        return fields, *chosen  # type: ignore[return-value]

    def describe(self, raw: Raw) -> Iterator[str]:
        found = self._survey(raw)
        fields, masks, _ = self._fields(found)
        if raw.choices.get("mask_values") and not masks:
            raise ConfigError("--mask-values says how to read masks. Name their fields in --masks.")
        yield f"Layout: {found.layout} ({layouts.LAYOUTS[found.layout]})"
        kinds = {
            name: sorted({layouts.split_extension(p)[1] for p in fields[name]}) for name in fields
        }
        shown = [f"{n} ({'ids from ' * (n in masks)}{', '.join(kinds[n])})" for n in sorted(kinds)]
        yield f"Fields: {', '.join([*shown, *['label'] * bool(found.classes)])}"
        if found.classes:
            counts = Counter(record.label for record in found.records)
            listed = [f"{n} {name} ({counts[name]:,})" for n, name in enumerate(found.classes)]
            yield f"Classes: {notes.some(listed)}"
        for split in self.splits_in(raw):
            records = [record for record in found.records if record.split == split]
            held = {name for record in records for name in record.paths}
            held |= {"label" for record in records if record.label is not None}
            lacking = sorted({*fields, *["label"] * bool(found.classes)} - held)
            without = f", without {', '.join(lacking)}" * bool(lacking and records)
            yield f"{f'Split {split}' if split else 'One split'}: {len(records):,} samples{without}"
        if found.hidden or found.ignored:
            yield f"Left out: {found.hidden:,} hidden files, and {found.ignored:,} by --ignore"
        self._warn(found, [name for name in fields if layouts.is_picture(fields[name][0])], masks)

    def _warn(self, found: Survey, pictures: Sequence[str], masks: Sequence[str]) -> None:
        for reason, paths in found.left_out.items():
            more = f", as are {notes.some(paths[1:])}" * (len(paths) > 1)
            log.warning("%s %s and is left out%s.", paths[0], reason, more)
        if unreadable := _unreadable(found):
            log.warning(
                "Pillow lacks the format of %s, which will load as bytes. For pictures, save them "
                "as JPEG or PNG.",
                notes.some(unreadable),
            )
        for remark in found.remarks:
            log.warning("%s", remark)
        for name in (n for n in pictures if n not in masks and layouts.MASK_NAME.fullmatch(n)):
            log.warning("%r will be read as RGB. If it holds ids, pass --masks %s.", name, name)

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files, found = Files(raw.root), self._survey(raw)
        fields, masks, videos = self._fields(found)
        readers = {name: raw.mask_reader(files, fields[name]) for name in masks}
        numbers = {name: number for number, name in enumerate(found.classes)}
        make = _MakeSample(files, raw.exif, readers, not self.any_mask_size, numbers)
        labels = {"label": found.classes} if found.classes else {}
        job = functools.partial(Job.of, make=make, samples_per_shard=500, labels=labels)
        inputs = files.stamp()
        for split in splits:
            chosen = [record for record in found.records if record.split == split]
            yield job(split, chosen.copy, inputs=inputs, frame_fields=tuple(videos))
