"""Whole-file operations on any fsspec URL."""

import glob
import io
import os
import shutil
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from ocl_data.errors import ConfigError, NotFoundError, StorageError
from ocl_data.storage import clients, credentials, encoding, local, pauses, urls
from ocl_data.storage.clients import OBJECT_STORES
from ocl_data.storage.retry import Attempts, RefusedError, retrying
from ocl_data.types import Url

_BLOCK = 4 << 20
_LARGEST_S3_COPY = 5 << 30


class Store:
    """Storage options and cache settings. Holds no connection, so it forks and pickles."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        cache_dir: Url | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        self.options = dict(options or {})
        chosen = cache_dir or os.environ.get("OCL_DATA_CACHE")
        self.cache_dir = Path(urls.normalise(chosen or platformdirs.user_cache_dir("ocl_data")))
        if cache_size is None or cache_size == "":
            cache_size = os.environ.get("OCL_DATA_CACHE_SIZE") or "50GB"
        self.cache_size = parse_size(cache_size)
        if self.cache_size < 0:
            raise ConfigError(f"The cache size is {cache_size!r}. To keep no shards, set it to 0.")
        self.caches_shards = bool(chosen) and self.cache_size > 0

    def may_cache(self, url: str) -> bool:
        """Whether whole copies of the shard at `url` are kept. The Hub's are by default."""
        if urls.is_hub(url):
            return self.cache_size > 0
        return self.caches_shards and not urls.is_local(url)

    def client(self, url: str) -> Any:
        """This process's HTTP client or fsspec filesystem to read `url` with."""
        return clients.get(url, self.options, web=clients.is_web(url))

    def _fs(self, url: str) -> Any:
        if urls.is_http(url):
            raise ConfigError(
                f"{urls.redact(url)}: HTTP can only be read, and not listed. Name a split's "
                "folder or a brace pattern to read, and another kind of storage to write."
            )
        return clients.get(url, self.options, web=False)

    def _lister(self, url: str) -> Any:
        fs = self._fs(url)
        if clients.is_web(url):  # HfFileSystem keeps listings, whatever `use_listings_cache` says.
            fs.invalidate_cache()
        return fs

    def stat(self, url: str) -> tuple[int | None, str]:
        """The file's size, and a stamp that changes when it does (empty if there is none)."""

        def ask() -> tuple[int | None, str]:
            if urls.is_local(url):
                found = os.stat(url)
                return found.st_size, f"{found.st_mtime_ns}-{found.st_ctime_ns}"
            if clients.is_web(url):
                chunk = self.client(url).read_and_wait(url, 0, 1)
                return chunk.total, chunk.stamp
            info = self.client(url).info(url)
            if encoding.is_gzipped(url, info.get("contentEncoding") or info.get("ContentEncoding")):
                raise encoding.unreadable(url, "gzip")
            return info["size"], _stamp(info)

        return retrying(url, ask)

    def chunks(self, url: str, start: int = 0) -> Generator[bytes, None, None]:
        """The file from `start` on. A broken transfer goes on where it stopped."""
        attempts, stamps, furthest = Attempts(url), set(), start
        while True:
            pauses.wait(url)
            try:
                with closing(self._transfer(url, start)) as transfer:
                    for data, stamp in transfer:
                        stamps.add(stamp)
                        if len(stamps) > 1:
                            raise StorageError(
                                f"{urls.redact(url)} was replaced while it was read. Run again."
                            )
                        start += len(data)
                        if data:
                            credentials.note_accepted(url)
                            yield data
                return
            except Exception as error:
                if start > furthest:
                    furthest, attempts.failures = start, 0
                time.sleep(attempts.pause_after(error))

    def _transfer(self, url: str, start: int) -> Generator[tuple[bytes, object], None, None]:
        if clients.is_web(url):
            with closing(self.client(url).stream(url, start)) as chunks:
                yield from ((chunk.data, (chunk.total, chunk.stamp)) for chunk in chunks)
            return
        stamp = self.stat(url)
        with open(url, "rb") if urls.is_local(url) else self.client(url).open(url, "rb") as file:
            if start:
                file.seek(start)
            while data := file.read(_BLOCK):
                if not start and data.startswith(b"\x1f\x8b") and _is_json_object(url):
                    raise encoding.unreadable(url, "gzip")  # s3fs does not tell the encoding.
                start += len(data)
                yield data, stamp

    def open(self, url: str) -> BinaryIO:
        """The file as a buffered stream that reads forward."""
        if urls.is_local(url):
            return retrying(url, lambda: open(url, "rb"))
        return as_file(self.chunks(url))

    def read(self, url: str) -> bytes:
        return b"".join(self.chunks(url))

    def read_range(self, url: str, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or fewer if the file ends before `stop`."""

        def attempt() -> bytes:
            if urls.is_local(url):
                with open(url, "rb") as file:
                    file.seek(start)
                    left = max(os.fstat(file.fileno()).st_size - start, 0)
                    return file.read(min(stop - start, left))  # `read` allocates all it is asked.
            if clients.is_web(url):
                return bytes(self.client(url).read_and_wait(url, start, stop).data)
            return clients.read_range(self.client(url), url, start, stop)

        return retrying(url, attempt)

    def read_optional(self, url: str, *, hidden_is_absent: bool = False) -> bytes | None:
        """None if the file is absent, or with `hidden_is_absent` if access to it is refused.

        A bucket that may not be listed answers 403 for an absent file.
        """
        try:
            return self.read(url)
        except NotFoundError:
            return None
        except RefusedError:
            if hidden_is_absent:
                return None
            raise

    def exists(self, url: str) -> bool:
        try:
            if urls.is_local(url):  # Unlike `stat`, `open` is never answered from NFS's cache.
                self.open(url).close()
            else:
                self.stat(url)
        except NotFoundError:
            return False
        return True

    def glob(self, pattern: str) -> list[str]:
        if urls.is_local(pattern):
            return sorted(glob.glob(pattern, recursive=True))
        found = retrying(pattern, lambda: self._lister(pattern).glob(pattern))
        fs = self._fs(pattern)
        return sorted(_on_host_of(pattern, fs, path) for path in found)

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below a folder, by relative path. Empty if there is no such folder."""
        if urls.is_local(folder):
            return dict(local.files_below(folder))
        return {path: size for path, (size, _) in self.remote_files(folder).items()}

    def remote_files(self, folder: str) -> dict[str, tuple[int, str]]:
        """As `sizes`, with each file's size and stamp, from one listing."""
        with suppress(NotFoundError):
            listed = retrying(folder, lambda: self._lister(folder).find(folder, detail=True))
            root = self._fs(folder)._strip_protocol(folder).rstrip("/") + "/"
            return {
                p.removeprefix(root): (info["size"], _stamp(info)) for p, info in listed.items()
            }
        return {}

    @contextmanager
    def publishing(self, url: str) -> Iterator[Path]:
        """Give a local path to write. The file appears at `url` whole or not at all."""
        if urls.is_local(url):
            in_cache = url.startswith(f"{self.cache_dir}/indexes/")
            with local.atomic(url, private=in_cache) as path:
                yield path
            return
        if "::" in url.partition("://")[0]:
            raise ConfigError(
                f"{urls.redact(url)} cannot be written, because it is a chained URL. Name the "
                "storage itself: leave out `::` and what comes before it."
            )
        fs = retrying(url, lambda: self._fs(url), is_request=False)
        with tempfile.TemporaryDirectory(prefix="ocl_data-") as folder:
            path = Path(folder, "file")
            yield path
            if url.partition("://")[0] in OBJECT_STORES:  # Their uploads are atomic.
                retrying(url, lambda: self._fs(url).put_file(str(path), url))
                return
            temporary = urls.join(urls.parent(url), local.TEMPORARY + path.parent.name)
            retrying(url, lambda: fs.makedirs(urls.parent(url), exist_ok=True))
            try:
                retrying(url, lambda: fs.put_file(str(path), temporary))
                retrying(url, lambda: fs.mv(temporary, url))
            except BaseException:
                with suppress(OSError):
                    self.remove(urls.parent(url), [urls.name(temporary)])
                raise

    def write(self, url: str, data: bytes) -> None:
        with self.publishing(url) as path:
            path.write_bytes(data)

    def copy(self, source: str, target: str) -> None:
        """Copy within one storage, to a new name. It appears whole or not at all."""
        if target.partition("://")[0] in OBJECT_STORES:
            retrying(source, lambda: self._copy_object(source, target))
            return
        if urls.is_local(target):
            real = os.path.realpath(source)  # A relative symbolic link would break in a new folder.
            with suppress(OSError):  # A hard link takes no space, where the filesystem has them.
                return local.in_folder(Path(target), lambda: os.link(real, target))
        with self.open(source) as given, self.publishing(target) as path, path.open("wb") as file:
            shutil.copyfileobj(given, file, _BLOCK)

    def _copy_object(self, source: str, target: str) -> None:
        fs = self._fs(target)
        if not target.startswith(("s3://", "s3a://")) or fs.size(source) > _LARGEST_S3_COPY:
            fs.cp_file(source, target)
            return
        # One request, which fails if the source is deleted. s3fs's copy in parts might not.
        given, (bucket, key, _) = fs.split_path(source), fs.split_path(target)
        copied = {"Bucket": given[0], "Key": given[1]}
        fs.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=copied)

    def move(self, source: str, target: str) -> None:
        """Replace `target` in one step. Fails if `source` has been deleted."""
        if urls.is_local(target):
            retrying(
                target, lambda: local.in_folder(Path(target), lambda: os.replace(source, target))
            )
        elif target.partition("://")[0] in OBJECT_STORES:
            self.copy(source, target)
        else:
            fs = self._fs(target)
            retrying(target, lambda: fs.makedirs(urls.parent(target), exist_ok=True))
            retrying(target, lambda: fs.mv(source, target))
            return
        with suppress(OSError):  # A copy leaves the source. So may a rename of a hard link.
            self.remove(urls.parent(source), [urls.name(source)])

    def _remove_file(self, url: str) -> None:
        (os.remove if urls.is_local(url) else self._fs(url).rm_file)(url)

    def remove(self, folder: str, paths: list[str]) -> None:
        """Delete files below a folder, and the subfolders that this empties."""
        for path in paths:
            url = urls.join(folder, path)
            with suppress(NotFoundError):
                retrying(url, lambda: self._remove_file(url))  # noqa: B023
            if urls.is_local(url):
                with suppress(OSError):
                    for above in Path(path).parents[:-1]:
                        Path(folder, above).rmdir()


