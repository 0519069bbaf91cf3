"""`ocl-data info`, `preview` and `profile`."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal as size_text

from ocl_data.cli.app import example, main
from ocl_data.cli.convert import KIND
from ocl_data.errors import printable
from ocl_data.shards.limits import Limits
from ocl_data.shards.read.summary import summarise
from ocl_data.shards.view import open_catalog
from ocl_data.storage import Store, urls
from ocl_data.types import KINDS, Kind

_TARGET = click.argument("target", nargs=-1, required=True, metavar="SHARDS... | OVERRIDES...")
_SPLIT = click.option("--split", help="For a config: train, val, test, or a set such as val/coco.")


def _are_overrides(words: Sequence[str]) -> bool:
    return any(re.match(r"[+~]*[\w.@]+=", word) and not os.path.exists(word) for word in words)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[" ".join(printable(str(cell)).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def print_undeclared(fields: Sequence[str], shards: Sequence[str]) -> None:
    """Says how to declare the arrays of a split that has no kinds."""
    if fields:
        words = ["ocl-data", "index", urls.redact(shards[0]), "--kind", f"{fields[0]}=KIND"]
        click.echo(
            f"The split does not say what these arrays hold: {', '.join(fields)}. Add `--kind "
            f"NAME=KIND` to this command, or declare it for good with `{shlex.join(words)}`. "
            f"The kinds are {', '.join(KINDS)}."
        )


def _shape(entry: dict[str, Any]) -> str:
    if "dtype" not in entry:
        return ""
    shape = ["..."] if entry["shape"] is None else entry["shape"]
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"{entry['dtype']}[{', '.join(sizes)}]" if sizes else str(entry["dtype"])


def _print_shards(info: dict[str, Any]) -> None:
    size = size_text(info["bytes"])
    click.echo(f"{info['location']}: {info['samples']} samples, {info['shards']} shard(s), {size}")
    click.echo(f"Fingerprint {info['fingerprint']}")
    rows = [["field", "kind", "dtype and shape", "samples", "size", "stored as"]]
    for name, entry in info["fields"].items():
        members = ", ".join(entry["members"])
        kind, size = entry.get("kind") or "-", size_text(entry["bytes"])
        rows.append([name, kind, _shape(entry), entry["samples"], size, members])
    print_table(rows)
    if not any(entry.get("kind") for entry in info["fields"].values()):
        click.echo("No kinds are declared. `ocl-data index --kind NAME=KIND` adds them.")
    for name, column in info["columns"].items():
        click.echo(f"Column {name}: {', '.join(column['fields'])} ({column['stale']} stale rows)")
    for name, column in info["precomputed"].items():
        steps = ", then ".join(step.removeprefix("ocl_data ") for step in column["steps"])
        click.echo(f"Precomputed column {name}, {size_text(column['bytes'])}: {steps}")


def _print_split(name: str, info: dict[str, Any]) -> None:
    click.echo(f"== {name} ==")
    if "error" in info:
        click.echo(f"{info['error']}\n")
        return
    for stored in info["stored"]:
        _print_shards(stored)
    if info.get("generated"):
        click.echo(f"Random data: {info['samples']} samples, {info['batches']} batches.")
    elif not info["planned"]:
        click.echo(f"Epochs are streamed, because {info['streamed_because']}.")
    elif info["batches"] is None:
        click.echo("The epoch is planned, and has no end.")
    else:
        click.echo(
            f"Epochs are planned: {info['samples']} samples, {info['batches']} batches on one rank."
        )
    click.echo("The model gets:")
    kinds = info.get("kinds", {})
    print_table(
        [field, _shape(spec), kinds.get(field, "")] for field, spec in info["batch"].items()
    )
    click.echo()


@main.command(
    epilog=example(
        "ocl-data info outputs/coco2017/val", "ocl-data info dataset=coco recipe=dinosaur_coco"
    )
)
@_TARGET
@_SPLIT
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(target: tuple[str, ...], split: str | None, as_json: bool) -> None:
    """Describe shards, or the splits and batches of a config."""
    from ocl_data.inspect.kinds import with_kinds

    if _are_overrides(target):
        from ocl_data.inspect.info import config_info

        found = config_info(target, split)
    else:
        catalog = open_catalog(target, Store(), Limits())
        found = with_kinds(summarise(catalog), catalog.kinds)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    elif _are_overrides(target):
        for name, entry in found.items():
            _print_split(name, entry)
    else:
        _print_shards(found)


@main.command(
    epilog=example(
        "ocl-data preview outputs/movi_c/val --fields video,segmentations,depth",
        "ocl-data preview dataset=coco recipe=dinosaur_coco --out coco.png",
    )
)
@_TARGET
@_SPLIT
@click.option(
    "--out", type=Path, default="preview.html", show_default=True, help="A .html or .png."
)
@click.option("--count", type=click.IntRange(1), default=8, show_default=True, help="Samples.")
@click.option("--fields", metavar="A,B", help="Show only these.")
@KIND
def preview(
    target: tuple[str, ...],
    split: str | None,
    out: Path,
    count: int,
    fields: str | None,
    kinds: dict[str, str],
) -> None:
    """Show stored samples, or what a config gives the model (by default, in validation)."""
    from ocl_data.inspect import pages

    chosen = fields.split(",") if fields else None
    given = {name: Kind.parse(kind) for name, kind in kinds.items()}
    if _are_overrides(target):
        from ocl_data.inspect.preview import config_cards

        shown = config_cards(target, split, count, chosen, given)
    else:
        from ocl_data.inspect.stored import stored_cards

        shown, undeclared = stored_cards(target, count, chosen, given)
        print_undeclared(undeclared, target)
    pages.save(shown, out, urls.redact(" ".join(target)))
    click.echo(f"{len(shown)} sample(s) are in {out}")


@main.command(
    epilog=example("ocl-data profile dataset=coco recipe=dinosaur_coco dataset.num_workers=8")
)
@click.argument("overrides", nargs=-1, required=True)
@_SPLIT
@click.option("--batches", type=click.IntRange(1), default=40, show_default=True, help="To time.")
def profile(overrides: tuple[str, ...], split: str | None, batches: int) -> None:
    """Measure a config's samples per second, and where its time goes."""
    from ocl_data.inspect.profile import config_profile

    found = config_profile(overrides, split, batches)
    total = sum(found.milliseconds.values())
    click.echo(
        f"{found.per_second:,.0f} samples per second with {found.workers} worker(s), start included"
    )
    rows = ([stage, f"{ms:.3f}", f"{ms / total:.0%}"] for stage, ms in found.milliseconds.items())
    print_table([["stage", "ms per sample", "share"], *rows])
    click.echo(found.advice)
