"""How writers take turns at a split. Only the writer whose turn it is may delete files, or write
one with a shared name: a name that others write too, such as the manifest or shard-000000.tar.

A writer may be killed, or pause for any time and then go on, and the storage may have no
locks. So a later writer does not wait for an earlier one for long. It takes the turn from it, in a
way that leaves the earlier one unable to do harm:

- A writer holds the turn while its `claim` file exists. It writes that file, and then deletes the
  claims of all others.
- To write a shared name, it stages the file beside its claim, checks the claim, and moves the file.
  The next writer deletes staged files, so a late move fails. A column's folder may be on another
  disk, so its files are staged there.
- To delete files, it lists them in a `deleting` file beside its claim, and checks the claim. A late
  delete cannot be stopped, so later writers name none of those files in a manifest.

This needs only that a file appears whole, and that a listing shows what has been written.
"""

import glob
import json
import os
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ocl_data.errors import ConflictError, DataError
from ocl_data.shards import manifest
from ocl_data.shards.manifest import Manifest
from ocl_data.shards.write import ownership
from ocl_data.storage import Store, local, processes, urls
from ocl_data.storage.retry import timeout

T = TypeVar("T")
TURNS = f"{manifest.UNFINISHED}/turns"
_CLAIM, _DELETING = "claim", "deleting"
_STAGED = ".staged-"
_PATIENCE = 2.0  # Seconds that another writer gets to finish: enough for a commit.
_SLOWEST_COPY = 10e6  # Bytes a second, inside an object store.
_DELETED_AT_ONCE = 64
_TRIES = 8
_jitter = random.SystemRandom()


class LostTurnError(ConflictError):
    """Another writer has taken the turn."""


@dataclass(frozen=True)
class TurnClaim:
    """The right to write a split's shared names, until it is taken away. Workers get a copy."""

    store: Store
    folder: str
    owner: str

    def url(self, name: str) -> str:
        return urls.join(self.folder, TURNS, self.owner, name)

    def is_held(self) -> bool:
        return self.store.exists(self.url(_CLAIM))

    def lost(self) -> LostTurnError:
        return LostTurnError(
            f"Another process has begun to write {urls.redact(self.folder)}, so this one stops. "
            "Run it again when that has finished."
        )

    def check(self) -> None:
        if not self.is_held():
            raise self.lost()

    @contextmanager
    def _staging(self, url: str) -> Iterator[str]:
        staged = self.url(uuid.uuid4().hex)
        if urls.is_local(url) and url.startswith(urls.join(self.folder, "columns") + "/"):
            staged = urls.join(urls.parent(url), _STAGED + urls.name(staged))
        try:
            yield staged
            self.check()
            self.store.move(staged, url)
        except BaseException:
            with suppress(OSError):
                self.store.remove(urls.parent(staged), [urls.name(staged)])
            raise

    @contextmanager
    def publishing(self, url: str) -> Iterator[Path]:
        """As `Store.publishing`, but the file appears only while the claim is held."""
        with self._staging(url) as staged, self.store.publishing(staged) as path:
            yield path

    def write(self, path: str, data: bytes) -> None:
        with self.publishing(urls.join(self.folder, path)) as file:
            file.write_bytes(data)

    def copy(self, source: str, target: str) -> None:
        with self._staging(urls.join(self.folder, target)) as staged:
            self.store.copy(urls.join(self.folder, source), staged)