def _stamp(info: Mapping[str, Any]) -> str:
    names = ("ETag", "etag", "generation", "blob_id", "mtime", "created")
    return str(next((info[name] for name in names if name in info), ""))


def _is_json_object(url: str) -> bool:
    return urls.protocol(url) in OBJECT_STORES and url.endswith(".json")


def _on_host_of(pattern: str, fs: Any, path: str) -> str:
    """The URL of a listed path, keeping the host that some protocols strip."""
    stripped = fs._strip_protocol(pattern)
    if pattern.endswith(stripped):
        return pattern.removesuffix(stripped) + path
    return str(fs.unstrip_protocol(path))


def as_file(chunks: Generator[bytes, None, None]) -> BinaryIO:
    """A buffered stream that reads forward through chunks, none of which may be empty."""
    return io.BufferedReader(_Chunks(chunks), 1 << 16)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._chunks.close()
        super().close()


def parse_size(size: int | str) -> int:
    """Bytes, from a number or a text such as `500MB` or `2TB`."""
    text = str(size).strip().upper().removesuffix("B")
    base = 1024 if text.endswith("I") else 1000
    text = text.removesuffix("I")
    power = "KMGT".find(text[-1:] or "?") + 1
    try:
        return int(float(text[:-1] if power else text) * base**power)
    except (ValueError, OverflowError):
        raise ConfigError(f"{size!r} is not a size. Write bytes, or '500MB' or '2TB'.") from None
