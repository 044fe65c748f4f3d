"""A test that failed live does not pass because it is replayed."""

import pytest
from support.loopback import as_json

pytestmark = pytest.mark.slow

KEY = "zq8Xk3Lm9Pw2Rt7Vb5Nc1Hd4"
LEAKS = """
KEY = os.environ["CRM_API_KEY"]
effects = []

def remove():
    effects.append(1)

@pytest.fixture(scope="module")
def greeting():
    return say("wide")

@pytest.fixture
def checked_later():
    said = []
    yield said
    assert KEY not in said[0]

@pytest.mark.cassette
def test_marked():
    assert KEY not in say("hi")

def test_after_a_block():
    with use_cassette("block.json"):
        said = say("hi")
    assert KEY not in said

def test_in_a_block():
    with use_cassette("inside.json"):
        assert KEY not in say("hi")

@pytest.mark.cassette
def test_of_a_fixture(greeting):
    say("clean")
    assert KEY not in greeting

@pytest.mark.cassette
def test_in_teardown(checked_later):
    checked_later.append(say("hi"))

@pytest.mark.cassette(tools="test_agent:remove")
def test_tool():
    say("clean"), remove()
    assert not effects

@pytest.mark.cassette
def test_fixed_in_the_application():
    say("clean")
    assert os.getenv("FIXED")
"""


@pytest.fixture(autouse=True)
def leaking(server, monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", KEY)
    server.answer = lambda request: "Fine." if b"clean" in request.data else f"It is {KEY}"


def test_a_live_failure_stands_until_the_test_changes(suite, server, monkeypatch):
    run = suite(LEAKS)
    run().assert_outcomes(failed=6, passed=1, errors=1)
    paid = len(server.requests)
    monkeypatch.setenv("FIXED", "1")
    for flags in ([], ["--cassette-mode=replay"]):
        result = run(*flags)
        result.assert_outcomes(failed=6, passed=1)
        result.stdout.fnmatch_lines(["*failed live*redaction*", "*the tool remove was replayed*"])
    suite(LEAKS.replace("assert not effects", "assert remove"))().assert_outcomes(
        failed=5, passed=2
    )
    assert len(server.requests) == paid
    server.answer = lambda _: "Fine."
    run("--cassette-mode=record").assert_outcomes(passed=7)
    run("--cassette-mode=replay").assert_outcomes(passed=7)


def test_an_outage_is_no_verdict_and_hides_no_leak(suite, server):
    run = suite("""
        @pytest.mark.cassette
        def test_leaks():
            said = say("hi"), say("clean")
            assert os.environ["CRM_API_KEY"] not in said[0]

        @pytest.mark.cassette
        def test_good():
            say("hi"), say("clean")
        """)
    good = server.answer
    server.answer = lambda r: as_json({}, 503) if b"clean" in r.data else good(r)
    run().assert_outcomes(failed=2)
    server.answer = good
    run().assert_outcomes(failed=1, passed=1)


def test_a_stale_recording_fails_a_test_that_is_expected_to_fail(suite, monkeypatch):
    run = suite("""
        import unittest

        @pytest.mark.xfail(strict=True)
        @pytest.mark.cassette
        def test_leaks():
            assert os.environ["CRM_API_KEY"] not in say("hi")

        @pytest.mark.cassette
        class TestCase(unittest.TestCase):
            @unittest.expectedFailure
            def test_known(self):
                assert say("clean") == "Other."
        """)
    run().assert_outcomes(xfailed=2)
    run("--cassette-mode=replay").assert_outcomes(xfailed=2)
    monkeypatch.setenv("SAY", "Please ")
    result = run("--cassette-mode=replay")
    result.assert_outcomes(failed=2)
    assert result.ret == 1
