"""Episodes in HDF5 files: robomimic's and LIBERO's groups, ManiSkill's, and flat columns."""

import contextlib
import functools
import importlib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ocl_data.convert.episodes.base import TRAIN, UNLISTED, by_number
from ocl_data.convert.episodes.boundaries import require_one_episode
from ocl_data.convert.episodes.sample import ATTRIBUTES, TASK, Contents, Episode
from ocl_data.convert.episodes.tree import RawTree, naming
from ocl_data.convert.episodes.values import (
    IDS,
    ArrayRows,
    FieldValue,
    Single,
    from_strings,
    unpadded,
)
from ocl_data.convert.formats.text import read_json
from ocl_data.errors import ConfigError, DataError, import_extra
from ocl_data.shards.limits import Limits
from ocl_data.types import Kind

ENDINGS = (".h5", ".hdf5", ".hdf")
_SPLIT_MASKS = ("train", "valid", "val", "validation", "test")
_NUMBERED = re.compile(r"(\D*)(\d+)")
_MANISKILL_SENSOR = re.compile(r"(obs/(?:sensor_data|image)/[^/]+)/(depth|segmentation)")
_DELIMITERS = ("ep_len", "ep_offset")
_DEEPEST = 32  # Groups may be linked in a circle.


class _EpisodeGroup(NamedTuple):
    """An episode that is a group, or a whole file."""

    path: str
    name: str
    listed: dict[str, Any] | None = None  # Its entry in ManiSkill's JSON.


class _Stretch(NamedTuple):
    """An episode that is some rows of flat columns."""

    path: str
    rows: range
    number: int
    episodes: int
    total: int


class _ManiSkillJson(msgspec.Struct):
    episodes: list[dict[str, Any]]


@contextlib.contextmanager
def _opened(tree: RawTree, path: str) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    with tree.open(path) as file, h5py.File(file, "r") as root:
        yield root


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def _child(group: Any, name: str) -> Any:
    if hasattr(link := group.get(name, getlink=True), "filename"):
        raise DataError(
            f"{group.name.rstrip('/')}/{name} is a link into the file {link.filename!r}. Convert "
            "that file, or copy its data in."
        )
    return group[name]


