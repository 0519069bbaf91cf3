"""Indexes tars that other programs wrote."""

import contextlib
import json
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash
from msgspec.structs import replace

from ocl_data.errors import ConfigError, ConflictError, DataError, StorageError
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import manifest, tars
from ocl_data.shards.codecs import decoder_of
from ocl_data.shards.codecs.base import Blob, join_frames
from ocl_data.shards.index import Index, Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Manifest, Shard
from ocl_data.shards.write import writer
from ocl_data.shards.write.kinds import carried_kinds
from ocl_data.shards.write.turn import Turn
from ocl_data.storage import Store, local, urls

log = logging.getLogger(__name__)
_SCAN = 3  # Raise it when a scan finds more than before, so that cached indexes are made again.


def blob_of(name: str, entries: Sequence[tars.Entry]) -> Blob:
    """A member of a tar, unchanged. If it is damaged, only decoding it raises an error."""
    codec, files = decoder_of(name), [entry.data for entry in entries]
    blob = Blob(name, files[0])
    with contextlib.suppress(Exception):
        blob = codec.describe(files[0])
    return join_frames(name, files, blob.layout) if codec.file_per_frame else blob


def _row(key: str, entries: list[tars.Entry]) -> Row:
    found = ((blob_of(n, e), [f.offset for f in e]) for n, e in tars.group_frames(entries).items())
    return Row(key, [writer.index_entry(blob, offsets, None) for blob, offsets in found])


def _scan(store: Store, url: str, limits: Limits) -> tuple[Shard, Index]:
    with store.open(url) as stream:
        if tars.is_compressed(stream.peek(8)):  # type: ignore[attr-defined]
            raise DataError(
                f"{urls.redact(url)} is compressed, so its members have no addresses. Unpack it "
                "to a plain tar, or repack it with `ocl-data convert webdataset`."
            )
        walk = tars.Walk(url, stream, limits)
        rows = [_row(key, entries) for key, entries in walk]
    shard = Shard(urls.name(url), walk.file.position, walk.file.digest.hexdigest(), len(rows))
    return shard, Index.from_rows(rows)


def index_prefix(turn: Turn) -> str:
    """A writer that lost its turn may be about to delete an index of the usual name: avoid it."""
    doomed = any(path.startswith("index-") for path in turn.doomed)
    return f"changes/{uuid.uuid4().hex[:12]}-" if doomed else ""


def _index(
    store: Store, files: Sequence[str], limits: Limits, folder: str, turn: Turn | None = None
) -> Manifest:
    shards: list[Shard] = []

    def pieces() -> Iterator[tuple[Index, int, int]]:
        with progress_bar("Indexing shards", len(files)) as advance:
            for url in files:
                shard, index = _scan(store, url, limits)
                shards.append(shard)
                yield index, 0, len(index)
                advance(1)

    prefix = index_prefix(turn) if turn else ""
    publisher: writer.Publisher = turn.claim if turn else store
    base = writer.write_layer(publisher, folder, prefix, shards, pieces(), unique_keys=False)
    return Manifest(base, {"indexed": list(map(urls.name, files))}, change="indexed")


def index_in_cache(store: Store, files: Sequence[str], limits: Limits) -> tuple[str, Manifest]:
    """The cache folder with the index of some local tars, scanning them if they have changed."""
    stamps: list[Any] = [_SCAN, *((url, *store.stat(url)) for url in files)]
    name = xxhash.xxh3_128_hexdigest(json.dumps(stamps).encode())
    folder = store.cache_dir / "indexes" / name
    try:
        local.private_folder(store.cache_dir, "indexes", name)
    except OSError as error:
        raise StorageError(
            f"Cannot keep an index in {folder} ({error}). Set OCL_DATA_CACHE or `cache_dir` to a "
            "folder that you can write to."
        ) from None
    with local.locked(folder):  # One rank scans and the others wait.
        with contextlib.suppress(DataError, FileNotFoundError):
            found = manifest.load(store, str(folder))
            index = found.base.index if found else None
            if found and index and writer.file_checksum(folder / index.path) == index.checksum:
                return str(folder), found
        log.info("Indexing %d shards, once, into %s", len(files), folder)
        made = _index(store, files, limits, str(folder))
        store.write(str(folder / manifest.NAME), manifest.dump(made))
        return str(folder), made


def _replaceable(store: Store, folder: str) -> Manifest | None:
    """The folder's manifest, if it has one. Raises if a new index would lose something."""
    old, present = None, store.sizes(folder)
    with contextlib.suppress(DataError):
        old = manifest.load(store, folder)
    if old is not None and not old.is_scanned:
        raise ConfigError(
            f"{urls.redact(folder)} already has an index that records more than a scan would "
            "find. Check it with `ocl-data verify`."
        )
    if old is None and (last := max(map(manifest.version_of, present), default=0)) > 1:
        raise DataError(
            f"{urls.redact(folder)} has changes that a new index would discard, and its manifest "
            f"is missing or damaged. Copy {manifest.version_path(last)} to {manifest.NAME}."
        )
    if old is None and manifest.STARTED in present:
        raise ConflictError(
            f"{urls.redact(folder)} is being written, or that was stopped. Wait for its "
            f"conversion or run it again. To index the shards as they are, delete "
            f"{manifest.STARTED} first."
        )
    return old


def index_in_place(store: Store, folder: str, files: Sequence[str], limits: Limits) -> Manifest:
    """Write an index and a manifest beside tars, which stay untouched."""
    _replaceable(store, folder)  # Fail before taking the turn from another writer.
    with Turn(store, folder, replace_damaged=True) as turn:
        if old := _replaceable(store, folder):  # Keep the tars that the old index covered.
            earlier = (urls.join(folder, name) for name in old.names if name in turn.files)
            files = list(dict.fromkeys([*earlier, *files]))
        made = _index(store, files, limits, folder, turn)
        if old:
            kinds = carried_kinds(old.base, made.base.fields)
            made = replace(made, base=replace(made.base, kinds=kinds))
        made = turn.commit(made)
        with contextlib.suppress(OSError, ConflictError):  # Else `compact` deletes it.
            turn.discard([old.base.index.path] if old else [])
    return made
