"""The code watch beside the garbage collector and audit hooks, which interrupt any code."""

import gc
import threading

import pytest
from support.calls import new_python

from agentic_test.wire.code_watch import watching

# For one `count`, the collection begins when Python makes the frame for the profile function. The
# watch has ended by then, so the first event of the collector's callback removes that function.
ENDS_IN_A_COLLECTION = """
import gc
from agentic_test.wire import code_watch

def called(): pass
def watch(*_): pass

gc.callbacks.append(lambda *_: None)
gc.set_threshold(100)
for count in range(200):
    kept, ended = [None] * count, {watch}
    with code_watch.reporting(watch):
        gc.collect()
        for index in range(count):
            kept[index] = {index}
        code_watch._active -= ended  # As another thread would: this one gets no event.
        called()
"""
MANY_THREADS = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from agentic_test.wire.code_watch import watching

def work(_):
    with watching(seen := {}):
        (lambda: None)()
    assert "<lambda>" in [code.co_name for code in seen.values()]

sys.addaudithook(lambda event, _: event == "sys.setprofile" and time.sleep(0.001))
with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(100)))
"""


@pytest.mark.parametrize("program", [ENDS_IN_A_COLLECTION, MANY_THREADS], ids=["gc", "audit"])
def test_the_watch_breaks_no_program(program):
    result = new_python("-c", program, PYTHONMALLOC="debug")
    assert (result.returncode, result.stderr) == (0, "")


class Garbage:
    def __init__(self, finalizer):
        self.finalizer, self.cycle = finalizer, self

    def __del__(self):
        self.finalizer()


def names_in(seen):
    return {code.co_name for code in seen.values() if code.co_filename == __file__}


def own_work():
    pass


@pytest.mark.parametrize("place", [0, 99])
def test_what_a_collection_runs_is_not_the_blocks_code(place):
    ran = []

    def callback(phase, _):
        ran.append(phase)

    with watching({}):  # A library may add its callback on either side of ours.
        gc.callbacks.insert(place, callback)
    try:
        with watching(seen := {}):
            Garbage(lambda: ran.append("finalizer"))
            gc.collect()
            own_work()
    finally:
        gc.callbacks.remove(callback)
    assert set(ran) == {"start", "finalizer", "stop"}
    assert names_in(seen) == {"__init__", "own_work"}


def test_one_threads_collection_hides_nothing_of_another():
    collecting, done = threading.Event(), threading.Event()

    def collect():
        Garbage(lambda: collecting.set() or done.wait(10))
        gc.collect()

    with watching(seen := {}):
        thread = threading.Thread(target=collect)
        thread.start()
        assert collecting.wait(10)
        own_work()
        done.set()
        thread.join()
    assert "own_work" in names_in(seen)
