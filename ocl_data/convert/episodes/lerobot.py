"""`convert lerobot`: LeRobot's datasets, read without LeRobot."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.convert.episodes import arrow, lerobot_meta
from ocl_data.convert.episodes.base import EpisodeSource, Listing, listed
from ocl_data.convert.episodes.lerobot_meta import (
    INFO,
    CameraFile,
    EpisodeEntry,
    Info,
    LeRobotFeature,
)
from ocl_data.convert.episodes.sample import TASK, Contents, Episode, fields_of, matches
from ocl_data.convert.episodes.tree import RawTree, SlicedFile, naming
from ocl_data.convert.episodes.values import (
    DEEP_VIDEO,
    IMAGE,
    ArrayRows,
    FieldValue,
    PictureFrames,
    Single,
    Texts,
    camera_member,
)
from ocl_data.convert.source import PICTURES, Raw, option
from ocl_data.errors import DataError, NotFoundError
from ocl_data.shards.codecs import Blob, parse_layout, video_codec
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Array, Kind

_NUMBERING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_DRIFT = 0.1  # The part of a frame by which it may miss its timestamp.


def _as_array(column: Any) -> Array:
    shape, column = [len(column)], arrow.plain(column)
    while arrow.is_list(column.type) and (size := arrow.list_size(column)) is not None:
        shape, column = [*shape, size], arrow.plain(column.flatten())
    if column.null_count or not arrow.is_number(column.type):
        raise DataError(
            f"its steps are empty, differ in size or are no numbers ({column.type}). Leave out the "
            "field with --ignore, or the episode with --skip."
        )
    return arrow.numbers(column, shape)


@dataclass(frozen=True)
class _Camera(FieldValue):
    """An episode's video. Only storing it decodes it, and checks it against the timestamps."""

    tree: RawTree
    file: CameraFile
    feature: LeRobotFeature
    timestamps: Array
    fps: float
    drop_extra: bool

    @property
    def steps(self) -> int:
        return len(self.timestamps)

    def kind(self) -> Kind:
        if self.feature.is_depth:
            raise DataError(DEEP_VIDEO)
        return IMAGE

    def _read(self) -> tuple[Blob, Array]:
        """The member, and the seconds of its frames from the episode's start."""
        from ocl_data.convert.episodes.joined_video import cut  # These load FFmpeg.
        from ocl_data.video.table import PacketTable

        path, half = self.file.path, 0.5 / self.fps
        data = SlicedFile(self.tree.open(path))
        if self.file.seconds:
            start, stop = self.file.seconds
            blob, times = cut(data, start - half, stop - half)
            return blob, times - start
        if (codec := video_codec(f"video.{path.rpartition('.')[2]}")) is None:
            raise DataError(f"it is not named as a video. Correct `video_path` in {INFO}")
        pieces = (data[at : at + (4 << 20)] for at in range(0, len(data), 4 << 20))
        blob = codec.describe(OnDisk.spooled(pieces))
        return blob, PacketTable.parse(blob.setup).frames["time"]

    def member(self, field: str, kind: Kind, per_step: bool) -> Blob:
        from ocl_data.convert.formats.frame_members import only_frames

        with naming(self.file.path):
            blob, times = self._read()
            rows, size = len(self.timestamps), list(parse_layout(blob.layout)[1][1:3])
            if len(times) < rows or (len(times) > rows and not self.drop_extra):
                remedy = "pass --drop-extra-frames" if len(times) > rows else "restore the file"
                raise DataError(
                    f"it has {len(times)} frames for the episode's {rows} rows. Leave the episode "
                    f"out with --skip, or {remedy}."
                )
            allowed = _DRIFT / self.fps + np.spacing(self.timestamps.astype(np.float32))
            if len(late := np.flatnonzero(~(abs(times[:rows] - self.timestamps) <= allowed))):
                raise DataError(
                    f"it drifts from the timestamps: frame {late[0]} is at {times[late[0]]:.4f} s, "
                    f"and its row at {self.timestamps[late[0]]:.4f} s. Restore the file, or leave "
                    "the episode out with --skip."
                )
            if (shape := self.feature.shape) and size not in (shape[:2], shape[-2:]):
                raise DataError(
                    f"its frames are {size[1]}x{size[0]}, but {INFO} gives the shape {shape}. "
                    "Correct that."
                )
        return camera_member(field, only_frames(blob, np.arange(rows)))


