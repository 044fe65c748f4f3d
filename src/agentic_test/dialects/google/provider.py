"""Google's Gemini API and Vertex AI, and the google-genai SDK."""

from agentic_test.dialects.json_access import Json
from agentic_test.dialects.provider import Provider, SendingMethods


class _Google(Provider):
    """It uses the field name `response` for a tool's result."""

    def holds_user_data(self, holder: Json, key: str) -> bool:
        return key == "response" and "name" in holder  # A tool's result, beside the tool's name.


GOOGLE = _Google(
    name="google",
    aliases=("gemini",),
    dialect="gemini",
    base_url="https://generativelanguage.googleapis.com",
    base_url_variable="GOOGLE_GEMINI_BASE_URL",
    key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    host_pattern=r"generativelanguage\.googleapis\.com|(.+-)?aiplatform\.(.+\.)?googleapis\.com",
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
    protocol_fields=("modelVersion", "createTime"),
    user_data_fields=("args", "labels"),
    binary_fields=("data",),
    token_list_fields=("logprobsResult",),
    stream_index_fields=("index", "thought"),
    stream_whole_fields=("args", "response"),
)
