"""Episodes that are `.npz` files, or folders of frames and arrays such as Kubric's renders."""

import contextlib
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl_data.convert.episodes.boundaries import require_one_episode
from ocl_data.convert.episodes.sample import Contents, Episode
from ocl_data.convert.episodes.tree import RawTree, naming
from ocl_data.convert.episodes.values import (
    IDS,
    FieldValue,
    OnePicture,
    PictureFrames,
    Single,
    VideoFrames,
    from_array,
)
from ocl_data.convert.formats.text import as_utf8_json
from ocl_data.convert.splitting import sequence_of
from ocl_data.errors import ConfigError, DataError
from ocl_data.shards.codecs import codec_of, image, video
from ocl_data.shards.limits import Limits
from ocl_data.storage.on_disk import OnDisk
from ocl_data.types import Array, Kind

_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)", re.ASCII | re.DOTALL)
_DOCUMENTS = ("txt", "json")
_KUBRIC = {
    "segmentation": IDS,
    "depth": Kind("depth"),
    **dict.fromkeys(("flow", "forward_flow", "backward_flow"), Kind("flow")),
}


def _parts(path: str) -> tuple[str, str, str]:
    """The folder, the stem, and the extension in lower case."""
    folder, _, name = path.rpartition("/")
    stem, _, extension = name.rpartition(".")
    return folder, stem, extension.lower()


def _names_a_step(path: str) -> bool:
    """Whether the name of a file of arrays is a number, or has one of three digits."""
    match = _LAST_NUMBER.fullmatch(stem := _parts(path)[1])
    return match is not None and (match[2] == stem or len(match[2]) >= 3)


def _is_frame(path: str) -> bool:
    """A picture with a number, or the array of one step."""
    _, stem, extension = _parts(path)
    if extension == "npy":
        return _names_a_step(path)
    return extension in image.EXTENSIONS and bool(_LAST_NUMBER.fullmatch(stem))


def _is_array(path: str) -> bool:
    return _parts(path)[2] == "npy"


def holds_steps(path: str) -> bool:
    """Whether a file is an array, a video or a frame."""
    return _parts(path)[2] in ("npy", "npz", *video.EXTENSIONS) or _is_frame(path)


def is_known(path: str) -> bool:
    return holds_steps(path) or _parts(path)[2] in (*_DOCUMENTS, *image.EXTENSIONS)


def _above(folder: str) -> list[str]:
    """The folders that hold this one, from the top, and then itself."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _ask_for_depth(problem: str) -> ConfigError:
    return ConfigError(
        f"{problem} Say how many folders below --raw an episode lies, as in --depth 1 for "
        "RAW/episode/ or --depth 0 for RAW itself, or leave files out with --ignore."
    )


def _folders_of_frames(leaves: Sequence[str], top: int) -> list[str]:
    """The episodes, where folders hold nothing but frames. `top` folders are splits."""
    deep = [leaf for leaf in leaves if leaf and leaf.count("/") > top]
    names = [leaf.rpartition("/")[2] for leaf in deep]
    parents = sorted({leaf.rpartition("/")[0] for leaf in deep})
    if not deep or (len(parents) > 1 and len(set(names)) == len(names)):
        return list(leaves)
    if len(deep) == len(leaves) and not any(sign.isdigit() for name in names for sign in name):
        return parents
    raise _ask_for_depth(f"{deep[0]} may be an episode, or a camera of {parents[0]}.")


def episode_folders(paths: Sequence[str], top: int) -> set[str]:
    """The highest folders that hold an array or a video of their own, or else frames."""
    data = [path for path in paths if holds_steps(path)]
    # Numbered arrays in RAW itself are as likely to be episodes as steps.
    loose = [p for p in data if not _is_frame(p) or (_is_array(p) and p.count("/") <= top)]
    marked = {_parts(path)[0] for path in loose}
    for folder in marked:
        if len(_above(folder)) <= top + 1:  # RAW itself, or a split's folder.
            inner = (other for other in marked - {folder} if folder in _above(other))
            own = [path for path in loose if _parts(path)[0] == folder]
            if other := min(inner, default=None):
                raise _ask_for_depth(f"{own[0]} lies above {other}, which may be an episode.")
            if len(set(map(sequence_of, own))) < len(own):
                raise _ask_for_depth(
                    f"Files such as {own[0]} may be fields of one episode, or episodes, which "
                    "need a folder each."
                )
    leaves = sorted({_parts(path)[0] for path in data})
    if not marked:
        marked = set(_folders_of_frames(leaves, top))
    # An episode that has lost its arrays is still one, and gets an error of its own.
    depths = {len(_above(folder)) - 1 for folder in marked}
    depth = depths.pop() if len(depths) == 1 else -1
    lost = (leaf for leaf in leaves if marked.isdisjoint(_above(leaf)))
    marked |= {_above(leaf)[min(depth, leaf.count("/") + 1) if leaf else 0] for leaf in list(lost)}
    return {folder for folder in marked if marked.isdisjoint(_above(folder)[:-1])}


def by_episode(paths: Sequence[str], top: int, depth: int | None) -> dict[str, list[str]]:
    """The files of each episode's folder. The other files are in none."""
    if depth is None:
        folders = episode_folders(paths, top)
    else:
        chains = (_above(_parts(path)[0]) for path in paths if holds_steps(path))
        folders = {chain[depth] for chain in chains if 0 <= depth < len(chain)}
    found = defaultdict[str, list[str]](list)
    for path in filter(is_known, paths):
        for folder in folders.intersection(_above(_parts(path)[0])):
            found[folder].append(path)
    return found


