"""Which column of a log holds what."""

from dataclasses import dataclass, field

# The names that are recognised without a flag. The first of each wins over the others.
USUAL = {
    "arm": ("arm", "arms", "action", "option", "alternative", "alt", "variant"),
    "reward": ("reward", "rewards", "outcome", "payoff", "click", "clicked"),
    "expert": ("expert", "experts"),
    "group": ("expert group",),
    "decision": ("decision", "decision id", "chid"),
    "chosen": ("chosen", "choice", "selected", "is chosen"),
    "available": ("available", "availability", "offered"),
    # In a sales export these two headers often mean something else.
    "rank": (),
    "propensity": (),
    "cost": (),  # in place of the reward
    "count": (),
    "trials": (),
}


@dataclass(frozen=True)
class Schema:
    """What the user said about the columns, and what reading the log has settled."""

    columns: dict[str, str | None]  # by the keys of USUAL
    features: tuple[str, ...]  # those in the log, not in the table of arms
    context: tuple[str, ...]
    arms: tuple[str, ...] | None
    layout: str | None
    case: str | None
    missing_reward: str | None
    zero_rank: str | None = None
    categories: tuple[str, ...] = ()  # once settled, every other column holds numbers
    none: str | None = None  # the arm that has no features
    none_implied: bool = False  # whether it is on offer where the table does not list it
    available_by_arm: bool = False  # whether availability has a column for each arm
    # Once settled: the log's header for each thing that a new decision must give.
    headers: dict[str, str] = field(default_factory=dict)
    settled: bool = False
    tasks: tuple[str, ...] = ()  # the columns that name a row's task

    @property
    def costs(self) -> bool:
        return bool(self.columns["cost"])

    def expected(self) -> dict[str, int]:
        """Names that mark a row as the header. Those that data might hold too weigh least."""
        weights = {name: 1 for names in USUAL.values() for name in names}
        firsts = [names[0] for names in USUAL.values() if names] + ["winner", "rejected", "model a"]
        named = (*firsts, *filter(None, self.columns.values()), *self.features, *self.context)
        named += self.tasks
        return weights | dict.fromkeys(map(str, named), 10) | arm_headers(self.columns["arm"])


def arm_headers(given: str | None) -> dict[str, int]:
    return dict.fromkeys(USUAL["arm"], 2) | dict.fromkeys(("arm", str(given or "arm")), 100)


def spellings(name: str, arm: str) -> tuple[str, ...]:
    """The headers that a column about one arm may have, such as price_air."""
    written = (arm, f"{arm}.0") if arm.isdigit() else (arm,)  # As pandas writes a float.
    return tuple(x for a in written for x in (f"{name}_{a}", f"{a}_{name}", f"{name}{a}"))
