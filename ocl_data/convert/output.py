"""One split's folder while it is written: what is finished, and how it is published.

A new split's shards go straight to their final names. When a published split is replaced they
wait under `.unfinished/`, so that the old one stays whole until one write of the manifest.
"""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ocl_data.errors import ConfigError, ConflictError, DataError
from ocl_data.shards import manifest, writer
from ocl_data.shards.catalog import Table
from ocl_data.shards.encoding import Encoded
from ocl_data.shards.index import Index, Row, checksum
from ocl_data.shards.manifest import UNFINISHED, Manifest, Shard, shard_name
from ocl_data.storage import local, urls
from ocl_data.storage.store import Store

_MARKER = f"{UNFINISHED}/job"
_OURS = re.compile(
    r"shard-\d{6,}\.tar|index-[0-9a-f]{16}\.npz|\.tmp-.*|(\.unfinished|versions|changes|columns)/.*"
)


class Receipt(msgspec.Struct):
    """Proof that a shard is finished, with its rows of the index."""

    shard: Shard
    rows: list[Row]


def read_receipt(store: Store, url: str) -> Receipt:
    data = store.read(url)
    if checksum(data[8:]).to_bytes(8, "little") != data[:8]:
        raise DataError(f"{urls.redact(url)} is damaged. Delete it and run again.")
    return msgspec.msgpack.decode(data[8:], type=Receipt)


@dataclass(frozen=True)
class ShardTask:
    """Writes one shard, then its receipt. Running it twice does no harm."""

    store: Store
    folder: str
    path: str
    receipt: str
    metadata_fields: tuple[str, ...] | None
    samples: Callable[[], Iterable[Encoded]]

    def __call__(self) -> Shard:
        shard, rows = writer.write_shard(
            self.store, self.folder, self.path, self.samples(), self.metadata_fields
        )
        data = msgspec.msgpack.encode(Receipt(shard, rows))
        self.store.write(
            urls.join(self.folder, self.receipt), checksum(data).to_bytes(8, "little") + data
        )
        return shard


