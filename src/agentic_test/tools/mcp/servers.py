"""`Server`: an MCP server as a cassette knows it.

Its label tells it from the other servers of a test. The label is the same on every machine and
holds no credential, so it has only the plain words of the server's command or URL. Its
details count in matching too: where its script is, or the query of its URL.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from agentic_test.cassette.matching.older import SERVER_QUERY, SERVER_SCRIPT
from agentic_test.redaction import credentials
from agentic_test.redaction.credentials import REDACTED, looks_random
from agentic_test.wire.messages import Request, lowercase_headers

_WORD = re.compile(r"[@A-Za-z][\w@./-]{0,79}")
# A long flag, with its value if that is one word.
_FLAG = re.compile(r"(--[a-z][a-z-]{0,39})(?:(=[A-Za-z][\w-]{0,39})|=.*)?", re.S)
_SCRIPT = re.compile(r"\.(py|[cm]?js|ts|sh|rb|jar|exe)$")
_SECRET_NAME = re.compile(r"auth|key|token|secret|pass|credential|header", re.I)
_SECRET_PARAMETER = re.compile(r"(auth|token|secret|pass|pwd|sig)$", re.I)
# Many packages have folders of these names, so the folder above says more.
_COMMON_FOLDERS = ("bin", "build", "dist", "lib", "out", "src")


class Server(NamedTuple):
    """`identity` is its whole command or URL, which is never stored. `url` is set for HTTP."""

    label: str
    identity: str
    secrets: tuple[str, ...]
    url: Request | None = None
    # For a command: the scripts and URLs in it, and the folder in which it runs.
    places: tuple[str, ...] = ()
    folder: Path | None = None

    @property
    def key(self) -> tuple[str, Path | None]:
        """What tells it from every other server of this process."""
        return self.identity, self.folder

    def details(self, root: Path) -> dict[str, Any]:
        """What counts in matching besides the label. `root` is the project's folder."""
        if self.url:
            return {SERVER_QUERY: _query_of(self.url)}
        folder = self.folder or root
        details: dict[str, Any] = {}
        names = []
        for place in self.places:
            if place.startswith(("http://", "https://")):
                remote = http_server(place, {})
                names.append(remote.label)
                details |= remote.details(root)
            else:
                names.append(_portable(folder / place, root))
        if not names and self.folder and root.resolve() in folder.resolve().parents:
            names.append(_portable(folder, root) + "/")
        return {SERVER_SCRIPT: " ".join(names)} | details


def _query_of(url: Request) -> dict[str, str]:
    """The parameters of a URL without credentials. A value that might be one counts by its hash."""
    query: dict[str, list[str]] = {}
    for name, value in parse_qsl(url.parts.query, keep_blank_values=True):
        is_named = credentials.is_credential_parameter(name) or credentials.kind_of_field(name)
        if is_named or _SECRET_PARAMETER.search(name):
            continue
        values = query.setdefault(name, [])
        if value in credentials.in_environment():
            values.append(REDACTED)
        elif looks_random(value):
            values.append(f"sha256 {hashlib.sha256(value.encode()).hexdigest()[:8]}")
        else:
            values.append(value)
    return {name: ", ".join(query[name]) for name in sorted(query)}


def _portable(path: Path, root: Path) -> str:
    """As much of a path as is the same on every machine."""
    path, root = path.parent.resolve() / path.name, root.resolve()
    temporary = Path(tempfile.gettempdir()).resolve()
    text = path.as_posix()
    if installed := re.search(r".*/(?:site-packages|dist-packages|node_modules)/(.*)", text):
        return installed[1]
    made_by_pytest = re.search(r"/pytest-of-[^/]*/pytest-\d+/(?:popen-gw\d+/)?[^/]+/(.*)", text)
    if made_by_pytest and not (path.is_relative_to(root) and "/pytest-of-" in root.as_posix()):
        return made_by_pytest[1]
    is_temporary = path.is_relative_to(temporary) and not root.is_relative_to(temporary)
    if path.is_relative_to(root) and not is_temporary:
        return path.relative_to(root).as_posix()
    if path.is_relative_to(temporary):  # The first folder has a random name.
        return "/".join(path.relative_to(temporary).parts[1:]) or f"*{path.suffix}"
    folder = path.parent
    while folder.name in _COMMON_FOLDERS:
        folder = folder.parent
    if root.is_relative_to(folder) or folder == Path.home():  # Its name is the machine's.
        return path.relative_to(folder).as_posix()
    return path.relative_to(folder.parent).as_posix()


def _places(command: str, arguments: Sequence[str]) -> Iterator[str]:
    """The scripts and URLs in a command. A program that is installed is known by its name."""
    is_installed = PureWindowsPath(command).parent.name in ("", "bin", ".bin", "Scripts")
    is_own = command.startswith(".") or (_SCRIPT.search(command) and not command.endswith(".exe"))
    if is_own and not is_installed:
        yield command
    for before, argument in zip(["", *arguments], arguments, strict=False):
        value = re.sub(r"^--[\w-]+=", "", argument)
        if _is_secret_flag(before) or before in ("-c", "-e") or value.endswith(".exe"):
            continue
        if _SCRIPT.search(value) or value.startswith(("http://", "https://")):
            yield value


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
    folder = Path(os.path.abspath(parameters.cwd or "."))
    if "--directory" in arguments[:-1]:  # uv changes to it.
        folder /= arguments[arguments.index("--directory") + 1]
    places = tuple(_places(command, arguments))
    identity = repr([command, arguments])
    if not places and not parameters.cwd and "--directory" not in arguments:
        return Server(label, identity, secrets)
    return Server(label, identity, secrets, places=places, folder=folder)


def http_server(url: str, headers: Mapping[str, str]) -> Server:
    """The server at a URL. On this machine the port does not count, since it often changes."""
    request = Request("POST", url, lowercase_headers(headers.items()))
    segments = request.parts.path.rstrip("/").split("/")
    host = "localhost" if request.loopback else request.host
    label = host + "/".join("*" if looks_random(segment) else segment for segment in segments)
    secrets = (*credentials.in_request(request), *filter(looks_random, segments))
    return Server(label, url, secrets, request)
