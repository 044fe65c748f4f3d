"""`Server`: an MCP server as a cassette knows it.

Its label tells it from the other servers of a test. The label is the same on every machine and
holds no credential, so it has only the plain words of the server's command or URL.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from agentic_test.redaction import credentials
from agentic_test.redaction.credentials import looks_random
from agentic_test.wire.messages import Request, lowercase_headers

_WORD = re.compile(r"[@A-Za-z][\w@./-]{0,79}")
# A long flag, with its value if that is one word.
_FLAG = re.compile(r"(--[a-z][a-z-]{0,39})(?:(=[A-Za-z][\w-]{0,39})|=.*)?", re.S)
_SCRIPT = re.compile(r"\.(py|[cm]?js|ts|sh|rb|jar|exe)$")
_SECRET_NAME = re.compile(r"auth|key|token|secret|pass|credential|header", re.I)


class Server(NamedTuple):
    """`identity` is its whole command or URL, which is never stored. `url` is set for HTTP."""

    label: str
    identity: str
    secrets: tuple[str, ...]
    url: Request | None = None


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("-") and "=" not in argument and bool(_SECRET_NAME.search(argument))


def _plain_words(arguments: Sequence[str]) -> Iterator[str]:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if _is_secret_flag(before) or looks_random(argument.rpartition("=")[2]):
            continue
        if flag := _FLAG.fullmatch(argument):
            yield flag[1] if _is_secret_flag(flag[1]) or not flag[2] else argument
        elif _SCRIPT.search(argument):
            yield from _WORD.findall(PureWindowsPath(argument).name)[:1]
        elif _WORD.fullmatch(argument):
            yield argument


def _secrets_of_command(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if looks_random(value) or (_SECRET_NAME.search(name) and not value.startswith("/")):
            yield value
    for text in (*arguments, *environment.values()):
        yield from credentials.in_text(text)
    for before, argument in zip(["", *arguments], arguments, strict=False):
        value = re.split(r"[= ]", argument)[-1]
        is_named = _is_secret_flag(before) or (
            "=" in argument and _is_secret_flag(argument.partition("=")[0])
        )
        if (is_named and not value.startswith(("/", "-", "./"))) or (
            looks_random(value) and (_SECRET_NAME.search(before + argument) or "/" not in value)
        ):
            yield value


def stdio_server(parameters: Any) -> Server:
    """The server that these `StdioServerParameters` start."""
    command, arguments = str(parameters.command), list(map(str, parameters.args))
    program = re.sub(r"[\d.]*$", "", PureWindowsPath(command).stem)  # python3.12 is python.
    label = " ".join([program, *_plain_words(arguments)])
    secrets = tuple(_secrets_of_command(arguments, parameters.env or {}))
    return Server(label, repr([command, arguments]), secrets)


def http_server(url: str, headers: Mapping[str, str]) -> Server:
    """The server at a URL. On this machine the port does not count, since it often changes."""
    request = Request("POST", url, lowercase_headers(headers.items()))
    segments = request.parts.path.rstrip("/").split("/")
    host = "localhost" if request.loopback else request.host
    label = host + "/".join("*" if looks_random(segment) else segment for segment in segments)
    secrets = (*credentials.in_request(request), *filter(looks_random, segments))
    return Server(label, url, secrets, request)
