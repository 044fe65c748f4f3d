"""What a run paid for and could not save is not paid for again."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.calls import body, post, say
from support.loopback import as_json, messages_of

from agentic_test import EvalCase, EvalCheck, EvalSuite, load_trace, use_cassette

pytestmark = pytest.mark.filterwarnings("ignore::agentic_test.errors.CassetteWarning")


@pytest.fixture
def down(server):
    """The model never gives the same answer twice, and fails for the questions in this set."""
    numbers, questions = itertools.count(), set()

    def answer(request):
        if messages_of(request)[-1].text in questions:
            return as_json({}, 503)
        return f"sample {next(numbers)}"

    server.answer = answer
    return questions


def converse(server, path, mode, words="abc", error=None, **arguments):
    server.requests.clear()
    with suppress(KeyError), use_cassette(path, mode=mode, **arguments):
        for word in words:
            say(server, word)
        if error:
            raise error
    return "".join(messages_of(request)[-1].text for request in server.requests)


@pytest.mark.parametrize(("mode", "words"), [("record", "abc"), ("update", "xyc")])
def test_a_run_goes_on_after_an_outage(mode, words, server, path, down):
    converse(server, path, "record", "ab")
    before = path.read_bytes()
    down.add("c")
    assert converse(server, path, mode, words) == words
    assert path.read_bytes() == before
    assert Path(".agentic-test/.gitignore").read_text() == "*\n"
    down.clear()
    assert converse(server, path, mode, words) == "c"
    assert [call.text for call in load_trace(path).calls] == [f"sample {n}" for n in (2, 3, 4)]
    assert converse(server, path, "record", words) == words


def test_update_prefers_the_cassette_and_replay_sees_nothing_else(server, path, down):
    converse(server, path, "record")
    before = path.read_bytes()
    down.add("c")
    converse(server, path, "record", "axc")
    assert (converse(server, path, "update"), path.read_bytes()) == ("", before)
    with pytest.raises(Exception, match="No recorded exchange"):
        converse(server, path, "replay", "x")


def test_answers_on_which_the_code_failed_are_asked_for_again(server, path, down):
    converse(server, path, "record")
    converse(server, path, "record", error=KeyError)
    down.add("c")
    assert converse(server, path, "record") == "abc"
    down.clear()
    assert converse(server, path, "record", error=KeyError) == "c"
    assert converse(server, path, "record") == "abc"


def test_old_or_damaged_answers_are_not_used(server, path, down):
    converse(server, path, "record")
    down.add("c")
    converse(server, path, "record")
    (staged,) = Path(".agentic-test/staged").iterdir()
    os.utime(staged, (time.time() - 8 * 24 * 3600,) * 2)
    assert converse(server, path, "record") == "abc"
    staged.write_text("{")
    assert converse(server, path, "record") == "abc"


def test_a_staged_answer_is_redacted_by_the_run_that_uses_it(server, path, down):
    converse(server, path, "record")
    down.add("c")
    converse(server, path, "record")
    down.clear()
    assert converse(server, path, "record", redact=lambda text: text.replace("sample", "X")) == "c"
    assert "sample" not in path.read_text()


def test_a_call_to_a_service_is_made_again(server, path, down):
    def run():
        with suppress(KeyError), use_cassette(path, mode="record", include="*/orders"):
            post(server, {}, "/orders"), post(server, body("c"))

    model = server.answer
    server.answer = lambda request: as_json({}) if "orders" in request.url else model(request)
    run(), down.add("c"), run(), down.clear(), run()
    assert sum("orders" in request.url for request in server.requests) == 3


def test_a_suites_takes_are_replaced_together_with_its_setup(server, down):
    def run(mode):
        server.requests.clear()
        cases = [EvalCase.text(name, name, [EvalCheck.succeeded()]) for name in "ab"]
        return EvalSuite("s", cases).run(
            lambda text: say(server, state["index"], text),
            setup=lambda: state.update(index=say(server, "build")),
            cassettes="takes",
            mode=mode,
            retries=0,
        )

    def files():
        return {file: file.read_bytes() for file in Path("takes").rglob("*.json")}

    state = {}
    run("auto")
    before = files()
    down.add("b")
    assert "takes/s/b/take-1.json was not recorded again" in run("record").objections[0]
    assert files() == before and run("replay").pass_rate == 1
    down.clear()
    assert (run("record").objections, len(server.requests)) == ([], 1)
    assert all(before[file] != data for file, data in files().items())
    assert run("replay").pass_rate == 1
