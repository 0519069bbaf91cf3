"""Computes the rows of a precomputed column, a group of frames at a time."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import xxhash

from ocl_data.errors import ConfigError, StorageError
from ocl_data.loading.dataflow import Call
from ocl_data.shards.codecs import Blob, codec_of, npy
from ocl_data.shards.codecs.base import back_to_back, format_layout, unwrapped
from ocl_data.shards.codecs.compression import compress
from ocl_data.shards.index import Member, Row
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.precomputed import (
    FAILED,
    PrecomputedReader,
    member_field,
    reader_of_table,
)
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.read.stored import read_stored
from ocl_data.shards.write.encoding import Encoded
from ocl_data.storage import File, RangeReader, urls
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Array, Bytes

# Of frames that are in memory together. A video file is decoded from a keyframe for each group.
_GROUP_BYTES = 64 << 20
_PROBED_FRAMES = 4
_TAR_BLOCK = 512
_SMALL = 384  # With its header, an array of this size fills one block of a tar.
_RAW_MASK = 128 << 10  # Up to this size, a mask on a disk is read faster than it is inflated.


class ModelError(ConfigError):
    """A column's model cannot be loaded, or cannot run on what it is given."""


NOT_THE_SAMPLES_FAULT = (StorageError, OSError, MemoryError, ModelError)


class FrameFile:
    """A frame field that grows in a temporary file."""

    def __init__(self, field: str, first: Array, length: int, zipped: bool) -> None:
        self._dtype, self._shape = first.dtype, (length, *first.shape[1:])
        self._zipped = zipped
        self._name = f"{field}.npy.gz" if self._zipped else f"{field}.npy"
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (`OnDisk` closes it.)
        self._start = self._write(npy.header_bytes(self._dtype, self._shape))
        self._sizes: list[int] = []

    def _write(self, data: bytes) -> int:
        return self._file.write(compress(data) if self._zipped else data)

    def add(self, frames: Array) -> None:
        if (frames.dtype, frames.shape[1:]) != (self._dtype, self._shape[1:]):
            raise ConfigError("Its frames give results of different shapes.")
        self._sizes += (self._write(frames[n : n + 1].tobytes()) for n in range(len(frames)))

    def blob(self) -> Blob:
        if len(self._sizes) != self._shape[0]:
            raise ConfigError(f"Its {self._shape[0]} frames give {len(self._sizes)} results.")
        self._file.flush()
        frames = back_to_back(self._sizes, self._start)
        return Blob(self._name, OnDisk(self._file), format_layout(self._dtype, self._shape), frames)

    def close(self) -> None:
        self._file.close()


