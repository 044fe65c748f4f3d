"""Time rivals side by side, so that a busy machine slows them alike."""

import gc
import random
import statistics
import time
import tracemalloc
from functools import partial


def wall_time_of(function):
    gc.collect(1)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def ratios(contenders, seconds=24.0):
    """The first function's median time, and the median ratio to it of each other one."""
    timed = {name: partial(wall_time_of, one) for name, one in contenders.items()}
    return reported_ratios(timed, seconds)


def reported_ratios(contenders, seconds):
    """The same for functions that return the seconds that they took.

    Each round runs every function once, in shuffled order, and gives one ratio for each. A function
    that has used its share of the time sits the later rounds out, after three at least.
    """
    base = next(iter(contenders))
    order, rounds = random.Random(0), []
    spent = dict.fromkeys(contenders, 0.0)
    share = seconds / len(contenders)
    contenders[base]()
    while due := [n for n in contenders if n != base and (len(rounds) < 3 or spent[n] < share)]:
        rounds.append({})
        for name in order.sample([base, *due], len(due) + 1):
            rounds[-1][name] = contenders[name]()
            spent[name] += rounds[-1][name]
    return statistics.median(times[base] for times in rounds), {
        name: statistics.median(times[name] / times[base] for times in rounds if name in times)
        for name in contenders
        if name != base
    }


def cpu_of(work, clock=time.process_time):
    """The CPU seconds of all threads, or those on another clock."""
    gc.collect()
    start = clock()
    work()
    return clock() - start


def few_times(timed, seconds=3.0):
    """The median of three results of a function that returns its time, or one if it is slow."""
    first = timed()
    return first if first > seconds else statistics.median([first, timed(), timed()])


def peak_of(work):
    """The most that Python holds during the work, beyond what it held before."""
    gc.collect()
    tracemalloc.start()
    work()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
