"""Plain chat calls through httpx2, for tests that are about the cassette and not about an SDK."""

import json
import os
import ssl
import subprocess
import sys

import httpx2

from support import warm

CHAT = "/v1/chat/completions"
# Loading the system's certificates for each client would take most of the tests' time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def user(text):
    return {"role": "user", "content": text}


def body(*messages, **fields):
    turns = [user(message) if isinstance(message, str) else message for message in messages]
    return {"model": "m", "messages": turns, **fields}


def post(server, sent, path=CHAT, headers=None):
    with httpx2.Client(verify=NO_CERTIFICATES) as client:
        return client.post(server.url + path, content=json.dumps(sent), headers=headers)


def say(server, *messages, **fields):
    return post(server, body(*messages, **fields)).json()["choices"][0]["message"]["content"]


def python(*arguments, **options):
    """A module is run in a warm process, and anything else in a new one."""
    return (warm_python if arguments[0] == "-m" else new_python)(*arguments, **options)


def warm_python(*arguments, cwd=None, modules=(), **variables):
    """The process has imported our package, pytest, openai and `modules` already."""
    environment = os.environ | variables
    return _run(warm.command(*arguments, environment=environment, modules=modules), cwd, variables)


def new_python(*arguments, cwd=None, **variables):
    return _run([sys.executable, *map(str, arguments)], cwd, variables)


def _run(command, cwd, variables):
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )


# The start of a test module that a test writes.
PRELUDE = """
import os, httpx2, pytest
from agentic_test import *

def say(text):
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    sent = {"model": "m", "messages": [{"role": "user", "content": os.getenv("SAY", "") + text}]}
    return httpx2.post(url, json=sent).json()["choices"][0]["message"]["content"]
"""
