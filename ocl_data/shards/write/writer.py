"""Writes one shard, or one index, and describes what it wrote."""

import logging
import shutil
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from ocl_data.errors import DataError, suggest
from ocl_data.shards.codecs import Blob, Codec, codec_of, parse_layout
from ocl_data.shards.index import Index, Member, Row, checksum
from ocl_data.shards.manifest import Layer, Shard, Stored, index_name
from ocl_data.shards.naming import naming_of_index
from ocl_data.shards.write.encoding import Encoded
from ocl_data.shards.write.index_writer import IndexWriter
from ocl_data.storage import urls
from ocl_data.storage.on_disk import Data, OnDisk, as_stream, blocks
from ocl_data.types import Kind

log = logging.getLogger(__name__)
_BLOCK = 512
_SMALL = 256


class Publisher(Protocol):
    """Makes a file appear whole: a `Store`, or a `TurnClaim` if other writers may use the name."""

    def publishing(self, url: str) -> AbstractContextManager[Path]: ...


def write_shard(
    store: Publisher,
    folder: str,
    path: str,
    samples: Iterable[Encoded],
    metadata_fields: Collection[str] | None,
) -> tuple[Shard, list[Row]]:
    """Publish a tar at `folder/path`. Its bytes depend on the samples alone."""
    from webdataset import TarWriter  # Imports torch.

    rows = []
    with store.publishing(urls.join(folder, path)) as local:
        options = {"encoder": False, "keep_meta": True, "mtime": 0, "compress": False}
        with local.open("wb", 1 << 20) as file, TarWriter(file, **options) as tar:
            for sample in samples:
                members = [
                    index_entry(blob, _write_files(tar, sample.key, blob), metadata_fields)
                    for blob in sample.blobs
                ]
                rows.append(Row(sample.key, members, sample.origin, sample.inputs))
        return Shard(path, local.stat().st_size, file_checksum(local), len(rows)), rows


def _write_files(tar: Any, key: str, blob: Blob) -> list[int]:
    """Write a member's files, and return where the bytes of each begin in the tar."""
    offsets = []
    for name, data in blob.files():
        if isinstance(data, OnDisk):  # `TarWriter` takes only bytes. This is the header it writes.
            header = tarfile.TarInfo(f"{key}.{name}")
            header.size, header.mode = len(data), tar.mode
            header.uname, header.gname = tar.user, tar.group
            tar.tarstream.addfile(header, as_stream(data))
        else:
            tar.write({"__key__": key, name: data})
        tar.tarstream.members.clear()
        offsets.append(tar.tarstream.offset - len(data) - -len(data) % _BLOCK)
    return offsets


def index_entry(blob: Blob, offsets: list[int], metadata_fields: Collection[str] | None) -> Member:
    """The index entry of a member whose files begin at `offsets` in the tar.

    It holds a copy of the member if that is one of the `metadata_fields` or, without those, small.
    """
    codec, data = codec_of(blob.name), blob.data
    data = data if isinstance(data, OnDisk) else memoryview(data)
    places = offsets if codec.file_per_frame else [offsets[0] + start for start, _ in blob.frames]
    frames = [
        (place, size, _checksum(data, start, size))
        for place, (start, size) in zip(places, blob.frames, strict=True)
    ]
    copied = len(data) <= _SMALL if metadata_fields is None else codec.field in metadata_fields
    inline = blob.setup if frames else bytes(data[:]) if copied else b""
    whole = _checksum(data, 0, len(data))
    return Member(blob.name, offsets[0], len(data), whole, blob.layout, frames, inline, blob.runs)


def _checksum(data: Data, start: int, size: int) -> int:
    if not isinstance(data, OnDisk):
        return checksum(data[start : start + size])
    digest = xxhash.xxh3_64()
    for block in blocks(data, start, start + size):
        digest.update(block)
    return digest.intdigest()


