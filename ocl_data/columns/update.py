"""Replaces, adds and removes samples by key."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ocl_data.columns.change import Change, Written, open_for_change
from ocl_data.columns.late_tars import late_tars, not_indexed
from ocl_data.columns.new_videos import (
    SOURCE_FRAME,
    length_of,
    require_in_step,
    with_split_settings,
)
from ocl_data.errors import ConfigError, DataError, MissingFieldError
from ocl_data.shards.codecs import Blob, field_of_blob, parse_layout
from ocl_data.shards.index import Row
from ocl_data.shards.limits import Limits
from ocl_data.shards.naming import BARE, Naming, group_of
from ocl_data.shards.read.catalog import Catalog, Table, field_of, missing_field
from ocl_data.shards.read.locations import resolve
from ocl_data.shards.write.encoding import (
    Encoded,
    encode_sample,
    in_order,
    key_text,
    kinds_for_update,
)
from ocl_data.shards.write.kinds import check_rows
from ocl_data.storage import Store, urls
from ocl_data.types import Kind, Url, names

_OF_PIXELS = ("image", "ids", "planes", "depth", "flow")


def _fields_by_name(table: Table, new: Sequence[Encoded]) -> dict[str, str]:
    """The field of each old and new member, so that a new `0.jpg` can replace an old `0.png`."""
    old, samples = table.naming([""]), {tuple(blob.name for blob in one.blobs) for one in new}
    members = sorted(set(old.names).union(*samples))
    crowded = old.crowded.union(*(Naming.of_sample(sample).crowded for sample in samples))
    used = {group_of(name) for name in old.names if name not in old.as_bytes}
    as_bytes = old.as_bytes | {name for name in members if group_of(name) not in used}
    if len({field_of(name) for name in old.pictures}) < 2:  # A new format may be a mask.
        crowded |= {BARE}
    videos = old.videos | {b.name for one in new for b in one.blobs if b.setup}
    codecs = Naming(tuple(members), crowded, as_bytes - videos, videos).unasked()
    return {name: codec.field for name, codec in codecs.items()}


def _encode(table: Table, sample: Any, kinds: Mapping[str, Kind]) -> Encoded:
    if not isinstance(sample, Mapping) or "__key__" not in sample:
        raise DataError(
            "Each sample of an update is a dict with a `__key__`. Give a list of those."
        )
    base = table.manifest.base
    frame_fields = [*base.frame_fields, *base.video_members.values()]
    encoded = encode_sample(sample, frame_fields, kinds)
    for name, column in table.manifest.columns.items():
        if taken := sorted(set(map(field_of_blob, encoded.blobs)) & set(column.fields)):
            raise ConfigError(
                f"Sample {encoded.key!r} holds {taken[0]!r}, which belongs to the column {name!r}. "
                "Leave it out, and refresh the column after the update."
            )
    return encoded


def _refuse_late_keys(store: Store, table: Table, keys: Iterable[str]) -> None:
    """A sample in a tar that is not indexed would stay, beside its replacement."""
    if late := late_tars(store, table):
        unindexed = resolve(late, store, Limits())
        if not isinstance(unindexed, Catalog):
            raise not_indexed(late[0], "it is not known which keys it has")
        for key in keys:
            if rows := unindexed.find(key):
                tar = late[int(unindexed.starts.searchsorted(rows[0], "right")) - 1]
                raise not_indexed(tar, f"its sample {key!r} cannot be changed")


def _locate(table: Table, keys: Iterable[str]) -> dict[str, tuple[int, Row]]:
    """The shard and the row of each key that the split has."""
    found, seen, index = {}, set[str](), table.indexes[""]
    for key in keys:
        rows = index.find(key)
        if key in seen or len(rows) > 1:
            raise DataError(
                f"The key {key!r} stands for more than one sample. Nothing was changed."
            )
        seen.add(key)
        if rows:
            found[key] = int(table.starts.searchsorted(rows[0], "right")) - 1, index.row(rows[0])
    return found


def _stored_listing(change: Change, place: tuple[int, Row] | None) -> Blob | None:
    """A stored sample's `source_frame`."""
    if place is None:
        return None
    number, row = place
    members = [member for member in row.members if field_of(member.name) == SOURCE_FRAME]
    if not members:
        return None
    [stored] = change.stored("", number, [Row(row.key, members)])
    return stored.blobs[0]


def _sizes(
    layouts: Mapping[str, str], kinds: Mapping[str, Kind], per_frame: Collection[str]
) -> dict[str, str]:
    """The width and height of each field whose kind has pixels."""
    sizes = {}
    for field, layout in layouts.items():
        if layout and field in kinds and kinds[field].name in _OF_PIXELS:
            leading = int(field in per_frame) + int(kinds[field].name == "planes")
            if len(shape := parse_layout(layout)[1][leading:]) >= 2:
                sizes[field] = f"{shape[1]}x{shape[0]}"
    return sizes


def _require_whole(table: Table, new: Encoded, fields: Mapping[str, str]) -> None:
    """A part of a sample that has nothing to merge with most likely has a mistyped key."""
    split, given = table.manifest, {fields[blob.name] for blob in new.blobs}
    usual = {name for name, one in split.base.fields.items() if one["samples"] == split.samples}
    if lacking := sorted(usual - given):
        raise MissingFieldError(
            f"No sample has the key {new.key!r}, so there is none to merge with, and as a new "
            f"sample it lacks {lacking}. Keys look like {table.indexes[''].text('keys', 0)!r}. To "
            "add it as it is, leave out merge=True. Nothing was changed."
        )


