"""Works out the samples, splits and classes of a user's folder, or asks which are meant."""

import fnmatch
import functools
import glob
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ocl_data.convert.files import Files, is_junk
from ocl_data.convert.own import layouts, split_folders
from ocl_data.convert.own.known_layouts import KNOWN, Paths, Place, Placed, describe_segnet
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.errors import DataError, NotFoundError

LAYOUTS = layouts.LAYOUTS | {name: meaning for name, (meaning, _) in KNOWN.items()}
_NO_CLASS = ("unknown", "unlabeled", "unlabelled")
_ANNOTATIONS = re.compile(r"(?i)(.*/)?(_?annotations(\.coco)?|instances_\w+)\.(json|xml)")


class SampleFiles(NamedTuple):
    key: str
    paths: dict[str, str]  # By field.
    label: str | None
    split: str


@dataclass
class FolderSurvey:
    """What a folder holds. Each file is in a sample, in `left_out`, hidden or ignored."""

    layout: str
    placed: Placed
    samples: list[SampleFiles]
    classes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # By the reason.
    hidden: int = 0
    ignored: int = 0


def matches(ignore: Sequence[str], path: str) -> bool:
    """Whether a pattern of `--ignore` names the file, or a folder around it."""
    parts = path.split("/")
    names = [*parts, *("/".join(parts[: n + 1]) for n in range(1, len(parts)))]
    patterns = [one.removeprefix("./").rstrip("/") for one in ignore]
    return any(name == one or fnmatch.fnmatch(name, one) for name in names for one in patterns)


def _ignore_flag(path: str) -> str:
    """The flag that leaves out this file, whatever signs its name has."""
    return f"--ignore {shlex.quote(glob.escape(path).replace(',', '?'))}"


def _question(files: Files, paths: Iterable[str], readings: Iterable[Reading]) -> ChoiceError:
    top = sorted({"".join(path.partition("/")[:2]) for path in paths})
    top.sort(key=lambda name: not name.endswith("/"))
    held = ", ".join(top[:6]) + (f" and {len(top) - 6} more" if len(top) > 6 else "")
    return ChoiceError(f"{files.root} holds {held}, and can be read in several ways.", readings)


def _wrapper(paths: Sequence[str], layout: str | None, declared: Collection[str]) -> str:
    """The folders around all of the data, as an archive has them. They mean nothing."""
    data, prefix = layouts.data_files(paths), ""
    while len(tops := {path.removeprefix(prefix).partition("/")[0] for path in data}) == 1:
        name = tops.pop()
        has_subfolders = any(path.count("/") > prefix.count("/") + 1 for path in data)
        is_field = layouts.is_field(name, declared) and layout not in ("classes", "frames")
        if split_folders.is_split(name) or is_field or not has_subfolders:
            break
        prefix += f"{name}/"
    if not prefix or layout not in ("flat", "suffix", "paired"):
        return prefix
    # These layouts make keys, or the one field, of such folders, unless they hide more.
    inside = [path.removeprefix(prefix) for path in data]
    if split_folders.depth_of(inside) is not None:
        return prefix
    return prefix if layout == "paired" and layouts.has_fields(inside, declared) else ""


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
    found = {
        split
        for split, name in only.items()
        if name.lower() in _NO_CLASS or layouts.kind_by_name(name.rpartition("_")[2]) == "image"
    }
    labelled = by_split.keys() - found
    taken = {path.partition("/")[0] for split in labelled for path in by_split[split]}
    return {split for split in found if labelled and only[split] not in taken}


def split_depth(
    files: Files,
    paths: Sequence[str],
    layout: str | None,
    wanted: bool | None,
    declared: Collection[str] = (),
) -> int | None:
    """How many folders lie above those of the splits. None if there are no splits."""
    data = [path for path in paths if not layouts.is_document(path)] or paths
    depth = split_folders.depth_of(data)
    if wanted is not None:
        return (depth or 0) if wanted else None
    if depth is not None:
        loose = [path for path in data if split_folders.take_out(path, depth) is None]
        is_open = len(loose) > 1 and layout is None
    elif layout is None and split_folders.hold_the_same_folders(data, declared):
        is_open = True
    else:
        is_open = layout in (None, "classes", "frames") and split_folders.some_name_splits(data)
    if is_open:
        raise _question(files, paths, split_folders.READINGS)
    return depth


def _only_layout(files: Files, paths: list[str], empty: set[str], declared: Collection[str]) -> str:
    found = layouts.fitting(paths, empty, declared)
    if found == ["paired"] and (only := _only_folder(layouts.data_files(paths))):
        inside = {path.split("/")[1] for path in paths if path.count("/") > 1}
        if len(inside) > 1 and layouts.kind_by_name(only) == "image":
            found.append("classes")  # images/cat/a.jpg
    if len(found) > 1:
        raise _question(files, paths, (Reading(f"--layout {one}", LAYOUTS[one]) for one in found))
    return found[0]


