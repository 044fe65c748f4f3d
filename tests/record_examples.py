"""Record the examples' cassettes again from the scripted server. See cassettes/README.md."""

import os
import subprocess
import sys
from pathlib import Path

from support.environment import DUMMY_KEYS, OFFLINE, base_urls
from support.loopback import Loopback
from support.scripted import support_model

ROOT = Path(__file__).parents[1]


def run(model, *command, cwd=ROOT):
    with Loopback(model) as server:
        variables = OFFLINE | DUMMY_KEYS | base_urls(server.url) | {"AGENTIC_RECORD": "1"}
        subprocess.run(
            [sys.executable, "-m", *command], cwd=cwd, env=os.environ | variables, check=True
        )


if __name__ == "__main__":
    run(support_model, "pytest", "-q", "examples", "-k", "not real_small_model")
