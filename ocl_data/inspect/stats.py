"""What `ocl-data stats` reports: pixel statistics, sizes, objects per sample and class counts."""

import multiprocessing
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, DataError, OclDataError
from ocl_data.inspect import counting, kinds
from ocl_data.inspect.moments import Moments
from ocl_data.inspect.names import class_names
from ocl_data.inspect.reading import IndexedSplit, Part, Pixels, Split, StreamedSplit
from ocl_data.inspect.stats_plan import Plan, plan_of
from ocl_data.runtime.processes import become_worker, signals_held
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog
from ocl_data.storage import Store, urls
from ocl_data.types import Array, Location, Sample


class _Tally:
    """The sums over some samples. Merging them is exact, so workers do not change the result."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.of: dict[str, Any] = {name: counting.Classes() for name in plan.classes}
        for name in plan.large:
            if name in plan.planes:
                self.of[name] = counting.Planes(plan.background)
            else:
                self.of[name] = (
                    Moments() if name in plan.images else counting.IdMaps(name in plan.sparse)
                )
        self.samples = Counter[str]()  # How many had each field.
        self.objects = Counter[int]()
        self.shapes = defaultdict[str, Counter[kinds.Shape]](Counter)  # Of decoded images.

    def add(self, item: Sample | Pixels) -> None:
        if isinstance(item, Pixels):
            self._checked(item.key, item.field, self._add_pixels, item.pieces)
            return
        for name in dict.fromkeys([*self._plan.classes, self._plan.objects]):
            if name not in self._plan.large and counting.entry(item, name) is not None:
                self._checked(item["__key__"], name, self._add_small, item)

    def _checked(self, key: str, name: str, add: Any, value: Any) -> None:
        try:
            add(name, value)
        except (DataError, TypeError, ValueError) as error:
            if repr(key) in str(error):  # A reader's error, which says where it is.
                raise
            raise DataError(
                f"Sample {key!r}, field {name!r}: {str(error).rstrip('.')}. Correct it, or leave "
                "the field out with --fields."
            ) from error
        self.samples[name] += 1

    def _add_small(self, name: str, sample: Sample) -> None:
        plan, value = self._plan, counting.entry(sample, name)
        if plan.rule and name == plan.objects:
            self.objects[plan.rule.count(value)] += 1
        if name in plan.per_slot:
            value = value[1:][sample["visibility"][1:] > 0]
        if name in plan.classes:
            if (found := counting.classes_in(value)) is None:
                raise DataError(f"{value!r:.60} is no class, unlike the field's first value")
            self.of[name].add(Counter(found))

    def _add_pixels(self, name: str, pieces: Iterable[Array]) -> None:
        if name not in self._plan.images:
            self.of[name].add(pieces)
            return
        frames, shape = 0, kinds.Shape()
        for piece in map(kinds.channels_last, pieces):
            if piece.ndim not in (3, 4):
                raise DataError(f"an array of the shape {piece.shape} is no image or video")
            self.of[name].add(piece)
            frames, shape = frames + len(piece), piece.shape
        if shape:
            self.shapes[name][(frames, *shape[1:]) if len(shape) == 4 else shape] += 1

    def merge(self, other: "_Tally") -> None:
        for name, sums in other.of.items():
            self.of[name].merge(sums)
        for name, shapes in other.shapes.items():
            self.shapes[name].update(shapes)
        self.samples.update(other.samples)
        self.objects.update(other.objects)


def _tally(split: Split, plan: Plan, part: Part) -> _Tally:
    tally = _Tally(plan)
    for item in split.read(part, plan.small, plan.large):
        tally.add(item)
    return tally


_work: tuple[Split, Plan]  # Set in each worker, so that it is not sent with every part.


def _start_worker(split: Split, plan: Plan) -> None:
    global _work
    become_worker()
    _work = split, plan


def _tally_in_worker(part: Part) -> _Tally:
    return _tally(*_work, part)


def _tallies(split: Split, plan: Plan, parts: Sequence[Part], workers: int) -> Iterator[_Tally]:
    """The converters' `Executor` is not used, because it imports torch."""
    if (workers := min(workers, len(parts))) <= 1:
        return (_tally(split, plan, part) for part in parts)
    method = "fork" if sys.platform == "linux" else "spawn"
    with signals_held(method):
        context = multiprocessing.get_context(method)
        pool = ProcessPoolExecutor(workers, context, _start_worker, (split, plan))
        results = pool.map(_tally_in_worker, parts)  # Forks now, before the bar has a thread.

    def collected() -> Iterator[_Tally]:
        try:
            yield from results
        except BrokenExecutor:
            raise OclDataError(
                "A worker process died, most likely for lack of memory. Use fewer --workers."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)

    return collected()


