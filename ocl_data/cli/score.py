"""`ocl-data score`."""

import functools
import json
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ocl_data.cli.app import example, main

if TYPE_CHECKING:
    from ocl_data.evaluation.saved import SavedScores

_FORMATS = {".txt": "text", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
_FILE = click.Path(dir_okay=False, path_type=Path)


def _paths_and_overrides(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """A path may look like an override, as `seed=1/slots.npz` of a Hydra sweep does."""
    paths, overrides = [], []
    for word in words:
        if os.path.exists(word):
            paths.append(Path(word))
        elif "=" in word or word.startswith("~dataset"):
            overrides.append(word)
        else:
            raise click.BadParameter(f"Path {word!r} does not exist.", param_hint="PREDICTIONS")
    if not paths:
        raise click.UsageError(f"None of {list(words)} is a file or a folder of predictions.")
    return paths, overrides


def _without_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        name: _without_nan(one) if isinstance(one, Mapping) else None if math.isnan(one) else one
        for name, one in values.items()
    }


def _as_json(found: "SavedScores") -> str:
    results, protocols = found.results, {}
    for name, scores in results.scores.items():
        counts = {"scored": len(results.per_sample[name]), "samples": results.samples[name]}
        protocols[name] = {"scores": scores, "deviations": results.deviations[name], **counts}
    report = {"protocols": _without_nan(protocols), "unfit": found.unfit, "unused": found.unused}
    return json.dumps(report, indent=1)


def _print(found: "SavedScores", format: str) -> None:
    """Only the text has its notes on standard output, so that the others can go to a file."""
    if format == "json":
        click.echo(_as_json(found))
        return
    table, runs = found.results.table(format), len(found.results.runs)
    if format == "text":
        means = f", as the mean and standard deviation of {runs} runs" if runs > 1 else ""
        table = f"Scores in per cent{means}:\n{textwrap.indent(table, '  ')}"
    click.echo(table)
    note = functools.partial(click.echo, err=format != "text")
    if unfit := ", ".join(found.unfit):
        note(f"These do not fit: {unfit}. Name one with --protocol to try it alone.")
    if unused := found.unused:
        note(f"{len(unused)} prediction(s) are of no scored sample, such as {unused[0]!r}.")


@main.command(
    epilog=example(
        "ocl-data score slots.npz dataset=coco",
        "ocl-data score a.npz b.npz c.npz --protocol spot_coco --format latex --figure worst.pdf",
    )
)
@click.argument("words", metavar="PREDICTIONS... [OVERRIDES]...", nargs=-1, required=True)
@click.option("--split", default="val", help="val, test, or a set such as val/coco.")
@click.option("--protocol", "only", multiple=True, help="Only this one. It may be repeated.")
@click.option("--partial", is_flag=True, help="Leave out the samples that have no prediction.")
@click.option("--format", type=click.Choice([*_FORMATS.values(), "json"]), default="text")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with scores from 0 to 1.")
@click.option(
    "--per-sample", type=_FILE, help="Write all samples to .csv, .json, .md, .tex or .txt."
)
@click.option(
    "--figure", type=_FILE, help="Draw samples of the first protocol: .pdf, .png or .svg."
)
@click.option(
    "--by", metavar="SCORE", help="What ranks the figure's samples. By default the first."
)
@click.option("--best", is_flag=True, help="Draw the best samples, and not the worst.")
@click.option("--count", type=click.IntRange(1), default=8, help="How many are drawn.")
@click.option("--key", "keys", multiple=True, help="Draw this sample instead. It may be repeated.")
def score(
    words: tuple[str, ...],
    split: str,
    only: tuple[str, ...],
    partial: bool,
    format: str,
    as_json: bool,
    per_sample: Path | None,
    figure: Path | None,
    by: str | None,
    best: bool,
    count: int,
    keys: tuple[str, ...],
) -> None:
    """Score saved slot masks under every paper's protocol that fits a split.

    PREDICTIONS is an .npz file, or a folder of .npy files, with each sample's soft masks K,h,w (or
    T,K,h,w for video) under its key. Several are runs, and give the mean and the deviation.
    """
    paths, overrides = _paths_and_overrides(words)
    suffixes = [*_FORMATS, ".json"]
    if per_sample and not (per_sample.suffix.lower() in suffixes and per_sample.parent.is_dir()):
        raise click.UsageError(f"--per-sample needs a folder that exists, and one of {suffixes}.")
    if not figure and (by or best or keys):
        raise click.UsageError("--by, --best and --key choose what is drawn. Add --figure FILE.")
    from ocl_data.evaluation import figures, saved

    if figure:
        figures.check_path(figure)
    found = saved.score(paths, overrides, split, only, partial)
    results = found.results
    _print(found, "json" if as_json else format)
    if per_sample:
        if (suffix := per_sample.suffix.lower()) == ".json":
            text = json.dumps(_without_nan(results.per_sample), indent=1)
        else:
            text = results.table(_FORMATS[suffix], per_sample=True)
        per_sample.write_text(f"{text}\n", encoding="utf-8")
    if figure:
        protocol, scores = next(iter(results.scores.items()))
        by = by or next(iter(scores))
        chosen = keys or (results.best if best else results.worst)(protocol, by, count)
        results.figure(figure, chosen, protocol=protocol, score=by)
        click.echo(f"Drew {len(chosen)} sample(s) of {protocol} in {figure}.", err=True)
