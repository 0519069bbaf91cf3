"""What shards hold, read from their manifests and indexes alone."""

from typing import Any

from ocl_data.shards.codecs.ids import id_shape
from ocl_data.shards.read.catalog import Catalog
from ocl_data.shards.write.writer import common_shape
from ocl_data.storage import urls


def summarise(catalog: Catalog) -> dict[str, Any]:
    """Fields are described for whole splits, also where only some of their shards are named."""
    fields: dict[str, dict[str, Any]] = {}
    columns: dict[str, dict[str, Any]] = {}
    for table in catalog.tables:
        for name, layer in table.manifest.layers.items():
            for field, entry in layer.fields.items():
                if entry.get("shape") and catalog.naming.ids.intersection(entry["members"]):
                    entry = entry | {"shape": list(id_shape(entry["shape"]))}
                empty = {**entry, "samples": 0, "bytes": 0, "column": name or None}
                known = fields.setdefault(field, empty)
                known["samples"] += entry["samples"]
                known["bytes"] += entry["bytes"]
                if known.get("shape") and entry.get("shape"):
                    known["shape"] = common_shape([known["shape"], entry["shape"]])
            if name:
                column = columns.setdefault(name, {"stale": 0, "fields": list(layer.fields)})
                column["stale"] += int(table.indexes[name].arrays["stale"].sum())
                column |= {
                    "transform": layer.derived.get("transform"),
                    "reads": layer.derived["fields"],
                }
    folders = (
        urls.parent(t.files[""][0].url) if "indexed" in t.manifest.source else t.folder
        for t in catalog.tables
    )
    return {
        "location": urls.redact(", ".join(dict.fromkeys(folders))),
        "samples": len(catalog),
        "shards": len(catalog.shards),
        "bytes": sum(file.size for file in catalog.files),
        "fingerprint": catalog.fingerprint,
        "fields": fields,
        "columns": columns,
        "precomputed": _precomputed(catalog),
    }


def _precomputed(catalog: Catalog) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for table in catalog.tables:
        for name, layer in table.manifest.precomputed.items():
            column = found.setdefault(name, {"bytes": 0, "steps": layer.derived["precomputed"]})
            column["bytes"] += sum(shard.size for shard in layer.shards)
    return found
