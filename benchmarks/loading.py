"""Samples per second into a training process, for ocl_data and its peers."""

import functools
import multiprocessing
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import deflate
import numpy as np
import simplejpeg
import torch
from torchvision import transforms as tv

import ocl_data
from benchmarks import dali, peers, tuned
from benchmarks.data import Dataset, files_in, plain_members
from benchmarks.measure import BATCH, WORKERS, Contender, apart, peak_mb, race, sustained, table
from ocl_data.config.compose import compose, instantiate
from ocl_data.preprocessing import NormalizeImage, PrepareImage
from ocl_data.runtime.libc import keep_freed_memory
from ocl_data.shards.codecs.compression import compress
from ocl_data.types import Array, Sample

_GREY_LEVEL = 1 / 255 / 0.224 + 1e-6  # After normalising, in float32.
_LOOSE = 10  # Grey levels on average. A crop that is half a pixel off stays below it.
_LIBRARIES: dict[str, Any] = {"webdataset": peers.with_webdataset, "litdata": peers.with_litdata}
PRECOMPUTED = "ocl_data, after `precompute`"
COLUMNS = [
    *("Samples/s", "Over best peer", "Over usual", "CPU ms/sample", "Peak MB", "First batch, s"),
    *("Pixel error", "On disk, MB"),
]
_composed = functools.cache(compose)  # Parsing YAML is no part of loading, for any contender.


def _module(dataset: Dataset, *overrides: str) -> Any:
    folders = {"train": "null", "val": "null", "test": "null", dataset.ours.name: dataset.ours}
    paths = [f"dataset.{split}_shards={folder}" for split, folder in folders.items()]
    sizes = [f"dataset.batch_size={BATCH}", f"dataset.num_workers={WORKERS}"]
    return instantiate(_composed(*paths, *sizes, *overrides).dataset)


def ours(dataset: Dataset, *overrides: str, times: int | None = None) -> Iterable[Sample]:
    """The shipped configs. With `times`, from precomputed columns, that often in an epoch."""
    split, more = dataset.ours.name, ["dataset.use_precomputed=false"]
    if times:
        steps = "train_transforms" if split == "train" else "eval_transforms"
        repeat = f"{{_target_:ocl_data.transforms.Repeat,times:{times}}}"
        more = [f"+dataset.{steps}={{000_repeat:{repeat}}}"]
    loader = getattr(_module(dataset, *overrides, *more), f"{split}_dataloader")()
    loader.check_device_transforms = False  # They are for a GPU.
    return loader  # type: ignore[no-any-return]


def precompute(dataset: Dataset, *overrides: str) -> list[Path]:
    """Store a config's columns unless they are there, and give their files."""
    [columns] = ocl_data.precompute(_module(dataset, *overrides)).values()
    return [file for name in columns for file in files_in(dataset.ours / "columns" / name)]


class Entry(NamedTuple):
    contender: Contender
    files: Callable[[], list[Path]]  # What it reads from.
    once: bool = False  # It is slow, and not the best peer, so one epoch tells enough.


