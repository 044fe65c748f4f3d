"""The plugin costs a run nothing until it is used, and then acts as if it had always been there."""

import json

import pytest

# Each takes about 0.2 ms to import. The unused plugin may add 3% to pytest, which is about 7 ms.
MAY_IMPORT = {
    *("api", "api.whole_run", "errors", "files", "text", "tracebacks", "validation_messages"),
    *("project", "project.mode_names", "project.modes", "project.run", "project.run_stats"),
    *("project.settings", "pytest_plugin", "pytest_plugin.hooks", "pytest_plugin.mentions"),
    *("pytest_plugin.standby", "pytest_plugin.watching"),
}
CALLS = """
import os

import pytest


def say(text):
    import httpx2

    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)


def block(path):
    from agentic_test import use_cassette

    return use_cassette(path)
"""


@pytest.fixture
def run(pytester, suite, new_processes):
    """Runs tests that import nothing of ours before they need it."""

    def run(source, *flags):
        pytester.makepyfile(calls=CALLS, test_late=source)
        return pytester.runpytest_subprocess("-p", "agentic_test", *flags)

    return run


@pytest.mark.parametrize("ci", ["", "true"])
def test_unused_it_imports_few_modules_and_sets_up_no_fixture(run, pytester, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)
    source = """
        import json, pathlib, sys

        def test_first(tmp_path):
            pass

        def test_second():
            pathlib.Path("imported").write_text(json.dumps(list(sys.modules)))
    """
    result = run(source, "--setup-show")
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*SETUP*_agentic_test*")
    names = json.loads((pytester.path / "imported").read_text())
    assert {n.partition(".")[2] for n in names if n.startswith("agentic_test.")} <= MAY_IMPORT


@pytest.mark.slow
def test_a_first_use_inside_a_test_knows_what_came_before(run, pytester):
    result = run(
        """
        from calls import *

        def test_skipped():
            pytest.skip()

        def test_a():
            with block("both.json"):
                say("a")

        def test_b():
            with block("both.json"):
                say("b")
    """,
        "--cassette-mode=record",
    )
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(["cassettes:*"])
    assert len(json.loads((pytester.path / "both.json").read_text())["exchanges"]) == 2
    last_run = json.loads((pytester.path / ".agentic-test/last-pytest-run").read_text())
    assert last_run["doubt"] == "it skipped test_late.py::test_skipped"


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["function", "module"])
def test_a_first_use_inside_a_fixture_sees_the_test_fail(run, pytester, scope):
    run(f"""
        from calls import *

        @pytest.fixture(scope="{scope}")
        def recorded():
            with block("failed.json"):
                yield

        def test_a(recorded):
            say("a")
            assert False
    """).assert_outcomes(failed=1)
    assert json.loads((pytester.path / "failed.json").read_text())["incomplete"]


@pytest.mark.slow
@pytest.mark.parametrize("fixtures", ["", "tmp_path"])
def test_a_first_use_inside_a_test_fails_it_for_a_swallowed_miss(run, fixtures):
    result = run(f"""
        import contextlib

        def test_a({fixtures}):
            from agentic_test import cassette_function

            ask = cassette_function("missing.json", lambda: int, mode="replay")
            with contextlib.suppress(Exception):
                ask()

        def test_b():
            pass
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["FAILED*test_a*"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["request.getfixturevalue('cassette')", "request.applymarker(pytest.mark.cassette)"]
)
def test_a_fixture_may_ask_for_the_first_cassette(run, pytester, use):
    run(f"""
        from calls import *

        @pytest.fixture
        def asking(request):
            {use}

        def test_a(asking):
            say("a")
    """).assert_outcomes(passed=1)
    assert (pytester.path / "cassettes/test_late/test_a.json").exists()


@pytest.mark.slow
def test_a_first_use_inside_pytest_raises_may_expect_a_miss(run):
    run("""
        import pytest

        def test_a():
            from agentic_test import CassetteError

            with pytest.raises(CassetteError):
                from agentic_test import cassette_function

                cassette_function("missing.json", lambda: int, mode="replay")()
    """).assert_outcomes(passed=1)


@pytest.mark.slow
def test_a_first_use_while_sys_modules_is_patched_leaves_later_cassettes_watched(run, pytester):
    result = run("""
        import sys
        from unittest import mock

        import httpx2
        from calls import *

        def test_a():
            with mock.patch.dict(sys.modules, torch=mock.Mock()), block("a.json"):
                say("a")

        @pytest.fixture
        def recorded():
            with block("b.json"):
                yield

        def test_b(recorded):
            say("b")
            assert False
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.no_fnmatch_line("*outside a cassette*")
    assert json.loads((pytester.path / "b.json").read_text())["incomplete"]
