"""Real provider traffic, read in place from beside the checkout."""

import base64
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.loopback import Raw

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="../shared/corpus is absent"))


def conversations(api="*"):
    """Every conversation, as a test parameter. The quick loop takes one in ten."""
    return [
        pytest.param(
            path, id=f"{path.parent.name}/{path.stem}", marks=[pytest.mark.slow] if n % 10 else []
        )
        for n, path in enumerate(sorted(CORPUS.glob(f"{api}/*.json")))
    ] or [ABSENT]


def exchanges_of(path):
    return json.loads(path.read_bytes())["exchanges"]


def target(exchange):
    parts = urlsplit(exchange["request"]["url"])
    return parts.path + (f"?{parts.query}" if parts.query else "")


def raw_answer(exchange):
    response = exchange["response"]
    if "json" in response:
        body = json.dumps(response["json"]).encode()
    else:
        body = (
            response["text"].encode()
            if "text" in response
            else base64.b64decode(response["base64"])
        )
    return Raw(body, response["content_type"], response["status"])
