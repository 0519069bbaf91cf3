"""What every encoding can do: decode a member or some of its frames, describe it, and write it."""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ocl_data.errors import DataError
from ocl_data.shards.codecs.compression import compress, inflate
from ocl_data.shards.limits import NO_LIMITS, Limits
from ocl_data.storage.on_disk import Data
from ocl_data.types import Array, Bytes

FRAME = ".*."  # In the index, `video.*.jpg` stands for video.000000.jpg, video.000001.jpg, ...
Numbers = Sequence[int]  # Of distinct frames: a range, or a list in ascending order.
BY_EXTENSION: dict[str, type["Codec"]] = {}
DECODERS: dict[str, type["Codec"]] = {}  # By extension, those with `bytes_in_format_1`.


class Blob(NamedTuple):
    """One member's bytes, and what the index records of them."""

    name: str
    data: Data
    layout: str = ""  # See `format_layout`.
    frames: Sequence[tuple[int, int]] = ()  # Where each frame starts in `data`, and its size.
    setup: bytes = b""  # What else the codec needs to read single frames, such as keyframes.
    runs: bytes = b""  # For planes of objects: see `runs.py`.

    def files(self) -> Iterator[tuple[str, Data]]:
        """The files in the tar, each with its name after the key."""
        if FRAME not in self.name:
            yield self.name, self.data
            return
        for number, (start, size) in enumerate(self.frames):
            yield self.name.replace(FRAME, f".{number:06d}."), self.data[start : start + size]


class _MemberName(NamedTuple):
    name: str  # Such as `depth.npy.gz`.
    field: str  # Such as `depth`.
    zipped: bool
    file_per_frame: bool = False  # Whether the name holds `FRAME`.


