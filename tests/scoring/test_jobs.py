"""The `score` and `batch` commands. They run in this process, unless a test has to stop one."""

import csv
import fcntl
import gzip
import json
import os
import pty
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from app.cli import cli
from model import LLM
from model.checkpoints import save_folder
from tests.scoring.small import TOKENIZER, small_network

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save_folder(small_network(), TOKENIZER.vocabulary, folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, status=0, input=None):
        done = CliRunner().invoke(cli, [command, "--model", str(folder), *arguments], input, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def read_table(name, **dialect):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file, **dialect))


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_score_keeps_the_other_columns(run, llm):
    Path("in.csv").write_text("id;sentence;before;logprob\n7;the cat.;see;-1.5\n8;dog;;\n9;;see;\n")
    done = run(
        "score", "in.csv", "--column=sentence", "--context-column=before", "--separator= ", "--detail=words", status=3
    )
    first, second, third = map(json.loads, done.stdout.splitlines())
    kept = {"id": "7", "sentence": "the cat.", "before": "see", "input_logprob": "-1.5"}
    assert first == kept | as_json(llm.score("the cat.", "see ", "words"))
    assert second["logprob"] == llm.score("dog").logprob
    assert (third["id"], third["error"]) == ("9", "Line 4 has no 'sentence'.")
    assert done.stderr == "3 records, 1 error.\n"


def test_a_table_has_a_row_for_each_word_and_no_formula(run, llm):
    write_lines("in.jsonl", [{"text": "a cat", "note": "=1+1"}, {"text": "dog", "note": "-2.5", "@late": ["x"]}])
    run("score", "in.jsonl", "--detail=words", "--out=out.tsv")
    rows = read_table("out.tsv", delimiter="\t")
    assert [list(row.values())[:6] for row in rows] == [
        ["'=1+1", "", "1", "a", "0", "1"],
        ["'=1+1", "", "1", "cat", "2", "5"],
        ["-2.5", '["x"]', "2", "dog", "0", "3"],
    ]
    assert list(rows[0]) == ["note", "'@late", "record", "word", "start", "end", "logprob", "error"]
    assert float(rows[2]["logprob"]) == llm.score("dog", detail="words").words[0].logprob


def test_a_terminal_gets_a_table_that_cannot_control_it(folder, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"id": "\x1b]0;title\x07[red]", "text": "a cat"}])
    ours, theirs = pty.openpty()
    arguments = ["score", tmp_path / "in.jsonl", "--model", folder]
    subprocess.run(
        [sys.executable, ROOT / "gpt2_server.py", *arguments],
        stdout=theirs,
        env=os.environ | {"TERM": "dumb"},
        check=True,
    )
    os.close(theirs)
    heading, row = os.read(ours, 10_000).decode().splitlines()
    os.close(ours)
    assert heading.split() == ["id", "text", "logprob", "token_count", "perplexity"]
    assert row.split()[:3] == [r"\x1b]0;title\x07[red]", "a", "cat"]


def test_a_bad_record_gets_an_error_and_stops_nothing(run, llm):
    lines = [b'{"text": "cut o', b'{"text": "a"}', b"5", b'{"id": 1}', b'{"text": 2}', b'{"text": "caf\xe9"}']
    Path("in.jsonl.gz").write_bytes(gzip.compress(b"\n".join([*lines, b'{"text": "A"}', b'{"text":', b'"b"}', b"{"])))
    done = run("score", "in.jsonl.gz", "--out=out.jsonl", status=3)
    assert done.stderr == "9 records in out.jsonl, 7 errors.\n"
    records = read_lines("out.jsonl")
    causes = ["Line 1 is not JSON", None, "Line 3 has no text", "Line 4 has no 'text'", "not int", "not UTF-8", "'A'"]
    for record, cause in zip(records, [*causes, None, "Line 10 is not JSON"], strict=True):
        assert cause in record["error"] if cause else record["logprob"] == llm.score(record["text"]).logprob
    assert records[3]["id"] == 1
    assert run("score", "in.jsonl.gz", "--out=out.jsonl", status=3).stderr == done.stderr

    run("score", "-", "--out=out.csv", input="id,text\n1,a,b\n2,c\n", status=3)
    assert [(row["id"], "more cells" in row["error"]) for row in read_table("out.csv")] == [("1", True), ("2", False)]


def test_batch_takes_bodies_with_the_flags_as_defaults(run, llm, caplog):
    bodies = [
        {"prompt": "a long one", "max_new_tokens": 20, "ignore_eos": True, "id": 1},
        {"prompt": [1, 2], "temperature": 0, "logprobs": 1, "stream": False},
        {"prompt": "ab", "n": 2, "seed": 9, "temprature": 2},
        {"prompt": "ab", "top_p": 2},
        {"prompt": "ab", "guidance_scale": 3},
    ]
    write_lines("in.jsonl", bodies)
    run("batch", "in.jsonl", "--out=out.jsonl", "--max-tokens=3", "--seed=1", status=3)
    first, second, third, *refused = read_lines("out.jsonl")
    assert first == bodies[0] | as_json(llm.generate("a long one", max_tokens=20, ignore_eos=True, seed=1))
    assert second["logprobs"] == as_json(llm.generate([1, 2], max_tokens=3, temperature=0, logprobs=1).logprobs)
    assert third["choices"] == as_json(llm.generate("ab", max_tokens=3, n=2, seed=9).choices)
    assert [record["error"].split()[0] for record in refused] == ["`top_p`", "`guidance_scale`"]
    assert "Did you mean 'temperature'" in caplog.text


