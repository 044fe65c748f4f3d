"""Ready patterns for `mask=`: text that differs from run to run and should still match."""

import re

__all__ = ["DATES", "TMP_PATHS", "UUIDS"]

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?,? )?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_TIME = r"(?:[T ]\d{2}:\d{2}(?::\d{2}(?:\.\d+)?)?(?:Z|[+-]\d{2}:?\d{2})?)?"

DATES = re.compile(
    rf"{_WEEKDAY}(?<![\d-])(?:\d{{4}}([-/])(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12]\d|3[01])"
    rf"|\d{{1,2}}([/.])\d{{1,2}}\2(?:19|20)\d\d"
    rf"|{_MONTH} {_DAY},? \d{{4}}|{_DAY} {_MONTH},? \d{{4}}){_TIME}(?!\d)"
)
"""2031-05-17, 17/05/2031, May 17, 2031 and 17 May 2031, with any weekday and time of day."""

UUIDS = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![0-9a-f])", re.I)

_NAME = r"[\w.@~+-]*\w"
TMP_PATHS = re.compile(
    r"(?<![\w./])(?:(?:/private)?(?:/var/folders/[^/\s]+/[^/\s]+/T|/var/tmp|/tmp)"
    r"|[A-Za-z]:[\\/]+Users[\\/]+[^\\/]+[\\/]+AppData[\\/]+Local[\\/]+Temp)"
    rf"[\\/]+(?:pytest-of-{_NAME}[\\/]+pytest-\d+[\\/]+(?:popen-gw\d+[\\/]+)?)?{_NAME}"
)
"""A temporary file or folder. The names of the files inside such a folder still count."""
