"""Record the examples' cassettes again from the scripted server. See cassettes/README.md."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.environment import DUMMY_KEYS, OFFLINE, base_urls
from support.loopback import Loopback
from support.scripted import shop_model, support_model

ROOT = Path(__file__).parents[1]
SHOP = ROOT / "examples" / "shop"


def run(model, *command, cwd=ROOT):
    with Loopback(model) as server:
        variables = OFFLINE | DUMMY_KEYS | base_urls(server.url) | {"AGENTIC_RECORD": "1"}
        subprocess.run(
            [sys.executable, "-m", *command], cwd=cwd, env=os.environ | variables, check=True
        )


def record_starter():
    example = ROOT / "src" / "agentic_test" / "cli" / "starter" / "example"
    shutil.rmtree(example / "cassettes", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        for command in (["init"], ["run", "--format", "text"]):
            run(support_model, "agentic_test", *command, cwd=folder)
        for take in Path(folder).glob("cassettes/*/*/*.json"):
            target = example / f"{take.relative_to(folder)}.in"
            target.parent.mkdir(parents=True)
            shutil.copy(take, target)


if __name__ == "__main__":
    run(support_model, "pytest", "-q", "examples", "--ignore", SHOP, "-k", "not real_small_model")
    record_starter()
    shutil.rmtree(SHOP / "cassettes", ignore_errors=True)
    run(shop_model, "agentic_test", "run", "--format", "text", cwd=SHOP)
