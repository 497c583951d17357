import itertools
import math
from decimal import Decimal, localcontext

import pytest

from ppl_its.errors import InputError
from ppl_its.evaluation.bound import informative_set_bound, regret_bound


def as_printed(*arguments, power):
    """f₁, f₂ and Eq. 4.6, copied from the paper into 80-digit arithmetic."""
    with localcontext(prec=80):
        k, t, n, beta, lam = map(Decimal, arguments)
        a1 = k * min((t * beta).ln() / beta, 1)
        a2 = (beta * (2 * (t * k).ln()).sqrt() / lam).exp() ** power
        f1 = 3 / t + (1 - 1 / (a2 * (1 + a1 + t.ln() / (1 / a1).ln() + k / (t * beta)))) ** n
        f1, f2 = min(f1, Decimal(1)), min(a1 + 1 + a2 * k * n / (t * beta) + 1 / t, k)
        root = (2 * k.ln()).sqrt()
        regret = 2 * root * t * f1 + 4 * root + (t * f2 * (f2.ln() + f1 * (k / f1).ln())).sqrt()
        return [float(value) for value in (f1, f2, regret)]


@pytest.mark.parametrize(
    "case",
    [
        (10, 1000, 100, 500.0, math.inf),
        (10, 1000, 300, 500.0, 2000.0),
        (20, 10**5, 40, 1e4, 1e5),
        (5, 1000, 10, 200.0, 1e3),
        (10, 1000, 10, 1e4, 1.0),  # α₂ is past the largest float.
        (10, 1000, 10**19, 500.0, 52.0),  # 1 - 1/α₂ rounds to 1.
    ],
)
def test_both_readings_match_exact_arithmetic(case):
    bound = regret_bound(*case)
    for power, reading in ((1, bound.printed), (2, bound.squared)):
        found = [reading.f1, reading.f2, reading.regret]
        assert found == pytest.approx(as_printed(*case, power=power), rel=1e-11)


def test_the_papers_experiments_meet_neither_condition():
    bound = regret_bound(5, 1000, 10, 5.0, 10.0)
    assert not bound.applies
    assert "log₂T" in bound.failed[0] and "α₁ < 1" in bound.failed[1]
    assert math.isnan(bound.printed.regret) and bound.printed.vacuous
    assert bound.prior_free == pytest.approx(89.706, abs=1e-3)


def test_a_good_expert_beats_the_prior_free_bound_and_a_poor_one_is_vacuous():
    good, poor = (regret_bound(20, 10**5, 200, 1e5, lam) for lam in (math.inf, 1.0))
    assert good.applies and not good.notes and good.squared.regret < good.prior_free
    assert poor.applies and poor.printed.vacuous and "vacuous" in poor.notes[0]


def test_infinite_competence_is_the_limit():
    limit = regret_bound(10, 1000, 5, math.inf, math.inf).printed
    assert (limit.f1, limit.f2) == (0.003, 1.001)
    assert regret_bound(10, 1000, 5, 1e300, math.inf).printed.regret == pytest.approx(
        limit.regret, rel=1e-6
    )


def test_no_extreme_overflows_and_a_bound_that_applies_is_a_number():
    levels = [0, 5e-324, 1e-3, 1, 1e3, 1.7e308, math.inf]
    counts = [2, 50, 10**100], [1, 1000, 10**100], [0, 1, 10**100]
    for case in itertools.product(*counts, levels, levels):
        bound = regret_bound(*case)
        if bound.applies:
            assert 0 < bound.printed.regret <= bound.squared.regret * (1 + 1e-12) < math.inf, case


def test_theorem_4_4():
    assert informative_set_bound(10, 1000, 10, 0) == pytest.approx(math.sqrt(1e4 * math.log(10)))
    assert informative_set_bound(10, 1000, 1, 0) == 0
    # √(100·2·(log 2 + 0.1 log 80)) + 3·100·0.1
    assert informative_set_bound(8, 100, 2, 0.1, reward_range=3) == pytest.approx(
        45.04227, abs=1e-4
    )
    reading = regret_bound(10, 1000, 100, 500.0, math.inf).printed
    expected = reading.regret - 4 * math.sqrt(2 * math.log(10))
    assert informative_set_bound(10, 1000, reading.f2, reading.f1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: regret_bound(1, 10, 1, 1, 1), "num_arms"),
        (lambda: regret_bound(5, 10**400, 1, 1, 1), "horizon"),
        (lambda: regret_bound(5, 10, 1, -1, 1), "beta"),
        (lambda: regret_bound(5, 10, 1, 1, math.nan), "lam"),
        (lambda: informative_set_bound(5, 10, 6, 0), "size"),
        (lambda: informative_set_bound(5, 10, 2, 1.5), "epsilon"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(InputError, match=name):
        call()
