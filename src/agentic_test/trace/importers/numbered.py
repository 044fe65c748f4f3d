"""Read the lists that a span has flattened into attributes such as `llm.tools.0.name`."""

import re
from collections import defaultdict
from functools import lru_cache

from agentic_test.dialects.json_access import Json, objs, text
from agentic_test.wire.jsontext import parse

# Each list by its name.
Lists = dict[str, list[Json]]
_MESSAGE_LISTS = ("llm.input_messages", "llm.output_messages", "gen_ai.prompt", "gen_ai.completion")
# The lists that we read, each with what a convention may put before the fields of its items.
_PREFIXES = {
    **dict.fromkeys(_MESSAGE_LISTS, ("message.",)),
    "llm.tools": (),
    "llm.request.functions": (),
    "tool_calls": ("tool_call.", "function."),
    "contents": ("message_content.", "tool_call.", "function."),
}
_KEY = re.compile(rf"({'|'.join(map(re.escape, _PREFIXES))})\.(\d{{1,8}})(?:\.|\Z)(.*)", re.DOTALL)
_NESTED = ("contents.", "tool_calls.", "function_call")
_PLAIN_FIELDS = frozenset(("role", "content", "name", "tool_call_id"))
_JSON_BLOCKS = re.compile(r'"type": ?"(\w*text|tool_use|tool_result|image\w*|thinking)"')


@lru_cache(maxsize=8192)  # The spans of an export have the same few keys.
def _place(key: str) -> tuple[tuple[str, int], str] | None:
    """The list and the number of the item that a key belongs to, and its field there."""
    if not (found := _KEY.match(key)):
        return None
    name, number, field = found.groups()
    for prefix in _PREFIXES[name]:
        field = field.removeprefix(prefix)
    return (name, int(number)), field


def lists_in(attributes: Json) -> Lists:
    """The lists in a span's attributes, or in the fields of one of its messages."""
    items: dict[tuple[str, int], Json] = defaultdict(dict)
    for key, value in attributes.items():
        if place := _place(key):
            items[place[0]][place[1]] = value
    lists: Lists = defaultdict(list)
    for item in sorted(items):
        lists[item[0]].append(items[item])
    return lists


def unflattened(item: Json, role: str) -> Json:
    """The message in an item of either convention. `role` is for one that names none."""
    message = {"role": role, **item}
    calls: list[Json] = []
    blocks: list[Json] = []
    legacy: Json = {}
    if not _PLAIN_FIELDS.issuperset(item):
        for key in item:
            if key.startswith(_NESTED):
                del message[key]
                if key.startswith("function_call"):
                    legacy[key[len("function_call_") :].removesuffix("_json")] = item[key]
        lists = lists_in(item)
        calls = lists["tool_calls"]
        # A call may be listed among the contents too, and there it may be no more than its type.
        blocks = [b for b in lists["contents"] if not (calls and b == {"type": "tool_use"})]
    content = text(message.get("content"))
    if message["role"] == "tool":
        if "content" not in message:  # An empty result has no attribute.
            message["content"] = "".join(text(block, "text") for block in blocks)
    elif blocks:
        message["parts"] = blocks
        if content and content in "".join(text(block, "text") for block in blocks):
            del message["content"]
    is_json = content.startswith("[{") and _JSON_BLOCKS.search(content)
    if is_json and not blocks and objs(given := parse(content)):
        message["content"] = given
    message["tool_calls"], message["function_call"] = calls, legacy
    return message
