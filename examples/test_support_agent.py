from pathlib import Path

import pytest
from openai import OpenAI
from support_agent import support_agent

from agentic_test import cassette_model, cassette_of

CASSETTES = Path(__file__).parents[1] / "cassettes"


def test_order_status():
    client = cassette_model(CASSETTES / "order_status.json", live=OpenAI)
    assert "1042" in support_agent(client, "Where is order 1042?")
    cassette_of(client).verify_exhausted()


@pytest.mark.cassette("cassettes/smollm2.json")
def test_a_real_small_model_streams_an_answer():
    chunks = OpenAI().chat.completions.create(
        model="HuggingFaceTB/SmolLM2-360M-Instruct",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        max_tokens=30,
        stream=True,
    )
    assert "Paris" in "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
