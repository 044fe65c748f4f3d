import difflib
import errno
import json
import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CHAT, body, post, say, user
from support.strategies import json_values, texts

from agentic_test import CassetteError, CassetteFormatError, load_trace, use_cassette
from agentic_test.cassette.interactions import (
    Contents,
    Durations,
    HttpExchange,
    Invocation,
    RecordedRequest,
    ToolRun,
)
from agentic_test.cassette.storage import cassette_file, file_format, references, writing
from agentic_test.cassette.storage.parsed_files import ParsedFile
from agentic_test.wire.bodies import JsonBody, StreamBody, parse_response_body
from agentic_test.wire.jsontext import to_bytes
from agentic_test.wire.messages import Response


def prose(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


def converse(server, path, questions, answers):
    remaining = iter(answers)
    server.answer = lambda _: next(remaining)
    tools = [{"type": "function", "function": {"name": "t", "description": prose("tool", 500)}}]
    history = []
    with use_cassette(path, mode="record"):
        for question in questions:
            history.append(user(question))
            history.append({"role": "assistant", "content": say(server, *history, tools=tools)})
    return path.read_text()


@pytest.mark.parametrize(("asked", "answered"), [(1000, 1000), (20, 1980), (1980, 20)])
@pytest.mark.slow
def test_a_hundred_steps_take_at_most_twice_their_text(asked, answered, server, path):
    questions = [prose(n, asked) for n in range(100)]
    text = converse(server, path, questions, [prose(-n - 0.5, answered) for n in range(100)])
    assert len(text) < 2 * 100 * (asked + answered)
    assert len(load_trace(path).calls[-1].messages) == 199


def test_one_changed_answer_changes_one_line(server, path):
    questions, answers = [f"Question {n}" for n in range(9)], [f"Answer {n}" for n in range(9)]
    before = converse(server, path, questions, answers)
    answers[4] = "Answer X"
    after = converse(server, path, questions, answers)
    diff = difflib.ndiff(before.splitlines(), after.splitlines())
    removed, added = (line for line in diff if line[0] in "+-")
    assert "Answer 4" in removed and "Answer X" in added


@pytest.mark.slow
def test_an_image_sent_on_every_step_is_stored_once(server, path):
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{prose(1, 2 * 10**7)}"},
    }
    with use_cassette(path):
        for step in range(10):
            say(server, user([image, {"type": "text", "text": f"Look {step}"}]))
    assert path.stat().st_size < 2.002 * 10**7


def test_a_stream_is_one_event_a_line(server, path):
    with use_cassette(path):
        sent = post(server, body("one two three", stream=True)).text.count("data: {")
    assert (
        sum(line.strip().startswith('{"data": {') for line in path.read_text().splitlines()) == sent
    )


events = st.fixed_dictionaries({"data": json_values}) | st.sampled_from(
    [
        {"text": "[DONE]"},
        {"data": {}},
        {"id": "7", "data": {}},
        {"data": {}, "id": "7"},
        {"event": "a", "data": {}},
        {"data": {}, "event": "a"},
    ]
)
events |= st.builds(
    lambda name, data: {"event": name, "data": data}, st.sampled_from(["a.b", 'é"']), json_values
)


like_openai = st.lists(st.fixed_dictionaries({"data": json_values})).map(
    lambda some: [*some, {"text": "[DONE]"}]
)


@given(st.lists(st.lists(events, max_size=4) | like_openai, max_size=3))
@pytest.mark.slow
def test_streams_replay_the_same_from_their_lines_as_from_any_layout(streams):
    question = RecordedRequest("openai-chat", "POST", CHAT, JsonBody({"sse": [{"data": "x" * 99}]}))
    exchanges = [
        HttpExchange(question, Response(200, {}, StreamBody("sse", some))) for some in streams
    ]
    data = writing.write(Contents(exchanges)).encode(errors="backslashreplace")
    for layout in (data, json.dumps(json.loads(data), indent=1).encode()):
        bodies = [exchange.response.body for exchange in file_format.read(layout, "f").exchanges]
        assert [list(body.value) for body in bodies] == streams
        assert [
            parse_response_body(body.to_bytes(), "text/event-stream").value for body in bodies
        ] == streams


def test_a_damaged_event_is_found_on_opening(server, path):
    with use_cassette(path):
        post(server, body("a", stream=True))
    path.write_text(path.read_text().replace('"content":" a"', '"content"" a"'))
    with pytest.raises(CassetteFormatError, match="not valid JSON"):
        load_trace(path)


@st.composite
def related_exchanges(draw):
    """Requests and answers that share parts, as a conversation's do."""
    pool = draw(st.lists(json_values | st.dictionaries(texts, json_values), min_size=1, max_size=5))
    part = st.sampled_from(pool)
    value = part | st.dictionaries(texts, part | st.lists(part, max_size=5), max_size=3)
    return [
        HttpExchange(
            RecordedRequest("openai-chat", "POST", CHAT, JsonBody(request)),
            Response(200, {}, JsonBody(answer)),
        )
        for request, answer in draw(st.lists(st.tuples(value, value), max_size=5))
    ]