def file_checksum(path: str | Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_layer(
    store: Publisher,
    folder: str,
    prefix: str,
    shards: Sequence[Shard],
    pieces: Iterable[tuple[Index, int, int]],
    *,
    unique_keys: bool = True,
    kinds: Mapping[str, str | Kind] | None = None,
    **described: Any,
) -> Layer:
    """Join row ranges of indexes, and publish them at `folder/<prefix>index-<checksum>.npz`."""
    with tempfile.TemporaryDirectory(prefix="ocl_data-") as scratch:
        local = Path(scratch, "index.npz")
        with IndexWriter() as writer:
            for piece in pieces:
                writer.add(*piece)
            writer.save(local)
        index, digest = Index.open(str(local)), file_checksum(local)
        if unique_keys:
            _refuse_repeated_keys(index, folder)
        stored = Stored(prefix + index_name(digest), local.stat().st_size, digest)
        with store.publishing(urls.join(folder, stored.path)) as target:
            shutil.copyfile(local, target)
        fields = summarise_fields(index)
        declared = {name: str(Kind.parse(k)) for name, k in (kinds or {}).items() if name in fields}
        return Layer(stored, list(shards), fields, kinds=declared, **described)


def warn_of_unknown_fields(layer: Layer, where: str, **options: Collection[str] | None) -> None:
    """Warn of each name in an option, such as `frame_fields`, that no sample has as a field."""
    for option, names in options.items() if layer.fields else ():
        for name in sorted(set(names or ()) - set(layer.fields)):
            log.warning(
                "%s: `%s` names %r, but the fields are %s, so the name has no effect.%s",
                *(where, option, name, list(layer.fields), suggest(name, layer.fields)),
            )


def _refuse_repeated_keys(index: Index, folder: str) -> None:
    hashes = index.arrays["lookup_hashes"]
    for row in index.arrays["lookup_rows"][1:][hashes[1:] == hashes[:-1]]:
        key = index.text("keys", row)
        if len(rows := index.find(key)) > 1:
            raise DataError(
                f"{urls.redact(folder)}: samples {rows[0]} and {rows[1]} both have the key "
                f"{key!r}. Give each sample a key of its own."
            )


def summarise_fields(index: Index) -> dict[str, dict[str, Any]]:
    """Per field: its members, sample count, bytes, dtype and shape (None where axes vary)."""
    fields: dict[str, dict[str, Any]] = {}
    layouts: dict[str, list[tuple[str, tuple[int, ...]]]] = {}
    members, naming = index.arrays["members"], naming_of_index(index)
    codecs = naming.unasked()
    has_frames, has_inline = (
        np.diff(index.arrays[f"{n}_starts"]) > 0 for n in ("frames", "inline")
    )
    for number, name in enumerate(index.names):
        field, chosen = codecs[name].field, members["name"] == number
        entry = fields.setdefault(field, {"members": [], "samples": 0, "bytes": 0})
        entry["members"] = sorted([*entry["members"], name])
        entry |= {"packets": True} if name in naming.videos else {}
        if name.endswith(".npy") and (has_frames & has_inline & chosen).any():
            entry["blocks"] = True
        entry["samples"] += int(chosen.sum())
        entry["bytes"] += int(members["size"][chosen].sum())
        used = (index.text("layouts", layout) for layout in np.unique(members["layout"][chosen]))
        if type(codecs[name]) is not Codec:  # Bytes have no shape, whatever they would decode to.
            layouts.setdefault(field, []).extend(map(parse_layout, filter(None, used)))
        if name in naming.videos:  # A damaged one has no frames.
            layouts[field] = [layout for layout in layouts[field] if layout[1][0]]
    for field, found in layouts.items():
        if found:
            fields[field]["dtype"] = "|".join(sorted({_dtype_name(kind) for kind, _ in found}))
            fields[field]["shape"] = common_shape([shape for _, shape in found])
    return dict(sorted(fields.items()))


def _dtype_name(code: str) -> str:
    """Texts go without their width, which differs from sample to sample."""
    dtype = np.dtype(code)
    return {"U": "str", "S": "bytes"}.get(dtype.kind, dtype.name)


def common_shape(shapes: Sequence[Sequence[int | None]]) -> list[int | None] | None:
    """The shape that all share, with None on axes that differ. None if the ranks differ."""
    if len(set(map(len, shapes))) != 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
