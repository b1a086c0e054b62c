"""Streamed text, against decoding the bytes whole."""

from hypothesis import given, settings
from hypothesis import strategies as st

from model.engine.detokenize import Detokenizer

ALPHABET = "ab\0京🌍\ufffd"
fragments = st.sampled_from([b"a", b"b", b"\0", b"\xff", b"\xe4", b"\xba", b"\xac", *(c.encode() for c in "京🌍")])
pieces = st.lists(st.lists(fragments, max_size=3).map(b"".join), min_size=1, max_size=12)
stops = st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=4, unique=True).map(sorted)


@settings(max_examples=1000)
@given(pieces, stops, st.booleans())
def test_chunks_join_to_the_whole_text_up_to_the_first_stop(pieces, stops, keep):
    stream = Detokenizer(stops, keep)
    sent = ""
    fed = b""
    for count, piece in enumerate(pieces, 1):
        sent = sent + stream.feed(piece, last=count == len(pieces))
        fed = fed + piece
        if stream.stopped:
            break
    whole = fed.decode(errors="replace")
    if not stream.stopped:
        assert sent == whole
        assert not any(stop in whole for stop in stops)
        return
    assert whole.startswith(sent)
    assert any(sent.endswith(stop) if keep else whole.startswith(stop, len(sent)) for stop in stops)
    assert keep or not any(stop in sent for stop in stops)
    before = fed[: len(fed) - len(piece)].decode(errors="replace").removesuffix("\ufffd")
    assert not any(stop in before for stop in stops)


def test_only_what_may_begin_a_stop_is_held_back():
    stream = Detokenizer(["day, Sat"], keep_stop=False)
    assert [stream.feed(piece) for piece in (b" Thursday", b",", b" Fri", b"d")] == [" Thurs", "", "day, Fri", ""]
