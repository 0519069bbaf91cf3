"""Works out the samples, splits and classes of a user's folder, or says why that is in doubt."""

import fnmatch
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ocl_data.convert.files import Files, is_junk
from ocl_data.convert.own import layouts, sequences, split_folders
from ocl_data.convert.own.layouts import Reading
from ocl_data.errors import ConfigError, DataError, NotFoundError


class Record(NamedTuple):
    key: str
    paths: dict[str, str]  # By field.
    label: str | None
    split: str

    @property
    def picture(self) -> str | None:
        """Its first picture that is not named as a mask."""
        named = (path for name, path in self.paths.items() if not layouts.MASK_NAME.fullmatch(name))
        return next(filter(layouts.is_picture, named), None)


@dataclass
class Survey:
    """What a folder holds. Each file is in a record, in `left_out`, or counted as hidden."""

    layout: str
    records: list[Record]
    classes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # By the reason.
    hidden: int = 0
    ignored: int = 0
    remarks: list[str] = field(default_factory=list)


def matches(ignore: Sequence[str], path: str) -> bool:
    """Whether a pattern of `--ignore` names the file, or a folder around it."""
    tails = (path, path.rpartition("/")[2])
    patterns = [end for one in ignore for end in (one, f"{one.rstrip('/')}/*")]
    return any(fnmatch.fnmatch(tail, pattern) for tail in tails for pattern in patterns)


def _in_doubt(files: Files, paths: Sequence[str], readings: Iterable[Reading]) -> ConfigError:
    top = sorted({path.partition("/")[0] + "/" * ("/" in path) for path in paths})
    top.sort(key=lambda name: not name.endswith("/"))
    held = ", ".join(top[:6]) + f" and {len(top) - 6} more" * (len(top) > 6)
    choices = "".join(f"\n  {flags}: {meaning}" for flags, meaning in readings)
    return ConfigError(
        f"{files.root} holds {held}, and can be read in several ways. Choose one:{choices}"
    )


def _wrapper(paths: Sequence[str], layout: str | None) -> str:
    """The folders around all of the data, as an archive has them. They mean nothing."""
    data, prefix = [path for path in paths if not layouts.is_document(path)], ""
    while len(tops := {path.removeprefix(prefix).partition("/")[0] for path in data}) == 1:
        name = tops.pop()
        has_subfolders = any(path.count("/") > prefix.count("/") + 1 for path in data)
        is_field = layouts.field_word(name) and layout not in ("classes", "frames")
        if split_folders.is_split(name) or is_field or not has_subfolders:
            break
        prefix += f"{name}/"
    if not prefix or layout not in ("flat", "suffix", "paired"):
        return prefix
    # These layouts make keys, or the one field, of such folders, unless they hide more.
    inside = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    has_splits = split_folders.depth_of([path.removeprefix(prefix) for path in data]) is not None
    return prefix if has_splits or (layout == "paired" and layouts.has_fields(inside)) else ""


def _only_folder(paths: Iterable[str]) -> str:
    """The top folder that holds all of the data, if there is one."""
    data = (path for path in paths if not layouts.is_document(path))
    tops = {path.partition("/")[0] if "/" in path else "" for path in data}
    return tops.pop() if len(tops) == 1 else ""


def _unwrapped(split: str, by_split: Mapping[str, dict[str, str]]) -> dict[str, str]:
    """Without the inner folder of train/train/, unless the other splits have it as a class."""
    paths, others = by_split[split], (own for name, own in by_split.items() if name != split)
    if not split or _only_folder(paths) != split:
        return paths
    if any(path.startswith(f"{split}/") for own in others for path in own):
        return paths
    short = {inner.removeprefix(f"{split}/"): path for inner, path in paths.items()}
    return short if len(short) == len(paths) else paths


def _without_labels(by_split: Mapping[str, Collection[str]]) -> set[str]:
    """The splits whose one folder, as in test/unknown/, is no class of the others."""
    only = {split: _only_folder(own) for split, own in by_split.items()}
    found = {split for split, name in only.items() if layouts.names_no_class(name)}
    labelled = by_split.keys() - found
    taken = {path.partition("/")[0] for split in labelled for path in by_split[split]}
    return {split for split in found if labelled and only[split] not in taken}


