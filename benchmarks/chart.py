"""The loading results as one picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {
    "precomputed": "#0a3069",
    "ocl_data": "#1f6feb",
    "best peer": "#8c959f",
    "usual recipe": "#c4cad1",
}


def draw(results: dict[str, Any], path: Path) -> None:
    workloads = {title: found["rates"] for title, found in results.items() if "rates" in found}
    if not workloads:
        return
    figure = Figure(figsize=(2.5 * len(workloads), 3), layout="constrained")
    for number, (title, found) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(1, len(workloads), number)
        rates = {name: found[name] for name in _COLOURS if found[name]}
        labels = [name.replace(" ", "\n").replace("pre", "pre-\n") for name in rates]
        bars = axes.bar(labels, list(rates.values()), color=[_COLOURS[name] for name in rates])
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates.values()], fontsize=9)
        leads = {name: rate / rates["best peer"] for name, rate in rates.items()}
        lead = f"{leads['ocl_data']:.1f}x the best peer"
        if "precomputed" in leads:
            lead += f",\n{leads['precomputed']:.0f}x after precompute"
        axes.set_title(f"{title}\n{lead}", fontsize=10)
        axes.set_yticks([])
        axes.margins(y=0.12)
        axes.tick_params(labelsize=7, length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.supylabel("Sustained samples/s", fontsize=9)
    figure.savefig(path, dpi=110)