def _spread(samples_by_value: Mapping[int, int]) -> dict[str, Any]:
    values, counts = zip(*sorted(samples_by_value.items()), strict=True)
    total = sum(counts)
    low, high = np.searchsorted(np.cumsum(counts), [(total - 1) // 2, total // 2], "right")
    return {
        "min": values[0],
        "median": (values[low] + values[high]) / 2,
        "mean": sum(value * count for value, count in samples_by_value.items()) / total,
        "max": values[-1],
    }


def _sizes(shapes: Mapping[kinds.Shape, int]) -> dict[str, Any] | None:
    axes, sizes = defaultdict[str, Counter[int]](Counter), Counter[tuple[int, int]]()
    for shape, count in shapes.items():
        if len(shape) > 1:
            *frames, height, width, _ = kinds.image_shape(shape)
            sizes[height, width] += count
            for axis, size in zip(("height", "width", "frames"), (height, width, *frames[:1])):  # noqa: B905
                axes[axis][size] += count
    if not sizes:
        return None
    common = sorted(sizes.items(), key=lambda pair: (-pair[1], pair[0]))[:5]
    return {
        "samples": sizes.total(),
        **{axis: _spread(counts) for axis, counts in axes.items()},
        "distinct": len(sizes),
        "most_common": [{"height": h, "width": w, "samples": n} for (h, w), n in common],
    }


def _objects(plan: Plan, tally: _Tally, read: int, estimate: bool) -> dict[str, Any] | None:
    if not plan.objects:
        return None
    found, text = (tally.objects, plan.rule.text) if plan.rule else tally.of[plan.objects].objects()
    unlabelled = tally.of[plan.objects].unlabelled if plan.objects in plan.sparse else 0
    if lacking := read - found.total() - unlabelled:
        if plan.objects.startswith("instance_"):  # As COCO stores an image without objects.
            found, outcome = found + Counter({0: lacking}), "count as having no object"
        else:
            outcome = "are left out"
        text += f"; {lacking:,} sample(s) lack the field and {outcome}"
    if not found:
        return None
    return {
        "field": plan.objects,
        "counted": text,
        "samples": found.total(),
        "estimate": estimate,
        "total": sum(number * samples for number, samples in found.items()),
        **_spread(found),
        "histogram": dict(sorted(found.items())),
    }


def _report(split: Split, plan: Plan, tally: _Tally, drawn: int) -> dict[str, Any]:
    estimate, names = drawn < split.samples, class_names(split.labels)
    images, classes = {}, {}
    for name in plan.images:
        stored = split.stored[name]
        known = stored.shapes.total() >= tally.samples[name]
        images[name] = {
            "samples": stored.samples,
            "sizes": _sizes(stored.shapes if known else tally.shapes[name]),
            "samples_read": tally.samples[name],
            "estimate": 0 < tally.samples[name] < stored.samples,
            "channels": tally.of[name].results() if name in plan.large else [],
        }
    for name in (*plan.classes, *plan.class_maps):
        is_map = name in plan.class_maps
        unit = "pixels" if is_map else "visible objects" if name in plan.per_slot else "entries"
        classes[name] = {
            "counted": unit,
            "samples": tally.samples[name],
            "estimate": is_map and estimate,
            "classes": (tally.of[name].pixels if is_map else tally.of[name]).results(
                names.get(name, {})
            ),
        }
    read = split.samples if plan.rule else drawn
    return {
        "images": images,
        "masks": sorted([*plan.planes, *plan.id_maps, *plan.soft_masks]),
        "objects": _objects(plan, tally, read, read < split.samples),
        "classes": classes,
    }


def statistics(
    location: Location,
    *,
    fields: Sequence[str] | None = None,
    images: Sequence[str] = (),
    masks: Sequence[str] = (),
    sample: int | None = None,
    seed: int = 0,
    index_only: bool = False,
    workers: int = 0,
) -> dict[str, Any]:
    """The result of `ocl-data stats --json`, whose options these arguments are."""
    store, limits = Store(), Limits()
    opened = locations.resolve(location, store, limits)
    where = urls.redact(", ".join(locations.expand(location)[:3]))
    split: Split
    if isinstance(opened, Catalog):
        split = IndexedSplit(opened, store, limits)
    elif index_only:
        raise ConfigError(
            f"{urls.redact(opened.urls[0])} is compressed, or remote without an index. Leave out "
            "--index-only, or repack it with `ocl-data convert webdataset`."
        )
    else:
        split = StreamedSplit(opened.urls, store, limits)
    if not split.samples:
        raise ConfigError(f"{where} has no samples to measure.")
    plan, drawn = plan_of(split, where, fields, images, masks, index_only), np.arange(split.samples)
    if sample is not None and sample < split.samples:
        drawn = np.sort(np.random.default_rng(seed).choice(split.samples, sample, replace=False))
    total = _Tally(plan)
    parts = split.parts(drawn, plan.large) if plan.small or plan.large else []
    tallies = _tallies(split, plan, parts, workers)
    with progress_bar("Measuring samples", split.samples) as advance:
        for part, tally in zip(parts, tallies, strict=True):
            total.merge(tally)
            advance(len(part.rows))
    is_sampled = len(drawn) < split.samples and bool(plan.large)
    return {
        "samples": split.samples,
        "index_only": index_only,
        "drawn": {"samples": len(drawn), "seed": seed} if is_sampled else None,
        "fields": {name: stored.samples for name, stored in split.stored.items()},
        **_report(split, plan, total, len(drawn)),
    }
