"""The layouts of a user's folder: what a path means in each, and which of them fit a folder.

`declared` is always the names that the user gave in `--masks` and `--kind`. They count as the
names of fields, as the conventional ones do.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ocl_data.convert.formats.tables import CLASS_TABLES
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
CONVENTIONAL = {  # The names that declare a kind, in any case and in the plural too.
    "image": ("image", "img", "rgb", "photo", "jpegimage"),
    "ids": (
        *("mask", "label", "annotation", "annot", "ann", "seg", "segmentation", "gt"),
        *("ground_truth", "trimap", "segmentationclass", "segmentationobject"),
    ),
    "depth": ("depth",),
    "text": ("caption",),
}
_KINDS = {n + end: kind for kind, names in CONVENTIONAL.items() for n in names for end in ("", "s")}
_SEPARATOR = re.compile(r"[_. -]")
_WORD_END = re.compile(r"[_. -]|(?<=\d)(?=[A-Za-z])|(?<=[A-Za-z])(?=\d)")  # As in mask1, too.
_NUMBER = re.compile(r"\d")
_MOST_FIELDS = 16  # More folders than this are paired only by names that are alike as they stand.
_OCLF = re.compile(r"([^/]+)_(\d{7})\.[^/]+")
_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.IGNORECASE | re.DOTALL)
_DOCUMENTS = {
    *("", "txt", "md", "rst", "pdf", "html", "csv", "tsv", "xlsx", "json", "xml", "yaml", "yml"),
    *("toml", "ini", "cfg", "log", "py", "ipynb", "sh", "db", "cache", "zip", "names", "url"),
}
_ABOUT = re.compile(r"(readme|licen[cs]e|citation|classes)\b.*", re.IGNORECASE)


def split_extension(path: str) -> tuple[str, str]:
    """The path without its extension, and that extension in lower case."""
    match = _EXTENSION.fullmatch(path)
    return (match[1], match[2].lower()) if match and match[1][-1] != "/" else (path, "")


def file_name(path: str) -> str:
    return path.rpartition("/")[2]


def is_picture(path: str) -> bool:
    return split_extension(path)[1] in PICTURES


def is_document(path: str) -> bool:
    """It may belong to a sample, as a caption does, but may as well describe the folder."""
    return split_extension(path)[1] in _DOCUMENTS


def is_about_the_folder(path: str) -> bool:
    name = file_name(path).lower()
    return name in CLASS_TABLES or (is_document(path) and bool(_ABOUT.fullmatch(name)))


def data_files(paths: Collection[str]) -> list[str]:
    """All but the documents that have no other file's name."""
    names = {path: file_name(split_extension(path)[0]) for path in paths}
    taken = {name for path, name in names.items() if not is_document(path)}
    return [path for path, name in names.items() if name in taken]


def kind_by_name(name: str) -> str | None:
    return _KINDS.get(name.lower())


def is_field(name: str, declared: Collection[str]) -> bool:
    return name in declared or name.lower() in _KINDS


def _format(path: str) -> str:
    return "image" if is_picture(path) else split_extension(path)[1].partition(".")[0]


def _shared(keys_and_fields: Iterable[tuple[str, str]]) -> set[str]:
    """The keys that have several fields."""
    counts = Counter(key for key, _ in set(keys_and_fields))
    return {key for key, count in counts.items() if count > 1}


def _cuts(stem: str, separator: re.Pattern[str] = _SEPARATOR) -> list[tuple[str, str]]:
    """What stands before and after each separator in the file's name."""
    found = separator.finditer(stem, stem.rfind("/") + 2)
    return [(stem[: at.start()], stem[at.end() :]) for at in found if at.end() < len(stem)]


def _by_known_word(stems: Collection[str], declared: Collection[str]) -> Places:
    """By stem: a_mask, or mask_a."""
    ending, starting = Places(), Places()
    for stem in stems:
        folder = stem[: stem.rfind("/") + 1]
        for before, after in reversed(_cuts(stem, _WORD_END)):
            if is_field(after, declared):
                ending[stem] = before, after
            if is_field(word := before.removeprefix(folder), declared):
                starting.setdefault(stem, (folder + after, word))
    if all(kind_by_name(word) == "image" for _, word in starting.values()):
        starting.clear()  # IMG_1 is just a name.
    found = starting | ending
    keys = {key for key, _ in found.values()}  # my_photo is the sample of my_photo_mask.
    return {stem: place for stem, place in found.items() if stem not in keys}