@given(related_exchanges())
@pytest.mark.slow
def test_any_json_survives_the_file_unchanged(exchanges):
    def exact(some):
        return json.dumps([(e.request.body.value, e.response.body.value) for e in some])

    data = writing.write(Contents(exchanges)).encode(errors="backslashreplace")
    assert exact(file_format.read(data, "f").exchanges) == exact(exchanges)


@given(
    related_exchanges(),
    json_values,
    st.lists(st.tuples(st.integers(0, 6), json_values, st.booleans()), max_size=4),
)
@pytest.mark.slow
def test_a_file_that_grows_is_as_one_that_is_written_at_once(exchanges, result, versions):
    file = ParsedFile()
    tool = ToolRun(Invocation("find", JsonBody({}), "TOOL"), "returned", result)
    for length, fact, is_take in versions:
        contents = Contents(
            [*exchanges[:1], tool, *exchanges[1:]][:length],
            facts={"kind": {"a": fact, str(length): [1]}},
            durations=Durations(2.5, 1.5) if is_take else None,
        )
        data = file.lay_out(contents)
        assert data == to_bytes(writing.write(contents))
        kept, parsed = file.parse(data, "f"), file_format.read(data, "f")
        assert writing.write(kept) == writing.write(parsed)


@pytest.fixture
def recorded(server, path):
    converse(server, path, ["Où?", "Quand?"], ["Ici même.", "Demain."])
    return path.read_bytes()


def replace(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "line_with", "cause"),
    [
        (lambda data: b"", b"", "is empty"),
        (lambda data: data[: data.index(b"\n  },\n") + 6], None, "truncated"),
        (lambda data: data[: data.index(b"\xb9")], None, "truncated"),
        (lambda data: data[:-3], None, "truncated"),
        (replace(b'   "response"', b'<<<<<<< HEAD\n   "response"'), b"<<<<", "merge conflict"),
        (replace(b'"version": 3', b'"version": 4'), b'"version"', "newer"),
        (replace(b'"status": 200,', b'"status": 200'), b'"headers"', "not valid JSON"),
        (replace(b'"status"', b'"state"'), b"  {", 'unknown key "state"'),
        (lambda data: data[:-3] + b",}", None, "not valid JSON"),
        (replace(b'"POST"', b'"post"'), b"  {", "not an HTTP method"),
        (lambda data: b'{"a": 1}', b"", "not an agentic-test cassette"),
        (lambda data: b"[" * 10**5, b"", "nested too deeply"),
    ],
)
def test_a_damaged_file_is_named_with_line_and_cause(
    damage, line_with, cause, recorded, server, path
):
    path.write_bytes(data := damage(recorded))
    lines = data.splitlines() or [b""]
    line = len(lines)
    if line_with is not None:
        line = next(n for n, text in enumerate(lines, 1) if line_with in text)
    for mode in ("auto", "replay", "update"):
        with pytest.raises(CassetteFormatError, match=f"cassette.json, line {line}: .*{cause}"):  # noqa: SIM117
            with use_cassette(path, mode=mode):
                pass
    assert path.read_bytes() == data
    converse(server, path, ["a"], ["b"])
    assert load_trace(path).answer == "b"


def test_a_removed_exchange_is_noticed(recorded, path):
    top = json.loads(recorded)
    del top["exchanges"][0]
    path.write_text(json.dumps(top))
    with pytest.raises(CassetteFormatError, match=r"leads nowhere.*AGENTIC_MODE=update"):
        load_trace(path)


@given(related_exchanges(), st.randoms())
@pytest.mark.slow
def test_exchanges_may_stand_in_any_order(exchanges, shuffler):
    top = json.loads(writing.write(Contents(exchanges)))
    order = list(range(len(exchanges)))
    shuffler.shuffle(order)
    top["exchanges"] = [top["exchanges"][number] for number in order]
    read = file_format.read(json.dumps(top).encode(), "f").exchanges
    assert [one.request for one in read] == [exchanges[number].request for number in order]


def test_references_that_lead_in_a_circle_are_damage(recorded, path):
    top = json.loads(recorded)
    first, second = top["exchanges"]
    first["request"]["json"]["tools"] = [
        {"$items": f"{second['id']}/request/json/tools", "from": 0, "to": 1}
    ]
    path.write_text(json.dumps(top))
    with pytest.raises(CassetteFormatError, match="leads nowhere"):
        load_trace(path)


