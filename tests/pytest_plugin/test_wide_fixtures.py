"""Set-up that tests share, and what a failed test says and does about its recording."""

import itertools
import json
import os
import shutil
from pathlib import Path

import openai
import pytest
from support.calls import PRELUDE, say
from support.command import command, echo_project, short, write
from support.loopback import as_json

from agentic_test import (
    CassetteMismatchError,
    CassetteMissingError,
    EvalCase,
    EvalCheck,
    EvalSuite,
    use_cassette,
)

slow = pytest.mark.slow
REPLAY, XDIST = "--cassette-mode=replay", ("-p", "xdist", "-n", "2")

FIXTURES = """
    @pytest.fixture(scope="session")
    def greeting():
        yield say("session")
        say("goodbye")

    @pytest.fixture(scope="module", params=["en", "fr"])
    def language(request): return request.param

    @pytest.fixture(scope="module")
    def summary(greeting, language): return say(greeting + language)

    @pytest.fixture(scope="module")
    def idle(): pass

    class TestAll:
        @pytest.fixture(scope="class")
        def title(self, summary): return say(summary)

        @pytest.mark.cassette
        @pytest.mark.parametrize("letter", "ab")
        def test_it(self, title, idle, letter): say(title + letter)
"""


@pytest.fixture
def fickle(server):
    """A model that never gives the same answer twice."""
    numbers = itertools.count()
    server.answer = lambda _: f"answer {next(numbers)}"


@slow
@pytest.mark.parametrize("flags", [(), XDIST])
def test_any_subset_of_the_tests_of_wide_fixtures_replays(flags, suite, server, fickle, pytester):
    run = suite(FIXTURES)
    run(*flags).assert_outcomes(passed=4)
    assert len(server.requests) == 10
    assert not list(pytester.path.rglob("*idle*"))
    for subset in (("-k", "fr and b"), XDIST):
        assert run(REPLAY, *subset).ret == 0
    assert len(server.requests) == 10
    run("--cassette-mode=record", "-k", "fr and b")  # The other tests rest on the same answers.
    assert (run(REPLAY).ret, len(server.requests)) == (0, 11)


@slow
def test_a_missing_fixture_cassette_is_refused_in_replay_and_added_by_auto(suite, server, pytester):
    run = suite(FIXTURES)
    run()
    (pytester.path / "cassettes/test_agent/fixture-greeting.json").unlink()
    server.requests.clear()
    run(REPLAY).stdout.fnmatch_lines(["*no cassette at*fixture-greeting.json*AGENTIC_RECORD=1*"])
    assert (len(server.requests), run().ret, len(server.requests)) == (0, 0, 1)


@slow
def test_a_fixture_that_opens_its_own_cassette_keeps_it_for_all(suite, pytester):
    run = suite("""
        @pytest.fixture(scope="module", autouse=True)
        def tape():
            with use_cassette("own.json"):
                yield say("one")

        @pytest.fixture(scope="module")
        def other(tape): return say("two")

        @pytest.mark.cassette
        def test_it(other): say("three")
    """)
    assert (run().ret, run(REPLAY).ret) == (0, 0)
    assert sorted(path.name for path in pytester.path.rglob("*.json")) == [
        "own.json",
        "test_it.json",
    ]


@slow
def test_a_failed_test_says_that_its_answers_were_replayed(suite):
    run = suite("@pytest.mark.cassette\ndef test_it(): assert say('a') == 'b'")
    run().stdout.no_fnmatch_line("*were replayed*")
    run().stdout.fnmatch_lines(
        ["*were replayed from*AGENTIC_RECORD=1 pytest test_agent.py::test_it"]
    )


