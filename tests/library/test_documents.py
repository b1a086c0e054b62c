"""The one reader of texts: every format, however it was saved, gives the same records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model import Tokenizer, UserError, load_tokenizer
from model.data import json_rows
from model.data.documents import read_documents, stream_documents, tokenize_documents
from model.data.inputs import files_in, open_input
from model.data.records import lines_of, table_of, with_texts
from tests.checkpoints import tokenizer_kinds
from tests.vocabularies import characters_of

TEXTS = ['The miller said "go", then left.\nIt rained.', "Café prices; they\trose\u2028again.", "His ledger dried."]
ROWS = [{"id": number, "text": text, "label": "good"} for number, text in enumerate(TEXTS)]


def read_rows(path, column=None):
    for file in files_in(path):
        with open_input(file) as source:
            yield from table_of(source, column) or lines_of(source)


def read_records(path, column=None):
    return with_texts(read_rows(path, column), column)


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.JSONL": JSON_LINES.replace("\n", "\n\n  \n"),
    "strings.ndjson": "\n".join(map(json.dumps, TEXTS)),
    "lines.json": JSON_LINES,
    "lines with no suffix": JSON_LINES,
    "pretty lines.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=1),
    "array of strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1.0", "data": ROWS}),
    "lists.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "by key.json": json.dumps({f"row {row['id']}": row for row in ROWS}),
    "pandas.json": json.dumps({name: {row["id"]: row[name] for row in ROWS} for name in ROWS[0]}),
    "pandas split.json": json.dumps({"columns": TABLE[0], "index": [0, 1, 2], "data": TABLE[1:]}),
    "a.csv": as_csv(TABLE),
    "table with no suffix": as_csv(TABLE),
    "a.tsv": as_csv(TABLE, delimiter="\t"),
    "semicolons.csv": as_csv(TABLE, delimiter=";"),
    "declared.csv": "sep=|\n" + as_csv(TABLE, delimiter="|"),
    "all quoted.csv": as_csv(TABLE, quoting=csv.QUOTE_ALL),
    "one column.csv": as_csv([text] for text in ["text", *TEXTS]),
    "one column, saved with semicolons.csv": as_csv(([text] for text in ["Text", *TEXTS]), delimiter=";"),
    "one column with another name.csv": as_csv([text] for text in ["review", *TEXTS]),
    "titles.csv": "Reviews,,\nExported,2024-01-05,\n,,\n" + as_csv(TABLE) + ",,\n\n",
    "empty columns.csv": as_csv(["", *row, "", ""] for row in TABLE),
    "pandas.csv": as_csv([["", "text"], *enumerate(TEXTS)]),
    "joined.csv": as_csv(TABLE[:2]) + as_csv([TABLE[0], *TABLE[2:]]),
    "padded header.csv": as_csv([["ID", " Text ", "label"], *TABLE[1:]]),
    "only one with words.csv": as_csv([["stars", "Review body"], *enumerate(TEXTS)]),
    "only one with sentences.csv": as_csv([["id", "review", "label"], *TABLE[1:]]),
    "only one.jsonl": JSON_LINES.replace('"text"', '"content"'),
}


def read(tmp_path, name, data, column=None):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_documents(tmp_path / name, column))


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_table_gives_the_same_texts(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == TEXTS
    assert read(tmp_path, name, FILES[name].replace("\n", "\r\n").encode("utf-8-sig")) == TEXTS
    assert read(tmp_path, f"{name}.gz", gzip.compress(FILES[name].encode())) == TEXTS


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    ("data", "documents"),
    [
        (b"\xef\xbb\xbf[1] caf\xc3\xa9\r\n\r\nau, lait\r\n", ["[1] café\n\nau, lait\n"]),
        (JSON_LINES.encode(), TEXTS),
        (as_csv(TABLE).encode(), TEXTS),
        (as_parquet(ROWS), TEXTS),
    ],
    ids=["text", "json", "csv", "parquet"],
)
def test_a_file_or_standard_input_is_known_by_its_contents(data, documents, compress, tmp_path, monkeypatch):
    assert read(tmp_path, "data", compress(data)) == documents
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(compress(data))))
    assert list(read_documents(Path("-"))) == documents


@settings(max_examples=60)
@given(
    texts=st.lists(st.text(',;\t|"\n\\ a1é').map("Some{}words here".format), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    columns=st.sampled_from([["text"], ["id", "text"], ["text", "id", "label"]]),
)
def test_any_text_survives_any_delimiter(texts, delimiter, columns, tmp_path_factory):
    rows = [[text if name == "text" else 7 for name in columns] for text in texts]
    assert read(tmp_path_factory.mktemp("csv"), "a.csv", as_csv([columns, *rows], delimiter=delimiter)) == texts


def test_json_values_may_end_anywhere_in_a_chunk(tmp_path, monkeypatch):
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert read(tmp_path, "a.json", json.dumps([row | {"ok": False} for row in ROWS])) == TEXTS


def test_quotes_in_a_tsv_that_a_program_wrote_are_text(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\tid\n"Go," he said\t1\n"Never\t2\n') == ['"Go," he said', '"Never']


def test_spaces_after_the_delimiters(tmp_path):
    assert read(tmp_path, "a.csv", 'id, text\n1, "one, two"\n2, three\n') == ["one, two", "three"]


def test_a_value_that_spells_the_columns_name_is_not_the_header(tmp_path):
    assert (
        read(tmp_path, "a.csv", "kind,body\nimage,A cat on a mat.\ntext,Two more cats here.\n")[0] == "A cat on a mat."
    )


def test_records_keep_their_other_columns_and_lines(tmp_path):
    def records(name, text, column=None):
        (tmp_path / name).write_text(text)
        return [(record.text, record.row.line, record.row.fields) for record in read_records(tmp_path / name, column)]

    assert records("a.txt", " one\n\ntwo") == [(" one", 1, {"text": " one"}), ("two", 3, {"text": "two"})]
    assert records("a.csv", 'Title\nq,n\n"a\nb",1\n\n,2\n', "Q") == [
        ("a\nb", 3, {"q": "a\nb", "n": "1"}),
        ("", 6, {"q": "", "n": "2"}),
    ]
    assert records("a.json", '[\n{"text": "a"},\n\n{"text": null, "n": [1]}]') == [
        ("a", 2, {"text": "a"}),
        ("", 4, {"text": None, "n": [1]}),
    ]


def test_rows_need_no_text(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(chat))
    (tmp_path / "b.parquet").write_bytes(as_parquet([chat]))
    assert [row.fields for row in read_rows(tmp_path)] == [chat, chat]


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path):
    for name in ("b/2.txt", "b/1", "a.txt", "README.md", ".git/config", "dataset_info.json", "Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(read_documents(tmp_path)) == ["a.txt", "b/1", "b/2.txt"]


def test_a_txt_file_is_plain_text_unless_a_column_is_given(tmp_path):
    assert read(tmp_path, "a.txt", JSON_LINES) == [JSON_LINES]
    assert read(tmp_path, "a.txt", JSON_LINES, "text") == TEXTS
    assert read(tmp_path, "a.txt", FILES["a.tsv"], "label") == ["good"] * 3


PAIRS = "prompt,reply\nHow are you today?,I am very well.\n"


@pytest.mark.parametrize(
    ("name", "data", "column", "cause"),
    [
        ("a.jsonl", '"café"'.encode("cp1252"), None, "not UTF-8 .*caf"),
        ("a.txt", b"a" * 300_000 + b"\xe9!", None, "not UTF-8"),
        ("a.csv", "text".encode("utf-16"), None, "UTF-16"),
        ("a.jsonl", '"a"\n\n{"text": ', None, "Line 3 .* not JSON"),
        ("a.jsonl", '"a"\n{"text": "b\n"c"\n', None, "Line 2 .* not JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', None, "Line 2 .* no comma"),
        ("a.json", '[{"text": "a"},', None, "not JSON"),
        ("a.jsonl", '"a"\n{"body": "b"}', None, "Line 2 .* no 'text'"),
        ("a.jsonl", '{"text": ["a"]}', None, "Line 1 .* not text"),
        ("a.jsonl", "7", None, "Line 1 .* no text"),
        ("a.jsonl", '"a\\ud83d"', None, "Line 1 .* surrogate"),
        ("a.jsonl", '{"id": "abc", "messages": [{"content": "Hi"}]}', None, "no column called text"),
        ("a.csv", PAIRS, None, "one of 'prompt', 'reply' as `column`"),
        ("a.csv", "q,a\nhow are you today,fine thank you kindly\n", None, "one of 'q', 'a'"),
        ("a.csv", PAIRS, "answer", "no column 'answer': give one of 'prompt', 'reply'"),
        ("a.jsonl", '{"id": 1, "label": "good"}' * 3, None, "no column called text"),
        ("a.csv", "a,b\n1,2\n", None, "no column of text"),
        ("a.csv", "text,text\na,b\n", None, "several columns"),
        ("a.csv", as_csv(TABLE[1:]), None, "row of column names"),
        ("a.csv", "apple\npear\nplum\n", None, "row of column names"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n3,fine\n", None, "Line 3 .* more cells"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,fine\n', None, "Line 3 .* quote"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", None, "git lfs pull"),
        ("a.txt.gz", gzip.compress(b"abc" * 100)[:-9], None, "truncated"),
        ("a.parquet", as_parquet(ROWS)[:-9], None, "truncated"),
        ("a.parquet", "<html>", None, "not a Parquet file"),
        ("a.xlsx", b"PK\x03\x04", None, "workbook"),
        ("a.pdf", "%PDF-1.7", None, "PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_or_ambiguous_file_is_named_with_the_cause(name, data, column, cause, tmp_path):
    with pytest.raises(UserError, match=cause) as caught:
        read(tmp_path, name, data, column)
    assert name in str(caught.value)


def test_a_missing_file_and_a_missing_pyarrow(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="cannot be read"):
        list(read_documents(tmp_path / "absent"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read(tmp_path, "a.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("name", "start", "record", "end"),
    [("a.txt", "", "{}", ""), ("a.json", "[", '"{}",', '""]'), ("a.csv", "text\n", "{}\n", "")],
)
def test_memory_does_not_grow_with_the_file(name, start, record, end, tmp_path):
    (tmp_path / name).write_text(start + record.format("word " * 1000) * 4000 + end)
    tracemalloc.start()
    length = sum(len(part) for document in stream_documents(tmp_path / name) for part in document)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length == 20_000_000
    assert peak < length / 4


def test_a_line_break_stands_in_for_a_missing_end_of_text_token():
    assert tokenize_documents(["a", "b"], Tokenizer(characters_of("\nab"))).tolist() == [1, 0, 2]


def test_each_document_gets_the_start_tokens(tmp_path):
    tokenizer_kinds.wordpiece(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenize_documents(["go", "", "left"], tokenizer)) == "[CLS] go [SEP] [CLS] left"


def test_a_long_cell_is_read_and_the_csv_module_s_limit_is_left_alone(tmp_path):
    limit = csv.field_size_limit()
    long = "word " * limit
    (tmp_path / "a.csv").write_text(f"id,text\n1,{long}\n2,short\n")
    seen = [(text, csv.field_size_limit()) for text in read_documents(tmp_path / "a.csv")]
    assert seen == [(long, limit), ("short", limit)]
