"""Google's Gemini API and Vertex AI, and the google-genai SDK."""

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.provider import Provider, SendingMethods


class _Google(Provider):
    """It uses the field name `response` for a tool's result."""

    def holds_user_data(self, holder: Json, key: str) -> bool:
        return key == "response" and "name" in holder  # A tool's result, beside the tool's name.

    def describes_a_job(self, payload: Json) -> bool:
        return "name" in payload and ("done" in payload or "state" in payload)


GOOGLE = _Google(
    name="google",
    aliases=("gemini",),
    dialect="gemini",
    base_url="https://generativelanguage.googleapis.com",
    base_url_variable="GOOGLE_GEMINI_BASE_URL",
    key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    host_pattern=(
        r"(generativelanguage|(.+-)?aiplatform)\.(.+\.)?googleapis\.com|.+\.prediction\.vertexai\.goog"
    ),
    sdk_packages=("google.genai",),
    websocket_path_pattern=r"BidiGenerate",
    grpc_path_pattern=r"^/google\.(ai\.generativelanguage\.|cloud\.aiplatform\.\w+\.Prediction)",
    download_path_pattern=r":download$",
    output_token_fields=("candidatesTokenCount", "total_output_tokens"),
    login_packages=("google.auth", "google.oauth2"),
    token_path_pattern=r"^/computeMetadata/v1/instance/service-accounts/[^/]+/token$",
    user_agent_pattern=r"google-genai-sdk/",
    # The SDK uploads a file's bytes without its user agent.
    path_pattern=r"/upload/v1(alpha|beta)/(files$|fileSearchStores/)",
    sending_methods=SendingMethods(
        "async_request", ("request", "async_request", "request_streamed", "async_request_streamed")
    ),
    outage_messages=("API key not valid",),  # It comes with status 400.
    stored_headers=("x-goog-upload-status",),
    stored_url_headers=("x-goog-upload-url",),
    key_pattern=r"AIza[\w-]{35}",
    protocol_fields=(
        r"modelVersion|createTime|responseId|(finish|block)Reason|thoughtSignature|event_(type|id)",
        r"(response)?[mM]ime_?[tT]ype|(tool|task|traffic)Type|(previous_)?interaction_id",
    ),
    structure_fields=(
        *("contents", "candidates", "parts", "systemInstruction", "system_instruction", "requests"),
        *("functionCall", "functionResponse", "function_response", "toolCall", "toolResponse"),
        *("functionDeclarations", "function_declarations", "executableCode", "codeExecutionResult"),
        *("inlineData", "inline_data", "fileData", "file_data", "generationConfig"),
        *("usageMetadata", "promptFeedback", "setup", "turns", "serverContent", "modelTurn"),
        *("functionCalls", "functionResponses", "tool_response", "clientContent", "client_content"),
        *("interaction", "steps", "step", "outputs"),
    ),
    named_fields=(
        *("functionCall", "functionResponse", "function_response"),
        *("functionDeclarations", "function_declarations", "functionCalls", "functionResponses"),
    ),
    user_data_fields=("args", "labels"),
    binary_fields=("data",),
    token_list_fields=("logprobsResult",),
    stream_index_fields=("index", "thought"),
    stream_whole_fields=("args", "response"),
)
