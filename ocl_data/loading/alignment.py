"""Refuses chains that would pair stored features with a differently flipped or cropped image."""

from collections.abc import Sequence

from ocl_data.errors import ConfigError
from ocl_data.loading.chain import Step
from ocl_data.loading.traits import renames
from ocl_data.shards.catalog import field_of
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.reader import Reader
from ocl_data.transforms.basic import DuplicateFields, Filter, Map, SimpleTransform
from ocl_data.transforms.bucketing import Bucket
from ocl_data.transforms.counting import Balance
from ocl_data.transforms.slicing import Slicing


def check_alignment(reader: Reader, steps: Sequence[Step]) -> None:
    """Only steps that are known to leave pixels in place may touch the fields concerned."""
    read = {codec.field for codec in reader.selection.codecs.values()}
    for table in reader.catalog.tables:
        for name, column in table.manifest.columns.items():
            if image := column.derived.get("aligned_with"):
                features = _with_offspring(set(column.fields), table.manifest)
                if read & features:
                    tied = features | _with_offspring({image}, table.manifest)
                    _check(name, image, read & tied, steps)


def _with_offspring(fields: set[str], manifest: Manifest) -> set[str]:
    """With the arrays of two or more axes that were derived from them, such as resized copies."""
    found = set(fields)
    for column in manifest.columns.values():
        inputs = column.derived.get("fields") or manifest.base.fields
        if fields & set(map(field_of, inputs)):
            shapes = {name: entry.get("shape", ()) for name, entry in column.fields.items()}
            found |= {name for name, shape in shapes.items() if shape is None or len(shape) > 1}
    return found if found == fields else _with_offspring(found, manifest)


def _harmless(function: object) -> bool:
    return bool(getattr(function, "keeps_geometry", False))


def _check(column: str, image: str, tied: set[str], steps: Sequence[Step]) -> None:
    for step in steps:
        transform = step.transform
        moved = tied & set(transform.fields)
        if (mapping := renames(transform)) is not None:
            kept = tied - {*mapping, *mapping.values()}
            tied, moved = kept | {mapping[field] for field in tied if field in mapping}, set()
        elif isinstance(transform, DuplicateFields):
            tied, moved = tied | {t for s, t in transform.mapping.items() if s in tied}, set()
        elif isinstance(transform, Slicing):
            covered = {*transform.fields, *getattr(transform, "mirror", ())}
            moved = tied & covered if tied - covered else set()
        elif isinstance(transform, SimpleTransform):
            functions = transform.transforms
            moved = {f for f in moved if not _harmless(functions[f])}
        elif isinstance(transform, Filter | Bucket | Balance) or (
            isinstance(transform, Map) and _harmless(transform.transform)
        ):
            moved = set()
        if moved and len(tied) > 1:
            others = sorted(tied - moved) or "each other"
            raise ConfigError(
                f"The column {column!r} was computed for {image!r} as it is stored, and the {step} "
                f"may flip or crop {sorted(moved)} apart from {others}. Flip them "
                "together with `PickOrientation`, or do without the column. If the step leaves "
                "pixels in place, give its function the attribute keeps_geometry = True."
            )
