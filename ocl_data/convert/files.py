"""Raw files by relative path, in a folder or inside an archive that stays packed."""

import functools
import os
import re
import shutil
import tarfile
import unicodedata
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash
from isal import igzip

from ocl_data.convert.formats import tfrecord
from ocl_data.errors import DataError, NotFoundError
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.codecs.compression import BROKEN
from ocl_data.shards.limits import LimitError, Limits
from ocl_data.shards.tars import ForwardFile, StrictHeader
from ocl_data.storage import local, processes
from ocl_data.storage.download import check_free_disk
from ocl_data.types import names

T = TypeVar("T")
_BROKEN: Any = (zipfile.BadZipFile, tarfile.TarError, *BROKEN)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html)\b", re.IGNORECASE)


def is_junk(path: str) -> bool:
    """Files that an operating system leaves beside the data."""
    parts = path.split("/")
    return any(p.startswith(".") or p in ("__MACOSX", "Thumbs.db", "desktop.ini") for p in parts)


@contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        raise DataError(
            f"{archive} is cut or damaged ({error}). Delete it and run again to fetch it anew, or "
            "replace it with a whole copy."
        ) from error


def wrong_format(path: Path, name: str) -> str | None:
    """Why the file at `path` is not of the format that `name` ends in. None if it seems to be."""
    with path.open("rb") as file:
        start = file.read(512)
    suffix = Path(name).suffix.lower()
    if _WEB_PAGE.match(start) and suffix not in (".html", ".htm"):
        return "it is a web page"
    if suffix == ".zip" and not zipfile.is_zipfile(path):
        return "it is not a whole zip file"
    if suffix == ".tar" and not (tarfile.is_tarfile(path) or zipfile.is_zipfile(path)):
        return "it is not a tar file"
    if suffix in (".gz", ".tgz") and not start.startswith(b"\x1f\x8b"):
        return "it is not a gzip file"
    if suffix.startswith(".tfrecord"):
        try:
            next(tfrecord.read_records(path), None)  # A file without records is valid.
        except DataError:
            return "it is not a TFRecord file"
    return None


def _is_plain_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:"):
            return True
    except tarfile.TarError:
        return False


def _check_size(size: int, where: Callable[[], str]) -> None:
    try:
        Limits().check("member_bytes", size)
    except LimitError as error:
        raise LimitError(f"{where()} is too large: {error}") from None


class _Packed(NamedTuple):
    size: int  # As the archive declares it. No more than that is unpacked.
    read: Callable[[], bytes]