def _by_any_word(stems: Collection[str], known: Places) -> Places:
    """By stem: a_parts beside a or a_left, if most samples have a file that ends so."""
    found, cuts = Places(), {stem: _cuts(stem) for stem in stems}
    starts = Counter([*stems, *(key for own in cuts.values() for key, _ in own)])
    for stem in cuts.keys() - known.keys():
        for key, word in cuts[stem]:
            if starts[key] > 1 and not word.isdigit():
                found[stem] = key, word
    shared = _shared([*found.values(), *known.values(), *((stem, "") for stem in stems)])
    shared -= known.keys()
    counts = Counter(word for key, word in found.values() if key in shared)
    samples = len(shared & {key for key, _ in (found | known).values()})
    whole = {*stems, *(key for key, _ in known.values())}  # IMG_a and IMG_b alone are two samples.
    return {
        stem: (key, word)
        for stem, (key, word) in found.items()
        if 2 * counts[word] > samples and (counts[word] > 1 or key in whole)
    }


def _in_sample_folders(stems: Collection[str]) -> Places:
    """By stem: a/left and b/left, if most folders hold each name."""
    found = {stem: (folder, name) for stem in stems for folder, _, name in [stem.rpartition("/")]}
    folders = {folder for folder, _ in found.values()}
    counts = Counter(name for _, name in found.values())
    alike = all(2 * n > len(folders) and not name.isdigit() for name, n in counts.items())
    return found if alike and "" not in folders and len(found) > len(folders) > 1 else {}


def _suffixed(stems: Collection[str], declared: Collection[str]) -> Places:
    """By stem, for the layout `suffix`."""
    named = {stem: tuple(stem.rsplit("/", 1)) for stem in stems if "/" in stem}
    known = {s: (key, name) for s, (key, name) in named.items() if is_field(name, declared)}
    if known:
        return _in_sample_folders(stems) or known
    known = _by_known_word(stems, declared)
    return known | _by_any_word(stems, known) or _in_sample_folders(stems)


def _with_masks(found: Places, declared: Collection[str]) -> Places:
    """In a class or video, a_mask.png beside a.png, or masks/a.png beside images/a.png."""
    stems = {key for key, _ in found.values()}
    words = _by_known_word(stems, declared)
    paired = _shared([*words.values(), *((stem, "") for stem in stems)])
    moved = {p: words[s] for p, (s, _) in found.items() if s in words and words[s][0] in paired}
    in_folders = Places()
    for path, (stem, _) in found.items():
        parts = stem.split("/")
        if fields := [n for n in range(1, len(parts) - 1) if is_field(parts[n], declared)]:
            name = parts.pop(fields[-1])
            in_folders[path] = "/".join(parts), name
    keys = {key for key, _ in in_folders.values()}
    for path in found.keys() - in_folders.keys() - moved.keys():  # Folders beside those.
        parts = found[path][0].split("/")
        for n in range(1, len(parts) - 1):
            if (key := "/".join(parts[:n] + parts[n + 1 :])) in keys:
                in_folders[path] = key, parts[n]
    if all(kind_by_name(name) == "image" for _, name in in_folders.values()):
        return found | moved
    return found | moved | _without_affixes(in_folders)


def _common_start(names: Collection[str]) -> str:
    first, last = min(names), max(names)
    return next((first[:n] for n in range(len(first)) if first[n] != last[n]), first)


