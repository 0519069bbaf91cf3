"""`convert rlds`: episodes in the layout of TensorFlow Datasets, read without TensorFlow."""

import contextlib
import functools
import io
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from ocl_data.convert.episodes.base import EpisodeSource, Listing, check_split_name
from ocl_data.convert.episodes.sample import Contents, Episode
from ocl_data.convert.episodes.tree import RawTree
from ocl_data.convert.episodes.values import (
    IMAGE,
    ArrayRows,
    FieldValue,
    OnePicture,
    PictureFrames,
    Single,
    from_strings,
    is_picture,
)
from ocl_data.convert.formats import pictures, tfds, tfrecord
from ocl_data.convert.formats.tfrecord import Feature, RecordFile
from ocl_data.convert.source import Raw
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.shards import manifest
from ocl_data.shards.limits import Limits
from ocl_data.storage import urls
from ocl_data.types import Array, Kind

_INFO, _FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NUMBERS = ("Tensor", "Scalar", "ClassLabel", "BBoxFeature")
_FEW_NUMBERS = 256
_IGNORE = "Leave it out with --ignore."
Features = Mapping[str, Feature]


class _Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]] = []
    filepath_template: str = _TEMPLATE


class _DatasetInfo(msgspec.Struct, rename="camel"):
    name: str
    splits: list[_Split]
    file_format: str = "tfrecord"


class _Definition(NamedTuple):
    leaf: tfds.Leaf
    encoding: str  # Of a tensor: none, bytes or zlib.


def _unpacked(data: bytes, encoding: str, limits: Limits) -> bytes:
    if encoding != "zlib":
        return data
    inflater = zlib.decompressobj()
    data = inflater.decompress(data, limits.member_bytes + 1)
    limits.check("member_bytes", len(data))
    if not inflater.eof:
        raise ValueError("a compressed tensor is cut")
    return data


def _stacked(arrays: Iterator[Array], count: int) -> Array:
    found = list[Array]()
    for array in arrays:
        found.append(array)
        Limits().check("member_bytes", array.nbytes * count)
        if array.shape != found[0].shape:
            raise DataError(f"its steps differ in size. {_IGNORE}")
    return np.stack(found) if found else np.zeros(0)


def _numbers(features: Features, key: str, definition: _Definition, count: int) -> Array:
    """The values of `count` steps, as many as there are. `count` only fills in a free axis."""
    (_, dtype, shape, _), encoding = definition
    if encoding == "none":
        feature = features[key]
        # TFDS stores every float in 32 bits, and casts it back when it reads.
        values = feature.floats().astype(dtype) if "float" in dtype else feature.ints(dtype)
        steps = count if -1 in shape or not math.prod(shape) else len(values) // math.prod(shape)
        return values.reshape(steps, *shape)
    is_free = shape.count(-1) > 1
    strings, limits = features[f"{key}/value" if is_free else key].strings(), Limits()
    shapes: Sequence[Any] = [shape] * len(strings)
    if is_free:
        shapes = features[f"{key}/shape"].ints(np.int64).reshape(len(strings), -1).tolist()
    arrays = (
        np.frombuffer(_unpacked(bytes(data), encoding, limits), dtype).reshape(own)
        for data, own in zip(strings, shapes, strict=True)
    )
    return _stacked(arrays, len(strings))


def _pixels(data: bytes, dtype: str) -> Array:
    """A PNG of two channels, or of floats, which TFDS stores as the four bytes of RGBA."""
    with pictures.opened(data, "a frame"):
        pixels = np.array(Image.open(io.BytesIO(data), formats=["PNG"]))
    if pixels.shape[2:] != ((4,) if dtype == "float32" else (2,)) or data[24] != 8:
        raise DataError(f"its PNG files do not hold the {dtype} of {_FEATURES}. {_IGNORE}")
    return pixels.view(dtype)


def _pictures(files: Sequence[bytes], leaf: tfds.Leaf) -> FieldValue:
    if leaf.dtype == "float32" or leaf.shape[-1:] == (2,):
        frames = _stacked((_pixels(data, leaf.dtype) for data in files), len(files))
        return ArrayRows(frames) if leaf.lengths else ArrayRows(_one(frames), whole=True)
    if files and len(leaf.shape) == 3:
        with pictures.opened(files[0], "frame 0") as image:
            size = image.height, image.width
        if any(given not in (-1, own) for given, own in zip(leaf.shape, size, strict=False)):
            raise DataError(
                f"its pictures are {size[1]}x{size[0]}, but {_FEATURES} gives the shape "
                f"{list(leaf.shape)}. Correct that."
            )
    if leaf.lengths:
        return PictureFrames.of(files, "ignore")  # TensorFlow turns no picture.
    return OnePicture(_one(files), "the picture", "ignore")


