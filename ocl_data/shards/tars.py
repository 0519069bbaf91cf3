"""Walks any tar from front to back, grouping its members into samples.

`tarfile` and `webdataset` both stop without an error when a tar is cut between members or inside a
header. This walk requires the end-of-archive marker.
"""

import bz2
import itertools
import logging
import lzma
import operator
import tarfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import xxhash
from isal import igzip

from ocl_data.errors import DataError, OclDataError, StorageError
from ocl_data.shards.codecs import FRAME
from ocl_data.shards.codecs.compression import BROKEN
from ocl_data.shards.codecs.image import FRAME_FILE
from ocl_data.shards.limits import LimitError, Limits
from ocl_data.storage import Store, urls

log = logging.getLogger(__name__)
_UNPACK: dict[bytes, Any] = {b"\x1f\x8b": igzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_UNPACK |= {b"BZh%d1AY" % level: bz2.open for level in range(1, 9)}
_BROKEN: Any = (tarfile.TarError, OSError, ValueError, lzma.LZMAError, *BROKEN)
SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class Entry(NamedTuple):
    name: str  # After the key's dot.
    offset: int
    data: bytes


def is_compressed(start: bytes) -> bool:
    return start.startswith(tuple(_UNPACK))


class ForwardFile:
    """Gives `tarfile` the `seek` and `tell` that it needs, over a stream that cannot seek."""

    def __init__(self, stream: IO[bytes], limits: Limits) -> None:
        self._stream, self._limits = stream, limits
        self.position = 0
        self.digest = xxhash.xxh3_128()

    def read(self, size: int) -> bytes:
        self._limits.check("member_bytes", size - 512)  # Long names and PAX headers too.
        return self._take(size)

    def _take(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        self.digest.update(data)
        return data

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        while self.position < position and self._take(min(position - self.position, 1 << 20)):
            pass


class StrictHeader(tarfile.TarInfo):
    """Makes `tarfile` raise where a tar ends without its marker."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # A block of zeros: the proper end.
                raise
            raise tarfile.ReadError(f"{error} where a member or the end marker should be") from None


class Walk:
    """Iterates (key, entries). Afterwards `file` has the size and digest of the unpacked tar."""

    def __init__(self, url: str, stream: IO[bytes], limits: Limits) -> None:
        self._where = urls.redact(url)
        start = stream.peek(8)  # type: ignore[attr-defined]
        for magic, unpack in _UNPACK.items():
            if start.startswith(magic):
                stream = unpack(stream)
        self.file = ForwardFile(stream, limits)
        self._seen: dict[tuple[str, str], frozenset[str]] = {}  # The member names of each sample.
        self._kinds: dict[frozenset[str], frozenset[str]] = {}  # One copy of each such set.

    def __iter__(self) -> Iterator[tuple[str, list[Entry]]]:
        file = self.file
        try:
            for place, members in itertools.groupby(self._members(), operator.itemgetter(0, 1)):
                for entries in self._split(place[1], (entry for _, _, entry in members)):
                    yield self._sample(place, entries)
        except LimitError as error:
            raise LimitError(
                f"{self._where}, the member at byte {file.position}: {error}"
            ) from None
        except OclDataError:
            raise
        except _BROKEN as error:
            if getattr(error, "errno", None):  # The disk failed, which is never skipped.
                raise StorageError(f"{self._where} cannot be read: {error}. Run again.") from None
            raise DataError(
                f"{self._where} is cut or damaged near byte {file.position}, or is not a tar: "
                f"{error}. Copy or write it again."
            ) from None

    def _split(self, key: str, run: Iterator[Entry]) -> Iterator[dict[str, Entry]]:
        """Neighbours with one key are several samples if each has the same names in turn."""
        earlier, entries = dict[str, Entry](), dict[str, Entry]()
        for entry in itertools.chain(run, [None]):
            if entry is None or entry.name in entries:
                if earlier and list(earlier) != list(entries):
                    raise DataError(
                        f"{self._where}: sample {key!r} has the member {next(iter(entries))!r} "
                        "twice. Give each sample a key of its own."
                    )
                if earlier:
                    yield earlier
                earlier, entries = entries, {}
            if entry is not None:
                entries[entry.name] = entry
        yield earlier

    def _sample(self, place: tuple[str, str], entries: dict[str, Entry]) -> tuple[str, list[Entry]]:
        """A key may come again, as in joined tars, but not with the rest of an earlier sample."""
        names = frozenset(entries)
        earlier = self._seen.setdefault(place, self._kinds.setdefault(names, names))
        if earlier.isdisjoint(names):
            raise DataError(
                f"{self._where}: the members of sample {place[1]!r} do not lie side by side, so it "
                f"would be read as two. {list(entries)} come after other samples. Make the tar "
                "again with `tar --sort=name`, or unpack it and use `ocl-data convert folder`."
            )
        return place[1], list(entries.values())

    def _members(self) -> Iterator[tuple[str, str, Entry]]:
        file: Any = self.file
        with tarfile.TarFile(fileobj=file, tarinfo=StrictHeader) as tar:
            while (info := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]
                folder, _, base = info.name.removeprefix("./").rpartition("/")
                key, _, name = base.partition(".")
                if info.isdir() or _is_bookkeeping(folder, base):
                    continue
                if not info.isreg() or info.issparse():
                    raise DataError(
                        f"{self._where}: {info.name} is a link or a special file. Make the tar "
                        "again with `tar --dereference --hard-dereference` and without --sparse."
                    )
                if not name:
                    log.warning("%s: %s has no extension and is no sample.", self._where, info.name)
                    continue
                data = self.file.read(info.size)
                if len(data) != info.size:
                    raise EOFError(f"it ends inside {info.name}")
                yield folder, key, Entry(name, info.offset_data, data)
        while rest := self.file.read(512):
            if rest.strip(b"\0"):
                raise EOFError("data follows its end marker")


def _is_bookkeeping(folder: str, base: str) -> bool:
    """Hidden files, macOS resource forks and WebDataset's `__name__` entries."""
    top = folder.partition("/")[0] or base.partition(".")[0]
    return base.startswith(".") or top == "__MACOSX" or (top[:2] == top[-2:] == "__")


def group_frames(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Entries by name, with `video.000000.jpg`, `video.000001.jpg`, ... as `video.*.jpg`."""
    groups: dict[str, list[Entry]] = {}
    for entry in sorted(entries):
        match = FRAME_FILE.fullmatch(entry.name)
        name = f"{match[1]}{FRAME}{match[3]}" if match else entry.name
        in_sequence = match and int(match[2]) == len(groups.get(name, ()))
        groups.setdefault(name if in_sequence else entry.name, []).append(entry)
    return groups


def walk(store: Store, url: str, limits: Limits) -> Iterator[tuple[str, list[Entry]]]:
    with store.open(url) as stream:
        yield from Walk(url, stream, limits)
