"""Samples per second into a training process, for ocl_data and its peers."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import cv2
import deflate
import numpy as np
import simplejpeg
import torch
from torchvision import transforms as tv

from benchmarks import peers
from benchmarks.data import Dataset, plain_members
from benchmarks.measure import BATCH, WORKERS, Contender, apart, race, table
from ocl_data.config.compose import compose, instantiate
from ocl_data.preprocessing import NormalizeImage, PrepareImage
from ocl_data.shards import codecs
from ocl_data.shards.codecs.compression import compress
from ocl_data.shards.limits import Limits
from ocl_data.storage.libc import keep_freed_memory
from ocl_data.transforms import SimpleTransform
from ocl_data.types import Array, Sample

_GREY_LEVEL = 1 / 255 / 0.224 + 1e-6  # After normalising, in float32.
_COCO_IDS = sorted({*range(1, 91)} - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_composed = functools.cache(compose)  # Parsing YAML is no part of loading, for any contender.


def ours(dataset: Dataset, *overrides: str, chain: Any = None) -> Iterable[Sample]:
    """The shipped configs. `chain` replaces their image transform."""
    paths = [f"dataset.{name}_shards={dataset.ours}" for name in ("train", "val", "test")]
    sizes = [f"dataset.batch_size={BATCH}", f"dataset.num_workers={WORKERS}"]
    module = instantiate(_composed(*paths, *sizes, *overrides).dataset)
    for step in module.train_transforms:
        if chain and isinstance(step, SimpleTransform):
            step.transforms["image"] = chain
    loader: Iterable[Sample] = getattr(module, f"{dataset.ours.name}_dataloader")()
    return loader


def decode_as_we_do(name: str, data: bytes) -> Any:
    return codecs.codec_of(name).decode(data, Limits())


def _limit(decode: Callable[[bytes], Array], files: list[bytes], count: int, **how: Any) -> float:
    """Decode, resize and normalise alone: bytes in memory, one reused batch, one process a core."""

    def work() -> None:
        cv2.setNumThreads(0)
        keep_freed_memory()
        batch = np.ones((BATCH, 3, 224, 224), np.float32)
        start = time.perf_counter()
        normalise = NormalizeImage(*peers.IMAGENET)
        prepare = PrepareImage(224, crop="center", normalize=False, **how)
        for number in range(count // WORKERS):
            normalise.into(prepare(decode(files[number % len(files)])), batch[number % BATCH])
        rates.put(count // WORKERS / (time.perf_counter() - start))

    rates: Any = multiprocessing.get_context("fork").SimpleQueue()
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(WORKERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return float(sum(rates.get() for _ in processes))


def coco_limit(dataset: Dataset, **how: Any) -> float:
    files = [sample["image.jpg"] for sample in dataset.distinct()]
    decode = functools.partial(simplejpeg.decode_jpeg, fastdct=False, fastupsample=False)
    return _limit(decode, files, dataset.count, **how)


def movi_limit(dataset: Dataset) -> float:
    files = [compress(f.tobytes()) for s in dataset.distinct() for f in s["video"][::8]]

    def decode(data: bytes) -> Array:
        return np.frombuffer(deflate.gzip_decompress(data), np.uint8).reshape(128, 128, 3)

    return _limit(decode, files, 9 * dataset.count, interpolation="bicubic")


@dataclass
class Workload:
    dataset: Dataset
    overrides: tuple[str, ...]
    plain: peers.Pipeline
    fast: peers.Pipeline | None = None  # The peers with our decode and resize functions.
    chain: Any = None  # Their torchvision chain, for us to run.
    limit: Callable[[Dataset], float] | None = None
    flips: bool = False
    more: dict[str, Contender] = field(default_factory=dict)

    def contenders(self) -> dict[str, Contender]:
        found: dict[str, Contender] = {"ocl_data": lambda: ours(self.dataset, *self.overrides)}
        libraries = {"webdataset": peers.with_webdataset, "litdata": peers.with_litdata}
        for name, library in libraries.items():
            found[name] = functools.partial(library, self.dataset, self.plain)
        for name, library in libraries.items() if self.fast else ():
            assert self.fast is not None
            found[f"{name}, our functions"] = functools.partial(library, self.dataset, self.fast)
        if self.chain:
            found["ocl_data, their chain"] = lambda: ours(
                self.dataset, *self.overrides, chain=self.chain
            )
        return found | self.more


def workloads(datasets: dict[str, Dataset]) -> dict[str, Workload]:
    coco_chain = peers.dinosaur_chain(tv.CenterCrop(224), tv.RandomHorizontalFlip())
    coco_fast = PrepareImage(224, "bicubic", "center", True, *peers.IMAGENET)
    movi_fast = PrepareImage(224, "bicubic", None, False, *peers.IMAGENET)
    dinosaur = ("dataset=coco", "recipe=dinosaur_coco")
    return {
        "COCO training": Workload(
            datasets["coco"],
            dinosaur,
            peers.images("image.jpg", coco_chain),
            peers.images("image.jpg", coco_fast, decode_as_we_do),
            coco_chain,
            functools.partial(coco_limit, interpolation="bicubic", flip=True),
            flips=True,
            more={
                "ocl_data, resized column": lambda: ours(
                    datasets["coco"], "dataset=coco", "recipe=dinosaur_coco_resized"
                )
            },
        ),
        "MOVi-C frames": Workload(
            datasets["movi"],
            ("dataset=movi_c_image", "recipe=dinosaur_movi"),
            peers.movi_frames(peers.dinosaur_chain()),
            peers.movi_frames(movi_fast, decode_as_we_do),
            peers.dinosaur_chain(),
            movi_limit,
        ),
        "COCO evaluation": Workload(datasets["coco_val"], dinosaur, peers.coco_evaluation()),
        "SPOT evaluation": Workload(
            datasets["coco_val"],
            ("dataset=coco", "recipe=spot_coco"),
            peers.spot_evaluation(_COCO_IDS),
            limit=functools.partial(coco_limit, interpolation="bilinear", antialias=True),
        ),
        "CLEVR6 training": Workload(
            datasets["clevr"], ("dataset=clevr6", "recipe=slot_attention_clevr"), peers.clevr6()
        ),
        "35x35 arrays": Workload(
            datasets["tiny"], ("dataset=shapes",), peers.images("image.npy", torch.from_numpy)
        ),
    }


def check_agreement(workload: Workload) -> None:
    """Every contender's first batch must be what the plain code makes of the same samples."""
    stored = workload.dataset.distinct()
    for name, contender in workload.contenders().items():
        batch = next(iter(contender()))
        assert len(batch["image"]) == BATCH, name
        for row, key in enumerate(batch["__key__"][:8]):
            source = key.split("_")[0]
            members = plain_members(stored[int(source) % len(stored)]) | {"__key__": source}
            [wanted] = (s for s in workload.plain.make(members) if s["__key__"] == key)
            image = wanted.pop("image")
            assert (batch["image"].dtype, batch["image"].shape[1:]) == (image.dtype, image.shape)
            views = [image, image.flip(-1)] if workload.flips else [image]
            error = min(float((batch["image"][row] - view).abs().max()) for view in views)
            assert error <= _GREY_LEVEL, f"{name} differs by {error} on {key}"
            for mask in wanted.keys() - {"__key__"}:
                planes, count = batch[mask][row], len(wanted[mask])
                assert torch.equal(planes[:count], wanted[mask]) and not planes[count:].any(), name


