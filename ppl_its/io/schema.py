"""Which column of a log holds what."""

from dataclasses import dataclass

# The names that are recognised without a flag. The first of each wins over the others.
USUAL = {
    "arm": ("arm", "arms", "action", "option", "alternative", "alt", "variant"),
    "reward": ("reward", "rewards", "outcome", "payoff", "click", "clicked"),
    "expert": ("expert", "experts"),
    "group": ("expert group",),
    "decision": ("decision", "decision id", "chid"),
    "chosen": ("chosen", "choice", "selected", "is chosen"),
    "available": ("available", "availability", "offered"),
}


@dataclass(frozen=True)
class Schema:
    """What the user said about the columns."""

    columns: dict[str, str | None]  # by the keys of USUAL
    features: tuple[str, ...]  # those in the log, not in the table of arms
    context: tuple[str, ...]
    arms: tuple[str, ...] | None
    layout: str | None
    case: str | None
    missing_reward: str | None
    available_by_arm: bool = False  # whether availability has a column for each arm

    def expected(self) -> dict[str, int]:
        """Names that mark a row as the header. Those that data might hold too weigh least."""
        weights = {name: 1 for names in USUAL.values() for name in names}
        firsts = (names[0] for names in USUAL.values())
        named = (*firsts, *filter(None, self.columns.values()), *self.features, *self.context)
        return weights | dict.fromkeys(map(str, named), 10) | arm_headers(self.columns["arm"])


def arm_headers(given: str | None) -> dict[str, int]:
    return dict.fromkeys(USUAL["arm"], 2) | dict.fromkeys(("arm", str(given or "arm")), 100)
