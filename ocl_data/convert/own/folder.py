"""A user's own folder of files."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ocl_data.convert import notes, splitting
from ocl_data.convert.files import Files
from ocl_data.convert.own import layouts
from ocl_data.convert.own.folder_fields import FolderFields, read_fields
from ocl_data.convert.own.folder_sample import MakeFolderSample
from ocl_data.convert.own.survey import LAYOUTS, FolderSurvey, SampleFiles, survey
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.convert.source import PICTURES_AND_MASKS, Job, OwnSource, Raw, choose, option
from ocl_data.errors import ConfigError


def _listed(text: str | None) -> list[str]:
    return [name for part in (text or "").split(",") if (name := part.strip())]


def _require_unrelated(samples: Sequence[SampleFiles]) -> None:
    """Frames of one video are nearly alike, so they must not land in two splits."""
    first: dict[str, str] = {}
    for sample in samples:
        if not any(map(layouts.is_picture, sample.paths.values())):
            continue
        if (other := first.setdefault(splitting.sequence_of(sample.key), sample.key)) != sample.key:
            readings = [
                Reading("--group none", "they are unrelated, and each may go into any split"),
                Reading("--group sequence", "names that differ only in their last number are one"),
            ]
            if len({one.key.rpartition("/")[0] for one in samples}) > 1:
                readings.append(Reading("--group folder", "each folder is one"))
            raise ChoiceError(
                f"{other} and {sample.key} are numbered alike, so they may be frames of a video, "
                "which --ratios must keep together.",
                readings,
            )


@dataclass(frozen=True)
class Folder(OwnSource):
    """Your own files: in class folders, paired by name across folders, or side by side."""

    name, revision, picture_options = "folder", 3, PICTURES_AND_MASKS
    example = "--raw photos --out outputs/mine --ratios train=0.9,val=0.1"

    layout: str | None = option(None, f"{', '.join(LAYOUTS)}. Needed if several fit.")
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

    def _survey(self, raw: Raw) -> FolderSurvey:
        if "survey" not in raw.found:
            if self.group and not self.ratios:
                raise ConfigError(
                    "--group says what --ratios keeps together. Give both or neither."
                )
            layout = choose([self.layout], list(LAYOUTS), "layout")[0] if self.layout else None
            how = self.split_folders, _listed(self.ignore), self.allow_missing
            found = survey(Files(raw.root), layout, *how, {*_listed(self.masks), *self.kinds})
            if self.ratios:
                found.samples = self._divided(found, splitting.parse_ratios(self.ratios))
            raw.found["survey"] = found
        result: FolderSurvey = raw.found["survey"]
        return result

    def _divided(self, found: FolderSurvey, ratios: dict[str, float]) -> list[SampleFiles]:
        divided = splitting.split_to_divide({sample.split for sample in found.samples}, ratios)
        samples = [sample for sample in found.samples if sample.split == divided]
        if not self.group and found.layout not in ("frames", "oclf"):
            _require_unrelated(samples)
        rule = self.group or ("folder" if found.layout == "frames" else "none")
        groups = splitting.groups_of([sample.key for sample in samples], rule)
        splits = splitting.assign_groups(groups, ratios, self.seed)
        dealt = [one._replace(split=split) for one, split in zip(samples, splits, strict=True)]
        dealt.sort(key=lambda sample: list(ratios).index(sample.split))
        return dealt + [sample for sample in found.samples if sample.split != divided]

    def _fields(self, raw: Raw) -> FolderFields:
        if "fields" not in raw.found:
            given = self.kinds, self.masks, _listed(self.frame_fields), raw.choices
            raw.found["fields"] = read_fields(Files(raw.root), self._survey(raw), *given)
        result: FolderFields = raw.found["fields"]
        return result

    def splits_in(self, raw: Raw) -> Sequence[str]:
        return list(dict.fromkeys(sample.split for sample in self._survey(raw).samples))

    def describe(self, raw: Raw) -> Iterator[str]:
        found, fields = self._survey(raw), self._fields(raw)
        yield f"Layout: {found.layout} ({LAYOUTS[found.layout]})"
        shown = []
        for name in sorted({*fields.paths, *fields.kinds}):
            formats = sorted({layouts.split_extension(p)[1] for p in fields.paths.get(name, ())})
            source = f" from {', '.join(formats)}" if formats else ""
            shown.append(f"{name} ({fields.kinds.get(name, 'array')}{source})")
        yield f"Fields: {', '.join(shown)}"
        counts = Counter(sample.label for sample in found.samples)
        for name, classes in fields.labels.items():
            listed = [f"{number} {one}" for number, one in enumerate(classes)]
            if classes is found.classes:
                listed = [f"{text} ({counts[classes[n]]:,})" for n, text in enumerate(listed)]
            yield f"Classes of {name}: {notes.some(listed)}"
        for split in self.splits_in(raw):
            samples = [sample for sample in found.samples if sample.split == split]
            lacking = set(fields.paths).difference(*(sample.paths for sample in samples))
            if found.placed.blank:
                lacking -= fields.readers.keys()
            if found.classes and all(sample.label is None for sample in samples):
                lacking.add("label")
            without = f", without {', '.join(sorted(lacking))}" if lacking else ""
            yield f"{f'Split {split}' if split else 'One split'}: {len(samples):,} samples{without}"
        if found.hidden or found.ignored:
            yield f"Left out: {found.hidden:,} hidden files, and {found.ignored:,} by --ignore"
        for reason, paths in found.left_out.items():
            if left := [path for path in paths if path not in fields.tables]:
                yield f"In no sample ({reason}): {notes.some(left)}"

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        files, found, fields = Files(raw.root), self._survey(raw), self._fields(raw)
        make = MakeFolderSample(
            files,
            raw.exif,
            fields.readers,
            check_sizes=not self.any_mask_size,
            classes={name: number for number, name in enumerate(found.classes)},
            picture=next(iter(fields.of_kind("image")), "image"),
            outlines=fields.outlines,
            blank=found.placed.blank,
        )
        job = functools.partial(Job.of, make=make, inputs=files.stamp(), samples_per_shard=500)
        videos = tuple(_listed(self.frame_fields))
        for split in splits:
            chosen = [sample for sample in found.samples if sample.split == split]
            yield job(
                split, chosen.copy, frame_fields=videos, labels=fields.labels, kinds=fields.kinds
            )
