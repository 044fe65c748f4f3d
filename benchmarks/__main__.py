"""Run every benchmark, or those named: python benchmarks [NAME[:FUNCTION]...]

A function is one part of a benchmark, such as `replay:three_steps` or `scale:sharing`.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAMES = [
    "cold_start",
    "helpdesk",
    "replay",
    "tools",
    "sweep",
    "trials",
    "throughput",
    "rate_limits",
    "rows",
    "traces",
    "pages",
    "scale",
    "start",
    "coverage",
    "regression",
]

if not (ROOT / ".peers").is_dir():
    sys.exit("Run scripts/setup first.")
sys.path += [str(ROOT / "tests"), str(ROOT / ".peers" / "cassetter")]
os.environ |= importlib.import_module("support.environment").OFFLINE
names = sys.argv[1:] or NAMES
if len(names) > 1:
    # Each gets a new process: on Linux, a child's peak memory starts at that of its parent.
    statuses = [subprocess.call([sys.executable, ROOT / "benchmarks", name]) for name in names]
    sys.exit(any(statuses))
module, _, function = names[0].partition(":")
with tempfile.TemporaryDirectory() as folder:
    getattr(importlib.import_module(module), function or "main")(Path(folder))
