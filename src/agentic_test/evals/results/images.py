"""Keep each image once in a saved run, a JSON report or a page, however many attempts have it."""

import base64
from collections.abc import Iterable, Mapping

from agentic_test.evals.results.records import AttachmentRecord, Trial

# Of all the images together. Past it, an image is shown only by its name.
MAX_SIZE = 64 * 2**20


class Images:
    """The images that are kept so far, by their digests."""

    def __init__(self, attempts: Iterable[Trial] = ()) -> None:
        self.kept: dict[str, AttachmentRecord] = {}
        self._size = 0
        for attempt in attempts:
            self.add(attempt)

    def add(self, attempt: Trial) -> list[AttachmentRecord]:
        """Keep an attempt's images, and return the new ones. Half the room is for failures."""
        room, new = MAX_SIZE // 2 if attempt.passed else MAX_SIZE, []
        for image in attempt.attachments:
            if image.data and image.digest not in self.kept and self._size + image.size <= room:
                self.kept[image.digest] = image
                self._size += image.size
                new.append(image)
        return new


def stored(images: Iterable[AttachmentRecord]) -> dict[str, str]:
    """Each image in Base64, by its digest."""
    return {image.digest: base64.b64encode(image.data or b"").decode() for image in images}


def restore(attempts: Iterable[Trial], images: Mapping[str, str]) -> None:
    """Give the attempts the images that `stored` returned. Raises ValueError."""
    if not (isinstance(images, Mapping) and all(isinstance(i, str) for i in images.values())):
        raise ValueError("images must map digests to Base64")
    decoded = {digest: base64.b64decode(text, validate=True) for digest, text in images.items()}
    for attempt in attempts if decoded else ():
        for image in attempt.attachments:
            if image.can_be_shown and image.digest in decoded:
                image.data = decoded[image.digest]