def _series(paths: Sequence[str]) -> dict[str, list[tuple[int, str]]]:
    """Frames with their numbers, by field. A folder with one series gives that its name."""
    groups = defaultdict[tuple[str, str], list[tuple[int, str]]](list)
    for path in paths:
        folder, stem, _ = _parts(path)
        before, number, after = _LAST_NUMBER.fullmatch(stem).groups()  # type: ignore[union-attr]
        words = (word.strip("_-. ") for word in (before, after))
        groups[folder, "_".join(filter(None, words))].append((int(number), path))
    folders = [folder for folder, _ in groups]
    found = {}
    for (folder, word), frames in groups.items():
        is_alone = folder and folders.count(folder) == 1
        name = folder if is_alone else "/".join(filter(None, (folder, word)))
        found[name or "video"] = sorted(frames)
    if len(found) < len(groups):
        raise DataError("two series of frames would be one field. Rename one, or --ignore it.")
    return found


def _check_numbers(series: Sequence[Sequence[tuple[int, str]]], allow_gaps: bool) -> None:
    firsts = sorted(frames[0] for frames in series if len(frames) > 1)
    steps = []
    for frames in series:
        steps += [(b[0] - a[0], a[1], b[1]) for a, b in itertools.pairwise(frames)]
    if steps and not min(steps)[0]:
        raise DataError(f"{min(steps)[1]} and {min(steps)[2]} are the same frame. Remove one.")
    remedy = "Restore the frames or, if the numbers only give their order, pass --allow-gaps."
    if not allow_gaps and steps and min(steps)[0] != max(steps)[0]:
        raise DataError(f"frames are missing between {max(steps)[1]} and {max(steps)[2]}. {remedy}")
    if not allow_gaps and firsts and firsts[0][0] != firsts[-1][0]:
        raise DataError(f"it begins with {firsts[0][1]}, but also with {firsts[-1][1]}. {remedy}")


def _stacked(paths: Sequence[str], steps: Iterable[Array]) -> FieldValue:
    """From the array that each of these files has."""
    arrays = list[Array]()
    for path, array in zip(paths, steps, strict=True):
        arrays.append(array)
        Limits().check("member_bytes", array.nbytes * len(paths))
        is_alike = array.dtype == arrays[0].dtype or array.dtype.kind == arrays[0].dtype.kind == "U"
        if not is_alike or array.shape != arrays[0].shape:
            raise DataError(
                f"{path} is {array.dtype} {array.shape}, but {paths[0]} is {arrays[0].dtype} "
                f"{arrays[0].shape}. The steps of a field must be alike."
            )
    return from_array(np.stack(arrays))


