"""`VcrConfig`: one test's vcrpy configuration, applied by vcrpy's own code."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from http.client import responses
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace
from vcr import VCR
from vcr.cassette import Cassette, CassetteContextDecorator
from vcr.matchers import get_matchers_results
from vcr.persisters.filesystem import CassetteNotFoundError, FilesystemPersister
from vcr.request import Request as VcrRequest
from vcr.util import CaseInsensitiveDict

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.storage import vcr_reader
from agentic_test.cassette.storage.cassette_file import read_bytes
from agentic_test.cassette.storage.vcr_reader import StoredPair
from agentic_test.files import shown
from agentic_test.patching import CallPatch, Patcher
from agentic_test.redaction import RedactFunction
from agentic_test.wire.bodies import EmptyBody, FormBody, TextBody, parse_response_body
from agentic_test.wire.messages import Headers, Request, Response, without_transit_headers


class VcrConfig:
    """`arguments` are those of `use_cassette`. The `extra_files` are replayed after the test's."""

    def __init__(
        self, vcr: Any, name: str, arguments: Mapping[str, Any], extra_files: Sequence[Path] = ()
    ) -> None:
        self._merged = merged = vcr.get_merged_config(**{**arguments, "record_mode": "none"})
        transform = merged["path_transformer"]
        self.path = Path(transform(name) if transform else name).absolute()
        self.extra_files = [path for path in extra_files if path != self.path]
        self.allow_playback_repeats: bool = merged["allow_playback_repeats"]
        self.record_on_exception: bool = merged.get("record_on_exception", True)
        # Whether the project has said what counts in matching.
        self.has_own_matching = "match_on" in arguments or tuple(vcr.match_on) != VCR().match_on
        self._sensitive = dict(merged.get("filter_sensitive_data") or ())
        self._hidden = [
            (str(value), str(placeholder))
            for placeholder, value in self._sensitive.items()
            if value and not callable(value)
        ]

    def load(self, path: Path) -> list[StoredPair] | None:
        """The filtered interactions of a vcrpy file, or None if there is no such file."""
        if (pairs := self._read(path)) is None:
            return None
        stored = [request for request, _ in pairs], [response for _, response in pairs]
        accepted = inspect.signature(Cassette).parameters
        arguments = {name: value for name, value in self._merged.items() if name in accepted}
        arguments["persister"] = SimpleNamespace(load_cassette=lambda *_, **__: stored)
        return list(Cassette.load(**arguments, path=str(path)).data)

    def _read(self, path: Path) -> list[StoredPair] | None:
        persister, serializer = self._merged["persister"], self._merged["serializer"]
        if persister is FilesystemPersister:
            data = read_bytes(path)
            return None if data is None else vcr_reader.deserialized(data, shown(path), serializer)
        try:
            requests, responses, *_ = persister.load_cassette(str(path), serializer=serializer)
        except CassetteNotFoundError:
            return None
        return list(zip(requests, responses, strict=True))

    def filter_request(self, request: Request) -> Any:
        """The request as vcrpy would store it, or None if vcrpy would ignore it."""
        return self._merged["before_record_request"](from_live(request))

    def filter_response(self, request: Any, response: Response) -> Response | None:
        """The response as vcrpy would store it, or None if vcrpy would not."""
        filtered = self._merged["before_record_response"](from_response(response))
        if filtered is None:
            return None
        [(_, ours)] = vcr_reader.converted([(request, filtered)], "before_record_response")
        return replace(ours, cut=response.cut)

    def matches(self, request: Any, stored: Any) -> bool:
        """Whether two of vcrpy's requests match by `match_on`."""
        return not self.failed_matchers(request, stored)

    def failed_matchers(self, request: Any, stored: Any) -> list[str]:
        """The names of the matchers that tell two of vcrpy's requests apart."""
        _, failed = get_matchers_results(request, stored, self._merged["match_on"])
        return [name for name, _ in failed]

    def restored(self, response: Response) -> Response:
        """An answer from our file with the values of `filter_sensitive_data` put back."""
        data = response.data
        for value, placeholder in self._hidden:
            data = data.replace(placeholder.encode(), value.encode())
        if data == response.data:
            return response
        body = parse_response_body(data, response.headers.get("content-type", ""))
        return replace(response, body=body, raw=data)

    def redaction(self, then: RedactFunction | None) -> RedactFunction | None:
        """`filter_sensitive_data` followed by the setting `redact`, as one function."""

        def redact(text: str) -> str:
            for value, placeholder in self._hidden:
                text = text.replace(value, placeholder)
            return then(text) if then else text

        return redact if self._hidden else then

    @property
    def obstacle_to_recording(self) -> str | None:
        """An option that may keep a secret out of a file, and that we cannot apply to ours."""
        if self._merged.get("before_save_interaction"):
            return "before_save_interaction"
        if any(map(callable, self._sensitive.values())):
            return "a function in filter_sensitive_data"
        return None if self._merged["persister"] is FilesystemPersister else "a custom persister"


class InnerCassettes:
    """While its `patcher` is held, it notices the cassettes that a test opens with vcrpy itself."""

    def __init__(self) -> None:
        self._open: set[object] = set()
        self.patcher = Patcher(
            CallPatch(CassetteContextDecorator, "__enter__", self._enter),
            CallPatch(CassetteContextDecorator, "__exit__", self._exit),
        )

    @property
    def any_open(self) -> bool:
        """Whether one is open now."""
        return bool(self._open)

    def _enter(self, enter: Callable[..., Any], block: object) -> Any:
        cassette = enter(block)
        self._open.add(block)
        return cassette

    def _exit(self, leave: Callable[..., Any], block: object, *error: object) -> Any:
        self._open.discard(block)
        return leave(block, *error)


# A cassette does not store the host of a model call.
UNKNOWN_ORIGIN = "https://model.invalid"


def _as_written(headers: Mapping[str, str]) -> dict[str, str]:
    """A filter may test a name as the sender spells it, as in `name.startswith("X-")`."""
    spellings = headers.spellings if isinstance(headers, Headers) else {}
    return {spellings.get(name, name): value for name, value in headers.items()}


def from_live(request: Request) -> Any:
    """A request as vcrpy would have seen it."""
    headers = _as_written(request.headers)
    return VcrRequest(request.method, request.url, request.data or None, headers)


def from_recorded(request: RecordedRequest, like: Request | None = None) -> Any:
    """A stored request, with the headers and any missing host of the live request `like`."""
    origin = f"{like.parts.scheme}://{like.parts.netloc}" if like else UNKNOWN_ORIGIN
    body = request.body
    if isinstance(body, EmptyBody):
        text = None
    elif isinstance(body, TextBody):
        text = body.value
    elif isinstance(body, FormBody):
        text = urlencode(body.value, doseq=True)
    else:
        text = json.dumps(body.value)
    url = request.url if request.is_service_call else origin + request.url
    return VcrRequest(request.method, url, text, like.headers if like else {})


def from_response(response: Response) -> dict[str, Any]:
    """A response as vcrpy holds it."""
    headers = without_transit_headers(_as_written(response.headers).items())
    # Libraries differ in whether vcrpy sees the names in lower case, so either spelling is found.
    return {
        "status": {"code": response.status, "message": responses.get(response.status, "")},
        "headers": CaseInsensitiveDict({name: [value] for name, value in headers}),
        "body": {"string": response.data},
    }
