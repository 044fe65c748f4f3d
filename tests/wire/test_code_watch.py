"""The code watch beside the garbage collector and audit hooks, which interrupt any code."""

import gc
import sys
import threading

import pytest
from support.calls import new_python

from agentic_test.wire import garbage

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
    with watching(seen := {}, sys.exit):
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


def test_one_threads_collection_hides_nothing_of_another():
    collecting, done, answers = threading.Event(), threading.Event(), []

    class Garbage:
        def __del__(self):
            answers.append(garbage.is_in_collection(sys._getframe()))
            collecting.set(), done.wait(10)

    def collect():
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    before = list(gc.callbacks)
    with garbage.COLLECTIONS.held():
        (thread := threading.Thread(target=collect)).start()
        assert collecting.wait(10)
        answers.append(garbage.is_in_collection(sys._getframe()))
        done.set(), thread.join()
    assert (answers, gc.callbacks) == ([True, False], before)
