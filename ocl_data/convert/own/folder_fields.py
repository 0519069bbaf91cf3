"""Says what each field of a user's folder holds, and how its files are read."""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ocl_data.convert.files import Files
from ocl_data.convert.formats import labelme, masks, pictures, tables
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.own import layouts
from ocl_data.convert.own.outlines import CLASSES, OBJECTS, Outlines
from ocl_data.convert.own.survey import FolderSurvey, SampleFiles
from ocl_data.convert.questions import ChoiceError, Reading
from ocl_data.convert.source import choose
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards.codecs import codec_of, npy
from ocl_data.types import Kind

_UNREADABLE = ("heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw")  # Cameras' own formats.


@dataclass
class FolderFields:
    """`paths` has the files of each field, and `labels` the names of its classes."""

    paths: dict[str, list[str]]
    kinds: dict[str, Kind] = field(default_factory=dict)
    readers: dict[str, MaskReader] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)
    outlines: Outlines | None = None
    tables: list[str] = field(default_factory=list)  # The files that gave the names.

    def of_kind(self, kind: str) -> list[str]:
        return [name for name, own in self.kinds.items() if own.name == kind]


def _header(files: Files, path: str) -> npy.Header:
    with pictures.decoding(files.where(path)):
        return npy.read_header(files.read(path), zipped=path.lower().endswith(".gz"))


def _has_size_of_picture(files: Files, sample: SampleFiles, shape: Sequence[int]) -> bool:
    """As a mask has, and a table of boxes has not."""
    if len(shape) < 2 or tuple(shape[2:]) not in ((), (1,)):
        return False
    picture = next(filter(layouts.is_picture, sample.paths.values()), None)
    size = pictures.read_picture(files, picture, "ignore").size if picture else ()
    return sorted(shape[:2]) == sorted(size)


def _masks_or(kind: str, name: str, problem: str) -> ChoiceError:
    other = Reading(f"--kind {shlex.quote(f'{name}={kind}')}", "no masks")
    return ChoiceError(
        f"{problem}, so the field {name!r} may hold masks.",
        [Reading(f"--masks {shlex.quote(name)}", "masks of ids"), other],
    )


def _refuse_masks_as_samples(files: Files, paths: Sequence[str]) -> None:
    """Asks about ill/xray/a.png and ill/lungs/a.png, if other classes have those folders too."""
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in paths:
        *above, folder, name = f"/{layouts.split_extension(path)[0]}".split("/")
        alike["/".join(above), name][folder] = path
    pairs = {above: own for (above, _), own in alike.items() if len(own) > 1}
    if len(pairs) < 2 or len({frozenset(own) for own in pairs.values()}) > 1:
        return
    own = next(iter(pairs.values()))
    if doubtful := [name for name in sorted(own) if masks.could_be_mask(files, own[name])]:
        one, other, *_ = own.values()
        readings = [Reading(f"--masks {shlex.quote(n)}", f"{n} holds masks") for n in doubtful]
        raise ChoiceError(
            f"{files.where(one)} and {other} have one name, so they may be a picture and its mask.",
            [*readings, Reading("--kind image=image", "each is a sample of its own")],
        )


def _kind_of(files: Files, sample: SampleFiles, name: str, is_video: bool) -> str | None:
    """By a conventional name, if the format and the header of the field's first file agree."""
    named, path = layouts.kind_by_name(name), sample.paths[name]
    if layouts.is_picture(path):
        return None if named == "text" else named
    if not path.lower().endswith(masks.ARRAYS):
        codec = codec_of(f"x.{layouts.split_extension(path)[1]}")
        return {"text": "text", "int": "label"}.get(codec.kind)
    header = _header(files, path)
    if named in ("image", "depth"):
        shape = header.shape[1:] if is_video else header.shape
        has_channels = len(shape) == 3 and shape[2] <= min(shape[:2])
        return named if has_channels or (named == "depth" and len(shape) == 2) else None
    signs = [named == "ids", header.dtype.kind in "biu"]
    if is_video or not any(signs) or not _has_size_of_picture(files, sample, header.shape):
        return None
    if not all(signs):
        raise _masks_or(
            "array", name, f"{files.where(path)} is {header.dtype} in its picture's size"
        )
    return named


def _mask_values(text: str | None, fields: Sequence[str]) -> dict[str, str]:
    """`HOW` is for all masks, and `FIELD=HOW` for one. Several are joined by semicolons."""
    entries = [entry.strip().rpartition("=") for entry in (text or "").split(";") if entry.strip()]
    if entries and not fields:
        raise ConfigError("--mask-values says how to read masks. Name their fields in --masks.")
    own = {choose([name], fields, "mask")[0]: how.strip() for name, _, how in entries if name}
    return {name: how for named, _, how in entries if not named for name in fields} | own


def _documents(found: FolderSurvey, names: Sequence[str]) -> list[str]:
    return [p for p in found.left_out["documents"] if layouts.file_name(p).lower() in names]


def _class_table(files: Files, paths: Sequence[str]) -> tables.ClassTable | None:
    found = {tables.read_classes(files, path): path for path in paths}
    if len(found) > 1:
        one, other, *_ = found.values()
        raise DataError(
            f"{files.where(one)} and {other} list different classes. Leave one out with --ignore."
        )
    return next(iter(found), None)


