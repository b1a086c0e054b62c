"""The picture of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from model.files import replacing
from model.training.state import RunRecord


def draw_curve(record: RunRecord, path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, record.step + 1), record.losses, linewidth=0.8, alpha=0.7, label="training")
    if held_out := record.validation_losses:
        steps = list(held_out)
        losses = list(held_out.values())
        axes.plot(steps, losses, marker="o", label=f"validation ({losses[-1]:.3f} at step {steps[-1]:,})")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
