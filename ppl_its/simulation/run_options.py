"""How a simulated learner decides and forgets, and what is kept of its runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ppl_its.errors import InputError
from ppl_its.policies.registry import Policy, resolve
from ppl_its.problem import checks

SWEPT = ("policy", "half_life", "assume_horizon")
# What `record` can keep beside the scalars in a sampler's or a rule's `info`.
RECORDS = {
    "arm": "the arm played",
    "reward": "its reward",
    "theta": "the true theta at the start",
    "recommended": "the arm with the highest posterior mean, before this step's pull",
    "simple_regret": "that arm's gap in mean reward",
    "confidence": "the posterior chance that it is the best",
    "information_ratio": "squared expected regret over the variance-based gain in information",
}
OF_THE_POSTERIOR = ("recommended", "simple_regret", "confidence", "information_ratio")


@dataclass(frozen=True)
class RunOptions:
    policy: Policy
    record: tuple[str, ...]
    half_life: float | None
    assume_horizon: int | None

    @classmethod
    def of(
        cls,
        policy: Any = "thompson",
        record: Any = None,
        half_life: Any = None,
        assume_horizon: Any = None,
    ) -> "RunOptions":
        names = [record] if isinstance(record, str) else () if record is None else record
        names = list(names) if isinstance(names, Iterable) else [names]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"record must be a list of names such as {', '.join(RECORDS)}")
        return cls(
            resolve(policy),
            tuple(sorted(set(names))),
            None if half_life is None else checks.number(half_life, "half_life", minimum=1),
            None if assume_horizon is None else checks.integer(assume_horizon, "assume_horizon"),
        )

    @property
    def of_info(self) -> set[str]:
        """The names in `record` that only a sampler or a rule can supply."""
        return set(self.record) - {*RECORDS, "info"}

    def describe(self) -> dict[str, Any]:
        """Less the defaults, since stored studies are found by a digest of their settings."""
        is_default = self.policy.is_thompson and not self.policy.floor
        policy = None if is_default else self.policy.describe()
        fields = vars(self) | {"policy": policy, "record": list(self.record)}
        return {name: value for name, value in fields.items() if value}


def require_recorded(wanted: set[str], found: Iterable[str]) -> None:
    if missing := sorted(wanted - {name.removeprefix("info_") for name in found}):
        raise InputError(
            f"record has the unknown {missing[0]!r}; choose from {', '.join(RECORDS)}, a scalar in "
            "the sampler's or the rule's info, or 'info' for all of those"
        )
