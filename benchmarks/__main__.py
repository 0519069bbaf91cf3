"""Runs the benchmark and prints its tables as Markdown."""

import json
import os
import platform
from pathlib import Path
from typing import Any

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # Read when litdata is imported.

import click

from benchmarks import (
    chart,
    conversion,
    data,
    davis,
    episode_conversion,
    evaluation,
    loading,
    remote,
    scale,
    scoring,
    stored_arrays,
    video,
    windows,
)
from benchmarks.measure import SECONDS, apart, table


@click.command()
@click.option("--coco", type=Path, required=True, help="COCO's val2017/ and annotations/.")
@click.option("--work", type=Path, default=Path("runs/bench"), help="Where its data is kept.")
@click.option(
    "--only", multiple=True, help="Run only the parts whose title holds this, or: loading."
)
@click.option("--rounds", default=3, help="Each figure is the median of this many runs.")
@click.option("--size", default=1.0, help="Scales the amount of data.")
@click.option("--seconds", default=SECONDS, help="After which an epoch of loading is cut.")
@click.option("--build", is_flag=True, help="Only store the data of the loading parts.")
@click.option("--lerobot", type=Path, help="The Python of an environment that has LeRobot.")
def main(
    coco: Path,
    work: Path,
    only: tuple[str, ...],
    rounds: int,
    size: float,
    seconds: float,
    build: bool,
    lerobot: Path | None,
) -> None:
    def wanted(title: str) -> bool:
        return not only or any(text.lower() in title.lower() for text in only)

    work = work.resolve()
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    datasets = data.datasets(coco, work, size)
    results: dict[str, Any] = {}
    races = loading.workloads(datasets) | stored_arrays.races(datasets["coco"])
    races = {title: race for title, race in races.items() if wanted(f"Loading: {title}")}
    for race in races.values():
        apart(race.build)
    if build:
        return
    os.sync()  # Or the kernel would write new data out during the first epochs.
    rows: list[list[str]] = []
    for title, race in races.items():
        results[title] = loading.run(title, race, rounds, seconds)
        rows += [[f"**{title}**", *[""] * len(loading.COLUMNS)], *results[title].pop("rows")]
    if len(races) > 1:
        table("Loading", ["", *loading.COLUMNS], rows)
    if wanted("Scoring"):
        apart(datasets["coco_val"].build)
        results["Scoring"] = scoring.run(datasets["coco_val"], rounds)
    if wanted("Evaluating"):
        apart(datasets["coco_val"].build)
        results["Evaluating"] = evaluation.run(datasets["coco_val"], rounds)
    if wanted("DAVIS J and F"):
        results["DAVIS J and F"] = davis.run(rounds)
    if wanted("Video"):
        results["Video"] = video.run(coco, work, size, rounds)
    if wanted("Windows"):
        results["Windows"] = windows.run(coco, work, size, rounds, lerobot)
    if wanted("Remote"):
        apart(datasets["coco"].build)
        results["Remote"] = remote.run(datasets["coco"], work, rounds)
    if wanted("Scale"):
        results["Scale"] = scale.run(work, size)
    if wanted("Many episodes"):
        results["Many episodes"] = scale.episodes(work, size)
    if wanted("Conversion speed"):
        results["Conversion"] = conversion.run(coco, work, size, rounds)
    if wanted("Conversion memory"):
        results["Conversion memory"] = conversion.memory(coco, work, size)
    if wanted("Episode conversion"):
        results["Episode conversion"] = episode_conversion.run(work, size)
    (work / "results.json").write_text(json.dumps(results, indent=1))
    chart.draw(results, work / "throughput.png")


main()
