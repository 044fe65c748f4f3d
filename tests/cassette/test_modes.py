import os
import time
import warnings

import httpx2
import openai
import pytest
from support.calls import CHAT, body, post, say
from support.clients import turns
from support.loopback import Raw, as_json

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    CassetteMissingError,
    CassetteMode,
    CassetteNotExhaustedError,
    CassetteWarning,
    SettingsError,
    load_trace,
    use_cassette,
)
from agentic_test.project.run import current_run
from agentic_test.project.settings import find_project


def play(server, path, *prompts, **options):
    """The prompts that reached the server."""
    before = len(server.requests)
    with use_cassette(path, **options):
        for prompt in prompts:
            assert say(server, prompt) == f"You said: {prompt}"
    return [request.body.value["messages"][0]["content"] for request in server.requests[before:]]


def held(path):
    return [call.messages[0].text for call in load_trace(path).calls]


def settings(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(f"[tool.agentic-test]\n{text}\n")


def test_each_mode_does_what_its_row_says(server, path):
    with pytest.raises(CassetteMissingError, match="AGENTIC_RECORD=1"):
        play(server, path, "a", mode="replay")
    assert play(server, path, "a", mode="live") == ["a"]
    assert not path.exists()
    assert play(server, path, "a", "b") == ["a", "b"]
    assert play(server, path, "b", "a") == play(server, path, "a", mode=CassetteMode.REPLAY) == []
    assert play(server, path, "a", mode="live") == ["a"]
    assert play(server, path, "b", "c", mode="update") == ["c"]
    assert held(path) == ["b", "c"]
    assert play(server, path, "c", mode="record") == held(path) == ["c"]


@pytest.mark.parametrize(
    ("code", "flag", "variables", "expected"),
    [
        ("live", "update", {"AGENTIC_RECORD": "1", "CI": "1"}, "live"),
        (None, "update", {"AGENTIC_RECORD": "1", "CI": "1"}, "update"),
        (None, None, {"AGENTIC_RECORD": "1", "AGENTIC_MODE": "live", "CI": "1"}, "record"),
        (None, None, {"AGENTIC_RECORD": "0", "AGENTIC_MODE": "auto", "CI": "1"}, "auto"),
        (None, None, {"CI": "true"}, "replay"),
        (None, None, {"CI": "False"}, "update"),
        (None, None, {}, "update"),
    ],
)
def test_the_first_source_of_a_mode_wins(
    code, flag, variables, expected, server, path, monkeypatch
):
    play(server, path, "a")
    settings(path.parent, 'mode = "update"')
    monkeypatch.setattr(current_run(), "mode_flag", flag and CassetteMode(flag))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with use_cassette(path, mode=code) as cassette:
        say(server, "a")
    assert cassette.mode == expected


def test_an_unknown_mode_or_setting_is_an_error_with_its_place(server, path, monkeypatch):
    with pytest.raises(SettingsError, match='Did you mean "replay"'):
        play(server, path, mode="repaly")
    with pytest.raises(TypeError, match='Did you mean "ignore"'):
        play(server, path, ignores=[])
    for text, message in [
        (
            'mask = []\nignor = ["$.a"]',
            r'pyproject.toml:3: unknown key "ignor". Did you mean "ignore"',
        ),
        ('mode = "once"', r"pyproject.toml:2: .*'once'"),
        ('mask = ["("]', r"pyproject.toml:2: .*not a regular expression"),
        ('placeholder_env = "KEY=1"', "pyproject.toml:2: .*not the name of a variable"),
        ('ignore = ["$["]', "not a JSONPath"),
        ('redact = "nowhere:f"', "Cannot import"),
        ("mode = ", "not valid UTF-8 TOML.*line 2"),
    ]:
        settings(path.parent, text)
        with pytest.raises(SettingsError, match=message):
            play(server, path)
    settings(path.parent, "")
    for name in ("AGENTIC_MODE", "AGENTIC_RECORD"):
        monkeypatch.setenv(name, "all")
        with pytest.raises(SettingsError, match=name):
            play(server, path)


def test_settings_are_the_defaults(server, path):
    settings(path.parent, 'mask = "UUIDS"\nignore = ["$.user"]\nredact = "builtins:str.lower"')
    for user, number in (("ann", 1), ("bob", 2)):
        with use_cassette(path):
            say(server, f"LOUD 123e4567-e89b-12d3-a456-42661417400{number}", user=user)
    assert len(server.requests) == 1
    assert "LOUD" not in path.read_text()


def test_in_ci_only_the_run_itself_can_ask_to_spend(server, path, monkeypatch):
    reached = []
    transport = httpx2.MockTransport(lambda r: reached.append(r) or httpx2.Response(200, json={}))

    def call_provider(mode):
        with use_cassette(path, mode=mode):
            httpx2.Client(transport=transport).post(f"https://model.invalid{CHAT}", json=body("a"))

    monkeypatch.setenv("CI", "true")
    for mode in ("record", "auto", "update", "live"):
        with pytest.raises(CassetteError, match=f"AGENTIC_MODE={mode}"):
            call_provider(mode)
    monkeypatch.setenv("AGENTIC_MODE", "replay")
    with pytest.raises(CassetteError, match="CI is set"):
        call_provider("record")
    assert not reached
    assert play(server, path, "a", mode="record") == ["a"]
    monkeypatch.setenv("AGENTIC_RECORD", "1")
    call_provider("record")
    assert len(reached) == 1


def test_placeholders_last_while_replaying_and_never_go_live(server, path, monkeypatch):
    play(server, path, "a")
    settings(path.parent, 'placeholder_env = ["SHOP_KEY"]')
    monkeypatch.setenv("ANTHROPIC_API_KEY", "mine")
    monkeypatch.setenv("GROQ_API_KEY", "")
    with use_cassette(path):
        with use_cassette(path):
            sdk = openai.OpenAI()
        assert os.environ["SHOP_KEY"] and os.environ["GROQ_API_KEY"]
        assert os.environ["ANTHROPIC_API_KEY"] == "mine"
    assert "OPENAI_API_KEY" not in os.environ and os.environ["GROQ_API_KEY"] == ""
    with pytest.raises(CassetteError, match="Set OPENAI_API_KEY"), use_cassette("new.json"):
        sdk.chat.completions.create(model="m", messages=turns("b"))
    assert len(server.requests) == 1


def test_fewer_calls_than_recorded_are_reported(server, path):
    play(server, path, "a", "b")
    with use_cassette(path) as cassette:
        say(server, "a")
        with pytest.raises(CassetteNotExhaustedError, match=r"(?s)1 of the 2 .*#1: .*'b'"):
            cassette.verify_exhausted()


def test_a_swallowed_miss_is_raised_on_closing_in_place_of_what_is_in_flight(server, path):
    play(server, path, "a")
    with pytest.raises(CassetteMismatchError) as caught, use_cassette(path):
        for prompt in ("first", "second"):
            with pytest.raises(CassetteMismatchError):
                say(server, prompt)
        raise KeyError
    assert caught.value.actual == "first"


@pytest.mark.parametrize("mode", ["record", "update"])
def test_a_run_that_raises_leaves_the_earlier_cassette_whole(mode, server, path):
    play(server, path, "a")
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), use_cassette(path, mode=mode):
        say(server, "b")
        raise KeyboardInterrupt
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "failure",
    [
        *(as_json({"error": {}}, status) for status in (401, 403, 408, 429, 500, 529)),
        Raw(
            b'event: error\ndata: {"error": {"type": "overloaded_error"}}\n\n', "text/event-stream"
        ),
    ],
)
def test_an_outage_reaches_the_caller_and_replaces_nothing(failure, server, path):
    play(server, path, "a")
    before = path.read_bytes()
    answers = ["Fine.", failure]
    server.answer = lambda _: answers.pop(0)
    with pytest.warns(CassetteWarning, match="left as it was"), use_cassette(path, mode="record"):
        say(server, "b")
        assert post(server, body("c")).status_code == failure.status
    assert path.read_bytes() == before


