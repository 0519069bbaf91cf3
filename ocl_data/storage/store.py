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

from ocl_data.errors import ConfigError, NotFoundError, StorageError, missing_extra
from ocl_data.storage import local, urls
from ocl_data.storage.retry import Attempts, RefusedError, retrying, timeout
from ocl_data.types import Url

_BLOCK = 4 << 20
_LARGEST_S3_COPY = 5 << 30
# The protocols of object stores, each with the extra that installs its client.
_OBJECT_STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Keyed by process. A forked child keeps its parent's entries alive on purpose: finalising them
# would close connections that the parent still uses.
_clients: dict[tuple[int, str, str], Any] = {}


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
        self.caches_shards = bool(chosen)
        self.cache_dir = Path(urls.normalise(chosen or platformdirs.user_cache_dir("ocl_data")))
        self.cache_size = parse_size(cache_size or os.environ.get("OCL_DATA_CACHE_SIZE") or "50GB")

    def client(self, url: str) -> Any:
        """This process's HTTP client or fsspec filesystem for `url`."""
        protocol = "http" if urls.is_http(url) else url.partition("://")[0]
        shared = protocol in ("http", *_OBJECT_STORES)  # Other clients may be tied to one host.
        key = (os.getpid(), protocol if shared else url, repr(self.options))
        if key not in _clients:
            if all(pid != os.getpid() for pid, _, _ in _clients):
                import fsspec.asyn

                fsspec.asyn.reset_lock()
            _clients[key] = self._connect(protocol, url)
        return _clients[key]

    def _connect(self, protocol: str, url: str) -> Any:
        import fsspec

        from ocl_data.storage import http

        if protocol == "http":
            return http.Client(self.options)
        extra = _OBJECT_STORES.get(protocol)
        options = {"use_listings_cache": False, **self.options}
        if extra == "s3":
            config: dict[str, Any] = {"connect_timeout": timeout(), "read_timeout": timeout()}
            config["signature_version"] = "s3v4"
            options["config_kwargs"] = config | dict(self.options.get("config_kwargs", {}))
        try:
            if extra == "gcs":
                # fsspec's default for gs:// also speaks gRPC, which hangs in a forked worker.
                from gcsfs.core import GCSFileSystem

                return GCSFileSystem(**options)
            return fsspec.url_to_fs(url, **options)[0]
        except ImportError as error:
            if extra:
                raise missing_extra(f"Support for {protocol}://", extra) from error
            raise ConfigError(f"{urls.redact(url)}: {error}") from None
        except ValueError as error:
            raise ConfigError(urls.redact(f"{url}: {error}. Check the URL.")) from None

    def _fs(self, url: str) -> Any:
        if urls.is_http(url):
            raise ConfigError(
                f"{urls.redact(url)}: HTTP can only be read, and not listed. Name a split's "
                "folder or a brace pattern to read, and another kind of storage to write."
            )
        return self.client(url)

    def stat(self, url: str) -> tuple[int | None, str]:
        """The file's size, and a stamp that changes when it does (empty if there is none)."""

        def ask() -> tuple[int | None, str]:
            if urls.is_local(url):
                found = os.stat(url)
                return found.st_size, f"{found.st_mtime_ns}-{found.st_ctime_ns}"
            if urls.is_http(url):
                chunk = self.client(url).read_and_wait(url, 0, 1)
                return chunk.total, chunk.stamp
            info = self.client(url).info(url)
            names = ("ETag", "etag", "generation", "mtime", "created")
            return info["size"], str(next((info[name] for name in names if name in info), ""))

        return retrying(url, ask)

    def chunks(self, url: str, start: int = 0) -> Generator[bytes, None, None]:
        """The file from `start` on. A broken transfer goes on where it stopped."""
        attempts, stamps, furthest = Attempts(url), set(), start
        while True:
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
                            yield data
                return
            except Exception as error:
                if start > furthest:
                    furthest, attempts.failures = start, 0
                time.sleep(attempts.pause_after(error))

    def _transfer(self, url: str, start: int) -> Generator[tuple[bytes, object], None, None]:
        if urls.is_http(url):
            with closing(self.client(url).stream(url, start)) as chunks:
                yield from ((chunk.data, (chunk.total, chunk.stamp)) for chunk in chunks)
            return
        stamp = self.stat(url)
        with open(url, "rb") if urls.is_local(url) else self.client(url).open(url, "rb") as file:
            if start:
                file.seek(start)
            while data := file.read(_BLOCK):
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
            if urls.is_http(url):
                return bytes(self.client(url).read_and_wait(url, start, stop).data)
            return bytes(self.client(url).cat_file(url, start=start, end=stop))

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
        fs = self._fs(pattern)
        found = retrying(pattern, lambda: fs.glob(pattern))
        return sorted(_on_host_of(pattern, fs, path) for path in found)

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below a folder, by relative path. Empty if there is no such folder."""
        if urls.is_local(folder):
            return dict(local.files_below(folder))
        fs = self._fs(folder)
        root = fs._strip_protocol(folder).rstrip("/") + "/"
        with suppress(NotFoundError):
            listed = retrying(folder, lambda: fs.find(folder, detail=True))
            return {path.removeprefix(root): info["size"] for path, info in listed.items()}
        return {}

    @contextmanager
    def publishing(self, url: str) -> Iterator[Path]:
        """Give a local path to write. The file appears at `url` whole or not at all."""
        if urls.is_local(url):
            with local.atomic(url) as path:
                yield path
            return
        if "::" in url.partition("://")[0]:
            raise ConfigError(
                f"{urls.redact(url)} cannot be written, because it is a chained URL. Name the "
                "storage itself: leave out `::` and what comes before it."
            )
        fs = self._fs(url)
        with tempfile.TemporaryDirectory(prefix="ocl_data-") as folder:
            path = Path(folder, "file")
            yield path
            if url.partition("://")[0] in _OBJECT_STORES:  # Their uploads are atomic.
                retrying(url, lambda: fs.put_file(str(path), url))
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
        if target.partition("://")[0] in _OBJECT_STORES:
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
                target, lambda: local.in_folder(Path(target), lambda: local.replace(source, target))
            )
        elif target.partition("://")[0] in _OBJECT_STORES:
            self.copy(source, target)
        else:
            fs = self._fs(target)
            retrying(target, lambda: fs.makedirs(urls.parent(target), exist_ok=True))
            retrying(target, lambda: fs.mv(source, target))
            return
        with suppress(OSError):  # A copy leaves the source. So may a rename of a hard link.
            self.remove(urls.parent(source), [urls.name(source)])

    def remove(self, folder: str, paths: list[str]) -> None:
        """Delete files below a folder, and the subfolders that this empties."""
        for path in paths:
            url = urls.join(folder, path)
            remove = os.remove if urls.is_local(url) else self._fs(url).rm_file
            with suppress(NotFoundError):
                retrying(url, lambda: remove(url))  # noqa: B023
            if urls.is_local(url):
                with suppress(OSError):
                    for above in Path(path).parents[:-1]:
                        Path(folder, above).rmdir()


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
