"""DeepMind's multi-object datasets (Kabra et al., 2019): gzipped TFRecords, read in sequence."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from ocl_data.convert.files import Files
from ocl_data.convert.formats import tfrecord
from ocl_data.convert.formats.tfrecord import Feature
from ocl_data.convert.runner import Counted
from ocl_data.convert.source import Download, Job, Raw, Source
from ocl_data.convert.splitting import assign
from ocl_data.errors import DataError
from ocl_data.types import Sample

_BUCKET = "https://storage.googleapis.com/multi-object-datasets"
_OCLF_SEED = 837452923
_CONSECUTIVE = {"train": 0.8, "val": 0.1, "test": 0.1}
FieldShapes = Mapping[str, tuple[int, ...]]


class Group(NamedTuple):
    """Files whose records are numbered in one sequence, and then divided among splits."""

    paths: Sequence[str]
    size: int | None  # None where the publisher gives none.
    ratios: Mapping[str, float]
    seed: int | None = None


class _MultiObject(Source):
    field_kinds: ClassVar[Mapping[str, str]] = {"image": "image", "mask": "planes:background"}
    groups: ClassVar[Sequence[Group]]
    pixels: ClassVar[FieldShapes]  # The uint8 fields, in their published shapes.
    floats: ClassVar[FieldShapes] = {}
    axes: ClassVar[FieldShapes] = {}  # For fields that must be transposed, the new order of axes.
    videos: ClassVar[tuple[str, ...]] = ()
    samples_per_shard: ClassVar[int] = 2500

    def downloads(self, split: str) -> Sequence[Download]:
        [group] = (group for group in self.groups if split in group.ratios)
        return [Download(f"{_BUCKET}/{path}") for path in group.paths]

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        for group in self.groups:
            if wanted := [split for split in group.ratios if split in splits]:
                paths = [raw.path(file) for file in self.downloads(wanted[0])]
                yield Job(
                    wanted,
                    functools.partial(self._records, paths, group, raw.partial, wanted),
                    inputs=[Files(path).stamp() for path in paths],
                    samples_per_shard=self.samples_per_shard,
                    frame_fields=self.videos,
                    metadata_fields=("visibility", "shape"),
                    kinds=self.field_kinds,
                )

    def _records(
        self, paths: Sequence[Path], group: Group, partial: bool, wanted: Sequence[str]
    ) -> Counted:
        count = None if partial else group.size
        if count is None:
            count = sum(1 for path in paths for _ in tfrecord.read_records(path))
        splits = assign(count, group.ratios, group.seed)

        def records() -> Iterator[tuple[str, Sample]]:
            position = 0
            for path in paths:
                for number, payload in enumerate(tfrecord.read_records(path)):
                    if position == count:
                        raise _wrong_count(path, f"goes on at record {number}, past", count)
                    if splits[position] in wanted:
                        sample = tfrecord.decoded(payload, self._decode, str(path), number)
                        origin = f"{path.name}, record {number}"
                        sample |= {"__key__": str(position), "__origin__": origin}
                        yield splits[position], sample
                    position += 1
            if position < count:
                raise _wrong_count(paths[-1], f"ends after {position:,} of", count)

        return Counted(records(), sum(split in wanted for split in splits))

    def _decode(self, features: Mapping[str, Feature]) -> Sample:
        sample = {n: features[n].pixels().reshape(shape) for n, shape in self.pixels.items()}
        sample |= {n: features[n].floats().reshape(shape) for n, shape in self.floats.items()}
        return sample | {name: sample[name].transpose(axes) for name, axes in self.axes.items()}


def _wrong_count(path: Path, problem: str, count: int) -> DataError:
    return DataError(
        f"{path} {problem} the {count:,} published records. Delete it and run again to fetch it "
        "anew, or pass --partial if it is an excerpt."
    )


def _per_slot(*names: str) -> FieldShapes:
    return dict.fromkeys(names, (-1,))


class Clevr(_MultiObject):
    """CLEVR with masks, in OCLF's splits."""

    name, folder, samples_per_shard = "clevr", "clevr_with_masks", 250
    aliases = ("clevr6", "clevr5", "clevr_with_masks")
    groups = (
        Group(
            ["clevr_with_masks/clevr_with_masks_train.tfrecords"],
            100_000,
            {"train": 0.7, "val": 0.15, "test": 0.15},
            _OCLF_SEED,
        ),
    )
    pixels: ClassVar[FieldShapes] = {
        "image": (240, 320, 3),
        "mask": (11, 240, 320, 1),
        **_per_slot("color", "material", "shape", "size"),
    }
    floats: ClassVar[FieldShapes] = {
        "pixel_coords": (11, 3),
        **_per_slot("x", "y", "z", "rotation", "visibility"),
    }


