"""The manifest: the one file that names a split's live shards, indexes and columns."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Annotated, Any

import msgspec
import xxhash

from ocl_data.errors import ConflictError, DataError, NotFoundError
from ocl_data.storage import Store, urls
from ocl_data.types import Kind

NAME = "ocl-manifest.json"
UNFINISHED = ".unfinished"  # The folder in which writers keep their progress.
STARTED = f"{UNFINISHED}/job"  # Without a manifest, it says that the shards are not all there.
FORMAT_VERSION = 3  # The newest that can be read. A split is written as the lowest that holds it.
VERSION_NAME = r"0\d{5}\.json"  # The zero rules out a user's file that is named after a date.

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
_Version = Annotated[int, msgspec.Meta(ge=1, le=999_999)]


class Stored(msgspec.Struct, frozen=True):
    path: str  # Relative to the split's folder.
    size: _Count
    checksum: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")]


class Shard(Stored, frozen=True):
    samples: _Count


class Layer(msgspec.Struct, frozen=True):
    """Shards with their index: the base of a split, or one column."""

    index: Stored
    shards: list[Shard]
    fields: dict[str, dict[str, Any]]
    frame_fields: list[str] = []
    metadata_fields: list[str] | None = None  # None: every small member.
    derived: dict[str, Any] = {}  # In a column: how, and from what.
    kinds: dict[str, str] = {}  # The `Kind` of each field that has a declared one, as text.

    @property
    def video_members(self) -> dict[str, str]:
        """The field of each member that has packet tables."""
        videos = ((field, entry) for field, entry in self.fields.items() if entry.get("packets"))
        return {name: field for field, entry in videos for name in entry["members"]}

    @property
    def format_version(self) -> int:
        if any(entry.get("blocks") for entry in self.fields.values()):
            return 3
        return 2 if self.video_members else 1


class Manifest(msgspec.Struct, frozen=True):
    base: Layer
    source: dict[str, Any]
    columns: dict[str, Layer] = {}  # A column comes after those that it reads.
    version: _Version = 1
    change: str = "written"
    time: str = ""  # Empty until a change, so that converting twice gives the same bytes.
    oldest: _Version = 1  # The earliest version whose files still exist.
    compacting: bool = False  # Whether files are being copied to their plain names.
    parent: str | msgspec.UnsetType = msgspec.UNSET  # The `stamp` of the version before.
    # Columns that only save work. They are no part of the data, nor of its fingerprint.
    precomputed: dict[str, Layer] = {}

    @property
    def stamp(self) -> str:
        """Tells this version from one with the same number in an earlier split at its place."""
        return f"{self.fingerprint}@{self.time}"

    @property
    def is_as_written(self) -> bool:
        """Whether nothing was changed since the split was converted, written or indexed."""
        return not self.time

    @property
    def is_scanned(self) -> bool:
        """Whether it holds no more than what indexing another program's tars would find again."""
        return self.is_as_written and bool(self.source.get("indexed"))

    @property
    def layers(self) -> dict[str, Layer]:
        return {"": self.base, **self.columns}

    @property
    def all_layers(self) -> dict[str, Layer]:
        return self.layers | self.precomputed

    @property
    def kinds(self) -> dict[str, Kind]:
        """The declared kinds of the fields of all layers."""
        layers = self.layers.values()
        return {field: Kind.parse(kind) for one in layers for field, kind in one.kinds.items()}

    @property
    def names(self) -> list[str]:
        """What each base shard is called in the split's folder, wherever its live version is."""
        given = self.source.get("indexed", [])  # The names that another program chose.
        ours = map(shard_name, range(len(given), len(self.base.shards)))
        return [*given, *(f"added-{name}" if given else name for name in ours)]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.base.shards)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.shard_digest(number) for number in range(len(self.base.shards)))

    def shard_digest(self, number: int) -> str:
        layers = sorted(self.layers.items())
        return ",".join(f"{name}={layer.shards[number].checksum}" for name, layer in layers)

    def paths(self) -> set[str]:
        layers = self.all_layers.values()
        return {file.path for layer in layers for file in (layer.index, *layer.shards)}


# What readers rely on in the manifest's open dicts, which may hold more.
class _Source(msgspec.Struct):
    command: str = ""
    labels: dict[str, Any] = {}
    indexed: list[str] = []


class _Field(msgspec.Struct):
    members: list[str]
    samples: _Count
    bytes: _Count
    dtype: str | msgspec.UnsetType = msgspec.UNSET
    shape: list[_Count | None] | msgspec.UnsetType | None = msgspec.UNSET

    def __post_init__(self) -> None:
        if (self.dtype is msgspec.UNSET) != (self.shape is msgspec.UNSET):
            raise ValueError("a field has only one of dtype and shape")


class _Derived(msgspec.Struct):
    fields: list[str] | None
    reads: list[str]
    transform: str | None = None
    identity: str | None = None
    version: str | None = None
    aligned_with: str | None = None
    precomputed: list[str] = []  # The keys of the functions whose results it holds.


def _check(manifest: Manifest) -> None:
    """Raise a ValueError if the parts of a manifest do not fit together."""
    source = msgspec.convert(manifest.source, _Source)
    for path in {*manifest.paths(), *source.indexed}:
        if not path or path.startswith("/") or ".." in path.split("/") or 0 in os.fsencode(path):
            raise ValueError(f"{path!r} is not a file in its folder")
    shards = len(manifest.base.shards)
    if len(source.indexed) > shards:
        raise ValueError("it names more indexed tars than it has shards")
    if twice := manifest.layers.keys() & manifest.precomputed.keys():
        raise ValueError(f"it has two columns {min(twice)!r}")
    for layer in manifest.all_layers.values():
        msgspec.convert(layer.fields, dict[str, _Field])
        for kind in layer.kinds.values():
            Kind.parse(kind)
    for name, column in (manifest.columns | manifest.precomputed).items():
        if not name or len(column.shards) != shards:
            raise ValueError(f"the column {name!r} does not match the shards of the base")
        if (name in manifest.precomputed) != ("precomputed" in column.derived):
            raise ValueError(f"it is not clear whether the column {name!r} is precomputed")
        if not set(msgspec.convert(column.derived, _Derived).reads) <= set(manifest.layers):
            raise ValueError(f"the column {name!r} reads one that is not there")