def _affixes(keys: Collection[str]) -> list[tuple[int, int]]:
    """How many characters can go from the start and the end of all these names, fewest first."""
    names = [file_name(key) for key in keys]
    start, end = _common_start(names), _common_start([name[::-1] for name in names])
    starts = [0, *(at.end() for at in _SEPARATOR.finditer(start))]
    ends = [0, *(at.end() for at in _SEPARATOR.finditer(end))]
    if (word := start.rstrip("0123456789")).lower() in _KINDS:  # As in mask1.
        starts.append(len(word))
    if (word := end.rstrip("0123456789"))[::-1].lower() in _KINDS:
        ends.append(len(word))
    shortest = min(map(len, names))
    return sorted((cut for cut in itertools.product(starts, ends) if sum(cut) < shortest), key=sum)


def _trimmed(key: str, cut: tuple[int, int]) -> str:
    folder = key.rfind("/") + 1
    return key[:folder] + key[folder + cut[0] : len(key) - cut[1]]


def _without_affixes(found: Places) -> Places:
    """Pairs images/a.jpg with masks/a_L.png, where all names in a folder start or end alike."""
    keys = defaultdict(list)
    for key, field in found.values():
        keys[field].append(key)
    if not 1 < len(keys) <= _MOST_FIELDS:
        return found
    first, *others = sorted(keys, key=lambda field: (kind_by_name(field) != "image", field))
    for cut in _affixes(keys[first]):
        wanted, cuts = {_trimmed(key, cut) for key in keys[first]}, {first: cut}
        for field in others:
            for own in _affixes(keys[field]):
                if any(_trimmed(key, own) in wanted for key in keys[field]):
                    cuts[field] = own
                    break
        if len(cuts) > 1:
            return {p: (_trimmed(k, cuts.get(f, (0, 0))), f) for p, (k, f) in found.items()}
    return found


def _paired(stems: Mapping[str, str], declared: Collection[str]) -> Places:
    found = Places()
    for path, stem in stems.items():
        if "/" in stem:
            field, key = stem.split("/", 1)
            found[path] = key, field
    fields = {field for _, field in found.values()}
    if all(is_field(field, declared) and kind_by_name(field) != "image" for field in fields):
        found |= {p: (stem, "image") for p, stem in stems.items() if "/" not in p and is_picture(p)}
    paired = _without_affixes(found)
    if _shared(paired.values()):
        return paired
    for path, (key, field) in found.items():  # annotations/trimaps/a.png is of the field `trimaps`.
        if "/" in key and kind_by_name(field) == "ids" and len(fields) > 1:
            field, key = key.split("/", 1)
            found[path] = key, field
    return found if _shared(found.values()) else paired


def places(paths: Iterable[str], layout: str, declared: Collection[str]) -> Places:
    """The key and the field of each file that fits the layout."""
    if layout == "oclf":
        return {path: (match[2], match[1]) for path in paths if (match := _OCLF.fullmatch(path))}
    stems = {path: stem for path in paths for stem, end in [split_extension(path)] if end}
    pictures = {stem for path, stem in stems.items() if is_picture(path)}
    stems = {p: stem for p, stem in stems.items() if stem in pictures or not is_about_the_folder(p)}
    if layout == "paired":
        return _paired(stems, declared)
    found = {path: (stem, _format(path)) for path, stem in stems.items()}
    if layout == "flat":
        return found
    if layout == "suffix":
        moved = _suffixed(
            {stems[path] for path in data_files(stems)} or {*stems.values()}, declared
        )
        moved = _by_known_word({*stems.values()}, declared) | moved
        folders = {key for stem, (key, _) in moved.items() if stem.startswith(f"{key}/")}
        for stem in stems.values():  # The documents in a sample's folder.
            folder, _, name = stem.rpartition("/")
            if folder in folders and is_field(name, declared):
                moved[stem] = folder, name
        return {path: moved.get(stems[path], place) for path, place in found.items()}
    return _with_masks({path: place for path, place in found.items() if "/" in path}, declared)


def has_fields(paths: Sequence[str], declared: Collection[str]) -> bool:
    """Whether the top folders are named as fields, or hold files of the same names."""
    found = places(paths, "paired", declared).values()
    return bool(_shared(found)) or any(is_field(field, declared) for _, field in found)


def _formats(found: Places) -> dict[str, set[str]]:
    formats = defaultdict(set)
    for path, (_, field) in found.items():
        formats[field].add(_format(path))
    return formats