@slow
def test_a_rerun_records_anew_only_what_this_run_first_recorded(suite, server, fickle, monkeypatch):
    run = suite("@pytest.mark.cassette\ndef test_it(): assert say('a') == os.environ['WANTED']")
    reruns = ("-p", "rerunfailures", "--reruns", "3")
    monkeypatch.setenv("WANTED", "answer 2")
    assert (run(*reruns).ret, run(REPLAY).ret, len(server.requests)) == (0, 0, 3)
    monkeypatch.setenv("WANTED", "answer 3")
    assert (run(*reruns).ret, run(*reruns, REPLAY).ret, len(server.requests)) == (1, 1, 3)


def test_an_agents_import_and_the_setup_function_have_takes(server, fickle):
    agent = f"{PRELUDE}\nfirst = say('import')\ndef hide(text): return text\n"
    agent += "def prepare(): global second; second = say('setup')\n"
    agent += "def reply(message): return say(first + second) and message"
    echo_project([short("a"), short("b")], agent, 'setup = "bot:prepare"')
    assert [command("run").returncode, len(server.requests)] == [0, 4]
    assert command("run", "--filter", "b", CI="1").returncode == 0
    assert (command("cassette", "prune").stdout, len(server.requests)) == (
        "Every cassette has an owner.\n",
        4,
    )
    shutil.rmtree("cassettes/setup")
    done = command("run", CI="1")
    assert done.returncode and "agentic-test run --mode update" in done.stderr
    assert len(server.requests) == 4


@pytest.mark.parametrize("is_async", [False, True])
def test_a_suites_setup_has_a_take(is_async, server, fickle):
    def setup():
        state["index"] = say(server, "build")

    async def async_setup():
        setup()

    def run(mode):
        suite = EvalSuite("s", [EvalCase.text("c", "hi", [EvalCheck.succeeded()])])
        return suite.run(
            lambda _: say(server, state["index"]),
            setup=async_setup if is_async else setup,
            cassettes="takes",
            mode=mode,
        )

    state = {}
    assert [run(mode).pass_rate for mode in ("auto", "replay")] == [1, 1]
    os.remove("takes/s/setup.json")
    with pytest.raises(CassetteMissingError):
        run("replay")
    assert len(server.requests) == 2


def embed(text):
    return openai.OpenAI().embeddings.create(model="m", input=text, encoding_format="float")


def test_a_lazily_built_index_may_land_in_any_test(server, keys):
    def run(mode, names):
        index = []
        for name in names:
            with use_cassette(f"{name}.json", mode=mode, shared="vectors.json") as cassette:
                index = index or [embed(text) for text in ("doc 1", "doc 2")]
                name == "c" or (embed("query"), say(server, name))
            cassette.verify_exhausted()

    run("auto", "abc")
    assert len(server.requests) == 5
    run("replay", "cba"), run("auto", "b"), run("update", "b")
    assert len(server.requests) == 5 and "/embeddings" not in Path("a.json").read_text()
    before = Path("vectors.json").read_text()
    assert len(json.loads(before)["exchanges"]) == 3
    with (
        pytest.raises(CassetteMismatchError, match=r"vectors\.json"),
        use_cassette("a.json", shared="vectors.json"),
    ):
        embed("another query")
    run("record", "ba")
    assert (len(server.requests), Path("vectors.json").read_text()) == (7, before)


def test_vectors_are_compact_and_one_to_a_line(server, keys, path):
    from support.loopback import as_json

    server.answer = lambda _: as_json(
        {"data": [{"index": n, "embedding": [0.125] * 99} for n in range(3)]}
    )
    write("pyproject.toml", '[tool.agentic-test]\nshared = "cassettes/shared.json"')
    with use_cassette(path):
        embed(["a", "b", "c"])
    lines = Path("cassettes/shared.json").read_text().splitlines()
    assert [line.count("0.125,") for line in lines if "0.125,0.125" in line] == [98] * 3


def test_a_cassette_from_before_shared_still_replays(server, keys, path):
    for options in ({}, {"shared": "vectors.json", "mode": "replay"}):
        with use_cassette(path, **options) as cassette:
            embed("a")
        cassette.verify_exhausted()
    assert len(server.requests) == 1