def _unzip(packed: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with packed.open(entry) as file:
        return file.read(entry.file_size + 1)  # Without a size, it inflates whatever is there.


@functools.lru_cache(maxsize=16)
def _open_archive(archive: Path, pid: int, stamp: str) -> dict[str, _Packed]:
    """An entry for each file, and for each folder with its slash.

    Cached by `pid`, as forked processes share file positions.
    """
    if zipfile.is_zipfile(archive) or archive.suffix == ".zip":
        packed = zipfile.ZipFile(archive)
        entries = packed.infolist()
        if any(e.flag_bits & 1 or e.compress_type not in _ZIP_METHODS for e in entries):
            raise DataError(
                f"{archive} has a password, or a compression that Python lacks, such as Deflate64. "
                "Unpack it, and name that folder."
            )
        return {
            _normalise(e.filename): _Packed(e.file_size, functools.partial(_unzip, packed, e))
            for e in entries
        }

    if archive.suffix.lower() != ".tar" and not _is_plain_tar(archive):
        raise DataError(
            f"{archive} is not a folder, a zip or a plain tar. If it is an archive of another "
            "kind, unpack it and name that folder."
        )

    def read(offset: int, size: int) -> bytes:
        with archive.open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    members = {}
    with tarfile.open(archive, "r:", tarinfo=StrictHeader) as tar:
        for member in tar:
            if member.islnk() or member.issym() or member.issparse():
                raise DataError(
                    f"{member.name} in {archive} is a link or a sparse file. Unpack the archive."
                )
            if member.isreg() or (member.isdir() and member.name != "."):
                name = _normalise(f"{member.name}/" if member.isdir() else member.name)
                reader = functools.partial(read, member.offset_data, member.size)
                members[name] = _Packed(member.size, reader)
    return members


def _normalise(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _raise(error: OSError) -> None:
    """For a folder that cannot be listed. Callers report an absent one themselves."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _empty_folders(paths: Sequence[str]) -> list[str]:
    """Among files, and folders with their slash."""
    filled = {path.rstrip("/").rpartition("/")[0] for path in paths if not is_junk(path)}
    return sorted({path[:-1] for path in paths if path.endswith("/")} - filled)


def _size_and_time(path: str | Path) -> str:
    found = os.stat(path)
    return f"{found.st_size}:{found.st_mtime_ns}"


@dataclass(frozen=True)
class Files:
    """The files below `root`, which is a folder, a zip or a plain tar."""

    root: Path

    def _members(self) -> dict[str, _Packed] | None:
        if not self.root.is_file():
            return None
        with _reading(self.root):
            return _open_archive(self.root, os.getpid(), _size_and_time(self.root))

    def where(self, path: str) -> str:
        return f"{path} in {self.root}" if self.root.is_file() else str(self.root / path)

    def spelled(self, path: str) -> str:
        """The path as it is stored. macOS stores an accent as a separate character."""
        forms = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
        return path if path.isascii() else next(filter(self.exists, (path, *forms)), path)

    def exists(self, path: str) -> bool:
        members = self._members()
        return (self.root / path).is_file() if members is None else path in members

    def read(self, path: str) -> bytes:
        """A whole file. One past `member_bytes` is refused before any of it is read."""
        path, members = path if self.exists(path) else _normalise(path), self._members()
        if ".." in path.split("/") or path.startswith("/"):
            raise DataError(f"{path!r} points outside {self.root}. Make it relative to that.")
        path = self.spelled(path)
        if not self.exists(path):
            raise NotFoundError(
                f"{self.where(path)} is missing. Restore it, or remove it from the list or the "
                "annotations that name it."
            )
        size = os.path.getsize(self.root / path) if members is None else members[path].size
        _check_size(size, lambda: self.where(path))
        with _reading(self.root):
            return (self.root / path).read_bytes() if members is None else members[path].read()

    def parse(self, path: str, parser: Callable[[bytes, str], T]) -> T:
        """Call `parser` with a file's bytes and with its location, for error messages."""
        return parser(self.read(path), self.where(path))

    def walk(self, folder: str = "") -> tuple[list[str], list[str]]:
        """All files below a folder, and the folders without any that is not junk. Both sorted."""
        if (members := self._members()) is not None:
            paths = [path for path in members if not folder or path.startswith(f"{folder}/")]
            return sorted(p for p in paths if p[-1] != "/"), _empty_folders(paths)
        paths, above = [], {str(self.root / folder): set[str]()}
        for at, folders, found in os.walk(self.root / folder, onerror=_raise, followlinks=True):
            if (real := os.path.realpath(at)) in (parents := above.pop(at)):
                raise DataError(f"{at} is a link to a folder that holds it. Remove the link.")
            above |= {os.path.join(at, name): parents | {real} for name in folders}
            inside = f"{Path(at).relative_to(self.root).as_posix()}/".removeprefix("./")
            paths += [inside, *(inside + name for name in found)]
        return sorted(p for p in paths if p and p[-1] != "/"), _empty_folders(paths)

    def list(self, folder: str = "") -> list[str]:
        """The files below a folder, sorted, without hidden ones and the like (see `is_junk`)."""
        return [path for path in self.walk(folder)[0] if not is_junk(path)]

    def stamp(self, *paths: str) -> str:
        """A text that changes when one of these files, or a file in these folders, does."""
        if self.root.is_file():
            return _size_and_time(self.root)
        digest = xxhash.xxh3_128()
        for path in paths or [""]:
            for file in [path] if self.exists(path) else self.list(path):
                if os.path.exists(full := f"{self.root}/{file}"):
                    digest.update(os.fsencode(f"{file}:{_size_and_time(full)}\n"))
        return digest.hexdigest()


def _is_from(note: Path, archive: Path) -> bool:
    try:
        return note.read_text() == _size_and_time(archive)
    except FileNotFoundError:
        return False


def unpack(archive: Path, keep: Sequence[str]) -> Path:
    """Unpack the files that match `keep` from a gzipped tar, which cannot be read in place.

    The folder appears whole, by a rename. The lock only saves a second process the work.
    """
    target, prefix = archive.with_name(f"{archive.name}.unpacked"), f".{archive.name}.unpacking-"
    with local.locked(archive.parent):
        if target.exists():
            if _is_from(target / ".from", archive):
                return target
            shutil.rmtree(target)
        for name in os.listdir(archive.parent):
            if name.startswith(prefix) and processes.has_ended(name.removeprefix(prefix)):
                shutil.rmtree(archive.with_name(name), ignore_errors=True)
        own = archive.with_name(f"{prefix}{processes.own_name()}-{uuid.uuid4().hex[:8]}")
        own.mkdir()
        try:
            _unpack_into(own, archive, names(keep))
            (own / ".from").write_text(_size_and_time(archive))
            own.rename(target)
        except OSError:
            if not _is_from(target / ".from", archive):  # Else another machine was first.
                raise
        finally:
            shutil.rmtree(own, ignore_errors=True)
    return target


def _unpack_into(folder: Path, archive: Path, patterns: Sequence[str]) -> None:
    with (
        _reading(archive),
        igzip.open(archive) as stream,
        progress_bar(f"Unpacking {archive.name}", None) as advance,
    ):
        forward: Any = ForwardFile(stream, Limits())
        tar = tarfile.TarFile(fileobj=forward)
        for member in tar:
            path = _normalise(member.name)
            if path.startswith("/") or ".." in path.split("/"):
                raise DataError(
                    f"{archive} holds {member.name!r}, which would land outside its folder. "
                    "Fetch the archive from its publisher."
                )
            if member.isreg() and not is_junk(path) and any(map(Path(path).match, patterns)):
                _check_size(member.size, functools.partial(Files(archive).where, path))
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(member), file)  # type: ignore[arg-type]
                os.utime(folder / path, (member.mtime, member.mtime))
                advance(1)
        while stream.read(1 << 20):  # The gzip checksum comes last.
            pass


def extract(archive: Path, member: str) -> Path:
    """Copy one file out of a zip, such as another zip, which cannot be read in place."""
    target = archive.with_name(f"{archive.name}.unpacked") / member
    note = target.with_name(f".{target.name}.from")
    with local.locked(archive.parent):
        if not (target.exists() and _is_from(note, archive)):
            with _reading(archive), zipfile.ZipFile(archive) as packed:
                check_free_disk(target.parent, packed.getinfo(member).file_size)
                with (
                    local.atomic(target) as path,
                    packed.open(member) as source,
                    path.open("wb") as file,
                ):
                    shutil.copyfileobj(source, file)
            with local.atomic(note) as path:
                path.write_text(_size_and_time(archive))
    return target
