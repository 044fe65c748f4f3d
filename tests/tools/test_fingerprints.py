"""A recorded tool is stale once its code, or that of a function that it called, has changed."""

import asyncio
import cProfile
import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import anyio.to_thread
import pytest
import trio
from support.agents import FRAMEWORKS, script
from support.calls import python
from support.command import _fresh_project_imports, command, replace_in, write
from support.loopback import ask

from agentic_test import CassetteMismatchError, use_cassette
from agentic_test.api.whole_run import whole_run
from agentic_test.project.run import current_run
from agentic_test.project.settings import find_project
from agentic_test.tools.fingerprints import ToolFingerprints
from agentic_test.wire.code_watch import watching

pytestmark = pytest.mark.usefixtures("keys")

APP = """
import json
from prices import price

def quote(item: str):
    RAN.append(item)
    if item == "gift":
        return wrap()
    return json.dumps(price(item))

def wrap():
    return "wrapped"

RAN = []
"""
PRICES = "def price(item):\n    return len(item) * 2\n"


@pytest.fixture(autouse=True)
def project():
    write("pyproject.toml", "")
    write("app.py", APP)
    write("prices.py", PRICES)


def run(item="tea", mode=None, path="a.json", after_import=lambda: None):
    """Call the tool as a new process would. Returns its result, and whether it really ran."""
    with _fresh_project_imports(), use_cassette(path, tools="app:quote", mode=mode):
        after_import()
        return sys.modules["app"].quote(item), bool(sys.modules["app"].RAN)


def stored(path="a.json"):
    entries = json.loads(Path(path).read_text())["facts"]["tool_code"].values()
    return sorted([line.split()[1] for line in entry["functions"]] for entry in entries)


def test_a_changed_helper_is_named_and_update_runs_the_tool():
    assert (run(), run()) == (("6", True), ("6", False))
    assert stored() == [["app.py:quote", "prices.py:price"]]
    before = Path("a.json").read_text()
    assert (run(mode="update"), Path("a.json").read_text()) == (("6", False), before)
    write("prices.py", f"'''\n{PRICES}def end(): pass\n'''\n" + PRICES.replace("2", "3"))
    with pytest.raises(CassetteMismatchError, match=r"stale: prices.py:price changed\.\n.*update"):
        run()
    assert (run(mode="update"), run(), len(stored())) == (("9", True), ("9", False), 1)


def test_a_change_is_known_before_any_tool_is_called():
    def any_changed():
        with _fresh_project_imports(), use_cassette("a.json") as cassette:
            return ToolFingerprints(cassette._recorder).any_changed()

    run()
    assert not any_changed()
    replace_in("prices.py", "* 2", "* 3")
    assert any_changed()


def test_comments_moves_and_functions_that_did_not_run_change_nothing():
    run()
    replace_in("app.py", '"wrapped"', '"boxed"')
    replace_in("app.py", "    RAN.append", '    """Quote."""\n\n    # Why.\n    RAN.append')
    replace_in("app.py", "from prices", "from pricing.costs")
    os.remove("prices.py")
    write("pricing/costs.py", f"import os\n\n\n{PRICES}")
    assert run() == ("6", False)
    replace_in("pricing/costs.py", "* 2", "* 3")
    write("build/lib/prices.py", PRICES)
    with pytest.raises(CassetteMismatchError, match="price changed"):
        run()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from new import cost as price", "it now uses new.py:cost"),
        ("", "price is no longer defined"),
    ],
)
def test_an_unchanged_function_that_the_tool_no_longer_reaches_is_no_evidence(line, message):
    run()
    write("new.py", "def cost(item): return 0")
    replace_in("app.py", "from prices import price", line)
    with pytest.raises(CassetteMismatchError, match=message):
        run()


@pytest.mark.parametrize("folder", ["env/site-packages", "vendor", "../elsewhere"])
def test_installed_packages_do_not_count(folder, monkeypatch):
    os.mkdir("inner"), monkeypatch.chdir("inner")
    write("pyproject.toml", ""), write("app.py", APP), write("vendor/x-1.dist-info/RECORD", "")
    write(f"{folder}/prices.py", PRICES)
    monkeypatch.syspath_prepend(Path(folder).resolve())
    try:
        run()
    finally:
        sys.modules.pop("prices")
    assert stored() == [["app.py:quote"]]


def test_methods_properties_lambdas_decorators_and_cached_functions_count():
    source = """
import functools
def logged(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args)
    return wrapper
@functools.cache
def rate(): return 2
rate()
RULES = {"a": lambda n: n, "b": lambda n: -n}
class Item:
    @property
    def size(self): return sum(map(lambda n: n, [3]))
    @size.setter
    def size(self, value): raise TypeError
@logged
def price(item): return RULES["a"](Item().size * rate())
"""
    write("prices.py", source)
    run()
    replace_in("prices.py", "TypeError", "ValueError")
    replace_in("prices.py", ', "b"', ',\n "b"')
    assert run() == ("6", False)
    edits = {"rate": "return 2", "Item.size": "[3]", "<lambda>": '"a": lambda n: n'}
    for name, old in (edits | {"logged.wrapper": "function(*args)"}).items():
        write("prices.py", source.replace(old, f"{old} * 2"))
        with pytest.raises(CassetteMismatchError, match=f"stale: prices.py:{name} changed"):
            run()


