"""OpenAI, and the providers that serve its APIs."""

from agentic_test.dialects.json_access import Json, first, obj, text
from agentic_test.dialects.provider import Provider, SendingMethods


class _OpenAI(Provider):
    """Its APIs have errors in places other than the top level."""

    def error_in_payload(self, payload: Json) -> Json:
        # The Responses API puts it in the response, Realtime in that response's status, and
        # OpenRouter in the choice.
        return (
            obj(payload, "response", "error")
            or obj(payload, "response", "status_details", "error")
            or obj(first(payload, "choices"), "error")
        )

    def describes_a_job(self, payload: Json) -> bool:
        if "custom_id" in payload:  # It is one of a batch's results.
            return True
        return text(payload, "object").startswith(("fine_tuning.", "eval.", "agent.", "video"))


def _key_pattern(prefix: str) -> str:
    return rf"{prefix}[-_](?=[\w-]*\d)[\w-]{{20,}}"


OPENAI = _OpenAI(
    name="openai",
    dialect="openai-chat",
    base_url="https://api.openai.com/v1",
    base_url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    host_pattern=r"(.+\.)?api\.openai\.com",
    user_agent_pattern=r"(Async)?(Azure)?OpenAI/|Agents/Python",
    sdk_packages=("openai",),
    websocket_path_pattern=r"/(v1|openai)/(realtime|responses)\b",
    download_path_pattern=r"/content$",
    output_token_fields=("completion_tokens", "output_tokens"),
    login_user_packages=("litellm",),
    telemetry_paths=("/v1/traces/ingest",),
    # The anthropic and groq SDKs come from the same generator, so this fits them too.
    sending_methods=SendingMethods("get_api_list", ("request",)),
    request_error_codes=(
        *("invalid_request_error", "invalid_prompt", "context_length_exceeded", "content_filter"),
        *("bio_policy", "misalignment_policy_violation", "image_content_policy_violation"),
        *("invalid_image", "invalid_image_format", "invalid_base64_image", "invalid_image_url"),
        *("invalid_image_mode", "image_too_large", "image_too_small", "image_file_too_large"),
        *("image_parse_error", "unsupported_image_media_type", "empty_image_file"),
        *("image_file_not_found", "invalid_value"),
    ),
    outage_codes=(
        *("server_error", "rate_limit_exceeded", "insufficient_quota", "vector_store_timeout"),
        "invalid_api_key",
    ),
    key_pattern=_key_pattern("sk"),
    protocol_fields=(
        r"(call|tool_call|item|response|previous_response|file|container|request|approval_request)_id",
        r"(assistant|thread|run|conversation|vector_store|batch|(input|output|error)_file)_id",
        r"(native_)?finish_reason|system_fingerprint|encrypted_\w+|service_tier|created_at",
        r"obfuscation|phase|thought_signature",
    ),
    structure_fields=(
        *("messages", "choices", "message", "delta", "content", "input", "output", "item", "part"),
        *("response", "data", "tools", "tool_calls", "tool_choice", "function", "function_call"),
        *("functions", "custom", "response_format", "json_schema", "text", "format", "action"),
        *("annotation", "annotations", "audio", "container", "file", "summary", "reasoning"),
        *("error", "reasoning_details", "extra_content", "google", "incomplete_details", "usage"),
        *("results", "executed_tools", "x_groq", "frames", "session", "sources", "conversation"),
        "operation",
    ),
    named_fields=(
        *("tools", "tool_choice", "function", "function_call", "functions", "custom"),
        *("json_schema", "format"),
    ),
    user_data_fields=("arguments", "input", "metadata", "variables"),
    binary_fields=("data", "b64_json", "embedding", "file_data", "result"),
    token_list_fields=("logprobs",),
    stream_index_fields=("index", "item_id", "output_index", "content_index", "summary_index"),
    stream_block_fields=("delta",),
    stream_whole_fields=("arguments", "input", "response", "logprobs"),
)


