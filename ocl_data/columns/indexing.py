"""`ocl-data index`: adds tars, packet tables and kinds to a split's index, and writes no tar."""

import contextlib
import functools
import logging
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ocl_data.columns.change import Change, Written, open_for_change
from ocl_data.convert.executors import Executor
from ocl_data.convert.formats.frame_members import SOURCE_FRAME, as_converted
from ocl_data.errors import ConfigError, ConflictError, DataError, NotFoundError, suggest
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards import manifest
from ocl_data.shards.codecs import Blob, video_codec
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.shards.index import Index, Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.write import scan, writer
from ocl_data.shards.write.kinds import carried_kinds, check_rows, declare_kinds
from ocl_data.shards.write.turn import Turn
from ocl_data.storage import File, RangeReader, Store, urls
from ocl_data.types import Kind
from ocl_data.video.indexing import damaged

log = logging.getLogger(__name__)


def _with_tables(
    store: Store, file: File, rows: list[Row], videos: Mapping[str, VideoFile]
) -> tuple[list[Row], list[str]]:
    """The rows of one shard, and what is wrong with each of its damaged videos."""
    ranges, problems = RangeReader(store), []
    for row in rows:
        for number, member in enumerate(row.members):
            if (codec := videos.get(member.name)) is None or member.frames:
                continue
            kept = [one for one in row.members if one.name.startswith(f"{SOURCE_FRAME}.")]
            [sample] = read_stored(ranges, file, [Row(row.key, [member, *kept])])
            data = sample.blobs[0].data
            try:
                blob: Blob = as_converted(codec.describe(data), sample.blobs[1:])
            except DataError as error:
                problems.append(f"{urls.redact(file.url)}, sample {row.key!r}: {error}")
                blob = codec.with_table(data, damaged(str(error)))
            row.members[number] = writer.index_entry(blob, [member.offset], ())
    return rows, problems


def _fields(table: Table) -> set[str]:
    return {codec.field for codec in map(video_codec, table.indexes[""].names) if codec}


def _videos(table: Table, fields: Collection[str] | None) -> dict[str, VideoFile]:
    """The members of the base that may be videos and have no tables. A GIF must be named."""
    naming = table.naming([""])
    found = [codec for codec in map(video_codec, naming.names) if codec]
    if unknown := sorted(set(fields or ()) - (known := _fields(table))):
        raise ConfigError(
            f"{urls.redact(table.folder)} has no video files in a field {unknown[0]!r}, only in "
            f"{sorted(known)}.{suggest(unknown[0], known)}"
        )
    if fields is None:
        found = [codec for codec in found if not codec.name.lower().endswith("gif")]
    asked = (codec for codec in found if fields is None or codec.field in fields)
    return {codec.name: codec for codec in asked if codec.name not in naming.videos}


def _add_tables(
    store: Store,
    table: Table,
    videos: Mapping[str, VideoFile],
    executor: Executor,
    earlier: Table | None,
) -> None:
    """The tables of `earlier`, an index that was just replaced, are kept where shards are equal."""
    folder, found, base, problems = table.folder, table.manifest, table.manifest.base, list[str]()
    known = {s.checksum: n for n, s in enumerate(earlier.manifest.base.shards)} if earlier else {}

    def tasks() -> Iterator[functools.partial[tuple[list[Row], list[str]]]]:
        for number, file in enumerate(table.files[""]):
            same = known.get(file.checksum)
            rows = table.rows("", number) if same is None else (earlier or table).rows("", same)
            yield functools.partial(_with_tables, store, file, rows, videos)

    def shards() -> Generator[Written, None, None]:
        with progress_bar("Indexing videos", found.samples) as advance:
            for number, (rows, bad) in enumerate(executor.run(tasks())):
                problems.extend(bad)
                advance(len(rows))
                yield base.shards[number], rows

    if found.is_as_written:  # It stays so, and can still be indexed or converted again.
        with Turn(store, folder) as turn:
            if turn.newest != found:
                raise manifest.conflict(folder)
            pieces = ((Index.from_rows(rows), 0, len(rows)) for _, rows in shards())
            place = turn.claim, folder, scan.index_prefix(turn)
            made = writer.write_layer(*place, base.shards, pieces, unique_keys=False)
            kinds = carried_kinds(base, made.fields)
            made = replace(base, index=made.index, fields=made.fields, kinds=kinds)
            turn.commit(replace(found, base=made))
            with contextlib.suppress(OSError, ConflictError):  # Else `compact` deletes it.
                turn.discard({base.index.path} - {made.index.path})
    else:
        with Change(store, table) as change, contextlib.closing(shards()) as written:
            change.replace("", range(len(base.shards)), lambda _: next(written))
            change.commit("index videos")
            made = change.layers[""]
    if made.video_members:  # If no file is a video, as with sound in `.mp4`, nothing is damaged.
        _report(problems)


