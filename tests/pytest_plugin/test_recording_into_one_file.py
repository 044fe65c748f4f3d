"""Tests that name one file: a recording run that passes must replay."""

import itertools

import pytest

pytestmark = pytest.mark.slow

RECORD, REPLAY = "--cassette-mode=record", "--cassette-mode=replay"
MARKED = """
    @pytest.mark.cassette("one.json")
    @pytest.mark.parametrize("text", {!r})
    def test_it(text): say(say(text))
"""
VERIFIED = """
    @pytest.mark.parametrize("text", "ab")
    def test_it(text):
        with use_cassette("one.json") as cassette: say(text)
        if text == {!r}: cassette.verify_exhausted()
"""
IN_BLOCKS = """
    @pytest.mark.parametrize("text", "abaa")
    def test_it(text, request):
        with use_cassette("one.json"): say(say(text) + request.node.name)
"""
XDIST = "-p", "xdist", "-n", "2"


@pytest.fixture(autouse=True)
def samples(server):
    numbers = itertools.count()
    server.answer = lambda _: f"sample {next(numbers)}"


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (MARKED.format("ab"), ()),
        (MARKED.format("ab"), (RECORD, *XDIST)),
        (VERIFIED.format("a"), (RECORD,)),
        (VERIFIED.format("b"), (RECORD,)),
    ],
    ids=["marked", "xdist", "the first verifies", "the last verifies"],
)
def test_a_file_that_one_test_must_use_up_cannot_hold_the_calls_of_another(source, flags, suite):
    result = suite(source)(*flags)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*one.json was not saved: another test*allow_unused=True*"])


def test_tests_that_make_the_same_calls_may_both_use_it_up(suite):
    run = suite(MARKED.format("aa"))
    assert (run(RECORD).ret, run(REPLAY).ret) == (0, 0)


@pytest.mark.parametrize("flags", [(), (RECORD,), (RECORD, "-k", "test_it")])
def test_the_first_run_records_every_test(flags, suite, server):
    run = suite(IN_BLOCKS)
    result = run(*flags)
    assert result.ret == 0
    result.stdout.no_fnmatch_line("*keeps recordings*")
    run().assert_outcomes(passed=4)
    assert len(server.requests) == 6


def test_a_file_that_a_test_copies_only_replays_under_xdist(suite, server):
    run = suite("""
        import shutil

        def test_gold():
            with use_cassette("gold.json"): say("a")

        def test_copy():
            shutil.copy("gold.json", "copy.json")
            with use_cassette("copy.json"): say("changed")
    """)
    run("-p", "xdist", "-n", "1").assert_outcomes(passed=1, failed=1)
    assert len(server.requests) == 1