def split_depth(
    files: Files, paths: Sequence[str], layout: str | None, wanted: bool | None
) -> int | None:
    data = [path for path in paths if not layouts.is_document(path)] or paths
    depth = split_folders.depth_of(data)
    if wanted is not None:
        return (depth or 0) if wanted else None
    if depth is None and layout is None and split_folders.are_in_doubt(data):
        raise _in_doubt(files, paths, split_folders.READINGS)
    if depth is None and layout in ("classes", "frames") and split_folders.are_mostly_named(data):
        raise _in_doubt(files, paths, split_folders.READINGS)
    loose = [path for path in data if split_folders.take_out(path, depth) is None]
    if len(loose) > 1 and layout is None:
        raise _in_doubt(files, paths, split_folders.READINGS)
    return depth


def _only_layout(files: Files, inner: dict[str, str], empty: set[str]) -> str:
    """`inner` has the real path for each path without its split's folder."""

    def are_frames(paths: dict[str, str]) -> bool:
        return sequences.are_frames(files, {key: inner[path] for key, path in paths.items()})

    found = layouts.fitting(list(inner), empty, are_frames)  # type: ignore[arg-type]
    readings = list(map(layouts.reading, found))
    tops = {path.partition("/")[0] for path in inner if "/" in path}
    if found == ["paired"] and len(tops) == 1 and any(path.count("/") > 1 for path in inner):
        readings.append(Reading(f"--raw {files.root / tops.pop()}", "look at its subfolders"))
    if len(readings) > 1:
        raise _in_doubt(files, list(inner), readings)
    return found[0]


def _records(files: Files, split: str, paths: dict[str, str], layout: str) -> list[Record]:
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for inner, (key, name) in layouts.places(list(paths), layout).items():
        if (other := samples[key].setdefault(name, paths[inner])) != paths[inner]:
            raise DataError(
                f"{files.where(paths[inner])} and {other} are both the field {name!r} of one "
                "sample. Rename one, or leave it out with --ignore."
            )
    labelled = layout == "classes"
    return [
        Record(key, found, key.partition("/")[0] if labelled else None, split)
        for key, found in sorted(samples.items())
    ]


def _kinds(record: Record) -> set[tuple[str, str]]:
    return {(name, layouts.split_extension(path)[1]) for name, path in record.paths.items()}


def _without_documents(records: list[Record]) -> list[Record]:
    """Leaves out a README, and the few documents in a folder that are of no sample's kind."""
    alone = {r.key for r in records if all(map(layouts.is_document, r.paths.values()))}
    used = {kind for record in records if record.key not in alone for kind in _kinds(record)}
    odd = [r for r in records if used and r.key in alone and used.isdisjoint(_kinds(r))]
    folder_of = {r.key: os.path.dirname(min(r.paths.values())) for r in odd}
    counts = Counter(folder_of.values())
    gone = {key for key, folder in folder_of.items() if counts[folder] <= 3}
    gone |= {r.key for r in records if all(map(layouts.is_about_the_folder, r.paths.values()))}
    return [record for record in records if record.key not in gone]


def _require_partners(files: Files, records: Sequence[Record], layout: str) -> None:
    """The error names the odd file: one that few samples have, or one whose partner is missing."""
    counts = Counter(name for record in records for name in record.paths)
    for name, count in sorted(counts.items(), key=lambda entry: (entry[1], entry[0])):
        if count == len(records):
            continue
        ways = "Add it, leave files out with --ignore, or pass --allow-missing."
        if 2 * count < len(records):
            path = next(record.paths[name] for record in records if name in record.paths)
            raise DataError(
                f"{files.where(path)} gives the field {name!r} in the {layout} layout, but "
                f"{len(records) - count} of {len(records)} samples have no partner of that kind. "
                "Add them, leave files out with --ignore, or pass --allow-missing."
            )
        path = next(min(record.paths.values()) for record in records if name not in record.paths)
        raise DataError(
            f"{files.where(path)} has no partner for the field {name!r} in the {layout} layout. "
            + ways
        )