def _add_readers(
    fields: FolderFields,
    files: Files,
    found: FolderSurvey,
    declared: Mapping[str, Kind],
    exif: str | None,
    mask_values: str | None,
) -> None:
    names, placed = fields.of_kind("ids"), found.placed
    values = _mask_values(mask_values, names)
    class_field = placed.class_field or (names[0] if len(names) == 1 else "SegmentationClass")
    for name in names:
        given, table = values.get(name), None
        if name == class_field and given in (None, "ids"):
            fields.tables = _documents(found, list(tables.CLASS_TABLES))
            table = _class_table(files, fields.tables) or tables.ClassTable(placed.class_names)
        kind = declared.get(name)
        if kind is None and fields.kinds[name].void is not None:
            kind = fields.kinds[name]
        in_colour = table.background_first() if table else tables.ClassTable(())
        reader = MaskReader.of(
            files, fields.paths[name], exif, given, field=name, kind=kind, colours=in_colour.colours
        )
        fields.readers[name], fields.kinds[name] = reader, reader.kind
        if table and table.names:
            if reader.form == "colours" and not table.colours:
                continue  # Nothing says that these names go with VOC's colours.
            table = in_colour if reader.form == "colours" else table
            fields.labels[name] = list(table.names)
            if kind is None and table.void is not None:
                fields.kinds[name] = Kind("ids", table.void)


def _add_outlines(
    fields: FolderFields, files: Files, found: FolderSurvey, declared: Mapping[str, Kind]
) -> None:
    """Masks from YOLO's or labelme's polygons, unless the folder has fields of their names."""
    if name := found.placed.polygons:
        fields.tables = _documents(found, ["classes.txt"])
        table = _class_table(files, fields.tables)
        names = found.placed.class_names or (table.names if table else ())
        fields.outlines = Outlines.of_yolo(files, name, fields.paths.get(name, []), names)
    elif not {OBJECTS, CLASSES} & fields.paths.keys():
        for name, paths in fields.paths.items():
            is_labelme = False
            if name not in declared and paths[0].lower().endswith(".json"):
                with contextlib.suppress(DataError):  # Then it is checked as any JSON file is.
                    is_labelme = labelme.is_labelme(files, paths[0])
            if is_labelme:
                fields.tables = _documents(found, ["labels.txt"])
                table = _class_table(files, fields.tables)
                fields.outlines = Outlines.of_labelme(files, name, paths, table and table.names)
                break
    if outlines := fields.outlines:
        fields.kinds |= dict.fromkeys((OBJECTS, CLASSES), Kind("ids", outlines.void))
        fields.labels[CLASSES] = list(outlines.names)
        if not fields.of_kind("image"):
            fields.kinds["image"] = Kind("image")  # labelme's files hold their picture.


def read_fields(
    files: Files,
    found: FolderSurvey,
    declared: Mapping[str, Kind],
    masks_named: str | None,
    videos: Sequence[str],
    choices: Mapping[str, str],
) -> FolderFields:
    """What the user declared wins over the layout, and that over a conventional name."""
    fields, first = FolderFields({}), dict[str, SampleFiles]()
    for sample in found.samples:
        for name, path in sample.paths.items():
            fields.paths.setdefault(name, []).append(path)
            first.setdefault(name, sample)
    ids = choose(masks_named or "", sorted(fields.paths), "field")
    choose(videos, sorted(fields.paths), "field")
    if found.layout in ("classes", "frames") and not ids and "image" not in declared:
        _refuse_masks_as_samples(files, fields.paths.get("image", []))
    known = found.placed.kinds
    given = known | {name: Kind("ids", known.get(name, Kind()).void) for name in ids}
    given, unnamed = given | dict(declared), []
    for name, paths in fields.paths.items():
        if name in given:
            fields.kinds[name] = given[name]
        elif odd := [path for path in paths if layouts.split_extension(path)[1] in _UNREADABLE]:
            raise DataError(
                f"{files.where(odd[0])} is in a format that Pillow lacks. Save it as JPEG or PNG, "
                f"or pass `--kind {shlex.quote(f'{name}=array')}` to store such files as bytes."
            )
        elif kind := _kind_of(files, first[name], name, name in videos):
            fields.kinds[name] = Kind(kind)
        elif layouts.is_picture(paths[0]):
            unnamed.append(name)
    if len(unnamed) + len(fields.of_kind("image")) > 1:
        for name in unnamed:
            if masks.could_be_mask(files, path := fields.paths[name][0]):
                raise _masks_or("image", name, f"{files.where(path)} is grey or has few colours")
    fields.kinds |= dict.fromkeys(unnamed, Kind("image"))
    if len(shown := fields.of_kind("image")) == 1:
        for name in set(fields.of_kind("depth")) - declared.keys():
            fields.kinds[name] = Kind("depth", of=shown[0])
    if found.classes:
        if "label" in fields.paths:
            raise DataError(
                f"{fields.paths['label'][0]} would be the field `label` too. Rename it."
            )
        fields.kinds["label"], fields.labels["label"] = Kind("label"), found.classes
    _add_readers(fields, files, found, declared, choices.get("exif"), choices.get("mask_values"))
    _add_outlines(fields, files, found, declared)
    return fields
