"""The result of one check, with what its judge said and the turn that it looked at."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from agentic_test.evals.results.record import Record

# It stands for a sentence that may hold a part of a secret.
HIDDEN_SENTENCE = "(a sentence with redacted text)"


def _key_of(*question: object) -> str:
    return hashlib.sha256(json.dumps(question).encode()).hexdigest()[:16]


class Judgement(Record):
    """A question that was put to a judge, and whether it `accepted` the text. It is redacted.

    `input` is the message that the text answers, and `turn` counts from 1.
    """

    rubric: str
    text: str
    input: str = ""
    min_score: float | None = None
    accepted: bool
    reason: str = ""
    turn: int | None = None

    @property
    def key(self) -> str:
        """A short value that equal questions share. A label is stored under it."""
        return _key_of(self.rubric, self.text, self.input, self.min_score)


class Evidence(Record):
    """One thing that a model was given, redacted. `source` is a role, or names a tool."""

    source: str
    text: str


def evidence_text(pieces: Iterable[Evidence]) -> str:
    """The evidence as one text, as a judge is shown it."""
    return "\n\n".join(f"[{piece.source}]\n{piece.text}" for piece in pieces)


class Claim(Record):
    """One sentence of a reply. `supported` is None if the judge found that it claims nothing."""

    text: str
    supported: bool | None

    @property
    def accepted(self) -> bool:
        """Whether it does not count against the reply."""
        return self.supported is not False


class JudgedClaims(Record):
    """The sentences of one reply, which a judge held against the evidence. It is redacted.

    `is_cut` says that the evidence was too long to be kept whole.
    """

    sentences: list[Claim]
    evidence: list[Evidence]
    is_cut: bool = False
    turn: int | None = None
    # The reply, until the sentences are redacted. A secret may span them.
    reply: str = Field(default="", exclude=True, repr=False)

    @property
    def keys(self) -> list[str | None]:
        """Each sentence's key for a label, or None if the judge cannot be asked the same again."""
        texts = [claim.text for claim in self.sentences]
        shared = _key_of(evidence_text(self.evidence), texts)
        return [
            None if self.is_cut or text == HIDDEN_SENTENCE else _key_of(shared, place)
            for place, text in enumerate(texts)
        ]


class CheckResult(Record):
    """The result of one check in one attempt. `reason` says what was seen.

    A check that measures something has the name of its `metric`, and a `value` from 0 to 1 unless
    it had no evidence. `undecided` says why it could not decide, if so. `unsupported` has the
    claims for which a judge found no support in `evidence`. `not_offered` has the tools that it
    bans and that no request offered. A `required` one must pass, whatever the threshold.

    `turn` is the turn that it looked at, from 1. Of several it is the one that decided, or else
    the last. `judgement` is one that decided. If the judge was asked anything else, as inside
    `any_of`, `inner_judgements` has all that it was asked. `claims` are those of `faithful`.
    """

    description: str
    passed: bool
    reason: str
    score: float | None = None
    metric: str | None = None
    value: float | None = None
    weight: float = 1
    required: bool = False
    undecided: Literal["no evidence", "error", "unreadable verdict"] | None = None
    judgement: Judgement | None = None
    unsupported: list[str] = Field(default_factory=list)
    evidence: list[Evidence] = Field(default_factory=list)
    not_offered: list[str] = Field(default_factory=list)
    turn: int | None = None
    inner_judgements: list[Judgement] = Field(default_factory=list)
    claims: list[JudgedClaims] = Field(default_factory=list)

    @property
    def judgements(self) -> list[Judgement]:
        """Every question that it put to a judge, in order."""
        return self.inner_judgements or ([self.judgement] if self.judgement else [])

    def without_text(self) -> "CheckResult":
        """The result with none of what a user, an agent or a judge wrote."""
        blank: dict[str, Any] = {"description": "", "reason": "", "judgement": None}
        blank |= {name: [] for name in ("unsupported", "evidence", "inner_judgements", "claims")}
        return self.model_copy(update=blank)


def credit_of(checks: Sequence[CheckResult]) -> float | None:
    """The share of their weights that the checks earn. One without evidence earns nothing."""
    earned = sum(c.weight * (c.passed if c.value is None else c.value) for c in checks)
    return earned / total if (total := sum(check.weight for check in checks)) else None


def is_unmet_requirement(check: CheckResult) -> bool:
    """Whether a check is required, and failed or could not decide."""
    return check.required and (not check.passed or check.undecided is not None)


def checks_pass(checks: Sequence[CheckResult], threshold: float | None) -> bool:
    """Whether every check with a weight passed, or together they meet the threshold.

    Each required check must pass in either case.
    """
    if any(map(is_unmet_requirement, checks)):
        return False
    if threshold is None:
        return all(check.passed for check in checks if check.weight)
    if any(check.undecided == "error" and check.weight for check in checks):
        return False  # A broken check must not hide behind the others' credit.
    # A sum of floats may fall just short of a threshold that it meets exactly.
    return (credit_of(checks) or 0) >= threshold - 1e-9


class Placed(NamedTuple):
    """What stands beside one reply of the check at `number`: its result, or only judgements.

    `judgements` and `claims` have their places among those of the whole check.
    """

    number: int
    check: CheckResult
    has_result: bool
    judgements: list[tuple[int, Judgement]]
    claims: list[tuple[int, JudgedClaims]]


def by_turn(checks: Sequence[CheckResult], turns: int) -> dict[int | None, list[Placed]]:
    """The verdicts beside each reply of a conversation. Those of no known turn are under None."""

    def known(turn: int | None) -> int | None:
        return turn if turn and 0 < turn <= turns else None

    placed: dict[int | None, list[Placed]] = defaultdict(list)
    for number, check in enumerate(checks):
        parts = {known(check.turn): Placed(number, check, True, [], [])}
        for place, judgement in enumerate(check.judgements):
            part = parts.setdefault(known(judgement.turn), Placed(number, check, False, [], []))
            part.judgements.append((place, judgement))
        for place, claims in enumerate(check.claims):
            part = parts.setdefault(known(claims.turn), Placed(number, check, False, [], []))
            part.claims.append((place, claims))
        for turn, part in parts.items():
            placed[turn].append(part)
    return placed
