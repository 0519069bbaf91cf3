"""The manifest: the one file that names a split's live shards, indexes and columns."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

import msgspec
import xxhash

from ocl_data.errors import ConflictError, DataError
from ocl_data.storage import local, urls
from ocl_data.storage.store import Store

NAME = "ocl-manifest.json"
UNFINISHED = ".unfinished"  # The folder in which a conversion keeps its progress.
FORMAT_VERSION = 1


class Stored(msgspec.Struct, frozen=True):
    path: str  # Relative to the split's folder.
    size: int
    checksum: str


class Shard(Stored, frozen=True):
    samples: int


class Layer(msgspec.Struct, frozen=True):
    """Shards with their index: the base of a split, or one column."""

    index: Stored
    shards: list[Shard]
    fields: dict[str, dict[str, Any]]
    frame_fields: list[str] = []
    metadata_fields: list[str] | None = None  # None: every small member.
    derived: dict[str, Any] = {}  # In a column: how, and from what.


class Manifest(msgspec.Struct, frozen=True):
    base: Layer
    source: dict[str, Any]
    columns: dict[str, Layer] = {}  # A column comes after those that it reads.
    version: int = 1
    change: str = "written"
    time: str = ""  # Empty in version 1, so that converting twice gives the same bytes.
    oldest: int = 1  # The earliest version whose files still exist.
    compacting: bool = False

    @property
    def layers(self) -> dict[str, Layer]:
        return {"": self.base, **self.columns}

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
        layers = self.layers.values()
        return {file.path for layer in layers for file in (layer.index, *layer.shards)}


def fingerprint(digests: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(digests).encode()).hexdigest()[:32]


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def version_path(version: int) -> str:
    return f"versions/{version:06d}.json"


def _seal(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())


def dump(manifest: Manifest) -> bytes:
    content = {
        "format_version": FORMAT_VERSION,
        "fingerprint": manifest.fingerprint,
        "samples": manifest.samples,
        **msgspec.to_builtins(manifest),
    }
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
        if any(path.startswith("/") or ".." in path.split("/") for path in manifest.paths()):
            raise ValueError("it names a file outside its folder")
        return manifest
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(
            f"{where} is damaged ({type(error).__name__}: {error}). Restore it, or convert the "
            "split again with --overwrite."
        ) from error


def _read(store: Store, url: str, hidden_is_absent: bool) -> Manifest | None:
    data = store.read_optional(url, hidden_is_absent=hidden_is_absent)
    return None if data is None else parse(data, url)


def load(store: Store, folder: str, *, hidden_is_absent: bool = False) -> Manifest | None:
    """The split's newest version, or None if the folder has no manifest."""
    newest = _read(store, urls.join(folder, NAME), hidden_is_absent)
    while newest is not None:
        # A writer that was killed may have committed a version without copying it to `NAME`.
        later = _read(store, urls.join(folder, version_path(newest.version + 1)), True)
        if later is None:
            break
        newest = later
    return newest


def history(store: Store, folder: str, newest: Manifest) -> list[Manifest]:
    """All versions, oldest first. Those before `newest.oldest` no longer have their files."""
    paths = (version_path(version) for version in range(1, newest.version))
    found = (_read(store, urls.join(folder, path), True) for path in paths)
    return [*filter(None, found), newest]


def commit(store: Store, folder: str, before: Manifest, change: str, **changed: Any) -> Manifest:
    """Publish the version after `before`. Of several writers, exactly one can create its file."""
    time = datetime.now(timezone.utc).isoformat(timespec="microseconds")
    after = msgspec.structs.replace(
        before, version=before.version + 1, change=change, time=time, **changed
    )
    # A conversion starts the count again, so the version number alone proves nothing.
    with local.locked(folder) if urls.is_local(folder) else contextlib.nullcontext():
        if load(store, folder) != before:
            raise conflict(folder)
        if before.version == 1:
            store.create(urls.join(folder, version_path(1)), dump(before))
        if not store.create(urls.join(folder, version_path(after.version)), dump(after)):
            raise conflict(folder)
        store.write(urls.join(folder, NAME), dump(after))
    return parse(dump(after), folder)


def conflict(folder: str) -> ConflictError:
    return ConflictError(
        f"{urls.redact(folder)} was changed by another writer meanwhile, so this change was not "
        "made. Run it again."
    )
