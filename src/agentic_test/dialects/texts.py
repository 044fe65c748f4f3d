"""Find each text that a model may have written for the user, in a response of any dialect.

A response has the model's output, and fields around it. In the output, every string counts unless
its field or its block is known to be harmless. Around it, gateways add what they like.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, Literal

from agentic_test.dialects.conversation import Reply
from agentic_test.dialects.json_access import Json, text

# Fields that hold no text for the user. Names are compared in snake_case.
_HARMLESS_FIELD = re.compile(
    # Labels.
    r"(.*_)?(ids?|type|name|role|status|reason|at|time|timestamp|index|model|provider|version|tier"
    r"|format|language|code|label|signature|fingerprint|token|ur[il]s?|region|offset)"
    r"|object|phase|channel|recipient|author|agent|caller|created(_by)?|execution|obfuscation"
    # Reasoning.
    r"|(redacted_|encrypted_)?(reasoning|thinking|thought).*|encrypted_.*"
    # Tool calls, which are accounted for apart, and their results.
    r"|(tool|function)_(calls?|use|responses?|result)|executed_tools|code_execution_result"
    r"|arguments|partial_json"
    # Sources and media.
    r"|citations?|annotations?|search_results?|context|images?|videos?|document|(inline|file)_data"
    r"|media_.*|resolution"
    # What the provider or a gateway says about the answer.
    r"|(.*_)?(metadata|usage|logprobs|errors?|warnings?)|(stop|finish|safety|content_filter)_.*"
    r"|container|context_management|cache_control|matched_stop|(x|extra|provider)_.*"
    # What repeats the request.
    r"|prompt|instructions|tools|(interim_)?input_transcription"
)
# Blocks and events that hold none, by their type.
_HARMLESS_TYPE = re.compile(
    r"(response\.|redacted_)?(reasoning|thinking|thought|compaction).*"
    r"|.*(_call|tool_use)([._].*)?|program|tool-call-.*|mcp_.*|tool_(addition|removal)"
    r"|(function|code_execution|google_(search|maps)|url_context|(file|tool)_search)_result"
    r"|(mcp_server_tool|retrieval|processing)_result"
    r"|response\.(output_)?audio\.delta|image|video|document|error|fallback"
    r"|additional_tools|configuration_update|(user|system)_input"
)
_OUTPUT_FIELDS = (
    *("message", "messages", "delta", "content", "content_block", "incomplete_content", "start"),
    *("output", "outputs", "item", "part", "step", "steps", "model_turn", "output_transcription"),
    *("text", "output_text", "generation", "completion", "transcript", "refusal", "response"),
)
# Fields whose objects have output among other things.
_HOLDERS = (
    *("choices", "candidates", "results", "generations", "interaction", "server_content"),
    *("content_block_start", "content_block_delta"),
)
# An object with one of these fields is a whole answer, or a chunk that has the form of one.
_ANSWER_FIELDS = ("model", "usage", "usageMetadata", "choices", "candidates")
# So is the value of one of these fields in an event.
_ANSWERS = (("response",), ("interaction",))
_POSITIONS = ("index", "output_index", "content_index", "item_id", "contentBlockIndex")
_RESULT_IDS = ("tool_use_id", "call_id", "tool_call_id")
# What a model may spend tokens on besides text and tool calls.
_OTHER_OUTPUT = re.compile(r"reasoning|thinking|thought|compaction|image|audio|inlineData")

# The path of a text's field, and the values that tell one block of a stream from another.
_Place = tuple[tuple[str, ...], tuple[str, ...]]
_Found = dict[_Place, list[str]]
# What counts in a field that we do not know: nothing in an answer, a sentence in an event or
# another holder of output, and every string in the output.
_Zone = Literal["answer", "holder", "output"]


@lru_cache(maxsize=1024)
def _role_of(field: str) -> Literal["harmless", "output", "holder", "unknown"]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", field).lower()
    if name in _OUTPUT_FIELDS:
        return "output"
    if name in _HOLDERS:
        return "holder"
    if _HARMLESS_FIELD.fullmatch(name):
        return "harmless"
    return "unknown"


@lru_cache(maxsize=1024)
def _is_harmless_type(kind: str) -> bool:
    return bool(_HARMLESS_TYPE.fullmatch(kind))


def is_result(item: Json) -> bool:
    """Whether an object is what a tool returned, which may hold any data."""
    kind = text(item, "type")
    return kind.endswith(("_result", "_output")) and not item.keys().isdisjoint(_RESULT_IDS)


def _is_harmless_block(item: Json) -> bool:
    if isinstance(kind := item.get("type"), str):
        return _is_harmless_type(kind) or is_result(item)
    is_timing = "word" in item and "endOffset" in item  # It repeats a word of a transcript.
    return is_timing or item.get("thought") is True


def _counts(item: Json, field: str, zone: _Zone) -> bool:
    """Whether a field of an object may hold the model's text."""
    value, role = item[field], _role_of(field)
    if role == "unknown":
        is_sentence = isinstance(value, str) and " " in value.strip()
        is_media = field in ("data", "audio") and isinstance(value, str)
        return zone != "answer" and (is_sentence or (zone == "output" and not is_media))
    if field == "text" and zone != "output":
        # A request's settings for text are sent back, and some servers repeat each delta here.
        return isinstance(value, str) and not item.get("delta")
    is_gateways_status = field == "message" and zone == "answer" and isinstance(value, str)
    return role != "harmless" and not is_gateways_status


