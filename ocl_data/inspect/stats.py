"""What `ocl-data stats` reports: pixels, sizes, vectors, objects per sample and class counts."""

import multiprocessing
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from ocl_data.errors import ConfigError, DataError, OclDataError
from ocl_data.inspect import counting, kinds, layouts
from ocl_data.inspect.moments import Moments
from ocl_data.inspect.split import FieldPieces, IndexedSplit, RowRange, StoredSplit, StreamedSplit
from ocl_data.inspect.stats_plan import StatsPlan, mask_kinds
from ocl_data.inspect.vectors import VectorSums
from ocl_data.runtime.processes import become_worker, signals_held
from ocl_data.runtime.progress import progress_bar
from ocl_data.shards.limits import Limits
from ocl_data.shards.read import locations
from ocl_data.shards.read.catalog import Catalog
from ocl_data.storage import Store, urls
from ocl_data.types import Array, Kind, Location, Sample


class _Tally:
    """The sums over some samples. Merging them is exact, so workers do not change the result."""

    def __init__(self, plan: StatsPlan) -> None:
        self.of: dict[str, Any] = {name: counting.Classes() for name in plan.classes}
        stored, background = plan.split.fields, layouts.background_planes(plan.split.source)
        for name, kind in plan.large.items():
            if kind.name == "planes":
                self.of[name] = counting.Planes(background if kind.background else 0)
            elif kind.name == "ids":
                is_sparse = layouts.LABELLED in stored and stored[name].per_frame
                self.of[name] = counting.IdMaps(kind.void, is_sparse and kind.void is not None)
            else:
                self.of[name] = Moments()
        self.vectors = {name: VectorSums(stored[name]) for name in plan.vectors}
        self.samples = Counter[str]()  # How many had each field.
        self.objects = Counter[int]()
        self.shapes = defaultdict[str, Counter[kinds.Shape]](Counter)  # Of decoded images.

    def add(self, plan: StatsPlan, item: Sample | FieldPieces) -> None:
        if isinstance(item, FieldPieces):
            with self._measuring(item.key, item.field):
                self._add_pixels(plan, item.field, item.pieces)
            return
        for name in self.vectors.keys() & item.keys():
            self.vectors[name].add(item["__key__"], item[name])
        for name in dict.fromkeys([*plan.classes, plan.objects]):
            if name not in plan.large and counting.entry(item, name) is not None:
                with self._measuring(item["__key__"], name):
                    self._add_small(plan, name, item)

    @contextmanager
    def _measuring(self, key: str, name: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, OSError) as error:
            if isinstance(error, OclDataError) and not isinstance(error, DataError):
                raise
            if repr(key) in str(error):  # A reader's error, which says where it is.
                raise
            raise DataError(
                f"Sample {key!r}, field {name!r}: {str(error).rstrip('.')}. Correct it, or leave "
                "the field out with --fields."
            ) from error
        self.samples[name] += 1

    def _add_small(self, plan: StatsPlan, name: str, sample: Sample) -> None:
        value = counting.entry(sample, name)
        if plan.rule and name == plan.objects:
            self.objects[plan.rule.count(value)] += 1
        if name in plan.per_slot:
            value = value[1:][sample["visibility"][1:] > 0]
        if name in plan.classes:
            if (found := counting.classes_in(value)) is None:
                raise DataError(f"{value!r:.60} is no class, unlike the field's first value")
            self.of[name].add(Counter(found))

    def _add_pixels(self, plan: StatsPlan, name: str, pieces: Iterable[Array]) -> None:
        if name not in plan.images:
            self.of[name].add(pieces)
            return
        frames, shape = 0, kinds.Shape()
        for stored in pieces:
            piece = kinds.channels_last(stored, plan.split.fields[name].per_frame)
            if piece.ndim not in (3, 4):
                raise DataError(f"an array of the shape {piece.shape} is no image or video")
            self.of[name].add(piece)
            frames, shape = frames + len(piece), piece.shape
        if shape:
            self.shapes[name][(frames, *shape[1:]) if len(shape) == 4 else shape] += 1

    def merge(self, other: "_Tally") -> None:
        for name, sums in other.of.items():
            self.of[name].merge(sums)
        for name, vector in other.vectors.items():
            self.vectors[name].merge(vector)
        for name, shapes in other.shapes.items():
            self.shapes[name].update(shapes)
        self.samples.update(other.samples)
        self.objects.update(other.objects)


def _tally(plan: StatsPlan, part: RowRange) -> _Tally:
    tally = _Tally(plan)
    for item in plan.split.read(part, plan.small, plan.large):
        tally.add(plan, item)
    return tally


_plan: StatsPlan  # Set in each worker, so that it is not sent with every part.


def _start_worker(plan: StatsPlan) -> None:
    global _plan
    become_worker()
    _plan = plan


