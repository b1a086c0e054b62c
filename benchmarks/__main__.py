"""Prints each section's table as Markdown. Name sections to run only those."""

import argparse
import importlib
import itertools

SECTIONS = [
    "options",
    "interfaces",
    "scoring",
    "tasks",
    "latency",
    "startup",
    "llm",
    "library",
    "loading",
    "growth",
    "host",
    "processors",
    "step_cost",
    "plain",
    "steering",
    "several_models",
    "bursts",
    "soak",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    sections = parser.parse_args().sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"there is no section called {unknown.pop()!r}")
    for name in sections:
        rows = importlib.import_module(f"benchmarks.{name}").run()
        heading = next(rows)
        print(f"\n## {name}\n")
        for row in itertools.chain([heading, ["---"] * len(heading)], rows):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
