"""How the time to load an export grows with its size."""

import json
import re
import time
from pathlib import Path

from timing import table

from agentic_test import load_traces

SAMPLE = Path(__file__).parents[1] / "tests/trace/exports/openai-openinference+openllmetry.json"


def write_export(path, megabytes):
    batch = SAMPLE.read_text()
    with path.open("w") as file:
        for number in range(megabytes * 10**6 // len(batch)):
            file.write(re.sub(r'"traceId": "\w+"', f'"traceId": "{number:032x}"', batch))


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main(folder):
    rows, path, first = [], folder / "export.jsonl", None
    for megabytes in (20, 200):
        write_export(path, megabytes)
        parsing = seconds(lambda: sum(len(json.loads(line)) for line in path.open()))
        took = seconds(lambda: [trace.tool_calls for trace in load_traces(path)])
        first = first or took
        rows.append(
            [f"{megabytes} MB", f"{took:.1f} s", f"{took / parsing:.1f}", f"{took / first:.1f}"]
        )
    header = ["export", "load", "in times json.loads", "in times the first"]
    table("Load an export with two instrumentations, and read its tool calls", header, rows)
