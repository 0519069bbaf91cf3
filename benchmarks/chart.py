"""The loading results as one picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {"ocl_data": "#1f6feb", "best peer": "#8c959f", "usual recipe": "#c4cad1"}


def draw(results: dict[str, Any], path: Path) -> None:
    workloads = {title: found["rates"] for title, found in results.items() if "rates" in found}
    if not workloads:
        return
    figure = Figure(figsize=(2.5 * len(workloads), 2.8), layout="constrained")
    for number, (title, found) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(1, len(workloads), number)
        rates = [found[name] for name in _COLOURS]
        bars = axes.bar(list(_COLOURS), rates, color=list(_COLOURS.values()))
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], fontsize=9)
        axes.set_title(f"{title}\n{rates[0] / rates[1]:.1f}x the best peer", fontsize=10)
        axes.set_yticks([])
        axes.margins(y=0.12)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.supylabel("Sustained samples/s", fontsize=9)
    figure.savefig(path, dpi=110)
