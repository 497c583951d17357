"""Bringing replicas of one agent together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppl_its.agent.ledger import as_rows, settle
from ppl_its.agent.record import Record
from ppl_its.errors import InputError
from ppl_its.problem import Rows


def merged(records: Sequence[Record]) -> tuple[Record, list[Rows]]:
    """One of the records with everyone's decisions, and the outcomes that it has yet to learn."""
    for number, other in enumerate(records):
        _require_alike(records[0], other, number)
    fit = (x for x in records if all(x.ledger.can_follow(other.ledger) for other in records))
    if (base := next(fit, None)) is None:
        raise InputError(
            "these replicas have each seen more since they parted than they keep; merge them more "
            "often, or raise max_decisions"
        )
    ledger, news = base.ledger.replica(), []
    for other in records:
        if outcomes := ledger.follow(other.ledger):
            news.append(as_rows(outcomes, base.problem.bandit.actions))
            settle(outcomes)
    made = sum(ledger.decisions.counts.values()) - sum(base.ledger.decisions.counts.values())
    counters = base.counters | {"decisions": base.counters["decisions"] + made}
    retired = tuple(sorted({arm for record in records for arm in record.retired}))
    return replace(base, ledger=ledger, counters=counters, retired=retired), news


def _require_alike(first: Record, other: Record, number: int) -> None:
    if other.ledger.origin != first.ledger.origin:
        raise InputError(
            f"agents 0 and {number} have different origins; only replicas of one agent can merge"
        )
    one, two = first.problem, other.problem
    shapes = [(x.bandit.names, x.bandit.num_arms, x.bandit.dim, x.expert_names) for x in (one, two)]
    same = shapes[0] == shapes[1] and all(map(np.array_equal, one.chosen, two.chosen))
    if not (
        same
        and (one.bandit.is_independent or np.array_equal(one.bandit.actions, two.bandit.actions))
    ):
        raise InputError(
            f"agents 0 and {number} differ in their arms or their experts' logs; make the same "
            "calls of add_arm and add_demos on each, or make them after merging"
        )
