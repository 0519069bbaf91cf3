"""Replaces, adds and removes samples by key."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ocl_data.columns.change import Change, Written, open_for_change
from ocl_data.errors import ConfigError, DataError, MissingFieldError
from ocl_data.shards.codecs import field_of_blob
from ocl_data.shards.index import Row
from ocl_data.shards.naming import BARE, Naming, group_of
from ocl_data.shards.read.catalog import Table, field_of
from ocl_data.shards.write.encoding import Encoded, encode_sample, in_order, key_text
from ocl_data.storage import Store, urls
from ocl_data.types import Url

log = logging.getLogger(__name__)


def _fields_by_name(table: Table, new: Sequence[Encoded]) -> dict[str, str]:
    """The field of each old and new member, so that a new `0.jpg` can replace an old `0.png`."""
    old, samples = table.naming([""]), {tuple(blob.name for blob in one.blobs) for one in new}
    names = sorted(set(old.names).union(*samples))
    crowded = old.crowded.union(*(Naming.of_sample(sample).crowded for sample in samples))
    used = {group_of(name) for name in old.names if name not in old.as_bytes}
    as_bytes = old.as_bytes | {name for name in names if group_of(name) not in used}
    if len({field_of(name) for name in old.pictures}) < 2:  # A new format may be a mask.
        crowded |= {BARE}
    videos = old.videos | {b.name for one in new for b in one.blobs if b.setup}
    codecs = Naming(tuple(names), crowded, as_bytes - videos, videos).unasked()
    return {name: codec.field for name, codec in codecs.items()}


def _lost_fields(old: Row, new: Encoded, fields: Mapping[str, str]) -> set[str]:
    return {fields[m.name] for m in old.members} - {fields[blob.name] for blob in new.blobs}


def _encode(table: Table, sample: Any) -> Encoded:
    if not isinstance(sample, Mapping) or "__key__" not in sample:
        raise DataError(
            "Each sample of an update is a dict with a `__key__`. Give a list of those."
        )
    base = table.manifest.base
    encoded = encode_sample(sample, [*base.frame_fields, *base.video_members.values()])
    for name, column in table.manifest.columns.items():
        for field in set(map(field_of_blob, encoded.blobs)) & set(column.fields):
            raise ConfigError(
                f"Sample {encoded.key!r} holds {field!r}, which belongs to the column {name!r}. "
                "Leave it out, and refresh the column after the update."
            )
    return encoded


def _edited(
    old: Iterable[Encoded],
    edits: Mapping[str, Encoded | None],
    merge: bool,
    fields: Mapping[str, str],
) -> Iterator[Encoded]:
    for sample in old:
        if (new := edits.get(sample.key, sample)) is not None:
            merged = {fields[blob.name]: blob for blob in sample.blobs + new.blobs}
            blobs = in_order(merged.values()) if merge else new.blobs
            yield Encoded(new.key, blobs, new.origin or sample.origin)


def update(
    url: Url,
    samples: Iterable[Mapping[str, Any]] = (),
    *,
    remove: Iterable[str] = (),
    merge: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> str:
    """Change a split by key, all or nothing, and return its new fingerprint.

    Only the shards concerned are written, under new names. Rows of columns that were derived from
    a changed field become stale.

    Args:
        url: The split's folder.
        samples: As for `write_shards`, each with a `__key__`. One with a known key replaces that
            sample, and the others are added at the end.
        remove: The keys of samples to remove.
        merge: Keep the fields of a replaced sample that the new one lacks. Without it they are
            dropped, with a warning.
        storage_options: Passed to fsspec.
    """
    store = Store(storage_options)
    table = open_for_change(store, urls.normalise(url))
    base, seen = table.manifest.base, set[str]()
    edits: dict[int, dict[str, Encoded | None]] = defaultdict(dict)
    added: list[Encoded] = []
    lost: dict[str, set[str]] = {}
    given = [(new.key, new) for new in (_encode(table, sample) for sample in samples)]
    fields = _fields_by_name(table, [new for _, new in given])
    unwanted = [remove] if isinstance(remove, str | bytes) else remove
    for key, new in (*given, *((key_text(key), None) for key in unwanted)):
        rows = table.indexes[""].find(key)
        if key in seen or len(rows) > 1:
            raise DataError(
                f"The key {key!r} stands for more than one sample. Nothing was changed."
            )
        seen.add(key)
        if rows:
            edits[int(table.starts.searchsorted(rows[0], "right")) - 1][key] = new
            old = table.indexes[""].row(rows[0])
            if new and not merge and (gone := _lost_fields(old, new, fields)):
                lost[key] = gone
        elif new is not None:
            added.append(new)
        else:
            raise MissingFieldError(f"No sample has the key {key!r}. Nothing was changed.")
    if not seen:
        return table.manifest.fingerprint
    size = max((shard.samples for shard in base.shards), default=0) or 1000
    new_shards = (added[start : start + size] for start in range(0, len(added), size))
    more = dict(enumerate(new_shards, len(base.shards)))

    def make(number: int) -> Written:
        if number in more:
            return change.rewrite("", number, more[number])
        old = change.stored("", number, table.rows("", number))
        return change.rewrite("", number, _edited(old, edits[number], merge, fields))

    with Change(store, table) as change:
        change.replace("", [*edits, *more], make)
        removed = len(seen) - len(given)
        fingerprint = change.commit(
            f"update: {len(given) - len(added)} replaced, {len(added)} added, {removed} removed"
        )
    if lost:
        log.warning(
            "%s: the update drops the fields %s from %d sample(s), such as %r, because a new "
            "sample replaces the whole old one. Pass merge=True to keep the fields that it lacks. "
            "Until `compact`, the old samples can be read with fingerprint=%r.",
            urls.redact(table.folder),
            sorted(set().union(*lost.values())),
            *(len(lost), next(iter(lost)), table.manifest.fingerprint),
        )
    return fingerprint
