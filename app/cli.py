"""The `gpt2-server` command: its flags and their help. The work is done elsewhere."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from app import logs
from app.settings import BenchSettings, ExportSettings, GenerateSettings, ModelSettings, ServerSettings, TrainSettings
from model.errors import UserError

cli = typer.Typer(
    help="Serve, score and train GPT-2. Each flag can also be set in the environment: --max-batch is GPT2_MAX_BATCH.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def command(function: Callable[..., None]) -> None:
    """Registers a command whose first parameter is a dataclass of settings. Each field becomes a flag."""
    first, *own = inspect.signature(function).parameters.values()
    kind = first.annotation

    @functools.wraps(function)
    def run(**values: Any) -> None:
        function(kind(**{field.name: values.pop(field.name) for field in fields(kind)}), **values)

    parameters = [*own, *inspect.signature(kind).parameters.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    cli.command()(run)


@command
def serve(settings: ServerSettings) -> None:
    """Serve a model over HTTP."""
    from app.supervisor import serve

    serve(settings)


@command
def generate(settings: GenerateSettings, prompt: Annotated[str, Argument(help="The text to continue.")]) -> None:
    """Continue a prompt in the terminal."""
    from app.commands.generate import generate

    generate(settings, prompt)


@command
def perplexity(
    settings: ModelSettings,
    file: Annotated[Path, Argument(help="UTF-8 text, or JSON Lines with a `text` field.")],
    stride: Annotated[int | None, Option(min=1, help="Tokens between windows.", show_default="the context")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure how well a model predicts a text."""
    from app.commands.perplexity import report

    report(settings, file, stride, json)


@command
def train(settings: TrainSettings) -> None:
    """Fine-tune a model, or train a new GPT or bigram."""
    from app.commands.train import train

    train(settings)


@command
def export(settings: ExportSettings) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    from app.commands.export import export

    export(settings)


@command
def check(settings: ModelSettings) -> None:
    """Compare this machine's kernels with transformers."""
    from app.commands.check import check

    check(settings)


@command
def bench(settings: BenchSettings) -> None:
    """Measure a server under streaming load, alone or beside a peer."""
    from app.commands.bench import bench

    bench(settings)


@cli.command()
def tune(sizes: Annotated[list[str] | None, Argument(help="Such as gpt2-xl.", show_default="gpt2")] = None) -> None:
    """Find the fastest kernel tilings for this CUDA card, and save them for `serve`."""
    from model.backends.choose import resolve_device

    resolve_device("cuda")
    from model.backends.cuda.tune import tune

    print(f"Saved {tune(sizes or ['gpt2'])}")


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, collections slow both the imports and a busy server
    group: Any = typer.main.get_command(cli)
    for subcommand in group.commands.values():
        for parameter in subcommand.params:
            parameter.envvar, parameter.show_envvar = f"GPT2_{parameter.name.upper()}", False
    logs.configure()
    try:
        group()
    except UserError as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()  # spares the interpreter half a second of tidying up PyTorch