class RowMaker:
    """Runs a call on the rows of one table."""

    def __init__(self, reader: Reader, table: Table, call: Call) -> None:
        self._call, sources = call, call.sources()
        fields = {one.value.name for one in sources}
        read = {one.value.name for one in sources if not one.shape_only}
        own = reader_of_table(reader, table, fields)
        self._values = PrecomputedReader(own, fields - read)
        self._shapes = PrecomputedReader(own, fields)
        self._per_frame = {one.value.name for one in sources if one.value.per_frame}
        self.ranges = own.ranges
        self._zip_above = math.inf
        if call.halves.compress:
            self._zip_above = _RAW_MASK if urls.is_local(table.folder) else _SMALL

    def _results(self, row: int, frames: range | None = None) -> dict[str, Array]:
        cut = ([frames], self._per_frame) if frames is not None else ((), ())
        made = self._call.run(self._values.fetch(np.array([row]), *cut).sample(0))
        arrays = {}
        for number, output in enumerate(self._call.outputs):
            if output.name in made:
                value = made[output.name]
                value = unwrapped(value) if self._call.halves.rest else value
                if type(value) is not np.ndarray or value.dtype.hasobject or value.dtype.names:
                    raise ConfigError(f"A {type(value).__name__} cannot be stored. Give an array.")
                arrays[member_field(number)] = value
        return arrays

    def _video_shape(self, row: int) -> tuple[int, ...] | None:
        """None if results are not stored frame by frame, or the sample has no such video."""
        if (field := self._call.follows) is None:
            return None
        sample = self._shapes.fetch(np.array([row])).sample(0)
        if field not in sample:
            return None
        if len({len(sample[name]) for name in self._per_frame & sample.keys()}) > 1:
            raise ConfigError(f"{sorted(self._per_frame)} differ in their numbers of frames.")
        shape: tuple[int, ...] = sample[field].shape
        return shape

    def _whole(self, row: int) -> list[Blob]:
        blobs = []
        for field, array in self._results(row).items():
            if self._call.follows is not None:
                raise ConfigError(f"It lacks {self._call.follows!r}, but has a result for it.")
            zipped = array.nbytes > self._zip_above
            codec = codec_of(f"{field}.npy.gz" if zipped else f"{field}.npy")
            blobs.append(codec.encode(array, False))
        return blobs

    def _by_frames(self, row: int, shape: Sequence[int], length: int) -> list[Blob]:
        alone = self._results(row, range(1))
        largest = max([math.prod(shape[1:]), *(array.nbytes for array in alone.values()), 1])
        group = max(_GROUP_BYTES // largest, 1)
        files = {n: FrameFile(n, a, length, a.nbytes > self._zip_above) for n, a in alone.items()}
        try:
            for start in range(0, length, group):
                results = self._results(row, range(start, min(start + group, length)))
                if results.keys() != alone.keys() or not (start or _begin_with(results, alone)):
                    raise ConfigError("Its first frame gives another result alone than in a clip.")
                for name, frames in results.items():
                    files[name].add(frames)
            return [file.blob() for file in files.values()]
        except BaseException:
            for file in files.values():
                file.close()
            raise

    def members(self, row: int) -> list[Blob]:
        shape = self._video_shape(row)
        return self._whole(row) if shape is None else self._by_frames(row, shape, shape[0])

    def probe(self, row: int) -> float:
        """The bytes that a row would take in a tar or, if it has frames, those of a frame."""
        if (shape := self._video_shape(row)) is None:
            blobs = self._whole(row)
            return sum(_TAR_BLOCK + math.ceil(len(b.data) / _TAR_BLOCK) * _TAR_BLOCK for b in blobs)
        length = min(shape[0], _PROBED_FRAMES)
        blobs = self._by_frames(row, shape, length)
        return sum(len(blob.data) / length + 2 * _TAR_BLOCK / shape[0] for blob in blobs)


def _begin_with(clips: dict[str, Array], frames: dict[str, Array]) -> bool:
    pairs = ((clips[name][:1], frame) for name, frame in frames.items())
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)


class WantedRow(NamedTuple):
    number: int  # In the table.
    key: str
    inputs: int  # The digest of what it is computed from.
    kept: Row | None  # As the column has it, unless that is stale.


@dataclass(frozen=True)
class ShardRows:
    """The samples of one shard of the column. `old` is the file of the rows that are kept."""

    maker: RowMaker
    rows: Sequence[WantedRow]
    old: File | None

    def __call__(self) -> Iterator[Encoded]:
        for row in self.rows:
            kept = self.kept(row)
            blobs = self._computed(row.number) if kept is None else kept
            yield Encoded(row.key, blobs, "", row.inputs)

    def kept(self, row: WantedRow) -> list[Blob] | None:
        if not (row.kept and self.old):
            return None
        return [_copied(self.maker.ranges, self.old, row.key, one) for one in row.kept.members]

    def _computed(self, row: int) -> list[Blob]:
        try:
            return self.maker.members(row)
        except NOT_THE_SAMPLES_FAULT:
            raise
        except Exception as error:  # A loader may filter the sample out, or skip it, or report it.
            return failure(error)


def failure(error: Exception) -> list[Blob]:
    return [Blob(FAILED, str(error).encode(errors="backslashreplace"))]


def _copied(ranges: RangeReader, file: File, key: str, member: Member) -> Blob:
    """A long video goes through a temporary file."""
    if member.size <= _GROUP_BYTES:
        [sample] = read_stored(ranges, file, [Row(key, [member])])
        return sample.blobs[0]
    digest, end = xxhash.xxh3_64(), member.offset + member.size

    def pieces() -> Iterator[Bytes]:
        for start in range(member.offset, end, _GROUP_BYTES):
            digest.update(data := ranges.submit([(file, start, min(_GROUP_BYTES, end - start))])(0))
            yield data

    copy = OnDisk.spooled(pieces())
    if digest.intdigest() != member.checksum:
        raise file.changed(f"fails the checksum of {member.name!r} in sample {key!r}")
    frames = [(offset - member.offset, size) for offset, size, _ in member.frames]
    return Blob(member.name, copy, member.layout, frames)