def _report(problems: Sequence[str]) -> None:
    for problem in problems:
        log.warning("%s. Reading it is an error, which on_error='skip' skips.", problem)


def _append_tars(store: Store, table: Table, tars: Sequence[str]) -> None:
    """Add tars to a split that has columns or updates. Their rows of the columns are stale."""
    found, problems = table.manifest, list[str]()
    late = Table(store, *scan.index_in_cache(store, tars, Limits()), tars)
    videos = _videos(late, _fields(late).intersection(found.base.video_members.values()))
    first = len(found.base.shards)

    def make(number: int) -> Written:
        at = number - first
        rows, bad = _with_tables(store, late.files[""][at], late.rows("", at), videos)
        problems.extend(bad)
        check_rows(found.base.kinds, rows, urls.redact(tars[at]))
        return late.manifest.base.shards[at], rows

    with Change(store, table) as change:
        change.replace("", range(first, first + len(tars)), make)
        change.source = found.source | {"indexed": [*found.names, *map(urls.name, tars)]}
        change.commit(f"index {len(tars)} more tar(s)")
    _report(problems)


def _scan(
    store: Store,
    folder: str,
    files: Sequence[str],
    executor: Executor,
    fields: Collection[str] | None,
    earlier: Table | None,
) -> None:
    scan.index_in_place(store, folder, files, Limits())
    table = open_for_change(store, folder)
    kept = earlier.manifest.base.video_members.values() if earlier else ()
    if videos := _videos(table, fields) | _videos(table, _fields(table).intersection(kept)):
        _add_tables(store, table, videos, executor, earlier)


def index_split(
    store: Store,
    folder: str,
    files: Sequence[str],
    executor: Executor,
    fields: Collection[str] | None,
    kinds: Mapping[str, Kind],
) -> Manifest:
    """Index what is missing of the tars in `files` and of the videos in `fields`; record `kinds`.

    Where only kinds are new, no tar is read. Otherwise another program's tars are scanned again,
    as they may have changed, unless the split has columns or updates.
    """
    earlier = None
    with contextlib.suppress(DataError, NotFoundError):  # A scan replaces a damaged index.
        earlier = open_for_change(store, folder)
    if earlier is None:
        _scan(store, folder, files, executor, fields, None)
        return declare_kinds(store, folder, kinds)
    found = earlier.manifest
    known = set(found.names)
    late = [url for url in files if "indexed" in found.source and urls.name(url) not in known]
    has_new_kinds = not kinds.items() <= found.kinds.items()
    if kinds and fields is None and not late and (has_new_kinds or not found.is_scanned):
        return declare_kinds(store, folder, kinds)
    if found.is_scanned:
        _scan(store, folder, files, executor, fields, earlier)
        return declare_kinds(store, folder, manifest.require(store, folder).kinds | dict(kinds))
    if late:
        _append_tars(store, earlier, late)
        earlier = open_for_change(store, folder)
    if videos := _videos(earlier, fields):
        _add_tables(store, earlier, videos, executor, None)
    elif not (late or kinds):
        raise ConfigError(
            f"{urls.redact(folder)} already has an index that records more than a scan would "
            "find. Check it with `ocl-data verify`."
        )
    return declare_kinds(store, folder, kinds)
