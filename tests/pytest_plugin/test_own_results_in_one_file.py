"""In a file that several tests name, each gets its own results from tools and services."""

import json
import re
from pathlib import Path

import pytest
from support.loopback import as_json, echo

pytestmark = pytest.mark.slow

TESTS = """
    CUSTOMERS, current = os.environ["CUSTOMERS"].split(), []

    def note():
        print(current[-1], file=open("ran", "a"))

    def balance():
        return note() or current[-1]

    def from_service():
        url, headers = os.environ["BANK"] + "/balance", {{"x-customer": current[-1]}}
        return httpx2.post(url, headers=headers).json()

    def talk(name):
        current.append(name)
        say("What is my balance?")
        for _ in range(int(os.getenv("CALLS", "1"))):
            assert {call}() == name

    OPTIONS = dict(tools=["test_agent:balance"], include=["*/balance"])
"""
MARKER = """
    @pytest.mark.cassette("one.json", allow_unused=True, **OPTIONS)
    @pytest.mark.parametrize("name", CUSTOMERS)
    def test_it(name):
        talk(name)
"""
BLOCK = """
    @pytest.mark.parametrize("name", CUSTOMERS)
    def test_it(name):
        with use_cassette("one.json", **OPTIONS) as cassette:
            talk(name)
"""


@pytest.fixture
def bank(suite, server, monkeypatch):
    def answer(sent):
        if not sent.url.endswith("/balance"):
            return echo(sent)
        with open("ran", "a") as ran:
            print(sent.headers["x-customer"], file=ran)
        return as_json(sent.headers["x-customer"])

    server.answer = answer
    monkeypatch.setenv("BANK", server.url)

    def write(tests=MARKER, call="balance"):
        run_pytest = suite(TESTS.format(call=call) + tests)

        def run(mode, customers, *flags):
            """The customers for whom the tool has really run."""
            monkeypatch.setenv("CUSTOMERS", customers)
            Path("ran").write_text("")
            run.result = run_pytest(f"--cassette-mode={mode}", *flags)
            assert run.result.ret == 0
            return " ".join(Path("ran").read_text().split())

        return run

    return write


def labels():
    return [one.get("test") for one in json.loads(Path("one.json").read_text())["exchanges"]]


@pytest.mark.parametrize("call", ["balance", "from_service"])
@pytest.mark.parametrize("tests", [MARKER, BLOCK], ids=["marker", "block"])
def test_equal_calls_run_once_for_each_test(bank, tests, call):
    run = bank(tests, call)
    assert run("auto", "ann bob") == "ann bob"
    assert run("update", "cid ann bob", "-k", "cid") == "cid"
    assert run("update", "dan bob ann cid") == "dan"
    assert run("record", "dan bob ann cid", "-k", "bob") == "bob"
    assert run("replay", "cid bob dan ann") == ""
    assert len(labels()) == len(set(labels())) == 5


def test_workers_keep_their_results_apart(bank):
    run = bank()
    ran = run("auto", "ann bob cid dan", "-p", "xdist", "-n2")
    assert sorted(ran.split()) == ["ann", "bob", "cid", "dan"]
    assert run("replay", "dan cid bob ann") == ""


def test_a_test_that_makes_one_more_call_does_not_get_anothers(bank, monkeypatch):
    run = bank()
    run("auto", "ann bob")
    monkeypatch.setenv("CALLS", "2")
    with pytest.raises(AssertionError):
        run("replay", "bob")
    run.result.stdout.fnmatch_lines(["E*equals recording #2 *used up."])


def test_a_renamed_test_replays(bank):
    bank()("auto", "ann")
    assert bank(MARKER.replace("test_it", "test_renamed"))("replay", "ann") == ""


def test_results_without_a_label_replay_and_answer_no_new_test(bank):
    run, file = bank(), Path("one.json")
    run("auto", "ann")
    file.write_text(re.sub(r'"test": "\w+",', "", file.read_text()))
    assert run("update", "ann bob", "-k", "bob") == "bob"
    assert run("replay", "bob ann") == ""


def test_a_file_that_its_tests_use_up_is_one_recording(bank):
    source = BLOCK.replace("talk(name)", "talk('ann')") + "        cassette.verify_exhausted()"
    run = bank(source)
    assert run("auto", "first second") == "ann"
    assert run("update", "renamed second") == ""
    assert labels() == [None, None]
