"""`Provider`: the facts about one model service and its SDK.

The provider modules import nothing heavy, because a pytest run in CI needs the names of the key
variables before it imports any test.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from agentic_test.dialects.json_access import Json

Names = tuple[str, ...]

# Stands in for the type of an error that has none. Such an error counts as an outage.
UNNAMED_ERROR = "without a type"


class SendingMethods(NamedTuple):
    """The methods through which a client sends all requests, for `cassette_model` to wrap.

    They apply to any class that has the attribute `marker`.
    """

    marker: str
    methods: Names


# With so many fields, generating `==` and `repr` would slow the start of every process.
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Provider:
    """A model service: where it is, how it is authenticated, and how it reports failures.

    Only `name` is required. For example:

        Provider(
            name="acme",
            dialect="acme-chat",
            base_url="https://api.acme.example/v1",
            base_url_variable="ACME_BASE_URL",
            key_variables=("ACME_API_KEY",),
            host_pattern=r"api\\.acme\\.example",
        )

    Gateways pass one provider's errors and fields through another's API, so the facts about
    failures and redaction apply to all traffic, whichever provider it goes to.
    """

    name: str
    # Other names that work in "provider:model".
    aliases: Names = ()
    # The dialect in which we ask "provider:model". If it is empty, that form is refused.
    dialect: str = ""

    base_url: str = ""
    # The end of `base_url` that its SDK adds by itself to the value of `base_url_variable`.
    api_path: str = ""
    # The variable from which its SDK reads another base URL. `agentic-test exec` sets it.
    base_url_variable: str = ""
    # The variables that hold its keys. Replay gives them placeholders, and their values are never
    # stored.
    key_variables: Names = ()
    # Variables that its SDK prefers to a key. `agentic-test exec` replaces them if they are set.
    token_variables: Names = ()

    # Regular expressions. A request that matches one is recorded even if no dialect can read it.
    # They match the whole host, the start of the User-Agent header, and any part of the path.
    host_pattern: str = ""
    user_agent_pattern: str = ""
    path_pattern: str = ""
    # The Python packages of its SDK. Whatever they send is recorded, wherever it goes.
    sdk_packages: Names = ()
    # Parts of the paths of its WebSocket and gRPC APIs. We cannot record those, and refuse them.
    websocket_path_pattern: str = ""
    grpc_path_pattern: str = ""
    # Parts of the paths at which it generates replies that no dialect reads.
    unread_generation_pattern: str = ""
    # Parts of the paths from which files are downloaded. A download keeps its exact bytes.
    download_path_pattern: str = ""
    # The request headers that are really parameters of its API. They count in matching.
    parameter_header_pattern: str = ""
    # The fields in which its responses count the tokens that were generated.
    output_token_fields: Names = ()

    # The libraries through which its SDK logs in, and other packages that log in to it.
    login_packages: Names = ()
    login_user_packages: Names = ()
    # Parts of the paths that give out access tokens without an OAuth grant.
    token_path_pattern: str = ""
    # For an SDK that must not find placeholders in the environment: the modules to patch instead,
    # and the module whose `patches(module, placeholder)` does that.
    credential_modules: Names = ()
    credential_patches: str = ""

    # The ends of the paths to which its SDK sends telemetry. That is never recorded.
    telemetry_paths: Names = ()
    sending_methods: SendingMethods | None = None

    # The types or codes of errors that are about the request. An error inside a stream, or in a
    # body with status 200, is recorded only if it has one of these or a status such as 400.
    request_error_codes: Names = ()
    # The types or codes of errors that say nothing about the request, such as a rate limit, and
    # parts of their messages. Such an error is never recorded, even with a status such as 400.
    outage_codes: Names = ()
    outage_messages: Names = ()

    # The response headers that its SDK needs, and those among them that hold a URL.
    stored_headers: Names = ()
    stored_url_headers: Names = ()
    # A regular expression for its keys, with which `cassette check` finds one.
    key_pattern: str = ""
    # Regular expressions for the names of protocol fields, which `redact=` must not change. Such a
    # field counts only at the top level, or in an object reached through `structure_fields`.
    protocol_fields: Names = ()
    structure_fields: Names = ()
    # Under these fields, `name` is the name of a tool or a schema.
    named_fields: Names = ()
    # An object under one of these fields is the user's data, even a field called `id` or `type`.
    user_data_fields: Names = ()
    # The same for the items of a list. A list under one of the fields above, such as a history
    # under `input`, is still part of the protocol.
    user_data_lists: Names = ()
    # Fields that may hold base64, which `redact=` must not change.
    binary_fields: Names = ()
    # Fields that repeat the text token by token. They are emptied if the text was redacted.
    token_list_fields: Names = ()
    # Fields that tell the texts of one stream apart, such as the index of a block.
    stream_index_fields: Names = ()
    # Fields of a stream event that open or continue a block. They are part of the same text.
    stream_block_fields: Names = ()
    # Fields of a stream event whose value is complete, and never a piece of a longer text.
    stream_whole_fields: Names = ()

    def __repr__(self) -> str:
        return f"<Provider {self.name}>"

    def default_url(self) -> str:
        """The base URL that its SDK uses if `base_url_variable` is unset."""
        return self.base_url

    def current_url(self) -> str:
        """The base URL that its SDK would use now."""
        url = os.environ.get(self.base_url_variable)
        url = url or self.default_url().removesuffix(self.api_path)
        if "://" not in url:
            url = f"http://{url}"
        return url.rstrip("/")

    def api_url(self) -> str:
        """The URL to which a dialect's path is added for our own requests."""
        url = self.current_url()
        return url if url.endswith((self.api_path, "/v1")) else url + self.api_path

    def required_variables(self) -> dict[str, str]:
        """The other variables that its SDK needs in another process, with values for replay."""
        return {}

    def token_headers(self) -> dict[str, str]:
        """The headers that authenticate our own request, if a token is set in place of a key."""
        return {}

    def sent_by_sdk(self, headers: Mapping[str, str], path: str) -> bool:
        """Whether its SDK sent this request, where neither User-Agent nor package can tell."""
        return False

    def error_in_payload(self, payload: Json) -> Json:
        """The error that a response or an event reports somewhere other than under `error`."""
        return {}

    def error_in_headers(self, headers: Mapping[str, str]) -> Json:
        """The error that the headers of a response or of an event report."""
        return {}

    def describes_a_job(self, payload: Json) -> bool:
        """Whether a response reports on a stored job, so that its `error` is part of the answer."""
        return False

    def holds_user_data(self, holder: Json, key: str) -> bool:
        """Whether `holder[key]` is the user's data, where the field's name alone cannot tell."""
        return False

    def sdk_error_class(self, headers: Mapping[str, str], body: bytes) -> type[Exception] | None:
        """The base class of the SDK's errors, if the SDK sent this request and would retry ours."""
        return None