class _OpenLeRobot:
    """Opens an episode: its rows of a Parquet file, and its part of each camera's video."""

    def __init__(
        self, source: "LeRobot", raw: Raw, tree: RawTree, info: Info, meta: lerobot_meta.Metadata
    ) -> None:
        self._source, self._exif, self._tree, self._info = source, raw.exif, tree, info
        self._tasks = meta.tasks
        self._tasks_change = any(len(set(entry.tasks)) > 1 for entry in meta.episodes)
        self._groups, self._owners = arrow.RowGroups(tree), _EpisodeColumn(tree)

    def _table(self, entry: EpisodeEntry, columns: Sequence[str]) -> Any:
        owners = self._owners.of(entry.data)
        rows = np.flatnonzero(owners == entry.number)
        if len(rows) != entry.length or (entry.indices is None and len(rows) != len(owners)):
            raise DataError(
                f"{len(rows)} of the file's {len(owners)} rows have its `episode_index`, but the "
                f"list of episodes gives it {entry.length}. Restore the files, or leave it out "
                "with --skip."
            )
        if not len(rows):
            raise DataError("it has no steps. Leave it out with --skip.")
        ends = np.cumsum(sizes := self._groups.sizes(entry.data))
        groups, parts = ends.searchsorted(rows, "right"), []
        for group in np.unique(groups).tolist():
            own = rows[groups == group] - (ends[group] - sizes[group])
            table = self._groups.read(entry.data, group, columns)
            is_run = own[-1] - own[0] == len(own) - 1
            parts.append(table.slice(own[0], len(own)) if is_run else table.take(own))
        return arrow.pyarrow().concat_tables(parts)

    def _column(self, name: str, column: Any) -> FieldValue:
        column, feature = arrow.plain(column), self._info.features.get(name)
        if arrow.is_file(column.type):
            files = [arrow.file_bytes(self._tree, cell) for cell in column.to_pylist()]
            return PictureFrames.of(files, self._exif)
        if arrow.is_text(column.type) and not column.null_count:
            return Texts(column.to_pylist())
        array, shape = _as_array(column), feature.shape if feature else None
        if shape and None not in shape and math.prod(array.shape[1:]) != math.prod(shape):  # type: ignore[arg-type]
            raise DataError(
                f"a step has the shape {list(array.shape[1:])}, but {INFO} gives {shape}. Correct "
                "that."
            )
        return ArrayRows(array)

    def _task(self, entry: EpisodeEntry, numbers: Sequence[int]) -> FieldValue:
        if unknown := sorted(set(numbers) - self._tasks.keys()):
            raise DataError(f"its `task_index` is {unknown[0]}, which the list of tasks lacks.")
        texts = [self._tasks[number] for number in numbers]
        unlisted = sorted(set(texts) - set(entry.tasks or texts))
        if unlisted and not self._source.trust_task_index:
            raise DataError(
                f"its rows have the task {unlisted[0]!r}, but the list of episodes gives it "
                f"{list(entry.tasks)}. To go by the rows, as LeRobot does, pass --trust-task-index."
            )
        if self._tasks_change:
            return Texts(texts)
        if len(set(texts)) > 1:
            raise DataError(
                f"its rows have the tasks {sorted(set(texts))}. Add them all to its `tasks` in the "
                "list of episodes."
            )
        return Single("txt", texts[0])

    @contextlib.contextmanager
    def __call__(self, episode: Episode) -> Iterator[Contents]:
        entry: EpisodeEntry = episode.address
        info, ignore = self._info, listed(self._source.ignore)
        stored = self._groups.footer(entry.data)[1].names
        names = list(dict.fromkeys([*info.features, *stored]))
        wanted = [name for name in fields_of(names, ignore).values() if name not in entry.videos]
        columns = list(dict.fromkeys([*_NUMBERING, *wanted]))
        if absent := [name for name in columns if name not in stored]:
            raise DataError(
                f"it has no column {absent[0]!r}, whose dtype in {INFO} is not 'video' either. "
                "Restore the file, or correct that."
            )
        table = self._table(entry, columns)
        numbering = {name: _as_array(table[name]).reshape(len(table)) for name in _NUMBERING}
        _check_numbering(entry, numbering)
        values: dict[str, Callable[[], FieldValue]] = dict.fromkeys(names, FieldValue)
        values |= {name: functools.partial(self._column, name, table[name]) for name in wanted}
        for key, file in entry.videos.items():
            how = numbering["timestamp"], info.fps, self._source.drop_extra_frames
            values[key] = functools.partial(_Camera, self._tree, file, info.features[key], *how)
        values.setdefault(TASK, lambda: self._task(entry, numbering["task_index"].tolist()))
        pictures = (name for name, feature in info.features.items() if feature.dtype == "image")
        kinds = {n: Kind("depth") if info.features[n].is_depth else IMAGE for n in pictures}
        yield Contents(values, kinds=kinds)