def _side_by_side(files: Files, paths: Paths, declared: Collection[str]) -> layouts.Places:
    """For a split without subfolders among others that have some, as a test split often is."""
    fitting = layouts.of_names(list(paths), declared)
    found = layouts.places(paths, "suffix" if "suffix" in fitting else "flat", declared)
    if fitting == ["suffix", "flat"]:
        inner = next(p for p, (key, _) in found.items() if key != layouts.split_extension(p)[0])
        word = found[inner][1]
        raise ChoiceError(
            f"{files.where(paths[inner])} may be a sample, or the field {word!r} of another.",
            [
                Reading(f"--ignore {shlex.quote(f'*{word}.*')}", "leave such files out"),
                Reading(f"--masks {shlex.quote(word)}", "they are masks"),
                Reading(f"--kind {shlex.quote(f'{word}=image')}", "they are further pictures"),
            ],
        )
    return found


def _by_split(
    files: Files, inside: Paths, layout: str | None, wanted: bool | None, declared: Collection[str]
) -> tuple[dict[str, dict[str, str]], int | None]:
    """Each split's paths without the split's folder, and that folder's depth."""
    joined = {}
    if layout in (None, "paired") and wanted is not False:
        joined = split_folders.joined(layouts.data_files(inside), declared)
    depth = 0 if joined else split_depth(files, list(inside), layout, wanted, declared)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for inner, path in inside.items():
        top, _, rest = inner.partition("/")
        if place := split_folders.take_out(
            f"{joined[top]}/{rest}" if top in joined else inner, depth
        ):
            found[place[0]][place[1]] = path
    return {split: _unwrapped(split, found) for split in found}, depth


def _place(
    files: Files,
    inside: Paths,
    empty_folders: Iterable[str],
    layout: str | None,
    splits: bool | None,
    declared: Collection[str],
) -> tuple[str, Placed, set[str]]:
    """One of the general layouts, where it puts the files, and the empty folders of its classes."""
    by_split, depth = _by_split(files, inside, layout, splits, declared)
    found = (split_folders.take_out(f"{path}/", depth) for path in empty_folders)
    below = (p[1].removeprefix(f"{p[0]}/") or p[1] for p in found if p and p[1])
    empty = {path.partition("/")[0] for path in below}
    bare = {split for split, own in by_split.items() if not any("/" in path for path in own)}
    bare = bare if len(bare) < len(by_split) else set()
    nested = sorted({inner for split in by_split.keys() - bare for inner in by_split[split]})
    layout = layout or _only_layout(files, nested, empty, declared)
    if layout == "classes":
        bare |= _without_labels(by_split)
    placed, spelling = Placed(), dict[str, str]()
    for split in sorted(by_split, key=lambda split: (split in bare, split)):
        own, is_labelled = by_split[split], layout == "classes" and split not in bare
        if split in bare and layout not in ("flat", "suffix"):
            pictures = [name for name in spelling.values() if layouts.kind_by_name(name) == "image"]
            spelling.setdefault("image", next(iter(pictures), "image"))
            places = _side_by_side(files, own, declared)
        else:
            places = layouts.places(own, layout, declared)
        for inner, (key, name) in places.items():
            if layouts.kind_by_name(name) and name not in declared:  # Masks/ in one split only.
                name = spelling.setdefault(name.lower(), name)
            label = key.partition("/")[0] if is_labelled else None
            placed.places[own[inner]] = Place(split, key, name, label)
    describe_segnet(placed)
    return layout, placed, empty


def _samples(files: Files, placed: Placed) -> list[SampleFiles]:
    found: dict[tuple[str, str], SampleFiles] = {}
    only_default = {place.split for place in placed.places.values()} == {"default"}  # As in CVAT.
    for path, (split, key, name, label) in placed.places.items():
        new = SampleFiles(key, {}, label, "" if only_default else split)
        if (other := found.setdefault((split, key), new).paths.setdefault(name, path)) != path:
            raise DataError(
                f"{files.where(path)} and {other} are both the field {name!r} of one sample. "
                "Rename one, or leave it out with --ignore. If one is the other's mask, move the "
                "masks into a folder `masks`."
            )
    return [found[place] for place in sorted(found)]


def _formats(sample: SampleFiles) -> set[tuple[str, str]]:
    return {(name, layouts.split_extension(path)[1]) for name, path in sample.paths.items()}


def _without_documents(samples: list[SampleFiles]) -> list[SampleFiles]:
    """Leaves out the few documents in a folder that are of no sample's kind."""
    alone = [all(map(layouts.is_document, sample.paths.values())) for sample in samples]
    used = {kind for n, sample in enumerate(samples) if not alone[n] for kind in _formats(sample)}
    odd = [n for n, one in enumerate(samples) if used and alone[n] and not used & _formats(one)]
    folder_of = {n: os.path.dirname(min(samples[n].paths.values())) for n in odd}
    counts = Counter(folder_of.values())
    gone = {n for n, folder in folder_of.items() if counts[folder] <= 3}
    return [sample for n, sample in enumerate(samples) if n not in gone]