def _check_replacement(
    table: Table,
    old: Row,
    new: Encoded,
    fields: Mapping[str, str],
    merge: bool,
    drop: Collection[str],
) -> None:
    """Refuse to lose a field that is not named, or to part fields that lie over each other."""
    before = {fields[member.name]: member.layout for member in old.members}
    after = {fields[blob.name]: blob.layout for blob in new.blobs}
    lacking = sorted(before.keys() - after.keys() - set(drop))
    if lacking and not merge:
        raise ConfigError(
            f"{urls.redact(table.folder)}: the new sample {new.key!r} lacks {lacking}, which the "
            f"old one has. Pass merge=True to keep them, or drop={lacking} to remove them. "
            "Nothing was changed."
        )
    base = table.manifest.base
    per_frame = {*base.frame_fields, *base.video_members.values(), SOURCE_FRAME}
    for field in sorted(per_frame & before.keys() & after.keys()):
        if length := length_of(before[field]):  # A damaged video has no frames.
            kept = {other: before[other] for other in lacking if other in per_frame}
            tied = {other: layout for other, layout in kept.items() if length_of(layout) == length}
            require_in_step(new.key, {field: length_of(after[field])}, tied)
    kinds = table.manifest.kinds
    was, now = _sizes(before, kinds, per_frame), _sizes(after, kinds, per_frame)
    for field, other in itertools.product(sorted(now.keys() & was.keys()), lacking):
        were_alike = was.get(other) == was[field] != now[field]
        if were_alike and not kinds[field].name == kinds[other].name == "image":
            raise DataError(
                f"The new {field!r} of {new.key!r} is {now[field]}, but {other!r}, which goes with "
                f"it pixel by pixel, is {was[other]}. Give a new {other!r} too, or remove it with "
                f"drop=[{other!r}]. Nothing was changed."
            )


def _edited(
    old: Iterable[Encoded],
    edits: Mapping[str, Encoded | None],
    fields: Mapping[str, str],
    drop: Collection[str],
) -> Iterator[Encoded]:
    for sample in old:
        if sample.key not in edits:
            yield sample
        elif (new := edits[sample.key]) is not None:
            kept = [blob for blob in sample.blobs if fields[blob.name] not in drop]
            blobs = {fields[blob.name]: blob for blob in kept + new.blobs}
            yield Encoded(new.key, in_order(blobs.values()), new.origin or sample.origin)


def update(
    url: Url,
    samples: Iterable[Mapping[str, Any]] = (),
    *,
    remove: Iterable[str] = (),
    merge: bool = False,
    drop: Collection[str] = (),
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
        merge: Keep the fields of a replaced sample that the new one lacks. Without it, a new
            sample must have all fields of the old one, other than those in `drop`.
        drop: Fields that a replaced sample loses, unless the new one has them.
        storage_options: Passed to fsspec.
    """
    store, drop = Store(storage_options), names(drop)
    table = open_for_change(store, urls.normalise(url))
    split = table.manifest
    if unknown := [field for field in drop if field not in split.base.fields]:
        raise missing_field(unknown[0], list(split.base.fields), urls.redact(table.folder))
    kinds = kinds_for_update(split.base)
    given = [_encode(table, sample, kinds) for sample in samples]
    if drop and not given:
        raise ConfigError(
            "`drop` removes fields only from the given samples, and there are none. Give those, as "
            "in [{'__key__': key}] with merge=True, or `copy` the split with the other `fields`."
        )
    removed = list(map(key_text, [remove] if isinstance(remove, str | bytes) else remove))
    if not (keys := [*(new.key for new in given), *removed]):
        return split.fingerprint
    _refuse_late_keys(store, table, keys)
    places, change = _locate(table, keys), Change(store, table)
    edits: dict[int, dict[str, Encoded | None]] = defaultdict(dict)
    for key in removed:
        if key not in places:
            raise MissingFieldError(f"No sample has the key {key!r}. Nothing was changed.")
        edits[places[key][0]][key] = None
    for number, new in enumerate(given):
        if any(blob.setup for blob in new.blobs):
            place = places.get(new.key) if merge and SOURCE_FRAME not in drop else None
            given[number] = with_split_settings(new, split, _stored_listing(change, place))
    fields = _fields_by_name(table, given)
    for new in given:
        if new.key in places:
            number, old = places[new.key]
            _check_replacement(table, old, new, fields, merge, drop)
            edits[number][new.key] = new
        elif merge:
            _require_whole(table, new, fields)
    added = [new for new in given if new.key not in places]
    size = max((shard.samples for shard in split.base.shards), default=0) or 1000
    new_shards = (added[start : start + size] for start in range(0, len(added), size))
    more = dict(enumerate(new_shards, len(split.base.shards)))

    def make(number: int) -> Written:
        if number in more:
            shard, rows = change.rewrite("", number, more[number])
        else:
            old = change.stored("", number, table.rows("", number))
            shard, rows = change.rewrite("", number, _edited(old, edits[number], fields, drop))
        check_rows(split.base.kinds, [row for row in rows if row.key in new_keys], where)
        return shard, rows

    new_keys, where = {new.key for new in given}, f"The update of {urls.redact(table.folder)}"
    with change:
        change.replace("", [*edits, *more], make)
        return change.commit(
            f"update: {len(given) - len(added)} replaced, {len(added)} added, "
            f"{len(removed)} removed"
        )
