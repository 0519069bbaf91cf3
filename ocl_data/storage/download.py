"""Downloads that resume and retry. A file gets its name only when it has been verified.

Locks need not reach other machines, so a process owns an unfinished file by its name: it renames
`*.part` to `*.part-<process>` while it writes, and back if it fails.
"""

import glob
import hashlib
import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ocl_data.errors import DataError, StorageError
from ocl_data.runtime.progress import progress_bar
from ocl_data.storage import local, processes, urls
from ocl_data.storage.retry import retrying, timeout
from ocl_data.storage.store import Store

log = logging.getLogger(__name__)
_PART = re.compile(r"\.part(-[0-9a-f]{16}-\d+-[0-9a-f]{8})?")
_IDLE_SECONDS = 120  # After this long without a write, another machine's download counts as dead.


def _parts(path: Path) -> list[Path]:
    found = path.parent.glob(f"{glob.escape(path.name)}.part*")
    return sorted(part for part in found if _PART.fullmatch(part.name.removeprefix(path.name)))


def bytes_begun(path: Path) -> int:
    """How much earlier tries have fetched of `path`."""
    with suppress(FileNotFoundError):
        return max((part.stat().st_size for part in _parts(path)), default=0)
    return 0


def check_free_disk(folder: Path, needed: int) -> None:
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise StorageError(
            f"{folder} needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free. "
            "Free some space, or choose another folder with --raw."
        )


def mismatch(path: Path, size: int | None, checksum: str | None) -> str | None:
    """How a file differs from its published size and checksum (`sha256:...` or `md5:...`)."""
    found = path.stat().st_size
    if size is not None and found != size:
        return f"it has {found:,} bytes instead of {size:,}"
    if checksum is None:
        return None
    algorithm, _, expected = checksum.partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with (
        path.open("rb") as file,
        progress_bar(f"Checking {path.name}", found, in_bytes=True) as add,
    ):
        while block := file.read(1 << 20):
            digest.update(block)
            add(len(block))
    if digest.hexdigest() != expected:
        return f"its {algorithm} is {digest.hexdigest()} instead of {expected}"
    return None


def probe(store: Store, url: str) -> tuple[int | None, str]:
    """As `Store.stat`, but a web server is given up after two timeouts and not after all tries."""
    if not urls.is_http(url):
        return store.stat(url)
    patience = 2 * timeout()
    deadline = time.monotonic() + patience

    def ask() -> tuple[int | None, str]:
        try:
            chunk = store.client(url).read_and_wait(url, 0, 1)
        except Exception as error:
            if time.monotonic() < deadline:
                raise
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise StorageError(
                f"{urls.redact(url)}: gave up after {patience:g} s ({urls.redact(cause)}). For a "
                "slow server, raise OCL_DATA_TIMEOUT."
            ) from None
        return chunk.total, chunk.stamp

    return retrying(url, ask)


def download(
    store: Store,
    url: str,
    path: Path,
    problem: Callable[[Path], str | None],
    published_size: int | None = None,
) -> None:
    """Fetch `url` to `path`, resuming an earlier try. `problem` says what is wrong with a file."""
    own = path.with_name(f"{path.name}.part-{processes.own_name()}-{uuid.uuid4().hex[:8]}")
    stamp_path = path.with_name(f"{path.name}.stamp")
    path.parent.mkdir(parents=True, exist_ok=True)
    with local.locked(path.parent):
        if path.exists():  # Another conversion fetched it while we waited.
            return
        size, stamp = probe(store, url)
        if size is not None and published_size not in (None, size):
            # Refused at once, so that an error page does not replace another address's part.
            raise DataError(
                f"{urls.redact(url)} is not the published file: it has {size:,} bytes instead of "
                f"{published_size:,}. For an excerpt, pass --partial."
            )
        if not _take_over(path, own):
            return
        try:
            _fetch_rest(store, url, own, size, stamp_path, f"{size} {stamp}")
            if found := mismatch(own, size, None) or problem(own):
                own.unlink()
                stamp_path.unlink(missing_ok=True)
                raise DataError(
                    f"{urls.redact(url)} is not the published file: {found}. It was discarded. Run "
                    "again or try another --mirror; for an excerpt, pass --partial."
                )
            if path.exists():  # Another machine was first, and may be reading its copy.
                own.unlink()
            else:
                own.rename(path)
            stamp_path.unlink(missing_ok=True)
        except FileNotFoundError as error:
            if error.filename != str(own):
                raise
            if not path.exists():
                raise StorageError(
                    f"Another machine has taken over the download of {path}. Run again."
                ) from None
        finally:
            with suppress(FileNotFoundError):
                own.rename(path.with_name(f"{path.name}.part"))


def _take_over(path: Path, own: Path) -> bool:
    """Rename what an earlier try left to `own`. False if another process finishes the file."""
    announced = False
    while parts := _parts(path):
        for part in parts:
            owner = part.name.removeprefix(f"{path.name}.part").removeprefix("-")
            with suppress(FileNotFoundError):
                is_idle = time.time() - part.stat().st_mtime > _IDLE_SECONDS
                if not path.exists() and (not owner or is_idle or processes.has_ended(owner)):
                    part.rename(own)
                    own.touch()
                    return True
        if path.exists():
            return False
        if not announced:
            log.info("Waiting for another machine's download of %s", path.name)
            announced = True
        time.sleep(0.2)
    return not path.exists()


def _fetch_rest(
    store: Store, url: str, part: Path, size: int | None, stamp_path: Path, stamp: str
) -> None:
    start = part.stat().st_size if part.exists() else 0
    changed_on_server = False
    with suppress(FileNotFoundError):
        changed_on_server = stamp_path.read_text() != stamp
    if changed_on_server or (size is not None and start > size):
        part.unlink(missing_ok=True)  # Not truncated: an owner that only stalled may write again.
        start = 0
    with (
        part.open("r+b" if start else "wb") as file,
        progress_bar(f"Downloading {stamp_path.stem}", size, in_bytes=True) as advance,
    ):
        stamp_path.write_text(stamp)
        file.seek(start)  # Not appended, so that such an owner writes the same bytes to one place.
        advance(start)
        for data in store.chunks(url, start) if start != size else ():
            file.write(data)
            advance(len(data))
