"""What a case says to its agent: a message with any files, or the answer to a paused turn."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from agentic_test.evals.attachments import Attachment, path_in_project
from agentic_test.validation_messages import did_you_mean

FILE_KEYS = ("images", "files")
MESSAGE_KEYS = ("text", *FILE_KEYS)
ANSWER_KEYS = ("approve", "resume")


@dataclass(frozen=True, slots=True)
class UserMessage:
    """A message from the user."""

    text: str
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class EarlierMessage:
    """A message from before the case starts."""

    role: Literal["user", "assistant"]
    content: str


@dataclass(frozen=True, slots=True)
class Approval:
    """Approves or denies all that a paused turn waits for."""

    approved: bool


@dataclass(frozen=True, slots=True)
class Resume:
    """Gives a paused turn the value that it waits for."""

    value: Any


Answer = Approval | Resume
Said = UserMessage | Answer


def _attachments(key: str, written: Any, folder: Path) -> Iterator[Attachment]:
    if written is None:
        return
    for one in written if isinstance(written, list | tuple) else [written]:
        if isinstance(one, str):
            one = Attachment.read(path_in_project(one, folder))
        elif isinstance(one, os.PathLike):  # Only code can give one, so it may lead anywhere.
            one = Attachment.read(folder / one)
        elif not isinstance(one, Attachment):
            raise ValueError(f'"{key}" must be a path or a list of paths.')
        if key == "images" and not one.is_image:
            raise ValueError(
                f"{one.name} is not an image: it was read as {one.media_type}. Save it as PNG or "
                'JPEG, or put it under "files".'
            )
        yield one


def _answer(value: Mapping[str, Any]) -> Answer:
    if len(value) > 1:
        keys = " and ".join(f'"{key}"' for key in value)
        raise ValueError(f"{keys} cannot be in one message. An answer stands by itself.")
    if "resume" in value:
        return Resume(value["resume"])
    if not isinstance(value["approve"], bool):
        raise ValueError('"approve" must be true or false. For another value, use "resume".')
    return Approval(value["approve"])


def read_said(value: Any, folder: Path) -> Said:
    """Read a text, `{text, images, files}`, `{approve}` or `{resume}`. Raises ValueError.

    Paths start from `folder`. One that is given as text must stay in the project.
    """
    if isinstance(value, Said):
        return value
    if isinstance(value, str):
        return UserMessage(value)
    known = (*MESSAGE_KEYS, *ANSWER_KEYS)
    if not isinstance(value, Mapping):
        raise ValueError(
            f"a message must be a text or a mapping with {', '.join(known)}, and not of the type "
            f"{type(value).__name__}."
        )
    for key in value:
        if key not in known:
            hint = did_you_mean(str(key), known) or f" The keys are: {', '.join(known)}."
            raise ValueError(f'a message has no key "{key}".{hint}')
    if any(key in value for key in ANSWER_KEYS):
        return _answer(value)
    text = "" if value.get("text") is None else value["text"]
    if not isinstance(text, str):
        raise ValueError('"text" must be a text. Put it in quotes.')
    attached = [one for key in FILE_KEYS for one in _attachments(key, value.get(key), folder)]
    if not (text.strip() or attached):
        raise ValueError("a message needs a text, an image or a file.")
    return UserMessage(text, tuple(attached))


def read_history(messages: Iterable[Any]) -> tuple[EarlierMessage, ...]:
    """Read the messages that a case starts from. Raises ValueError."""
    return tuple(map(_earlier_message, messages))


def _earlier_message(given: Any) -> EarlierMessage:
    match given:
        case EarlierMessage():
            return given
        case {"role": "user" | "assistant" as role, "content": str(content), **more}:
            if content.strip() and not more:
                return EarlierMessage(role, content)
    raise ValueError(
        f'holds {given!r:.80}. It is a list of {{"role": "user" or "assistant", "content": TEXT}}.'
    )


def text_of_said(said: Said) -> str:
    """What was said, as a transcript has it. A file appears by its name."""
    if isinstance(said, Approval):
        return "(approved)" if said.approved else "(denied)"
    if isinstance(said, Resume):
        return f"(resumed with {json.dumps(said.value, ensure_ascii=False, default=str)})"
    names = [f"({'image' if a.is_image else 'file'}: {a.name})" for a in said.attachments]
    return " ".join(filter(None, [said.text, *names]))