def _one(values: Any) -> Any:
    if len(values) != 1:
        raise DataError(f"it has {len(values)} values, and {_FEATURES} gives it one.")
    return values[0]


def _value(features: Features, key: str, definition: _Definition, steps: int) -> FieldValue:
    leaf, per_step = definition.leaf, key.startswith("steps/")
    if not any(name in features for name in (key, f"{key}/value", f"{key}/ragged_flat_values")):
        raise DataError(f"the record lacks it, although {_FEATURES} has it. {_IGNORE}")
    is_text = leaf.kind == "Text" or leaf.dtype in ("string", "object", "str")
    value: FieldValue
    if len(leaf.lengths) == 2 and leaf.kind in _NUMBERS and not is_text:  # A sequence in a step.
        sizes = features[f"{key}/ragged_row_lengths_0"].ints(np.int64)
        if len(set(sizes.tolist())) > 1:
            raise DataError(f"its steps differ in size. {_IGNORE}")
        flat = _numbers(features, f"{key}/ragged_flat_values", definition, int(sizes.sum()))
        array = flat.reshape(len(sizes), int(sizes.max(initial=0)), *flat.shape[1:])
        value = ArrayRows(array, whole=not per_step)
    elif len(leaf.lengths) > 1 or not (is_text or leaf.kind in (*_NUMBERS, "Image")):
        raise DataError(f"it is a nested sequence or a {leaf.kind}, which is not read. {_IGNORE}")
    elif leaf.kind == "Image":
        value = _pictures(list(map(bytes, features[key].strings())), leaf)
    elif is_text:
        value = _texts(list(map(bytes, features[key].strings())), leaf, per_step)
    else:
        array = _numbers(features, key, definition, steps if per_step else 1)
        value = ArrayRows(array if leaf.lengths else np.asarray(_one(array)), whole=not per_step)
    if per_step and value.steps != steps:
        raise DataError(
            f"it has {value.steps} steps, and the episode {steps}. Leave it out with --skip."
        )
    return value


def _texts(items: Sequence[bytes], leaf: tfds.Leaf, per_step: bool) -> FieldValue:
    if not leaf.shape and (per_step or not leaf.lengths):
        return from_strings(items if per_step else _one(items))
    if any(map(is_picture, items[:1])):
        raise DataError(f"it is a table of picture files, which is not read. {_IGNORE}")
    texts = [item.decode() for item in items]
    if not per_step:
        return Single("json", texts)
    Limits().check("member_bytes", 4 * len(texts) * max(map(len, texts), default=0))
    return ArrayRows(np.array(texts, str).reshape(-1, *leaf.shape))


def _steps(features: Features, definitions: Mapping[str, _Definition]) -> int:
    """The count is not stored, so it is that of most fields with a file or a few numbers a step."""
    counts = Counter[int]()
    for key, (leaf, encoding) in definitions.items():
        if key.startswith("steps/") and key in features and len(leaf.lengths) == 1:
            is_small = min(leaf.shape, default=1) > 0 and math.prod(leaf.shape) <= _FEW_NUMBERS
            if leaf.kind in ("Image", "Text") or encoding != "none":
                counts[len(features[key].strings())] += 1
            elif leaf.kind in _NUMBERS and leaf.dtype != "string" and is_small:
                counts[len(_numbers(features, key, definitions[key], 0))] += 1
    return counts.most_common(1)[0][0] if counts else 0


@dataclass(frozen=True)
class _OpenRlds:
    definitions: Mapping[str, _Definition]

    @contextlib.contextmanager
    def __call__(self, episode: Episode) -> Iterator[Contents]:
        file, number = episode.address
        features = tfrecord.parse_example(file.read(number))
        steps, values, kinds = _steps(features, self.definitions), {}, {}
        for key, definition in self.definitions.items():
            values[key] = functools.partial(_value, features, key, definition, steps)
            if (leaf := definition.leaf).kind == "Image":
                is_colour = leaf.dtype == "uint8" and leaf.shape[-1:] in ((3,), (4,))
                kinds[key] = IMAGE if is_colour else Kind()
        flags = (features.get(key) for key in ("invalid", "episode_metadata/invalid"))
        is_invalid = any(flag.ints(np.int64).any() for flag in flags if flag)
        yield Contents(values, kinds=kinds, is_invalid=is_invalid)


