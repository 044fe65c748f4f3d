"""An index of all saved runs and their cases, so that a page need not read a file for each run.

It is an SQLite file that is derived from the runs. Only `serve` writes it, and it may be deleted.
"""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from agentic_test.evals.results.statuses import Status
from agentic_test.reports.store import Store, Summary
from agentic_test.server.ancestry import Ancestry

# The number changes with the tables, and with what a summary means.
_FILE = "index-2.sqlite"
_TABLES = """
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, summary BLOB);
CREATE TABLE IF NOT EXISTS titles (key INTEGER PRIMARY KEY, title TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS cases (
    title INTEGER, run TEXT, number INTEGER, status TEXT, passes INTEGER, decided INTEGER,
    advisory INTEGER, PRIMARY KEY (title, run)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS failures ON cases (run, number, status, advisory) WHERE status = 'FAIL';
"""
_FAILURES = "cases INDEXED BY failures JOIN titles ON cases.title = key WHERE status = 'FAIL'"
# A run in one of these states may yet change, so it is read again each time.
_UNSETTLED = ("running", "unreadable")


class Result(NamedTuple):
    """How a case did in one run. `number` is its place among the run's cases."""

    run: str
    number: int
    status: Status
    passes: int
    decided: int


def storable(text: str) -> str:
    """The text without lone surrogates, which neither SQLite nor an address can hold."""
    return text.encode(errors="backslashreplace").decode()


class Runs:
    """The index over one connection. Only one thread may use it at a time."""

    def __init__(self, store: Store, database: str) -> None:
        self._store, self._database = store, sqlite3.connect(database, check_same_thread=False)
        # The summaries by id, newest first.
        self.summaries: dict[str, Summary] = {}
        self._unsettled: set[str] = set()
        self._ones_before: dict[str, str | None] = {}
        self._ancestry: Ancestry | None = None
        self._is_loaded = False

    def close(self) -> None:
        """Close the connection."""
        self._database.close()

    def _load(self) -> None:
        self._database.executescript(_TABLES)
        for id, summary in self._database.execute("SELECT * FROM runs ORDER BY id DESC"):
            run = self.summaries[id] = Summary.model_validate(json.loads(summary))
            if run.state in _UNSETTLED:
                self._unsettled.add(id)
        self._is_loaded = True

    def catch_up(self) -> None:
        """Take in the runs that are new or still going on, and drop the deleted ones."""
        if not self._is_loaded:
            self._load()
        present: set[str] = set()
        with suppress(FileNotFoundError):
            present.update(os.listdir(self._store.folder))
        gone = self.summaries.keys() - present
        due = (present - self.summaries.keys()) | (self._unsettled & present)
        due = set(filter(self._store.has, due))
        if not (gone or due):
            return
        if gone or not due <= self.summaries.keys():
            self._ancestry = None
        with self._database:
            for id in gone:
                del self.summaries[id]
                self._database.execute("DELETE FROM runs WHERE id = ?", [id])
            if gone:
                self._database.execute("DELETE FROM cases WHERE run NOT IN (SELECT id FROM runs)")
            self._unsettled.clear()
            for id in sorted(due):
                self._add(id)
        self.summaries = dict(sorted(self.summaries.items(), reverse=True))
        oldest = min(gone | due)
        self._ones_before = {id: one for id, one in self._ones_before.items() if id < oldest}

    def _add(self, id: str) -> None:
        run = self.summaries[id] = self._store.summary(id)
        if run.state in _UNSETTLED:
            self._unsettled.add(id)
        cases = self._store.standings(id)
        rows = [
            (id, n, case.status, case.passes, case.decided, case.advisory, storable(case.title))
            for n, case in enumerate(cases)
        ]
        database = self._database
        database.execute("REPLACE INTO runs VALUES (?, ?)", [id, json.dumps(run.model_dump())])
        titles = (row[-1:] for row in rows)
        database.executemany("INSERT OR IGNORE INTO titles (title) VALUES (?)", titles)
        database.executemany(
            "REPLACE INTO cases SELECT key, ?, ?, ?, ?, ?, ? FROM titles WHERE title = ?", rows
        )

    def ancestry(self) -> Ancestry:
        """How the runs' commits are related. It is kept until a run is added or deleted."""
        if self._ancestry is None:
            project = self._store.folder.parents[1]
            self._ancestry = Ancestry(project, list(self.summaries.values()))
        return self._ancestry

    def results(self, title: str) -> list[Result]:
        """The results of a case in all runs, newest first."""
        rows = self._database.execute(
            "SELECT run, number, status, passes, decided FROM cases "
            "WHERE title = (SELECT key FROM titles WHERE title = ?) ORDER BY run DESC",
            [title],
        )
        # Another server of this project may have added a run just now.
        return [Result._make(row) for row in rows if row[0] in self.summaries]

    def failed_in(self, id: str) -> list[tuple[str, bool]]:
        """The title of each case that failed in a run, and whether it is advisory."""
        query = f"SELECT titles.title, advisory FROM {_FAILURES} AND run = ? ORDER BY number"
        return [(title, bool(advisory)) for title, advisory in self._database.execute(query, [id])]

    def failing(self, text: str) -> set[str]:
        """The ids of the runs in which a case failed that has this text in its title."""
        wanted = text.casefold()
        rows = self._database.execute(f"SELECT run, titles.title FROM {_FAILURES}")
        return {id for id, title in rows if wanted in title.casefold()}

    def one_before(self, id: str) -> str | None:
        """What `Store.one_before` gives. It is kept until an earlier run changes."""
        if id not in self._ones_before:
            earlier = (run for other, run in self.summaries.items() if other < id)
            self._ones_before[id] = self._store.one_before(id, earlier)
        return self._ones_before[id]


class RunIndex:
    """Keeps the index up to date, and gives it to one thread at a time."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._path = store.folder.parent / _FILE
        self._runs: Runs | None = None

    def prepare(self, seconds: float) -> None:
        """Catch up before the first request. After `seconds`, that goes on in the background."""

        def catch_up() -> None:
            with suppress(OSError), self.current() as runs:  # The first request reports the error.
                runs.ancestry()

        thread = threading.Thread(target=catch_up, name="agentic-test index", daemon=True)
        thread.start()
        thread.join(seconds)

    @contextmanager
    def current(self) -> Iterator[Runs]:
        """The index, with every run that is saved now."""
        with self._lock:
            try:
                self._runs = self._runs or Runs(self._store, str(self._path))
                self._runs.catch_up()
            except (sqlite3.Error, ValueError):
                # The file is damaged, or cannot be written. The next server makes it anew.
                self._drop()
                with suppress(OSError):
                    self._path.unlink()
                self._runs = Runs(self._store, ":memory:")
                self._runs.catch_up()
            except BaseException:
                self._drop()  # What it holds in memory may be ahead of its file.
                raise
            yield self._runs

    def _drop(self) -> None:
        if self._runs:
            self._runs.close()
        self._runs = None
