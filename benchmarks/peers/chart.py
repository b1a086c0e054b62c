"""Draws the README's chart from what `python -m benchmarks.peers` printed.

python -m benchmarks.peers.chart results.jsonl docs/speed.svg "two Zen 5 cores"
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "gpt2-server"
OUR_COLOUR = "#1f6f63"
PEER_COLOUR = "#b5b0a4"
WORKLOADS = {"solo": "1 stream", "team": "16 streams", "long": "32 long prompts"}
WEIGHTS = {"int12": "default, beside 16 bits", "int8": "int8, beside 8 bits"}


def draw_panel(axes: Axes, results: list[dict[str, Any]]) -> None:
    for row, result in enumerate(results):
        ours = result["tokens_per_s"][OURS]
        theirs = result["tokens_per_s"][result["best_peer"]]
        bars = axes.barh([row - 0.19, row + 0.19], [ours, theirs], 0.36, color=[OUR_COLOUR, PEER_COLOUR])
        labels = [f"{ours:,.0f}  ({result['lead']:.1f}x)", f"{theirs:,.0f}  {result['best_peer']}"]
        axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(results)), [WORKLOADS[result["workload"]] for result in results])
    axes.set_title(f"{results[0]['model']}: {WEIGHTS[results[0]['weights']]}", loc="left", fontsize="medium")
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results_file: str, picture: str, machine: str) -> None:
    results = [json.loads(line) for line in Path(results_file).read_text().splitlines()]
    models = list(dict.fromkeys(result["model"] for result in results))
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(9, 0.5 + 2 * len(models)), layout="constrained")
    figure.suptitle(f"Tokens a second on {machine}: {OURS} (green) and the faster of its two peers")
    for model, panels in zip(models, figure.subplots(len(models), len(WEIGHTS), squeeze=False), strict=True):
        of_model = [result for result in results if result["model"] == model]
        for weights, axes in zip(WEIGHTS, panels, strict=True):
            draw_panel(axes, [result for result in of_model if result["weights"] == weights])
            axes.set_xlim(0, 1.3 * max(max(result["tokens_per_s"].values()) for result in of_model))
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    draw(*sys.argv[1:])
