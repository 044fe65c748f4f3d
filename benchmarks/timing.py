"""Time rivals side by side, so that a busy machine slows them alike."""

import gc
import random
import statistics
import time


def medians(contenders, seconds=6.0, least=3):
    """The median time of each function, over rounds in which each runs once, in shuffled order."""
    times = {name: [] for name in contenders}
    order, names = random.Random(0), list(contenders)
    for function in contenders.values():
        function()
    spent = dict.fromkeys(names, 0.0)
    share = seconds / len(names)
    while due := [n for n in names if spent[n] < share * (1 + 8 * (len(times[n]) < least))]:
        for name in order.sample(due, len(due)):
            gc.collect(1)
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
            spent[name] += times[name][-1]
    return {name: statistics.median(values) for name, values in times.items()}


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
