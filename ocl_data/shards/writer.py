"""Writes one shard, or one index, and describes what it wrote."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import xxhash

from ocl_data.errors import DataError, suggest
from ocl_data.shards import codecs
from ocl_data.shards.encoding import Blob, Encoded
from ocl_data.shards.index import Index, Member, Row, checksum
from ocl_data.shards.index_writer import IndexWriter
from ocl_data.shards.manifest import Layer, Shard, Stored, index_name
from ocl_data.storage import urls

log = logging.getLogger(__name__)
_BLOCK = 512
_SMALL_METADATA = 256


class Publisher(Protocol):
    """A `Store` for a name that only this writer uses, and a `Claim` for a shared one."""

    def publishing(self, url: str) -> AbstractContextManager[Path]: ...


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.digest = xxhash.xxh3_128()

    def write(self, data: bytes) -> None:
        self.digest.update(data)
        self.file.write(data)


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
    with store.publishing(urls.join(folder, path)) as local, local.open("wb", 1 << 20) as file:
        out = _Hashing(file)
        with TarWriter(out, encoder=False, keep_meta=True, mtime=0, compress=False) as tar:
            for sample in samples:
                members = [_write_member(tar, sample.key, blob) for blob in sample.blobs]
                for member, blob in zip(members, sample.blobs, strict=True):
                    if is_metadata(blob, metadata_fields):
                        member.inline = blob.data
                rows.append(Row(sample.key, members, sample.origin, sample.inputs))
        size = file.tell()
    return Shard(path, size, out.digest.hexdigest(), len(rows)), rows


def is_metadata(blob: Blob, metadata_fields: Collection[str] | None) -> bool:
    """Whether the index keeps a copy. Unless the fields are named, it does of small members."""
    if blob.frame_sizes:
        return False
    if metadata_fields is None:
        return len(blob.data) <= _SMALL_METADATA
    return codecs.codec_of(blob.name).field in metadata_fields


def _write_member(tar: Any, key: str, blob: Blob) -> Member:
    def put(name: str, data: bytes) -> int:
        tar.write({"__key__": key, name: data})
        return int(tar.tarstream.offset) - len(data) - -len(data) % _BLOCK

    if codecs.FRAME not in blob.name:
        return describe(blob, put(blob.name, blob.data))
    member = describe(blob, 0)
    for number, (start, size, digest) in enumerate(member.frames):
        name = blob.name.replace(codecs.FRAME, f".{number:06d}.")
        member.frames[number] = put(name, blob.data[start : start + size]), size, digest
    member.offset = member.frames[0][0]
    return member


def describe(blob: Blob, offset: int) -> Member:
    """The index entry of a member whose bytes begin at `offset` in its tar."""
    frames, data = [], memoryview(blob.data)
    start = len(data) - sum(blob.frame_sizes)
    for size in blob.frame_sizes:
        frames.append((offset + start, size, checksum(data[start : start + size])))
        start += size
    return Member(blob.name, offset, len(data), checksum(data), blob.layout, frames)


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
        return Layer(stored, list(shards), summarise_fields(index), **described)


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
    members = index.arrays["members"]
    for number, name in enumerate(index.names):
        field, chosen = codecs.codec_of(name).field, members["name"] == number
        entry = fields.setdefault(field, {"members": [], "samples": 0, "bytes": 0})
        entry["members"] = sorted([*entry["members"], name])
        entry["samples"] += int(chosen.sum())
        entry["bytes"] += int(members["size"][chosen].sum())
        used = (index.text("layouts", layout) for layout in np.unique(members["layout"][chosen]))
        layouts.setdefault(field, []).extend(map(codecs.parse_layout, filter(None, used)))
    for field, found in layouts.items():
        if found:
            fields[field]["dtype"] = "|".join(sorted({np.dtype(kind).name for kind, _ in found}))
            fields[field]["shape"] = common_shape([shape for _, shape in found])
    return dict(sorted(fields.items()))


def common_shape(shapes: Sequence[Sequence[int | None]]) -> list[int | None] | None:
    """The shape that all share, with None on axes that differ. None if the ranks differ."""
    if len(set(map(len, shapes))) != 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
