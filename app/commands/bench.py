"""Runs the workloads against a server and, turn by turn, its peer; then prints the medians."""

import contextlib
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from rich.console import Console
from rich.table import Table

from app.commands.launch import launch
from app.commands.load import GREEDY, SAMPLED, WORKLOADS, Target, measure
from app.settings import BenchSettings
from model.data.documents import read_documents
from model.errors import UserError

COLUMNS = {
    "tokens_per_s": "tokens/s",
    "first_token_ms_p50": "first p50 ms",
    "first_token_ms_p99": "first p99 ms",
    "per_token_ms_p50": "ms a token",
}


def _prose_of_pythons_manual() -> list[str]:
    """Its tables and code take so many tokens that a long prompt cut from them would not fit the context."""
    lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
    return [line for line in lines if sum(map(str.isalpha, line)) > len(line) * 2 / 3]


def prompt_text(file: Path | None, column: str | None = None) -> str:
    parts = read_documents(file, column) if file else _prose_of_pythons_manual()
    text = " ".join(" ".join(parts).split())
    if len(text) < (least := 10 * max(load.prompt_chars for load in WORKLOADS.values())):
        raise UserError(f"{file} is too short to cut different prompts from: it needs {least} characters.")
    return text


def run_workload(name: str, targets: dict[str, Target], settings: BenchSettings) -> dict[str, Any]:
    """A machine's speed drifts, so the servers take turns, and the ratio is the median of each round's own."""
    load = WORKLOADS[name]
    rounds = []
    for target in targets.values() if settings.warmup else ():
        measure(target, load._replace(streams=min(load.streams, 4)), settings.warmup)
    for _ in range(settings.rounds):
        rounds.append({side: measure(targets[side], load, settings.seconds, settings.processes) for side in targets})
    result: dict[str, Any] = {"workload": name, "greedy": settings.greedy}
    for side in targets:
        result[side] = {key: round(statistics.median(one[side][key] for one in rounds), 3) for key in rounds[0][side]}
    if "peer" in targets:
        ratios = (one["server"]["tokens_per_s"] / one["peer"]["tokens_per_s"] for one in rounds)
        result["ratio"] = round(statistics.median(ratios), 2)
    return result


def table(results: list[dict[str, Any]], sides: list[str]) -> Table:
    shown = Table("workload", "", box=None)
    for heading in [*COLUMNS.values(), "ratio"][: len(COLUMNS) + len(sides) - 1]:
        shown.add_column(heading, justify="right")
    for result in results:
        for side in sides:
            ratio = [f"{result['ratio']:.2f}x"] if side == "server" and "ratio" in result else []
            figures = (f"{result[side][key]:,.{2 if key == 'per_token_ms_p50' else 1}f}" for key in COLUMNS)
            shown.add_row(result["workload"], side, *figures, *ratio)
    return shown


def bench(settings: BenchSettings) -> None:
    names = settings.workloads or ["solo", "team", "long"]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise UserError(f"There is no workload called {unknown[0]!r}: choose from {', '.join(WORKLOADS)}.")
    if unfit := [url for url in (settings.url, settings.peer) if url and not url.startswith(("http://", "https://"))]:
        raise UserError(f"{unfit[0]!r} is not a URL: begin it with http:// or https://.")
    text = prompt_text(settings.text, settings.column)
    options = {"model": settings.model, **(GREEDY if settings.greedy else SAMPLED)}
    console = Console(stderr=True)
    results = []
    with contextlib.ExitStack() as stack:
        url = settings.url or stack.enter_context(launch(settings.model)).url
        targets = {"server": Target(url, text, options, settings.api_key)}
        if settings.peer:
            targets["peer"] = Target(settings.peer, text, options)
        for name in names:
            console.print(f"Measuring {name}...", style="dim")
            results.append(run_workload(name, targets, settings))
    if settings.json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(table(results, list(targets)))