def test_an_edit_during_the_recording_run_makes_it_stale():
    assert run(after_import=lambda: replace_in("prices.py", "* 2", "* 3")) == ("6", True)
    with pytest.raises(CassetteMismatchError, match="price changed"):
        run()


@pytest.mark.slow
def test_updating_one_test_of_a_shared_file_does_not_vouch_for_another():
    test = """
import agentic_test, app, pytest
@pytest.mark.parametrize("item", ["tea", "gift"])
def test_quote(item):
    with agentic_test.use_cassette("a.json", tools="app:quote"):
        app.quote(item)
"""
    write("test_app.py", test)

    def outcomes(*arguments):
        flags = "-p", "agentic_test.pytest_plugin", "-rfp", *arguments
        return python("-m", "pytest", *flags, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout

    assert "2 passed" in outcomes("--cassette-mode=update")
    replace_in("app.py", "RAN.append(item)", "RAN.append(item * 2)")
    assert "1 passed" in outcomes("--cassette-mode=update", "-k", "tea")
    assert "FAILED test_app.py::test_quote[gift]" in outcomes()
    assert "2 passed" in outcomes("--cassette-mode=update")
    assert "2 passed" in outcomes()


def test_a_recording_without_fingerprints_replays_but_not_one_that_lost_them():
    run()
    file = json.loads(Path("a.json").read_text())
    del file["facts"]
    write("a.json", file)
    with pytest.raises(CassetteMismatchError, match="fingerprints are missing"):
        run()
    del file["exchanges"][0]["response"]["json"]["code"]
    write("a.json", file)
    replace_in("prices.py", "* 2", "* 3")
    assert run() == ("6", False)


def test_allow_stale_accepts_a_changed_tool_and_reports_it():
    run()
    replace_in("prices.py", "* 2", "* 3")
    misses = []
    with whole_run(None, find_project(), "--allow-stale"):
        current_run().on_stale.append(misses.append)
        assert run() == ("6", False)
    assert [m.cause for m in misses] == ["the tool `quote` is stale: prices.py:price changed"]


def test_renew_accepts_an_edit_and_the_diff_shows_it_until_the_tool_runs_again():
    run()
    shutil.copy("a.json", "old.txt")
    assert command("cassette", "renew").stdout == "1 cassette checked, 0 renewed.\n"
    write("prices.py", "def price(item): return twice(len(item))\ndef twice(n): return n * 2")
    assert "renewed  a.json: prices.py:price\n" in command("cassette", "renew").stdout
    assert run() == run(mode="update") == ("6", False)
    diff = command("cassette", "diff", "old.txt", "a.json").stdout
    assert "renewed without running the tool" in diff and "+ prices.py:price" in diff
    assert "renewed" in command("cassette", "show", "a.json").stdout
    assert "0 problems." in command("cassette", "check").stdout
    replace_in("prices.py", "* 2", "* 3")
    with pytest.raises(CassetteMismatchError, match="twice changed"):
        run()
    assert run(mode="update") == ("9", True)
    assert "renewed" not in Path("a.json").read_text()


@pytest.mark.parametrize(
    ("imports", "call"), [("from sums import twice", "twice"), ("import sums", "sums.twice")]
)
def test_renew_follows_code_that_has_moved_to_another_module(imports, call):
    run()
    write("sums.py", "def twice(n): return n * 2")
    write("prices.py", f"{imports}\ndef price(item): return {call}(len(item))")
    assert command("cassette", "renew").returncode == 0 and run() == ("6", False)
    replace_in("sums.py", "* 2", "* 3")
    with pytest.raises(CassetteMismatchError, match="twice changed"):
        run()


def test_a_new_override_of_a_method_that_the_tool_ran_is_a_change():
    classes = "class Base:\n    def total(self): return 6\nclass Shop(Base):\n    pass\n"
    write("prices.py", classes + "def price(item): return Shop().total()")
    run()
    replace_in("prices.py", "pass", "def total(self): return undefined")
    with pytest.raises(CassetteMismatchError, match=r"now uses prices\.py:Shop\.total"):
        run()


def test_renew_follows_a_rename_and_refuses_what_it_cannot_read(monkeypatch):
    run()
    before = Path("a.json").read_text()
    write("prices.py", "def price(:")
    done = command("cassette", "renew")
    assert (done.returncode, Path("a.json").read_text()) == (1, before)
    assert "prices.py is not valid Python" in done.stderr
    write("prices.py", PRICES.replace("price", "cost"))
    write("app.py", APP.replace("import price", "import cost").replace("price(", "cost("))
    with monkeypatch.context() as patch:
        os.mkdir("other"), patch.chdir("other"), write("pyproject.toml", "")
        assert command("cassette", "renew", "../a.json").returncode == 0
    assert (run(), stored()) == (("6", False), [["app.py:quote", "app.py:wrap", "prices.py:cost"]])


@pytest.mark.slow
@pytest.mark.parametrize("make", FRAMEWORKS)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_concurrent_tools_of_a_framework_each_get_their_own_functions(make, kind, server):
    pause = "await asyncio.sleep(0.02)" if kind == "async def" else "time.sleep(0.02)"
    source = "import asyncio, time\n" + "".join(
        f"{kind} {name}():\n    {pause}\n    return help_{name}()\ndef help_{name}(): return 1\n"
        for name in "ab"
    )
    server.answer = script([ask("a", "1"), ask("b", "2")])

    def converse(source, mode=None):
        write("app.py", source)
        with _fresh_project_imports(), use_cassette("a.json", tools="*", mode=mode):
            app = find_project().load("app")
            return make(app.a, app.b)("hi")

    assert converse(source) == converse(f"# Note\n{source}") == "1 | 1"
    assert stored() == [["app.py:a", "app.py:help_a"], ["app.py:b", "app.py:help_b"]]
    with pytest.raises(CassetteMismatchError, match=r"tool b .* app.py:help_b changed"):
        converse(source.replace("help_b(): return 1", "help_b(): return 2"))
    assert converse(source.replace("return 1", "return 0 + 1"), "update") == "1 | 1"
    assert len(server.requests) == 2
    write("other.py", f"{kind} a(): return 2")
    with pytest.raises(CassetteMismatchError, match=r"now uses other.py:a"):
        converse(source.replace("return 1", "return 0 + 1") + "from other import a")


def test_the_coroutine_that_awaits_a_tool_is_no_part_of_it():
    source = """
import asyncio
async def quote():
    await asyncio.sleep(0)
async def agent():
    await quote()
"""
    write("app.py", source)
    with _fresh_project_imports(), use_cassette("a.json", tools="app:quote"):
        asyncio.run(sys.modules["app"].agent())
    assert stored() == [["app.py:quote"]]


def work():
    pass


def test_work_is_followed_into_threads_that_were_already_running():
    async def async_work():
        work()

    def in_thread():
        (thread := threading.Thread(target=work)).start()
        thread.join()

    async def in_worker(run_sync):
        await run_sync(int)
        with watching(seen := {}, pytest.fail):
            await run_sync(work)
        assert work.__code__ in seen.values()

    loop = asyncio.new_event_loop()
    (looping := threading.Thread(target=loop.run_forever)).start()
    try:
        with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
            executor.submit(int).result()
            for way in (
                in_thread,
                lambda: executor.submit(work).result(10),
                lambda: pool.apply(work),
                lambda: pool.starmap(work, [()]),
                lambda: asyncio.run_coroutine_threadsafe(async_work(), loop).result(10),
            ):
                with watching(seen := {}, pytest.fail):
                    way()
                assert work.__code__ in seen.values()
    finally:
        loop.call_soon_threadsafe(loop.stop), looping.join(), loop.close()
    asyncio.run(in_worker(anyio.to_thread.run_sync))
    trio.run(in_worker, trio.to_thread.run_sync)


LOSES_THE_WATCH = """
import importlib, sys

def deep():
    deep()

def price(item):
    try:
        {}
    except RecursionError:
        pass
    return vars(importlib.import_module("rates"))["".join(["ra", "te"])]()
"""


@pytest.mark.parametrize("how", ["deep()", "sys.setprofile(None)"])
def test_code_that_ran_after_the_watch_was_lost_counts_too(how):
    write("prices.py", LOSES_THE_WATCH.format(how))
    write("rates.py", "def rate():\n    return 6\n")
    assert (run(), run()) == (("6", True), ("6", False))
    write("rates.py", "def rate():\n    return 77\n")
    with pytest.raises(CassetteMismatchError, match=r"rates\.py:rate changed"):
        run()


def test_a_tracer_and_a_profiler_go_on_and_nothing_is_left_behind():
    traced, before = [], (sys.gettrace(), threading.Thread.start, ThreadPoolExecutor.submit)
    write(
        "prices.py",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def price(item):\n    with ThreadPoolExecutor() as pool:\n"
        "        return pool.submit(lambda: 6).result()",
    )
    sys.settrace(lambda frame, *_: traced.append(frame.f_code.co_name))
    try:
        with cProfile.Profile() as profile:
            run()
            work()
    finally:
        sys.settrace(before[0])
    assert "price" in traced and work.__code__ in [entry.code for entry in profile.getstats()]
    assert stored() == [["app.py:quote", "prices.py:price"]]
    assert (sys.getprofile(), threading.Thread.start, ThreadPoolExecutor.submit) == (
        None,
        *before[1:],
    )
