"""`generate --from` takes the conversations that `score` failed, or some by their ids."""

import base64
import json
import shlex
from pathlib import Path

import httpx
import pytest
from support.command import command, replace_in, report, write

from agentic_test import use_cassette

SECRET = "hunter2-Zq81xLmP0"


def talk(id, reply, *more):
    messages = [{"role": "user", "content": f"Help {id}"}, {"role": "assistant", "content": reply}]
    return {"id": id, "messages": [*messages, *more]}


def log(*conversations):
    write("my log.jsonl", "\n".join(map(json.dumps, conversations)))


def score(checks="not_contains: cannot", file="my log.jsonl"):
    write("checks.yaml", checks)
    return command("score", file, "--checks", "checks.yaml", "--format", "text")


def generate(*flags):
    return command("generate", "--from", "my log.jsonl", *flags)


def proposals():
    tests = (
        json.loads(path.read_text())["tests"][0] for path in Path("evals/_review").glob("*.json")
    )
    return {test["name"].removeprefix("regression "): test for test in tests}


@pytest.fixture(autouse=True)
def project():
    write("pyproject.toml", '[tool.agentic-test]\nagent = "bot:reply"\n')
    write("bot.py", 'def reply(message): return "I cannot."')
    log(talk("good", "Done."), talk("bad", "I cannot."), talk("worse", "I cannot, ever."))


def test_the_printed_command_gives_cases_that_fail_until_the_agent_is_fixed():
    printed = score().stdout.rpartition("agentic-test ")[2]
    assert command(*shlex.split(printed)).returncode == 0
    assert proposals().keys() == {"bad", "worse"}
    command("generate", "--accept", "all")
    assert "cannot" in report("run", code=1)["cases"][0]["reason"]
    replace_in("bot.py", "I cannot.", "Done.")
    assert report("run")["gate"]["passed"]


def test_an_id_keeps_the_checks_only_if_it_failed_them():
    score("expect: {not_contains: cannot, max_steps: 3}\nthreshold: 0.9")
    assert generate("--id", "good", "--id", "bad").returncode == 0
    good, bad = proposals()["good"], proposals()["bad"]
    assert (bad["expect"], bad["threshold"]) == ({"not_contains": "cannot", "max_steps": 3}, 0.9)
    assert "tool_sequence" in good["expect"] and len(proposals()) == 2


def test_an_unknown_id_writes_nothing():
    done = generate("--id", "good", "--id", "bda")
    assert (done.returncode, proposals()) == (2, {})
    assert 'no conversation with the id "bda". Its ids: good, bad, worse' in done.stderr


def test_incomplete_is_not_failed():
    scored = score("max_tokens: 5")  # A message log has no tokens.
    assert scored.returncode == 1 and "generate" not in scored.stdout
    done = generate("--failed")
    assert (done.returncode, proposals()) == (0, {})
    assert "incomplete" in done.stdout and "No conversation of the 3 failed" in done.stdout


def test_the_run_must_have_scored_this_file_as_it_is():
    assert "No saved run has scored my log.jsonl" in generate("--failed").stderr
    write("other.json", talk("bad", "I cannot."))
    score(file="other.json")
    assert "scored other.json, and not my log.jsonl" in generate("--failed").stderr
    (other,) = (path.name for path in Path(".agentic-test/runs").iterdir())
    score()
    assert "scored other.json" in generate("--failed", "--run", other).stderr
    log(talk("bad", "Done."))
    assert "has changed since" in generate("--failed").stderr
    assert not proposals()


def test_a_run_chooses_the_checks():
    score("not_contains: ever")
    score()
    generate("--failed", "--run", "previous")
    assert proposals().keys() == {"worse"}


@pytest.mark.parametrize("flags", [["--failed"], ["--id", "a"], ["--run", "latest"]])
def test_the_flags_need_a_file(flags):
    assert "need --from" in command("generate", *flags).stderr


def test_no_secret_is_written_even_if_only_a_later_step_shows_that_it_is_one():
    call = {"id": "a", "function": {"name": "login", "arguments": json.dumps({"password": SECRET})}}
    messages = [
        {"role": "user", "content": f"Let me in with {SECRET}"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": f"{SECRET} is wrong"},
        {"role": "assistant", "content": f"I cannot use {SECRET}"},
    ]
    log({"id": "leak", "messages": messages})
    score()
    assert "make one up" in generate("--failed").stdout
    score(f"not_contains: {SECRET}")
    assert "checks.yaml holds a secret" in generate("--failed").stderr
    written = [*Path("evals").rglob("*.json"), *Path(".agentic-test").rglob("*.json*")]
    assert proposals() and not any(SECRET in path.read_text() for path in written)


PNG = b"\x89PNG\r\n\x1a\n\0" + bytes(range(40))
ENCODED = base64.b64encode(PNG).decode()


def showing(id, *blocks):
    reply = {"role": "assistant", "content": "I cannot."}
    return {"id": id, "messages": [{"role": "user", "content": list(blocks)}, reply]}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": ENCODED},
    ],
)
def test_a_users_image_reaches_the_agent(block):
    log(showing("both", {"type": "text", "text": "Read it."}, block), showing("alone", block))
    score()
    assert generate("--failed").returncode == 0
    assert proposals()["both"]["messages"][0]["text"] == "Read it."
    assert "exists already" in generate("--failed").stderr
    write(
        "bot.py",
        f"def reply(message, attachments): assert attachments[0].data == {PNG!r}; return 'Ok'",
    )
    for name in ("both", "alone"):
        assert command("generate", "--accept", f"regression-{name}").returncode == 0
    assert [case["passed"] for case in report("run")["cases"]] == [True, True]
    assert not list(Path("evals/_review").rglob("*.png"))


def test_a_file_is_redacted_and_one_that_the_log_lacks_is_not_left_out_in_silence():
    data = base64.b64encode(f'{{"password": "{SECRET}"}}'.encode()).decode()
    file = {"type": "file", "file": {"file_data": f"data:application/json;base64,{data}"}}
    link = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    log(showing("file", file), showing("link", {"type": "text", "text": "Look."}, link))
    assert "whose content is not in the log" in generate().stderr
    assert proposals().keys() == {"file"}
    (saved,) = Path("evals/_review/attached").iterdir()
    assert (saved.suffix, saved.read_text()) == (".txt", '{"password": "[REDACTED]"}')


@pytest.mark.parametrize("takes_history", [True, False])
def test_turns_before_the_first_call_become_the_history(server, takes_history):
    server.answer = lambda request: "Ada."
    earlier = talk("me", "Who are you?")["messages"]
    body = {"model": "m", "messages": [*earlier, {"role": "user", "content": "Guess."}]}
    with use_cassette("a.json", mode="record"):
        httpx.post(f"{server.url}/v1/chat/completions", json=body)
    if takes_history:
        write("bot.py", "def reply(message, history): return 'Ada.'")
    assert command("generate", "--from", "a.json").returncode == 0
    test = proposals()["a"]
    expected = (earlier, ["Guess."]) if takes_history else (None, ["Help me", "Guess."])
    assert (test.get("history"), test["messages"]) == expected
