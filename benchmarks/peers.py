"""Stock webdataset and litdata, and the plain Pillow, gzip and torchvision code that they run."""

import gzip
import io
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import litdata
import numpy as np
import torch
import webdataset
from PIL import Image
from torch.nn.functional import interpolate, pad
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchvision import transforms as tv

from benchmarks.data import Dataset
from benchmarks.measure import BATCH, WORKERS
from ocl_data.types import Array, Sample

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_COCO_IDS = sorted({*range(1, 91)} - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def decode_plainly(name: str, data: bytes) -> Array:
    if name.endswith(".jpg"):
        return np.array(Image.open(io.BytesIO(data)).convert("RGB"))
    array: Array = np.load(io.BytesIO(gzip.decompress(data) if name.endswith(".gz") else data))
    return array


def dinosaur_chain(*geometry: Any) -> Any:
    resize = tv.Resize(224, tv.InterpolationMode.BICUBIC, antialias=False)
    steps = [tv.ToTensor(), resize, lambda image: image.clamp(0, 1), *geometry]
    return tv.Compose([*steps, tv.Normalize(*IMAGENET)])


_DINOSAUR = dinosaur_chain(tv.CenterCrop(224))
_SPOT = tv.Compose([tv.Resize(224), tv.CenterCrop(224), tv.ToTensor(), tv.Normalize(*IMAGENET)])


def clevr_chain() -> Any:
    steps = [tv.ToTensor(), tv.CenterCrop(192), tv.Resize(128, antialias=False)]
    return tv.Compose([*steps, tv.Normalize([0.5] * 3, [0.5] * 3)])


@dataclass
class Pipeline:
    """`make` turns a sample's stored `members` into the samples that it gives."""

    members: tuple[str, ...]
    make: Callable[[Sample], list[Sample]]
    one_to_one: bool = True
    training: bool = True
    collate: Callable[[list[Sample]], Sample] = default_collate


def images(name: str, chain: Any, decode: Any = decode_plainly) -> Pipeline:
    return Pipeline(
        (name,), lambda s: [{"__key__": s["__key__"], "image": chain(decode(name, s[name]))}]
    )


def movi_frames(chain: Any, decode: Any = decode_plainly) -> Pipeline:
    def make(sample: Sample) -> list[Sample]:
        key, video = sample["__key__"], decode("video.npy.gz", sample["video.npy.gz"])
        chosen = random.Random(457834752 + int(key)).sample(range(len(video)), 9)
        return [{"__key__": f"{key}_{frame}", "image": chain(video[frame])} for frame in chosen]

    return Pipeline(("video.npy.gz",), make, one_to_one=False)


def clevr6(chain: Any, decode: Any = decode_plainly) -> Pipeline:
    image = images("image.npy.gz", chain, decode)

    def make(sample: Sample) -> list[Sample]:
        return image.make(sample) if decode_plainly("", sample["visibility.npy"]).sum() <= 7 else []

    return Pipeline(("image.npy.gz", "visibility.npy"), make, one_to_one=False)


def dinosaur_image(data: bytes) -> Any:
    return _DINOSAUR(decode_plainly(".jpg", data))


def float_masks(planes: Array) -> Any:
    height, width = planes.shape[1:]
    size = [int(224 * side / min(height, width)) for side in (height, width)]
    floats = torch.from_numpy(planes)[None].float()
    return tv.functional.center_crop(interpolate(floats, size, mode="nearest-exact")[0].byte(), 224)


def coco_evaluation(image: Any = dinosaur_image, resized: Any = float_masks) -> Pipeline:
    def make(sample: Sample) -> list[Sample]:
        objects = classes = np.zeros((1, 224, 224), np.uint8)
        if sample.get("instance_mask.npy.gz"):
            categories = decode_plainly("", sample["instance_category.npy"])
            planes = decode_plainly(".gz", sample["instance_mask.npy.gz"])[..., 0]
            objects = planes * categories[:, None, None]
            flat = objects.max(axis=0)
            classes = np.stack([(flat == value) * value for value in np.unique(flat) if value])
        masks = {"instance_mask": resized(objects), "segmentation_mask": resized(classes)}
        return [{"__key__": sample["__key__"], "image": image(sample["image.jpg"]), **masks}]

    def collate(samples: list[Sample]) -> Any:
        for name in ("instance_mask", "segmentation_mask"):
            most = max(len(sample[name]) for sample in samples)
            for sample in samples:
                sample[name] = pad(sample[name], (0, 0, 0, 0, 0, most - len(sample[name])))
        return default_collate(samples)

    members = ("image.jpg", "instance_mask.npy.gz", "instance_category.npy")
    return Pipeline(members, make, training=False, collate=collate)


def spot_image(data: bytes) -> Any:
    return _SPOT(Image.open(io.BytesIO(data)).convert("RGB"))


def spot_evaluation(image: Any = spot_image) -> Pipeline:
    """SPOT's steps on stored planes: NumPy paints three id maps, and Pillow resizes them."""
    resized = tv.Compose([tv.Resize(320, tv.InterpolationMode.NEAREST), tv.CenterCrop(320)])

    def make(sample: Sample) -> list[Sample]:
        objects, classes, covered = np.zeros((3, 320, 320), np.uint8)
        if sample.get("instance_mask.npy.gz"):
            categories = decode_plainly("", sample["instance_category.npy"])
            planes = decode_plainly(".gz", sample["instance_mask.npy.gz"])[..., 0]
            objects, classes, covered = np.zeros((3, *planes.shape[1:]), np.uint8)
            for number in reversed(range(len(planes))):
                inside = planes[number] != 0
                objects[inside] = number + 1
                classes[inside] = _COCO_IDS.index(categories[number]) + 1
                covered += inside
        maps = {"instance_mask": objects, "class_mask": classes, "ignore_mask": covered > 1}
        masks = {
            n: torch.from_numpy(np.array(resized(Image.fromarray(m)))) for n, m in maps.items()
        }
        return [{"__key__": sample["__key__"], "image": image(sample["image.jpg"]), **masks}]

    members = ("image.jpg", "instance_mask.npy.gz", "instance_category.npy")
    return Pipeline(members, make, training=False)


def with_webdataset(dataset: Dataset, pipeline: Pipeline) -> Iterable[Sample]:
    samples = webdataset.WebDataset(
        sorted(map(str, dataset.tars.glob("*.tar"))),
        shardshuffle=100 if pipeline.training else False,
        select_files=lambda name: name.endswith(pipeline.members),
    )
    if pipeline.training:
        samples = samples.shuffle(4 * BATCH)
    samples = samples.compose(lambda source: (s for one in source for s in pipeline.make(one)))
    batches = samples.batched(BATCH, collation_fn=pipeline.collate)
    loader: Iterable[Sample] = webdataset.WebLoader(batches, batch_size=None, num_workers=WORKERS)
    return loader


class _Flattened(IterableDataset[Sample]):
    def __init__(self, samples: Iterable[Sample], pipeline: Pipeline) -> None:
        self.samples, self.pipeline = samples, pipeline

    def __iter__(self) -> Iterator[Sample]:
        return (made for sample in self.samples for made in self.pipeline.make(sample))


def with_litdata(dataset: Dataset, pipeline: Pipeline) -> Iterable[Sample]:
    options: dict[str, Any] = {
        "batch_size": BATCH,
        "num_workers": WORKERS,
        "collate_fn": pipeline.collate,
    }
    place = str(dataset.chunks)
    if not pipeline.one_to_one:  # litdata has no step that drops or multiplies samples.
        stored = litdata.StreamingDataset(place, shuffle=pipeline.training)
        return DataLoader(_Flattened(stored, pipeline), **options)
    samples = litdata.StreamingDataset(
        place, shuffle=pipeline.training, transform=lambda sample: pipeline.make(sample)[0]
    )
    loader: Iterable[Sample] = litdata.StreamingDataLoader(samples, **options)
    return loader