def test_a_constraint_that_fails_in_the_engine_stops_nothing(run):
    stuck = {"prompt": "ab", "regex": "aZ", "n": 2}  # the vocabulary has no Z
    write_lines("in.jsonl", [stuck, {"prompt": "ab", "choice": ["yes"]}])
    run("batch", "in.jsonl", "--out=out.jsonl", status=3)
    failed, chosen = read_lines("out.jsonl")
    assert "cannot be followed" in failed["error"]
    assert chosen["text"] == "yes"


@pytest.mark.parametrize(
    ("name", "contents", "kept"),
    [
        ("in.txt", "one\n\ntwo\n", "prompt"),
        ("in.csv", "prompt\none\ntwo\n", "prompt"),
        ("in.csv", "Prompt,Max Tokens,top_p\none,5,1.0\ntwo,5,\n", "Prompt"),
        ("in.csv", "text,temperature\none,hot\ntwo,cold\n", "input_text"),  # no `prompt`, so these are no options
    ],
)
def test_batch_reads_prompts_from_lines_and_tables(run, llm, name, contents, kept):
    Path(name).write_text(contents)
    run("batch", name, "--out=out.csv", "--max-tokens=1" if "Max Tokens" in contents else "--max-tokens=5", "--seed=2")
    expected = [(prompt, llm.generate(prompt, max_tokens=5, seed=2).text) for prompt in ("one", "two")]
    assert [(row[kept], row["text"]) for row in read_table("out.csv")] == expected


# Each runs before the command, in its process.
KILLED = """
import os, signal
from app.jobs.output import OutputFile
write = OutputFile.write
def write_until_killed(self, data, **counts):
    if self.progress.records == 50:
        self.save()
    if self.progress.records == 70:
        write(self, data[:9])
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, data, **counts)
OutputFile.write = write_until_killed
"""
DISK_FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5001, 5001))"


@pytest.mark.parametrize(
    ("command", "out", "accident", "status"),
    [
        (["batch", "--seed=3", "--max-tokens=8"], "out.jsonl", KILLED, -signal.SIGKILL),
        (["score"], "out.csv", DISK_FULL, 1),
    ],
    ids=["killed", "disk full"],
)
def test_a_job_that_was_stopped_goes_on_to_the_same_bytes(run, folder, command, out, accident, status):
    texts = ["ab" * (number % 9) + "!?"[number % 7 == 0] for number in range(280)]  # "?" is not in the vocabulary
    write_lines("in.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)])
    run(*command, "in.jsonl", f"--out=whole/{out}", status=3)
    whole = Path("whole", out).read_bytes()

    script = f"{accident}\nimport app.cli; app.cli.main()"
    arguments = [sys.executable, "-B", "-c", script, *command, "in.jsonl", "--model", folder, "--out", out]
    stopped = subprocess.run(arguments, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert stopped.returncode == status, stopped.stderr
    assert not Path(out).read_bytes().endswith(b"\n")

    resumed = run(*command, Path("in.jsonl").absolute().as_posix(), f"--out={out}", "--max-batch=7", status=3)
    assert resumed.stderr.startswith("Going on after record")
    assert resumed.stderr.endswith(f"280 records in {out}, 40 errors.\n")
    assert Path(out).read_bytes() == whole


def test_no_other_output_is_overwritten_or_added_to(run, tmp_path):
    def refusal(*arguments, command="score", out="out.jsonl"):
        before = Path(out).read_bytes()
        message = run(command, *arguments, f"--out={out}", status=1).output
        assert Path(out).read_bytes() == before
        return message

    write_lines("in.jsonl", [{"text": "a cat"}])
    write_lines("other.jsonl", [{"text": "a dog"}])
    save_folder(small_network(seed=1), TOKENIZER.vocabulary, tmp_path / "retrained")
    run("score", "in.jsonl", "--out=out.jsonl")
    assert "another input" in refusal("other.jsonl")
    assert "another model" in refusal("in.jsonl", "--model=retrained")
    assert "other settings" in refusal("in.jsonl", "--detail=words")
    assert "other settings" in refusal("in.jsonl", command="batch")
    assert "already there" in refusal("in.jsonl", out="in.jsonl")
    assert "part of the input" in refusal(".")
    with Path("out.jsonl").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another job" in refusal("in.jsonl")
        file.write("a note of my own\n")
    assert "has been changed" in refusal("in.jsonl")
    Path("out.jsonl").unlink()
    run("score", "other.jsonl", "--out=out.jsonl")
    assert read_lines("out.jsonl")[0]["text"] == "a dog"


@pytest.mark.parametrize("command", [["score"], ["batch", "--max-tokens=1"]])
def test_memory_does_not_grow_with_the_input(run, command):
    def peak(records):
        write_lines("in.jsonl", [{"text": "abcdefghijklmnop", "note": "x" * 10_000}] * records)
        tracemalloc.start()
        try:
            run(*command, "in.jsonl", f"--out={records}.jsonl", "--max-batch=16")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1200) < peak(400) + 2e6  # the further records come to 8 MB
