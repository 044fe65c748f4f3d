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
        assert name not in os.getenv("FAILING", "")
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

        def run(mode, customers, *flags, fails=False):
            """The customers for whom the tool has really run."""
            monkeypatch.setenv("CUSTOMERS", customers)
            Path("ran").write_text("")
            run.result = run_pytest(f"--cassette-mode={mode}", *flags)
            assert run.result.ret == fails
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
    run("replay", "bob", fails=True)
    run.result.stdout.fnmatch_lines(["E*equals recording #2 *used up."])


NO_OWN_RESULT = ["E*holds this call of *balance only for other tests*AGENTIC_MODE=update pytest*"]


@pytest.mark.parametrize(
    ("tests", "call"), [(MARKER, "from_service"), (BLOCK, "balance")], ids=["marker", "block"]
)
def test_a_new_test_borrows_nothing_from_one_that_exists(bank, tests, call):
    run = bank(tests, call)
    run("auto", "ann")
    for flags in (), ["-k", "bob"], ["test_agent.py::test_it[bob]"]:
        assert run("auto", "ann bob", *flags, fails=True) == ""
        run.result.stdout.fnmatch_lines(NO_OWN_RESULT)


@pytest.mark.parametrize("place", ["test_other.py", "test_agent.py::TestNew"])
def test_a_test_that_the_run_has_not_seen_is_not_gone(bank, pytester, place):
    in_a_class = """
    class Test{}:
        @pytest.mark.cassette("one.json", allow_unused=True, **OPTIONS)
        def test_it(self):
            talk("ann")
    """
    bank(in_a_class.format("Old"))("auto", "")
    run = bank(in_a_class.format("Old") + in_a_class.format("New"))
    pytester.makepyfile(test_other="from test_agent import TestNew")
    run("replay", "", place, fails=True)
    run.result.stdout.fnmatch_lines(NO_OWN_RESULT)


def test_labels_do_not_depend_on_where_pytest_is_started(bank, pytester, monkeypatch):
    run = bank()
    run("auto", "ann bob")
    pytester.mkdir("elsewhere").joinpath("pyproject.toml").touch()
    monkeypatch.chdir("elsewhere")
    assert run("update", "bob ann", "..") == ""


def test_results_under_old_names_are_neither_stale_nor_unused(bank):
    for name in ("test_first", "test_second"):
        assert bank(BLOCK.replace("test_it", name))("update", "ann", "-k", name) == "ann"
    bank(BLOCK + "        cassette.verify_exhausted()")("replay", "ann")
    run = bank(BLOCK + "\n    def note():\n        print('edited', file=open('ran', 'a'))")
    assert [run("update", "ann", "-k", "it") for _ in range(2)] == ["edited", ""]


def test_a_renamed_test_replays_unless_it_could_be_one_of_several(bank):
    source = MARKER.replace("talk(name)", "talk(name.removeprefix('renamed_'))")
    run = bank(source)
    run("auto", "ann bob cid")
    assert run("replay", "ann renamed_bob cid") == ""
    run("replay", "ann renamed_bob renamed_cid", fails=True)
    run.result.assert_outcomes(passed=1, failed=2)
    run.result.stdout.fnmatch_lines(NO_OWN_RESULT)


def test_a_test_that_cannot_record_borrows_what_the_others_agree_on(bank):
    reader = """
    @pytest.mark.cassette("one.json", allow_unused=True, mode="replay", **OPTIONS)
    def test_reader():
        talk("ann")
    """
    bank()("auto", "ann")
    run = bank(MARKER + reader)
    assert run("replay", "ann") == ""
    run("update", "ann bob", fails=True)
    run.result.assert_outcomes(passed=2, failed=1)


def test_results_without_a_label_are_anyones_and_get_none(bank):
    run, file = bank(), Path("one.json")
    run("auto", "ann")
    file.write_text(re.sub(r'"test": "\w+",', "", file.read_text()))
    assert run("update", "ann") == ""
    assert labels() == [None, None]
    assert run("record", "ann bob", "-k", "bob") == "bob"
    assert run("replay", "bob ann") == ""


OWNER_AND_READER = """
    @pytest.mark.cassette("one.json", **OPTIONS)
    def test_owner():
        talk("ann")

    @pytest.mark.cassette("one.json", allow_unused=True, **OPTIONS)
    def test_reader():
        talk(CUSTOMERS[0])
"""


def test_recording_one_user_leaves_the_owner_whole(bank):
    run = bank(OWNER_AND_READER)
    run("auto", "ann")
    for mode in ("update", "record"):
        run(mode, "ann", "-k", "reader")
        assert run("replay", "ann") == ""
    run("record", "bob", fails=True)
    run.result.stdout.fnmatch_lines(["*was not saved: *gets other results*"])


@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n2")], ids=["serial", "xdist"])
def test_a_file_is_incomplete_only_for_the_tests_that_did_not_finish(bank, monkeypatch, flags):
    def is_incomplete():
        return "incomplete" in json.loads(Path("one.json").read_text())

    run = bank()
    monkeypatch.setenv("FAILING", "bob cid")
    run("auto", "ann bob cid", *flags, fails=True)
    monkeypatch.setenv("FAILING", "cid")
    run("auto", "ann bob cid", "-k", "not cid", *flags)
    assert is_incomplete()
    with monkeypatch.context() as patch:
        patch.setenv("SAY", "Another prompt. ")
        run("auto", "ann bob cid", "-k", "not cid", *flags, fails=True)
        run.result.assert_outcomes(failed=2)
    run("auto", "ann bob", *flags)  # The failing test is deleted.
    assert not is_incomplete()
    assert run("replay", "bob ann") == ""


def test_a_file_that_its_tests_use_up_is_one_recording(bank):
    source = BLOCK.replace("talk(name)", "talk('ann')") + "        cassette.verify_exhausted()"
    run = bank(source)
    assert run("auto", "first second") == "ann"
    assert run("update", "renamed second") == ""
    assert labels() == [None, None]
