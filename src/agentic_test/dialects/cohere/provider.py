"""Cohere's service."""

from agentic_test.dialects.json_access import Json, obj
from agentic_test.dialects.provider import UNNAMED_ERROR, Provider


class _Cohere(Provider):
    """It reports some failures only as a finish reason."""

    def error_in_payload(self, payload: Json) -> Json:
        # A generation that failed on Cohere's side ends with one of these reasons.
        reasons = payload.get("finish_reason"), obj(payload, "delta").get("finish_reason")
        return {"type": UNNAMED_ERROR} if "ERROR" in reasons or "TIMEOUT" in reasons else {}


COHERE = _Cohere(
    name="cohere",
    base_url="https://api.cohere.com",
    base_url_variable="CO_API_URL",
    key_variables=("CO_API_KEY", "COHERE_API_KEY"),
    host_pattern=r"(.+\.)?api\.cohere\.(com|ai)",
    sdk_packages=("cohere",),
    user_agent_pattern=r"cohere/",
    protocol_fields=("input_type|generation_id",),
    user_data_fields=("documents",),
    user_data_lists=("documents",),
)
