"""`ocl-data score`."""

import functools
import json
import math
from pathlib import Path

import click

from ocl_data.cli.app import example, main
from ocl_data.cli.look import print_table


@main.command(epilog=example("ocl-data score slots.npz dataset=coco"))
@click.argument("predictions", type=click.Path(exists=True, path_type=Path))
@click.argument("overrides", nargs=-1, required=True)
@click.option("--split", default="val", help="val, test, or a set such as val/coco.")
@click.option("--protocol", "only", multiple=True, help="Only this one. It may be repeated.")
@click.option("--partial", is_flag=True, help="Leave out the samples that have no prediction.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with scores from 0 to 1.")
def score(
    predictions: Path,
    overrides: tuple[str, ...],
    split: str,
    only: tuple[str, ...],
    partial: bool,
    as_json: bool,
) -> None:
    """Score saved slot masks under every paper's protocol that fits a split.

    PREDICTIONS is an .npz file, or a folder of .npy files, with each sample's soft masks K,h,w (or
    T,K,h,w for video) under its key.
    """
    import torch

    from ocl_data.inspect import scoring

    # One sample is too little work for several threads, which would wait for the loader's cores.
    restore = functools.partial(torch.set_num_threads, torch.get_num_threads())
    click.get_current_context().call_on_close(restore)
    torch.set_num_threads(1)
    result = scoring.score(predictions, overrides, split, only, partial)
    found = result["protocols"]
    if as_json:
        for one in found.values():  # JSON has no NaN.
            one["scores"] = {n: None if math.isnan(v) else v for n, v in one["scores"].items()}
        click.echo(json.dumps(result, indent=1))
        return
    names = list(dict.fromkeys(name for one in found.values() for name in one["scores"]))
    rows = [["protocol", *names, "samples"]]
    for protocol, one in found.items():
        cells = [f"{100 * one['scores'][n]:.2f}" if n in one["scores"] else "-" for n in names]
        rows.append([protocol, *cells, f"{one['scored']} of {one['samples']}"])
    click.echo("Scores in per cent:")
    print_table(rows)
    if unfit := ", ".join(result["unfit"]):
        click.echo(f"These do not fit: {unfit}. Name one with --protocol to see why.")
    if unused := result["unused"]:
        click.echo(f"{len(unused)} prediction(s) are of no scored sample, such as {unused[0]!r}.")