def test_a_first_recording_cut_short_is_finished_next_time(server, path):
    for prompts in (["a"], ["b"]):
        with pytest.raises(KeyError), use_cassette(path):
            say(server, *prompts)
            raise KeyError
    assert '"incomplete": true' in path.read_text()
    with pytest.raises(CassetteMismatchError, match="incomplete"):
        play(server, path, "a", "c", mode="replay")
    assert play(server, path, "a", "c") == ["c"]
    assert "incomplete" not in path.read_text()
    assert held(path) == ["a", "c"]


def test_a_tool_runs_for_real_unless_it_is_included(server, path):
    server.answer = lambda _: as_json({"stock": len(server.requests)})

    def stock(host="127.0.0.1"):
        url = server.url.replace("127.0.0.1", host)
        return httpx2.post(f"{url}/v1/messages?token=hidden", json={"to": "ann"}).json()["stock"]

    with pytest.warns(CassetteWarning, match=r"passed by: POST \S+/v1/messages\. "):
        for expected in (1, 2):
            with use_cassette(path):
                assert stock() == expected
    assert not path.exists()
    for _ in range(2):
        with use_cassette(path, include="*/v1/mess*"):
            assert stock() == 3
    with pytest.raises(CassetteMismatchError), use_cassette(path, include="*/v1/mess*"):
        stock("localhost")


def test_any_call_to_a_provider_is_recorded_but_its_telemetry(path):
    reached = []
    transport = httpx2.MockTransport(lambda r: reached.append(r) or httpx2.Response(200, json={}))
    for _ in range(2):
        with use_cassette(path), httpx2.Client(transport=transport) as client:
            assert client.get("https://api.openai.com/v1/files?limit=2").json() == {}
            assert client.post("https://api.openai.com/v1/traces/ingest").is_success
    assert [request.url.path for request in reached] == ["/v1/files", "/v1/traces/ingest"]
    assert "ingest" not in path.read_text()


async def test_it_decorates_every_kind_of_function(server, path):
    @use_cassette(path)
    def plain():
        return say(server, "a")

    @use_cassette(path)
    async def awaiting():
        return say(server, "a")

    @use_cassette(path)
    def yielding():
        yield say(server, "a")

    @use_cassette(path)
    async def async_yielding():
        yield say(server, "a")

    with warnings.catch_warnings():
        warnings.simplefilter("error", CassetteWarning)
        answers = [plain(), await awaiting(), *yielding(), *[a async for a in async_yielding()]]
    assert (answers, len(server.requests)) == (["You said: a"] * 4, 1)


def test_settings_are_read_again_once_they_change(tmp_path, monkeypatch):
    later = time.time() + 60
    for now, modes_in_turn in (
        (time.time, ("record", "update")),
        (lambda: later, ("live", "replay")),
    ):
        monkeypatch.setattr(time, "time", now)
        for mode in modes_in_turn:
            settings(tmp_path, f'mode = "{mode}"')
            assert find_project().table["mode"] == mode
