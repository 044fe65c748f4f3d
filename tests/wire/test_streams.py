import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.strategies import json_values, texts

from agentic_test.wire.bodies import StreamBody, parse_response_body
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.streams import MEDIA_TYPES

TYPES = {kind: media_type for media_type, kind in MEDIA_TYPES.items()}
names = st.from_regex(r"[a-z_.]{1,9}", fullmatch=True)


def exact(events):
    return json.dumps(events, sort_keys=True)


def events_of(kind):
    fields = {"data": json_values} | ({} if kind == "ndjson" else {"event": names})
    return st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=5)


@pytest.mark.parametrize("kind", TYPES)
@given(data=st.data())
@pytest.mark.slow
def test_any_chunking_gives_the_same_events(kind, data):
    events = data.draw(events_of(kind))
    wire = StreamBody(kind, events).to_bytes()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(wire)))))
    collector = ResponseCollector()
    collector.begin(200, {"content-type": TYPES[kind]})
    for start, end in zip([0, *cuts], [*cuts, len(wire)], strict=True):
        collector.feed(wire[start:end])
    collector.end("whole")
    assert exact(collector.response.body.value) == exact(events)


@pytest.mark.parametrize("kind", TYPES)
@given(data=st.data())
@pytest.mark.slow
def test_a_cut_stream_keeps_only_whole_events(kind, data):
    events = data.draw(events_of(kind))
    wire = StreamBody(kind, events).to_bytes()
    kept = parse_response_body(
        wire[: data.draw(st.integers(0, len(wire) - 1))], TYPES[kind], whole=False
    )
    assert len(kept.value) < len(events)
    assert exact(kept.value) == exact(events[: len(kept.value)])


@given(
    st.binary()
    | st.lists(st.sampled_from(["data:", "event: ", "\n", "\r", ":", "{}"]) | texts)
    .map("".join)
    .map(lambda text: text.encode(errors="replace")),
    st.sampled_from([*MEDIA_TYPES, "application/json", "text/plain"]),
)
def test_any_bytes_are_read_and_read_the_same_once_written_back(wire, content_type):
    body = parse_response_body(wire, content_type)
    assert parse_response_body(body.to_bytes(), content_type) == body


def test_a_number_that_no_float_holds_is_kept_as_it_was_sent():
    assert parse_response_body(b"[1e999]", "application/json").to_bytes() == b"[1e999]"


def test_every_spelling_of_an_event_is_read():
    wire = b"\xef\xbb\xbf: ping\r\rid: 7\r\nevent:a\r\ndata:[1,\r\ndata: 2]\r\n\r\ndata: [DONE]"
    assert parse_response_body(wire, "Text/Event-Stream; charset=utf-8").value == [
        {"id": "7", "event": "a", "data": [1, 2]},
        {"text": "[DONE]", "unterminated": True},
    ]
