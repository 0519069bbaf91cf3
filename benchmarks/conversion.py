"""CPU time and memory of conversion, against plain pycocotools, protobuf, gzip and ShardWriter."""

import gzip
import io
import itertools
import resource
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import webdataset
from pycocotools.coco import COCO

from benchmarks import raw_data
from benchmarks.data import plain_members
from benchmarks.measure import apart, cpu_seconds, table
from ocl_data.convert.conversion import prepare
from ocl_data.convert.executors import Executor
from ocl_data.convert.formats.coco_format import CocoAnnotations
from ocl_data.convert.published.multi_object import Clevr
from ocl_data.types import Sample


def _examples(path: Path, opener: Any = open) -> Iterator[dict[str, Any]]:
    parse = raw_data.example_class().FromString
    with opener(path, "rb") as file:
        while header := file.read(12):
            payload = file.read(int.from_bytes(header[:8], "little") + 4)[:-4]
            yield {entry.key: entry.value for entry in parse(payload).features.feature}


def _plain_coco(raw: Path) -> Iterator[Sample]:
    with redirect_stdout(io.StringIO()):
        files = {kind: COCO(raw / f"annotations/{kind}_train2017.json") for kind in raw_data.KINDS}
    for number, image in files["instances"].imgs.items():
        sample: Sample = {"image.jpg": (raw / "train2017" / image["file_name"]).read_bytes()}
        sample["caption"] = [entry["caption"] for entry in files["captions"].imgToAnns[number]]
        for kind, prefix in (("instances", "instance"), ("stuff", "stuff")):
            if found := files[kind].imgToAnns[number]:
                sample[f"{prefix}_mask"] = np.stack([files[kind].annToMask(a) for a in found])[
                    ..., None
                ]
                sample[f"{prefix}_bbox"] = np.array([a["bbox"] for a in found], np.float32)
                sample[f"{prefix}_area"] = np.array([a["area"] for a in found], np.float32)
                sample[f"{prefix}_category"] = np.array([a["category_id"] for a in found], np.uint8)
        yield sample


def _plain_clevr(raw: Path) -> Iterator[Sample]:
    for found in _examples(raw / "clevr_with_masks_train.tfrecords", gzip.open):
        pixels = {
            n: np.frombuffer(b"".join(found[n].bytes.value), np.uint8).reshape(s)
            for n, s in Clevr.pixels.items()
        }
        yield pixels | {
            n: np.array(found[n].floats.value, np.float32).reshape(s)
            for n, s in Clevr.floats.items()
        }


def _plain_movi(raw: Path) -> Iterator[Sample]:
    files = sorted(raw.glob("*.tfrecord-*"))
    for found in itertools.chain.from_iterable(map(_examples, files)):
        sample: Sample = {}
        for name, feature in found.items():
            if name.endswith("flow"):
                sample[name] = np.array(feature.ints.value, np.uint16).reshape(24, 128, 128, 2)
                continue
            frames: list[Any] = [
                cv2.imdecode(np.frombuffer(png, np.uint8), -1) for png in feature.bytes.value
            ]
            sample[name] = np.stack([np.atleast_3d(frame)[..., ::-1] for frame in frames])
        yield sample


def _write_plainly(samples: Iterable[Sample], out: Path) -> None:
    out.mkdir()
    with webdataset.ShardWriter(
        str(out / "%06d.tar"), maxsize=1e8, verbose=0, encoder=False
    ) as tar:
        for number, sample in enumerate(samples):
            tar.write({"__key__": str(number), **plain_members(sample)})


def _convert(
    name: str, raw: Path, out: Path, workers: int, per_shard: int | None, **more: Any
) -> None:
    splits = None if name == "clevr" else "train"
    for conversion in prepare(name, more, raw=str(raw), out=str(out), splits=splits, partial=True):
        list(conversion.run(Executor(workers), per_shard))


def _timed(job: Callable[[], None], out: Path, rounds: int) -> dict[str, float]:
    def once() -> tuple[float, float]:
        shutil.rmtree(out, ignore_errors=True)
        cv2.setNumThreads(0)
        cpu, start = cpu_seconds(), time.perf_counter()
        job()
        return cpu_seconds() - cpu, time.perf_counter() - start

    cpu, wall = map(statistics.median, zip(*(apart(once) for _ in range(rounds)), strict=True))
    return {
        "cpu_s": cpu,
        "wall_s": wall,
        "mb": sum(p.stat().st_size for p in out.rglob("*.tar")) / 1e6,
    }


def run(coco: Path, root: Path, scale: float, rounds: int) -> dict[str, Any]:
    root, results, rows = root / f"conversion-{scale}", {}, []
    out = root / "out"
    for name, build, plain, count in (
        ("coco", raw_data.build_coco, _plain_coco, int(1000 * scale)),
        ("clevr", raw_data.build_clevr, _plain_clevr, int(200 * scale)),
        ("movi_c", raw_data.build_movi, _plain_movi, int(32 * scale)),
    ):
        raw = raw_data.once(root / name, lambda folder: build(coco, folder, count))
        per_shard = max(count // 8, 1)
        found = {
            "plain": _timed(lambda: _write_plainly(plain(raw), out), out, rounds),
            "one": _timed(lambda: _convert(name, raw, out, 1, per_shard), out, rounds),
            "two": _timed(lambda: _convert(name, raw, out, 2, per_shard), out, rounds),
        }
        base, one, two = found.values()
        results[name] = found
        speeds = [f"{count / run['cpu_s']:.1f}" for run in (base, one)]
        ratios = [
            base["cpu_s"] / one["cpu_s"],
            one["wall_s"] / two["wall_s"],
            one["mb"] / base["mb"],
        ]
        rows.append([name, *speeds, *(f"{ratio:.2f}x" for ratio in ratios)])
    shutil.rmtree(out)
    header = [
        "",
        "Plain, samples per CPU s",
        "ocl_data",
        "Ratio",
        "Two workers over one",
        "Size over plain",
    ]
    table("Conversion", header, rows)
    return results


def memory(coco: Path, root: Path, scale: float) -> dict[str, Any]:
    """Peak memory of converting a COCO JSON of full size, against that of only loading it."""

    def peak(job: Callable[[], object]) -> float:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        job()
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return (max(usage.ru_maxrss for usage in usages) - before) / 1e3

    results, out = {}, root / "memory-out"
    for count in (int(11_829 * scale), int(118_287 * scale)):
        raw = raw_data.once(
            root / f"memory-{count}", lambda f: raw_data.build_full_json(coco, f, count)
        )
        path = raw / "annotations/instances_train2017.json"
        results[f"{count:,}"] = {
            "json_mb": path.stat().st_size / 1e6,
            "loading_mb": apart(lambda: peak(lambda: CocoAnnotations().add(path.read_text(), ""))),
            "converting_mb": apart(
                lambda: peak(lambda: _convert("coco", raw, out, 2, None, annotations="instances"))
            ),
        }
        shutil.rmtree(out)
    header = ["Images", "JSON, MB", "Peak MB, loading it", "Peak MB, converting"]
    table("Conversion memory", header, ([n, *map(round, r.values())] for n, r in results.items()))
    return results
