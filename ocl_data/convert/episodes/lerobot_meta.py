"""The metadata of a LeRobot dataset, v2.0 to v3.0: its features, tasks, episodes and splits."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from ocl_data.convert.episodes.arrow import RowGroups
from ocl_data.convert.episodes.base import TRAIN, UNLISTED
from ocl_data.convert.episodes.tree import RawTree
from ocl_data.convert.formats.text import read_json
from ocl_data.errors import DataError, NotFoundError

T = TypeVar("T")
INFO = "meta/info.json"
_Count = Annotated[int, msgspec.Meta(ge=0)]


class LeRobotFeature(msgspec.Struct, frozen=True):
    dtype: str
    shape: list[int | None] | None = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # As `info` is called in v2.0.

    @property
    def is_depth(self) -> bool:
        info = self.info or self.video_info or {}
        return bool(info.get("video.is_depth_map") or info.get("is_depth_map"))


class Info(msgspec.Struct, frozen=True):
    codebase_version: str
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, LeRobotFeature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, msgspec.Meta(ge=1)] = 1000
    total_episodes: _Count | None = None
    splits: dict[str, str] | None = None
    storage_format: str | None = None

    @property
    def cameras(self) -> list[str]:
        """Those that are video files."""
        return [name for name, feature in self.features.items() if feature.dtype == "video"]


class CameraFile(NamedTuple):
    path: str
    seconds: tuple[float, float] | None = None  # The episode's part, if it shares the file.


class EpisodeEntry(NamedTuple):
    number: int
    length: int
    tasks: Sequence[str]
    data: str
    videos: Mapping[str, CameraFile]
    indices: range | None = None  # Of the column `index`.


class _ListedEpisode(msgspec.Struct):
    episode_index: _Count
    length: _Count
    tasks: list[str] | str | None = None


class _ListedTask(msgspec.Struct):
    task_index: int
    task: str


def read_info(tree: RawTree) -> Info:
    if not tree.stat(INFO):
        raise NotFoundError(f"{tree.where()} has no {INFO}. Name the folder that holds meta/.")
    version = tree.json(INFO, dict[str, Any]).get("codebase_version")
    if not re.fullmatch(r"v(2\.[01]|3\.0)", str(version)):
        raise DataError(
            f"{tree.where(INFO)} has the version {version}, and v2.0, v2.1 and v3.0 can be read. "
            "Convert it with LeRobot's scripts."
        )
    if (info := tree.json(INFO, Info)).storage_format not in (None, "lerobot", "parquet"):
        raise DataError(
            f"{tree.where(INFO)} has the storage format {info.storage_format!r}. Name a copy of "
            "the dataset in Parquet and MP4 files."
        )
    return info


def _filled(template: str | None, **values: Any) -> str:
    """A path from one of the templates, which may only pad the values that they name."""
    try:
        for _, name, form, _ in string.Formatter().parse(template or "{}"):
            if name is not None and not (name in values and re.fullmatch(r"\d{0,2}d?", form or "")):
                raise ValueError(name)
        return str(template).format(**values)
    except (ValueError, TypeError):
        raise DataError(
            f"{INFO} has the path {template!r}, which cannot be filled from {values}. Correct it."
        ) from None


def _lines(tree: RawTree, path: str, shape: type[T]) -> Iterator[T]:
    for number, line in enumerate(tree.text(path).split("\n"), 1):
        if line.strip():
            yield read_json(line, f"{tree.where(path)}, entry {number}", shape)


def _rows(tree: RawTree, path: str, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    for table in RowGroups(tree).tables(path, columns):
        yield from table.to_pylist()


def _converted(value: Any, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{where} is not in LeRobot's format: {error}. Correct it.") from None


def _tasks_of(listed: _ListedEpisode) -> list[str]:
    return [listed.tasks] if isinstance(listed.tasks, str) else listed.tasks or []


class Metadata(NamedTuple):
    tasks: dict[int, str]
    episodes: list[EpisodeEntry]
    paths: list[str]  # The files that it was read from.


def _by_index(tasks: Sequence[_ListedTask], where: str) -> dict[int, str]:
    found: dict[int, str] = {}
    for entry in tasks:
        if found.setdefault(entry.task_index, entry.task) != entry.task:
            raise DataError(f"{where} gives two texts for task {entry.task_index}. Remove one.")
    return found


def _version_2(tree: RawTree, info: Info) -> Metadata:
    paths, episodes = ["meta/tasks.jsonl", "meta/episodes.jsonl"], []
    for listed in _lines(tree, paths[1], _ListedEpisode):
        number = listed.episode_index
        values = {"episode_index": number, "episode_chunk": number // info.chunks_size}
        videos = {
            key: CameraFile(_filled(info.video_path, video_key=key, **values))
            for key in info.cameras
        }
        data = _filled(info.data_path, **values)
        episodes.append(EpisodeEntry(number, listed.length, _tasks_of(listed), data, videos))
    tasks = _by_index(list(_lines(tree, paths[0], _ListedTask)), tree.where(paths[0]))
    return Metadata(tasks, episodes, paths)


def _entry(info: Info, row: Mapping[str, Any], where: str) -> EpisodeEntry:
    def file(template: str | None, prefix: str, **values: str) -> str:
        numbers = {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return _filled(template, **_converted(numbers, dict[str, int], where), **values)

    listed, videos = _converted(row, _ListedEpisode, where), {}
    for key in info.cameras:
        seconds = [row[f"videos/{key}/{end}_timestamp"] for end in ("from", "to")]
        path = file(info.video_path, f"videos/{key}", video_key=key)
        videos[key] = CameraFile(path, _converted(seconds, tuple[float, float], where))
    ends = [row["dataset_from_index"], row["dataset_to_index"]]
    indices, data = range(*_converted(ends, tuple[int, int], where)), file(info.data_path, "data")
    return EpisodeEntry(
        listed.episode_index, listed.length, _tasks_of(listed), data, videos, indices
    )


def _version_3(tree: RawTree, info: Info) -> Metadata:
    listings = [path for path in tree.files("meta/episodes") if path.endswith(".parquet")]
    columns = ["episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index"]
    columns += ["data/chunk_index", "data/file_index"]
    per_camera = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
    columns += [f"videos/{key}/{name}" for key in info.cameras for name in per_camera]
    episodes = [
        _entry(info, row, f"{tree.where(path)}, episode {row['episode_index']},")
        for path in listings
        for row in _rows(tree, path, columns)
    ]
    path = "meta/tasks.parquet"
    text = "task" if "task" in RowGroups(tree).footer(path)[1].names else "__index_level_0__"
    rows = ({**row, "task": row[text]} for row in _rows(tree, path, ["task_index", text]))
    tasks = _converted(list(rows), list[_ListedTask], tree.where(path))
    return Metadata(_by_index(tasks, tree.where(path)), episodes, [path, *listings])


def read_metadata(tree: RawTree, info: Info, partial: bool) -> Metadata:
    found = (_version_3 if info.codebase_version == "v3.0" else _version_2)(tree, info)
    found.episodes.sort(key=lambda entry: entry.number)
    numbers = Counter(entry.number for entry in found.episodes)
    if twice := [number for number, count in numbers.items() if count > 1]:
        raise DataError(f"{tree.where('meta')} lists episode {twice[0]} twice. Remove one.")
    if not partial and info.total_episodes not in (None, len(numbers)):
        absent = next(number for number in range(len(numbers) + 1) if number not in numbers)
        raise DataError(
            f"{tree.where(INFO)} counts {info.total_episodes} episodes, but {len(numbers)} are "
            f"listed, and the first number without one is {absent}. Restore the list, or pass "
            "--partial to convert those."
        )
    return found


def refuse_shared_frames(episodes: Sequence[EpisodeEntry], camera: str, fps: float) -> None:
    """Two episodes that claim the same frames of a video would both look sound on their own."""
    files = ((entry.videos[camera], entry.number) for entry in episodes)
    parts = sorted((file.path, *file.seconds, number) for file, number in files if file.seconds)
    for (path, _, stop, first), (other, start, _, second) in itertools.pairwise(parts):
        if path == other and start < stop - 0.5 / fps:
            raise DataError(
                f"Episode '{second}' begins at {start:.3f} s of {path}, but episode '{first}' "
                f"lasts until {stop:.3f} s. Restore the list of episodes."
            )


def splits_of(info: Info, numbers: Sequence[int]) -> list[str]:
    """A dataset with one split is all in it, since LeRobot does not keep its range up to date."""
    if len(given := info.splits or {}) < 2:
        return [next(iter(given), TRAIN)] * len(numbers)
    spans = {}
    for name, text in given.items():
        if (match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)) is None:
            raise DataError(f"{INFO} has {text!r} as the split {name!r}. Write it as 0:100.")
        spans[name] = range(int(match[1]), int(match[2]))
    splits = []
    for number in numbers:
        if len(names := [name for name, span in spans.items() if number in span]) > 1:
            raise DataError(f"{INFO} puts episode {number} into the splits {names}. Correct it.")
        splits.append(names[0] if names else UNLISTED)
    return splits
