"""Makes the sample of one video, from its file or from its folder of frames."""

import contextlib
import errno
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocl_data.convert import notes
from ocl_data.convert.files import Files
from ocl_data.convert.formats import frame_members
from ocl_data.convert.formats.masks import MaskReader
from ocl_data.convert.formats.pictures import (
    Annotated,
    Picture,
    UnreadableError,
    as_png,
    read_picture,
)
from ocl_data.convert.own import layouts, sequences, video_masks
from ocl_data.convert.own.video_survey import Video, stem
from ocl_data.convert.source import as_key
from ocl_data.errors import DataError
from ocl_data.shards.codecs import FRAME, Blob, codec_of, parse_layout
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Sample
from ocl_data.video.encoding import reencode
from ocl_data.video.table import Table

log = logging.getLogger(__name__)
_MP4 = VideoFile("video.mp4", "video", False)
# The note on a video that was re-encoded: its bytes before and after, and its PSNR.
REENCODED = re.compile(r" \[re-encoded from (\d+) to (\d+) bytes, PSNR ([\d.]+) dB\]")


class _DamagedError(DataError):
    """Of the video itself. Mistakes in its masks are never skipped."""


class _OtherFormatError(Exception):
    """A frame is not a JPEG file, as those before it were."""


class _Read(NamedTuple):
    member: Blob
    masks: Sequence[str | None]  # For each frame.
    notes: Sequence[str]
    more: Sample


def size_of(files: Files, video: Video) -> int:
    return sum(os.path.getsize(files.root / path) for path in video.frames or [video.path])


def _note_on_names(paths: Sequence[str]) -> str:
    stems = list(map(stem, paths))
    if len(set(map(sequences.sequence_of, stems))) > 1:
        return notes.SEVERAL_NUMBERS
    numbers = [int(found[-1]) for name in stems if (found := re.findall(r"\d+", name))]
    return notes.GAPS * (len({b - a for a, b in itertools.pairwise(numbers)}) > 1)


