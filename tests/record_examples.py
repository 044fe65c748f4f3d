"""Record the examples' cassettes again from the scripted server. See cassettes/README.md.

Name projects of `examples/` as arguments to record only those.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.code_model import code_model
from support.environment import DUMMY_KEYS, OFFLINE, base_urls
from support.loopback import Loopback
from support.pausing_agents import refund_model
from support.receipts import PRICES, receipt, receipts_model
from support.scripted import shop_model, support_model

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
# The examples that are projects with eval files, each with the model that answers it.
PROJECTS = {
    "shop": shop_model,
    "code_agent": code_model,
    "approval": refund_model,
    "receipts": receipts_model,
}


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


def record_tests():
    projects = [f"--ignore={settings.parent}" for settings in EXAMPLES.glob("*/pyproject.toml")]
    run(support_model, "pytest", "-q", "examples", *projects, "-k", "not real_small_model")


def record_project(name):
    model, folder = PROJECTS[name], EXAMPLES / name
    if name == "receipts":
        for title, prices in PRICES.items():
            (folder / "evals" / "photos" / f"{title}.png").write_bytes(receipt(*prices))
    shutil.rmtree(folder / "cassettes", ignore_errors=True)
    run(model, "agentic_test", "run", "--format", "text", cwd=folder)


if __name__ == "__main__":
    if not sys.argv[1:]:
        record_tests()
        record_starter()
    for name in sys.argv[1:] or PROJECTS:
        record_project(name)
