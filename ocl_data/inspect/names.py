"""The names of class ids, from a split's `labels`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ocl_data.shards.read.catalog import Catalog

Names = dict[str, dict[int, str]]  # By field, and then by id.
VOID = 255


def common_labels(all_labels: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The entries on which several splits agree. Any other would misname some samples."""
    first, *rest = all_labels or [{}]
    return {f: table for f, table in first.items() if all(r.get(f) == table for r in rest)}


def labels_of(catalog: Catalog) -> dict[str, Any]:
    return common_labels([table.manifest.source.get("labels", {}) for table in catalog.tables])


def class_names(labels: Mapping[str, Any]) -> Names:
    """`labels` by integer id, with the fields of VOC and COCO that share another field's names."""
    names: Names = {}
    for field, table in labels.items():
        if isinstance(table, Mapping):
            numbered = (pair for pair in table.items() if str(pair[0]).lstrip("-").isdecimal())
            names[field] = {int(number): str(name) for number, name in numbered}
        elif isinstance(table, list | tuple):
            names[field] = dict(enumerate(map(str, table)))
    shared: Names = {}
    if voc := names.get("labels"):
        shared = {"labels_no_difficult": voc, "objects.label": voc}
        shifted = {number + 1: name for number, name in voc.items()}
        shared["segmentation-class"] = {0: "background", **shifted, VOID: "void"}
    if coco := names.get("stuff_category", {}) | names.get("instance_category", {}):
        shifted = {number - 1: name for number, name in coco.items()}
        shared["stuffthings_mask"] = shifted | {VOID: "void"}
    return shared | names


def listed(ids: Iterable[int], names: Mapping[int, str]) -> str:
    """Such as `3 x person (1), dog (18)`."""
    return ", ".join(
        f"{count} x " * (count > 1) + (f"{names[n]} ({n})" if n in names else str(n))
        for n, count in Counter(ids).items()
    )
