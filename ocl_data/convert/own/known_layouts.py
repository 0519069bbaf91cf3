"""The layouts of well-known datasets and labelling tools, each known by its own names."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ocl_data.convert.files import Files
from ocl_data.convert.formats import yolo
from ocl_data.convert.formats.text import read_lines
from ocl_data.convert.own import layouts, split_folders
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.errors import DataError
from ocl_data.types import Kind

Paths = Mapping[str, str]  # Each file's real path, by its path below the folder that holds all.


class Place(NamedTuple):
    split: str
    key: str
    field: str
    label: str | None = None


@dataclass
class Placed:
    """Where a layout puts the files, and what it knows of their fields.

    Attributes:
        places: By real path.
        unused: Files that the layout has no use for, by the reason.
        kinds: A kind of `ids` without a void value leaves that to the masks.
        class_field: The mask that a table of classes describes.
        class_names: Its classes, unless the folder has such a table.
        blank: The label whose samples have an empty mask and no file for it.
        polygons: The field that holds YOLO's polygons. A picture without any needs no file.
    """

    places: dict[str, Place] = field(default_factory=dict)
    unused: dict[str, list[str]] = field(default_factory=dict)
    kinds: dict[str, Kind] = field(default_factory=dict)
    class_field: str | None = None
    class_names: tuple[str, ...] = ()
    blank: str | None = None
    polygons: str | None = None

    def leave_out(self, path: str, reason: str) -> None:
        self.unused.setdefault(reason, []).append(path)


_CITYSCAPES = re.compile(r"(?:.*/)?(\w+)/([^/]+)/(.+)_(\1(?:_[A-Za-z]+)?)\.\w+")
_CITYSCAPES_CLASSES = (
    "unlabeled,ego vehicle,rectification border,out of roi,static,dynamic,ground,road,sidewalk,"
    "parking,rail track,building,wall,fence,guard rail,bridge,tunnel,pole,polegroup,traffic light,"
    "traffic sign,vegetation,terrain,sky,person,rider,car,truck,bus,caravan,trailer,train,"
    "motorcycle,bicycle"
)


def _cityscapes(files: Files, paths: Paths, asked: bool) -> Placed | None:
    matches = {path: match for path in paths.values() if (match := _CITYSCAPES.fullmatch(path))}
    if not asked and not {m[1] for m in matches.values()} & {"leftImg8bit", "gtFine", "gtCoarse"}:
        return None
    # CVAT's export has a table of its own classes, in which 0 is the background.
    is_own = any(layouts.file_name(path).startswith("label_color") for path in paths)
    found, names = Placed(), {match[4] for match in matches.values()}
    for path, match in matches.items():
        folder, split, key, name = match.groups()
        if name == f"{folder}_color" and f"{folder}_labelIds" in names:
            found.leave_out(path, "pictures of the ids")
            continue
        found.places[path] = Place(split, key, name)
        if name.endswith("Ids"):
            found.kinds[name] = Kind("ids", 255 if "Train" in name else None if is_own else 0)
        elif layouts.is_picture(path) and not name.endswith("_color"):
            found.kinds[name] = Kind("depth" if folder == "disparity" else "image")
    found.class_field = "gtFine_labelIds" if "gtFine_labelIds" in names else "gtCoarse_labelIds"
    found.class_names = tuple(_CITYSCAPES_CLASSES.split(","))
    return found


_SEGNET = re.compile(r"(.*/)?(train|val|test)annot/(0001TP|0006R0|0016E5|Seq05VD)_[^/]+")
_SEGNET_CLASSES = (
    "Sky,Building,Pole,Road,Pavement,Tree,SignSymbol,Fence,Car,Pedestrian,Bicyclist,Void"
)


def describe_segnet(placed: Placed) -> None:
    """SegNet's copy of CamVid is paired as usual, but has no table to say that 11 is void."""
    masks = [path for path, place in placed.places.items() if place.field == "annot"]
    if masks and all(map(_SEGNET.fullmatch, masks)):
        placed.class_field, placed.class_names = "annot", tuple(_SEGNET_CLASSES.split(","))


_MVTEC = re.compile(r"(?:([^/]+)/)?(train|test|ground_truth)/([^/]+)/([^/]+)")