def _require_partners(files: Files, found: FolderSurvey, split: str) -> None:
    """The error names the odd file: one that few samples have, or one whose partner is missing."""
    samples = [sample for sample in found.samples if sample.split == split]
    if found.placed.blank:
        samples = [sample for sample in samples if sample.label != found.placed.blank]
    counts = Counter(name for sample in samples for name in sample.paths)
    for name, count in sorted(counts.items(), key=lambda entry: (entry[1], entry[0])):
        if count == len(samples) or name == found.placed.polygons:
            continue
        ways = "leave files out with --ignore, pass --allow-missing, or choose another --layout."
        if 2 * count < len(samples):
            path = next(sample.paths[name] for sample in samples if name in sample.paths)
            raise DataError(
                f"{files.where(path)} gives the field {name!r} in the {found.layout} layout, but "
                f"{len(samples) - count} of {len(samples)} samples have no partner of that kind. "
                f"Add them, {ways}"
            )
        path = next(min(sample.paths.values()) for sample in samples if name not in sample.paths)
        raise DataError(
            f"{files.where(path)} has no partner for the field {name!r} in the {found.layout} "
            f"layout. Add it, {ways}"
        )


def _documents_left(files: Files, found: FolderSurvey, paths: Sequence[str]) -> list[str]:
    """The files that are in no sample. Any that may hold data is an error."""
    used = {path for sample in found.samples for path in sample.paths.values()}
    used.update(*found.placed.unused.values())
    left, data = [path for path in paths if path not in used], set(layouts.data_files(paths))
    for path in left:
        ignore = f"leave it out with {_ignore_flag(path)}"
        if _ANNOTATIONS.fullmatch(path):
            raise DataError(
                f"{files.where(path)} holds annotations that `convert folder` does not read. For "
                f"COCO's format use `convert coco-json`. Otherwise export masks, or {ignore}."
            )
        if path in data and layouts.split_extension(path)[1]:
            raise DataError(
                f"{files.where(path)} does not fit the {found.layout} layout. Move it, choose "
                f"another --layout, or {ignore}."
            )
    return left


def _classes_beside(files: Files, own: set[str]) -> set[str]:
    """If the folder is one split among others, their classes, so that all get the same numbers."""
    found = set[str]()
    if files.root.is_dir() and split_folders.is_split(files.root.name):
        for other in files.root.parent.iterdir():
            if other.is_dir() and other != files.root and split_folders.is_split(other.name):
                names = {p.name for p in other.iterdir() if p.is_dir() and not is_junk(p.name)}
                found |= names if names & own else set()
    return found


def _classes(files: Files, samples: Sequence[SampleFiles], empty: set[str]) -> list[str]:
    splits_of = defaultdict(set)
    for sample in samples:
        if sample.label is not None:
            splits_of[sample.label].add(sample.split)
    first: dict[str, str] = {}
    for name, splits in splits_of.items():
        if splits.isdisjoint(splits_of[other := first.setdefault(name.casefold(), name)]):
            raise DataError(
                f"{files.root} has the class {other!r} in one split and {name!r} in another, which "
                "would get two numbers. Name their folders alike."
            )
    return sorted(splits_of.keys() | empty | _classes_beside(files, set(splits_of)))


def survey(
    files: Files,
    layout: str | None,
    splits: bool | None,
    ignore: Sequence[str],
    allow_missing: bool,
    declared: Collection[str],
) -> FolderSurvey:
    """With None for `layout` or `splits`, the folder must have only one reading."""
    if not files.root.exists():
        raise NotFoundError(f"{files.root} does not exist. Name your files' folder with --raw.")
    is_ignored = functools.partial(matches, ignore)
    everything, empty_folders = files.walk()
    visible = [path for path in everything if not is_junk(path)]
    paths = [path for path in visible if not is_ignored(path)] if ignore else visible
    prefix = _wrapper(paths, layout, declared)
    inside = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    placed, empty = None, set[str]()
    for name, (_, place) in KNOWN.items():
        is_open = layout is None and splits is not False
        if (is_open or layout == name) and (placed := place(files, inside, layout == name)):
            layout = name
    if layout is None or placed is None:
        shown = [p for p in empty_folders if p.startswith(prefix) and not is_junk(p)]
        folders = [path.removeprefix(prefix) for path in shown if not is_ignored(path)]
        layout, placed, empty = _place(files, inside, folders, layout, splits, declared)
    samples = _without_documents(_samples(files, placed))
    if not samples:
        raise NotFoundError(
            f"{files.root} holds no samples of the {layout} layout. Check --raw and --layout."
        )
    if splits and not any(place.split for place in placed.places.values()):
        raise DataError(
            f"{files.root} has no split folders of the {layout} layout. Call them train, val and "
            "test, or leave out --split-folders."
        )
    found = FolderSurvey(layout, placed, samples, hidden=len(everything) - len(visible))
    found.ignored = len(visible) - len(paths)
    found.left_out = placed.unused | {"documents": _documents_left(files, found, paths)}
    if not allow_missing:
        for split in dict.fromkeys(sample.split for sample in samples):
            _require_partners(files, found, split)
    if any(sample.label is not None for sample in samples):
        found.classes = _classes(files, samples, empty)
    return found
