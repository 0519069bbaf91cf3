"""MOVi-A to MOVi-F from Kubric (Greff et al., 2022), read record by record from their bucket."""

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ocl_data.convert.files import Files
from ocl_data.convert.formats import tfds, tfrecord
from ocl_data.convert.formats.text import decode_text, read_json
from ocl_data.convert.formats.tfrecord import Feature, RecordFile
from ocl_data.convert.source import Job, Raw, Source, choose, option
from ocl_data.errors import ConfigError, DataError, NotFoundError
from ocl_data.storage import urls
from ocl_data.types import Sample

log = logging.getLogger(__name__)
_BUCKET = "https://storage.googleapis.com/kubric-public/tfds"
_VIDEOS = (
    "video",
    "segmentations",
    "depth",
    "forward_flow",
    "backward_flow",
    "normal",
    "object_coordinates",
)
_RAGGED = {"instances/bboxes": "instance_bboxes", "instances/bbox_frames": "instance_bboxes"}
_FRAMES = 24


def _field(key: str) -> str:
    return _RAGGED.get(key, key.partition("/")[0])


def _sample(leaves: Mapping[str, tfds.Leaf], features: Mapping[str, Feature]) -> Sample:
    values = {key: tfds.decode(features, key, leaf) for key, leaf in leaves.items()}
    sample: Sample = {}
    if "instances/bboxes" in values:  # Dense and frame-first, so that they are sliced like videos.
        boxes, frames = values.pop("instances/bboxes"), values.pop("instances/bbox_frames")
        objects = np.repeat(np.arange(len(boxes.row_lengths)), boxes.row_lengths)
        sample["instance_bboxes"] = np.zeros((_FRAMES, len(boxes.row_lengths), 4), np.float32)
        sample["instance_bbox_frames"] = np.zeros((_FRAMES, len(boxes.row_lengths)), bool)
        sample["instance_bboxes"][frames.values, objects] = boxes.values
        sample["instance_bbox_frames"][frames.values, objects] = True
    for key, value in values.items():
        *groups, name = key.split("/")
        holder = sample
        for depth, group in enumerate(groups):
            kind = "" if depth else ".npz" if group == "instances" else ".json"
            holder = holder.setdefault(group + kind, {})
        holder[name] = value
    return sample


def _make(leaves: Mapping[str, tfds.Leaf], record: tuple[int, RecordFile, int]) -> Sample:
    position, file, number = record
    decode = functools.partial(_sample, leaves)
    sample: Sample = tfrecord.decoded(file.read(number), decode, file.url, number)
    origin = f"{urls.name(file.url)}, record {number}"
    return sample | {"__key__": f"{position:07d}", "__origin__": origin}


