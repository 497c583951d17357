"""Pairs, rankings, ties, and choosing none of the options."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ppl_its.errors import InputError
from ppl_its.io import read_log

PAIRS = pd.DataFrame(
    {
        "expert": ["p", "p", "q", "q"],
        "a": ["x", "y", "x", "z"],
        "b": ["y", "z", "z", "y"],
        "winner": ["x", "b", "Tie", "a"],
    }
)


def log_likelihood(log, values):
    total = 0.0
    for demos in log.demos():
        offered = True if demos.available is None else demos.available
        logits = np.where(offered, np.tile(values, (len(demos), 1)), -np.inf)
        total += log_softmax(logits, 1)[
            range(len(demos)), list(map(log.arms.index, demos.arms))
        ].sum()
    return total


def ranked(ranks, **options):
    table = pd.DataFrame({"decision": 1, "arm": list("wxyz"), "rank": ranks})
    return read_log(table, rank_column="rank", **options)


def test_a_winner_is_a_name_a_side_or_a_tie(tmp_path):
    PAIRS.to_csv(tmp_path / "pairs.csv", index=False)
    for log in (read_log(PAIRS, layout="pairs"), read_log(tmp_path / "pairs.csv")):
        first, second = log.demos()
        assert (first.arms.tolist(), second.arms.tolist()) == (["x", "z"], ["x", "z", "z"])
        assert second.available.astype(int).tolist() == [[1, 0, 1], [1, 0, 1], [0, 1, 1]]
        assert not any("Ignored" in note for note in log.notes)


def test_ties_give_the_estimate_that_counts_them_for_both_sides():
    log = read_log(
        pd.DataFrame({"a": "x", "b": "y", "winner": ["a"] * 7 + ["b"] * 2 + ["tie"] * 3})
    )
    gap = minimize_scalar(lambda gap: -log_likelihood(log, [gap, 0])).x
    assert gap == pytest.approx(np.log((7 + 3) / (2 + 3)), abs=1e-5)


def test_arms_may_be_called_a_and_b():
    table = pd.DataFrame({"a": ["b", "c"], "b": ["a", "a"], "winner": ["a", "c"]})
    assert read_log(table).demos()[0].arms.tolist() == ["a", "c"]
    assert read_log(table.assign(winner=["a", "b"])).demos()[0].arms.tolist() == ["b", "a"]
    with pytest.raises(InputError, match="row 0: the winner 'a' may be an arm's name or a side"):
        read_log(table[:1])


def test_pairs_have_features_and_a_journal():
    table = PAIRS.assign(size_a=[1, 2, 3, 4], size_b=[0, 0, 5, 9], topic=list("sstt"))
    options = {"features": "size", "context": "topic"}
    log = read_log(table, **options)
    rows = table.drop(columns=["winner", "expert"])
    made = log.encoding.encode(rows)
    np.testing.assert_array_equal(made.features[:2], log.demos()[0].features)
    assert (made.features[3, 1:, 3] - made.features[3, 2, 3]).tolist() == [5, 0]
    np.testing.assert_array_equal(log.options(rows.iloc[3])["features"], made.features[3])
    journal = log.encoding.journal(rows, range(4), list("yyzz"), [0.5] * 4, [1, 2, 3, 4])
    for source in (journal, pd.concat([table, journal])):
        demos = read_log(source, **options).demos()[0]
        assert (demos.arms.tolist(), demos.rewards.tolist()) == (list("yyzz"), [1, 2, 3, 4])


@pytest.mark.parametrize("ranks", [[2, 1, 4, 3], [20, 10, None, None], [None, None, 1, None]])
def test_a_ranking_has_the_chance_that_noisy_values_fall_in_its_order(ranks):
    values, count = np.array([0.3, 1.0, -0.5, 0.0]), 200_000
    order = np.argsort(-values - np.random.default_rng(0).gumbel(size=(count, 4)), axis=1)
    given = pd.Series(ranks).dropna().sort_values().index
    share = (order[:, : len(given)] == given.to_numpy()).all(1).mean()
    chance = np.exp(log_likelihood(ranked(ranks), values))
    assert abs(chance - share) < 4 * np.sqrt(share * (1 - share) / count)


def test_the_chances_of_all_rankings_add_up_and_ties_follow_breslow():
    values = np.array([0.3, 1.0, -0.5, 0.0])
    logs = [ranked(ranks) for ranks in permutations(range(1, 5))]
    assert sum(np.exp(log_likelihood(log, values)) for log in logs) == pytest.approx(1)
    w, x, y, z = np.exp(values)
    expected = w / (w + x + y + z) * x * y / (x + y + z) ** 2
    assert np.exp(log_likelihood(ranked([1, 2, 2, 4]), values)) == pytest.approx(expected)


def test_only_the_first_choice_has_the_reward():
    table = pd.DataFrame({"decision": 1, "arm": list("xyz"), "rank": [2, 1, 3], "reward": 5.0})
    (demos,) = read_log(table, rank_column="rank", missing_reward="zero").demos()
    np.testing.assert_array_equal(demos.rewards, [5, np.nan])


SHELF = pd.DataFrame(
    {
        "decision": [1, 1, 1, 2, 2, 2],
        "arm": ["x", "y", "none"] * 2,
        "chosen": [1, 0, 0, 0, 0, 1],
        "price": [1, 2, None, 3, 6, None],
    }
)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (SHELF, {}),
        (SHELF.dropna(), {"none_option": "none"}),
        (SHELF.dropna().assign(chosen=["x", "x", "none", "none"]), {"none_option": "none"}),
        (
            pd.DataFrame({"arm": ["x", "none"], "price_x": [1, 3], "price_y": [2, 6]}),
            {"arms": ["x", "y"], "none_option": "none"},
        ),
    ],
)
def test_none_of_these_has_a_constant_and_no_features(table, options):
    log = read_log(table, features="price", constants=False, **options)
    (demos,) = log.demos()
    assert log.bandit(curves=False).feature_names == ("constant[none]", "price")
    assert demos.arms.tolist() == ["x", "none"] and demos.available is None
    order = [log.arms.index(arm) for arm in ("x", "y", "none")]
    assert demos.features[:, order].tolist() == [
        [[0, -2], [0, -1], [1, 0]],
        [[0, 0], [0, 3], [1, 0]],
    ]


def test_none_of_these_beside_a_table_of_arms_and_in_pairs():
    arms = pd.DataFrame({"arm": ["x", "y"], "size": [1, 3]})
    log = read_log(pd.DataFrame({"arm": ["x", "pass"]}), arms=arms, none_option="pass")
    assert log.bandit().actions.tolist() == [[0, -1], [0, 1], [1, 0]]
    log = read_log(PAIRS.assign(winner=["x", "neither", "a", "b"]), none_option="neither")
    assert log.demos()[0].arms.tolist() == ["x", "neither"]
    assert log.demos()[0].available.sum(1).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (PAIRS.assign(winner="w"), {}, "row 0: the winner is 'w'; give 'x', 'y'"),
        (PAIRS.assign(b=PAIRS.a, winner="a"), {}, "every pair has one arm on both sides"),
        (PAIRS.drop(columns="b"), {"layout": "pairs"}, "needs the column 'b'"),
        (PAIRS, {"features": "size"}, "'size_a' and 'size_b'"),
        (SHELF.assign(rank=[1, 2, 3] + [None] * 3), {"rank_column": "rank"}, "row 3: .*no ranked"),
        (SHELF.drop(columns="decision"), {"rank_column": "price"}, "needs `decision_column`"),
        (SHELF.replace("none", "z"), {"features": "price"}, "row 2: .*`none_option`"),
    ],
)
def test_refusals_say_where(table, options, message):
    with pytest.raises(InputError, match=message):
        read_log(table, **options)


TABLES = Path(__file__).parent / "fixtures" / "tables"


def duels(log):
    """Each choice, as the winner and the loser."""
    return [
        (arm, *(x for x, offered in zip(log.arms, offer, strict=True) if offered and x != arm))
        for demos in log.demos()
        for arm, offer in zip(demos.arms, demos.available, strict=True)
    ]


WINS = [("otter", "heron"), ("lynx", "heron")]
TIE = [("lynx", "otter"), ("otter", "lynx")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("arena_bothbad.csv", WINS + TIE + TIE),
        ("arena_one_hot.csv", WINS + TIE),
        ("arena_self_battle.csv", WINS),
        ("winner_loser.csv", [("otter", "heron"), ("heron", "lynx"), ("otter", "lynx")]),
    ],
)
def test_pairs_as_people_keep_them(name, expected):
    log = read_log(TABLES / name)
    assert duels(log) == expected
    assert ("Skipped 1 pair" in " ".join(log.notes)) == ("self" in name)


@pytest.mark.parametrize("first, second", [("winner", "loser"), ("Chosen", "Rejected")])
def test_a_winner_and_a_loser_have_features_ties_and_a_journal(first, second):
    table = pd.DataFrame({first: list("bca"), second: list("aac"), "draw": [0, 0, 1]})
    table = table.assign(**{f"{first}_size": [4, 5, 6], f"size_{second}": [1, 1, 1]})
    log = read_log(table, features="size")
    expected = [("b", "a"), ("c", "a"), ("a", "c"), ("c", "a")]
    assert duels(log) == expected and not any("Ignored" in note for note in log.notes)
    rows = pd.DataFrame({"a": ["a"], "b": ["b"], "size_a": [1], "size_b": [4]})
    for new in (rows, table[:1]):
        np.testing.assert_array_equal(log.options(new)["features"], log.demos()[0].features[0])
    journal = log.encoding.journal(rows, [1], ["a"], [0.5], [2.0])
    assert duels(read_log(pd.concat([table, journal]), features="size")) == [("a", "b"), *expected]


def test_one_hot_winners_beside_a_journal_and_with_none_marked():
    table = pd.read_csv(TABLES / "arena_one_hot.csv")
    journal = read_log(table).encoding.journal(table[:1], [1], ["heron"], [0.5], [2.0])
    assert duels(read_log(pd.concat([table, journal]))) == [("heron", "otter"), *WINS, *TIE]
    with pytest.raises(InputError, match="row 2: neither a winner nor a tie"):
        read_log(table.assign(winner_tie=0))


def test_both_bad_may_be_named_as_choosing_none():
    log = read_log(PAIRS.assign(winner="both_bad"), none_option="both_bad")
    assert [arm for demos in log.demos() for arm in demos.arms] == ["both_bad"] * 4


def test_a_rank_of_zero_is_refused_until_its_meaning_is_given():
    path = TABLES / "rank_zero.csv"
    with pytest.raises(InputError, match=r"row 5: a rank of 0.*`zero_rank='unranked'`"):
        read_log(path, rank_column="rank")
    for meaning, order in (("unranked", "fig lime kiwi"), ("first", "plum fig lime")):
        (demos,) = read_log(path, rank_column="rank", zero_rank=meaning).demos()
        assert demos.arms[:3].tolist() == order.split()
    assert ranked([0, -1, 2, 1]).demos()[0].arms.tolist() == ["x", "w", "z"]


@pytest.mark.parametrize("options", [{}, {"none_option": "none"}])
@pytest.mark.parametrize("last", [3, 4, 99])
def test_options_tied_for_the_last_place_are_unplaced(last, options):
    tied, blank = (ranked([2, x, 1, x], **options).demos()[0] for x in (last, None))
    assert tied.arms.tolist() == ["y", "w"]
    np.testing.assert_array_equal(tied.available, blank.available)


def test_a_tie_above_an_unplaced_option_is_still_a_tie():
    assert ranked([1, 2, 2, None]).demos()[0].arms.tolist() == ["w", "x", "y"]
