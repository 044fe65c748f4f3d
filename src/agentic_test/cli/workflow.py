"""The text of the GitHub workflow, with the place from which it installs agentic-test."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from agentic_test.errors import InputError

_TEMPLATE = Path(__file__).parent / "starter" / "workflow.yml.in"
_DISTRIBUTION = "agentic-cassette"
# The extras that a test may need, each with what it installs.
_EXTRAS = {"cost": "genai-prices", "otlp": "opentelemetry-proto"}
_SSH = re.compile(r"^(?:ssh://)?git@([^:/]+)[:/]")
_USER = re.compile(r"(?<=://)[^/]*@")


def _git(folder: Path, *arguments: str) -> str:
    with suppress(OSError):
        command = ["git", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return ""


def _at_commit(url: str, commit: str) -> str | None:
    """A URL for pip that needs no key and holds none, or None if it is not on the web."""
    url = _USER.sub("", _SSH.sub(r"https://\1/", url))
    return f"git+{url}@{commit}" if url.startswith(("https://", "http://")) and commit else None


def _origin(project: Path) -> str | None:
    """Where this installation came from, if a runner can reach it. pip has recorded that."""
    record = json.loads(metadata.distribution(_DISTRIBUTION).read_text("direct_url.json") or "{}")
    url = record.get("url", "")
    if "vcs_info" in record:
        return _at_commit(url, record["vcs_info"]["commit_id"])
    if not url.startswith("file:"):
        return _USER.sub("", url).partition("?")[0] or None
    path = Path(url2pathname(urlsplit(url).path)).resolve()
    if path.is_relative_to(project):
        return f"./{path.relative_to(project).as_posix()}"
    if not (path / ".git").exists():
        return None
    return _at_commit(_git(path, "remote", "get-url", "origin"), _git(path, "rev-parse", "HEAD"))


def own_source(project: Path) -> str | None:
    """What pip takes to install the agentic-test that is running, with its extras, if known."""
    if not (origin := _origin(project.resolve())):
        return None
    present = [extra for extra, name in _EXTRAS.items() if any(metadata.distributions(name=name))]
    extras = f"[{','.join(present)}]" if present else ""
    return origin + extras if origin.startswith("./") else f"{_DISTRIBUTION}{extras} @ {origin}"


def workflow(source: str) -> str:
    """The workflow for this version of Python. `source` may be empty."""
    if "${{" in source or re.search(r"https?://[^/]*@", source):
        raise InputError(
            "--source is written into the workflow, so it cannot hold a user, a token or an "
            "expression. Give a public git URL, or a path in the repository."
        )
    text = _TEMPLATE.read_text("utf-8").replace("<python>", "{}.{}".format(*sys.version_info))
    return text.replace('"<source>"', json.dumps(source, ensure_ascii=False))
