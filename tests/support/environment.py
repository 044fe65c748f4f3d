"""Variables that keep every SDK on loopback."""

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "PYDANTIC_AI_NO_BANNER": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "MISTRAL_SDK_TELEMETRY": "false",
    "AGNO_TELEMETRY": "false",
}
DUMMY_KEYS = {
    "OPENAI_API_KEY": "sk-dummy-openai-0123456789",
    "ANTHROPIC_API_KEY": "sk-ant-dummy-0123456789",
    "GEMINI_API_KEY": "dummy-gemini-0123456789",
    "MISTRAL_API_KEY": "dummy-mistral-0123456789",
    "CO_API_KEY": "dummy-cohere-0123456789",
    "AWS_ACCESS_KEY_ID": "AKIADUMMY0123456789A",
    "AWS_SECRET_ACCESS_KEY": "dummy-aws-secret-0123456789",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def base_urls(url):
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
        "GOOGLE_GEMINI_BASE_URL": url,
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url,
        "CO_API_URL": url,
        "OLLAMA_HOST": url,
    }