@dataclass(frozen=True)
class _Movi(Source):
    resolutions: ClassVar[tuple[int, ...]] = (128, 256)
    example = "--resolution 256 --fields video,segmentations"
    field_kinds: ClassVar[Mapping[str, str]] = {
        "video": "image",
        "segmentations": "ids",
        "depth": "depth:of=video",
        "forward_flow": "flow:of=video",
        "backward_flow": "flow:of=video",
        "instance_bboxes": "boxes:of=video",
    }

    resolution: int = option(128, "Other than 128, it names the folder, as in movi_c_256.")
    fields: str | None = option(None, "Convert only these, such as video,segmentations.")

    @property
    def folder(self) -> str:
        return self.name if self.resolution == 128 else f"{self.name}_{self.resolution}"

    @classmethod
    def options_for(cls, folder: str) -> str | None:
        match = re.fullmatch(rf"{cls.name}(?:_(\d+))?", folder)
        return None if match is None else f" --resolution {match[1]}" if match[1] else ""

    def _location(self, raw: Raw) -> str:
        if self.resolution not in self.resolutions and not raw.partial:
            raise ConfigError(f"{self.name} is published at the --resolution {self.resolutions}.")
        config = f"{self.resolution}x{self.resolution}"
        version = f"{config}/1.0.0"
        itself = [raw.root] if raw.root.parent.name == config or self.resolution == 128 else []
        for place in (raw.root / version, raw.root / self.name / version, *itself):
            if (place / "dataset_info.json").is_file():
                return str(place)
        official = f"{_BUCKET}/{self.name}/{version}"
        if not raw.online:
            raise NotFoundError(
                f"{raw.root} has no {version}/dataset_info.json. Copy that folder from {official}, "
                "check --resolution, or run without --no-download and --partial."
            )
        return raw.url(official)

    def streams(self, raw: Raw, split: str) -> Sequence[str]:
        name = "validation" if split == "val" else split
        return [urls.join(self._location(raw), f"{self.name}-{name}.tfrecord-*")]

    def _leaves(self, definitions: Any, where: str) -> dict[str, tfds.Leaf]:
        try:
            leaves = dict(tfds.leaves(definitions))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise DataError(
                f"{where} is not a TFDS features.json ({error!r}). Fetch it again."
            ) from error
        if self.fields is None:
            return leaves
        chosen = choose(self.fields, sorted(set(map(_field, leaves))), "field")
        if {"depth", "forward_flow", "backward_flow"} & set(chosen):
            chosen.append("metadata")  # It holds their ranges.
        return {key: leaf for key, leaf in leaves.items() if _field(key) in chosen}

    def jobs(self, raw: Raw, splits: Sequence[str]) -> Iterator[Job]:
        place = self._location(raw)

        def read(name: str) -> tuple[str, str]:
            where = urls.redact(url := urls.join(place, name))
            return decode_text(raw.store.read(url), where), where

        info: dict[str, Any] = read_json(*read("dataset_info.json"), dict[str, Any])
        leaves = self._leaves(read_json(*read("features.json")), urls.redact(place))
        labels = {}
        for key, leaf in leaves.items():
            if leaf.kind == "ClassLabel":
                lines = read(f"{key.replace('/', '-')}.labels.txt")[0].split("\n")
                labels[key.replace("/", ".")] = [line.strip() for line in lines if line.strip()]
        published = {entry["name"]: entry for entry in info.get("splits", ())}
        names = {split: "validation" if split == "val" else split for split in splits}
        absent = [split for split in splits if names[split] not in published]
        if info.get("name") != self.name or absent == list(splits) or (absent and not raw.partial):
            raise DataError(
                f"{urls.redact(place)} holds {info.get('name')} with the splits {list(published)}, "
                f"not {self.name} with {list(names.values())}. Check --raw and --splits."
            )
        for split in splits:
            if split in absent:
                log.warning("The excerpt in %s has no %s split.", urls.redact(place), split)
                continue
            lengths = [int(length) for length in published[names[split]]["shardLengths"]]
            stem = f"{self.name}-{names[split]}.tfrecord"
            paths = [f"{stem}-{n:05d}-of-{len(lengths):05d}" for n in range(len(lengths))]
            files = [
                RecordFile(raw.store, urls.join(place, p), n)
                for p, n in zip(paths, lengths, strict=True)
            ]
            order = tfds.read_order(lengths, not info.get("disableShuffling"))
            records = [(position, files[file], n) for position, (file, n) in enumerate(order)]
            stamp = urls.is_local(place) and Files(Path(place)).stamp(*paths)
            yield Job.of(
                split,
                records.copy,
                functools.partial(_make, leaves),
                inputs=[published[names[split]], leaves, stamp],
                samples_per_shard=max(32 * 128**2 // max(self.resolution, 128) ** 2, 4),
                frame_fields=tuple(name for name in _VIDEOS if name in leaves),
                metadata_fields=("metadata", "background"),
                labels=labels,
                kinds=self.field_kinds,
            )


class MoviA(_Movi):
    """MOVi-A: 3 to 10 CLEVR-like objects."""

    name, aliases, splits = "movi_a", ("movi_a_image",), ("train", "val")


class MoviB(_Movi):
    """MOVi-B: more shapes, colours and camera angles."""

    name, aliases, splits = "movi_b", ("movi_b_image",), ("train", "val")


class MoviC(_Movi):
    """MOVi-C: 3 to 10 scanned objects before real backgrounds."""

    name, aliases = "movi_c", ("movi_c_image",)


class MoviD(_Movi):
    """MOVi-D: 11 to 23 scanned objects, most of them at rest."""

    name, aliases = "movi_d", ("movi_d_image",)


class MoviE(_Movi):
    """MOVi-E: like MOVi-D, with a moving camera."""

    name, aliases = "movi_e", ("movi_e_image",)


class MoviF(_Movi):
    """MOVi-F: like MOVi-E, with motion blur."""

    name, aliases, splits = "movi_f", ("movi_f_image",), ("train", "val")
    resolutions = (128, 256, 512)