def of_names(paths: Sequence[str], declared: Collection[str]) -> list[str]:
    """The layouts that fit files which lie side by side."""
    data = [path for path in paths if not is_document(path)] or paths
    numbered = places(paths, "oclf", declared)
    if 2 * sum(path in numbered for path in data) > len(data):
        formats = _formats(numbered)
        differ = not set.intersection(*formats.values())
        named = differ or any(is_field(field, declared) for field in formats)
        is_plain = len(formats) == 1 or (named and _shared(numbered.values()))
        return ["oclf"] if is_plain and all(p in numbered for p in data) else ["oclf", "flat"]
    plain, suffixed = places(paths, "flat", declared), places(paths, "suffix", declared)
    shared = _shared(suffixed.values())
    words = {f for path, (key, f) in suffixed.items() if key in shared and key != plain[path][0]}
    joined = sum(suffixed[path][0] in shared for path in data if path in suffixed)
    if any(is_field(word, declared) for word in words):
        return ["suffix"] if joined == len(data) else ["suffix", "flat"]
    return ["suffix", "flat"] if words and 2 * joined > len(data) else ["flat"]


def _of_folders(paths: Sequence[str], declared: Collection[str]) -> list[str]:
    """For files in several subfolders."""
    stems = {split_extension(path)[0] for path in paths if not is_document(path)}
    by_sample = _in_sample_folders(stems)
    paired = places(paths, "paired", declared)
    formats = _formats(paired)
    named = [field for field in formats if is_field(field, declared)]
    if len(named) == len(formats):
        return ["paired"]
    if not named and any(is_field(name, declared) for _, name in by_sample.values()):
        return ["suffix"]
    flat = places(paths, "flat", declared)
    if not named and places(paths, "classes", declared) != flat:
        return ["classes"]  # Each with its masks.
    counts = Counter(key for key, _ in set(paired.values()))
    complete = sum(counts[key] == len(formats) for key, _ in paired.values())
    if 2 * complete <= len(paired):
        if named or (_shared(paired.values()) and not set.intersection(*formats.values())):
            return ["paired", "classes"]
        return ["classes", "suffix"] if "suffix" in of_names(paths, declared) else ["classes"]
    # Photos of faces in mask/ and no_mask/ are classes, and a mask is seldom a JPEG.
    photos = {paired[p][1] for p in paired if PICTURES.get(split_extension(p)[1]) == "JPEG"}
    is_named = any(f in declared or kind_by_name(f) != "ids" or f not in photos for f in named)
    if is_named or not set.intersection(*formats.values()):
        return ["paired"]
    found = ["classes", "paired"]
    if all(_NUMBER.search(file_name(key)) for key, count in counts.items() if count > 1):
        found.append("frames")
    return [*found, "suffix"] if by_sample else found


def fitting(paths: Sequence[str], empty: Collection[str], declared: Collection[str]) -> list[str]:
    """The layouts that fit these files and `empty` folders, the likeliest first."""
    paths = [path for path in paths if split_extension(path)[1] and not is_about_the_folder(path)]
    in_folder, data = defaultdict(list), set(data_files(paths))
    for path in paths:
        in_folder[path.partition("/")[0] if "/" in path else ""].append(path)
    top = in_folder.pop("", [])
    for folder, files in list(in_folder.items()):
        if data and len(files) <= 3 and data.isdisjoint(files):
            del in_folder[folder]  # Such as docs/.
    if not in_folder:
        return of_names(top, declared) if top else ["flat"]
    nested = [path for files in in_folder.values() for path in files]
    loose = [path for path in top if not is_document(path)]
    if len(in_folder) > 1:
        found = _of_folders(nested, declared)
    elif is_field(next(iter(in_folder)), declared):
        found = ["paired"]
    elif loose:
        found = ["classes"]
    else:
        found = ["classes"] if empty else of_names(nested, declared)
    if found == ["paired"] and places(paths, "paired", declared).keys() >= set(loose):
        return found
    is_cover = len(loose) == 1 and len(in_folder) > 1  # It is refused later, with --ignore.
    return found if not loose or is_cover else list(dict.fromkeys(["flat", *found]))
