"""`Budget`: limits on what an agent may use."""

from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True, slots=True)
class Budget:
    """The most that one attempt's agent may use before it is refused another model call."""

    steps: int | None = None
    tokens: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if any((limit or 0) < 0 for limit in (self.steps, self.tokens, self.seconds)):
            raise ValueError("A budget cannot be negative.")

    def overridden_by(self, other: "Budget | None") -> "Budget":
        """This budget with each limit that the other one sets."""
        limits = asdict(other) if other else {}
        return replace(self, **{name: n for name, n in limits.items() if n is not None})
