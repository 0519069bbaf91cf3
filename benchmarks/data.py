"""The benchmark's datasets, built from real photographs and written in each contender's format."""

import gzip
import io
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from litdata.streaming.cache import Cache
from PIL import Image

import ocl_data
from ocl_data.convert.files import Files
from ocl_data.convert.formats.coco_format import CocoAnnotations, MakeCocoSample, with_runs
from ocl_data.types import Array, Sample

_DISTINCT = 100


def coco_samples(folder: Path) -> list[Sample]:
    samples: list[Sample] = []
    for subset in ("val2017", "train2017"):
        annotations = CocoAnnotations()
        for kind, prefix in (("instances", "instance"), ("stuff", "stuff"), ("captions", "")):
            if (path := folder / f"annotations/{kind}_{subset}.json").exists():
                annotations.add(path.read_text(), str(path), prefix)
        records = annotations.records(list(annotations.images.values()))
        samples += map(MakeCocoSample(Files(folder), subset), records[: _DISTINCT - len(samples)])
        if len(samples) == _DISTINCT:
            break
    if not samples:
        raise SystemExit(f"{folder} has no annotations/instances_val2017.json. Give --coco DIR.")
    return samples


def photograph(sample: Sample, height: int, width: int) -> Array:
    return np.array(
        Image.open(io.BytesIO(sample["image.jpg"])).convert("RGB").resize((width, height))
    )


def movi_samples(coco: list[Sample]) -> Iterator[Sample]:
    """Videos that pan over a photograph."""
    for sample in coco:
        wide = photograph(sample, 176, 224)
        video = np.stack([wide[2 * t : 2 * t + 128, 4 * t : 4 * t + 128] for t in range(24)])
        yield {"video": video, "segmentations": (video[..., :1] > 128).astype(np.uint8)}


def clevr_samples(coco: list[Sample]) -> Iterator[Sample]:
    """Scenes of 3 to 10 objects with CLEVR's fields, so that half of them are in CLEVR6."""
    for number, sample in enumerate(coco):
        rng, slots = np.random.default_rng(number), 4 + number % 8
        ids = rng.integers(0, slots, (6, 8)).repeat(40, 0).repeat(40, 1)
        yield {
            "image": photograph(sample, 240, 320),
            "mask": (ids == np.arange(11)[:, None, None])[..., None] * np.uint8(255),
            "visibility": (np.arange(11) < slots).astype(np.float32),
            "pixel_coords": rng.random((11, 3), np.float32),
            **{name: rng.random(11, np.float32) for name in ("x", "y", "z", "rotation")},
            **{n: rng.integers(0, 4, 11, np.uint8) for n in ("color", "material", "shape", "size")},
        }


def tiny_samples(coco: list[Sample]) -> Iterator[Sample]:
    return ({"image.npy": photograph(sample, 35, 35)} for sample in coco)


def plain_members(sample: Sample) -> dict[str, bytes]:
    """A sample's members as NumPy and gzip at level 5 write them."""
    members = {}
    for name, value in sample.items():
        if isinstance(value, np.ndarray):
            file = io.BytesIO()
            np.save(file, value)
            if name.endswith(".npy") or file.tell() <= 512:
                members[name.removesuffix(".npy") + ".npy"] = file.getvalue()
            else:
                members[name.split(".")[0] + ".npy.gz"] = gzip.compress(file.getvalue(), 5)
        elif isinstance(value, bytes):
            members[name] = value
        elif not name.startswith("__"):
            members[f"{name}.json"] = json.dumps(value).encode()
    return members


def files_in(folder: Path) -> list[Path]:
    """Without those of its subfolders, such as a split's columns."""
    return [file for file in folder.iterdir() if file.is_file()]


@dataclass
class Dataset:
    """`distinct()` repeated under new keys up to `count` samples."""

    root: Path
    folder: str
    distinct: Callable[[], list[Sample]]
    count: int
    per_shard: int

    @property
    def ours(self) -> Path:
        return self.root / "ours" / self.folder

    @property
    def without_runs(self) -> Path:
        return self.root / "without_runs" / self.folder

    @property
    def tars(self) -> Path:
        return self.root / "webdataset" / self.folder

    @property
    def chunks(self) -> Path:
        return self.root / "litdata" / self.folder

    @property
    def is_built(self) -> bool:
        return (self.chunks / "index.json").exists()

    def _repeated(self, samples: list[Any]) -> Iterator[Sample]:
        repeated = zip(range(self.count), itertools.cycle(samples))
        return (sample | {"__key__": f"{number:07d}"} for number, sample in repeated)

    def _write_ours(self, samples: list[Sample]) -> None:
        if self.folder == "coco2017/val":  # As `convert coco` writes it.
            marked = [with_runs(dict, "instance_mask.npy.gz", sample) for sample in samples]
            fingerprint = self._write(marked, self.ours)
            assert self._write(samples, self.without_runs) == fingerprint  # The same tars.
        else:
            self._write(samples, self.ours)

    def _write(self, samples: list[Sample], folder: Path) -> str:
        return ocl_data.write_shards(
            self._repeated(samples),
            folder,
            samples_per_shard=self.per_shard,
            frame_fields=[name for name in ("video", "segmentations") if name in samples[0]],
            metadata_fields=[name for name in ("visibility",) if name in samples[0]],
        )

    def build(self) -> None:
        if self.is_built:
            return
        samples = self.distinct()
        self._write_ours(samples)
        self.write_for_peers(list(map(plain_members, samples)))

    def write_for_peers(self, plain: list[dict[str, bytes]]) -> None:
        self.tars.mkdir(parents=True, exist_ok=True)
        pattern = str(self.tars / "shard-%06d.tar")
        with webdataset.ShardWriter(
            pattern, self.per_shard, verbose=0, mtime=0, encoder=False
        ) as writer:
            for sample in self._repeated(plain):
                writer.write(sample)
        self.chunks.mkdir(parents=True, exist_ok=True)
        cache = Cache(str(self.chunks), chunk_bytes="64MB")
        names = sorted({name for members in plain for name in members})
        for number, sample in enumerate(self._repeated(plain)):  # litdata wants one structure.
            cache[number] = {"__key__": sample["__key__"]} | {n: sample.get(n, b"") for n in names}
        cache.done()
        cache.merge()


def datasets(coco_folder: Path, root: Path, scale: float) -> dict[str, Dataset]:
    def of(make: Callable[[list[Sample]], Any]) -> Callable[[], list[Sample]]:
        return lambda: list(make(coco_samples(coco_folder)))

    def dataset(folder: str, make: Any, count: int, shards: int) -> Dataset:
        per_shard = max(int(count * scale) // shards // 64, 1) * 64
        return Dataset(root / f"scale-{scale}", folder, of(make), per_shard * shards, per_shard)

    return {
        "coco": dataset("coco2017/train", list, 4096, 8),
        "coco_val": dataset("coco2017/val", list, 2048, 4),
        "movi": dataset("movi_c/train", movi_samples, 1024, 16),
        "clevr": dataset("clevr_with_masks/train", clevr_samples, 8192, 16),
        "tiny": dataset("tiny/train", tiny_samples, 65536, 16),
    }
