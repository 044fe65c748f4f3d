"""A fixture's set-up, its teardown and its tests are replaced together or not at all."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from support.calls import PRELUDE, python
from support.command import replace_in, write
from support.loopback import as_json, messages_of

pytestmark = pytest.mark.slow

RECORD, UPDATE, REPLAY = (f"--cassette-mode={mode}" for mode in ("record", "update", "replay"))
XDIST = ("-p", "xdist", "-n", "2")
CONFTEST = """
@pytest.fixture(scope="session")
def summary():
    yield (text := say("summary"))
    say(f"teardown {text}")
"""
TESTS = """
pytestmark = pytest.mark.cassette

@pytest.fixture(scope="module")
def title(summary): return say(f"title {summary}")

@pytest.mark.parametrize("n", range(2))
def test_it(title, n):
    say(f"{__name__} {n} {title}")
    if os.getenv("AT") == f"{__name__} {n}":
        exec(os.environ["DO"])
"""
KILLER = """
import os, sys
replaced = []
def hook(event, arguments):
    if event == "os.rename" and "/cassettes/" in str(arguments[1]):
        replaced.append(1)
        len(replaced) < 3 or os._exit(9)
sys.addaudithook(hook)
"""


class Project:
    def __init__(self, server):
        self.down, self._server, numbers = "", server, itertools.count()

        def answer(request):
            if self.down and self.down in messages_of(request)[-1].text:
                return as_json({}, 429)
            return f"sample{next(numbers)}"

        server.answer = answer
        write("pyproject.toml", "")
        write("conftest.py", PRELUDE + CONFTEST)
        for name in ("test_a.py", "test_b.py"):
            write(name, PRELUDE + TESTS)

    def run(self, *flags, **variables):
        self._server.requests.clear()
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return python("-m", "pytest", "-q", "-p", "agentic_test", *flags, **variables)

    @property
    def paid(self):
        return sorted(
            messages_of(one)[-1].text.split(" sample")[0] for one in self._server.requests
        )


def files():
    return {path: path.read_bytes() for path in Path("cassettes").rglob("*.json")}


@pytest.fixture
def project(server):
    project = Project(server)
    assert project.run().returncode == 0 and len(files()) == 8
    return project


@pytest.mark.parametrize(
    ("down", "flags"), [("test_b 1", ()), ("teardown", ()), ("test_a 0", XDIST)]
)
def test_an_outage_replaces_nothing_and_the_next_run_pays_for_the_rest(project, down, flags):
    before, project.down = files(), down
    result = project.run(RECORD, *flags)
    assert result.returncode == 1 and "fixture-summary.json has new answers" in result.stdout
    assert files() == before
    project.down = ""
    assert (project.run(RECORD, *flags).returncode, project.paid) == (0, [down])
    assert all(before[path] != data for path, data in files().items())
    assert project.run(REPLAY).returncode == 0
    assert not [path for path in Path(".agentic-test").glob("*/*") if "lent" not in path.parts]


@pytest.mark.parametrize(
    "stop", ["raise KeyboardInterrupt", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 9)"]
)
def test_a_signal_replaces_nothing(project, stop):
    before = files()
    project.run(RECORD, AT="test_b 1", DO=stop)
    assert files() == before
    assert project.run(RECORD).returncode == 0
    assert set(project.paid) <= {"test_b 1", "teardown"}


@pytest.mark.parametrize(
    "part", [["test_a.py"], ["-k", "0"], ["test_a.py::test_it", "test_b.py::test_it[1]"]]
)
def test_a_part_keeps_the_fixture_or_fails_if_that_has_changed(project, part):
    assert project.run(RECORD, *part).returncode == 0 and "summary" not in project.paid
    before = files()
    replace_in("conftest.py", 'say("summary")', 'say("digest")')
    result = project.run(UPDATE, *part)
    assert result.returncode == 1 and f"in one run: pytest {UPDATE}" in result.stdout
    assert files() == before
    assert project.run(UPDATE).returncode == 0 and "digest" not in project.paid
    assert project.run(REPLAY).returncode == 0


def test_a_module_is_enough_for_its_own_fixture(project):
    replace_in("test_a.py", "title {", "heading {")
    assert project.run(UPDATE, "test_a.py").returncode == 0
    assert project.run(REPLAY).returncode == 0


def test_a_skipped_test_keeps_its_recording_and_a_new_one_holds_nothing_up(project):
    before = files()
    result = project.run(RECORD, AT="test_a 1", DO="pytest.skip()")
    assert result.returncode == 1 and "test_a.py::test_it[1] was not" in result.stdout
    assert files() == before
    next(path for path in before if "test_a" in path.parts and "it-1" in path.name).unlink()
    assert project.run(RECORD, AT="test_a 1", DO="pytest.skip()").returncode == 0


def test_a_fixture_is_asked_again_once_a_test_has_failed_twice_on_its_answer(project):
    asked = []
    for _ in range(3):
        project.run(RECORD, AT="test_a 0", DO="assert False")
        asked.append("summary" in project.paid)
    assert asked == [True, False, True]


def test_the_next_run_finishes_a_commit_that_was_killed(project):
    write("killer.py", KILLER)
    before = files()
    assert project.run(RECORD, "-p", "killer", PYTHONPATH=os.getcwd()).returncode == 9
    assert sum(before[path] != files()[path] for path in before) == 2
    assert project.run(REPLAY).returncode == 0


def test_a_run_does_not_save_on_top_of_a_fixture_that_another_run_has_replaced(project):
    again = f"[{sys.executable!r}, '-m', 'pytest', '-p', 'agentic_test', {RECORD!r}]"
    do = f"__import__('subprocess').run({again}, env=os.environ | dict(AT=''), check=True)"
    result = project.run(RECORD, "-k", "test_a and 0", AT="test_a 0", DO=do)
    assert "which another run has replaced" in result.stdout
    assert project.run(REPLAY).returncode == 0


def test_a_renamed_module_and_fixture_cost_nothing(project):
    Path("test_b.py").rename("test_c.py")
    replace_in("test_c.py", "{__name__} {n} {title}", "test_b {n} {title}")
    replace_in("test_a.py", "def title(", "def heading(")
    replace_in("test_a.py", "test_it(title, n):", "test_it(heading, n):\n    title = heading")
    assert (project.run(*XDIST).returncode, project.paid) == (0, [])
    assert project.run(REPLAY).returncode == 0


def test_tests_rest_on_a_cassette_that_their_fixture_opens_itself(server):
    project = Project(server)
    own = 'with use_cassette("cassettes/own.json"): text = say("summary")\n    yield text'
    replace_in("conftest.py", 'yield (text := say("summary"))', own)
    project.run()
    before, project.down = files(), "test_b 1"
    project.run(RECORD)
    assert files() == before
    project.down = ""
    assert (project.run(RECORD).returncode, project.run(REPLAY).returncode) == (0, 0)


# Ways in which `test_2` comes to rest on the answer that was given for `test_1`.
MARKED = "pytestmark = pytest.mark.cassette\n"
FIXTURE = "@pytest.fixture(scope={!r})\ndef base(): return say('base')\n"
USERS = "def test_1(base): say('1' + base)\ndef test_2(base): say('2' + base)\n"
RESTING = {
    "getfixturevalue": MARKED
    + FIXTURE.format("module")
    + "def test_1(base): say('1' + base)\n"
    + "def test_2(request): say('2' + request.getfixturevalue('base'))\n",
    "a class fixture with no class": MARKED + FIXTURE.format("class") + USERS,
    "blocks": """
