"""Amazon Bedrock, and boto3."""

import os
import re
from collections.abc import Mapping

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.provider import UNNAMED_ERROR, Provider, SendingMethods

_MODEL_PATH = r"/(endpoints|runtimes)/.+/(async-)?invocations|/guardrail/|/async-invoke"


def fallback_region() -> str:
    """The region for replay, if none is set. Any will do: matching ignores the host."""
    return os.environ.get("AWS_REGION") or "us-east-1"


class _Bedrock(Provider):
    """Its URL depends on the region, and it names errors in headers."""

    def default_url(self) -> str:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return f"https://bedrock-runtime.{region}.amazonaws.com"

    def required_variables(self) -> dict[str, str]:
        return {"AWS_DEFAULT_REGION": fallback_region()}

    def sent_by_sdk(self, headers: Mapping[str, str], path: str) -> bool:
        # boto3 serves all of AWS, so only its signature or path shows that a call is for a model.
        if "botocore/" not in headers.get("user-agent", "").lower():
            return False
        is_signed_for_bedrock = "/bedrock/aws4_request" in headers.get("authorization", "")
        return is_signed_for_bedrock or bool(re.match(_MODEL_PATH, path))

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
        r"(.+\.)?(bedrock-(agent-)?runtime|bedrock-mantle|runtime(-fips)?\.sagemaker)(-fips)?"
        r"\..+\.(amazonaws\.com(\.cn)?|api\.aws)"
    ),
    unread_generation_pattern=r"/agents/.+/sessions/[^/]+/text$",
    parameter_header_pattern=(
        r"x-amzn-bedrock-(guardrail\w+|performanceconfig-\w+|service-tier|trace)"
        r"|x-amzn-sagemaker-(target-[\w-]+|inference-component|custom-attributes|inputlocation"
        r"|enable-explanations)"
    ),
    output_token_fields=("outputTokens", "outputTokenCount", "generation_token_count"),
    credential_modules=(
        *("botocore.session", "botocore.signers", "aiobotocore.session", "aiobotocore.signers"),
    ),
    credential_patches="agentic_test.dialects.bedrock.credentials",
    sending_methods=SendingMethods("_make_api_call", ("_make_api_call",)),
    request_error_codes=("validationException", "resourceNotFoundException"),
    outage_codes=(
        *("throttlingException", "internalServerException", "serviceUnavailableException"),
        *("modelStreamErrorException", "modelTimeoutException", "ServiceQuotaExceededException"),
        *("ModelErrorException", "ModelStreamErrorException"),
    ),
    stored_headers=(
        "x-amzn-errortype",
        "x-amz-bedrock-agent-session-id",
        "x-amzn-bedrock-agent-content-type",
        "x-amzn-bedrock-knowledge-base-session-id",
        "x-amzn-sagemaker-custom-attributes",
        "x-amzn-sagemaker-content-type",
        "x-amzn-sagemaker-outputlocation",
        "x-amzn-invoked-production-variant",
    ),
    protocol_fields=("redactedContent|toolUseId|stopReason|contentType",),
    structure_fields=(
        *("toolConfig", "toolSpec", "toolChoice", "tool", "systemTool", "toolUse", "toolResult"),
        *("start", "document", "image", "video", "cachePoint", "reasoningContent", "reasoningText"),
        *("outputConfig", "textFormat", "structure", "jsonSchema", "additionalModelRequestFields"),
        *("messageStart", "messageStop", "contentBlockStart", "contentBlockDelta"),
    ),
    named_fields=("toolSpec", "tool", "systemTool", "toolUse", "jsonSchema"),
    user_data_fields=("input", "json", "requestMetadata"),
    binary_fields=("bytes",),
    stream_index_fields=("contentBlockIndex",),
    stream_block_fields=("delta",),
    stream_whole_fields=("input", "json"),
)
