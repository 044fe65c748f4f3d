import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.peers import PEERS, VCRPY_RECORDS

from agentic_test.files import safe_name


@pytest.mark.slow
def test_marker_and_fixture_record_replay_and_sum_up(suite, server, pytester):
    run = suite("""
        @pytest.mark.cassette
        def test_marker():
            say("a")

        def test_fixture(cassette):
            say("b")
            assert cassette.trace.steps == 1

        @pytest.mark.cassette("elsewhere.json", mask=[r"\\d+"])
        class TestMore:
            def test_options(self):
                say(str(os.getpid()))
    """)
    run().stdout.fnmatch_lines(["cassettes: 0 replayed, 3 recorded, 0 tokens not spent, 45 spent"])
    result = run("-p", "xdist", "-n", "2")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["cassettes: 3 replayed, 0 recorded, 45 tokens not spent"])
    assert (pytester.path / "cassettes/test_agent/test_marker.json").exists()
    assert (pytester.path / "elsewhere.json").exists()
    run("--cassette-mode=record", "-p", "xdist", "-n", "2").assert_outcomes(passed=3)
    assert len(server.requests) == 6


@pytest.mark.slow
def test_two_workers_that_record_one_cassette_lose_nothing(suite, pytester):
    run = suite("""
        import pathlib, time

        @pytest.mark.cassette("shared.json", allow_unused=True)
        def test_each(worker_id):
            say(worker_id)
            pathlib.Path(f"{worker_id}.open").touch()
            for _ in range(3000):
                time.sleep(0.01 * (len(list(pathlib.Path().glob("*.open"))) < 2))
    """)
    run("-p", "xdist", "-n", "2", "--dist", "each").assert_outcomes(passed=2)
    assert len(json.loads((pytester.path / "shared.json").read_text())["exchanges"]) == 2


@pytest.mark.slow
def test_a_swallowed_miss_or_an_unused_recording_fails_the_test(suite, monkeypatch):
    run = suite("""
        import contextlib, openai

        @pytest.mark.cassette
        def test_swallowed():
            with contextlib.suppress(Exception):
                say("a")

        def test_swallowed_by_a_model():
            sdk = cassette_model("model.json", live=lambda: openai.OpenAI(api_key="test"))
            with contextlib.suppress(Exception):
                sdk.responses.create(model="m", input=os.getenv("SAY", "a"))

        @pytest.mark.cassette
        def test_fewer():
            os.getenv("SAY") or say("a")

        @pytest.mark.cassette(allow_unused=True)
        def test_fewer_allowed():
            os.getenv("SAY") or say("a")

        @pytest.mark.cassette
        def test_expected():
            if not os.getenv("SAY"):
                say("a")
                return
            with pytest.raises(CassetteMismatchError):
                say("a")
    """)
    run().assert_outcomes(passed=5)
    monkeypatch.setenv("SAY", "changed ")
    result = run()
    result.assert_outcomes(passed=2, failed=3)
    result.stdout.fnmatch_lines(
        ["*AGENTIC_RECORD=1 pytest test_agent.py::test_swallowed", "*CassetteNotExhaustedError*"]
    )


@pytest.mark.slow
def test_a_failing_test_replaces_no_cassette(suite, pytester, monkeypatch):
    run = suite("""
        import unittest

        @pytest.mark.cassette
        def test_plain():
            assert say("a") == "You said: a"

        @pytest.mark.cassette
        class TestOld(unittest.TestCase):
            def test_unittest(self):
                self.assertEqual(say("a"), "You said: a")
    """)
    run().assert_outcomes(passed=2)
    before = {path: path.read_bytes() for path in pytester.path.rglob("*.json")}
    monkeypatch.setenv("SAY", "changed ")
    run("--cassette-mode", "record").assert_outcomes(failed=2)
    assert len(before) == 2
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.slow
def test_fixtures_belong_to_the_cassette_of_their_scope(suite, server, pytester):
    run = suite("""
        at_import = cassette_function("import.json", live=lambda: say)

        @pytest.fixture(scope="module")
        def shared():
            return cassette_function("module.json", live=lambda: say)

        @pytest.fixture
        def upload():
            yield say("set up")
            say("tear down")

        @pytest.mark.cassette
        def test_one(upload, shared):
            shared("1"), at_import("1")

        def test_two(shared):
            shared("2"), at_import("2")
    """)
    for _ in range(2):
        run().assert_outcomes(passed=2)
    assert len(server.requests) == 6
    for path in pytester.path.rglob("*.json"):
        assert len(json.loads(path.read_text())["exchanges"]) == 2