def say_in(name, text):
    with use_cassette(f"cassettes/{name}.json"): return say(text)
@pytest.fixture(scope="module")
def base(): return say_in("base", "base")
def test_1(base): say_in("1", "1" + base)
def test_2(base): say_in("2", "2" + base)
""",
    "one file": """
@pytest.mark.parametrize("n", "12")
def test_it(n):
    with use_cassette("cassettes/all.json"): say(n + say("base"))
""",
}


def recorded(server, tests):
    project = Project(server)
    write("conftest.py", ""), write("test_b.py", ""), write("test_a.py", PRELUDE + tests)
    assert project.run(UPDATE).returncode == 0
    return project


@pytest.mark.parametrize("tests", RESTING.values(), ids=RESTING)
def test_only_a_whole_run_replaces_an_answer_on_which_others_rest(server, tests):
    project = recorded(server, tests)
    for down, flags in (("", ["-k", "1"]), ("2sample", []), ("", XDIST)):
        project.down = down
        project.run(RECORD, *flags)
        assert project.run(REPLAY).returncode == 0
    before = files()
    assert (project.run(RECORD).returncode, project.run(REPLAY).returncode) == (0, 0)
    assert all(before[path] != data for path, data in files().items())


@pytest.mark.parametrize("scope", ["function", "module"])
@pytest.mark.parametrize("error", ["OSError", "KeyboardInterrupt"])
def test_a_teardown_that_raises_replaces_nothing(server, scope, error):
    teardown = "yield say('base'); say('a'); exec(os.getenv('DO', '')); say('b')"
    fixture = FIXTURE.format(scope).replace("return say('base')", teardown)
    project = recorded(server, MARKED + fixture + USERS)
    before = files()
    assert project.run(RECORD, DO=f"raise {error}").returncode
    assert files() == before


def test_a_fixture_that_drops_a_call_waits_for_its_tests(server):
    fixture = FIXTURE.format("module").replace("say('base')", "say('base') + say('more')")
    project = recorded(server, MARKED + fixture + USERS)
    before, project.down = files(), "2sample"
    replace_in("test_a.py", " + say('more')", "")
    assert project.run(UPDATE).returncode == 1 and files() == before


def test_a_block_inside_a_marked_test_waits_for_the_test(server):
    test = """
def test_it():
    with use_cassette("cassettes/plan.json"): plan = say("plan")
    say("do " + plan)
"""
    project = recorded(server, MARKED + test)
    before, project.down = files(), "do "
    assert project.run(RECORD).returncode == 1 and files() == before
    project.down = ""
    assert (project.run(RECORD).returncode, project.run(REPLAY).returncode) == (0, 0)


def test_a_run_that_exits_early_with_status_0_drops_nothing(server):
    stop = '(n):\n    if n == "2": exec(os.getenv("DO", ""))'
    project = recorded(server, RESTING["one file"].replace("(n):", stop))
    before = files()
    assert project.run(UPDATE, DO="pytest.exit('', 0)").returncode == 0 and files() == before


def test_a_recording_test_fails_if_its_code_catches_an_outage(server):
    project = recorded(server, MARKED + "def test_it(): say('first')")
    replace_in("test_a.py", "say('first')", "pytest.raises(Exception, say, 'second')")
    project.down = "second"
    result = project.run(UPDATE)
    assert result.returncode == 1 and "status 429, which is never recorded" in result.stdout