def _version_folder(tree: RawTree) -> RawTree:
    if tree.stat(_INFO):
        return tree
    listed = () if urls.is_http(tree.root) else tree.files()
    found = [path.rpartition("/")[0] for path in listed if path.endswith(f"/{_INFO}")]
    if not found:
        raise NotFoundError(f"{tree.where()} has no {_INFO}. Name a folder such as bridge/1.0.0.")
    if found[1:]:
        raise ConfigError(f"{tree.where()} has {' and '.join(found)}. Name one with --raw.")
    return RawTree(tree.store, tree.url(found[0]))


def _definitions(tree: RawTree) -> dict[str, _Definition]:
    root = tree.json(_FEATURES, dict[str, Any])
    try:
        found = {
            key: _Definition(leaf, str(body.get("encoding") or "none").lower())
            for key, leaf, body in tfds.described_leaves(root)
        }
        for leaf, _ in found.values():
            np.dtype("S" if leaf.dtype == "string" else leaf.dtype)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise DataError(
            f"{tree.where(_FEATURES)} is not a TFDS {_FEATURES} ({error!r}). Fetch it again."
        ) from error
    if not any(key.startswith("steps/") and one.leaf.lengths for key, one in found.items()):
        raise DataError(f"{tree.where(_FEATURES)} has no `steps`, so the dataset is not RLDS.")
    return found


def _paths(info: _DatasetInfo, split: _Split) -> Iterator[str]:
    count = len(split.shard_lengths)
    for number in range(count):
        values = {
            "DATASET": info.name,
            "SPLIT": split.name,
            "FILEFORMAT": info.file_format,
            "SHARD_X_OF_Y": f"{number:05d}-of-{count:05d}",
            "SHARD_INDEX": f"{number:05d}",
            "NUM_SHARDS": f"{count:05d}",
        }
        path = split.filepath_template or _TEMPLATE
        for name, value in values.items():
            path = path.replace(f"{{{name}}}", value)
        yield path


@dataclass(frozen=True)
class Rlds(EpisodeSource):
    """An RLDS dataset, such as those of Open X-Embodiment. Pictures keep their bytes."""

    name = "rlds"
    example = "--raw bridge_dataset/1.0.0 --out outputs/bridge"

    def listing(self, raw: Raw) -> Listing:
        tree = _version_folder(RawTree.of(raw))
        info, definitions = tree.json(_INFO, _DatasetInfo), _definitions(tree)
        if info.file_format != "tfrecord":
            raise DataError(
                f"{tree.where(_INFO)} has the format {info.file_format!r}. Name a copy of the "
                "dataset in TFRecord files."
            )
        paths = {check_split_name(split.name): list(_paths(info, split)) for split in info.splits}
        files = tree.stats([_INFO, _FEATURES, *(path for own in paths.values() for path in own)])
        episodes, layout = list[Episode](), f"RLDS, {info.name}"
        for split in info.splits:
            first = 0
            for path, count in zip(paths[split.name], split.shard_lengths, strict=True):
                if path in files:
                    if files[path].size < 16 * count or (files[path].size and not count):
                        raise DataError(
                            f"{tree.where(path)} cannot hold the {count} episodes from '{first}' "
                            f"on that {_INFO} gives it. Fetch it again."
                        )
                    file = RecordFile(tree.store, tree.url(path), count)
                    episodes += (
                        Episode(str(first + n), split.name, f"{path}, record {n}", (file, n))
                        for n in range(count)
                    )
                elif not raw.partial:
                    raise NotFoundError(
                        f"{tree.where(path)}, with the episodes from '{first}' on, is missing. "
                        "Restore it, or pass --partial to convert the files that are there."
                    )
                first += count
        if len(episodes) < (total := sum(sum(split.shard_lengths) for split in info.splits)):
            layout += f", with the files of {len(episodes):,} of its {total:,} episodes"
        return Listing(layout, episodes, _OpenRlds(definitions), files)

    def _conclude(self, raw: Raw, folders: Mapping[str, str]) -> Iterator[str]:
        counts = Counter(episode.split for episode in self._survey(raw).episodes)
        for split, folder in folders.items():
            if dropped := counts[split] - manifest.require(raw.store, folder).samples:
                yield f"Left out of {split}: {dropped:,} episode(s) that are marked `invalid`"
