"""The `gpt2-server` command: its flags and their help. The work is done elsewhere."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from typer import Argument, Option

from app import logs
from app.flags import from_flags, parameters_of, with_flags
from app.settings import (
    TEXTS_HELP,
    BenchSettings,
    Column,
    ExportSettings,
    JobSettings,
    ModelSettings,
    ServerSettings,
    TrainSettings,
)
from model.engine.config import EngineConfig
from model.errors import UserError
from model.sampling_params import SamplingParams
from model.scoring_params import ScoreParams
from model.validation import Validated

ARGUMENTS = {"prompt", "file", "files"}  # parameters that are not flags
OUT_HELP = "A .jsonl, .csv or .tsv file. If the job is stopped, the same command goes on with it."
Json = Annotated[bool, Option("--json", help="Print JSON.")]

cli = typer.Typer(
    help="Serve, score and train GPT-2. Each flag can also be set in the environment: --max-batch is GPT2_MAX_BATCH.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its table cuts long flags short
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print("gpt2-server", version("gpt2-server"))
        raise typer.Exit


@cli.callback()
def _common_flags(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """The flags that come before a command."""


def _parameters_of(kind: type) -> list[inspect.Parameter]:
    if issubclass(kind, Validated):
        return list(parameters_of(kind))
    return list(inspect.signature(kind).parameters.values())


def command(function: Callable[..., None]) -> None:
    """Registers a command. A parameter that is a dataclass or a `Validated` becomes a flag for each field."""
    parameters = []
    groups = {}
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(parameter.annotation, type) and get_origin(parameter.annotation) is None:
            groups[parameter.name] = parameter.annotation
            parameters += _parameters_of(parameter.annotation)
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    flags = {parameter.name for parameter in parameters} - ARGUMENTS

    @functools.wraps(function)
    def run(**values: Any) -> None:
        try:
            for name, kind in groups.items():
                own = {parameter.name: values.pop(parameter.name) for parameter in _parameters_of(kind)}
                values[name] = from_flags(kind, own) if issubclass(kind, Validated) else kind(**own)
            function(**values)
        except UserError as error:
            sys.exit(f"Error: {with_flags(str(error), flags)}")

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    cli.command()(run)


@command
def serve(settings: ServerSettings, config: EngineConfig) -> None:
    """Serve a model over HTTP."""
    from app.server.supervisor import serve

    serve(settings, config)


@command
def generate(
    prompt: Annotated[str, Argument(help="The text to continue.")],
    params: SamplingParams,
    settings: ModelSettings,
    config: EngineConfig,
    json: Json = False,
) -> None:
    """Continue a prompt in the terminal."""
    from app.commands.generate import generate

    generate(settings, config, prompt, params, json)


@command
def batch(
    settings: JobSettings,
    out: Annotated[Path, Option(help=OUT_HELP)],
    params: SamplingParams,
    config: EngineConfig,
) -> None:
    """Continue each prompt of a file. A record may be a whole /generate body; the flags give the defaults."""
    from app.jobs.completions import BatchJob
    from app.jobs.run import run_job

    run_job(BatchJob(params), settings, config, out)


@command
def score(
    settings: JobSettings,
    params: ScoreParams,
    config: EngineConfig,
    out: Annotated[Path | None, Option(help=OUT_HELP, show_default="standard output")] = None,
    context: Annotated[
        str | None, Option(help="Comes before every text, and is not scored.", envvar="GPT2_SCORE_CONTEXT")
    ] = None,
    context_column: Annotated[str | None, Option(help="The field that holds each text's context.")] = None,
) -> None:
    """Give the log-probabilities of a file's texts, words or tokens."""
    from app.jobs.run import run_job
    from app.jobs.scores import ScoreJob

    run_job(ScoreJob(params, context, context_column), settings, config, out)


@command
def perplexity(
    file: Annotated[Path, Argument(help=TEXTS_HELP)],
    settings: ModelSettings,
    config: EngineConfig,
    stride: Annotated[int | None, Option(min=1, help="Tokens between windows.", show_default="the context")] = None,
    column: Column = None,
    json: Json = False,
) -> None:
    """Measure how well a model predicts a text."""
    from app.commands.perplexity import report

    report(settings, config, file, column, stride, json)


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
def check(settings: ModelSettings, config: EngineConfig) -> None:
    """Compare this machine's kernels with transformers."""
    from app.commands.check import check

    check(settings, config)


@command
def bench(settings: BenchSettings) -> None:
    """Measure a server under streaming load, alone or beside a peer."""
    from app.commands.bench import bench

    bench(settings)


@command
def tune(sizes: Annotated[list[str] | None, Argument(help="Such as gpt2-xl.", show_default="gpt2")] = None) -> None:
    """Find and save the fastest kernel tilings for this CUDA card."""
    from model.backends.devices import device_problem

    if problem := device_problem("cuda"):
        raise UserError(f"{problem}.")
    from model.backends.cuda.tune import tune

    print(f"Saved {tune(sizes or ['gpt2'])}")


def with_environment_variables() -> Any:
    """The whole command. A flag that names its own variable keeps it, and shows it in its help."""
    group: Any = typer.main.get_command(cli)
    for subcommand in group.commands.values():
        for parameter in subcommand.params:
            parameter.show_envvar = bool(parameter.envvar)
            parameter.envvar = parameter.envvar or f"GPT2_{parameter.name.upper()}"
    return group


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, collections slow both the imports and a busy server
    group = with_environment_variables()
    logs.configure()
    try:
        group()
    finally:
        gc.freeze()  # spares the interpreter half a second of tidying up PyTorch
