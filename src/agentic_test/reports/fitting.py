"""Cut a report down to a number of bytes of Markdown, and say what was left out."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from agentic_test.pages.document import Block, Bullets, Diff, Heading, Table, to_markdown
from agentic_test.text import counted, window

# The room that is kept for the last paragraph, and the length of a title in it.
_NOTE_BYTES, _TITLE_WIDTH = 1000, 100


def _size(blocks: Sequence[Block]) -> int:
    return len(to_markdown(blocks).encode()) + 1  # A blank line follows.


def _sections(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Each block, together with the headings right before it."""
    section: list[Block] = []
    for block in blocks:
        section.append(block)
        if not isinstance(block, Heading):
            yield section
            section = []
    if section:
        yield section


def _parts(block: Block) -> tuple[int, str]:
    """How many parts a block can be cut into, and the word for one."""
    match block:
        case Table():
            return len(block.rows), "table row"
        case Bullets():
            return len(block.items), "list item"
    return int(bool(block)), "section"


def _start(section: list[Block], count: int) -> list[Block]:
    """A section with only the first parts of its last block."""
    *headings, block = section
    if isinstance(block, Table):
        block = block._replace(rows=block.rows[:count])
    elif isinstance(block, Bullets):
        block = Bullets(block.items[:count])
    return [*headings, block]


def _parts_that_fit(section: list[Block], room: int) -> int:
    total, _ = _parts(section[-1])
    if _size(section) <= room:
        return total
    return bisect_right(range(1, total), room, key=lambda count: _size(_start(section, count)))


def _title(section: list[Block]) -> str:
    match section[0]:
        case Heading(title) | Table(title) | Diff(title):
            return title
    return ""


def fitted(blocks: Iterable[Block], limit: int, advice: str) -> str:
    """Markdown of at most `limit` bytes, or "" if there is no room. Earlier blocks come first.

    Only whole blocks, rows and items are left out. `advice` says how to see those.
    """
    kept: list[Block] = []
    room, left_out, title = limit - _NOTE_BYTES, Counter[str](), ""
    if room < 0:
        return ""
    for section in _sections(blocks):
        (total, noun), count = _parts(section[-1]), _parts_that_fit(section, room)
        if count:
            kept += (start := _start(section, count))
            room -= _size(start)
        if count < total:
            title = title if left_out else _title(section)
            left_out[noun] += total - count
    if left_out:
        what = ", ".join(counted(count, noun) for noun, count in left_out.items())
        where = f', starting in "{window(title, _TITLE_WIDTH)}"' if title else ""
        kept.append(f"Left out to fit GitHub's limit: {what}{where}. {advice}")
    text = to_markdown(kept)
    return text if len(text.encode()) <= limit else ""
