"""A file that many tests name is parsed once, and each test still has it to itself."""

import re

import pytest
from support.loopback import ask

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
def test_recording_four_times_the_tests_is_four_times_the_work(suite, pytester, mode):
    def work(tests):
        run = suite(f"""
            from unittest import mock
            from agentic_test.cassette.matching.keys import Matcher
            from agentic_test.cassette.storage import file_format, writing

            counter = mock.Mock()
            for name, owner in dict(key=Matcher, _read_body=file_format, _spread=writing).items():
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
        result = run(f"--cassette-mode={mode}")
        result.assert_outcomes(passed=tests)
        run("--cassette-mode=replay").assert_outcomes(passed=tests)
        return int(re.findall(r"work (\d+)", result.stdout.str())[-1])

    assert work(20) < 5 * work(5)


def test_editing_the_result_of_a_tool_changes_no_other_test(suite):
    run = suite("""
        def look_up():
            return {"items": [1]}

        @pytest.mark.cassette("one.json", allow_unused=True, tools="test_agent:look_up")
        @pytest.mark.parametrize("number", range(4))
        def test_look_up(number):
            assert look_up()["items"].pop() == 1
    """)
    run().assert_outcomes(passed=4)
    run("--cassette-mode=replay").assert_outcomes(passed=4)