@pytest.mark.parametrize("plugin", ["asyncio", "anyio"])
@pytest.mark.slow
def test_async_tests_are_covered(plugin, suite, server):
    run = suite(f"""
        @pytest.mark.{plugin}
        @pytest.mark.cassette
        async def test_async():
            with capture() as trace:
                async with httpx2.AsyncClient() as client:
                    url = os.environ["OPENAI_BASE_URL"] + "/responses"
                    await client.post(url, json={{"model": "m", "input": "a"}})
            assert trace.answer == "You said: a"
    """)
    passed = run("-p", plugin).parseoutcomes()["passed"]
    run("-p", plugin, "--cassette-mode=replay").assert_outcomes(passed=passed)
    assert len(server.requests) == passed


@pytest.mark.slow
@pytest.mark.usefixtures("new_processes")
def test_a_replay_run_has_keys_before_any_import(suite, pytester, monkeypatch):
    pytester.makeconftest("import openai\nclient = openai.OpenAI()")
    run = suite("""
        @pytest.mark.cassette
        def test_unrecorded():
            say("a")
    """)
    monkeypatch.setenv("CI", "true")
    result = run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*CassetteMissingError*set by CI*"])
    monkeypatch.setenv("AGENTIC_MODE", "nonsense")
    assert run().ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.slow
def test_any_test_id_gets_a_safe_file_of_its_own(suite, pytester):
    run = suite("""
        IDS = ["foo/../../bar", "x" * 300, "x" * 301, "case", "Case", "a:b", "a*b"]

        @pytest.mark.cassette
        @pytest.mark.parametrize("id", IDS)
        def test_ids(id):
            say(id)
    """)
    run().assert_outcomes(passed=7)
    files = list(pytester.path.rglob("*.json"))
    assert {file.parent for file in files} == {pytester.path / "cassettes" / "test_agent"}
    assert len({file.name.lower() for file in files}) == 7


@given(st.sets(st.text("aA_-./\\ é", max_size=4) | st.text() | st.just("con")))
def test_names_are_short_plain_and_distinct_in_any_case(texts):
    names = {safe_name(text).lower() for text in texts}
    assert len(names) == len(texts)
    for name in names:
        assert len(name) < 70 and name.split(".")[0] not in ("", "con")
        assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-.")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("peer", "plugin"),
    [
        ("cassetter", "cassetter"),
        pytest.param("pytest-recording", "recording", marks=VCRPY_RECORDS),
    ],
)
@pytest.mark.slow
def test_it_works_beside_a_peer(peer, plugin, order, suite, server, pytester, monkeypatch):
    if not (PEERS / peer).is_dir():
        pytest.skip(f"{peer} is not installed; scripts/setup does that")
    monkeypatch.setenv("PYTHONPATH", str(PEERS / peer))
    suite("""
        def test_ours(cassette):
            say("a")
            assert isinstance(cassette, Cassette)

        @pytest.mark.cassette
        def test_marked():
            say("b")

        @pytest.mark.vcr
        def test_theirs():
            say("c")

        def test_neither():
            say("d")
    """)
    flags = [f"-p{name}" for name in (plugin, "agentic_test")[::order]]
    for _ in range(2):
        pytester.runpytest_subprocess(*flags, "--record-mode=once").assert_outcomes(passed=4)
    assert len(server.requests) == 5
    assert sorted(path.name for path in pytester.path.glob("cassettes/*/*")) == [
        *("test_marked.json", "test_ours.json", "test_theirs.yaml")
    ]


@pytest.mark.usefixtures("new_processes")
def test_unused_it_imports_nothing_heavy(pytester, suite, monkeypatch):
    monkeypatch.setenv("CI", "true")
    pytester.makepyfile("""
        import sys

        def test_light():
            heavy = {"pydantic", "msgspec", "httpx", "httpx2", "openai", "vcr", "rich", "click"}
            assert "agentic_test.pytest_plugin" in sys.modules
            assert not heavy & sys.modules.keys()
            assert "@pytest_ar" not in vars(sys.modules["agentic_test.pytest_plugin.hooks"])
    """)
    result = pytester.runpytest_subprocess("-p", "agentic_test")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("cassettes:*")


def test_the_marker_records_and_then_replays(suite, server):
    run = suite("""
        @pytest.mark.cassette
        def test_marker():
            assert say("a") == "You said: a"
    """)
    for _ in range(2):
        run().assert_outcomes(passed=1)
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("new_processes")
def test_neither_tests_nor_evals_import_what_they_do_not_use(suite, pytester):
    run = suite("")
    pytester.makepyfile(
        test_agent="""
        import os, sys, httpx2, pytest

        @pytest.mark.cassette
        def test_a():
            httpx2.post(os.environ["OPENAI_BASE_URL"] + "/responses", json={"input": "hi"})
            assert "agentic_test.evals.execution" not in sys.modules
            import agentic_test.pytest_plugin.eval_items
            assert not {"vcr", "aiohttp", "botocore"} & sys.modules.keys()
        """
    )
    pytester.makepyprojecttoml('[tool.agentic-test]\nagent = "a:b"')
    for _ in range(2):  # The second time, pytest meets a JSON file.
        run().assert_outcomes(passed=1)
