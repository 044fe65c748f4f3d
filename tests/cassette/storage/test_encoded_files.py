"""Images and other files in requests: stored once, redacted, and short in messages."""

import base64
import random
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import command

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.cassette.interactions import Contents, FunctionCall, Invocation
from agentic_test.cassette.storage import file_format
from agentic_test.errors import CassetteFormatError
from agentic_test.wire.bodies import JsonBody

KEY = "sk-proj-" + "Zx81Qw7Lm2Pa9Rt4Vb6Nc3Kd5Hf0Gj1Ys8Ue2Io7"


def image(size, seed=0):
    return b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size)


def b64(data):
    return base64.b64encode(data).decode()


def openai(data, kind):
    part = {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{b64(data)}"}}
    return "/v1/chat/completions", "messages", "content", part


def responses(data, kind):
    part = {"type": "input_file", "filename": "a", "file_data": f"data:{kind};base64,{b64(data)}"}
    return "/v1/responses", "input", "content", part


def anthropic(data, kind):
    part = {"type": "document", "source": {"type": "base64", "media_type": kind, "data": b64(data)}}
    return "/v1/messages", "messages", "content", part


def bedrock(data, kind):
    part = {"document": {"format": "txt", "name": "a", "source": {"bytes": b64(data)}}}
    return "/model/m/converse", "messages", "content", part


def gemini(data, kind):
    part = {"inlineData": {"mimeType": kind, "data": base64.urlsafe_b64encode(data).decode()}}
    return "/v1beta/models/m:generateContent", "contents", "parts", part


FORMS = [openai, responses, anthropic, bedrock, gemini]


@pytest.fixture
def send(server):
    server.answer = lambda request: "A receipt."

    def send(form, data, kind="image/png", messages=1, model="m", key="none"):
        path, history, content, part = form(data, kind)
        body = {"model": model, history: [{"role": "user", content: [part]}] * messages}
        client.post(server.url + path, json=body, headers={"x-api-key": key}).raise_for_status()

    with httpx.Client() as client:
        yield send


def stored_files():
    """The one file of each request in the cassette, decoded."""
    for one in file_format.read(Path("a.json").read_bytes(), "a.json").interactions:
        text = max(repr(one.request.body.value).split("'"), key=len).rpartition(",")[2]
        yield base64.urlsafe_b64decode(text)


@pytest.mark.parametrize("size", [300, 30_000])
def test_an_image_is_stored_once_in_whatever_form_and_however_often(send, size):
    data = image(size)

    def talk():
        for form in FORMS:
            send(form, data), send(form, data, messages=2), send(form, data, 2 * "x/y", 3, "judge")

    with use_cassette("a.json", mode="record"):
        talk()
    text = Path("a.json").read_text().replace("-", "+").replace("_", "/")
    assert text.count(b64(data)) == 1
    assert set(stored_files()) == {data}
    with use_cassette("a.json", mode="replay"):
        talk()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_a_secret_in_an_attached_text_is_removed(send, form, encoding):
    data = f"Café settings\nkey: {KEY}\nend".encode(encoding)
    with use_cassette("a.json", mode="record"):
        send(form, data, "text/plain")
    (stored,) = stored_files()
    assert stored.decode(encoding) == "Café settings\nkey: [REDACTED]\nend"
    with use_cassette("a.json", mode="replay"):
        send(form, data, "text/plain")


def test_redact_applies_to_an_attached_text_and_not_to_an_image(send):
    with use_cassette("a.json", mode="record", redact=lambda text: text.replace("A", "*")):
        send(anthropic, b"The customer is called Ann Archer.", "text/plain")
        send(anthropic, image(3000)), send(openai, image(3000))
    assert list(stored_files()) == [b"The customer is called *nn *rcher.", *[image(3000)] * 2]


def test_a_secret_that_is_learned_later_is_removed_from_an_earlier_file(send):
    with use_cassette("a.json", mode="record"):
        send(bedrock, b"Please remember q8Zr41LmPw92xT for me.", "text/plain")
        send(bedrock, image(300), key="q8Zr41LmPw92xT")
    assert next(stored_files()) == b"Please remember [REDACTED] for me."


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("like_a_key", ["AIza" + "Sy0B" * 8 + "abc/", "AKIA" + "B7" * 8 + "/abc"])
def test_base64_that_looks_like_a_key_is_left_alone(send, form, like_a_key):
    data = image(1) + base64.b64decode("abc/" + like_a_key) + image(900)
    with use_cassette("a.json", mode="record"):
        send(form, data)
    assert list(stored_files()) == [data]


@pytest.mark.parametrize("form", [openai, gemini])
@pytest.mark.parametrize("start", ["", "a ", "abc "])
def test_a_file_replays_where_its_secret_is_not_known(send, monkeypatch, form, start):
    data = f"{start}Use q8Zr41LmPw92xT to sign in.".encode()
    monkeypatch.setenv("SHOP_API_KEY", "q8Zr41LmPw92xT")
    with use_cassette("a.json", mode="record"):
        send(form, data, "text/plain")
    assert b"[REDACTED]" in next(stored_files())
    monkeypatch.delenv("SHOP_API_KEY")
    with use_cassette("a.json", mode="replay"):
        send(form, data, "text/plain")
    with pytest.raises(CassetteMismatchError), use_cassette("a.json", mode="replay"):
        send(form, data.replace(b"sign in", b"log out"), "text/plain")


def test_a_key_in_a_field_for_base64_is_removed(server):
    server.answer = lambda request: "Yes."
    with use_cassette("a.json", mode="record"):
        part = {"type": "image", "source": {"data": f"keys/{KEY}abc"}}
        body = {"model": "m", "messages": [{"role": "user", "content": [part]}]}
        httpx.post(f"{server.url}/v1/messages", json=body)
    assert KEY not in Path("a.json").read_text()


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_image_is_explained_in_a_few_words(send, form):
    for name, seed in (("a.json", 0), ("b.json", 1)):
        with use_cassette(name, mode="record"):
            send(form, image(30_000, seed))
    with pytest.raises(CassetteMismatchError) as miss, use_cassette("a.json", mode="replay"):
        send(form, image(30_001, 1))
    shown = command("cassette", "show", "a.json").stdout
    difference = command("cassette", "diff", "a.json", "b.json").stdout
    assert "30,008 bytes" in str(miss.value) and "30,009 bytes" in str(miss.value)
    assert max(map(len, (str(miss.value), shown, difference))) < 1500


PAYLOADS = [b64(image(size)) for size in (150, 151, 152, 8000)]
PAYLOADS += [text.replace("+", "-").replace("/", "_") for text in PAYLOADS]
PAYLOADS += [PAYLOADS[0].replace("+", "-"), PAYLOADS[0].rstrip("="), "A" * 200, "word " * 2000]
TEXTS = st.builds(
    str.__add__,
    st.sampled_from(["", "data:a/b;base64,", "x "]),
    st.integers(0, len(PAYLOADS) - 1).map(lambda n: PAYLOADS[n]),
)
VALUES = st.recursive(
    TEXTS | st.just(1),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "data", "$same", "prefix"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def calls_with(values):
    return Contents([FunctionCall(Invocation("f", JsonBody(v)), None, False) for v in values])


@given(st.lists(st.dictionaries(st.sampled_from(["name", "a"]), VALUES), max_size=4))
def test_files_come_back_as_they_were(values):
    read = file_format.read(file_format.write(calls_with(values)).encode(), "a.json")
    assert [one.request.body.value for one in read.interactions] == values


@pytest.mark.parametrize(
    "old, new",
    ids=["gone", "prefix", "alphabet"],
    argvalues=[(PAYLOADS[0], "gone"), ('"data:a/b;base64,"', "1"), (': "url"', ': "other"')],
)
def test_a_damaged_reference_to_a_file_is_refused(old, new):
    text = file_format.write(
        calls_with([{"a": PAYLOADS[0]}, {"a": f"data:a/b;base64,{PAYLOADS[4]}"}])
    )
    assert old in text
    with pytest.raises(CassetteFormatError, match="exchange #1 is damaged"):
        file_format.read(text.replace(old, new).encode(), "a.json")