class Turn:
    """One writer's turn, as a context manager.

    On a disk with locks, writers queue for it. Without `wait`, a held lock is an error at once.

    Attributes:
        files: The size of each file that was there at the start.
        doomed: Paths that an earlier writer may still delete.
        newest: The split's newest version. None if there is none, or if it is damaged and
            `replace_damaged` is set.
    """

    def __init__(
        self, store: Store, folder: str, *, wait: bool = True, replace_damaged: bool = False
    ) -> None:
        self.store, self.folder = store, folder
        self.claim = TurnClaim(store, folder, f"{processes.own_name()}-{uuid.uuid4().hex[:12]}")
        self.files: dict[str, int] = {}
        self.doomed: set[str] = set()
        self.newest: Manifest | None = None
        self.may_have_committed = False
        self._wait, self._replace_damaged = wait, replace_damaged

    def __enter__(self) -> "Turn":
        with ExitStack() as stack:
            if urls.is_local(self.folder):
                self._lock(stack)
            self._let_others_finish()
            stack.enter_context(self._claimed())
            self._stop_others()
            # List the files only now: a `deleting` list is removed after the files that it names.
            self.files = self.store.sizes(self.folder)
            try:
                self.newest = manifest.load(self.store, self.folder)
            except DataError:
                if not self._replace_damaged:
                    raise
            self.files |= ownership.linked_files(self.store, self.folder, self.newest)
            self.claim.check()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.__exit__(*error)  # type: ignore[arg-type]

    def _lock(self, stack: ExitStack) -> None:
        """With the lock, writers wait instead of stopping each other. They are safe without it."""
        os.makedirs(self.folder, exist_ok=True)
        if not stack.enter_context(local.locked(self.folder, wait=self._wait and timeout())):
            raise ConflictError(
                f"Another process is writing {self.folder}. Wait for it, or stop it."
            )

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        written = False
        try:
            self.store.write(self.claim.url(_CLAIM), b"")
            written = True
            yield
        except (OSError, DataError) as error:
            # A writer that takes the turn deletes files that this one is using.
            if not self.claim.is_held() if written else isinstance(error, FileNotFoundError):
                raise self.claim.lost() from error
            raise
        finally:
            with suppress(OSError):  # The next writer removes what stays.
                own = f"{TURNS}/{self.claim.owner}"
                self.store.remove(self.folder, [f"{own}/{_CLAIM}"])
                left = self.store.sizes(urls.join(self.folder, own))
                self.store.remove(self.folder, [f"{own}/{name}" for name in left])

    def _others(self) -> dict[str, int]:
        found = self.store.sizes(urls.join(self.folder, TURNS)).items()
        return {f"{TURNS}/{p}": size for p, size in found if not p.startswith(self.claim.owner)}

    def _staged_in_columns(self) -> dict[str, int]:
        """Unlike a listing of the split, this looks into folders that are symbolic links."""
        if not urls.is_local(self.folder):
            return {}
        pattern = f"columns/*/{_STAGED}{'[0-9a-f]' * 32}"
        return dict.fromkeys(glob.glob(pattern, root_dir=self.folder), 0)

    def _let_others_finish(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline and any(
            urls.name(path) == _CLAIM and not is_abandoned(path) for path in self._others()
        ):
            time.sleep(_jitter.uniform(0.02, 0.1))

    def _stop_others(self) -> None:
        self.store.remove(self.folder, [p for p in self._others() if urls.name(p) == _CLAIM])
        start = time.monotonic()
        while True:
            others = self._others() | self._staged_in_columns()
            self.claim.check()  # Or the files might be those of a later writer.
            lists = [p for p in others if urls.name(p) == _DELETING and not is_abandoned(p)]
            staged = [p for p in others if p not in lists and urls.name(p) != _CLAIM]
            if all(time.monotonic() - start >= self._move_time(p, others[p]) for p in staged):
                break
            time.sleep(0.1)
        self.store.remove(self.folder, staged)
        self.doomed = _read_deletion_lists(self.store, self.folder, lists)

    def _move_time(self, path: str, size: int) -> float:
        """Seconds for which a server may be busy with a move that began before the claim went.

        A live writer removes its staged file when the move has ended, which ends the wait.
        """
        if urls.is_local(self.folder):
            return 0
        return (min(timeout(), 1) if is_abandoned(path) else timeout()) + size / _SLOWEST_COPY

    def commit(self, after: Manifest) -> Manifest:
        """Replace the manifest with `after`. If this raises, the split has not changed."""
        before, data = self.newest, manifest.dump(after)
        after = manifest.parse(data, self.folder)
        # Delete left-over version files with higher numbers, which readers could take for newer.
        last = min(after.version, (before or after).version)
        self.remove(p for p in self.files if manifest.version_of(p) > last)
        if before and after.time:
            self._keep_in_history(before)
        earlier, self.may_have_committed = self.may_have_committed, True
        try:
            self.claim.write(manifest.NAME, data)
        except LostTurnError:
            self.may_have_committed = earlier
            raise
        except OSError:
            if not self._was_committed(after):
                self.may_have_committed = earlier
                raise
        self.newest = after
        if after.time:
            with suppress(OSError, ConflictError):  # Else the next writer does it.
                self._keep_in_history(after)
        return after

    def _keep_in_history(self, version: Manifest) -> None:
        path, data = manifest.version_path(version.version), manifest.dump(version)
        if self.store.read_optional(urls.join(self.folder, path)) != data:
            self.claim.write(path, data)
            self.files[path] = len(data)

    def _was_committed(self, after: Manifest) -> bool:
        """Whether a commit that raised was made all the same. Later writers may have added more."""
        newest = manifest.load(self.store, self.folder)
        if newest is None or newest == after or self.claim.is_held():
            return newest == after
        versions = manifest.history(self.store, self.folder, newest)
        if self.newest in versions:
            versions = versions[versions.index(self.newest) + 1 :]
        # Compare only these, since compacting gives a conversion other paths and another number.
        mine = after.fingerprint, after.change, after.time
        return any((v.fingerprint, v.change, v.time) == mine for v in versions)

    def remove(self, paths: Iterable[str]) -> None:
        """Delete files, in the order given. Any that are not the split's own stay."""
        given = list(paths)
        own = set(ownership.own_files({*self.files, *given})) if given else set()
        waiting = [path for path in given if path in own]
        for start in range(0, len(waiting), _DELETED_AT_ONCE):
            some = waiting[start : start + _DELETED_AT_ONCE]
            self.store.write(self.claim.url(_DELETING), json.dumps(some).encode())
            self.claim.check()
            self.store.remove(self.folder, some)
        if waiting:
            self.store.remove(self.folder, [f"{TURNS}/{self.claim.owner}/{_DELETING}"])
        for path in waiting:
            self.files.pop(path, None)

    def discard(self, paths: Iterable[str]) -> None:
        """Delete those of the files that no live version names."""
        unused = set(paths)
        if self.newest is not None:
            unused = manifest.unnamed(self.store, self.folder, self.newest, unused)
        # Delete records of progress last, so that the next run sees if this one was stopped here.
        self.remove(sorted(unused, key=lambda path: (path.startswith(manifest.UNFINISHED), path)))


def is_abandoned(path: str) -> bool:
    """Whether a file belongs to the turn of a process that is known to have ended."""
    return path.startswith(f"{TURNS}/") and processes.has_ended(path.removeprefix(f"{TURNS}/"))


def _read_deletion_lists(store: Store, folder: str, lists: Iterable[str]) -> set[str]:
    texts = (store.read_optional(urls.join(folder, path)) or b"[]" for path in lists)
    return {path for text in texts for path in json.loads(text)}


def pending_deletions(store: Store, folder: str) -> set[str]:
    """The paths that some writer has set out to delete."""
    found = (f"{TURNS}/{path}" for path in store.sizes(urls.join(folder, TURNS)))
    return _read_deletion_lists(store, folder, (p for p in found if urls.name(p) == _DELETING))


def in_turn(store: Store, folder: str, action: Callable[[Turn], T]) -> T:
    """Run a short action in a turn, and again in a new one if that is taken away."""
    for attempt in range(_TRIES - 1):
        with suppress(LostTurnError), Turn(store, folder) as turn:
            return action(turn)
        time.sleep(_jitter.uniform(0, 0.05 * 2**attempt))
    with Turn(store, folder) as turn:
        return action(turn)
