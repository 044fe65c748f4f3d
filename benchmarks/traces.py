"""The time and the memory to load an export, and how they grow with its size."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

from timing import cpu_of, table

SAMPLE = Path(__file__).parents[1] / "tests/trace/exports/openai-openinference+openllmetry.json"
# What differs between conversations: ids, times, arguments, results and every text.
_VARYING = re.compile(
    r'(?P<id>(?<=Id": ")\w{8})|(?P<time>(?<=UnixNano": ")\d+)'
    r'|(?P<word>(call|reply)_\d|(?<=\\")[78](?=\\)|assistant(?=\.)|orders|shipped|Thank|welcome)'
)


def write_export(path, megabytes):
    """Write conversations that all differ. One starts every 0.1 ms, so hundreds run at once."""
    sample, pieces, end = SAMPLE.read_text(), [], 0
    times = []
    for found in _VARYING.finditer(sample):
        pieces.append(sample[end : found.start()].replace("{", "{{").replace("}", "}}"))
        end = found.end()
        if found["time"]:
            pieces.append(f"{{times[{len(times)}]}}")
            times.append(int(found["time"]))
        else:
            pieces.append("{number:08x}" if found["id"] else found["word"] + "{number}")
    template = "".join(pieces) + sample[end:].replace("{", "{{").replace("}", "}}")
    with path.open("w") as file:
        number = 0
        while file.tell() < megabytes * 10**6:
            number += 1
            file.write(template.format(number=number, times=[t + number * 10**5 for t in times]))


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, that figure starts at the peak of the parent process.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    """The CPU time of json.loads, and the CPU time and the added peak memory of a load."""
    from agentic_test import load_traces

    def parse():
        with path.open() as lines:
            return sum(len(json.loads(line)) for line in lines)

    assert load_traces(SAMPLE)[0].tool_calls  # This does the imports.
    before, parsing = peak_bytes(), cpu_of(parse)
    took = cpu_of(lambda: [trace.tool_calls for trace in load_traces(path)])
    return (parsing + cpu_of(parse)) / 2, took, peak_bytes() - before


def main(folder, sizes=(20, 200)):
    rows, path, first = [], folder / "export.jsonl", None
    for megabytes in sizes:
        write_export(path, megabytes)
        # A process has one peak of memory, so each size gets its own.
        output = subprocess.check_output([sys.executable, __file__, path])
        parsing, took, memory = json.loads(output)
        first = first or (took, memory)
        times = [f"{took:.1f} s", f"{took / parsing:.1f}", f"{took / first[0]:.1f}"]
        rows.append(
            [f"{megabytes} MB", *times, f"{memory / 1e6:.0f} MB", f"{memory / first[1]:.1f}"]
        )
    growth = "in times the first"
    header = ["export", "CPU", "in times json.loads", growth, "memory", growth]
    table("Load an export with two instrumentations, and read its tool calls", header, rows)


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
