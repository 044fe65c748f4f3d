"""Write what the user in a recording said, as the `history` and `messages` of a test."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from agentic_test.dialects.json_access import Json, objs, prose, text
from agentic_test.dialects.reasoning import without_reasoning
from agentic_test.dialects.routing import DIALECTS
from agentic_test.errors import InputError
from agentic_test.evals.attachments import suffix_for
from agentic_test.evals.files.finding import SUFFIXES
from agentic_test.redaction.redactor import Redactor
from agentic_test.trace.importers.messages import media_in
from agentic_test.trace.model import ModelCall
from agentic_test.trace.turns import made_by_sub_agents
from agentic_test.wire.encoded_files import EncodedFile, encoded_file

# The folder, beside an eval file, for the images and other files of its messages.
ATTACHED = "attached"
_CONTENT_FIELDS = ("url", "image_url", "uri", "data", "file_data", "bytes", "content", "image")
_TYPE_FIELDS = ("media_type", "mime_type", "mimeType")
_WITHOUT_FILES = "A case without it would test something else, so write this one yourself"


def history_before(calls: Sequence[ModelCall]) -> list[Json]:
    """The turns that had ended before the first call. It is empty if one has a file."""
    opening = calls[0].messages
    said = [n for n, one in enumerate(opening) if one.role == "user" and one.text]
    replies = [n for n, one in enumerate(opening) if one.role == "assistant"]
    if not (said and replies) or any(map(media_in, _items(calls[0])[: replies[-1]])):
        return []
    end = min(said[-1], replies[-1] + 1)
    earlier = [one for one in opening[:end] if one.role in ("user", "assistant")]
    texts = ((one.role, without_reasoning(one.text)) for one in earlier)
    return [{"role": role, "content": content} for role, content in texts if content.strip()]


def _items(call: ModelCall) -> list[Json]:
    return objs(call.request, DIALECTS[call.dialect].history_field)


def _user_turns(call: ModelCall) -> Iterator[tuple[str, list[Json]]]:
    """The text and the blocks of media of each run of a user's messages in a request."""
    for role, group in groupby(_items(call), lambda item: item.get("role")):
        items = list(group)
        texts = (prose(item.get("content", item.get("parts"))) for item in items)
        said = "\n\n".join(filter(None, texts))
        media = [block for item in items for block in media_in(item)]
        if role == "user" and (said or media):
            yield said, media


def _fields(block: Json) -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _fields(value)
        else:
            yield key, value


def _file_of(block: Json) -> EncodedFile:
    """The file in a block of any API, as a data URL. Raises InputError."""
    fields = dict(_fields(block))
    media_type = next(filter(None, (text(fields, key) for key in _TYPE_FIELDS)), "")
    prefix = f"data:{media_type.partition(';')[0]};base64,"
    if text(block, "source", "type") == "text" and (content := text(fields, "data")):
        return EncodedFile(content.encode(errors="replace"), prefix)
    for key in _CONTENT_FIELDS:
        file = encoded_file(text(fields, key))
        if file and (file.prefix or key in ("data", "file_data", "bytes", "content")):
            return EncodedFile(file.data, file.prefix or prefix)
    raise InputError(
        f"a user's message has an image or a file whose content is not in the log. {_WITHOUT_FILES}"
    )


class Messages:
    """Writes the messages of one test, redacted. `files` has the content of each that they name."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self.files: dict[str, bytes] = {}

    def written(self, texts: Sequence[str], calls: Sequence[ModelCall]) -> list[str | Json]:
        """The messages with these texts, and with the files of the calls. Raises InputError."""
        flags = zip(calls, made_by_sub_agents(calls), strict=True)
        sent = [list(_user_turns(call)) for call, by_sub_agent in flags if not by_sub_agent]
        with_media = [turn for turns in sent for turn in turns if turn[1]]
        if not with_media:
            return list(map(self._redactor.text, texts))
        turns = max(reversed(sent), key=len)
        is_whole = "".join("".join(texts).split()) == "".join("".join(t for t, _ in turns).split())
        if not (is_whole and all(turn in turns for turn in with_media)):
            raise InputError(
                "a user's message has an image or a file, and no request holds the whole "
                f"conversation to show where it goes. {_WITHOUT_FILES}"
            )
        return [self._message(*turn) for turn in turns]

    def _message(self, said: str, media: list[Json]) -> str | Json:
        said = self._redactor.text(said)
        if not media:
            return said
        paths = [self._kept(_file_of(block)) for block in media]
        return {"text": said, "files": paths} if said else {"files": paths}

    def _kept(self, file: EncodedFile) -> str:
        if not (redacted := encoded_file(self._redactor.text(file.text))):
            raise InputError(f"a user's file cannot be redacted. {_WITHOUT_FILES}")
        suffix = suffix_for(redacted.data, file.media_type)
        if suffix in SUFFIXES:  # It would be read as an eval file.
            suffix += ".txt"
        path = f"{ATTACHED}/{redacted.digest}{suffix}"
        self.files[path] = redacted.data
        return path
