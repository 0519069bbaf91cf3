"""Downloads that resume and retry. A file is called `*.part` until it has been verified."""

import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ocl_data.errors import DataError, StorageError
from ocl_data.runtime.progress import progress_bar
from ocl_data.storage import local, urls
from ocl_data.storage.retry import retrying, timeout
from ocl_data.storage.store import Store


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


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
    partial, stamp_path = partial_path(path), path.with_name(f"{path.name}.stamp")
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
        start = partial.stat().st_size if partial.exists() else 0
        changed_on_server = stamp_path.exists() and stamp_path.read_text() != f"{size} {stamp}"
        if changed_on_server or (size is not None and start > size):
            start = 0
        with (
            partial.open("ab" if start else "wb") as file,
            progress_bar(f"Downloading {path.name}", size, in_bytes=True) as advance,
        ):
            stamp_path.write_text(f"{size} {stamp}")
            advance(start)
            for data in store.chunks(url, start) if start != size else ():
                file.write(data)
                advance(len(data))
        stamp_path.unlink()
        if found := mismatch(partial, size, None) or problem(partial):
            partial.unlink()
            raise DataError(
                f"{urls.redact(url)} is not the published file: {found}. It was discarded. Run "
                "again or try another --mirror; for an excerpt, pass --partial."
            )
        partial.rename(path)
