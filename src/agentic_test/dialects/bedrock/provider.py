"""Amazon Bedrock, and boto3."""

import os
from collections.abc import Mapping

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.provider import UNNAMED_ERROR, Provider, SendingMethods


def _region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


class _Bedrock(Provider):
    """Its URL depends on the region, and it names errors in headers."""

    def default_url(self) -> str:
        return f"https://bedrock-runtime.{_region()}.amazonaws.com"

    def required_variables(self) -> dict[str, str]:
        # Any region will do: it is part of the host, which matching ignores.
        return {"AWS_DEFAULT_REGION": os.environ.get("AWS_REGION") or "us-east-1"}

    def error_in_headers(self, headers: Mapping[str, str]) -> Json:
        if kind := headers.get(":exception-type") or headers.get("x-amzn-errortype"):
            return {"type": kind.partition(":")[0]}
        return {"type": UNNAMED_ERROR} if headers.get(":message-type") == "error" else {}


BEDROCK = _Bedrock(
    name="bedrock",
    base_url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    key_variables=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    token_variables=("AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    host_pattern=(
        r"bedrock-(agent-)?runtime(-fips)?\..+\.amazonaws\.com|bedrock-mantle\..+\.api\.aws"
    ),
    sending_methods=SendingMethods("_make_api_call", ("_make_api_call",)),
    outage_codes=(
        "throttlingException",
        "internalServerException",
        "serviceUnavailableException",
        "modelStreamErrorException",
        "modelTimeoutException",
        "ServiceQuotaExceededException",
        "ModelErrorException",
        "ModelStreamErrorException",
    ),
    stored_headers=(
        "x-amzn-errortype",
        "x-amz-bedrock-agent-session-id",
        "x-amzn-bedrock-agent-content-type",
        "x-amzn-bedrock-knowledge-base-session-id",
    ),
    protocol_fields=("redactedContent",),
    user_data_fields=("input", "json", "requestMetadata"),
    binary_fields=("bytes",),
    stream_index_fields=("contentBlockIndex",),
    stream_block_fields=("delta",),
    stream_whole_fields=("input", "json"),
)