def _cater_files(split: str) -> list[str]:
    stem = f"cater_with_masks/cater_with_masks_{split}.tfrecords"
    return [f"{stem}-{number:05d}-of-00100" for number in range(100)]


class Cater(_MultiObject):
    """CATER with masks, in OCLF's splits."""

    name, folder, samples_per_shard = "cater", "cater_with_masks", 128
    videos = ("image", "mask")
    aliases = ("cater6", "cater_image", "cater6_image", "cater_with_masks")
    groups = (
        Group(_cater_files("train"), 39_364, {"train": 0.9, "val": 0.1}, _OCLF_SEED),
        Group(_cater_files("test"), 17_100, {"test": 1}),
    )
    pixels: ClassVar[FieldShapes] = {"image": (33, 64, 64, 3), "mask": (33, 11, 64, 64, 1)}
    floats: ClassVar[FieldShapes] = {"camera_matrix": (33, 4, 4), "object_positions": (11, 33, 3)}
    axes: ClassVar[FieldShapes] = {"object_positions": (1, 0, 2)}


def _sprites(
    variant: str, slots: int, channels: int
) -> tuple[Sequence[Group], FieldShapes, FieldShapes]:
    return (
        [Group([f"multi_dsprites/multi_dsprites_{variant}.tfrecords"], 1_000_000, _CONSECUTIVE)],
        {"image": (64, 64, channels), "mask": (64, 64, slots, 1)},
        {
            "color": (slots, channels),
            **_per_slot("x", "y", "shape", "orientation", "scale", "visibility"),
        },
    )


class MultiDsprites(_MultiObject):
    """Multi-dSprites, coloured on coloured."""

    name, aliases = "multi_dsprites", ("multi_dsprites_colored_on_colored",)
    groups, pixels, floats = _sprites("colored_on_colored", 5, 3)
    axes: ClassVar[FieldShapes] = {"mask": (2, 0, 1, 3)}


class MultiDspritesOnGrey(MultiDsprites):
    """Multi-dSprites, coloured on grey."""

    name = "multi_dsprites_colored_on_grayscale"
    groups, pixels, floats = _sprites("colored_on_grayscale", 6, 3)


class MultiDspritesBinarized(MultiDsprites):
    """Multi-dSprites in black and white."""

    name = "multi_dsprites_binarized"
    groups, pixels, floats = _sprites("binarized", 4, 1)


_ROOMS = ("six_objects", "empty_room", "identical_color")


class ObjectsRoom(_MultiObject):
    """Objects Room, with its three out-of-distribution test sets."""

    name, splits = "objects_room", (*_CONSECUTIVE, *(f"test_{room}" for room in _ROOMS))
    groups = (
        Group(["objects_room/objects_room_train.tfrecords"], 1_000_000, _CONSECUTIVE),
        *(
            Group([f"objects_room/objects_room_test_{r}.tfrecords"], None, {f"test_{r}": 1})
            for r in _ROOMS
        ),
    )
    pixels: ClassVar[FieldShapes] = {"image": (64, 64, 3), "mask": (-1, 64, 64, 1)}


class Tetrominoes(_MultiObject):
    """Tetrominoes."""

    name, samples_per_shard = "tetrominoes", 10_000
    groups = (Group(["tetrominoes/tetrominoes_train.tfrecords"], 1_000_000, _CONSECUTIVE),)
    pixels: ClassVar[FieldShapes] = {"image": (35, 35, 3), "mask": (4, 35, 35, 1)}
    floats: ClassVar[FieldShapes] = {"color": (4, 3), **_per_slot("x", "y", "shape", "visibility")}
