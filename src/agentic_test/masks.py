"""Ready patterns for `mask=`: text that differs from run to run and should still match."""

import os
import re
from pathlib import Path

__all__ = ["DATES", "TMP_PATHS", "UUIDS"]

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?,? )?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
# `ls -l` and `date` pad the day with a space, and `ls -l` gives either the time or the year.
_LISTED = (
    rf"\b(?:{_MONTH} +\d\d?|\d\d? {_MONTH}) +"
    r"(?:\d\d:\d\d(?::\d\d(?:(?: [AP]M)?(?: [A-Z]{2,5})? (?:19|20)\d\d)?)?|(?:19|20)\d\d)"
)
_TIME = r"(?:[T ]\d{2}:\d{2}(?::\d{2}(?:\.\d+)?)?(?:Z|[+-]\d{2}:?\d{2})?)?"

DATES = re.compile(
    rf"{_WEEKDAY}(?<![\d-])(?:\d{{4}}([-/])(?:0[1-9]|1[0-2])\1(?:0[1-9]|[12]\d|3[01])"
    rf"|\d{{1,2}}([/.])\d{{1,2}}\2(?:19|20)\d\d"
    rf"|{_MONTH} {_DAY},? \d{{4}}|{_DAY} {_MONTH},? \d{{4}}|{_LISTED}){_TIME}(?!\d)"
)
"""2031-05-17, 17/05/2031, May 17, 2031 and 17 May 2031, with any weekday and time of day. Also
May 17 09:30, as `ls -l` writes it."""

UUIDS = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![0-9a-f])", re.I)

TMP_PATHS: re.Pattern[str]
"""A temporary file or folder. The names of the files inside such a folder still count."""

_NAME = r"[\w.@~+-]*\w"
_USUAL_FOLDERS = (
    r"(?:/private)?(?:/var/folders/[^/\s]+/[^/\s]+/T|/var/tmp|/tmp)"
    r"|[A-Za-z]:[\\/]+Users[\\/]+[^\\/]+[\\/]+AppData[\\/]+Local[\\/]+Temp"
)
# The names that pytest and tempfile make are known in any folder, because a recording may come
# from a machine with another TMPDIR.
_MADE_NAME = (
    r"(?:[\w.@~+-]++[\\/]+){0,20}"
    rf"(?:pytest-of-{_NAME}[\\/]+pytest-\d+[\\/]+(?:popen-gw\d+[\\/]+)?{_NAME}"
    rf"|tmp[a-z0-9_]{{8}}(?![a-z0-9])(?:{_NAME})?)"
)


def _tmp_paths() -> re.Pattern[str]:
    given = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    folders = {form(folder) for folder in given for form in (os.path.abspath, os.path.realpath)}
    patterns = [
        r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", folder)))
        for folder in sorted(folders, reverse=True)  # A folder goes before its parent.
        if Path(folder).name
    ]
    roots = "|".join([*patterns, _USUAL_FOLDERS])
    return re.compile(
        rf"(?<![\w./])(?:(?:{roots})[\\/]+(?:{_MADE_NAME}|{_NAME})|(?:/|[A-Za-z]:\\+){_MADE_NAME})"
    )


def __getattr__(name: str) -> re.Pattern[str]:
    # It is made when it is read, because a conftest.py may set TMPDIR after this is imported.
    if name == "TMP_PATHS":
        return _tmp_paths()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
