"""What writing a split may replace without being told to, and what it may not leave beside it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.index import Index
from ocl_data.shards.manifest import STARTED, UNFINISHED, Manifest
from ocl_data.shards.read.catalog import open_index
from ocl_data.shards.write import compaction, ownership
from ocl_data.storage import Store, local, urls

OVERWRITE = "--overwrite (overwrite=True)"
_KEPT = f"run the command again with {OVERWRITE}. The new shards are kept for that."
_TRAINING, _EVALUATION = ("train", "training"), ("val", "valid", "validation", "test")


def command_of(source: Mapping[str, Any]) -> str:
    """What wrote a split, by its manifest's `source`."""
    return str(source.get("command", "write_shards"))


def foreign_files(
    store: Store, folder: str, old: Manifest | None, files: Collection[str]
) -> list[str]:
    """Files that another program wrote, and that a new split would replace or be mixed with."""
    if old and "indexed" in old.source:
        return old.names
    if STARTED in files:
        return []
    if old:
        return compaction.strangers(store, folder, old, files)
    named = (p for p in ownership.own_files(files) if not urls.name(p).startswith(local.TEMPORARY))
    tars = (path for path in files if "/" not in path and path.endswith(".tar"))
    return sorted({*tars, *(path for path in named if not path.startswith(f"{UNFINISHED}/"))})


def refuse_other_data(
    store: Store, folder: str, old: Manifest | None, files: Collection[str], new: Mapping[str, Any]
) -> None:
    """Raise if the folder holds what is no earlier result of the `new` source."""
    where = urls.redact(folder)
    fix = f"Choose another folder, or replace them with {OVERWRITE}."
    if foreign := foreign_files(store, folder, old, files):
        raise ConfigError(
            f"{where} holds shards or other files that another program wrote, such as "
            f"{foreign[0]!r}. {fix}"
        )
    if old is None:
        return
    if not old.is_as_written:
        raise ConfigError(
            f"{where} was made from other input, or by an earlier version of its converter. It has "
            "columns or updates that writing it anew would discard (`ocl-data log` lists them). "
            f"Use `ocl_data.update` to change samples, or pass {OVERWRITE}."
        )
    if "copied_from" in old.source and "copied_from" not in new:
        raise ConfigError(f"{where} holds {old.samples:,} samples that `copy` made. {fix}")
    held = f"{where} holds {old.samples:,} samples that `{command_of(old.source)}` made"
    if old.samples and command_of(old.source) != command_of(new):
        raise ConfigError(f"{held}, and this is `{command_of(new)}`. {fix}")
    same_files = old.source.get("signature") == new.get("signature")
    if old.samples and not same_files and old.source.get("raw", new.get("raw")) != new.get("raw"):
        raise ConfigError(f"{held} from another --raw or --annotations. {fix}")


def refuse_lost_samples(old: Mapping[str, Index], new: Sequence[Index]) -> None:
    """Raise if a key of the `old` splits, given by their folders, is in none of the `new` ones."""
    kept = np.concatenate([index.arrays["key_hashes"] for index in new])
    for folder, index in old.items():
        lost = np.flatnonzero(~np.isin(index.arrays["key_hashes"], kept))
        if len(lost):
            raise ConfigError(
                f"{urls.redact(folder)} holds {len(lost):,} sample(s) that this conversion lacks, "
                f"such as {index.text('keys', lost[0])!r}, so it stays as it is. If they should "
                f"go, {_KEPT}"
            )


def refuse_lost_fields(old: Mapping[str, Manifest], new: Sequence[Manifest]) -> None:
    """Raise if the same options no longer give a field, as after its raw files were deleted."""
    kept = {field for split in new for field in split.base.fields}
    for folder, split in old.items():
        lost = sorted(split.base.fields.keys() - kept)
        if lost and split.source.get("options") == new[0].source.get("options"):
            raise ConfigError(
                f"{urls.redact(folder)} has the fields {lost}, which the raw files no longer give, "
                f"so it stays as it is. If they should go, {_KEPT}"
            )


def _shared_origin(one: Index, other: Index, same_raw: bool) -> str | None:
    """Of a sample that both have under one key. Other raw folders must give the same bytes too."""
    hashes = one.arrays["key_hashes"], other.arrays["key_hashes"]
    _, rows, other_rows = np.intersect1d(*hashes, return_indices=True)
    for row, other_row in zip(rows.tolist(), other_rows.tolist(), strict=True):
        origin = one.text("origins", row)
        if not origin or origin != other.text("origins", other_row):
            continue
        checksums = {member.checksum for member in one.row(row).members}
        if same_raw or checksums == {member.checksum for member in other.row(other_row).members}:
            return origin
    return None


def refuse_leaks(store: Store, new: Mapping[str, Manifest], written: Collection[str]) -> None:
    """Raise if a training split and an evaluation split beside it would hold the same raw file.

    The `new` splits are compared with those that are not `written` now, whatever their `--out` was.
    """
    for folder, split in new.items():
        name = urls.name(folder)
        if name not in _TRAINING + _EVALUATION:
            continue
        for other_name in _EVALUATION if name in _TRAINING else _TRAINING:
            beside = urls.join(urls.parent(folder), other_name)
            try:
                other = manifest.load(store, beside, hidden_is_absent=True)
                if other is None or beside in written:
                    continue
                raw = other.source.get("raw")  # Older splits, and copies, do not record it.
                if raw not in (None, split.source["raw"]):
                    continue
                theirs = open_index(store, beside, other.base.index)
            except (DataError, OSError):
                continue  # It cannot be read, so nothing leaks from it.
            ours = open_index(store, folder, split.base.index)
            if origin := _shared_origin(ours, theirs, same_raw=raw is not None):
                raise ConfigError(
                    f"{urls.redact(folder)} would get samples that {urls.redact(beside)} holds "
                    f"too, such as {origin}. Delete that split, or choose other files or another "
                    "--out. To evaluate on training samples, give their folder as `val_shards`."
                )


def splits_below(store: Store, folder: str) -> dict[str, Manifest]:
    """The splits in a folder's direct subfolders by name, and its own as ""."""
    found: dict[str, Manifest] = {}
    for path in store.sizes(folder):
        name, _, file = path.rpartition("/")
        if file == manifest.NAME and "/" not in name:
            try:
                split = manifest.load(store, urls.join(folder, name) if name else folder)
            except DataError:
                continue  # It cannot be read, so nothing leaks from it.
            found |= {name: split} if split else {}
    return found


def left_behind(
    present: Mapping[str, Manifest], written: Collection[str], new: Mapping[str, Any]
) -> list[str]:
    """Of the `present` splits, those that are not `written`, but came from the same raw files."""
    replaced = (split.source.get("raw") for name, split in present.items() if name in written)
    same_raw = {None, new["raw"], *replaced}  # Older splits do not record it.
    return [
        name
        for name, split in present.items()
        if name not in written
        and split.source.get("split") == name  # Else it had an --out of its own.
        and command_of(split.source) == command_of(new)
        and split.source.get("raw") in same_raw
    ]
