"""A file that many tests name is parsed once, and each test still has it to itself."""

import re
from pathlib import Path

import pytest
from support.command import ROOT
from support.loopback import as_json, ask, echo

from agentic_test import load_trace

pytestmark = pytest.mark.slow


def test_it_is_parsed_twice_however_many_tests_replay_it(suite, pytester):
    run = suite("""
        from unittest import mock
        from agentic_test.cassette.storage import file_format

        file_format.read = mock.Mock(wraps=file_format.read)

        @pytest.mark.cassette("one.json", allow_unused=True)
        @pytest.mark.parametrize("text", "abcde")
        def test_say(text):
            assert say(text) == f"You said: {text}"
            print("parsed", file_format.read.call_count)
    """)
    run("--cassette-mode=update").assert_outcomes(passed=5)
    result = run("--cassette-mode=replay", "-s")
    result.assert_outcomes(passed=5)
    assert re.findall(r"parsed (\d+)", result.stdout.str())[-1] == "2"


@pytest.mark.parametrize("tick", [2, -1000], ids=["a new file", "a file that counts as old"])
def test_a_recording_answers_once_in_each_test_and_an_edited_file_is_read_again(suite, tick):
    run = suite(f"""
        import pathlib
        from agentic_test.cassette.storage import parsed_files

        parsed_files._SECONDS_PER_TICK = {tick}

        pytestmark = pytest.mark.cassette("one.json", allow_unused=True)

        @pytest.mark.parametrize("number", range(3))
        def test_say(number):
            assert say("a") == "You said: a"

        def test_twice():
            say("a")
            say("a")

        def test_edit():
            path = pathlib.Path("one.json")
            path.write_text(path.read_text().replace("You said", "You sang"))

        def test_after_the_edit():
            assert say("a") == "You sang: a"
    """)
    run("-k", "test_say").assert_outcomes(passed=3)
    result = run("--cassette-mode=replay")
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(["FAILED*test_twice*"])


def test_editing_a_trace_changes_no_other_test(suite, server):
    server.answer = lambda _: ask("find", order={"id": 7})
    run = suite(f"""
        import httpx2

        @pytest.mark.cassette("one.json", allow_unused=True)
        @pytest.mark.parametrize("number", range(4))
        def test_ask(number, cassette):
            body = {{"model": "m", "messages": [{{"role": "user", "content": "a"}}]}}
            httpx2.post("{server.url}/v1/messages", json=body | {{"max_tokens": 9}})
            order = cassette.trace.tool_calls[0].arguments["order"]
            assert order == {{"id": 7}}
            if number:
                order.clear()
    """)
    run("-k", "0").assert_outcomes(passed=1)
    run("--cassette-mode=replay").assert_outcomes(passed=4)


@pytest.mark.parametrize("mode", ["auto", "record", "update"])
def test_four_times_the_tests_is_four_times_the_work(suite, mode):
    def work(tests):
        run = suite(f"""
            from unittest import mock
            from agentic_test.cassette.matching import index
            from agentic_test.cassette.matching.keys import Matcher
            from agentic_test.cassette.storage import file_format, writing

            counter = mock.Mock()
            owners = dict(key=Matcher, _read_body=file_format, _spread=writing, encode=index)
            for name, owner in owners.items():
                def counted(*args, real=getattr(owner, name)):
                    counter()
                    return real(*args)
                setattr(owner, name, counted)

            def look_up(number):
                return [number]

            @pytest.mark.cassette("{tests}.json", allow_unused=True, tools="test_agent:look_up")
            @pytest.mark.parametrize("number", range({tests}))
            def test_say(number):
                assert say(f"{{look_up(number)}}") == f"You said: [{{number}}]"

            import atexit
            atexit.register(lambda: print("work", counter.call_count))
        """)
        for one in (mode, "replay"):
            result = run(f"--cassette-mode={one}")
            result.assert_outcomes(passed=tests)
            yield int(re.findall(r"work (\d+)", result.stdout.str())[-1])

    for large, small in zip(list(work(20)), work(5), strict=True):
        assert large < 5 * small


def test_editing_what_an_mcp_server_said_changes_no_other_test(suite):
    run = suite(f"""
        import asyncio, sys
        from mcp import Client, StdioServerParameters

        async def take_a_parameter():
            script = r"{ROOT / "tests/support/mcp_server.py"}"
            server = StdioServerParameters(command=sys.executable, args=[script])
            async with Client(server) as client:
                return (await client.list_tools()).tools[0].input_schema["properties"].popitem()

        @pytest.mark.cassette("one.json", allow_unused=True, mcp=True)
        @pytest.mark.parametrize("number", range(4))
        def test_list(number):
            assert asyncio.run(take_a_parameter())[0] == "order"
    """)
    run().assert_outcomes(passed=4)


def test_threads_that_add_to_it_lose_nothing(suite, pytester):
    run = suite("""
        import random, time
        from concurrent.futures import ThreadPoolExecutor
        from agentic_test import use_cassette
        from agentic_test.cassette.storage import parsed_files

        def after_a_pause(*args, real=parsed_files.replace, **changes):
            time.sleep(random.random() / 100)
            return real(*args, **changes)

        parsed_files.replace = after_a_pause

        def record(text):
            with use_cassette("one.json"):
                say(text)

        def test_first():
            record("first")

        def test_threads():
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(record, map(str, range(60))))
    """)
    run("--cassette-mode=update").assert_outcomes(passed=2)
    assert len(load_trace(pytester.path / "one.json").calls) == 61


@pytest.mark.parametrize("unfinished", ["a", "b", "c"])
@pytest.mark.parametrize("how", ["an outage", "a failure", "a failure before any call"])
def test_auto_finishes_a_new_file_whichever_test_did_not(
    suite, server, monkeypatch, how, unfinished
):
    run = suite(f"""
        import os

        @pytest.mark.cassette("one.json", allow_unused=True)
        @pytest.mark.parametrize("text", "abc")
        def test_say(text):
            fails = os.getenv("FAILS") == text
            assert not (fails and {how!r} == "a failure before any call")
            say(text)
            assert not (fails and {how!r} == "a failure")
            assert say(f"{{text}} again") == f"You said: {{text}} again"
    """)
    if how == "an outage":
        down = f"{unfinished} again".encode()
        server.answer = lambda sent: as_json({}, 503) if down in sent.data else echo(sent)
    monkeypatch.setenv("FAILS", unfinished)
    run().assert_outcomes(passed=2, failed=1)
    monkeypatch.delenv("FAILS")
    server.answer = echo
    run().assert_outcomes(passed=3)
    assert len(server.requests) == 6 + (how == "an outage")
    run("--cassette-mode=replay").assert_outcomes(passed=3)
    assert "incomplete" not in Path("one.json").read_text()