def _tally_in_worker(part: RowRange) -> _Tally:
    return _tally(_plan, part)


def _tallies(plan: StatsPlan, parts: Sequence[RowRange], workers: int) -> Iterator[_Tally]:
    """The converters' `Executor` is not used, because it imports torch."""
    if (workers := min(workers, len(parts))) <= 1:
        return (_tally(plan, part) for part in parts)
    method = "fork" if sys.platform == "linux" else "spawn"
    with signals_held(method):
        context = multiprocessing.get_context(method)
        pool = ProcessPoolExecutor(workers, context, _start_worker, (plan,))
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


def _sizes(shapes: Mapping[kinds.Shape, int], per_frame: bool) -> dict[str, Any] | None:
    axes, sizes = defaultdict[str, Counter[int]](Counter), Counter[tuple[int, int]]()
    for shape, count in shapes.items():
        if len(shape) > 1:
            *frames, height, width, _ = kinds.image_shape(shape, per_frame)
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


def _objects(plan: StatsPlan, tally: _Tally, read: int, estimate: bool) -> dict[str, Any] | None:
    if not plan.objects:
        return None
    if plan.rule:
        found, text, unlabelled = tally.objects, plan.rule.text, 0
    else:
        masks = tally.of[plan.objects]
        found, text, unlabelled = masks.objects, masks.text, masks.unlabelled
    if lacking := read - found.total() - unlabelled:
        if plan.objects in layouts.ABSENT_IF_EMPTY:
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


def _report(plan: StatsPlan, tally: _Tally, drawn: int) -> dict[str, Any]:
    split, images, classes = plan.split, {}, {}
    for name in plan.images:
        stored = split.fields[name]
        known = stored.shapes.total() >= tally.samples[name]
        images[name] = {
            "samples": stored.samples,
            "sizes": _sizes(stored.shapes if known else tally.shapes[name], stored.per_frame),
            "samples_read": tally.samples[name],
            "estimate": 0 < tally.samples[name] < stored.samples,
            "channels": tally.of[name].results() if name in plan.large else [],
        }
    for name in (*plan.classes, *(name for name in plan.id_maps if name in plan.large)):
        is_map = name in plan.id_maps
        unit = "pixels" if is_map else "visible objects" if name in plan.per_slot else "entries"
        classes[name] = {
            "counted": unit,
            "samples": tally.samples[name],
            "estimate": is_map and drawn < split.samples,
            "classes": (tally.of[name].pixels if is_map else tally.of[name]).results(
                plan.names.get(name, {})
            ),
        }
    read = split.samples if plan.rule else drawn
    return {
        "images": images,
        "vectors": {name: sums.results() for name, sums in tally.vectors.items() if sums.steps},
        "masks": sorted([*plan.planes, *plan.id_maps]),
        "undeclared": [] if split.declared else plan.undeclared,
        "objects": _objects(plan, tally, read, read < split.samples),
        "classes": classes,
    }


def statistics(
    location: Location,
    *,
    fields: Sequence[str] | None = None,
    given: Mapping[str, Kind] | None = None,
    images: Sequence[str] = (),
    masks: Sequence[str] = (),
    sample: int | None = None,
    seed: int = 0,
    index_only: bool = False,
    workers: int = 0,
) -> dict[str, Any]:
    """The result of `ocl-data stats --json`, whose options these are. `given` is `--kind`."""
    store, limits = Store(), Limits()
    opened = locations.resolve(location, store, limits)
    where = urls.redact(", ".join(locations.expand(location)[:3]))
    split: StoredSplit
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
    if both := set(images) & set(masks):
        raise ConfigError(f"{min(both)!r} is in both --images and --masks. Take it out of one.")
    given = {**dict.fromkeys(images, Kind("image")), **mask_kinds(split, masks), **(given or {})}
    plan, drawn = StatsPlan(split, given, fields, index_only), np.arange(split.samples)
    if sample is not None and sample < split.samples:
        drawn = np.sort(np.random.default_rng(seed).choice(split.samples, sample, replace=False))
    total = _Tally(plan)
    parts = split.parts(drawn, [*plan.large, *plan.vectors]) if plan.small or plan.large else []
    tallies = _tallies(plan, parts, workers)
    with progress_bar("Measuring samples", split.samples) as advance:
        for part, tally in zip(parts, tallies, strict=True):
            total.merge(tally)
            advance(len(part.rows))
    is_sampled = len(drawn) < split.samples and bool(plan.large)
    return {
        "samples": split.samples,
        "index_only": index_only,
        "drawn": {"samples": len(drawn), "seed": seed} if is_sampled else None,
        "fields": {name: stored.samples for name, stored in split.fields.items()},
        **_report(plan, total, len(drawn)),
    }
