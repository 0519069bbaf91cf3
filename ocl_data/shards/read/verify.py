"""Checks every byte of a location against its manifests and indexes."""

from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from ocl_data.errors import DataError, NotFoundError
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import tars
from ocl_data.shards.codecs import decoder_of, video_codec
from ocl_data.shards.codecs.image import ImageFile, SeveralFramesError
from ocl_data.shards.codecs.pickle import PickleRefusedError
from ocl_data.shards.index import checksum
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.locations import Finder
from ocl_data.shards.read.precomputed import has_files
from ocl_data.storage import File, Store, urls
from ocl_data.types import Location


class Verdict(NamedTuple):
    url: str
    problems: list[str]
    indexed: bool = True  # Without an index there are no checksums, and members are only decoded.


def _problems(store: Store, table: Table, layer: str, number: int, file: File) -> Iterator[str]:
    digest, size = xxhash.xxh3_128(), 0
    try:
        for data in store.chunks(file.url):
            digest.update(data)
            size += len(data)
    except NotFoundError:
        yield "is missing"
        return
    if digest.hexdigest() == file.checksum:
        if not layer and "indexed" in table.manifest.source:  # It may have been damaged before.
            yield from _foreign_problems(store, file.url)
        return
    yield f"has {size} bytes instead of {file.size}" if size != file.size else "fails its checksum"
    for row in table.rows(layer, number):
        for member in row.members:
            if any(
                checksum(store.read_range(file.url, offset, offset + size)) != expected
                for offset, size, expected in member.files()
            ):
                yield f"sample {row.key!r}: member {member.name!r} is damaged"


def _decode(name: str, data: bytes) -> None:
    codec, video = decoder_of(name), video_codec(name)
    if video is None or isinstance(codec, ImageFile):
        if not codec.runs_code:
            codec.decode(data, Limits())
    elif not name.lower().endswith("ts") or b"G" in (data[:1], data[4:5]):  # Else time stamps.
        try:
            video.describe(data)
        except DataError as error:
            if "holds no video" not in str(error):  # Sound alone, which is read as bytes.
                raise


def _foreign_problems(store: Store, url: str) -> Iterator[str]:
    try:
        for key, entries in tars.walk(store, url, Limits()):
            for name, _, data in entries:
                try:
                    _decode(name, data)
                except (SeveralFramesError, PickleRefusedError):
                    pass  # It can be read as bytes, or with `allow_pickle`.
                except Exception as error:
                    yield f"sample {key!r}: member {name!r} cannot be decoded: {error}"
    except (DataError, NotFoundError) as error:
        yield str(error)


def _table(store: Store, folder: str, found: Manifest) -> Table:
    """With the precomputed columns that a loader could use."""
    usable = [name for name, layer in found.precomputed.items() if has_files(store, folder, layer)]
    return Table(store, folder, found, precomputed=usable)


def verify(location: Location, store: Store) -> Iterator[Verdict]:
    """A verdict for each shard, those of columns included."""
    finder, tables = Finder(store), dict[str, Table]()
    shards = list(finder.find(location))
    with progress_bar("Verifying", len(shards)) as advance:
        for shard in shards:
            if isinstance(shard, str):
                yield Verdict(urls.redact(shard), list(_foreign_problems(store, shard)), False)
            elif found := finder.manifests[shard.folder]:
                table = tables.get(shard.folder) or _table(store, shard.folder, found)
                tables[shard.folder] = table
                for layer, files in table.files.items():
                    problems = _problems(store, table, layer, shard.number, files[shard.number])
                    yield Verdict(urls.redact(files[shard.number].url), list(problems))
            advance(1)