def _mvtec(files: Files, paths: Paths, asked: bool) -> Placed | None:
    pictures = {inner: path for inner, path in paths.items() if layouts.is_picture(path)}
    matches = {path: m for inner, path in pictures.items() if (m := _MVTEC.fullmatch(inner))}
    folders = {match.group(2, 3) for match in matches.values()}
    has_masks = any(match[2] == "ground_truth" for match in matches.values())
    if not asked and not (has_masks and ("train", "good") in folders):
        return None
    found = Placed(blank="good")
    for path, match in matches.items():
        category, folder, defect, name = match.groups()
        key = "/".join(filter(None, (category, defect, layouts.split_extension(name)[0])))
        if folder == "ground_truth":
            found.places[path] = Place("test", key.removesuffix("_mask"), "mask", defect)
        else:
            found.places[path] = Place(folder, key, "image", defect)
    return found


_DRIVE = re.compile(r"(?:([^/]+)/)?(images|1st_manual|2nd_manual|mask)/(\d+)_[^/]+")


def _drive(files: Files, paths: Paths, asked: bool) -> Placed | None:
    matches = {path: match for inner, path in paths.items() if (match := _DRIVE.fullmatch(inner))}
    if not asked and not any(match[2] == "1st_manual" for match in matches.values()):
        return None
    found = Placed(kinds=dict.fromkeys(("1st_manual", "2nd_manual", "field_of_view"), Kind("ids")))
    for path, match in matches.items():
        name = "field_of_view" if match[2] == "mask" else match[2]  # It is not the vessels' mask.
        found.places[path] = Place(match[1] or "", match[3], name)
    return found


