"""The commands' own settings. Each field is a flag of the command line and a GPT2_ environment variable.

The engine's settings and the sampling options are the library's, and become flags in app/flags.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from model.engine.config import EngineConfig

MODEL_HELP = "A hub name, a Hugging Face folder or a checkpoint file."
TEXTS_HELP = "Text, JSON, JSON Lines, CSV, TSV or Parquet, gzipped or not; a folder of them; or - for standard input."
_ENGINE_HELP = {name: field.description for name, field in EngineConfig.model_fields.items()}
Heads = Annotated[int | None, Option(min=1, help=_ENGINE_HELP["heads"])]
TokenizerName = Annotated[str | None, Option(help="A hub name, folder or file, in place of the checkpoint's own.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub model.", show_default="main")]
Column = Annotated[
    str | None, Option(help="The field of a table or JSON file to read.", show_default="text, or the only one")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help=_ENGINE_HELP["device"])]
Threads = Annotated[int | None, Option(min=1, help=_ENGINE_HELP["threads"])]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Which model a command runs."""

    model: Annotated[str, Option(help=MODEL_HELP)] = "gpt2"
    tokenizer: TokenizerName = None
    revision: Revision = None


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: Annotated[
        list[str] | None,
        Argument(help=f"{MODEL_HELP} Give several to serve them all, each also as NAME=MODEL.", show_default="gpt2"),
    ] = None
    tokenizer: TokenizerName = None
    revision: Revision = None
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file, for every model that is served.", show_default="the model's")
    ] = None
    chat_truncation: Annotated[
        Literal["auto", "disabled"], Option(help="auto drops the oldest turns of a chat that outgrows the context.")
    ] = "disabled"
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000
    workers: Annotated[int | None, Option(min=1, max=64, help="HTTP processes.", show_default="1; 4 on CUDA")] = None
    max_queue: Annotated[int, Option(min=1, help="Requests that may wait. Any more get a 429.")] = 1000
    request_memory: Annotated[int, Option(min=1, help="Megabytes for all open requests. Any more get a 429.")] = 450
    allowed_host: Annotated[
        list[str] | None,
        Option(help="Answer to this name too, and to no others but loopback's; * for any. Repeatable."),
    ] = None
    api_key: Annotated[list[str] | None, Option(help="Require this bearer token. May be repeated.")] = None
    cors_origin: Annotated[list[str] | None, Option(help="Let pages of this origin call; * for any. Repeatable.")] = (
        None
    )
    grace_seconds: Annotated[float, Option(min=0, help="How long open requests may go on after SIGTERM.")] = 25
    client_timeout: Annotated[float, Option(min=0.1, help="Seconds that a client may stall, sending or reading.")] = 30
    engine_timeout: Annotated[float, Option(min=2, help="Seconds after which a silent engine counts as hung.")] = 30
    log_format: Annotated[Literal["plain", "json"], Option(help="One line a record, either way.")] = "plain"
    log_level: Annotated[Literal["info", "warning", "error"], Option(help="info logs each request.")] = "info"