class Codec(_MemberName):
    """Reads and writes the members of one name. This base class leaves them as raw bytes."""

    kind = "bytes"  # For messages.
    extensions: tuple[str, ...] = ()
    plain_words: tuple[str, ...] = ()  # Extensions that are also common names of fields.
    has_entries = False  # Whether `fields` may name one entry of the value, as in `objects.bbox`.
    has_frames = False  # Whether a single file can be a frame field.
    has_packets = False  # Whether it is always read by `ranges`, whose rows are not its frames.
    runs_code = False  # Whether it decodes only with `allow_pickle`.
    # Format 1 writes and reads its members as bytes, under a name such as `image.webp`. That name
    # still gives the bytes, and `image` gives what this codec decodes.
    bytes_in_format_1 = False

    def __init_subclass__(cls) -> None:
        known = DECODERS if cls.bytes_in_format_1 else BY_EXTENSION
        known.update(dict.fromkeys(vars(cls).get("extensions", ()), cls))

    def decode(self, data: Bytes, limits: Limits) -> Any:
        """The value of a whole file, which may be gzipped."""
        return self.load(inflate(data, limits) if self.zipped else data, limits)

    def load(self, data: Bytes, limits: Limits) -> Any:
        """The value of a whole file that is not gzipped."""
        return bytes(data)

    def decode_files(self, files: Sequence[Bytes], limits: Limits) -> Any:
        """The value of a member, from each of its files in the tar."""
        values = [self.decode(data, limits) for data in files]
        return np.stack(values) if self.file_per_frame else values[0]

    def decode_blob(self, blob: Blob, limits: Limits) -> Any:
        """The value of a whole member that comes with its entry in the index."""
        return self.decode_files([data[:] for _, data in blob.files()], limits)

    def ranges(self, table: Array, frames: Numbers, setup: bytes) -> Array:
        """The rows of a member's frame table whose bytes are needed to decode `frames`."""
        return table[as_index(frames)]

    def decode_frames(
        self, pieces: Sequence[Bytes], layout: str, frames: Numbers, setup: bytes, limits: Limits
    ) -> Any:
        """The stacked `frames`, from the bytes of each row that `ranges` chose."""
        limits.check("member_bytes", len(pieces) * int(np.prod(parse_layout(layout)[1][1:])))
        return np.stack([self.decode(piece, limits) for piece in pieces])

    def undecodable(self, where: str, error: Exception) -> DataError:
        kind = type(error) if isinstance(error, DataError) else DataError
        cause = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
        return kind(
            f"{where}: cannot decode member {self.name!r}: {str(cause).rstrip('.')}. To go "
            "without it, leave it out of `fields` or pass on_error='skip'."
        )

    def describe(self, data: bytes) -> Blob:
        """A file, unchanged, with the layout and the frames that its header shows."""
        return Blob(self.name, data)

    @staticmethod
    def extension_for(value: Any, framed: bool) -> str | None:
        """The extension for a value whose name has none, if this is the encoding for its type."""
        return None

    def accepts(self, value: Any) -> bool:
        """Whether to use this encoding for a value whose name ends in one of its extensions."""
        return bool(self.extensions)

    def dump(self, value: Any) -> bytes:
        """The inverse of `load`. Raises if the value would not read back as it is."""
        raise NotImplementedError

    def encode(self, value: Any, framed: bool) -> Blob:
        """The member for a value. `framed` says that it is one of the `frame_fields`."""
        self.check_name()
        if framed and not self.has_frames:
            raise DataError("a frame field must be an array or a list of image files")
        data = self.dump(value)
        return self.store(compress(data) if self.zipped else data, framed)

    def encode_file(self, data: bytes, framed: bool) -> Blob:
        """The member for the bytes of a file that is already in this encoding."""
        self.check_name()
        try:
            self.check_file(data)
            return self.store(data, framed)
        except Exception as error:
            named = f"gzipped {self.kind}" if self.zipped else self.kind
            raise DataError(
                f"its name says {named}, which the bytes are not ({error}). Correct them or, to "
                f"keep them as they are, call the field '{self.name}.bin'"
            ) from error

    def store(self, data: bytes, framed: bool) -> Blob:
        """Like `describe`, but it may rewrite the file so that its frames can be read singly."""
        return self.describe(data)

    def check_file(self, data: bytes) -> None:
        """Raise if the bytes are not a whole file. Override it where decoding is slow or unsafe."""
        self.decode(data, NO_LIMITS)

    def check_name(self) -> None:
        if not self.name.startswith(self.field):
            raise DataError(f"it would be read as the field {self.field!r}; rename it")


def format_layout(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    """A decoded member's dtype and shape as the index holds them, such as `|u1:480,640,3`."""
    return f"{dtype.str}:{','.join(map(str, shape))}"


@functools.lru_cache(maxsize=4096)
def parse_layout(layout: str) -> tuple[str, tuple[int, ...]]:
    dtype, _, shape = layout.partition(":")
    return dtype, tuple(int(size) for size in shape.split(",") if size)


def back_to_back(sizes: Sequence[int], start: int = 0) -> list[tuple[int, int]]:
    """`Blob.frames` for frames that follow each other without a gap."""
    return list(zip(itertools.accumulate(sizes, initial=start), sizes, strict=False))


def join_frames(name: str, files: Sequence[Bytes], frame_layout: str) -> Blob:
    """The member for a video that has a file per frame."""
    layout = frame_layout.replace(":", f":{len(files)},")
    return Blob(name, b"".join(files), layout, back_to_back(list(map(len, files))))


def as_index(frames: Numbers) -> slice | list[int]:
    """A range that runs backwards to frame 0 has a negative stop, which a slice must not have."""
    if not isinstance(frames, range):
        return list(frames)
    return slice(frames.start, frames.stop if frames.stop >= 0 else None, frames.step)


def unwrapped(value: Any) -> Any:
    """An enum's value, a tensor's array, and anything else as it is."""
    value = value.value if isinstance(value, enum.Enum) else value
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value