def _splits_by_key(lists: Mapping[str, Collection[str]], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for split, keys in lists.items():
        for key in keys:
            if found.setdefault(key, split) != split:
                raise DataError(
                    f"{where}: {key!r} is in both splits {found[key]} and {split}. Remove it from "
                    "one, or leave a list out with --ignore."
                )
    return found


def _voc_lists(files: Files, paths: Paths) -> dict[str, list[str]]:
    for pattern in (r"ImageSets/Segmentation/([^/]+)\.txt", r"ImageSets/Main/([^/_]+)\.txt"):
        named = {m[1]: path for inner, path in paths.items() if (m := re.fullmatch(pattern, inner))}
        if named:
            if {"train", "val"} <= named.keys():
                named.pop("trainval", None)
            lines = {split: files.parse(path, read_lines) for split, path in named.items()}
            return {split: [n.strip('"') for n in names if n] for split, names in lines.items()}
    return {}


def _voc(files: Files, paths: Paths, asked: bool) -> Placed | None:
    tops = {inner.partition("/")[0] for inner in paths}
    has_lists = any(re.match("ImageSets/(Segmentation|Main)/", inner) for inner in paths)
    is_export = bool(tops & {"SegmentationClass", "SegmentationClassPNG", "SegmentationObject"})
    second = {inner.split("/")[1] for inner in paths if inner.count("/") > 1}
    if not asked and not has_lists and (not is_export or any(map(split_folders.is_split, second))):
        return None
    found, lists = Placed(class_field="SegmentationClass"), _voc_lists(files, paths)
    splits = _splits_by_key(lists, str(files.root))
    for inner, path in paths.items():
        folder, _, key = layouts.split_extension(inner)[0].partition("/")
        name = folder.removesuffix("PNG")  # Older labelme has arrays in the folder without that.
        is_copy = folder.endswith(("Npy", "Visualization")) or f"{folder}PNG" in tops
        if is_copy and folder.startswith("Segmentation"):
            found.leave_out(path, "copies and pictures of the masks")
        elif folder == "ImageSets" or not key or layouts.is_about_the_folder(path):
            continue
        elif not lists or key in splits:
            found.places[path] = Place(splits.get(key, ""), key, name)
        elif not name.startswith("Segmentation"):
            found.leave_out(path, "in no list of ImageSets")
    keys = {place.key for place in found.places.values()}
    if absent := [key for key in splits if key not in keys]:
        raise DataError(
            f"{files.root} has no file of {absent[0]!r}, which ImageSets lists for the split "
            f"{splits[absent[0]]}. Restore it, or remove it from the list."
        )
    return found


def _longest_end(path: str, known: Collection[str]) -> str | None:
    """A YAML file may give paths from anywhere, as they were on another machine."""
    parts = path.replace("\\", "/").strip("/").split("/")
    return next((end for n in range(len(parts)) if (end := "/".join(parts[n:])) in known), None)


def _yolo_splits(
    files: Files, paths: Paths, pictures: Collection[str], settings: dict[str, Any], folders: bool
) -> dict[str, str]:
    """Each picture's split by the YAML file's lists and, with `folders`, by its folders."""
    lists: dict[str, list[str]] = {}
    taken, parents = set(), {inner.rpartition("/")[0] for inner in pictures}
    parents |= {parent.rsplit("/", n)[0] for parent in parents for n in range(1, 4)}
    for split in ("train", "val", "test"):
        given = settings.get(split) or []
        for entry in map(str, given if isinstance(given, list) else [given]):
            if entry in taken:  # Small datasets name their one folder for both train and val.
                continue
            taken.add(entry)
            if entry.endswith(".txt") and (listing := _longest_end(entry, paths)):
                lines = files.parse(paths[listing], read_lines)
                named = [end for line in lines if (end := _longest_end(line, pictures))]
                lists.setdefault(split, []).extend(named)
            elif folders and (folder := _longest_end(entry, parents)):
                lists.setdefault(split, []).extend(
                    p for p in pictures if p.startswith(f"{folder}/")
                )
    return _splits_by_key(lists, str(files.root))


def _yolo_key(inner: str, folder: str) -> str:
    """Without its extension, and without its last folder of this name."""
    parts = layouts.split_extension(inner)[0].split("/")
    if at := [n for n, part in enumerate(parts[:-1]) if part.lower() == folder]:
        del parts[at[-1]]
    return "/".join(parts)


def _yolo(files: Files, paths: Paths, asked: bool) -> Placed | None:
    pictures = {inner: _yolo_key(inner, "images") for inner in paths if layouts.is_picture(inner)}
    texts = {
        inner: _yolo_key(inner, "labels")
        for inner in paths
        if inner.lower().endswith(".txt") and not layouts.is_about_the_folder(inner)
    }
    in_folder = [inner for inner in texts if "labels" in inner.lower().split("/")]
    if not asked and not (in_folder and pictures):
        return None
    top = (path for inner, path in paths.items() if re.fullmatch(r"(?i)[^/]+\.ya?ml", inner))
    read = {path: yolo.read_settings(files, path) for path in top}
    path, settings = next(((p, s) for p, s in read.items() if "names" in s), ("", {}))
    if not asked and not settings:
        looks = (yolo.looks_like_labels(files, paths[inner]) for inner in in_folder)
        if not next((one for one in looks if one is not None), False):
            return None
        raise ChoiceError(
            f"{files.where(paths[in_folder[0]])} and the other labels may be YOLO's polygons, but "
            "there is no YAML file with their `names`.",
            [Reading("--layout yolo", KNOWN["yolo"][0]), Reading("--layout paired", "just text")],
        )
    found = Placed(polygons="labels")
    if settings:
        found.class_names = tuple(yolo.class_names(settings, files.where(path)))
    by_folder = split_folders.depth_of(list(pictures.values())) == 0
    listed = _yolo_splits(files, paths, pictures, settings, not by_folder)
    by_key = {pictures[inner]: split for inner, split in listed.items()}
    keys, in_labels = set(pictures.values()), set(in_folder)
    labels = {inner: key for inner, key in texts.items() if key in keys or inner in in_labels}
    for name, own in (("images", pictures), ("labels", labels)):
        for inner, key in own.items():
            if key in by_key:
                found.places[paths[inner]] = Place(by_key[key], key, name)
            elif not by_key and (place := split_folders.take_out(key, 0 if by_folder else None)):
                found.places[paths[inner]] = Place(*place, name)
    return found


# Each layout's meaning, and a function that places the files if the layout is asked for or fits.
KNOWN: dict[str, tuple[str, Callable[[Files, Paths, bool], Placed | None]]] = {
    "cityscapes": ("leftImg8bit and gtFine, each with a folder per split", _cityscapes),
    "mvtec": ("MVTec AD's train, test and ground_truth, each with a folder per defect", _mvtec),
    "drive": ("DRIVE's images and 1st_manual, paired by their numbers", _drive),
    "voc": ("Pascal VOC's folders, as CVAT and labelme export them", _voc),
    "yolo": ("pictures with YOLO's polygons, which are drawn as masks", _yolo),
}
