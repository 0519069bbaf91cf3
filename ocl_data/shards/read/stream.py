"""Reads shards that have no index, from front to back."""

import contextlib
import logging
import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import xxhash

from ocl_data.errors import OclDataError
from ocl_data.shards import tars
from ocl_data.shards.codecs import Blob, shape
from ocl_data.shards.codecs.ids import as_ids
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.catalog import missing_field
from ocl_data.shards.read.selection import Selection, select, stored_twice
from ocl_data.shards.read.stream_selection import StreamSelection
from ocl_data.storage import File, Store, urls
from ocl_data.storage.cache import Cache
from ocl_data.types import Kind, Sample

log = logging.getLogger(__name__)
_SURVEY_SAMPLES, _SURVEY_BYTES = 1000, 256 << 20
Members = dict[str, list[bytes]]  # One file per name, or one per frame.


class Survey(NamedTuple):
    """What the first samples of a stream show."""

    found: set[str]  # The fields that reading them gives.
    missing: dict[str, Exception]


class StreamReader:
    def __init__(
        self,
        fields: Collection[str] | None,
        store: Store,
        limits: Limits,
        kinds: Mapping[str, Kind] | None = None,
    ) -> None:
        ids = [field for field, kind in (kinds or {}).items() if kind.name == "ids"]
        self._ids = {*ids, *(field + shape.SUFFIX for field in ids)}
        self._fields = None if fields is None else tuple(fields)
        self._store, self._limits = store, limits
        self._selection = StreamSelection(fields)

    def _open(self, url: str) -> BinaryIO:
        if self._store.caches_shards and not urls.is_local(url):
            size, stamp = self._store.stat(url)
            if size and stamp:  # Without a stamp, we could not tell if a cached copy is stale.
                # The query counts, since it may be all that tells two files apart.
                name = xxhash.xxh3_128_hexdigest(f"{url} {size} {stamp}".encode())
                descriptor = Cache(self._store).open(File(url, size, name), verify=False)
                if descriptor is not None:
                    return os.fdopen(descriptor, "rb")
        return self._store.open(url)

    def undecoded(self, url: str) -> Iterator[tuple[str, Members]]:
        """Each sample's key and all its members."""
        with self._open(url) as stream:
            for key, entries in tars.Walk(url, stream, self._limits):
                groups = tars.group_frames(entries)
                yield key, {name: [e.data for e in group] for name, group in groups.items()}

    def selected(self, url: str) -> Iterator[tuple[str, Members, Selection]]:
        """Each sample's key, the members that the fields ask for, and how to decode those."""
        where = urls.redact(url)
        for key, members in self.undecoded(url):
            chosen = self._selection.of(members, where, key)
            yield key, {name: members[name] for name in members if name in chosen.members}, chosen

    def decode(
        self, url: str, key: str, members: Members, selection: Selection | None = None
    ) -> Sample:
        """Without a `selection`, each member is read as format 1 reads it."""
        selection = selection or select(tuple(members), tuple(members), pictures_apart=True)
        where = f"{urls.redact(url)}, sample {key!r}"
        return decode_members(where, key, members, selection, self._limits, self._ids)

    def survey(self, shards: Sequence[str], wanted: Collection[str]) -> Survey:
        """Read from the start until all `wanted` fields have turned up, but not very far."""
        unseen, found, stored, size = set(wanted), set[str](), set[str](), 0
        try:
            with contextlib.closing(self._entries(shards)) as samples:
                for count, entries in enumerate(samples, 1):
                    names = tuple(tars.group_frames(entries))
                    chosen = select(names, self._fields)
                    unseen.intersection_update(chosen.unmatched)
                    found |= chosen.fields
                    stored |= select(names, None).fields
                    size += sum(len(entry.data) for entry in entries)
                    if not unseen or count == _SURVEY_SAMPLES or size > _SURVEY_BYTES:
                        break
                else:
                    count = 0
        except (OclDataError, OSError):  # Reading reports it, or skips it if asked to.
            return Survey(found, {})
        if not (unseen and stored):
            return Survey(found, {})
        where = urls.redact(shards[0] if len(shards) == 1 else urls.parent(shards[0]))
        where += f", in its first {count} samples," if count else ""
        errors = {field: missing_field(field, sorted(stored), where) for field in sorted(unseen)}
        if count and any(not field.startswith("_") for field in found):  # They may just be rare.
            for error in errors.values():
                log.warning("%s", error)
            return Survey(found, {})
        return Survey(found, dict(errors))

    def _entries(self, shards: Sequence[str]) -> Generator[list[tars.Entry], None, None]:
        for url in shards:
            with self._open(url) as stream:
                yield from (entries for _, entries in tars.Walk(url, stream, self._limits))


def decode_members(
    where: str,
    key: str,
    members: Mapping[str, list[bytes] | Blob],
    selection: Selection,
    limits: Limits,
    ids: Collection[str] = (),
) -> Sample:
    """`ids` are fields of that kind which the `selection` does not know as such."""
    sample: Sample = {"__key__": key}
    for codecs in selection.readings:
        for name, files in members.items():
            if (codec := codecs.get(name)) is None:
                continue
            if codec.field in sample:
                raise stored_twice(where, codec.field)
            if codec.field in ids:
                codec = as_ids(codec)
            try:
                if isinstance(files, Blob):
                    sample[codec.field] = codec.decode_blob(files, limits)
                else:
                    sample[codec.field] = codec.decode_files(files, limits)
            except Exception as error:
                raise codec.undecodable(where, error) from error
    return selection.finish(sample)
