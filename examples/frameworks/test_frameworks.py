"""One test for each SDK and framework. Only the marker is ours."""

import pytest
from agents import Runner
from frameworks import agents_by_sdk

QUESTION = "Where is order 1042?"


@pytest.mark.cassette("cassettes/frameworks/anthropic.json")
def test_anthropic():
    assert "DHL" in agents_by_sdk.on_anthropic()(QUESTION)


@pytest.mark.cassette("cassettes/frameworks/google_genai.json")
def test_google_genai():
    assert "DHL" in agents_by_sdk.on_google_genai()(QUESTION)


@pytest.mark.cassette("cassettes/frameworks/boto3.json")
def test_boto3():
    assert "DHL" in agents_by_sdk.on_boto3()(QUESTION)


@pytest.mark.cassette("cassettes/frameworks/pydantic_ai.json")
async def test_pydantic_ai():
    result = await agents_by_sdk.on_pydantic_ai().run(QUESTION)
    assert "DHL" in result.output


@pytest.mark.cassette("cassettes/frameworks/langgraph.json")
def test_langgraph():
    state = agents_by_sdk.on_langgraph().invoke({"messages": [("user", QUESTION)]})
    assert "DHL" in state["messages"][-1].content


@pytest.mark.cassette("cassettes/frameworks/openai_agents.json")
async def test_openai_agents():
    result = await Runner.run(agents_by_sdk.on_openai_agents(), QUESTION)
    assert "DHL" in result.final_output
