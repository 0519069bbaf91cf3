"""COCO training after `precompute`, against peers that also read stored pixels or features.

The peers get every advantage that we know of: raw bytes with no header and no checksum, our own
OpenCV calls, writes straight into shared memory, and a heap that keeps freed memory.
"""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
import litdata
import numpy as np
import torch
import webdataset

from benchmarks import peers
from benchmarks.data import Dataset, files_in
from benchmarks.loading import PRECOMPUTED, Entry, Race, ours, precompute
from benchmarks.measure import BATCH, WORKERS, Contender
from ocl_data.preprocessing import NormalizeImage, PrepareImage
from ocl_data.runtime.libc import keep_freed_memory
from ocl_data.types import Array, Sample

_RECIPE = ("dataset=coco", "recipe=dinosaur_coco")
_ENCODER = (
    *("encoder=own", f"encoder.model._target_={__name__}.Patches", "encoder.version=v1"),
    "encoder.keep_image=false",
)
_MEMBER = "array.bin"
_PIXELS, _FEATURES = (224, 224, 3), (196, 768)
_TIMES = 16  # An epoch goes this often through the data, to last some seconds.
_NORMALIZE = NormalizeImage(*peers.IMAGENET)
Collate = Callable[[list[Sample]], Sample]


class Patches(torch.nn.Module):
    """Stands for a ViT-B/16, whose features have this shape. Their values cost nothing to load."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.unfold(images, 16, stride=16).mT


def _pixels(sample: Sample) -> Array:
    prepare = PrepareImage(224, "bicubic", "center", normalize=False)
    return np.asarray(prepare(peers.decode_plainly(".jpg", sample["image.jpg"])))


def _features(pixels: Array) -> Array:
    return np.ascontiguousarray(Patches()(NormalizeImage()(pixels)[None])[0].half())


def _shared(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """As torch's `default_collate` allocates in a worker, so that the batch is not copied again."""
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def _keys(samples: list[Sample]) -> Sample:
    return {"__key__": [sample["__key__"] for sample in samples]}


def _stored_pixels(sample: Sample) -> Array:
    return np.frombuffer(sample[_MEMBER], np.uint8).reshape(_PIXELS)


def _as_floats(samples: list[Sample]) -> Sample:
    images = _shared((len(samples), 3, 224, 224), torch.float32)
    for row, pixels in zip(images.numpy(), map(_stored_pixels, samples), strict=True):
        _NORMALIZE.into(cv2.flip(pixels, 1) if random.random() < 0.5 else pixels, row)
    return _keys(samples) | {"image": images}


def _as_uint8(samples: list[Sample]) -> Sample:
    images = _shared((len(samples), *_PIXELS), torch.uint8)
    for row, pixels in zip(images.numpy(), map(_stored_pixels, samples), strict=True):
        if random.random() < 0.5:
            cv2.flip(pixels, 1, row)
        else:
            row[...] = pixels
    return _keys(samples) | {"image": images}


def _as_features(samples: list[Sample]) -> Sample:
    features = _shared((len(samples), *_FEATURES), torch.float16)
    for row, sample in zip(features.numpy(), samples, strict=True):
        row[...] = np.frombuffer(sample[_MEMBER], np.float16).reshape(_FEATURES)
    return _keys(samples) | {"features": features}


def _one_thread() -> None:
    cv2.setNumThreads(0)
    keep_freed_memory()


def _webdataset(dataset: Dataset, collate: Collate) -> Iterable[Sample]:
    _one_thread()
    tars = sorted(map(str, dataset.tars.glob("*.tar"))) * _TIMES
    samples = webdataset.WebDataset(tars, shardshuffle=100).shuffle(4 * BATCH)
    batches = samples.batched(BATCH, collation_fn=collate)
    loader: Iterable[Sample] = webdataset.WebLoader(batches, batch_size=None, num_workers=WORKERS)
    return loader


def _litdata(dataset: Dataset, collate: Collate) -> Iterable[Sample]:
    _one_thread()
    samples = litdata.StreamingDataset(str(dataset.chunks), shuffle=True, subsample=float(_TIMES))
    loader: Iterable[Sample] = litdata.StreamingDataLoader(
        samples, batch_size=BATCH, num_workers=WORKERS, collate_fn=collate
    )
    return loader


def _normalized_last(contender: Contender) -> Iterator[Sample]:
    """A quarter of the bytes go through shared memory, and the training process does more."""
    for batch in contender():
        yield batch | {"image": _NORMALIZE(batch["image"])}


@dataclasses.dataclass
class StoredArrays(Race):
    """A config whose columns we read, and the same arrays as the peers store them.

    Attributes:
        array: What the peers store of an image's resized pixels.
        wanted: What a batch's `field` holds for those pixels.
    """

    coco: Dataset
    folder: str
    overrides: tuple[str, ...]
    field: str
    array: Callable[[Array], Array]
    wanted: Callable[[Array], Any]
    collate: Collate

    @property
    def _of_peers(self) -> Dataset:
        return dataclasses.replace(self.coco, folder=self.folder)

    def build(self) -> None:
        self.coco.build()
        precompute(self.coco, *self.overrides)
        if not self._of_peers.is_built:
            arrays = (self.array(_pixels(sample)) for sample in self.coco.distinct())
            self._of_peers.write_for_peers([{_MEMBER: array.tobytes()} for array in arrays])

    def entries(self) -> dict[str, Entry]:
        own = functools.partial(ours, self.coco, *self.overrides, times=_TIMES)
        columns = functools.partial(precompute, self.coco, *self.overrides)
        found, data = {PRECOMPUTED: Entry(own, columns)}, self._of_peers
        libraries = {"webdataset": (_webdataset, data.tars), "litdata": (_litdata, data.chunks)}
        for name, (library, folder) in libraries.items():
            files = functools.partial(files_in, folder)
            found[f"{name}, tuned"] = Entry(functools.partial(library, data, self.collate), files)
            if self.collate is _as_floats:
                uint8 = functools.partial(library, data, _as_uint8)
                late = Entry(functools.partial(_normalized_last, uint8), files)
                found[f"{name}, tuned, normalised in the training process"] = late
        return found

    def errors(self) -> dict[str, float]:
        """Each row of each contender's first batch is that of its image or of the mirrored one."""
        stored = list(map(_pixels, self.coco.distinct()))
        for name, entry in self.entries().items():
            batch = next(iter(entry.contender()))
            assert len(batch[self.field]) == BATCH, name
            for key, row in zip(batch["__key__"], batch[self.field], strict=True):
                pixels = stored[int(key) % len(stored)]
                sides = [torch.as_tensor(self.wanted(p)) for p in (pixels, cv2.flip(pixels, 1))]
                assert row.dtype == sides[0].dtype, name
                assert any(torch.equal(row, side) for side in sides), f"{name} on {key}"
        return dict.fromkeys(self.entries(), 0.0)


def races(coco: Dataset) -> dict[str, Race]:
    pixels, uint8 = (coco, "pixels/train"), (*_RECIPE, "dataset.normalize_on_device=true")
    features = coco, "features/train", (*_RECIPE, *_ENCODER), "features"
    return {
        "Stored pixels": StoredArrays(*pixels, _RECIPE, "image", np.array, _NORMALIZE, _as_floats),
        "Stored pixels, as uint8": StoredArrays(
            *pixels, uint8, "image", np.array, np.array, _as_uint8
        ),
        "Stored features": StoredArrays(*features, _features, _features, _as_features),
    }