def run(title: str, workload: Workload, rounds: int) -> dict[str, Any]:
    apart(lambda: check_agreement(workload))
    ours(workload.dataset, *workload.overrides)
    results: dict[str, Any] = race(workload.contenders(), rounds)
    counts = [found["samples"] for found in results.values()]
    assert max(counts) - min(counts) < BATCH, f"The contenders' epochs differ: {counts}"
    peer, whole = (
        max(results[name][rate] for name in ("webdataset", "litdata"))
        for rate in ("per_second", "whole_epoch")
    )
    rows = [
        [
            name,
            f"{r['per_second']:,.0f} ({r['per_second'] / peer:.2f}x)",
            f"{r['whole_epoch']:,.0f} ({r['whole_epoch'] / whole:.2f}x)",
            *(f"{r['cpu_ms']:.3g}", f"{r['peak_mb']:.0f}", f"{r['first_batch_s']:.2f}"),
        ]
        for name, r in results.items()
    ]
    if (measure := workload.limit) is not None:
        limit = statistics.median(apart(lambda: measure(workload.dataset)) for _ in range(rounds))
        shares = (results["ocl_data"][rate] / limit for rate in ("per_second", "whole_epoch"))
        rows.append(
            [f"ocl_data over the limit, {limit:,.0f}", *(f"{s:.0%}" for s in shares), "", "", ""]
        )
        results["limit"] = {"per_second": limit}
    header = ["", "Sustained/s", "Whole epoch/s", "CPU ms/sample", "Peak MB", "First batch, s"]
    table(title, header, rows)
    return results
