"""Computes the rows of a precomputed column that a model makes, many pictures at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ocl_data.columns.precomputed_rows import (
    NOT_THE_SAMPLES_FAULT,
    FrameFile,
    ModelError,
    RowMaker,
    ShardRows,
    WantedRow,
    failure,
)
from ocl_data.errors import OclDataError
from ocl_data.loading.dataflow import Call
from ocl_data.loading.fetching import ahead
from ocl_data.shards.codecs import Blob, codec_of
from ocl_data.shards.index import Member
from ocl_data.shards.read.catalog import Table
from ocl_data.shards.read.precomputed import member_field
from ocl_data.shards.read.reader import Reader
from ocl_data.shards.write.encoding import Encoded
from ocl_data.storage import File
from ocl_data.types import Array

_GROUP = 32  # Pictures or frames that are in memory together.
_GROUP_BYTES = 64 << 20  # Of a video's frames, as they are decoded.
_TAR_OVERHEAD = 1024
_ROUNDING = 0.03  # The share by which results may differ between devices, also in half precision.
_FIELD = member_field(0)


def _differ(one: Array, other: Array) -> bool:
    one, other = one.astype(np.float64), other.astype(np.float64)
    return bool(np.linalg.norm(one - other) > _ROUNDING * np.linalg.norm(one))


@contextlib.contextmanager
def _stopping_the_run() -> Iterator[None]:
    """Unlike an error in reading a sample, this is not stored as that sample's result."""
    try:
        yield
    except OclDataError as error:
        raise ModelError(str(error)) from error
    except Exception as error:  # A user's model may raise anything.
        hint = " Lower encoder.batch_size." if "out of memory" in str(error) else ""
        raise ModelError(f"The encoder failed: {type(error).__name__}: {error}{hint}") from error


class ModelRowMaker(RowMaker):
    """For a call whose halves have a `model`."""

    def __init__(self, reader: Reader, table: Table, call: Call, device: str | None) -> None:
        super().__init__(reader, table, call)
        self._device, self.of_videos = device, call.follows is not None
        self._picture: tuple[int, ...] | None = None  # The shape of what the model is given.
        self._probed: int | None = None

    def _loaded(self) -> Callable[[Array], Array]:
        assert self._call.halves.model is not None
        with _stopping_the_run():
            return _stopping_the_run()(self._call.halves.model(self._device))

    @functools.cached_property
    def model(self) -> Callable[[Array], Array]:
        return self._loaded()

    def pixels(self, row: int, frames: range | None = None) -> Array | None:
        """What the model takes of a picture or of some frames. None if the sample has neither."""
        if (pixels := self._results(row, frames).get(_FIELD)) is None:
            return None
        shape = pixels.shape[frames is not None :]
        self._picture = self._picture or shape
        if shape != self._picture:
            sizes = " and ".join("x".join(map(str, one[-3:])) for one in (self._picture, shape))
            raise ModelError(
                f"The recipe gives pictures of {sizes}, whose features would not form a batch. "
                "Give its `PrepareImage` `crop: center`, or a height and a width as its `size`."
            )
        return pixels

    def members(self, row: int) -> list[Blob]:
        """Only for videos."""
        if not (shape := self._video_shape(row)) or not (length := shape[0]):
            return []
        group = min(max(_GROUP_BYTES // max(math.prod(shape[1:]), 1), 1), _GROUP)
        with contextlib.ExitStack() as on_error:
            file = None
            for start in range(0, length, group):
                pixels = self.pixels(row, range(start, min(start + group, length)))
                assert pixels is not None
                made = self.model(pixels)
                if file is None:
                    on_error.callback((file := FrameFile(_FIELD, made, length, False)).close)
                file.add(made)
            assert file is not None
            blob = file.blob()
            on_error.pop_all()
        return [blob]

    def probe(self, row: int) -> float:
        """All pictures have one size, so the model is run on one."""
        pixels = self.pixels(row, range(1) if self.of_videos else None)
        if pixels is None:
            return _TAR_OVERHEAD
        self._probed = self._probed or self._tried(pixels).nbytes + _TAR_OVERHEAD
        return self._probed

    def _tried(self, pixels: Array) -> Array:
        """The result for one picture or frame, which must not depend on chance or on its batch."""
        model, one = self._loaded(), pixels[0] if self.of_videos else pixels
        made, again = (model(np.stack([one, other]))[0] for other in (one, one // 2))
        if _differ(made, again):
            raise ModelError(
                "The encoder gives one picture other features each time, or in another batch, as "
                "dropout and BatchNorm do in training mode. Call `.eval()` on its modules."
            )
        return np.asarray(made)

    def require_same_model(self, row: int, file: File, stored: Member) -> None:
        """Compares the first frame of a stored row with what the model gives now."""
        pixels = self.pixels(row, range(1) if self.of_videos else None)
        assert pixels is not None
        made, (offset, size, _) = self._loaded()(pixels)[0], stored.frames[0]
        before = np.frombuffer(self.ranges.submit([(file, offset, size)])(0), made.dtype)
        if before.size != made.size or _differ(before, made.ravel()):
            raise ModelError(
                "The encoder no longer gives the features that are stored under its version, so "
                "its weights or its code have changed. Give it another `encoder.version`, or "
                "delete the stored ones with --drop (drop=True)."
            )


class ModelRows(ShardRows):
    """The model runs on a group of pictures while the next group is read."""

    maker: ModelRowMaker

    def __call__(self) -> Iterator[Encoded]:
        if self.maker.of_videos:
            yield from super().__call__()
            return
        groups = (self.rows[start : start + _GROUP] for start in range(0, len(self.rows), _GROUP))
        with ThreadPoolExecutor(1, "ocl_data-encoder") as pool:
            for samples in ahead((self._started(rows, pool) for rows in groups), 1):
                yield from samples

    def _started(self, rows: Sequence[WantedRow], pool: ThreadPoolExecutor) -> Iterator[Encoded]:
        pictures, blobs = dict[int, Array](), dict[int, list[Blob]]()
        for row in rows:
            if (kept := self.kept(row)) is not None:
                blobs[row.number] = kept
                continue
            try:
                if (pixels := self.maker.pixels(row.number)) is not None:
                    pictures[row.number] = pixels
            except NOT_THE_SAMPLES_FAULT:
                raise
            except Exception as error:
                blobs[row.number] = failure(error)
        running = pictures and pool.submit(self.maker.model, np.stack(list(pictures.values())))

        def finished() -> Iterator[Encoded]:
            for number, made in zip(pictures, running.result() if running else (), strict=True):
                # The picture as it is and the mirrored one each get an address.
                blobs[number] = [codec_of(f"{_FIELD}.npy").encode(made, True)]
            for row in rows:
                yield Encoded(row.key, blobs.get(row.number, []), "", row.inputs)

        return finished()