def conversation(name, size):
    history, exchanges = [{"role": "system", "content": prose("prompt", size)}], []
    for step in range(2):
        history = [*history, user(f"{name} {step}")]
        answer = {"role": "assistant", "content": f"About {name} {step}"}
        request = RecordedRequest("openai-chat", "POST", CHAT, JsonBody(body(*history)))
        exchanges.append(HttpExchange(request, Response(200, {}, JsonBody({"message": answer}))))
        history = [*history, answer]
    return exchanges


@given(st.sampled_from([300, 12_000]), *[st.sets(st.sampled_from("abcdefgh"))] * 3)
@pytest.mark.slow
def test_a_clean_merge_of_a_file_that_tests_share_has_both_sides_changes(
    tmp_path, size, base, ours, theirs
):
    for side, names in {"base": base, "ours": ours, "theirs": theirs}.items():
        exchanges = [one for name in sorted(names) for one in conversation(name, size)]
        (tmp_path / side).write_text(writing.write(Contents(exchanges)))
    if subprocess.run(["git", "merge-file", "ours", "base", "theirs"], cwd=tmp_path).returncode:
        return
    merged = file_format.read((tmp_path / "ours").read_bytes(), "ours").exchanges
    pairs = [(one.request, one.response) for one in merged]
    for name in (ours & theirs) | ((ours | theirs) - base):
        assert all((one.request, one.response) in pairs for one in conversation(name, size))


def test_update_mends_a_merge_that_extends_what_the_other_side_has_replaced(server, path):
    def talk(file, mode, *conversations):
        with use_cassette(file, mode=mode):
            for turns in conversations:
                history = []
                for turn in turns:
                    history.append(user(turn))
                    history.append({"role": "assistant", "content": say(server, *history)})

    others = ["unrelated", "and more"]
    for side, turns in {"base": ["old"], path: ["new"], "theirs": ["old", "next", "last"]}.items():
        talk(side, "record", others, turns)
    subprocess.run(["git", "merge-file", path, "base", "theirs"], check=True)
    merged, paid = path.read_bytes(), len(server.requests)
    for mode in ("auto", "replay"):
        with pytest.raises(CassetteFormatError, match=r"exchange #3.*leads nowhere"):
            talk(path, mode, others)
    assert path.read_bytes() == merged
    for mode in ("update", "replay"):
        talk(path, mode, others, ["new", "next", "last"])
    assert len(server.requests) == paid + 2


@given(st.data())
def test_any_damage_is_a_format_error_or_harmless(data):
    question = RecordedRequest(
        "openai-chat", "POST", CHAT, JsonBody(body("a" * 300, tools=[{"a": 1}]))
    )
    stream = Response(200, {"a": "b"}, StreamBody("sse", [{"event": "a", "data": {}}]))
    top = json.loads(writing.write(Contents([HttpExchange(question, stream)] * 2)))
    holder = top
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(json_values)
    try:
        contents = file_format.read(json.dumps(top).encode(), "f")
    except CassetteFormatError as error:
        assert str(error).startswith("f, line 1: ")
    else:
        for exchange in contents.exchanges:
            assert isinstance(exchange.response.body.to_bytes(), bytes)


@pytest.mark.parametrize(("item", "says"), [({}, "list items"), ({"a": "x" * 10**6}, "bytes")])
def test_references_that_multiply_and_huge_files_are_refused(item, says, path, monkeypatch):
    monkeypatch.setattr(references, "MAX_ITEMS", 10**5)

    def exchange(messages):
        request = {"dialect": "openai-chat", "method": "POST", "url": CHAT, "json": {"m": messages}}
        return {"request": request, "response": {"status": 200, "headers": {}}}

    runs = [{"$items": "-1/request/json/m", "from": 0, "to": 2**n} for n in range(60)]
    exchanges = [exchange([item]), *(exchange([run, run]) for run in runs)]
    path.write_text(
        json.dumps({"format": file_format.FORMAT, "version": 1, "exchanges": exchanges})
    )
    with pytest.raises(CassetteFormatError, match=says):
        load_trace(path)
    monkeypatch.setattr(cassette_file, "MAX_FILE_SIZE", 100)
    with pytest.raises(CassetteFormatError, match="over the limit"):
        load_trace(path)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data), sort_keys=True, indent=4).encode(),
    ],
)
def test_a_file_as_editors_save_it_just_works(resave, recorded, path):
    path.write_bytes(resave(recorded))
    assert [m.text for m in load_trace(path).calls[1].messages] == ["Où?", "Ici même.", "Quand?"]


def test_a_full_disk_is_a_clear_error_and_leaves_the_old_file(recorded, server, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CassetteError, match=r"Cannot save the cassette cassette\.json: No space"):
        converse(server, path, ["a"], ["b"])
    assert [file.read_bytes() for file in path.parent.iterdir()] == [recorded]


def test_two_blocks_of_one_run_share_their_cassette(server, path):
    with use_cassette(path):
        say(server, "outer")
        with use_cassette(path):
            say(server, "inner")
    assert [call.text for call in load_trace(path).calls] == ["You said: inner", "You said: outer"]