def _find_texts(
    value: Any, place: _Place, zone: _Zone, harmless: Collection[str], found: _Found
) -> None:
    """Add the strings that count to `found`, in their order."""
    if isinstance(value, str):
        found.setdefault(place, []).append(value)
    elif isinstance(value, list):
        for item in value:
            _find_texts(item, place, zone, harmless, found)
    elif isinstance(value, dict) and not _is_harmless_block(value):
        path, marks = place
        if path in _ANSWERS or not value.keys().isdisjoint(_ANSWER_FIELDS):
            zone = "answer"
        marks += tuple(str(value[key]) for key in _POSITIONS if key in value)
        if not path:
            marks += (text(value, "type"),)
        for field, inner in value.items():
            has_text = inner and isinstance(inner, (str, dict, list))
            if has_text and field not in harmless and _counts(value, field, zone):
                inner_zone: _Zone = "holder" if _role_of(field) == "holder" else "output"
                _find_texts(inner, ((*path, field), marks), inner_zone, harmless, found)


def unread_text(payloads: list[Json], reply: Reply, harmless: Collection[str] = ()) -> str | None:
    """The path of a field whose text is not in the reply, or None. `harmless` names more fields."""
    read = reply.commentary + reply.text + reply.commentary  # It may come before or after.
    found: _Found = {}
    _find_texts(payloads, ((), ()), "holder", harmless, found)
    for (path, _), texts in found.items():
        if "delta" in path:  # Short pieces could each be found somewhere by chance.
            texts = ["".join(texts)]
        start = 0
        for piece in map(str.strip, texts):
            # Texts are mostly read in order, so the search goes on from the last one.
            if (start := read.find(piece, start)) < 0 and (start := read.find(piece)) < 0:
                return ".".join(path)
    return None


def lacks_output(objects: Iterable[Json]) -> bool:
    """Whether a response's objects have no text, not even an empty one, and no other output."""
    for item in objects:
        if _OTHER_OUTPUT.search(text(item, "type")) or item.get("content") == []:
            return False
        for field, value in item.items():
            if isinstance(value, str) and _role_of(field) == "output":
                return False
            is_setting = isinstance(value, dict) and "effort" in value
            if value and not is_setting and _OTHER_OUTPUT.search(field):
                return False
    return True
