"""What a case says to its agent: a message with any files, or the answer to a paused turn."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or another file in a message. `name` is the file's name, without its folder."""

    name: str
    media_type: str
    data: bytes = field(repr=False)

    @property
    def is_image(self) -> bool:
        """Whether it is an image."""
        return self.media_type.startswith("image/")

    @property
    def base64(self) -> str:
        """Its content in Base64."""
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """Its content as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"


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
