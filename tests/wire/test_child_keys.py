"""In replay, a child process gets placeholders in place of the keys."""

import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from support.calls import say

from agentic_test import use_cassette

pytestmark = pytest.mark.skipif(os.name == "nt", reason="it runs sh")
KEY = "sk-dummy-openai-0123456789"
SHOW = "echo $OPENAI_API_KEY $OTHER_NAME > seen"


def in_pool(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        Path("seen").write_text(pool.submit(os.getenv, "OPENAI_API_KEY").result())


STARTS = {
    "inherited": lambda: subprocess.run(SHOW, shell=True),
    "copied": lambda: subprocess.run(SHOW, shell=True, env=dict(os.environ)),
    "renamed": lambda: subprocess.run(SHOW, shell=True, env={"OTHER_NAME": KEY}),
    "system": lambda: os.system(SHOW),
    "posix_spawn": lambda: os.waitpid(os.posix_spawnp("sh", ["sh", "-c", SHOW], os.environ), 0),
    "pool": lambda: in_pool("spawn"),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_only_a_recording_run_hands_on_the_key(start, server, keys, path):
    for is_replay in (False, True):
        with use_cassette(path):
            say(server, "a")
            start()
            assert os.environ["OPENAI_API_KEY"] == KEY
        seen = Path("seen").read_text()
        assert (KEY not in seen, "placeholder" in seen) == (is_replay, is_replay)