def _datasets(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if prefix.count("/") > _DEEPEST:
        raise DataError(f"its groups are linked in a circle at {prefix!r}. Remove the link.")
    for name in group:
        if _is_group(node := _child(group, name)):
            yield from _datasets(node, f"{prefix}{name}/")
        elif hasattr(node, "shape"):
            yield prefix + name, node


def _check_storage(data: Any, count_chunks: bool) -> None:
    """HDF5 gives zeros for what was never written, and for other files that it cannot find."""
    if data.is_virtual or data.external:
        raise DataError("its values lie in other files. Copy them in, or --ignore it.")
    if data.chunks:
        Limits().check("member_bytes", math.prod(data.chunks) * data.dtype.itemsize)
        properties = data.id.get_create_plist()
        filters = (properties.get_filter(n)[0] for n in range(properties.get_nfilters()))
        if not all(map(importlib.import_module("h5py").h5z.filter_avail, filters)):
            import_extra("hdf5plugin", "hdf5")  # Importing it adds Blosc, Zstandard and others.
    if count_chunks and data.ndim >= 4 and data.size:
        if data.chunks:
            chunks = math.prod(-(-n // chunk) for n, chunk in zip(data.shape, data.chunks))  # noqa: B905
            is_written = data.id.get_num_chunks() >= chunks
        else:
            is_written = data.id.get_storage_size() > 0
        if not is_written:
            raise DataError(
                "some of its frames were never written, and would be black. Record it again, or "
                "leave it out with --ignore or --skip."
            )


def _value(data: Any, rows: range | None = None, *, count_chunks: bool = True) -> FieldValue:
    if data.shape is None:  # A dataset without a dataspace.
        return ArrayRows(np.zeros(0, data.dtype), whole=True)
    if data.dtype.kind not in "SO":
        value = ArrayRows(data, rows)
        _check_storage(data, count_chunks)
        return unpadded(value)
    _check_storage(data, False)
    shape = data.shape if rows is None else (len(rows), *data.shape[1:])
    Limits().check("member_bytes", math.prod(shape) * data.dtype.itemsize)
    items = data[()] if rows is None else data[rows.start : rows.stop]
    if not data.shape:
        return from_strings(_string(items))
    if data.dtype.kind == "S" and data.ndim > 1:
        return ArrayRows(items)
    if math.prod(shape[1:]) != 1:
        raise DataError("it is a table of values of varying size. Leave it out with --ignore.")
    return from_strings(list(map(_string, items.reshape(-1))))


def _string(item: Any) -> bytes:
    if isinstance(item, bytes) or getattr(item, "dtype", None) == np.uint8:
        return bytes(item)
    raise DataError("its steps differ in size. Pad them, or leave it out with --ignore.")


def _plain(value: Any) -> Any:
    """An attribute as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float) else str(value)


def _whole(entry: Mapping[str, Any], name: str) -> int:
    try:
        return msgspec.convert(entry.get(name), int, strict=False)
    except msgspec.ValidationError:
        raise DataError(f"`{name}` is {entry.get(name)!r}. Make it a whole number.") from None


def _in_order(names: Collection[str]) -> list[str]:
    """By number, if all are one word with a number. Else none."""
    words = {match[1] if match else None for match in map(_NUMBERED.fullmatch, names)}
    return sorted(names, key=by_number) if len(words) == 1 and None not in words else []


def _episode_groups(parent: Any) -> list[str]:
    names = _in_order([name for name in parent if _is_group(_child(parent, name))])
    others = [name for name in parent if not _is_group(parent[name])]
    has_odd_names = len(parent) > 1 and not (names or others)
    if (names and others) or (has_odd_names and len({tuple(parent[n]) for n in parent}) == 1):
        raise ConfigError(
            f"the groups in {parent.name} may be episodes, or parts of one. Say how many groups "
            "deep an episode lies: --depth 0 for the whole file, --depth 1 for each group at its "
            "top, and so on. What lies higher is left out."
        )
    return names


def _groups_at(root: Any, depth: int) -> list[str]:
    found = [""]
    for _ in range(min(depth, _DEEPEST)):
        inner = (
            (f"{at}/{name}", root[at or "/"], name) for at in found for name in root[at or "/"]
        )
        found = [path for path, parent, name in inner if _is_group(_child(parent, name))]
    return sorted((path.lstrip("/") for path in found), key=by_number)


@dataclass(frozen=True)
class Hdf5Files:
    """`masks` are those of robomimic's masks that are splits, if not the usual ones."""

    tree: RawTree
    masks: Sequence[str]
    depth: int | None
    partial: bool
    one_episode: bool

    def episodes(self, path: str) -> tuple[str, list[Episode]]:
        """A file's layout, and its episodes. The key is empty if the file is one episode."""
        with naming(self.tree.where(path)), _opened(self.tree, path) as root:
            if self.depth is not None:
                names = _groups_at(root, self.depth)
                found = (
                    Episode(n, TRAIN, f"{path}, /{n}", _EpisodeGroup(path, n or "/")) for n in names
                )
                return f"groups at depth {self.depth}", list(found)
            if "data" in root and _is_group(data := _child(root, "data")):
                if names := _episode_groups(data):
                    return "robomimic's groups", self._demos(path, root, names)
                if not len(data):
                    raise DataError("its group `data` is empty. Leave the file out with --ignore.")
            if self.masks:
                raise ConfigError("--filter-keys names robomimic's masks, and this file has none.")
            if "ep_len" in root:
                return "flat columns", self._stretches(path, root)
            if names := _episode_groups(root):
                return "a group per episode", self._trajectories(path, names)
            return "a file per episode", [Episode("", TRAIN, path, _EpisodeGroup(path, "/"))]

    def _demos(self, path: str, root: Any, names: Sequence[str]) -> list[Episode]:
        masks = list(_child(root, "mask")) if "mask" in root else []
        if absent := [name for name in self.masks if name not in masks]:
            raise ConfigError(f"it has no mask {absent[0]!r}. Its masks are {masks}.")
        splits, known = dict[str, str](), set(names)
        for mask in self.masks or [mask for mask in masks if mask in _SPLIT_MASKS]:
            listed = _child(root["mask"], mask)
            Limits().check("member_bytes", listed.nbytes)
            for name in map(_plain, listed[()]):
                if name not in known:
                    raise DataError(f"mask/{mask} names the episode {name!r}, which is missing.")
                if splits.setdefault(name, mask) != mask:
                    raise DataError(
                        f"the episode {name!r} is in mask/{splits[name]} and in mask/{mask}. Name "
                        "masks that do not overlap with --filter-keys."
                    )
        self._check_total(root["data"], names)
        rest = UNLISTED if TRAIN in splits.values() else TRAIN
        return [
            Episode(
                name, splits.get(name, rest), f"{path}, {name}", _EpisodeGroup(path, f"data/{name}")
            )
            for name in names
            if name in splits or not self.masks
        ]

    def _check_total(self, data: Any, names: Sequence[str]) -> None:
        if self.partial or "total" not in data.attrs:
            return
        counts = [data[name].attrs.get("num_samples") for name in names]
        if any(count is None for count in counts) or sum(counts) == data.attrs["total"]:
            return
        for name, count in zip(names, counts, strict=True):
            if "actions" in data[name] and len(data[name]["actions"]) != count:
                return  # That episode gets an error of its own.
        raise DataError(
            f"its episodes have {sum(counts)} steps, but its `total` is {data.attrs['total']}. If "
            "episodes were added or removed on purpose, pass --partial."
        )

    def _trajectories(self, path: str, names: Sequence[str]) -> list[Episode]:
        listed: dict[str, Any] = {}
        if names[0].startswith("traj_") and self.tree.stat(beside := json_beside(path)):
            entries = self.tree.json(beside, _ManiSkillJson).episodes
            listed = {f"traj_{_whole(entry, 'episode_id')}": entry for entry in entries}
            if not self.partial and (differing := sorted(listed.keys() ^ set(names))):
                raise DataError(
                    f"the episode {differing[0]!r} is only in "
                    f"{beside if differing[0] in listed else 'this file'}, and not in both. "
                    "Restore it, or pass --partial to convert what is there."
                )
        return [
            Episode(n, TRAIN, f"{path}, {n}", _EpisodeGroup(path, n, listed.get(n))) for n in names
        ]

    def _stretches(self, path: str, root: Any) -> list[Episode]:
        found = [_child(root, name) for name in _DELIMITERS if name in root]
        for data in found:
            if _is_group(data) or data.ndim != 1 or data.dtype.kind not in "iu":
                raise DataError(f"{data.name} is not a list of whole numbers. Correct it.")
            Limits().check("member_bytes", 256 * data.size)  # What listing an episode takes.
        lengths = found[0][()].astype(np.int64)
        offsets = found[1][()].astype(np.int64) if found[1:] else np.cumsum(lengths) - lengths
        if len(offsets) != len(lengths):
            raise DataError(f"ep_len has {len(lengths)} episodes, and ep_offset {len(offsets)}.")
        order, total = np.lexsort((lengths, offsets)), int(lengths.sum())
        follows = np.append(offsets[order][1:], total) == (offsets + lengths)[order]
        if len(wrong := order[~follows | (lengths[order] < 0) | (offsets[order] < 0)]):
            raise DataError(
                f"episode {wrong[0]} has {lengths[wrong[0]]} steps from row {offsets[wrong[0]]}, "
                "and the next one does not begin where it ends. Correct ep_len and ep_offset."
            )
        spans = (range(a, a + n) for a, n in zip(offsets.tolist(), lengths.tolist(), strict=True))
        return [
            Episode(
                str(number),
                TRAIN,
                f"{path}, rows {rows.start} to {rows.stop}",
                _Stretch(path, rows, number, len(lengths), total),
            )
            for number, rows in enumerate(spans)
        ]

    @contextlib.contextmanager
    def __call__(self, episode: Episode) -> Iterator[Contents]:
        place = episode.address
        with _opened(self.tree, place.path) as root:
            found = self._flat(root, place) if isinstance(place, _Stretch) else _group(root, place)
            if isinstance(place, _EpisodeGroup) and place.name == "/" and not self.one_episode:
                require_one_episode(found.values)
            yield found

    def _flat(self, root: Any, place: _Stretch) -> Contents:
        def column(data: Any) -> FieldValue:
            if not data.shape:
                return _value(data)
            if len(data) == place.total or (len(data) > place.total and self.partial):
                return _value(data, place.rows, count_chunks=not place.number)
            if len(data) == place.episodes:  # A value for each episode.
                Limits().check("member_bytes", math.prod(data.shape[1:]) * data.dtype.itemsize)
                _check_storage(data, False)
                if data.dtype.kind in "SO":
                    return from_strings(_string(data[place.number]))
                return ArrayRows(np.asarray(data[place.number]), whole=True)
            cut = np.cumsum(root["ep_len"][()]).searchsorted(len(data), "right")
            problem = (
                f"episode {cut} is cut. Restore the file, or leave the field out with --ignore"
                if len(data) < place.total
                else f"rows follow the last episode, {place.episodes - 1}. Correct ep_len, or pass "
                "--partial to leave them out"
            )
            raise DataError(f"it has {len(data)} rows, and ep_len {place.total}, so {problem}.")

        found = ((name, data) for name, data in _datasets(root) if name not in _DELIMITERS)
        values = {name: functools.partial(column, data) for name, data in found}
        return Contents(values, extras=_extras(_attributes(root)))


def json_beside(path: str) -> str:
    """Where ManiSkill lists a file's episodes."""
    return f"{path.rpartition('.')[0]}.json"


def _attributes(node: Any) -> dict[str, Any]:
    return {name: _plain(value) for name, value in node.attrs.items()}


def _extras(attributes: Mapping[str, Any]) -> dict[str, FieldValue]:
    extras: dict[str, FieldValue] = {ATTRIBUTES: Single("json", attributes)} if attributes else {}
    task = attributes.get("language_instruction", attributes.get(TASK))
    if isinstance(problem := attributes.get("problem_info"), str):  # LIBERO's.
        task = read_json(problem, "problem_info", dict[str, Any]).get("language_instruction", task)
        task = "".join(map(str, task)) if isinstance(task, list) else task
        task = task.strip('"') if isinstance(task, str) else task
    return extras | ({TASK: Single("txt", task)} if isinstance(task, str) else {})


def _group(root: Any, place: _EpisodeGroup) -> Contents:
    group = root[place.name]
    attributes = _attributes(group.parent) | _attributes(group) | (place.listed or {})
    steps = None
    for name in ("num_samples", "elapsed_steps"):
        if name in (place.listed or {}) or name in group.attrs:
            steps = _whole(attributes, name), f"`{name}`"
            del attributes[name]
    if place.name.startswith("data/"):
        attributes.pop("total", None)
    values = {name: functools.partial(_value, data) for name, data in _datasets(group)}
    sensors = filter(None, map(_MANISKILL_SENSOR.fullmatch, values))
    kinds = {m[0]: Kind("depth", of=f"{m[1]}/rgb") if m[2] == "depth" else IDS for m in sensors}
    return Contents(values, steps, kinds, _extras(attributes))
