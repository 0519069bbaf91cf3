"""Makes the sample of one video, from its file or from its folder of frames."""

import contextlib
import errno
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from ocl_data.convert.own import layouts, video_masks
from ocl_data.convert.own.video_survey import VideoPaths, varying_numbers
from ocl_data.convert.source import as_key
from ocl_data.errors import DataError
from ocl_data.shards.codecs import FRAME, Blob, codec_of, parse_layout
from ocl_data.shards.codecs.video import VideoFile
from ocl_data.shards.limits import LimitError
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Array, Sample
from ocl_data.video.display import Display, display_of, tone_mapped
from ocl_data.video.encoding import reencode, resized, resized_ids, scaled_size
from ocl_data.video.table import PacketTable

log = logging.getLogger(__name__)
_MP4 = VideoFile("video.mp4", "video", False)
# The note on a video that was re-encoded: its bytes before and after, and its PSNR.
REENCODED = re.compile(r" \[re-encoded from (\d+) to (\d+) bytes, PSNR ([\d.]+) dB\]")


class _DamagedError(DataError):
    """Of the video itself. Mistakes in its masks are never skipped."""


class _OtherFormatError(Exception):
    """A frame is not a JPEG file, as those before it were."""


class _ReadVideo(NamedTuple):
    member: Blob
    masks: Sequence[str | None]  # For each frame.
    notes: Sequence[str]
    more: Sample
    display: Display = Display()


def size_of(files: Files, video: VideoPaths) -> int:
    return sum(os.path.getsize(files.root / path) for path in video.frames or [video.path])


def _note_on_gaps(paths: Sequence[str]) -> str:
    varying = varying_numbers(paths)
    steps = {b - a for a, b in itertools.pairwise(varying[0])} if len(varying) == 1 else set()
    return notes.GAPS if len(steps) > 1 else ""


def _not_as_shown(where: str, display: Display) -> DataError:
    aspect = f"{display.aspect.numerator}:{display.aspect.denominator}"
    problem = (
        f"is HDR ({display.hdr}), so its frames would load dull and in wrong colours"
        if display.hdr
        else f"has pixels that are not square ({aspect}), so its frames would load squeezed"
    )
    return DataError(
        f"{where} {problem}. Pass --reencode SHORT_SIDE to store it as a player shows it, or "
        "--keep-pixels to take its stored pixels as they are."
    )


def _as_shown(
    member: Blob, display: Display, short_side: int
) -> tuple[Iterable[Array], Array | None]:
    """A video's frames with square pixels and a standard range, and their times if known."""
    frames, times = frame_members.stored_frames(member)
    shown = display.size(*parse_layout(member.layout)[1][1:3])
    if (hdr := display.hdr) is None:
        return (resized(pixels, short_side, shown) for pixels in frames), times
    table, size = PacketTable.parse(member.setup), scaled_size(*shown, short_side)
    decoded = frame_members.listed_frames(member.data, table)
    return (tone_mapped(frame, table.header.turn, hdr, size) for frame in decoded), times


@dataclass(frozen=True)
class MakeVideo:
    """Its attributes are the options of `convert videos`."""

    files: Files
    exif: str | None
    skip_damaged: bool
    keep_pixels: bool = False
    fps: float | None = None
    short_side: int | None = None
    masks: MaskReader | None = None
    void: int | None = None  # The id in frames that have no mask.
    first_frame: int | None = None
    first_frame_given: bool = False  # By the user, and not by a mask with the number 0.

    @contextlib.contextmanager
    def _decoding(self, video: VideoPaths) -> Iterator[None]:
        where = self.files.where(video.path)
        try:
            yield
        except LimitError as error:
            raise LimitError(f"{where}: {error}") from None
        except DataError as error:
            raise _DamagedError(f"{where} cannot be read: {str(error).rstrip('.')}.") from error
        except OSError as error:
            if error.errno != errno.EINVAL:  # FFmpeg sought a position that no file has.
                raise
            raise _DamagedError(f"{where} cannot be read: it is empty or damaged.") from error

    def _file(self, video: VideoPaths) -> _ReadVideo:
        extension = layouts.split_extension(video.path)[1]
        codec = _MP4 if self.short_side else _MP4._replace(name=f"video.{extension}")
        is_packed, path = self.files.root.is_file(), self.files.root / video.path
        data = self.files.read(video.path) if is_packed else OnDisk(path.open("rb"))
        with self._decoding(video):
            member = codec.describe(data)
            display = Display() if self.keep_pixels else display_of(data)
        if display != Display() and not self.short_side:
            raise _not_as_shown(self.files.where(video.path), display)
        times, masks, more = PacketTable.parse(member.setup).frames["time"], {}, {}
        if self.masks:
            masks = video_masks.by_frame(self.masks.files, video, len(times), self.first_frame)
            if not self.first_frame_given:
                video_masks.require_one_rate(masks, len(times), self.files.where(video.path))
        kept = np.arange(len(times))
        if self.fps:
            kept = frame_members.frames_at_rate(times, self.fps)
            member = frame_members.only_frames(member, kept)
            more[f"{frame_members.SOURCE_FRAME}.npy"] = kept
        noted = [notes.DROPPED_MASKS] if masks.keys() - kept.tolist() else []
        return _ReadVideo(member, list(map(masks.get, kept.tolist())), noted, more, display)

    def _pictures(self, video: VideoPaths, annotations: Sequence[Annotated]) -> Iterator[Picture]:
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
        self, video: VideoPaths, annotations: Sequence[Annotated], kind: str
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

    def _folder(self, video: VideoPaths) -> _ReadVideo:
        masks = video_masks.by_stem(self.masks.files, video) if self.masks else {}
        annotations = [self.masks(video.masks[0]).annotated] if self.masks and masks else []
        try:
            member, noted = self._frames(video, annotations, "jpg")
        except _OtherFormatError:  # Frames in several formats all become PNG, which is lossless.
            member, noted = self._frames(video, annotations, "png")
        paths = list(map(masks.get, range(len(video.frames))))
        return _ReadVideo(member, paths, [*noted, _note_on_gaps(video.frames)], {})

    def _sample(self, video: VideoPaths) -> Sample:
        read = self._folder(video) if video.frames else self._file(video)
        member, masks, noted, sample, display = read
        if self.masks:
            height, width = parse_layout(member.layout)[1][1:3]
            shown, resize = display.size(height, width), None
            if self.short_side:
                resize = functools.partial(resized_ids, short_side=self.short_side, shown=shown)
            fields, on_masks = video_masks.mask_fields(
                self.masks, masks, (height, width), resize, self.void, self.files.where(video.path)
            )
            sample, noted = sample | fields, [*noted, *on_masks]
        if self.short_side:
            with self._decoding(video):
                frames, times = _as_shown(member, display, self.short_side)
                data, psnr = reencode(frames, self.short_side, times)
            sizes = f"from {size_of(self.files, video)} to {len(data)} bytes"
            member, noted = _MP4.describe(data), [*noted, f"re-encoded {sizes}, PSNR {psnr:.2f} dB"]
        origin = notes.origin(video.path, *noted)
        return sample | {"__key__": as_key(video.key), "__origin__": origin, "video": member}

    def __call__(self, video: VideoPaths) -> Sample | None:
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

    make: Callable[[VideoPaths], Sample | None]
    masks: MaskReader

    def __call__(self, video: VideoPaths) -> Sample | None:
        if (sample := self.make(video)) is None:
            return None
        shape = parse_layout(sample["video"].layout)[1]
        planes = video_masks.planes_member(self.masks, video, shape[0], (shape[1], shape[2]))
        return sample | {"segmentations": planes}
