"""From files of prompts and responses to conversations."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from model import UserError
from model.data.examples import Example
from model.training.texts import TrainingTexts

PAIRS = [("cat", "tac"), ("two, and\n\n“two”", "4")]


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(name.title() for name in records[0])
    for record in records:
        writer.writerow(json.dumps(value) if isinstance(value, list) else value for value in record.values())
    return text.getvalue().encode()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


KINDS = {
    "completion": lambda prompt, response: {"prompt": prompt, "completion": response},
    "alpaca": lambda prompt, response: {"instruction": prompt, "input": "", "output": response, "text": "all of it"},
    "dolly": lambda prompt, response: {"instruction": prompt, "context": "", "response": response, "category": "qa"},
    "messages": lambda prompt, response: {"messages": chat(prompt, response)},
    "trl": lambda prompt, response: {"prompt": chat(prompt), "completion": chat(prompt, response)[1:]},
    "sharegpt": lambda prompt, response: {
        "conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": response}]
    },
}
FORMATS = {
    "a.jsonl": as_lines,
    "a.json": lambda records: json.dumps(records, indent=2).encode(),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}).encode(),
    "a.csv": as_table,
    "titled.csv": lambda records: b"My examples\n\n" + as_table(records, ";"),
    "a.tsv.gz": lambda records: gzip.compress(as_table(records, "\t")),
    "a.parquet": as_parquet,
    "unnamed-lines": as_lines,
    "unnamed-table": as_table,
}


def read(folder, *contents, name="a.jsonl"):
    paths = [folder / f"{number}{name}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else as_lines(content))
    with TrainingTexts(paths, None, folder) as texts:
        assert texts.has_examples
        return [example for _, _, examples in texts.examples() for example in examples]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_record_in_every_format(kind, name, tmp_path):
    content = FORMATS[name]([KINDS[kind](*pair) for pair in PAIRS])
    assert read(tmp_path, content, name=name) == [Example(chat(*pair), [1]) for pair in PAIRS]


def test_kinds_of_example_can_be_mixed(tmp_path):
    records = [make("a", "b") for make in KINDS.values()]
    assert read(tmp_path, records, records[:1]) == [Example(chat("a", "b"), [1])] * (len(KINDS) + 1)


def test_a_file_may_be_one_conversation(tmp_path):
    content = json.dumps({"messages": chat("a", "b", "c", "d")}, indent=2).encode()
    assert read(tmp_path, content, name="a.json") == [Example(chat("a", "b", "c", "d"), [1, 3])]


def test_the_other_fields_of_a_record(tmp_path):
    alpaca = {"system": "Be brief.", "instruction": "Add.", "input": "2 + 2", "output": 4}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    weighted = chat(parts, "wrong", "no", "right", "thanks")
    weighted[1]["weight"] = 0
    assert read(tmp_path, [alpaca, {"messages": weighted}]) == [
        Example([{"role": "system", "content": "Be brief."}, *chat("Add.\n\n2 + 2", "4")], [2]),
        Example(chat("a\nb", "wrong", "no", "right", "thanks"), [3]),
    ]


def test_records_with_no_response_are_counted_and_left_out(tmp_path, caplog):
    unanswered = [{"prompt": "a"}, {"prompt": "a", "completion": " "}, {"messages": chat("a")}, {"messages": []}]
    assert read(tmp_path, [*unanswered, {"prompt": "a", "completion": "b"}]) == [Example(chat("a", "b"), [1])]
    assert "no response: 4 of 5" in caplog.text
    with pytest.raises(UserError, match=r"No record of .* has a response"):
        read(tmp_path, unanswered)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "no messages, prompt or instruction"),
        ({"prompt": "a", "completion": {"b": 1}}, "not text"),
        ({"prompt": "a", "completion": "\ud83d"}, "surrogate"),
        ({"messages": "[{'role': 'user'}]"}, "not JSON"),
        ({"messages": ["a", "b"]}, "write them as"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "role 'bot'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool"),
    ],
)
def test_a_bad_record_is_named(record, cause, tmp_path):
    with pytest.raises(UserError, match=f"Line 2 of .*{cause}"):
        read(tmp_path, [{"prompt": "a", "completion": "b"}, record])


def test_examples_do_not_mix_with_other_text(tmp_path):
    with pytest.raises(UserError, match=r"1a\.jsonl holds prompts with responses, and .*0a\.jsonl holds other text"):
        read(tmp_path, [{"text": "a"}], [{"prompt": "a", "completion": "b"}])


@pytest.mark.parametrize(
    ("record", "column"),
    [(KINDS["alpaca"]("a", "b"), "text"), ({"messages": "all of it"}, None), ({"prompt": "all of it"}, None)],
)
def test_a_chosen_column_and_a_lone_one_are_text(record, column, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(as_lines([record]))
    with TrainingTexts([tmp_path / "a.jsonl"], column, tmp_path) as texts:
        assert ["".join(document) for documents in texts.inputs() for document in documents] == ["all of it"]
        assert not texts.has_examples
