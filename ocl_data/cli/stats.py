"""`ocl-data stats`."""

import json
from collections import Counter
from typing import Any

import click
import numpy as np

from ocl_data.cli.app import example, main
from ocl_data.cli.convert import KIND
from ocl_data.cli.look import print_table, print_undeclared
from ocl_data.convert.executors import available_cores
from ocl_data.types import Kind

_CLASSES_SHOWN, _BARS, _BAR_WIDTH = 20, 16, 30
_ENTRIES_SHOWN, _FIGURES = 16, ("mean", "std", "min", "q01", "q99", "max")


def _heading(title: str, found: dict[str, Any], samples: int) -> None:
    count = f"estimated from {samples:,}" if found["estimate"] else f"{samples:,}"
    click.echo(f"\n{title} ({count} {'sample' if samples == 1 else 'samples'})")


def _spread(found: dict[str, Any]) -> str:
    if found["min"] == found["max"]:
        return f"always {found['min']}"
    return f"{found['min']} to {found['max']}, median {found['median']:g}, mean {found['mean']:.2f}"


def _print_image(name: str, found: dict[str, Any]) -> None:
    _heading(f"Pixels of {name}", found, found["samples_read"] or found["samples"])
    rows = []
    for group in found["channels"]:
        rows += [[k, f"[{', '.join(f'{x:.6f}' for x in group[k])}]"] for k in ("mean", "std")]
        rows.append(["", f"of {group['pixels']:,} pixels, on the scale {group['scale']}"])
    if not rows:
        rows.append(["mean, std", "not measured, as no pixels were read"])
    if sizes := found["sizes"]:
        rows += [[a, _spread(sizes[a])] for a in ("height", "width", "frames") if a in sizes]
        if sizes["distinct"] > 1:
            common = ("{height} x {width} ({samples:,})".format(**s) for s in sizes["most_common"])
            rows.append(
                ["sizes", f"{sizes['distinct']:,} distinct; most often {', '.join(common)}"]
            )
        if sizes["samples"] != (found["samples_read"] or found["samples"]):
            rows.append(["", f"sizes are those of {sizes['samples']:,} samples"])
    print_table(rows)


def _print_vector(name: str, found: dict[str, Any]) -> None:
    click.echo(f"\nValues of {name} ({found['steps']:,} steps)")
    entries = np.column_stack([np.ravel(found[figure]) for figure in _FIGURES])
    shown = enumerate(entries[:_ENTRIES_SHOWN])
    print_table([["entry", *_FIGURES], *([n, *(f"{x:.6g}" for x in row)] for n, row in shown)])
    if len(entries) > _ENTRIES_SHOWN:
        click.echo(f"  And {len(entries) - _ENTRIES_SHOWN:,} more entries, which --json lists.")
    if found["quantile_steps"] < found["steps"]:
        click.echo(f"  The quantiles are estimated from {found['quantile_steps']:,} steps.")
    if found["not_finite"]:
        click.echo(
            f"  {found['not_finite']:,} more step(s) hold NaN or infinity, and are left out."
        )


def _print_objects(found: dict[str, Any]) -> None:
    _heading("Objects per sample", found, found["samples"])
    click.echo(f"  Counted in {found['field']}: {found['counted']}.")
    click.echo(f"  {_spread(found).capitalize()}; {found['total']:,} in all")
    step, bars = (found["max"] - found["min"]) // _BARS + 1, Counter[int]()
    for objects, samples in found["histogram"].items():
        bars[objects - (objects - found["min"]) % step] += samples
    rows = [["objects", "samples", ""]]
    for low in range(found["min"], found["max"] + 1, step):
        bar = "#" * -(-_BAR_WIDTH * bars[low] // max(bars.values()))
        rows.append([f"{low}-{low + step - 1}" if step > 1 else str(low), f"{bars[low]:,}", bar])
    print_table(rows)


def _print_classes(name: str, found: dict[str, Any]) -> None:
    _heading(
        f"{'Ids' if found['counted'] == 'pixels' else 'Classes'} in {name}", found, found["samples"]
    )
    seen = [one for one in found["classes"] if one["count"]]
    rows = [["id", "name", found["counted"], "samples"]]
    for one in seen[:_CLASSES_SHOWN]:
        number = "-" if one["id"] is None else one["id"]
        rows.append([number, one["name"] or "-", f"{one['count']:,}", f"{one['samples']:,}"])
    print_table(rows)
    if len(seen) > _CLASSES_SHOWN:
        click.echo(f"  And {len(seen) - _CLASSES_SHOWN:,} rarer ones, which --json lists.")
    if unseen := len(found["classes"]) - len(seen):
        click.echo(f"  {unseen:,} named class(es) do not occur.")


def _print(found: dict[str, Any]) -> None:
    click.echo(f"{found['samples']:,} sample(s), with the fields {', '.join(found['fields'])}")
    if found["index_only"]:
        click.echo("Only the index was read. What it does not hold is left out.")
    if drawn := found["drawn"]:
        click.echo(
            f"Images and masks were read of {drawn['samples']:,} random samples (seed "
            f"{drawn['seed']}), so their figures are estimates."
        )
    if found["masks"]:
        click.echo(f"Masks, which get no mean or std: {', '.join(found['masks'])}")
    for name, image in found["images"].items():
        _print_image(name, image)
    for name, vector in found["vectors"].items():
        _print_vector(name, vector)
    if found["objects"]:
        _print_objects(found["objects"])
    for name, classes in found["classes"].items():
        _print_classes(name, classes)
    absent = [name for name in ("images", "objects", "classes") if not found[name]]
    if absent and not found["vectors"]:
        click.echo(f"\nThe fields that were read give no {', no '.join(absent)}.")


def _names(ctx: click.Context, option: click.Parameter, value: str | None) -> list[str]:
    return [name.strip() for name in value.split(",")] if value else []


@main.command(
    epilog=example(
        "ocl-data stats outputs/coco2017/train --sample 2000",
        "ocl-data stats outputs/movi_c/val --fields video,segmentations --json",
    )
)
@click.argument("shards", nargs=-1, required=True)
@click.option("--fields", metavar="A,B", callback=_names, help="Measure only these.")
@KIND
@click.option("--images", metavar="A,B", callback=_names, help="Short for --kind A=image.")
@click.option("--masks", metavar="A,B", callback=_names, help="Fields of ids, or of planes.")
@click.option(
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help="Estimate from the images and masks of N random samples.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="For --sample.")
@click.option("--index-only", is_flag=True, help="Read no shard, and report what the index holds.")
@click.option("--workers", type=click.IntRange(0), help="Processes. Default: one per core.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with all classes.")
def stats(
    shards: tuple[str, ...],
    fields: list[str],
    kinds: dict[str, str],
    workers: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure mean and std per channel, sizes, vectors, objects per sample and class counts."""
    from ocl_data.inspect.stats import statistics

    if options["index_only"] and options["sample"]:
        raise click.UsageError("--sample reads pixels, and --index-only reads none. Give only one.")
    workers = available_cores() if workers is None else workers
    given = {name: Kind.parse(kind) for name, kind in kinds.items()}
    found = statistics(shards, fields=fields or None, given=given, workers=workers, **options)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        _print(found)
        print_undeclared(found["undeclared"], shards)
