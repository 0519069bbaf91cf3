"""Raw files by relative path, in a folder or inside an archive that stays packed."""

import functools
import os
import re
import shutil
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from isal import igzip

from ocl_data.convert.formats import tfrecord
from ocl_data.errors import DataError, NotFoundError
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.codecs.compression import BROKEN
from ocl_data.storage import local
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


@functools.lru_cache(maxsize=16)
def _open_archive(archive: Path, pid: int, stamp: str) -> dict[str, Callable[[], bytes]]:
    """A reader for each file, and for each folder with its slash.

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
        return {_normalise(e.filename): functools.partial(packed.read, e) for e in entries}

    if archive.suffix.lower() != ".tar" and not _is_plain_tar(archive):
        raise DataError(
            f"{archive} is not a folder, a zip or a plain tar. If it is an archive of another "
            "kind, unpack it and name that folder."
        )

    def read(offset: int, size: int) -> bytes:
        with archive.open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    with tarfile.open(archive, "r:") as tar:
        members = {m.name + "/" * m.isdir(): m for m in tar if m.name != "."}
        for name in (name for name, m in members.items() if m.islnk() or m.issym() or m.issparse()):
            raise DataError(f"{name} in {archive} is a link or a sparse file. Unpack the archive.")
        kept = {_normalise(name): m for name, m in members.items() if m.isreg() or m.isdir()}
        return {name: functools.partial(read, m.offset_data, m.size) for name, m in kept.items()}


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

    def _members(self) -> dict[str, Callable[[], bytes]] | None:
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
        path, members = path if self.exists(path) else _normalise(path), self._members()
        if ".." in path.split("/") or path.startswith("/"):
            raise DataError(f"{path!r} points outside {self.root}. Make it relative to that.")
        path = self.spelled(path)
        if not self.exists(path):
            raise NotFoundError(
                f"{self.where(path)} is missing. Restore it, or remove it from the list or the "
                "annotations that name it."
            )
        with _reading(self.root):
            return (self.root / path).read_bytes() if members is None else members[path]()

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


def unpack(archive: Path, keep: Sequence[str]) -> Path:
    """Unpack the files that match `keep` from a gzipped tar, which cannot be read in place."""
    target = archive.with_name(f"{archive.name}.unpacked")
    done, patterns = target / ".from", names(keep)
    with local.locked(archive.parent):
        if done.exists() and done.read_text() == _size_and_time(archive):
            return target
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        with (
            _reading(archive),
            igzip.open(archive) as stream,
            tarfile.open(fileobj=stream, mode="r|") as tar,
            progress_bar(f"Unpacking {archive.name}", None) as advance,
        ):
            for member in tar:
                path = _normalise(member.name)
                if path.startswith("/") or ".." in path.split("/"):
                    raise DataError(
                        f"{archive} holds {member.name!r}, which would land outside its folder. "
                        "Fetch the archive from its publisher."
                    )
                if member.isreg() and not is_junk(path) and any(map(Path(path).match, patterns)):
                    (target / path).parent.mkdir(parents=True, exist_ok=True)
                    with (target / path).open("wb") as file:
                        shutil.copyfileobj(tar.extractfile(member), file)  # type: ignore[arg-type]
                    os.utime(target / path, (member.mtime, member.mtime))
                    advance(1)
            while stream.read(1 << 20):  # The gzip checksum comes last.
                pass
        done.write_text(_size_and_time(archive))
    return target


def extract(archive: Path, member: str) -> Path:
    """Copy one file out of a zip, such as another zip, which cannot be read in place."""
    target = archive.with_name(f"{archive.name}.unpacked") / member
    done = target.with_name(f".{target.name}.from")
    with local.locked(archive.parent):
        if not (target.exists() and done.exists() and done.read_text() == _size_and_time(archive)):
            done.unlink(missing_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            with (
                _reading(archive),
                zipfile.ZipFile(archive) as packed,
                packed.open(member) as source,
                target.open("wb") as file,
            ):
                shutil.copyfileobj(source, file)
            done.write_text(_size_and_time(archive))
    return target
