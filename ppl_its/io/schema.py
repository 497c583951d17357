"""Which column of a log holds what."""

from dataclasses import dataclass, field

from ppl_its.io.table import header_key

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
# In a sales export these headers often mean something else.
USUAL |= dict.fromkeys(("rank", "propensity", "cost", "count", "trials", "sd", "sem", "period"), ())
USUAL |= dict.fromkeys(("order", "answer"), ())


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
    missing: tuple[str, ...] = ()  # the codes for no answer; with "" if there are no others
    sides: tuple[str, ...] = ()  # the headers of a pair's sides, unless they are usual ones
    best_worst: bool = False  # whether the column of ranks marks only the best and the worst
    repeats: str | None = None
    has_pay: bool = False  # whether the column headed as a reward was found to hold no outcomes

    @property
    def costs(self) -> bool:
        return bool(self.columns["cost"])

    @property
    def has_averages(self) -> bool:
        return bool(self.columns["sd"] or self.columns["sem"])

    @property
    def has_totals(self) -> bool:
        """Whether a row sums up many pulls, as a total or as an average."""
        return bool(self.columns["trials"]) or self.has_averages

    def is_category(self, name: str) -> bool:
        return header_key(name) in map(header_key, self.categories)

    def option(self, role: str) -> str:
        """The keyword that names a role's column."""
        return "best_worst_column" if role == "rank" and self.best_worst else f"{role}_column"

    def expected(self) -> dict[str, int]:
        """Names that mark a row as the header. Those that data might hold too weigh least."""
        weights = {name: 1 for names in USUAL.values() for name in names}
        firsts = [names[0] for names in USUAL.values() if names] + ["winner", "rejected", "model a"]
        named = (*firsts, *filter(None, self.columns.values()), *self.features, *self.context)
        named += self.tasks + self.sides
        return weights | dict.fromkeys(map(str, named), 10) | arm_headers(self.columns["arm"])


def arm_headers(given: str | None) -> dict[str, int]:
    return dict.fromkeys(USUAL["arm"], 2) | dict.fromkeys(("arm", str(given or "arm")), 100)


def spellings(name: str, *arms: str) -> tuple[str, ...]:
    """The headers that a column about one arm may have, such as price_air."""
    written = [*arms, *(f"{arm}.0" for arm in arms if arm.isdigit())]  # As pandas writes a float.
    return tuple(x for a in written for x in (f"{name}_{a}", f"{a}_{name}", f"{name}{a}"))
