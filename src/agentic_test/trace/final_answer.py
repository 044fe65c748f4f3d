"""Read an agent's answer out of the markup that its framework told the model to write.

A markup is read only if the request asked for it, so a plain reply that looks like one stays whole.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentic_test.dialects.conversation import Message
from agentic_test.trace.tool_calls import ToolCall
from agentic_test.wire.jsontext import as_compact_text, parse

_DSPY_FIELD = re.compile(r"^\s*\[\[ ## (\w+) ## \]\]", re.MULTILINE)
_DSPY_OUTPUT = re.compile(r"^\d+\. `(\w+)` (.*)", re.MULTILINE)
_REACT_ANSWER = re.compile(r"^(?:Final )?Answer:", re.MULTILINE)
# smolagents stops the model at the closing tag.
_CODE = re.compile(r"(?:<code>|```(?:python|py))(.*?)(?:</code>|```|\Z)", re.DOTALL)


def final_answer(text: str, calls: Sequence[ToolCall], messages: Sequence[Message]) -> str | None:
    """The answer in a model's reply to these messages. None if code computes it."""
    prompt = "\n".join(message.text for message in messages if message.role == "system")
    for call in calls:
        is_answer = call.name == "final_answer" and "final_answer" in prompt
        is_answer |= call.name == "submit" and "final answer is ready, call `submit`" in prompt
        if is_answer and isinstance(call.arguments, dict):
            return _text_of_fields(call.arguments)
    if "final_answer(" in prompt and "final_answer(" in (code := _code_in(text)):
        return _literal_answer(code)
    if prompt.startswith("Your input fields are:") and (fields := _dspy_fields(text, prompt)):
        return _text_of_fields(fields)
    if "Action Input:" in prompt and (found := _REACT_ANSWER.search(text)):
        return text[found.end() :].strip()
    return text


def _text_of_fields(fields: Mapping[str, Any]) -> str:
    return as_compact_text(next(iter(fields.values())) if len(fields) == 1 else fields)


def _dspy_fields(text: str, prompt: str) -> dict[str, Any]:
    """The output fields that the prompt lists, but for the one that ChainOfThought adds."""
    _, *parts = map(str.strip, _DSPY_FIELD.split(text))
    marked = dict(zip(parts[::2], parts[1::2], strict=True))
    if isinstance(value := parse(text), dict):
        marked = value
    fields = {}
    for name, about in _DSPY_OUTPUT.findall(prompt.partition("Your output fields are:")[2]):
        if name == "reasoning" or about.endswith("A short plan for solving the task."):
            continue
        tagged, end, _ = text.partition(f"<{name}>")[2].rpartition(f"</{name}>")
        if name in marked or end:
            fields[name] = marked.get(name, tagged.strip())
    return fields


def _code_in(text: str) -> str:
    match parse(text):
        case {"code": str(code)}:
            return code
    return "\n".join(block.strip() for block in _CODE.findall(text))


def _literal_answer(code: str) -> str | None:
    """What the code gives to `final_answer`, if it ends with its only such call."""
    if code.count("final_answer(") > 1:
        return None
    try:
        match ast.parse(code).body[-1:]:
            case [ast.Expr(ast.Call(ast.Name("final_answer"), args, keywords))]:
                [value] = [*args, *(keyword.value for keyword in keywords)]
                return as_compact_text(ast.literal_eval(value))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return None