def fingerprint(digests: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(digests).encode()).hexdigest()[:32]


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_name(checksum: str) -> str:
    return f"index-{checksum[:16]}.npz"


def version_of(path: str) -> int:
    """The number of a file in `versions/`, and 0 for any other file."""
    is_version = re.fullmatch(f"versions/{VERSION_NAME}", path)
    return int(urls.name(path).removesuffix(".json")) if is_version else 0


def version_path(version: int) -> str:
    return f"versions/{version:06d}.json"


def _seal(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())


def dump(manifest: Manifest) -> bytes:
    content = {
        "format_version": max(layer.format_version for layer in manifest.layers.values()),
        "fingerprint": manifest.fingerprint,
        "samples": manifest.samples,
        **msgspec.to_builtins(manifest),
    }
    if not manifest.precomputed:
        del content["precomputed"]
    return json.dumps({**content, "checksum": _seal(content)}, indent=1).encode() + b"\n"


def parse(data: bytes, url: str) -> Manifest:
    where = urls.redact(url)
    try:
        content = json.loads(data)
        if content["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{where} has format version {content['format_version']}, and this release of "
                f"ocl_data reads up to version {FORMAT_VERSION}. Upgrade ocl_data."
            )
        if content.pop("checksum") != _seal(content):
            raise ValueError("its checksum does not match")
        manifest = msgspec.convert(content, Manifest)
        _check(manifest)
        if content["samples"] != manifest.samples:
            raise ValueError("the samples of its shards do not add up to its total")
        return manifest
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(
            f"{where} is damaged ({type(error).__name__}: {error}). Restore it, or convert the "
            "split again with --overwrite."
        ) from error


def _read_version(store: Store, folder: str, version: int) -> Manifest | None:
    url = urls.join(folder, version_path(version))
    data = store.read_optional(url, hidden_is_absent=True)
    try:
        json.loads(data or b"")
    except (ValueError, RecursionError):
        return None  # Absent, or cut short, as a full disk could leave it in format 1.
    found = parse(data or b"", url)
    if found.version != version:
        raise DataError(f"{urls.redact(url)} holds version {found.version}. Restore or delete it.")
    return found


def _descends(later: Manifest, earlier: Manifest) -> bool:
    """Whether `later` is a change of `earlier`. Format 1 may record no parent."""
    if later.parent:
        return later.parent == earlier.stamp
    return not later.is_as_written and later.source == earlier.source


def _unpublished_successor(store: Store, folder: str, found: Manifest) -> Manifest | None:
    """The next version, if a writer of format 1 stored it and was killed before writing `NAME`.

    Any other is left over from a split that was replaced, as in a mirror that never deletes.
    """
    later = _read_version(store, folder, found.version + 1)
    if later is None or later.parent or not _descends(later, found):
        return None  # A writer that records a parent writes `NAME` first.
    if (stored := _read_version(store, folder, found.version)) and stored.stamp != found.stamp:
        return None
    # Clocks differ between machines, so also accept a shared shard with a random token in its name.
    shared = any(re.search(r"\.v\d+-\w+\.tar$", path) for path in later.paths() & found.paths())
    return later if shared or later.time > found.time else None


def load(store: Store, folder: str, *, hidden_is_absent: bool = False) -> Manifest | None:
    """The split's newest version, or None if the folder has no manifest."""
    url = urls.join(folder, NAME)
    if (data := store.read_optional(url, hidden_is_absent=hidden_is_absent)) is None:
        return None
    newest = parse(data, url)
    while later := _unpublished_successor(store, folder, newest):
        newest = later
    return newest


def require(store: Store, folder: str) -> Manifest:
    """The newest version of a split that must exist."""
    if (found := load(store, folder)) is None:
        raise NotFoundError(
            f"{urls.redact(folder)} has no {NAME}. Name one split's folder; give another "
            "program's shards an index with `ocl-data index` first."
        )
    return found


def history(store: Store, folder: str, newest: Manifest, since: int = 1) -> list[Manifest]:
    """`newest` and its ancestors, oldest first. Those before `newest.oldest` have no files."""
    found = [newest]
    for version in reversed(range(since, newest.version)):
        if (earlier := _read_version(store, folder, version)) and _descends(found[-1], earlier):
            found.append(earlier)
    return found[::-1]


def unnamed(store: Store, folder: str, newest: Manifest, paths: Iterable[str]) -> set[str]:
    """Those of the paths that no live version names."""
    if not (left := set(paths) - newest.paths()):
        return left
    return left.difference(*(v.paths() for v in history(store, folder, newest, newest.oldest)))


def successor(before: Manifest, change: str, **changed: Any) -> Manifest:
    """The version after `before`, for a writer to commit."""
    time = datetime.now(timezone.utc).isoformat(timespec="microseconds")
    return msgspec.structs.replace(
        before, version=before.version + 1, change=change, time=time, parent=before.stamp, **changed
    )


def conflict(folder: str) -> ConflictError:
    return ConflictError(
        f"{urls.redact(folder)} was changed by another writer meanwhile, so this change was not "
        "made. Run it again."
    )