def _check_numbering(entry: EpisodeEntry, numbering: Mapping[str, Array]) -> None:
    frames, indices = numbering["frame_index"], numbering["index"]
    if len(wrong := np.flatnonzero(frames != np.arange(len(frames)))):
        raise DataError(
            f"its row {wrong[0]} has the `frame_index` {frames[wrong[0]]}, so rows are missing or "
            "out of order. Restore the file, or leave the episode out with --skip."
        )
    given = entry.indices
    if given is not None and (given.start, given.stop) != (indices[0], indices[-1] + 1):
        raise DataError(
            f"its `index` runs from {indices[0]} to {indices[-1] + 1}, but the list of episodes "
            f"says {given.start} to {given.stop}. Restore the files, or leave it out with --skip."
        )


class _EpisodeColumn:
    """Which episode each row of a file belongs to. It keeps the last file's."""

    def __init__(self, tree: RawTree) -> None:
        self._tree, self._path, self._column = tree, "", np.zeros(0, np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return _EpisodeColumn, (self._tree,)

    def of(self, path: str) -> Array:
        if path != self._path:
            tables = arrow.RowGroups(self._tree).tables(path, ["episode_index"])
            parts = [_as_array(table[0]).reshape(-1) for table in tables if len(table)]
            self._path, self._column = path, np.concatenate([self._column[:0], *parts])
        return self._column


@dataclass(frozen=True)
class LeRobot(EpisodeSource):
    """A LeRobot dataset, v2.0 to v3.0. Videos keep their packets."""

    name, picture_options = "lerobot", PICTURES
    example = "--raw pusht --out outputs/pusht --ratios train=0.9,val=0.1"

    drop_extra_frames: bool = option(False, "Leave out a video's frames after the last row.")
    trust_task_index: bool = option(False, "Go by the rows' tasks where the episode lists others.")

    def listing(self, raw: Raw) -> Listing:
        tree = RawTree.of(raw)
        info = lerobot_meta.read_info(tree)
        meta = lerobot_meta.read_metadata(tree, info, raw.partial)
        cameras = fields_of(info.cameras, listed(self.ignore)).values()
        for camera in cameras:
            lerobot_meta.refuse_shared_frames(meta.episodes, camera, info.fps)
        needed = {e.number: [e.data, *(e.videos[c].path for c in cameras)] for e in meta.episodes}
        files = tree.stats([INFO, *meta.paths, *(p for paths in needed.values() for p in paths)])
        episodes, skip = [], listed(self.skip)
        for entry, split in zip(
            meta.episodes, lerobot_meta.splits_of(info, [*needed]), strict=True
        ):
            absent = [path for path in needed[entry.number] if path not in files]
            if absent and not (raw.partial or matches(str(entry.number), skip)):
                raise NotFoundError(
                    f"Episode '{entry.number}': {tree.where(absent[0])} is missing. Restore it, or "
                    "pass --partial to convert the episodes that are there."
                )
            if not (absent and raw.partial):
                episodes.append(Episode(str(entry.number), split, entry.data, entry))
        layout = f"LeRobot {info.codebase_version}, {info.fps:g} steps a second"
        if len(episodes) < len(needed):
            layout += f", with the files of {len(episodes):,} of its {len(needed):,} episodes"
        return Listing(layout, episodes, _OpenLeRobot(self, raw, tree, info, meta), files)