def _classes_beside(files: Files, own: set[str]) -> set[str]:
    """If the folder is one split among others, their classes, so that all get the same numbers."""
    found = set[str]()
    if files.root.is_dir() and split_folders.is_split(files.root.name):
        for other in files.root.parent.iterdir():
            if other.is_dir() and other != files.root and split_folders.is_split(other.name):
                names = {p.name for p in other.iterdir() if p.is_dir() and not is_junk(p.name)}
                found |= names if names & own else set()
    return found - own


def _add_classes(survey: Survey, files: Files, empty: set[str]) -> None:
    own = {record.label for record in survey.records if record.label is not None}
    beside = _classes_beside(files, own)
    survey.classes = sorted(own | empty | beside)
    if unused := sorted(empty - own):
        survey.remarks.append(f"The class folders {unused} are empty, and still take a number.")
    if unused := sorted(beside - empty):
        survey.remarks.append(
            f"The classes {unused[:8]} are only in the splits beside {files.root}. They take a "
            "number here too, so that each class has the same one in all splits."
        )
    by_split = defaultdict[str, set[str]](set)
    for record in survey.records:
        by_split[record.split].update(filter(None, [record.label]))
    largest = max(by_split, key=lambda split: (len(by_split[split]), "train" in split.lower()))
    for split, classes in by_split.items():
        if classes and classes.isdisjoint(by_split[largest]):
            survey.remarks.append(
                f"The split {split} shares no class with {largest}, so {sorted(classes)[:8]} get "
                "numbers of their own. If they are the same classes, name their folders alike."
            )
    names = Counter(record.key.partition("/")[2] for record in survey.records if record.label)
    if len(own) > 1 and min(names.values()) >= len(own):
        survey.remarks.append(
            "All class folders hold the same names. If they are fields, pass --layout paired."
        )


def survey(
    files: Files,
    layout: str | None,
    splits: bool | None,
    ignore: Sequence[str],
    allow_missing: bool,
) -> Survey:
    """With None for `layout` or `splits`, the folder must leave no doubt about it."""
    if not files.root.exists():
        raise NotFoundError(f"{files.root} does not exist. Name your files' folder with --raw.")

    is_ignored = functools.partial(matches, ignore)
    everything, empty_folders = files.walk()
    visible = [path for path in everything if not is_junk(path)]
    paths = [path for path in visible if not is_ignored(path)] if ignore else visible
    prefix = _wrapper(paths, layout)
    inside = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    depth = split_depth(files, list(inside), layout, splits)
    take_out = functools.partial(split_folders.take_out, depth=depth)
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for inner, path in inside.items():
        if place := take_out(inner):
            by_split[place[0]][place[1]] = path
    by_split = {split: _unwrapped(split, by_split) for split in by_split}
    shown = (f"{path}/" for path in empty_folders if not (is_junk(path) or is_ignored(path)))
    found = (take_out(path.removeprefix(prefix)) for path in shown if path.startswith(prefix))
    below = (p[1].removeprefix(f"{p[0]}/") or p[1] for p in found if p and p[1])
    empty = {path.partition("/")[0] for path in below}
    # A test split often has its pictures side by side, with no labels.
    bare = {split for split, own in by_split.items() if not any("/" in path for path in own)}
    bare = bare if len(bare) < len(by_split) else set()
    inner_paths = {i: p for split in by_split.keys() - bare for i, p in by_split[split].items()}
    layout = layout or _only_layout(files, dict(sorted(inner_paths.items())), empty)
    if layout == "classes":
        bare |= _without_labels(by_split)
    result = Survey(layout, [], hidden=len(everything) - len(visible))
    result.ignored, placed = len(visible) - len(paths), set[str]()
    for split, own in sorted(by_split.items()):
        its_layout = "flat" if split in bare and layout != "suffix" else layout
        records = _records(files, split, own, its_layout)
        placed.update(path for record in records for path in record.paths.values())
        if not allow_missing:
            _require_partners(files, records := _without_documents(records), its_layout)
        result.records += records
    if not result.records:
        raise NotFoundError(
            f"{files.root} holds no samples of the {layout} layout. Check --raw and --layout."
        )
    used = {path for record in result.records for path in record.paths.values()}
    reasons = {
        f"does not fit the {layout} layout": [path for path in paths if path not in placed],
        "belongs to no sample": sorted(placed - used),
    }
    result.left_out = {reason: found for reason, found in reasons.items() if found}
    if layout == "classes":
        _add_classes(result, files, empty)
    return result
