import pytest

from model import Tokenizer, UserError
from model.data.documents import read_documents, tokenize_documents
from model.tokenizers.tokenizer import Vocabulary


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", "café\n\nau lait\n", ["café\n\nau lait\n"]),
        ("a.JSONL", '{"text": "a\u2028b", "id": 1}\n\n  \n"c\\nd"\n\n', ["a\u2028b", "c\nd"]),
    ],
)
def test_however_a_file_was_saved(tmp_path, name, text, documents, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        ('"café"'.encode("cp1252"), "not UTF-8"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        ('"a"'.encode("utf-16-le"), "UTF-16"),
        (b'"a"\n\n{"text": ', "Line 3 .* not JSON"),
        (b'{"body": "a"}', "Line 1 .* no text"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=cause) as caught:
        read_documents(tmp_path / "bad.jsonl")
    assert "bad.jsonl" in str(caught.value)


def test_a_line_break_stands_in_for_a_missing_end_of_text_token():
    assert tokenize_documents(["a", "b"], Tokenizer(Vocabulary.of_text("\nab"))).tolist() == [1, 0, 2]