OPENAI_COMPATIBLE = (
    Provider(
        name="groq",
        dialect="openai-chat",
        base_url="https://api.groq.com/openai/v1",
        base_url_variable="GROQ_BASE_URL",
        api_path="/openai/v1",
        key_variables=("GROQ_API_KEY",),
        sdk_packages=("groq",),
        host_pattern=r"(.+\.)?api\.groq\.com",
        user_agent_pattern=r"(Async)?Groq/",
        key_pattern=_key_pattern("gsk"),
    ),
    Provider(
        name="mistral",
        dialect="openai-chat",
        base_url="https://api.mistral.ai/v1",
        base_url_variable="MISTRAL_BASE_URL",
        key_variables=("MISTRAL_API_KEY",),
        sdk_packages=("mistralai",),
        host_pattern=r"((.+\.)?api|codestral)\.mistral\.ai",
    ),
    Provider(
        name="deepseek",
        dialect="openai-chat",
        base_url="https://api.deepseek.com",
        base_url_variable="DEEPSEEK_BASE_URL",
        key_variables=("DEEPSEEK_API_KEY",),
        host_pattern=r"(.+\.)?api\.deepseek\.com",
    ),
    Provider(
        name="openrouter",
        dialect="openai-chat",
        base_url="https://openrouter.ai/api/v1",
        base_url_variable="OPENROUTER_BASE_URL",
        key_variables=("OPENROUTER_API_KEY",),
        host_pattern=r"(.+\.)?openrouter\.ai",
    ),
    Provider(
        name="azure",
        key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        host_pattern=r".+\.(openai|(services|models|inference)\.ai)\.azure\.(com|us|cn)",
        path_pattern=r"^/openai/(deployments|v1)/",
        sdk_packages=("azure.ai.inference",),
        login_packages=("azure.identity", "azure.core", "msal"),
        token_path_pattern=r"^/metadata/identity/oauth2/token$",
    ),
    Provider(
        name="xai",
        key_variables=("XAI_API_KEY",),
        host_pattern=r"(.+\.)?api\.x\.ai",
        key_pattern=_key_pattern("xai"),
        grpc_path_pattern=r"^/xai_api\.",
    ),
    Provider(
        name="together",
        key_variables=("TOGETHER_API_KEY",),
        sdk_packages=("together",),
        host_pattern=r"(.+\.)?api\.together\.(xyz|ai)",
    ),
    Provider(
        name="fireworks",
        key_variables=("FIREWORKS_API_KEY",),
        host_pattern=r"(.+\.)?api\.fireworks\.ai",
    ),
    Provider(
        name="cerebras",
        key_variables=("CEREBRAS_API_KEY",),
        sdk_packages=("cerebras.cloud",),
        host_pattern=r"(.+\.)?api\.cerebras\.ai",
        key_pattern=_key_pattern("csk"),
    ),
    Provider(
        name="perplexity",
        host_pattern=r"(.+\.)?api\.perplexity\.ai",
        key_pattern=_key_pattern("pplx"),
    ),
    Provider(
        name="voyage",
        key_variables=("VOYAGE_API_KEY",),
        sdk_packages=("voyageai",),
        host_pattern=r"(.+\.)?api\.voyageai\.com",
    ),
    Provider(name="databricks", path_pattern=r"^/serving-endpoints/[^/]+/invocations$"),
    Provider(name="zai", host_pattern=r"(.+\.)?api\.z\.ai"),
    Provider(name="moonshot", host_pattern=r"(.+\.)?api\.moonshot\.(ai|cn)"),
    Provider(name="sambanova", host_pattern=r"(.+\.)?api\.sambanova\.ai"),
    Provider(name="deepinfra", host_pattern=r"(.+\.)?api\.deepinfra\.com"),
    Provider(name="huggingface", host_pattern=r"router\.huggingface\.co"),
)
