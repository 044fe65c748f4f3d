"""Which files are a test's own, and so may be replaced and pruned."""

import itertools
from pathlib import Path

import pytest
from support.calls import PRELUDE, python
from support.command import command, replace_in, write

from agentic_test import load_trace

pytestmark = pytest.mark.slow

UPDATE = "--cassette-mode=update"
TESTS = """
@pytest.mark.cassette
def test_derived(): say("a")

@pytest.mark.cassette("cassettes/used_up.json")
def test_must_use_up(): say("b")

def test_verifies():
    with use_cassette("cassettes/verified.json") as cassette: say("c")
    cassette.verify_exhausted()

def test_only_names():
    with use_cassette("cassettes/named.json"): say("d")

def test_suite():
    suite = EvalSuite("s", [EvalCase.text("e", "e", [EvalCheck.succeeded()])])
    suite.run(say, cassettes="cassettes")
"""
SCRIPT = """
with use_cassette("cassettes/nightly/latest.json"): say("f")
EvalSuite("t", [EvalCase.text("g", "g", [EvalCheck.succeeded()])]).run(say, cassettes="cassettes")
"""


def run(*flags, **variables):
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = python("-m", "pytest", "-q", "-p", "agentic_test", *flags, **variables)
    assert result.returncode == 0, result.stdout
    return result


def asked(name):
    return [call.messages[0].text for call in load_trace(f"cassettes/{name}.json").calls]


@pytest.fixture(autouse=True)
def project(server):
    write("pyproject.toml", "[tool.agentic-test]")
    write("test_a.py", PRELUDE + TESTS)
    write("test_b.py", "def test_nothing(): pass")


def test_only_a_whole_run_drops_from_a_file_without_an_owner():
    run()
    assert "named.json keeps recordings" in run(UPDATE, "test_a.py", SAY="new ").stdout
    names = "test_a/test_derived", "used_up", "verified", "named"
    assert list(map(asked, names)) == [["new a"], ["new b"], ["new c"], ["d", "new d"]]
    run(UPDATE, SAY="new ")
    assert asked("named") == ["new d"]


@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n", "2")])
def test_prune_deletes_only_what_had_an_owner(flags):
    write("nightly.py", PRELUDE + SCRIPT)
    assert python("nightly.py").returncode == 0
    run(*flags)
    write("test_a.py", "")
    run(*flags)
    assert command("cassette", "prune", "--yes").returncode == 0
    left = sorted(path.as_posix() for path in Path("cassettes").rglob("*.json"))
    assert left == [
        "cassettes/named.json",
        "cassettes/nightly/latest.json",
        "cassettes/t/g/take-1.json",
    ]


def test_tests_that_begin_alike_in_one_file_replay_after_mode_record(server):
    numbers = itertools.count()
    server.answer = lambda _: f"sample {next(numbers)}"
    source = """
@pytest.mark.parametrize("n", "xy")
def test_it(n):
    with use_cassette("one.json"): say(say("hello") + n)
"""
    write("test_a.py", PRELUDE + source)
    for _ in range(2):
        run("--cassette-mode=record"), run("--cassette-mode=replay")
    assert len(server.requests) == 6


def test_a_marked_test_whose_calls_are_all_in_its_own_block_replays(server):
    replace_in("test_a.py", "def test_only_names", "@pytest.mark.cassette\ndef test_only_names")
    run(), run("--cassette-mode=replay")
    assert (asked("named"), asked("test_a/test_only_names")) == (["d"], [])


def test_of_two_runs_at_once_the_later_one_counts(server):
    other = PRELUDE + 'with use_cassette("cassettes/c.json", mode="record"): say("theirs")'
    write("other.py", other)
    ours = other.replace('say("theirs")', 'say("ours"), os.system(f"{sys.executable} other.py")')
    write("ours.py", "import sys" + ours)
    assert python("ours.py").returncode == 0
    assert (asked("c"), len(server.requests)) == (["ours"], 2)
