"""Samples per second into a training process, for ocl_data and its peers."""

import functools
import multiprocessing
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

from benchmarks import dali, peers, tuned
from benchmarks.data import Dataset, plain_members
from benchmarks.measure import BATCH, WORKERS, Contender, apart, peak_mb, race, table
from ocl_data.config.compose import compose, instantiate
from ocl_data.preprocessing import NormalizeImage, PrepareImage
from ocl_data.runtime.libc import keep_freed_memory
from ocl_data.shards.codecs.compression import compress
from ocl_data.types import Array, Sample

_GREY_LEVEL = 1 / 255 / 0.224 + 1e-6  # After normalising, in float32.
_LOOSE = 10  # Grey levels on average. A crop that is half a pixel off stays below it.
_LIBRARIES: dict[str, Any] = {"webdataset": peers.with_webdataset, "litdata": peers.with_litdata}
COLUMN = "ocl_data, from a resized column"
_composed = functools.cache(compose)  # Parsing YAML is no part of loading, for any contender.


def ours(dataset: Dataset, *overrides: str) -> Iterable[Sample]:
    """The shipped configs."""
    paths = [f"dataset.{name}_shards={dataset.ours}" for name in ("train", "val", "test")]
    sizes = [f"dataset.batch_size={BATCH}", f"dataset.num_workers={WORKERS}"]
    module = instantiate(_composed(*paths, *sizes, *overrides).dataset)
    loader: Iterable[Sample] = getattr(module, f"{dataset.ours.name}_dataloader")()
    return loader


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
    usual: peers.Pipeline
    tuned: peers.Pipeline | None = None
    limit: Callable[[Dataset], float] | None = None
    flips: bool = False
    more: dict[str, Contender] = field(default_factory=dict)

    def contenders(self) -> dict[str, Contender]:
        found: dict[str, Contender] = {"ocl_data": lambda: ours(self.dataset, *self.overrides)}
        for suffix, pipeline in (("", self.usual), (", tuned", self.tuned)):
            for name, library in _LIBRARIES.items() if pipeline else ():
                found[name + suffix] = functools.partial(library, self.dataset, pipeline)
        return found | self.more


def workloads(datasets: dict[str, Dataset]) -> dict[str, Workload]:
    coco, val = datasets["coco"], datasets["coco_val"]
    chain = peers.dinosaur_chain(tv.CenterCrop(224), tv.RandomHorizontalFlip())
    dinosaur = ("dataset=coco", "recipe=dinosaur_coco")
    spot, no_runs = ("dataset=coco", "recipe=spot_coco"), f"dataset.val_shards={val.without_runs}"
    more: dict[str, Contender] = {}
    if dali.is_installed():
        more["DALI"] = lambda: dali.coco_training(coco)
    more["ocl_data, prefetch_factor=1"] = lambda: ours(coco, *dinosaur, "dataset.prefetch_factor=1")
    more[COLUMN] = lambda: ours(coco, "dataset=coco", "recipe=dinosaur_coco_resized")
    return {
        "COCO training": Workload(
            coco,
            dinosaur,
            peers.images("image.jpg", chain),
            tuned.coco_training(),
            functools.partial(coco_limit, interpolation="bicubic", flip=True),
            flips=True,
            more=more,
        ),
        "MOVi-C frames": Workload(
            datasets["movi"],
            ("dataset=movi_c_image", "recipe=dinosaur_movi"),
            peers.movi_frames(peers.dinosaur_chain()),
            tuned.movi_frames(),
            movi_limit,
        ),
        "COCO evaluation": Workload(
            val, dinosaur, peers.coco_evaluation(), tuned.coco_evaluation()
        ),
        "SPOT evaluation": Workload(
            val,
            spot,
            peers.spot_evaluation(),
            tuned.spot_evaluation(),
            functools.partial(coco_limit, antialias=True),
            more={"ocl_data, no runs in the index": lambda: ours(val, *spot, no_runs)},
        ),
        "CLEVR6 training": Workload(
            datasets["clevr"],
            ("dataset=clevr6", "recipe=slot_attention_clevr"),
            peers.clevr6(peers.clevr_chain()),
            tuned.clevr6(),
        ),
        "35x35 arrays": Workload(
            datasets["tiny"], ("dataset=shapes",), peers.images("image.npy", torch.from_numpy)
        ),
    }


def check_agreement(workload: Workload) -> dict[str, float]:
    """Each contender's largest pixel error in grey levels, against the usual code on its samples.

    Masks must be equal. Tuned peers and DALI resize in other ways, so only their mean is bounded.
    """
    stored, errors = workload.dataset.distinct(), dict[str, float]()
    for name, contender in workload.contenders().items():
        batch = next(iter(contender()))
        assert len(batch["image"]) == BATCH, name
        for row, key in enumerate(batch["__key__"][:8]):
            source = key.split("_")[0]
            members = plain_members(stored[int(source) % len(stored)]) | {"__key__": source}
            [wanted] = (s for s in workload.usual.make(members) if s["__key__"] == key)
            image = wanted.pop("image")
            assert (batch["image"].dtype, batch["image"].shape[1:]) == (image.dtype, image.shape)
            views = [image, image.flip(-1)] if workload.flips else [image]
            differences = ((batch["image"][row] - view).abs() / _GREY_LEVEL for view in views)
            error = min(differences, key=lambda levels: float(levels.mean()))
            errors[name] = max(errors.get(name, 0), float(error.max()))
            is_exact = name.startswith("ocl_data") or name in _LIBRARIES
            assert error.max() <= 1 if is_exact else error.mean() <= _LOOSE, f"{name} on {key}"
            for mask in wanted.keys() - {"__key__"}:
                planes, count = batch[mask][row], len(wanted[mask])
                assert torch.equal(planes[:count], wanted[mask]) and not planes[count:].any(), name
    return errors


def run(title: str, workload: Workload, rounds: int) -> dict[str, Any]:
    errors = apart(lambda: check_agreement(workload))
    ours(workload.dataset, *workload.overrides)
    limit = functools.partial(workload.limit, workload.dataset) if workload.limit else None
    results: dict[str, Any] = race(workload.contenders(), rounds, limit=limit)
    for name, contender in workload.contenders().items():
        results[name]["peak_mb"] = apart(functools.partial(peak_mb, contender))
    rates = {name: found["per_second"] for name, found in results.items()}
    usual = max(rates[name] for name in _LIBRARIES)
    best = max(rate for name, rate in rates.items() if not name.startswith(("ocl_data", "limit")))
    rows = [
        [
            name,
            *(f"{rates[name]:,.0f}", f"{rates[name] / best:.2f}", f"{rates[name] / usual:.2f}"),
            *(f"{r['cpu_ms']:.3g}", f"{r['peak_mb']:.0f}", f"{r['first_batch_s']:.2f}"),
            f"{errors[name]:.1f}",
        ]
        for name, r in results.items()
        if name != "limit"
    ]
    header = ["", "Samples/s", "Over best peer", "Over usual", "CPU ms/sample", "Peak MB"]
    table(title, [*header, "First batch, s", "Pixel error"], rows)
    if limit:
        print(f"The limit is {rates['limit']:,.0f}/s: {rates['ocl_data'] / rates['limit']:.0%}\n")
    summary = {"ocl_data": rates["ocl_data"], "best peer": best, "usual recipe": usual}
    return results | {"rates": summary}
