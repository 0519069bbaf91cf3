"""Writes one split's folder: skips the shards that are finished, then publishes the split.

A conversion holds the right to write the split (a `Turn`) from start to end. In a new split, shards
go straight to their plain names, such as `shard-000000.tar`. Where there is a split already, they
go under `changes/`, so that the old one stays whole until the commit, and move to those names then.
"""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ocl_data.convert import replacing
from ocl_data.convert.receipts import ShardTask, finished_shard, read_receipt
from ocl_data.errors import ConflictError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.index import Index
from ocl_data.shards.manifest import STARTED, UNFINISHED, Manifest, Shard, shard_name
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.write import compaction, ownership, writer
from ocl_data.shards.write.encoding import Encoded
from ocl_data.shards.write.turn import Turn, in_turn, is_abandoned
from ocl_data.storage import Store, urls

log = logging.getLogger(__name__)
_WORK = re.compile(r"(\.unfinished|changes)/[0-9a-f]{32}/.*")  # Work files of any conversion.


class Output:
    """A split's folder. `source["signature"]`, if given, is a hash of the input and the options.

    A stopped run with the same signature is resumed. The files of any other are deleted.
    """

    def __init__(self, store: Store, folder: str, source: dict[str, Any], overwrite: bool) -> None:
        self.store, self.folder, self.source = store, folder, source
        self._signature = source.get("signature") or uuid.uuid4().hex
        self.overwrite = overwrite
        self._resumable = "signature" in source
        self._run_id = uuid.uuid4().hex[:12]
        self._turn = Turn(store, folder, wait=False, replace_damaged=overwrite)
        self.old = self._load_manifest(overwrite)
        self._files = ownership.sizes(store, folder, self.old)
        if self._load_manifest(overwrite) != self.old:
            raise manifest.conflict(folder)
        published = self.old.source.get("signature") if self.old else None
        self._same_input = published == self._signature and not overwrite
        if not (overwrite or self._is_up_to_date()):
            replacing.refuse_other_data(store, folder, self.old, self._files, source)

    def _load_manifest(self, overwrite: bool) -> Manifest | None:
        try:
            return manifest.load(self.store, self.folder)
        except DataError:
            if not overwrite:
                raise
            return None

    def _is_up_to_date(self) -> bool:
        layers = self.old.layers.values() if self.old else ()
        files = [file for layer in layers for file in (layer.index, *layer.shards)]
        return self._same_input and all(self._files.get(file.path) == file.size for file in files)

    @property
    def has_other_input(self) -> bool:
        """Whether the published split was made from other files or options."""
        return self.old is not None and self.old.source.get("signature") != self._signature

    def _is_own(self, path: str) -> bool:
        return path.startswith((f"{UNFINISHED}/{self._signature}/", f"changes/{self._signature}/"))

    def finished(self) -> Manifest | None:
        """The published split, if it is whole and was made from the same input."""
        if not (self.old and self._is_up_to_date()):
            return None
        work = (path == STARTED or self._is_own(path) for path in self._files)
        stopped = self.old.compacting or any(work)  # The last run, after its commit.
        if self.old.is_as_written and (stopped or any(map(is_abandoned, self._files))):
            with self._turn:
                self._require_unchanged()
                compaction.fold(self._turn)
                if stopped:
                    self._remove_other_shards(self._turn.newest or self.old)
                compaction.tidy(self._turn)
            return self._turn.newest
        return self.old

    def _require_unchanged(self) -> None:
        if self._turn.newest != self.old:
            raise manifest.conflict(self.folder)

    def _remove_other_shards(self, made: Manifest) -> None:
        plain = filter(ownership.PLAIN_SHARD.fullmatch, self._turn.files)
        self._turn.remove(sorted(set(plain) - set(made.names)))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the right to write. On a disk with locks, this fails if another writer has it."""
        turn = self._turn
        try:
            with turn:
                self._require_unchanged()
                self._files = {p: size for p, size in turn.files.items() if p not in turn.doomed}
                is_new = manifest.NAME not in turn.files and not replacing.foreign_files(
                    self.store, self.folder, None, turn.files
                )
                self._in_place = is_new and all("/" in path for path in turn.doomed)
                # Other runs' receipts would describe shards that this run overwrites.
                turn.discard(p for p in turn.files if _WORK.fullmatch(p) and not self._is_own(p))
                if is_new:
                    turn.claim.write(STARTED, b"A conversion is under way.\n")
                yield
        except BaseException:
            if not (self._resumable or turn.may_have_committed):
                with contextlib.suppress(OSError):  # The space may be needed for the next try.
                    own = list(filter(self._is_own, self.store.sizes(self.folder)))
                    self.store.remove(self.folder, own)
            raise
        if turn.newest and turn.newest.compacting:
            self._retry_moving_shards()

    def _receipt(self, number: int) -> str:
        return f"{UNFINISHED}/{self._signature}/{number:06d}.receipt"

    def _destination(self) -> tuple[writer.Publisher, str]:
        """What writes this run's files, and what their paths begin with."""
        if self._in_place:
            return self._turn.claim, ""
        return self.store, f"changes/{self._signature}/{self._run_id}-"

    def _is_published(self, number: int) -> bool:
        """Whether a published shard of the same input is still there, with its index."""
        if not (self._same_input and self.old and number < len(self.old.base.shards)):
            return False
        files = self.old.base.shards[number], self.old.base.index
        return all(self._files.get(file.path) == file.size for file in files)

    def is_finished(self, number: int) -> bool:
        if self._is_published(number):
            return True
        shard = finished_shard(self.store, self.folder, self._receipt(number), self._files)
        # Once a split is published, a plain name may hold another shard of the same size.
        return shard is not None and (self._in_place or "/" in shard.path)

    def task(
        self,
        number: int,
        samples: Callable[[], Iterable[Encoded]],
        metadata_fields: tuple[str, ...] | None,
    ) -> ShardTask:
        claim = self._turn.claim
        claim.check()
        publisher, prefix = self._destination()
        path, receipt = prefix + shard_name(number), self._receipt(number)
        return ShardTask(publisher, self.folder, path, receipt, metadata_fields, samples, claim)

    def index(self, count: int, **described: Any) -> Manifest:
        """Index the first `count` shards. Their manifest is for `publish`."""
        shards: list[Shard] = []

        def pieces() -> Iterator[tuple[Index, int, int]]:
            kept = None
            for number in range(count):
                if self.old and self._is_published(number):
                    kept = kept or Table(self.store, self.folder, self.old)
                    shards.append(self.old.base.shards[number])
                    yield kept.indexes[""], kept.starts[number], kept.starts[number + 1]
                    continue
                receipt = read_receipt(self.store, urls.join(self.folder, self._receipt(number)))
                shards.append(receipt.shard)
                yield Index.from_rows(receipt.rows), 0, len(receipt.rows)

        publisher, prefix = self._destination()
        base = writer.write_layer(publisher, self.folder, prefix, shards, pieces(), **described)
        # Number it after the old split, whose history must stay valid until the shards are moved.
        version = self.old.version + 1 if self.old else 1
        change, moving = replacing.command_of(self.source), not self._in_place
        return Manifest(base, self.source, {}, version, change, oldest=version, compacting=moving)

    def publish(self, made: Manifest) -> Manifest:
        """Make what `index` gave the split."""
        if self._in_place:
            self._remove_other_shards(made)
        self._turn.commit(made)
        with contextlib.suppress(OSError, DataError, ConflictError):  # `writing` tries again.
            files = ownership.sizes(self.store, self.folder, made).items()
            own = {STARTED, *made.paths()}
            self._turn.files |= {p: n for p, n in files if p in own or self._is_own(p)}
            compaction.tidy(self._turn)
        return self._turn.newest or made

    def _retry_moving_shards(self) -> None:
        """Move a published split's shards to their plain names, after the first try was stopped."""
        try:
            if manifest.require(self.store, self.folder).compacting:
                in_turn(self.store, self.folder, compaction.finish_compaction)
        except (OSError, ConflictError) as error:
            log.warning(
                "%s is written, but not all its shards have their plain names, which other "
                "programs read (%s). Run `ocl-data compact` on it.",
                *(urls.redact(self.folder), error),
            )