@dataclass(frozen=True)
class MakeVideo:
    files: Files
    masks: MaskReader | None
    exif: str | None
    fps: float | None
    short_side: int | None
    first_frame: int | None
    skip_damaged: bool

    @contextlib.contextmanager
    def _decoding(self, video: Video) -> Iterator[None]:
        where = self.files.where(video.path)
        try:
            yield
        except DataError as error:
            raise _DamagedError(f"{where} cannot be read: {str(error).rstrip('.')}.") from error
        except OSError as error:
            if error.errno != errno.EINVAL:  # FFmpeg sought a position that no file has.
                raise
            raise _DamagedError(f"{where} cannot be read: it is empty or damaged.") from error

    def _file(self, video: Video) -> _Read:
        extension = layouts.split_extension(video.path)[1]
        codec = _MP4 if self.short_side else _MP4._replace(name=f"video.{extension}")
        is_packed, path = self.files.root.is_file(), self.files.root / video.path
        data = self.files.read(video.path) if is_packed else OnDisk(path.open("rb"))
        with self._decoding(video):
            member = codec.describe(data)
        times, masks, more = Table.parse(member.setup).frames["time"], {}, {}
        if self.masks:
            masks = video_masks.by_frame(self.masks.files, video, len(times), self.first_frame)
        kept = np.arange(len(times))
        if self.fps:
            kept = frame_members.frames_at_rate(times, self.fps)
            member = frame_members.only_frames(member, kept)
            more[f"{frame_members.SOURCE_FRAME}.npy"] = kept
        dropped = notes.DROPPED_MASKS * bool(masks.keys() - kept.tolist())
        noted = [video_masks.note_on(masks, len(times)), dropped]
        return _Read(member, list(map(masks.get, kept.tolist())), noted, more)

    def _pictures(self, video: Video, annotations: Sequence[Annotated]) -> Iterator[Picture]:
        first = None
        for path in video.frames:
            try:
                picture = read_picture(self.files, path, self.exif, annotations)
            except UnreadableError as error:
                raise _DamagedError(str(error)) from error
            first = first or picture
            if picture.size != first.size:
                raise _DamagedError(
                    f"{self.files.where(path)} is {picture.size[1]}x{picture.size[0]}, but "
                    f"{video.frames[0]} is {first.size[1]}x{first.size[0]}. Scale them to one size."
                )
            yield picture

    def _frames(
        self, video: Video, annotations: Sequence[Annotated], kind: str
    ) -> tuple[Blob, list[str]]:
        """A JPEG or a PNG file for each frame."""
        codec, found, noted = codec_of(f"video.{kind}"), set[str](), dict[str, None]()

        def files() -> Iterator[bytes]:
            for path, picture in zip(video.frames, self._pictures(video, annotations), strict=True):
                is_kept = picture.extension.replace("jpeg", "jpg") == kind
                if not is_kept and kind == "jpg":
                    raise _OtherFormatError
                with self._decoding(video._replace(path=path)):
                    if picture.extension.startswith("npy"):
                        raise DataError("its pixels have more than 8 bits. Save it as PNG")
                    data = picture.data if is_kept else as_png(picture, path)
                    found.add(codec.describe(data).layout)
                    if len(found) > 1:
                        raise DataError("it has another bit depth than the frames before it")
                noted[picture.note] = None
                yield data

        data, places = frame_members.spooled(files())
        layout = found.pop().replace(":", f":{len(places)},")
        return Blob(f"video{FRAME}{kind}", data, layout, places), list(noted)

    def _folder(self, video: Video) -> _Read:
        masks = video_masks.by_stem(self.masks.files, video) if self.masks else {}
        annotations = [self.masks(video.masks[0]).annotated] if self.masks and masks else []
        try:
            member, noted = self._frames(video, annotations, "jpg")
        except _OtherFormatError:  # Frames in several formats all become PNG, which is lossless.
            member, noted = self._frames(video, annotations, "png")
        paths = list(map(masks.get, range(len(video.frames))))
        return _Read(member, paths, [*noted, _note_on_names(video.frames)], {})

    def _sample(self, video: Video) -> Sample:
        member, masks, noted, sample = self._folder(video) if video.frames else self._file(video)
        if self.masks:
            height, width = parse_layout(member.layout)[1][1:3]
            fields, on_masks = video_masks.mask_fields(
                self.masks, masks, (height, width), self.short_side, self.files.where(video.path)
            )
            sample, noted = sample | fields, [*noted, *on_masks]
        if self.short_side:
            with self._decoding(video):
                frames, times = frame_members.stored_frames(member)
                data, psnr = reencode(frames, self.short_side, times)
            sizes = f"from {size_of(self.files, video)} to {len(data)} bytes"
            member, noted = _MP4.describe(data), [*noted, f"re-encoded {sizes}, PSNR {psnr:.2f} dB"]
        origin = notes.origin(video.path, *noted)
        return sample | {"__key__": as_key(video.key), "__origin__": origin, "video": member}

    def __call__(self, video: Video) -> Sample | None:
        try:
            return self._sample(video)
        except _DamagedError as error:
            if not self.skip_damaged:
                raise DataError(
                    f"{error} To go on without such videos, run again with --skip-damaged; "
                    "finished shards are kept."
                ) from error
            log.warning("%s The video is left out.", error)
            return None


@dataclass(frozen=True)
class WithPlanes:
    """Adds `segmentations`, T,K,H,W,1, for a video whose masks are K binary files a frame."""

    make: Callable[[Video], Sample | None]
    masks: MaskReader

    def __call__(self, video: Video) -> Sample | None:
        if (sample := self.make(video)) is None:
            return None
        shape = parse_layout(sample["video"].layout)[1]
        planes = video_masks.planes_member(self.masks, video, shape[0], (shape[1], shape[2]))
        return sample | {"segmentations": planes}
