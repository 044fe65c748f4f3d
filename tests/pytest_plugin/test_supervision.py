"""What only the test runner knows: hidden failures, shared files and calls outside a cassette."""

import pytest

from agentic_test import load_trace

pytestmark = pytest.mark.slow

IN_A_FIXTURE = """
    @pytest.fixture(scope="{scope}", autouse=True)
    def tape():
        with use_cassette("shared.json"):
            yield

    @pytest.mark.parametrize("letter", "abcd")
    def test_it(letter):
        say(letter)
        exec(os.getenv("STOP", ""))
"""
AT_IMPORT = """
    model = cassette_model("shared.json", live=lambda: httpx2.Client())

    @pytest.mark.parametrize("letter", "abcd")
    def test_it(letter):
        message = {"role": "user", "content": os.getenv("SAY", "") + letter}
        sent = {"model": "m", "messages": [message]}
        model.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=sent)
"""
BY_MARKER = """
    @pytest.mark.cassette("shared.json", allow_unused=True)
    @pytest.mark.parametrize("letter", "abcd")
    def test_it(letter):
        say(letter)
"""
UPDATE = "--cassette-mode=update"


def asked(name="shared.json"):
    return sorted(call.messages[0].text for call in load_trace(name).calls)


@pytest.mark.parametrize(
    ("scope", "stop"),
    [
        ("function", "assert False"),
        ("module", "raise KeyboardInterrupt"),
        ("session", "pytest.exit('')"),
    ],
)
def test_a_fixtures_yield_hides_no_failure(scope, stop, suite, monkeypatch):
    run = suite(IN_A_FIXTURE.format(scope=scope))
    run(UPDATE)
    monkeypatch.setenv("STOP", stop), monkeypatch.setenv("SAY", "new ")
    run("--cassette-mode=record")
    assert asked() == list("abcd")


@pytest.mark.parametrize("source", [IN_A_FIXTURE.format(scope="module"), AT_IMPORT, BY_MARKER])
def test_a_partial_run_only_adds_and_a_whole_one_drops(source, suite, monkeypatch):
    run = suite(source)
    run(UPDATE).assert_outcomes(passed=4)
    monkeypatch.setenv("SAY", "new ")
    result = run(UPDATE, "test_agent.py::test_it[b]")
    result.stdout.fnmatch_lines(
        ["shared.json keeps recordings that tests outside this run may need*"]
    )
    run("--cassette-mode=record", "-k", "b").assert_outcomes(passed=1)
    assert asked() == [*"abcd", "new b"]
    run(UPDATE, "test_agent.py").stdout.no_fnmatch_line("*keeps recordings*")
    assert asked() == [f"new {letter}" for letter in "abcd"]


@pytest.mark.parametrize("way", ["xdist", "shard", "skip"])
def test_other_ways_of_running_some_tests_drop_nothing(way, suite, pytester, monkeypatch):
    run = suite(IN_A_FIXTURE.format(scope="module"))
    run()
    hooks = {
        "shard": "def pytest_collection_modifyitems(items): del items[1:]",
        "skip": "import pytest\ndef pytest_runtest_call(item): '[a]' in item.name or pytest.skip()",
    }
    pytester.makeconftest(hooks.get(way, ""))
    monkeypatch.setenv("SAY", "new ")
    assert run(UPDATE, *["-p", "xdist", "-n", "2"] * (way == "xdist")).ret == 0
    assert asked() == [*"abcd", *(f"new {n}" for n in ("abcd" if way == "xdist" else "a"))]


OUTSIDE = """
    import contextlib, httpx, respx

    @pytest.mark.cassette
    def test_marked(): say("a")

    def test_forgot():
        with contextlib.suppress(Exception):
            say("b")

    def test_suite():
        EvalSuite("s", [EvalCase.text("c", "hi", [EvalCheck.succeeded()])]).run(say)

    @pytest.mark.cassette(mode="live")
    def test_live(): say("c")

    def test_fake():
        with FakeChatModel(["hi"]): say("d")

    @respx.mock
    def test_mocked():
        respx.post().respond(200)
        httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json={"messages": []})
"""


@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n", "2")])
def test_the_summary_names_the_tests_that_called_a_model_outside_a_cassette(flags, suite):
    result = suite(OUTSIDE)(*flags)
    result.assert_outcomes(passed=6)
    named = sorted(line for line in result.outlines if " called " in line)
    assert named == [f"test_agent.py::test_{name} called 127.0.0.1" for name in ("forgot", "suite")]


def test_strict_refuses_them_in_replay_alone(suite, server, pytester):
    run = suite(OUTSIDE)
    pytester.makepyprojecttoml("[tool.agentic-test]\nstrict = true")
    run().assert_outcomes(passed=6)
    server.requests.clear()
    result = run("--cassette-mode=replay")
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(["*made outside any cassette*"])
    assert [request.body.value["messages"][0]["content"] for request in server.requests] == ["c"]


def test_a_run_without_cassettes_is_left_alone(suite):
    suite('def test_live(): say("a")')().stdout.no_fnmatch_line("*outside a cassette*")


def test_a_miss_is_expected_by_the_class_that_the_test_names(suite, monkeypatch):
    run = suite("""
        import unittest
        from agentic_test import CassetteMismatchError as Miss
        pytestmark = pytest.mark.cassette("c.json", allow_unused=True)

        def test_record(): say("a")
        def test_alias():
            with pytest.raises((KeyError, Miss)): say("new")
        def test_call_form(): pytest.raises(CassetteError, say, "new")
        class TestUnit(unittest.TestCase):
            def test_it(self): self.assertRaises(Miss, say, "new")

        def test_bad_any_error():
            with pytest.raises(Exception): say("new")
        def test_bad_second_miss():
            with pytest.raises(Miss): say("new")
            try: say("newer")
            except Exception: pass
    """)
    run("-k", "test_record")
    run("-k", "not bad").assert_outcomes(passed=4)
    run("-k", "bad").assert_outcomes(failed=2)


def test_tests_that_were_recorded_apart_replay_together(suite):
    run = suite(
        IN_A_FIXTURE.format(scope="module").replace("say(letter)", 'say("hi"), say(letter)')
    )
    for letter in "abcd":
        run(UPDATE, f"test_agent.py::test_it[{letter}]")
    run("--cassette-mode=replay").assert_outcomes(passed=4)


def test_a_worker_that_comes_late_goes_on_recording(suite):
    wait = """
    @pytest.fixture(scope="session", autouse=True)
    def wait_for_the_first_worker():
        import time
        for _ in range(200 * (os.environ.get("PYTEST_XDIST_WORKER") == "gw1")):
            os.path.exists("shared.json") or time.sleep(0.05)
    """
    suite(wait + IN_A_FIXTURE.format(scope="module"))("-p", "xdist", "-n", "2").assert_outcomes(
        passed=4
    )
    assert asked() == list("abcd")


def test_a_test_that_two_classes_inherit_shares_its_file(suite):
    run = suite("""
        class Base:
            def test_it(self):
                with use_cassette("shared.json"):
                    say(type(self).__name__)
        class TestA(Base): pass
        class TestB(Base): pass
    """)
    run(UPDATE), run(UPDATE, "-k", "TestA")
    assert asked() == ["TestA", "TestB"]


def test_strict_refuses_a_call_at_import(suite, server, pytester):
    run = suite('say("a")')
    pytester.makepyprojecttoml("[tool.agentic-test]\nstrict = true")
    assert (run("--cassette-mode=replay").ret, server.requests) == (2, [])