@dataclass(frozen=True, kw_only=True)
class JobSettings(ModelSettings):
    """What `score` and `batch` read."""

    file: Annotated[Path, Argument(help=f"{TEXTS_HELP} Each line of plain text is a record.")]
    column: Column = None


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    model: Annotated[str, Argument(help=MODEL_HELP)]
    out: Annotated[Path, Option(help="A folder that is new or empty.")]
    heads: Heads = None
    tokenizer: TokenizerName = None
    revision: Revision = None


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """A flag of the recipe is None unless it was given: its default depends on the network, or on the resumed run."""

    files: Annotated[list[Path], Argument(help=TEXTS_HELP)]
    out: Annotated[Path, Option(help="A folder that is new or empty.")]
    column: Column = None
    chat_template: Annotated[
        str | None, Option(help="A Jinja file that lays out the examples.", show_default="the model's, or a plain one")
    ] = None
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, with its settings.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} It is fine-tuned.", show_default="a new GPT")] = None
    revision: Revision = None
    size: Annotated[str | None, Option(help="Of a new GPT: tiny, gpt2, gpt2-medium...", show_default="tiny")] = None
    bigram: Annotated[bool | None, Option("--bigram", help="Train the bigram baseline.")] = None
    layers: Annotated[int | None, Option(min=1, help="Of a new GPT.", show_default="the size's")] = None
    width: Annotated[int | None, Option(min=1, help="Of a new GPT.", show_default="the size's")] = None
    heads: Annotated[int | None, Option(min=1, help="Of a new GPT, or a --model that does not record them.")] = None
    tokenizer: Annotated[
        str | None,
        Option(help="characters, or a hub name, folder or file.", show_default="the model's; characters if tiny"),
    ] = None
    context: Annotated[
        int | None,
        Option(
            min=1,
            help="Tokens in a window or an example, and a new GPT's context.",
            show_default="128; 256 to tune; 1024 or the model's for examples",
        ),
    ] = None
    batch_size: Annotated[
        int | None, Option(min=1, help="Windows or examples in a step.", show_default="8; 4 to tune")
    ] = None
    steps: Annotated[int | None, Option(min=1, help="Updates of the weights.", show_default="600; 100 to tune")] = None
    learning_rate: Annotated[
        float | None, Option(min=0, help="At its peak.", show_default="0.4 / width; 0.0001 to tune")
    ] = None
    warmup: Annotated[int | None, Option(min=0, help="Steps up to the peak.", show_default="a tenth")] = None
    weight_decay: Annotated[float | None, Option(min=0, help="On matrices only.", show_default="0.1")] = None
    clip: Annotated[float | None, Option(min=0, help="The largest gradient norm; 0 is off.", show_default="1")] = None
    dropout: Annotated[
        float | None, Option(min=0, max=0.99, help="While training.", show_default="the model's; 0 if new")
    ] = None
    validation: Annotated[
        float | None, Option(min=0, max=0.9, help="The share held out at each file's end.", show_default="0.1")
    ] = None
    validation_batches: Annotated[
        int | None, Option(min=1, help="The most that one validation reads.", show_default="16")
    ] = None
    save_every: Annotated[
        int | None, Option(min=1, help="Steps between validations and saves.", show_default="a fifth, at most 500")
    ] = None
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"] | None,
        Option(help="auto is mixed precision on CUDA and fp32 on the CPU.", show_default="auto"),
    ] = None
    seed: Annotated[
        int | None, Option(min=0, max=2**32 - 1, help="For weights, batches and dropout.", show_default="0")
    ] = None
    device: Device = "auto"
    threads: Threads = None


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    workloads: Annotated[
        list[str] | None, Argument(help="solo, team, crowd, flood or long.", show_default="solo team long")
    ] = None
    url: Annotated[str | None, Option(help="Any OpenAI-style server.", show_default="starts one")] = None
    peer: Annotated[str | None, Option(help="A second server. Their rounds are interleaved.")] = None
    model: Annotated[str, Option(help="The model to start, and to name in requests.")] = "gpt2"
    api_key: Annotated[str | None, Option(help="Sent to --url, and never to the peer.")] = None
    text: Annotated[Path | None, Option(help="Prompts are cut from this file.", show_default="Python's manual")] = None
    column: Column = None
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 3
    seconds: Annotated[float, Option(min=0.01, help="A round starts requests for this long.")] = 5
    warmup: Annotated[
        float, Option(min=0, help="Seconds of load before the first round.", envvar="GPT2_BENCH_WARMUP")
    ] = 1
    processes: Annotated[int, Option(min=1, help="Client processes; use 4 beside a GPU.")] = 1
    greedy: Annotated[bool, Option("--greedy", help="In place of temperature 0.8 and top-p 0.95.")] = False
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False
