"""Replay the support agent with no key and no network, then change its prompt."""

from pathlib import Path

from openai import OpenAI
from support_agent import support_agent

from agentic_test import CassetteMismatchError, use_cassette

CASSETTE = Path(__file__).parents[1] / "cassettes" / "order_status.json"
QUESTION = "Where is order 1042?"

with use_cassette(CASSETTE, mode="replay") as cassette:
    print("Replayed:", support_agent(OpenAI(), QUESTION))
print("Tools:", [(call.name, call.arguments) for call in cassette.trace.tool_calls])

print("\nThe same agent with a changed prompt:\n")
try:
    with use_cassette(CASSETTE, mode="replay"):
        support_agent(OpenAI(), QUESTION, prompt="You answer questions about refunds.")
except CassetteMismatchError as miss:
    print(miss)
