"""A user's own export in YouTube-VIS's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ocl_data.convert.files import Files
from ocl_data.convert.formats.coco_format import require_listed
from ocl_data.convert.formats.text import decode_text
from ocl_data.convert.formats.ytvis_format import KINDS, MakeYtvisSample, YtvisAnnotations
from ocl_data.convert.own.export_paths import locate
from ocl_data.convert.source import PICTURES, Job, OwnSource, Raw, option
from ocl_data.errors import ConfigError, DataError, NotFoundError


@dataclass(frozen=True)
class YtvisJson(OwnSource):
    """Your own frames with tracks in YouTube-VIS's format, keyed by video id."""

    name, revision, picture_options, field_kinds = "ytvis-json", 2, PICTURES, KINDS
    example = "--annotations train.json --images JPEGImages --out outputs/mine/train"

    annotations: str | None = option(None, "The JSON file.")
    images: str | None = option(None, "The folder or zip that holds the frames that it names.")
    fill_boxes: bool = option(False, "An object without an outline fills its box.")
    search: bool = option(False, "Find a video's folder by its name in any subfolder.")

    def place_in(self, raw: Raw) -> str:
        return str(self.annotations)

    def _read(self, raw: Raw) -> tuple[Path, Files, YtvisAnnotations]:
        if self.annotations is None or self.images is None:
            raise ConfigError("`convert ytvis-json` needs --annotations FILE and --images DIR.")
        path, files = Path(self.annotations).resolve(), Files(Path(self.images).resolve())
        if not (path.is_file() and files.root.exists()):
            raise NotFoundError(f"{files.root if path.is_file() else path} does not exist.")
        if "annotations" not in raw.found:
            found = YtvisAnnotations(decode_text(path.read_bytes(), str(path)), str(path))
            require_listed({one.category_id for one in found.tracks}, found.categories, str(path))
            if not self.fill_boxes and (bare := [t for t in found.tracks if t.has_bare_box()]):
                raise DataError(
                    f"{path}: {len(bare):,} track(s), such as one of video {bare[0].video_id}, "
                    "have a box without an outline. Pass --fill-boxes to take such boxes as masks."
                )
            given = [name for video in found.videos for name in video.file_names]
            names = iter(locate(files, given, str(path), 2 if self.search else 0))
            for video in found.videos:
                video.file_names = [next(names) for _ in video.file_names]
            raw.found["annotations"] = found
        return path, files, raw.found["annotations"]

    def describe(self, raw: Raw) -> Iterator[str]:
        _, files, found = self._read(raw)
        frames = [name for video in found.videos for name in video.file_names]
        yield f"Videos: {len(found.videos):,}"
        yield f"Frames: {len(frames):,}, such as {files.where(frames[0])}"
        if not found.tracks:
            yield "Tracks: none, so only `video` is stored"
            return
        yield f"Tracks: {len(found.tracks):,} in {len(found.categories):,} named categories"

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        path, files, found = self._read(raw)
        make = MakeYtvisSample(files, "", raw.exif, self.fill_boxes, checks=True)
        frames = (name for video in found.videos for name in make.paths(video))
        inputs = [Files(path).stamp(), files.stamp(*frames)]
        yield found.job("", found.records(bool(found.tracks)), make, inputs)
