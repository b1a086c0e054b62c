"""Tests and measures this machine's card, offline and in under eight minutes, and writes one Markdown report."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SECONDS = 460
KEPT_LINES = 40  # of a failed part's errors

# The checks time nothing, so they run side by side. Meanwhile they compile the kernels for what follows.
CHECKS = ["machine", "tests", "check", "check-cpu", "training"]
CHECKS_SHARE = 24
# The measurements run one at a time. Each may take this share of the time that is left.
MEASUREMENT_SHARES = {"gpt2": 4, "gpt2-xl": 9, "options": 4, "plain": 4, "cpu": 7}
PARTS = [*CHECKS, *MEASUREMENT_SHARES]

_running: set[subprocess.Popen[bytes]] = set()


class Result(NamedTuple):
    part: str
    verdict: str
    seconds: float
    markdown: str


def run_part(part: str, command: list[str], limit: float) -> Result:
    """In a process group of its own, so that neither a crash nor a hang stops the other parts."""
    started = time.monotonic()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=ROOT, env=environment, process_group=0)
        _running.add(process)
        try:
            verdict = "passed" if process.wait(limit) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            _kill_group(process)
            _running.discard(process)
        output.seek(0)
        errors.seek(0)
        markdown = output.read()
        if markdown.count("```") % 2:  # it was stopped inside a block
            markdown += "\n```\n"
        if verdict != "passed" and (lines := errors.readlines()):
            markdown += f"\n```text\n{''.join(lines[-KEPT_LINES:])}\n```\n"
    print(f"{part}: {verdict}", file=sys.stderr)
    return Result(part, verdict, time.monotonic() - started, markdown)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def report(results: list[Result], rehearsal: bool) -> str:
    lines = ["# gpt2-server card report", ""]
    if rehearsal:
        lines += ["This is a rehearsal on the CPU with tiny models. Its figures say nothing about any card.", ""]
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {result.part} | {result.verdict} | {result.seconds:.0f} |" for result in results]
    for result in results:
        lines += ["", f"## {result.part}", "", result.markdown.strip()]
    return "\n".join(lines).replace(str(Path.home()), "~") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all by default: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("card-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="run every part without a card, on tiny models")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()!r}")
    chosen = {"machine", *(arguments.parts or PARTS)}
    measurements = [part for part in MEASUREMENT_SHARES if part in chosen]
    deadline: float = time.monotonic() + arguments.seconds
    results: list[Result] = []

    def save() -> None:
        arguments.out.write_text(report(results, arguments.rehearse))

    def time_for(share: int) -> float:
        later_shares = sum(MEASUREMENT_SHARES[part] for part in measurements)
        return (deadline - time.monotonic()) * share / (share + later_shares)

    save()  # a path that cannot be written shows now, and not after eight minutes
    with tempfile.TemporaryDirectory(prefix="gpt2-card-") as folder, ThreadPoolExecutor(len(CHECKS)) as pool:

        def run(part: str, limit: float) -> Result:
            command = [sys.executable, "-m", "benchmarks.card.parts", part, folder]
            return run_part(part, command + ["--rehearse"] * arguments.rehearse, limit)

        try:
            checks = [pool.submit(run, part, time_for(CHECKS_SHARE)) for part in CHECKS if part in chosen]
            results += (check.result() for check in checks)
            while measurements:
                save()
                part = measurements.pop(0)
                results.append(run(part, time_for(MEASUREMENT_SHARES[part])))
        finally:
            for process in list(_running):  # Ctrl-C does not reach their process groups
                _kill_group(process)
            save()
    print(f"Wrote {arguments.out}")
    sys.exit(any(result.verdict != "passed" for result in results))


if __name__ == "__main__":
    main()
