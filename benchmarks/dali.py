"""COCO training with NVIDIA DALI on the CPU, from the tars that webdataset reads."""

import contextlib
import importlib
from collections.abc import Iterator

from torch.utils.dlpack import from_dlpack

from benchmarks.data import Dataset
from benchmarks.measure import BATCH, WORKERS
from benchmarks.peers import IMAGENET
from ocl_data.types import Sample


def is_installed() -> bool:
    """It is imported here, so that no epoch is timed while it loads."""
    try:
        importlib.import_module("nvidia.dali")
    except ImportError as error:
        print(f"DALI is left out: {error}")
        return False
    return True


def index(dataset: Dataset) -> None:
    """With DALI's own tool. Without an index it would scan the tars at every start."""
    for tar in dataset.tars.glob("*.tar"):
        if not (path := tar.with_suffix(".tar.idx")).exists():
            with contextlib.closing(
                importlib.import_module("wds2idx").IndexCreator(str(tar), str(path), False)
            ) as made:
                made.create_index()


def coco_training(dataset: Dataset) -> Iterator[Sample]:
    """It decodes only the central square, and hands over its batches without a copy."""
    from nvidia.dali import Pipeline, fn, math, types

    pipeline = Pipeline(BATCH, WORKERS, device_id=None, seed=0, exec_dynamic=True)
    with pipeline:
        tars = sorted(map(str, dataset.tars.glob("*.tar")))
        indexes = [f"{tar}.idx" for tar in tars]
        files = fn.readers.webdataset(
            paths=tars,
            index_paths=indexes,
            ext=["image.jpg"],
            random_shuffle=True,
            initial_fill=4 * BATCH,
        )
        size = fn.peek_image_shape(files, dtype=types.FLOAT)[:2]
        side = math.min(size[0], size[1])
        square = fn.decoders.image_slice(
            files,
            (size - side) / 2 / size,
            side / size,
            axis_names="HW",
            jpeg_fancy_upsampling=True,
        )
        small = fn.resize(square, size=[224, 224], interp_type=types.INTERP_CUBIC, antialias=False)
        mean, std = ([255 * x for x in some] for some in IMAGENET)
        images = fn.crop_mirror_normalize(small, mean=mean, std=std, mirror=fn.random.coin_flip())
        pipeline.set_outputs(images)
    for _ in range(dataset.count // BATCH):
        [batch] = pipeline.run()
        keys = [batch[n].source_info().rpartition(":")[2].partition(".")[0] for n in range(BATCH)]
        yield {"__key__": keys, "image": from_dlpack(batch.as_tensor())}
