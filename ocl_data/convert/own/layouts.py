"""The layouts of a user's folder: what a path means in each, and which of them fit a folder."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ocl_data.shards.codecs.image import EXTENSIONS as PICTURES

Places = dict[str, tuple[str, str]]  # The key and the field, by path.
LAYOUTS = {
    "paired": "each subfolder is a field, and files of one name form a sample",
    "classes": "each subfolder is a class",
    "frames": "each subfolder holds the frames of one video, which --ratios keeps together",
    "flat": "each name is a sample, and subfolders mean nothing",
    "suffix": "a_mask.png or a/mask.png is the field `mask` of the sample `a`",
    "oclf": "a name such as mask_0000003.png is the field `mask` of sample 3",
}
_PICTURE_WORD = r"im(?:a?ge?)?|jpegimage|rgb|photo|picture|(?:left|right)img8bit"
_MASK_WORD = (
    r"mask|label|annotation|seg(?:m|ment(?:ation)?(?:class|object)?|map|mask)?|trimap"
    r"|gt(?:fine|coarse)?"
)
_FIELD_WORD = rf"({_PICTURE_WORD}|{_MASK_WORD}|depth|caption|flow|normal)s?"
_FIELD_NAME = re.compile(rf"(?:.*[_ -])?{_FIELD_WORD}(?:[_ -]?\d+|_.*)?", re.IGNORECASE)
MASK_NAME = re.compile(rf"(?:.*[_ -])?(?:{_MASK_WORD})s?(?:[_ -]?\d+|_.*)?", re.IGNORECASE)
_CLASS_OF_A_FIELD_WORD = re.compile(r"(with|without|no|non)[_ -]", re.IGNORECASE)  # with_mask
_SUFFIXED = re.compile(rf"(.*[^/])[_. /-]({_FIELD_WORD})", re.IGNORECASE | re.DOTALL)
_TWO_VIEWS = re.compile(  # Of one scene.
    r"left|right|clean|noisy|lr|hr|input|target|source|before|after|blur|sharp|[abxy]",
    re.IGNORECASE,
)
_UNLABELLED = re.compile(rf"(?:.*[_ -])?(?:{_PICTURE_WORD})s?|unknown|unlabell?ed", re.IGNORECASE)
_COUNTER = re.compile(
    r"(?:im(?:a?ge?)?|pic(?:ture)?|photo|frame|\w)?[_ -]?\(?\d+\)?", re.IGNORECASE
)
_OCLF = re.compile(r"([^/]+)_(\d{7})\.[^/]+")
_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.IGNORECASE | re.DOTALL)
_DOCUMENTS = {
    *("", "txt", "md", "rst", "pdf", "html", "csv", "tsv", "xlsx", "json", "xml", "yaml", "yml"),
    *("toml", "ini", "cfg", "log", "py", "ipynb", "sh", "db", "cache", "zip", "names", "url"),
}
_ABOUT = re.compile(r"(readme|licen[cs]e|citation|classes|labelmap)\b.*", re.IGNORECASE)


class Reading(NamedTuple):
    """One way to understand a folder, and the flags that choose it."""

    flags: str
    meaning: str


def reading(layout: str) -> Reading:
    return Reading(f"--layout {layout}", LAYOUTS[layout])


def split_extension(path: str) -> tuple[str, str]:
    """The path without its extension, and that extension in lower case."""
    match = _EXTENSION.fullmatch(path)
    return (match[1], match[2].lower()) if match and match[1][-1] != "/" else (path, "")


def is_picture(path: str) -> bool:
    return split_extension(path)[1] in PICTURES


def is_document(path: str) -> bool:
    """It may belong to a sample, as a caption does, but may as well describe the folder."""
    return split_extension(path)[1] in _DOCUMENTS


def is_about_the_folder(path: str) -> bool:
    return is_document(path) and bool(_ABOUT.fullmatch(path.rpartition("/")[2]))


def field_word(name: str) -> str | None:
    """The word by which a name reads as that of a field, such as `mask` in `train_masks`."""
    match = _FIELD_NAME.fullmatch(name)
    return match[1].lower() if match else None


def names_no_class(folder: str) -> bool:
    """Such as `images` or `unknown`, around pictures that have no label."""
    return bool(_UNLABELLED.fullmatch(folder))


def _kind(path: str) -> str:
    return "image" if is_picture(path) else split_extension(path)[1].partition(".")[0]


def places(paths: Sequence[str], layout: str) -> Places:
    """The key and the field of each file that fits the layout."""
    if layout == "oclf":
        return {path: (match[2], match[1]) for path in paths if (match := _OCLF.fullmatch(path))}
    stems = {path: stem for path in paths for stem, end in [split_extension(path)] if end}
    if layout not in ("flat", "suffix"):
        stems = {path: stem for path, stem in stems.items() if "/" in path}
    if layout == "paired":
        pairs = {path: stem.split("/", 1) for path, stem in stems.items()}
        return _paired({path: (key, field) for path, (field, key) in pairs.items()})
    found = {path: (stem, _kind(path)) for path, stem in stems.items()}
    if layout == "suffix":
        matches = {path: _SUFFIXED.fullmatch(stem) for path, stem in stems.items()}
        found |= {path: (match[1], match[2]) for path, match in matches.items() if match}
    return found if layout in ("flat", "suffix") else _with_masks(found)


def _with_masks(found: Places) -> Places:
    """In a class or video, a_mask.png beside a.png, or masks/a.png beside images/a.png."""
    pictures = {key for key, kind in found.values() if kind == "image"}
    moved, in_folders = Places(), Places()
    for path, (key, kind) in found.items():
        match, parts = _SUFFIXED.fullmatch(key), key.split("/", 2)
        if kind == "image" and match and match[1] in pictures and MASK_NAME.fullmatch(match[2]):
            moved[path] = match[1], match[2]
        elif kind == "image" and len(parts) == 3 and field_word(parts[1]):
            in_folders[path] = f"{parts[0]}/{parts[2]}", parts[1]
    in_folders = _paired(in_folders)
    has_masks = any(MASK_NAME.fullmatch(field) for _, field in in_folders.values())
    return found | moved | (in_folders if has_masks and _shared(in_folders.values()) else {})


def _without_field_word(key: str, field: str) -> tuple[str, str]:
    """masks/a_mask.png"""
    return match[1] if (match := _SUFFIXED.fullmatch(key)) else key, field


def _without_folder_name(key: str, field: str) -> tuple[str, str]:
    """gtFine/a_gtFine_color.png, which gives the field `gtFine_color`."""
    start, name, rest = key.rpartition(f"_{field}")
    return (start, field + rest) if start and name and "/" not in rest else (key, field)


def _without_subfolder(key: str, field: str) -> tuple[str, str]:
    """annotations/trimaps/a.png, which gives the field `trimaps`."""
    folder, _, rest = key.partition("/")
    return (rest, folder) if rest and MASK_NAME.fullmatch(field) else (key, field)


def _paired(found: Places) -> Places:
    """If no names are alike as they stand, the first way to shorten them that pairs folders."""
    if not _shared(found.values()):
        for shorten in (_without_field_word, _without_folder_name, _without_subfolder):
            short = {path: shorten(*place) for path, place in found.items()}
            if _shared([(short[path][0], folder) for path, (_, folder) in found.items()]):
                return short
    return found


def has_fields(paths: Sequence[str]) -> bool:
    """Whether the top folders are named as fields, or hold files of the same names."""
    found = places(paths, "paired").values()
    return bool(_shared(found)) or any(map(field_word, {field for _, field in found}))


def _shared(keys_and_fields: Collection[tuple[str, str]]) -> list[str]:
    """The keys that have several fields."""
    counts = Counter(key for key, _ in set(keys_and_fields))
    return [key for key, count in counts.items() if count > 1]


def _are_fields(names: Collection[str], kinds: Mapping[str, set[str]]) -> bool:
    """Whether folders or prefixes that share their keys are fields beyond doubt."""
    words = [word for name in names if (word := field_word(name))]
    if not set.intersection(*kinds.values()) or any(re.fullmatch(_PICTURE_WORD, w) for w in words):
        return True
    if any(_CLASS_OF_A_FIELD_WORD.match(name) for name in names):
        return False
    return len(words) == 1 or len(set(words)) > 1


def _kinds(found: Mapping[str, tuple[str, str]]) -> dict[str, set[str]]:
    kinds = defaultdict(set)
    for path, (_, field) in found.items():
        kinds[field].add(_kind(path))
    return kinds


def _of_names(paths: Sequence[str]) -> list[str]:
    """For files that lie side by side."""
    data = [path for path in paths if not is_document(path)] or paths
    numbered, suffixed = places(paths, "oclf"), places(paths, "suffix")
    if 2 * sum(path in numbered for path in data) > len(data):
        kinds = _kinds(numbered)
        is_plain = len(kinds) == 1 or (_shared(numbered.values()) and _are_fields(kinds, kinds))
        return ["oclf"] if is_plain and all(p in numbered for p in data) else ["oclf", "flat"]
    keys = {key for key, _ in places(data, "flat").values()}
    joined = {suffixed[path][0] for path in data if path in suffixed}
    if len(joined) == len(keys):
        return ["flat"]
    return ["suffix"] if joined <= set(_shared(suffixed.values())) else ["suffix", "flat"]


def _of_folders(paths: Sequence[str], are_frames: Callable[[Mapping[str, str]], bool]) -> list[str]:
    """For files in several subfolders."""
    paired = places(paths, "paired")
    kinds, shared = _kinds(paired), _shared(paired.values())
    can_pair = len(set(paired.values())) == len(paired)  # No folder has two files of one name.
    if len(shared) > 1 and all(re.fullmatch(_FIELD_WORD, key, re.IGNORECASE) for key in shared):
        return ["suffix"]  # A folder for each sample.
    if shared and can_pair and _are_fields(kinds, kinds):
        return ["paired"]
    by_key = {split_extension(p)[0]: p for p in paths if is_picture(p) and p.count("/") == 1}
    if by_key and are_frames(by_key):
        return ["frames", "classes", *["paired"] * bool(shared)]
    if any(map(field_word, kinds)):
        return ["paired", "classes"]
    if "suffix" in _of_names(paths):
        return ["classes", "suffix"]
    # Classes often number their files alike. Other shared names, or formats apart, suggest fields.
    extensions = defaultdict(set)
    for path, (_, folder) in paired.items():
        extensions[folder].add(split_extension(path)[1])
    mostly = 2 * len(shared) > len({key for key, _ in paired.values()})
    counted = all(_COUNTER.fullmatch(key.rpartition("/")[2]) for key in shared)
    alike = counted and set.intersection(*extensions.values())
    if mostly and can_pair and (not alike or all(map(_TWO_VIEWS.fullmatch, kinds))):
        return ["classes", "paired"]
    return ["classes"]


def fitting(
    paths: Sequence[str], empty: Collection[str], are_frames: Callable[[Mapping[str, str]], bool]
) -> list[str]:
    """The layouts that are plausible for these files and `empty` folders, the likeliest first."""
    paths = [path for path in paths if split_extension(path)[1] and not is_about_the_folder(path)]
    in_folder = defaultdict(list)
    for path in paths:
        in_folder[path.partition("/")[0] if "/" in path else ""].append(path)
    top = in_folder.pop("", [])
    names = {split_extension(p)[0].rpartition("/")[2] for p in paths if not is_document(p)}
    for folder, files in list(in_folder.items()) if names else ():
        stems = (split_extension(path)[0].rpartition("/")[2] for path in files)
        if len(files) <= 3 and all(map(is_document, files)) and names.isdisjoint(stems):
            del in_folder[folder]  # Such as docs/.
    if not in_folder:
        return _of_names(top) if top else ["flat"]
    nested = [path for files in in_folder.values() for path in files]
    if len(in_folder) > 1:
        found = _of_folders(nested, are_frames)
    elif field_word(next(iter(in_folder))):
        found = ["paired"]
    else:
        found = ["classes"] if empty else ["flat", "classes", "paired"]
    loose = sum(not is_document(path) for path in top)
    is_cover = loose == 1 and len(in_folder) > 1  # One picture that shows what the folder holds.
    return found if not loose or is_cover else list(dict.fromkeys(["flat", *found]))
