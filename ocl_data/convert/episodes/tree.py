"""Raw files below a local folder or a URL, which are read whole or by range."""

import contextlib
import errno
import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from ocl_data.convert.files import Files, is_junk
from ocl_data.convert.formats.text import decode_text, read_json
from ocl_data.convert.raw import Raw
from ocl_data.errors import ConfigError, DataError, NotFoundError, OclDataError
from ocl_data.shards.codecs.compression import BROKEN
from ocl_data.shards.limits import Limits
from ocl_data.storage import Store, urls
from ocl_data.storage.on_disk import OnDisk

T = TypeVar("T")
_LFS_POINTER = b"version https://git-lfs"
_READ_AHEAD = 256 << 10
# What h5py, pyarrow, zipfile and NumPy raise for a damaged file.
_UNREADABLE: Any = (OSError, ValueError, LookupError, RuntimeError, zipfile.BadZipFile, *BROKEN)


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Every failure to read in this block begins with `where`."""
    try:
        yield
    except (DataError, NotFoundError, ConfigError) as error:
        raise type(error)(f"{where}: {error}") from error
    except OclDataError:
        raise
    except _UNREADABLE as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE):
            raise
        raise DataError(
            f"{where}: it is cut or damaged ({type(error).__name__}: {error}). Replace the file."
        ) from error


class FileStat(NamedTuple):
    size: int
    stamp: str  # Changes when the file does.


class _RemoteFile(io.RawIOBase):
    def __init__(self, store: Store, url: str, size: int) -> None:
        self._store, self._url, self._size, self._at = store, url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._size)
        data = self._store.read_range(self._url, self._at, stop) if self._at < stop else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class SlicedFile(OnDisk):
    """An `OnDisk` for a file without a descriptor. A slice moves the file's position."""

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        self.file.seek(start)
        return self.file.read(max(stop - start, 0))


@dataclass(frozen=True)
class RawTree:
    """The files below `root`, by relative path. `only` is set if `--raw` names one file."""

    store: Store
    root: str
    only: str = ""

    @classmethod
    def of(cls, raw: Raw, endings: tuple[str, ...] = ()) -> "RawTree":
        """`endings` are those of the files that `--raw` may name in place of a folder."""
        place = urls.normalise(raw.given or raw.root)
        if not urls.is_local(place):
            is_file = urls.name(place).lower().endswith(endings)
        elif not os.path.exists(place):
            raise NotFoundError(f"{place} does not exist. Name your files with --raw.")
        elif (is_file := os.path.isfile(place)) and not place.lower().endswith(endings):
            files = f", or a file that ends in {' or '.join(endings)}" if endings else ""
            raise ConfigError(f"--raw is {place}. Name the dataset's unpacked folder{files}.")
        if is_file:
            return cls(raw.store, urls.parent(place), urls.name(place))
        return cls(raw.store, place)

    def url(self, path: str) -> str:
        if path.startswith("/") or ".." in path.split("/") or "://" in path:
            raise DataError(f"{path!r} points outside {self.root}. Make it relative to that.")
        return urls.join(self.root, path) if path else self.root

    def where(self, path: str = "") -> str:
        return urls.redact(self.url(path))

    def stat(self, path: str) -> FileStat | None:
        """None if there is no such file."""
        try:
            if urls.is_local(self.root):  # Without the ctime, which `chmod` changes.
                found = os.stat(self.url(path))
                return FileStat(found.st_size, str(found.st_mtime_ns))
            size, stamp = self.store.stat(self.url(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileStat(size or 0, stamp)

    def stats(self, paths: Iterable[str]) -> dict[str, FileStat]:
        """Of those files that exist. Storage that can be listed is asked only once."""
        is_listed = not (urls.is_local(self.root) or urls.is_http(self.root) or self.only)
        stat = self.files().get if is_listed else self.stat
        return {path: found for path in dict.fromkeys(paths) if (found := stat(path))}

    def files(self, folder: str = "") -> dict[str, FileStat]:
        """All files below a folder, without hidden ones and the like."""
        if self.only:
            return {self.only: self.required(self.only)}
        if urls.is_local(self.root):
            return {path: self.required(path) for path in Files(Path(self.root)).list(folder)}
        listed, prefix = self.store.remote_files(self.url(folder)), f"{folder}/".lstrip("/")
        return {prefix + p: FileStat(*listed[p]) for p in sorted(listed) if not is_junk(p)}

    def required(self, path: str) -> FileStat:
        if (found := self.stat(path)) is None:
            raise self.missing(path)
        return found

    def missing(self, path: str) -> NotFoundError:
        return NotFoundError(f"{self.where(path)} is missing. Restore it.")

    def _refuse_pointer(self, path: str, start: bytes) -> None:
        if start.startswith(_LFS_POINTER):
            raise DataError(f"{self.where(path)} is only a Git LFS pointer. Run `git lfs pull`.")

    def open(self, path: str) -> IO[bytes]:
        """A file that can seek."""
        size, url = self.required(path).size, self.url(path)
        if urls.is_local(url):
            file: IO[bytes] = self.store.open(url)
        else:
            file = io.BufferedReader(_RemoteFile(self.store, url, size), _READ_AHEAD)
        if size < 1024:
            self._refuse_pointer(path, self.store.read(url))
        return file

    def read(self, path: str) -> bytes:
        """A whole file. One past `member_bytes` is refused."""
        url, limits, pieces = self.url(path), Limits(), list[bytes]()
        if urls.is_local(url):
            size = self.required(path).size
            with naming(self.where(path)):
                limits.check("member_bytes", size)
        size = 0
        for piece in self.store.chunks(url):
            pieces.append(piece)
            limits.check("member_bytes", size := size + len(piece))
        self._refuse_pointer(path, pieces[0] if pieces else b"")
        return b"".join(pieces)

    def text(self, path: str) -> str:
        """Without byte order marks and DOS's mark of the end, and with Unix line ends."""
        text = decode_text(self.read(path), self.where(path)).replace("\ufeff", "")
        return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")

    def json(self, path: str, shape: type[T]) -> T:
        return read_json(self.text(path), self.where(path), shape)