class Race(ABC):
    """Contenders that give the same batches."""

    @abstractmethod
    def build(self) -> None:
        """Store the data in each contender's form, unless it is there."""

    @abstractmethod
    def entries(self) -> dict[str, Entry]: ...

    @abstractmethod
    def errors(self) -> dict[str, float]:
        """Check the contenders' batches, and give each one's largest error in grey levels."""

    def limit(self) -> Callable[[], float] | None:
        """Measures the rate that the codec allows."""
        return None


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
    return _limit(decode, files, dataset.count // 2, **how)


def movi_limit(dataset: Dataset) -> float:
    files = [compress(f.tobytes()) for s in dataset.distinct() for f in s["video"][::8]]

    def decode(data: bytes) -> Array:
        return np.frombuffer(deflate.gzip_decompress(data), np.uint8).reshape(128, 128, 3)

    return _limit(decode, files, 9 * dataset.count, interpolation="bicubic")


@dataclass
class Workload(Race):
    """A recipe on the data as it was converted.

    Attributes:
        times: How often an epoch goes through the precomputed data, to last some seconds.
    """

    dataset: Dataset
    overrides: tuple[str, ...]
    usual: peers.Pipeline
    tuned: peers.Pipeline | None = None
    codec_limit: Callable[[Dataset], float] | None = None
    flips: bool = False
    more: dict[str, Contender] = field(default_factory=dict)
    times: int | None = None

    def build(self) -> None:
        self.dataset.build()
        if "DALI" in self.more:
            dali.index(self.dataset)
        if self.times:
            precompute(self.dataset, *self.overrides)

    def entries(self) -> dict[str, Entry]:
        data = self.dataset
        own = functools.partial(ours, data, *self.overrides)
        folders = data.ours, data.tars, data.chunks
        shards, tars, chunks = (functools.partial(files_in, folder) for folder in folders)
        found = {"ocl_data": Entry(own, shards)}
        if self.times:
            columns = functools.partial(precompute, data, *self.overrides)
            found[PRECOMPUTED] = Entry(functools.partial(own, times=self.times), columns)
        for suffix, pipeline in (("", self.usual), (", tuned", self.tuned)):
            for name, library in _LIBRARIES.items() if pipeline else ():
                found[name + suffix] = Entry(
                    functools.partial(library, data, pipeline),
                    tars if name == "webdataset" else chunks,
                    once=bool(self.tuned) and not suffix,
                )
        for name, contender in self.more.items():
            found[name] = Entry(contender, tars if name == "DALI" else shards)
        return found

    def errors(self) -> dict[str, float]:
        return check_agreement(self)

    def limit(self) -> Callable[[], float] | None:
        return self.codec_limit and functools.partial(self.codec_limit, self.dataset)


def workloads(datasets: dict[str, Dataset]) -> dict[str, Race]:
    coco, val = datasets["coco"], datasets["coco_val"]
    chain = peers.dinosaur_chain(tv.CenterCrop(224), tv.RandomHorizontalFlip())
    dinosaur = ("dataset=coco", "recipe=dinosaur_coco")
    spot, no_runs = ("dataset=coco", "recipe=spot_coco"), f"dataset.val_shards={val.without_runs}"
    more: dict[str, Contender] = {}
    if dali.is_installed():
        more["DALI"] = lambda: dali.coco_training(coco)
    more["ocl_data, prefetch_factor=1"] = lambda: ours(coco, *dinosaur, "dataset.prefetch_factor=1")
    return {
        "COCO training": Workload(
            coco,
            dinosaur,
            peers.images("image.jpg", chain),
            tuned.coco_training(),
            functools.partial(coco_limit, interpolation="bicubic", flip=True),
            flips=True,
            more=more,
            times=16,
        ),
        "MOVi-C frames": Workload(
            datasets["movi"],
            ("dataset=movi_c_image", "recipe=dinosaur_movi"),
            peers.movi_frames(peers.dinosaur_chain()),
            tuned.movi_frames(),
            movi_limit,
            times=8,
        ),
        "COCO evaluation": Workload(
            val, dinosaur, peers.coco_evaluation(), tuned.coco_evaluation(), times=8
        ),
        "SPOT evaluation": Workload(
            val,
            spot,
            peers.spot_evaluation(),
            tuned.spot_evaluation(),
            functools.partial(coco_limit, antialias=True),
            more={"ocl_data, no runs in the index": lambda: ours(val, *spot, no_runs)},
            times=16,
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
    for name, entry in workload.entries().items():
        batch = next(iter(entry.contender()))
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


def _into_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 16):
                pass


def run(title: str, workload: Race, rounds: int, seconds: float) -> dict[str, Any]:
    """Its `rows` are those of the table, under `COLUMNS`."""
    errors, entries = apart(workload.errors), workload.entries()
    contenders = {name: entry.contender for name, entry in entries.items()}
    for name in (name for name in entries if name.startswith("ocl_data")):
        contenders[name]()  # Its config is composed here, before the forks.
    files = {name: apart(entry.files) for name, entry in entries.items()}
    _into_page_cache({file for some in files.values() for file in some})
    measure, limit = functools.partial(sustained, seconds=seconds), workload.limit()
    once = [name for name, entry in entries.items() if entry.once]
    results: dict[str, Any] = race(contenders, rounds, measure, limit, once)
    for name, entry in entries.items():
        results[name]["peak_mb"] = apart(functools.partial(peak_mb, entry.contender))
        results[name]["disk_mb"] = sum(file.stat().st_size for file in files[name]) / 1e6
    rates = {name: found["per_second"] for name, found in results.items()}
    usual = max(rates.get(name, 0) for name in _LIBRARIES)
    best = max(rate for name, rate in rates.items() if not name.startswith(("ocl_data", "limit")))
    rows = [
        [
            *(name, f"{rates[name]:,.0f}", f"{rates[name] / best:.2f}"),
            f"{rates[name] / usual:.2f}" if usual else "",
            *(f"{r['cpu_ms']:.3g}", f"{r['peak_mb']:.0f}", f"{r['first_batch_s']:.2f}"),
            *(f"{errors[name]:.1f}", f"{r['disk_mb']:,.0f}"),
        ]
        for name, r in results.items()
        if name != "limit"
    ]
    table(title, ["", *COLUMNS], rows)
    if limit:
        print(f"The limit is {rates['limit']:,.0f}/s: {rates['ocl_data'] / rates['limit']:.0%}\n")
    if not usual:
        return results | {"rows": rows}
    bars = {"precomputed": rates.get(PRECOMPUTED), "ocl_data": rates["ocl_data"]}
    return results | {"rows": rows, "rates": bars | {"best peer": best, "usual recipe": usual}}
