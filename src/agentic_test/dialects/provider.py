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


@dataclass(frozen=True, kw_only=True)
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
    # The ends of the paths to which its SDK sends telemetry. That is never recorded.
    telemetry_paths: Names = ()
    sending_methods: SendingMethods | None = None

    # The types or codes of errors that say nothing about the request, such as a rate limit, and
    # parts of their messages. A response with such an error is never recorded.
    outage_codes: Names = ()
    outage_messages: Names = ()

    # The response headers that its SDK needs, and those among them that hold a URL.
    stored_headers: Names = ()
    stored_url_headers: Names = ()
    # A regular expression for its keys, with which `cassette check` finds one.
    key_pattern: str = ""
    # Regular expressions for the names of protocol fields, which `redact=` must not change.
    protocol_fields: Names = ()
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

    def default_url(self) -> str:
        """The base URL that its SDK uses if `base_url_variable` is unset."""
        return self.base_url

    def current_url(self) -> str:
        """The base URL that its SDK would use now."""
        url = os.environ.get(self.base_url_variable) or self.default_url()
        return (url if "://" in url else f"http://{url}").rstrip("/")

    def required_variables(self) -> dict[str, str]:
        """Variables other than keys that its SDK cannot start without, with values for replay."""
        return {}

    def error_in_payload(self, payload: Json) -> Json:
        """The error that a response or an event reports somewhere other than under `error`."""
        return {}

    def error_in_headers(self, headers: Mapping[str, str]) -> Json:
        """The error that the headers of a response or of an event report."""
        return {}

    def holds_user_data(self, holder: Json, key: str) -> bool:
        """Whether `holder[key]` is the user's data, where the field's name alone cannot tell."""
        return False

    def sdk_error_class(self, headers: Mapping[str, str], body: bytes) -> type[Exception] | None:
        """The base class of the SDK's errors, if the SDK sent this request and would retry ours."""
        return None
