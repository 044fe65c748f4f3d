"""Images and other files in requests: stored once, redacted, and short in messages."""

import base64
import random
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import command

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.cassette.interactions import Contents, Durations, FunctionCall, Invocation
from agentic_test.cassette.storage import file_format, writing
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


def write_as_take(name):
    read = file_format.read(Path(name).read_bytes(), name)
    Path(name).write_text(writing.write(Contents(read.interactions, durations=Durations(1, 1))))


def stored_files():
    """The one file of each request in the cassette, decoded."""
    for one in file_format.read(Path("a.json").read_bytes(), "a.json").interactions:
        text = max(repr(one.request.body.value).split("'"), key=len).rpartition(",")[2]
        yield base64.urlsafe_b64decode(text)


@pytest.mark.parametrize("size", [300, 30_000])
def test_a_take_stores_an_image_once_in_whatever_form_and_however_often(send, size):
    data = image(size)

    def talk():
        for form in FORMS:
            send(form, data), send(form, data, messages=2), send(form, data, 2 * "x/y", 3, "judge")

    with use_cassette("a.json", mode="record"):
        talk()
    write_as_take("a.json")
    text = Path("a.json").read_text().replace("-", "+").replace("_", "/")
    assert text.count(b64(data)) == 1
    assert set(stored_files()) == {data}
    with use_cassette("a.json", mode="replay"):
        talk()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "latin-1"])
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
    assert "an image or file changed" in str(miss.value) or 'file "a" changed' in str(miss.value)
    assert difference.count("30,008 bytes") == 2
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
    calls = [FunctionCall(Invocation("f", JsonBody(v)), None, False) for v in values]
    return Contents(calls, durations=Durations(1, 1))


@given(st.lists(st.dictionaries(st.sampled_from(["name", "a"]), VALUES), max_size=4))
def test_files_come_back_as_they_were(values):
    read = file_format.read(writing.write(calls_with(values)).encode(), "a.json")
    assert [one.request.body.value for one in read.interactions] == values


@pytest.mark.parametrize(
    "old, new",
    ids=["gone", "prefix", "alphabet"],
    argvalues=[(PAYLOADS[0], "gone"), ('"data:a/b;base64,"', "1"), (': "url"', ': "other"')],
)
def test_a_damaged_reference_to_a_file_is_refused(old, new):
    text = writing.write(calls_with([{"a": PAYLOADS[0]}, {"a": f"data:a/b;base64,{PAYLOADS[4]}"}]))
    assert old in text
    with pytest.raises(CassetteFormatError, match=r"exchange #1.* the reference"):
        file_format.read(text.replace(old, new).encode(), "a.json")


@pytest.mark.parametrize("is_take", [False, True])
@pytest.mark.parametrize(
    "large", [b64(image(600)), "word " * 2000, b64(image(80_000))], ids=["file", "text", "huge"]
)
def test_a_clean_merge_keeps_the_only_copy(server, large, is_take):
    server.answer = lambda request: "Seen."

    def talk(*texts):
        for number, text in enumerate(texts):
            said = [{"role": "user", "content": content} for content in (text, str(number))]
            client.post(f"{server.url}/v1/chat/completions", json={"model": "m", "messages": said})

    sides = {"base": [large, "a", "b"], "ours": ["new", "a", "b"], "theirs": [large, *"ab", large]}
    with httpx.Client() as client:
        for name, texts in sides.items():
            with use_cassette(f"{name}.json", mode="record"):
                talk(*texts)
            if is_take:
                write_as_take(f"{name}.json")
        merge = subprocess.run(["git", "merge-file", "ours.json", "base.json", "theirs.json"])
        assert bool(merge.returncode) == (is_take or len(large) > 100_000)
        if not merge.returncode:
            with use_cassette("ours.json", mode="replay"):
                talk("new", "a", "b", large)


@pytest.mark.parametrize("mark", ["[NAME]", "█"])
@pytest.mark.parametrize(
    "encoding, end", [("cp1252", b""), ("utf-8", b"\xff"), ("utf-16", b"x"), ("utf-32", b"")]
)
def test_redact_applies_to_a_text_in_another_encoding_or_damaged(send, encoding, end, mark):
    data = "Café,José,bob@example.com\n".encode(encoding) + end
    for mode in ("record", "replay"):
        with use_cassette("a.json", mode=mode, redact=lambda t: re.sub(r"José|bob@\S+", mark, t)):
            send(responses, data, "text/csv")
    stored = next(stored_files()).decode(encoding, "replace")
    assert stored.startswith("Café,") and "Jos" not in stored and "bob" not in stored


def in_a_tool_result(data, kind):
    part = {"type": "tool_result", "tool_use_id": "1", "content": f'{{"shot": "{b64(data)}"}}'}
    return "/v1/messages", "messages", "content", part


@pytest.mark.parametrize("form", [*FORMS, in_a_tool_result])
@pytest.mark.parametrize("size", [30, 3000])
def test_no_mask_is_offered_for_a_changed_file(send, form, size):
    with use_cassette("a.json", mode="record"):
        send(form, image(size))
    with pytest.raises(CassetteMismatchError) as miss, use_cassette("a.json", mode="replay"):
        send(form, image(size, 1))
    assert "mask=" not in str(miss.value)
    named = 'the file "a"' if form in (responses, bedrock) else "an image or file"
    assert miss.value.cause.startswith(f"{named} changed at $.")


def test_no_mask_is_offered_for_a_changed_upload(server):
    server.answer = lambda request: "Hello."

    def upload(data):
        httpx.post(f"{server.url}/v1/audio/transcriptions", files={"file": ("a.wav", data)})

    with use_cassette("a.json", mode="record"):
        upload(image(300))
    with pytest.raises(CassetteMismatchError) as miss, use_cassette("a.json", mode="replay"):
        upload(image(301))
    assert "mask=" not in str(miss.value) and "ignore=" not in str(miss.value)
    assert 'the file "a.wav" changed' in str(miss.value)


@pytest.mark.parametrize("form", FORMS)
def test_check_reads_what_a_file_holds_and_not_its_letters(send, form):
    data = image(1) + base64.b64decode("abc/AKIA" + "B7" * 8 + "/abc") + image(900)
    data = base64.b64decode("AIza" + "Sy0B" * 8 + "abc/") + data
    with use_cassette("a.json", mode="record"):
        send(form, data)
    assert command("cassette", "check", "a.json").returncode == 0
    for encoding in ("utf-8", "utf-16"):
        older = f"key: {KEY} and more".encode(encoding)
        spell = base64.urlsafe_b64encode if form is gemini else base64.b64encode
        Path("b.json").write_bytes(Path("a.json").read_bytes().replace(spell(data), spell(older)))
        done = command("cassette", "check", "b.json")
        assert done.returncode == 1 and "looks like an API key" in done.stdout + done.stderr