@dataclass(frozen=True)
class EpisodeFiles:
    """An episode's address is its folder and its files there, or None and one `.npz` file."""

    tree: RawTree
    exif: str | None
    allow_gaps: bool
    one_episode: bool

    def _decoded(self, path: str) -> Any:
        data = self.tree.read(path)
        with naming(path):
            return codec_of(f"file.{_parts(path)[2]}").decode(data, Limits())

    def _entries(self, path: str, prefix: str = "") -> dict[str, Callable[[], FieldValue]]:
        arrays: dict[str, Array] = self._decoded(path)
        return {prefix + n: functools.partial(from_array, array) for n, array in arrays.items()}

    def _frames(self, paths: Sequence[str]) -> FieldValue:
        if not all(map(_is_array, paths)):
            return PictureFrames(paths, lambda number: self.tree.read(paths[number]), self.exif)
        return _stacked(paths, map(self._decoded, paths))

    def _steps(self, paths: Sequence[str], prefix: str) -> dict[str, Callable[[], FieldValue]]:
        """The arrays of an `.npz` file for each step."""
        steps = list[dict[str, Array]]()
        for path in paths:
            steps.append(step := self._decoded(path))
            largest = max((array.nbytes for array in step.values()), default=0)
            Limits().check("member_bytes", largest * len(paths))
            if differing := sorted(step.keys() ^ steps[0].keys()):
                raise DataError(
                    f"only one of {paths[0]} and {path} has {differing[0]!r}. Give every step "
                    "the same arrays."
                )
        return {
            prefix + name: functools.partial(_stacked, paths, [step[name] for step in steps])
            for name in steps[0]
        }

    def _file(self, path: str) -> FieldValue:
        extension = _parts(path)[2]
        if extension == "npy":
            return from_array(self._decoded(path))
        if extension == "txt":
            return Single("txt", self.tree.text(path).strip())
        if extension == "json":
            return Single("json", as_utf8_json(self.tree.read(path), path))
        if extension in video.EXTENSIONS:
            chunks = functools.partial(self.tree.store.chunks, self.tree.url(path))
            return VideoFrames(extension, lambda: OnDisk.spooled(chunks()))
        return OnePicture(self.tree.read(path), path, self.exif)

    @contextlib.contextmanager
    def __call__(self, episode: Episode) -> Iterator[Contents]:
        folder, paths = episode.address
        found = Contents(self._entries(paths[0])) if folder is None else self._folder(folder, paths)
        if not self.one_episode:
            require_one_episode(found.values)
        yield found

    def _folder(self, folder: str, paths: Sequence[str]) -> Contents:
        prefix = f"{folder}/" if folder else ""
        own = [path.removeprefix(prefix) for path in paths]
        series = _series(list(filter(_is_frame, own)))
        # A lone array with a number in its name, such as actions_017.npy, holds all steps.
        lone = {n: f[0][1] for n, f in series.items() if len(f) == 1 and _is_array(f[0][1])}
        series = {name: frames for name, frames in series.items() if name not in lone}
        archives = [path for path in own if _parts(path)[2] == "npz"]
        stacks = {n: f for n, f in _series(list(filter(_names_a_step, archives))).items() if f[1:]}
        stacked = {path for steps in stacks.values() for _, path in steps}
        _check_numbers([*series.values(), *stacks.values()], self.allow_gaps)
        found: list[tuple[str, Callable[[], FieldValue]]] = []
        found += [(name, functools.partial(self._file, prefix + p)) for name, p in lone.items()]
        for name, frames in series.items():
            found += [(name, functools.partial(self._frames, [prefix + p for _, p in frames]))]
        # The arrays of the only .npz file, or series of them, go by their own names.
        is_only = len(archives) - len(stacked) + len(stacks) == 1
        for name, steps in stacks.items():
            files = [prefix + path for _, path in steps]
            found += self._steps(files, "" if is_only else f"{name}/").items()
        for path in (path for path in own if not _is_frame(path) and path not in stacked):
            name = path.rpartition(".")[0]
            if path in archives:
                found += self._entries(prefix + path, "" if is_only else f"{name}/").items()
            else:
                found += [(name, functools.partial(self._file, prefix + path))]
        if len(values := dict(found)) < len(found):
            names = [name for name, _ in found]
            twice = next(name for name in names if names.count(name) > 1)
            raise DataError(f"two files give the field {twice!r}. Leave one out with --ignore.")
        camera = next((name for name in ("rgba", "rgb") if name in series), None)
        if camera and {"metadata.json", "data_ranges.json"} & set(own):
            kinds = {n: k if k == IDS else Kind(k.name, of=camera) for n, k in _KUBRIC.items()}
            if f"{camera}_00000.png" in own or f"{camera}_00001.png" in own:
                return Contents(values, self._kubric_steps(prefix, own), kinds)
        return Contents(values)

    def _kubric_steps(self, prefix: str, own: Sequence[str]) -> tuple[int, str] | None:
        if "metadata.json" not in own:
            return None
        found = json.loads(as_utf8_json(self.tree.read(path := f"{prefix}metadata.json"), path))
        scene = found.get("metadata") if isinstance(found, dict) else None
        count = scene.get("num_frames") if isinstance(scene, dict) else None
        return (count, "`num_frames` in metadata.json") if isinstance(count, int) else None
