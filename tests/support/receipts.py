"""Draw the receipts of examples/receipts, and play the model that reads them."""

import base64
import struct
import zlib

from support.loopback import ask, messages_of

# Each glyph is five rows of three pixels, with a row as an octal digit.
_SHAPES = (
    "75557 26227 71747 71717 55711 74717 74757 71111 75757 75717 00002 00700 00000 "
    "72222 75557 25755 44447"
)
_GLYPHS = dict(zip("0123456789.- TOAL", _SHAPES.split(), strict=True))
_SCALE, _COLUMNS = 4, 13

PRICES = {"lunch": ("4.50", "8.00"), "taxi": ("31.20",), "hotel": ("240.00", "18.50")}


def _total(prices):
    return f"{sum(map(float, prices)):.2f}"


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def receipt(*prices):
    """A black and white PNG that lists the prices and their total."""
    lines = ["", *prices, "-" * 12, f"TOTAL{_total(prices):>7}", ""]
    rows = []
    for line in lines:
        glyphs = [_GLYPHS[character] + "00" for character in f"{line:>{_COLUMNS}} "]
        for y in range(7):
            bits = "".join(bit * _SCALE for g in glyphs for bit in f"{15 - int(g[y]):04b}")
            rows += [b"\0" + int(bits, 2).to_bytes(len(bits) // 8)] * _SCALE
    header = struct.pack(">IIBBBBB", len(bits), len(rows), 1, 0, 0, 0, 0)
    parts = (b"IHDR", header), (b"IDAT", zlib.compress(b"".join(rows))), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(*part) for part in parts)


def receipts_model(request):
    """It cannot see. It knows each receipt by its pixels."""
    messages = messages_of(request)
    if results := messages[-1].results:
        return results[0].value
    parts = (
        p for m in request.body.fields["messages"][1:] for p in m["content"] if "image_url" in p
    )
    sent = [_pixels(base64.b64decode(p["image_url"]["url"].partition(",")[2])) for p in parts]
    for prices in PRICES.values():
        if _pixels(receipt(*prices)) in sent:
            return ask("file_expense", total=float(_total(prices)))
    return "I cannot read a total. Please send a photo of the receipt."


def _pixels(png):
    """Versions of zlib may compress the same pixels in different ways."""
    return zlib.decompressobj().decompress(png.partition(b"IDAT")[2])