class Output:
    """`work` identifies the input and the options. Work under another name is discarded."""

    def __init__(
        self, store: Store, folder: str, source: dict[str, Any], overwrite: bool, work: str
    ) -> None:
        self.store, self.folder, self.source = store, folder, source
        self._files = store.sizes(folder)
        self._claim = f"A conversion is under way: {uuid.uuid4().hex}\n".encode()
        self._work = f"{UNFINISHED}/{work}"
        self.old = self._published(overwrite)
        self._same = self.old is not None and self.old.source.get("signature") == work
        changed = self.old is not None and self.old.version > 1
        if changed and self.old and not overwrite and not (self._same and self._intact()):
            raise ConfigError(
                f"{urls.redact(folder)} has columns or updates that writing it anew would discard "
                "(`ocl-data log` lists them). Use `ocl_data.update` to change samples, or pass "
                "--overwrite (overwrite=True)."
            )
        self._same &= not overwrite
        self._prefix = f"{self._work}/" if self.old and not self._same else ""

    def _published(self, overwrite: bool) -> Manifest | None:
        try:
            old = manifest.load(self.store, self.folder)
        except DataError:
            if not overwrite:
                raise
            old = None
        started = _MARKER in self._files
        others = [path for path in self._files if "/" not in path and path.endswith(".tar")]
        foreign = "indexed" in old.source if old else others and not started
        if foreign and not overwrite:
            raise ConfigError(
                f"{urls.redact(self.folder)} holds shards that another program wrote. Choose "
                "another folder, or replace them with --overwrite (overwrite=True)."
            )
        return old

    def _intact(self) -> bool:
        layers = self.old.layers.values() if self.old else ()
        files = [file for layer in layers for file in (layer.index, *layer.shards)]
        return all(self._files.get(file.path) == file.size for file in files)

    def finished(self) -> Manifest | None:
        """The published split, if it is whole and was made from the same input."""
        if not (self.old and self._same and self._intact()):
            return None
        if _MARKER not in self._files or self.old.version > 1:
            return self.old
        with self.locked():  # The last run was stopped between publishing and tidying.
            return self._tidy(self.old)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Mark the folder as being written. On a local disk, a second writer is refused."""
        self.store.write(urls.join(self.folder, _MARKER), self._claim)
        if not urls.is_local(self.folder):
            yield
            return
        with local.locked(self.folder, wait=False) as mine:
            if not mine:
                raise ConflictError(
                    f"Another process is writing {self.folder}. Wait for it, or stop it."
                )
            yield

    def _check_claim(self) -> None:
        """Object storage has no locks, so there the writer that began first gives way."""
        marker = urls.join(self.folder, _MARKER)
        if not urls.is_local(marker) and self.store.read_optional(marker) != self._claim:
            raise ConflictError(
                f"Another process has begun to write {urls.redact(self.folder)}, so this one stops."
            )

    def discard_other_work(self) -> None:
        """Receipts for other input would vouch for shards that are about to be overwritten."""
        live = self.old.paths() if self.old else set()
        mine = (f"{self._work}/", _MARKER)
        stale = [p for p in self._files if p.startswith(UNFINISHED) and not p.startswith(mine)]
        self.store.remove(self.folder, sorted(set(stale) - live))

    def _receipt(self, number: int) -> str:
        return f"{self._work}/{number:06d}.receipt"

    def _kept(self, number: int) -> bool:
        """Whether a published shard of the same input is still there, with its index."""
        if not (self._same and self.old and number < len(self.old.base.shards)):
            return False
        files = self.old.base.shards[number], self.old.base.index
        return all(self._files.get(file.path) == file.size for file in files)

    def is_finished(self, number: int) -> bool:
        if self._kept(number):
            return True
        if self._receipt(number) not in self._files:
            return False
        shard = read_receipt(self.store, urls.join(self.folder, self._receipt(number))).shard
        return self._files.get(shard.path) == shard.size

    def task(
        self,
        number: int,
        samples: Callable[[], Iterable[Encoded]],
        metadata_fields: tuple[str, ...] | None,
    ) -> ShardTask:
        self._check_claim()
        path, receipt = self._prefix + shard_name(number), self._receipt(number)
        return ShardTask(self.store, self.folder, path, receipt, metadata_fields, samples)

    def publish(self, count: int, **described: Any) -> Manifest:
        """Index the first `count` shards and make them the split."""
        self._check_claim()
        shards: list[Shard] = []

        def pieces() -> Iterator[tuple[Index, int, int]]:
            kept = None
            for number in range(count):
                if self.old and self._kept(number):
                    kept = kept or Table(self.store, self.folder, self.old)
                    shards.append(self.old.base.shards[number])
                    yield kept.indexes[""], kept.starts[number], kept.starts[number + 1]
                    continue
                receipt = read_receipt(self.store, urls.join(self.folder, self._receipt(number)))
                shards.append(receipt.shard)
                yield Index.from_rows(receipt.rows), 0, len(receipt.rows)

        base = writer.write_layer(self.store, self.folder, "", shards, pieces(), **described)
        made = Manifest(base, self.source, change=self.source.get("command", "write_shards"))
        self._check_claim()
        self._forget_versions()
        self.store.write(urls.join(self.folder, manifest.NAME), manifest.dump(made))
        return self._tidy(made)

    def _forget_versions(self) -> None:
        """Old versions would be mistaken for successors of the new first one."""
        if self.old:
            self.store.write(urls.join(self.folder, manifest.NAME), manifest.dump(self.old))
        self.store.remove(self.folder, [p for p in self._files if p.startswith("versions/")])

    def _tidy(self, made: Manifest) -> Manifest:
        """Move waiting shards to their final names and delete what no manifest names."""
        shards = []
        for number, shard in enumerate(made.base.shards):
            name = shard_name(number)
            if shard.path != name:
                self.store.copy(urls.join(self.folder, shard.path), urls.join(self.folder, name))
            shards.append(msgspec.structs.replace(shard, path=name))
        if shards != made.base.shards:
            base = msgspec.structs.replace(made.base, shards=shards)
            made = msgspec.structs.replace(made, base=base)
            self.store.write(urls.join(self.folder, manifest.NAME), manifest.dump(made))
        self._check_claim()
        leftovers = set(filter(_OURS.fullmatch, self.store.sizes(self.folder))) - made.paths()
        self.store.remove(self.folder, sorted(leftovers, key=_MARKER.__eq__))
        return made
