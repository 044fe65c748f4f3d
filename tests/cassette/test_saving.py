"""A recording is replaced only by a run that is known to be whole."""

import asyncio
import io
import unittest
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calls import body, post, say
from support.loopback import Raw, as_json

from agentic_test import EvalCase, EvalCheck, EvalSuite, use_cassette

pytestmark = pytest.mark.filterwarnings("ignore::agentic_test.errors.CassetteWarning")

ERRORS = [KeyboardInterrupt, SystemExit, asyncio.CancelledError, AssertionError, GeneratorExit]
FAILURES = [
    *(as_json({}, status) for status in (401, 429, 500)),
    Raw([b'data: {"error": {"type": "server_error"}}\n\n'], "text/event-stream"),
    Raw(b"not gzip", headers={"content-encoding": "gzip"}),
]


@settings(max_examples=60)
@given(
    stop_at=st.integers(0, 3),
    way=st.sampled_from([*ERRORS, *FAILURES]),
    mode=st.sampled_from(["record", "update"]),
    as_take=st.booleans(),
)
def test_the_earlier_recording_replays_after_a_run_that_stopped(
    server, path, stop_at, way, mode, as_take
):
    def run(mode, word, stop_at=None):
        def agent(_):
            for number in range(4):
                if number == stop_at and way in ERRORS:
                    raise way
                server.answer = lambda _, number=number: way if number == stop_at else word
                with suppress(Exception):  # It falls back, and so hides a provider's failure.
                    post(server, body(f"{word} {number}"))
            return "done"

        if as_take:
            suite = EvalSuite("s", [EvalCase.text("c", "hi", [EvalCheck.succeeded()])])
            return [t.outcome for t in suite.run(agent, cassettes="takes", mode=mode).trials]
        with use_cassette(path, mode=mode) as cassette:
            agent("hi")
        cassette.verify_exhausted()
        return ["passed"]

    # An agent that raises after an answer has a verdict, and its take is whole.
    if as_take and way in ERRORS and way is not KeyboardInterrupt:
        stop_at = 0
    run("record", "old")
    with suppress(*ERRORS):
        run(mode, "new", stop_at)
    assert run("replay", "old") == ["passed"]


@pytest.mark.parametrize("base", [unittest.TestCase, unittest.IsolatedAsyncioTestCase])
def test_unittests_clean_up_does_not_hide_a_failure(base, server, path):
    class Test(base):
        def setUp(self):
            self.enterContext(use_cassette(path, mode="record"))

        def runTest(self):
            say(server, "new")
            self.fail()

    with use_cassette(path):
        say(server, "old")
    before = path.read_bytes()
    assert unittest.TextTestRunner(io.StringIO()).run(Test()).failures
    assert path.read_bytes() == before
