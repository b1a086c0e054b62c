"""The parts of the report. Each runs in a process of its own, prints Markdown as it goes, and raises if it fails.

python -m benchmarks.card.parts PART FOLDER [--rehearse]
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from app.commands.launch import COMMAND, launch
from app.commands.load import SAMPLED, WORKLOADS, Target, Workload, measure
from benchmarks.common import TEXT
from benchmarks.options import OPTIONS
from model.machine import usable_cores

PACKAGES = {"gpt2-server", "torch", "triton", "numba", "numpy", "transformers", "tokenizers", "fastapi", "uvicorn"}
CLIENT_PROCESSES = 4
CONTEXT = 1024


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def heading(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def show(*command: str, **environment: str) -> None:
    """Runs a command, with all its output in a code block."""
    print("```text")
    status = subprocess.call(command, stderr=subprocess.STDOUT, env=os.environ | environment)
    print("```")
    if status:
        sys.exit(f"The command ended with status {status}.")


class Parts:
    def __init__(self, folder: Path, rehearsal: bool) -> None:
        self.folder = folder
        self.rehearsal = rehearsal
        self.device = "cpu" if rehearsal else "cuda"

    def model(self, size: str) -> str:
        from benchmarks.card.models import find_model  # brings in PyTorch, which `machine` must be able to do without

        return find_model(size, self.folder, tiny=self.rehearsal)

    def machine(self) -> None:
        installed = {package.name.lower(): package.version for package in distributions()}
        has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"
        print(f"- Commit {commit}, Python {platform.python_version()}, {platform.platform()}")
        print("-", ", ".join(f"{name} {installed.get(name, 'missing')}" for name in sorted(PACKAGES)))
        print(f"- Compiler: {shutil.which('gcc') or shutil.which('clang') or 'missing'}")
        print(f"- Python's headers: {'present' if has_headers else 'missing'}")
        cpu = subprocess.getoutput("grep -m1 'model name' /proc/cpuinfo").partition(": ")[2] or platform.machine()
        print(f"- {cpu}, {usable_cores()} usable cores\n")
        if shutil.which("nvidia-smi"):
            show("nvidia-smi", "--query-gpu=name,compute_cap,driver_version,memory.total,memory.used", "--format=csv")
        if not self.rehearsal:
            from model.backends.devices import resolve_device

            resolve_device("cuda")

    def tests(self) -> None:
        """In a rehearsal these are only found and skipped: `make test` runs their twins in the interpreter."""
        if not self.rehearsal:
            from model.backends.devices import resolve_device

            resolve_device("cuda")  # or they would all be skipped, and pass
        paths = ["tests/cuda", "tests/backends", "tests/training/test_learning.py"]
        lenient = [
            "-W",
            "ignore",
        ]  # another version of a library may warn of anything, and that is not the card's fault
        show(sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-rfE", *lenient, *paths)

    def check(self) -> None:
        interpreter = {"TRITON_INTERPRET": "1"} if self.rehearsal else {}
        show(*COMMAND, "check", "--model", self.model("gpt2"), "--device=cuda", **interpreter)

    def check_cpu(self) -> None:
        show(*COMMAND, "check", "--model", self.model("gpt2"), "--device=cpu")

    def training(self) -> None:
        text = self.folder / "training.txt"
        text.write_text(TEXT[:100_000], encoding="utf-8")
        flags = [f"--model={self.model('gpt2')}", f"--out={self.folder / 'trained'}", f"--device={self.device}"]
        show(*COMMAND, "train", str(text), *flags, "--steps=10", "--save-every=10", "--validation-batches=2")

    def gpt2(self) -> None:
        self._workloads(["solo", "crowd", "flood", "long"], "gpt2")

    def gpt2_xl(self) -> None:
        self._workloads(["solo", "crowd", "flood", "long"], "gpt2-xl")

    def plain(self) -> None:
        self._workloads(["solo", "crowd"], "gpt2", "--plain")

    def options(self) -> None:
        with self._serving("gpt2", f"--device={self.device}") as url:

            def rate(options: dict[str, Any]) -> float:
                return self._measure(url, WORKLOADS["flood"], 0.7, options)["tokens_per_s"]

            rate({})
            baseline = rate({})
            heading("Flood with", "Tokens/s", "Share of none")
            row("no option", f"{baseline:,.0f}", "100%")
            for name, options in OPTIONS.items():
                tokens_per_s = rate(options)
                row(name, f"{tokens_per_s:,.0f}", f"{tokens_per_s / baseline:.0%}")

    def cpu(self) -> None:
        """The replies are short, because one thread would take too long over the usual ones."""
        model = self.model("gpt2")
        loads = [WORKLOADS[name]._replace(new_tokens=32) for name in ("solo", "team")]
        heading("Threads", "Solo, 32 tokens a reply: tokens/s", "Team, 32 tokens a reply: tokens/s")
        for threads in (2**power for power in range(min(usable_cores(), 32).bit_length())):
            with launch(model, "--device=cpu", f"--threads={threads}") as server:
                rates = [self._measure(server.url, load, 0.7, {}, processes=1)["tokens_per_s"] for load in loads]
            row(str(threads), *(f"{rate:,.0f}" for rate in rates))

    def _workloads(self, names: list[str], size: str, *flags: str) -> None:
        with self._serving(size, f"--device={self.device}", *flags) as url:
            self._measure(url, WORKLOADS["team"]._replace(new_tokens=16), 0.5, {})  # warms the workers up
            heading("Workload", "Tokens/s", "First token, median", "First token, p99", "A token")
            for name in names:
                result = self._measure(url, WORKLOADS[name], 2.5, {})
                waits = (f"{result[key]:,.1f} ms" for key in ("first_token_ms_p50", "first_token_ms_p99"))
                row(name, f"{result['tokens_per_s']:,.0f}", *waits, f"{result['per_token_ms_p50']:.2f} ms")

    @contextmanager
    def _serving(self, size: str, *flags: str) -> Iterator[str]:
        """Shows the start-up log, which names the back end. After a failure, the log's end follows the traceback."""
        with launch(self.model(size), *flags) as server:
            print(f"```text\n{server.log.read_text().strip()}\n```\n")
            try:
                yield server.url
            except Exception as error:
                error.add_note("".join(server.log.read_text().splitlines(keepends=True)[-20:]))
                raise

    def _measure(
        self, url: str, load: Workload, seconds: float, options: dict[str, Any], processes: int = CLIENT_PROCESSES
    ) -> dict[str, float]:
        if self.rehearsal:
            load = load._replace(streams=min(load.streams, 8))
            seconds /= 20
        room = {"truncate_prompt_tokens": CONTEXT - load.new_tokens}  # a table in the text is many tokens long
        return measure(Target(url, TEXT, SAMPLED | room | options), load, seconds, processes)


if __name__ == "__main__":
    name, folder, *flags = sys.argv[1:]
    part: Callable[[], None] = getattr(Parts(Path(folder), rehearsal="--rehearse" in flags), name.replace("-", "_"))
    part()