TWO_USERS = """
    @pytest.fixture(scope="module")
    def greeting(): return say("hello")

    @pytest.mark.cassette
    @pytest.mark.parametrize("letter", "ab")
    def test_it(greeting, letter):
        say(greeting + letter)
"""


@slow
def test_a_wrong_marker_fails_only_its_own_test(suite, server):
    wrong = """
    @pytest.mark.cassette(tools="nowhere:send")
    def test_wrong(greeting): pass
    """
    assert suite(TWO_USERS + wrong)().parseoutcomes()["passed"] == 2


@slow
def test_a_damaged_fixture_cassette_is_named_for_each_test(suite, server, pytester):
    run = suite(TWO_USERS)
    run()
    next(pytester.path.rglob("fixture-greeting.json")).write_text("{")
    result = run()
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["E *fixture-greeting.json, line 1*"] * 2)


@slow
def test_parameters_that_are_not_plain_get_their_own_files(suite, server):
    run = suite("""
        @pytest.fixture(scope="module")
        def greeting(request): return say(str(request.param[0]))

        def case(value): return pytest.mark.parametrize("greeting", [[value]], indirect=True)

        @pytest.mark.cassette
        class TestAll:
            @case("a")
            def test_a(self, greeting): say(greeting)
            @case("b")
            def test_b(self, greeting): say(greeting)
            @case(b"c")
            def test_c(self, greeting): say(greeting)
            @case(b"d")
            def test_d(self, greeting): say(greeting)
    """)
    run("--cassette-mode=record")
    run(REPLAY).assert_outcomes(passed=4)


@slow
def test_a_fixtures_thread_and_process_make_no_live_call_in_replay(suite, server):
    run = suite("""
        import os, subprocess, sys, threading

        CHILD = "import httpx, os; input(); print(httpx.post(os.environ['OPENAI_BASE_URL'] + " \\
            "'/responses', json={'model': 'm', 'input': 'child'}).status_code)"

        @pytest.fixture(scope="module")
        def helpers():
            go = threading.Event()
            thread = threading.Thread(target=lambda: go.wait() and say("late"))
            thread.start()
            return go, thread, subprocess.Popen([sys.executable, "-c", CHILD], stdin=-1, stdout=-1)

        @pytest.mark.cassette(subprocesses=True)
        def test_child(helpers): assert helpers[2].communicate(b"\\n")[0].strip() == b"200"

        def test_unmarked(helpers): helpers[0].set(), helpers[1].join()
    """)
    run().assert_outcomes(passed=2)
    run(REPLAY).assert_outcomes(passed=2)
    assert len(server.requests) == 2


def test_a_refusal_and_an_image_stay_out_of_the_shared_file(server, keys, path):
    def calls():
        client = openai.OpenAI()
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="gone", input="a")
        return [client.images.generate(prompt="a").created for _ in range(2)]

    numbers = itertools.count()
    server.answer = lambda request: (
        as_json({}, 404) if "embed" in request.url else as_json({"created": next(numbers)})
    )
    for _ in range(2):
        with use_cassette(path, shared="shared.json"):
            assert calls() == [0, 1]
    assert len(server.requests) == 3 and not Path("shared.json").exists()


def test_a_failed_recording_replaces_nothing_in_the_shared_file(server, keys, path):
    with use_cassette(path, shared="shared.json"):
        openai.OpenAI().embeddings.create(model="m", input="a")
    before = Path("shared.json").read_text()
    server.answer = lambda _: as_json({"data": [{"index": 0, "embedding": [0.25]}]})
    with pytest.raises(KeyError), use_cassette(path, shared="shared.json", mode="record"):
        openai.OpenAI().embeddings.create(model="m", input="a")
        raise KeyError
    assert Path("shared.json").read_text() == before
