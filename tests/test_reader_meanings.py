"""Totals, missed trials, units, blanks and groups: no meaning is guessed in silence."""

import numpy as np
import pandas as pd
import pytest

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import read_log

HEAD, BODY = "arm,reward\n", "a,1\nb,2\na,3\nb,7\n"
EXPERTS = "expert,arm,reward\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "log.csv").write_text(content, encoding="utf-8")
        return read_log(tmp_path / "log.csv", **options)

    return read


def rewards(log):
    return [None if np.isnan(r) else r for demos in log.demos() for r in demos.rewards]


def column(*cells):
    return "arm\treward\n" + "".join(f"a\t{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (HEAD + "a,1\na,3\na Total,4\nb,2\nb,4\nb Total,6\n", 4),
        (HEAD + "a,1\na,2\nAverage of a,1.5\nb,2\nb,4\n", 4),
        (HEAD + "Total (a),4\na,1\na,3\nb,2\n", 2),
        (HEAD + "a,1\nb,3\nTotal,4\na,5\nTotal,5\na,2\nb,4\nTotal,6\n", 4),
        (HEAD + "a,1\nSub-total,9\nb,2\n", 3),
        (HEAD + BODY + "Total,13\nCount,4\n", 6),
        (HEAD + BODY + "TOTAL:,\nMax,7\n", 6),
        (HEAD + BODY + "Gesamtergebnis,13\n", 6),
        (HEAD + BODY + "All,3.25\n", 6),
        (HEAD + BODY + "N,4\n", 6),
        (HEAD + "Overall,13\n" + BODY, 2),
        (HEAD + BODY + "Source: March export,\n", 6),
        (HEAD + BODY + "Source: survey,2024\n", 6),
        (HEAD + BODY + "\n* provisional,\nConfidential,\n", 7),
        (HEAD + BODY + "(4 rows),\n", 6),
        (HEAD + "All figures in euros,\n" + BODY, 2),
        ("arm\na\nb\na\nNote: May only\n", 5),
        (EXPERTS + "p,a,1\np,b,3\np,Mean,2\nq,a,5\nq,b,7\nq,Mean,6\n", 4),
        (EXPERTS + "p,a,1\nq,a,3\np,b,5\nq,b,7\nTotal,a,4\nTotal,b,12\n", 6),
    ],
)
def test_totals_and_remarks_are_refused(read, content, row):
    with pytest.raises(InputError, match=f"row {row}: .* a remark or a total.*remove the row"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        HEAD + BODY + "Yhteensä,13\n",
        HEAD + BODY + "Confidential,\n",
        HEAD + "Total,99\n" + BODY,
        EXPERTS + "p,a,1\np,b,0\np,Total,1\nq,a,0\nq,b,0\nq,Total,0\n",
    ],
)
def test_what_may_be_a_total_warns_until_the_arms_are_listed(read, content):
    with pytest.warns(InferenceWarning, match=r"row \d .* may be a remark or a total"):
        log = read(content)
    assert read(content, arms=log.arms).arms == log.arms and len(log.arms) == 3


@pytest.mark.parametrize(
    ("content", "arms"),
    [
        ("Total,3\nShell,2\nBP,5\nShell,4\nTotal,9\n", ("BP", "Shell", "Total")),
        ("Gum,1\nGum Total,5\nGum,2\nGum Total,4\n", ("Gum", "Gum Total")),
        ("mean,1\nmedian,2\nmax,3\n", ("max", "mean", "median")),
        (BODY + "Max,5\n", ("a", "b", "Max")),
        ("a,1\nb,0\nTotal,1\na,0\nb,0\nTotal,0\n", ("a", "b", "Total")),
        (
            "Buy it now,2\nBuy it now,3\nb,\nTry it for free,\n",
            ("b", "Buy it now", "Try it for free"),
        ),
        ("NA,5\nEU,2\nNA,\n", ("EU", "NA")),
    ],
)
def test_real_arms_may_have_such_names(read, content, arms):
    assert read(HEAD + content).arms == arms


@pytest.mark.parametrize("mark", ["NA", "NULL", "null", "N/A", "#N/A", "NaN", "\\N"])
def test_a_missed_trial_is_skipped_with_a_note(read, mark):
    content = EXPERTS + f"p,a,1\np,{mark},{mark}\np,b,2\nq,a,3\n{mark},{mark},\nq,b,4\n"
    for log in (read(content), read(content, arms=["a", "b"])):
        assert (log.arms, log.experts, rewards(log)) == (("a", "b"), ("p", "q"), [1, 2, 3, 4])
        assert "Skipped 2 missed trials" in " ".join(log.notes)


@pytest.mark.parametrize("content", ["arm\na\nNA\nb\n", HEAD + "a,1\nNA,0\nb,0\n"])
def test_the_list_of_arms_settles_whether_na_is_one(read, content):
    with pytest.raises(InputError, match=r"row 3: 'NA' may be an arm or a missed trial.*`arms`"):
        read(content)
    assert len(read(content, arms=["a", "b"])) == 2
    assert read(content, arms=["a", "b", "NA"]).demos()[0].arms.tolist() == ["a", "NA", "b"]


def test_opting_out_is_an_arm(read):
    assert read("decision,arm,chosen\n1,a,0\n1,None,1\n").arms == ("a", "None")
    with pytest.warns(InferenceWarning, match="'None' is read as an arm"):
        assert len(read(HEAD + BODY + "None,\nNone,\n")) == 6


def test_rows_keep_their_numbers_after_a_missed_trial(read):
    with pytest.raises(InputError, match="row 4: a click"):
        read(HEAD + "a,1\nNA,NA\nb,2\n", reward="bernoulli")


def test_an_unknown_expert_is_not_an_expert(read):
    with pytest.raises(InputError, match="row 3: the expert is 'NULL'"):
        read(EXPERTS + "p,a,1\nNULL,b,2\n")
    with pytest.warns(InferenceWarning, match="'NA' is read as one expert.*row 3"):
        assert read(EXPERTS + "p,a,1\nNA,b,2\n").experts == ("NA", "p")


@pytest.mark.parametrize(
    "cells", [("1.200 €", "950 €"), ("€1.459",), ("$1.234", "$950"), ("1.200", "950")]
)
def test_a_point_that_may_mark_thousands_is_refused(read, cells):
    with pytest.raises(InputError, match=r"row 2: .*`decimal="):
        read(column(*cells))
    point, comma = (rewards(read(column(*cells), decimal=mark))[0] for mark in ".,")
    assert 1 < point < 2 and comma == pytest.approx(1000 * point)


def test_a_typed_number_casts_the_same_doubt():
    with pytest.raises(InputError, match=r"row 0: .*`decimal="):
        read_log(pd.DataFrame({"arm": "a", "reward": ["1.200", 950]}))


@pytest.mark.parametrize("cells", [("1.234", "950"), ("$1.234", "$2.500")])
def test_a_less_doubtful_point_warns(read, cells):
    with pytest.warns(InferenceWarning, match=r"row 2: .*`decimal="):
        assert rewards(read(column(*cells)))[0] == 1.234


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("$5.00", "0", "0", "$12.50"), [5, 0, 0, 12.5]),
        (("0", "-$5", "7", "$ -2"), [0, -5, 7, -2]),
        (("１２．５", "－３"), [12.5, -3]),
        (("0,00", "1.200,50 €"), [0, 1200.5]),
        (("0", "5%", "2.5 %"), [0, 0.05, 0.025]),
        (("1.200", "2.500", "3"), [1.2, 2.5, 3]),
        (("1.200", "950", "0.5"), [1.2, 950, 0.5]),
    ],
)
def test_numbers_that_leave_no_doubt_are_read(read, cells, values):
    assert rewards(read(column(*cells))) == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("7%", "0.05"), "row 3: .*factor of 100"),
        (("$5", "0", "free"), "row 4: 'reward' is 'free'"),
        (("$5", "3%"), r"row 3: .*in \$ as others are"),
        (("2", "1$5"), "row 3: .*not a number"),
    ],
)
def test_a_refusal_blames_the_odd_cell(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(column(*cells))


@pytest.mark.parametrize("cells", [("1", ""), ("TRUE", ""), ("x", ""), ("1.0", "NULL")])
def test_clicks_written_as_one_or_blank(read, cells):
    content = column(*cells)
    with pytest.warns(InferenceWarning, match="`missing_reward='zero'`") as caught:
        read(content)
    assert caught[0].filename == __file__
    assert rewards(read(content, missing_reward="unrecorded")) == [1, None]
    log = read(content, missing_reward="zero")
    assert (rewards(log), log.reward) == ([1, 0], "bernoulli")
    assert log.history(pd.DataFrame({"arm": ["a"], "reward": [None]})).rewards.tolist() == [0]


def test_only_a_reward_column_has_missing_rewards(read):
    assert rewards(read("arm\na\n", missing_reward="zero")) == [None]
    with pytest.raises(InputError, match="`missing_reward` must be"):
        read("arm\na\n", missing_reward="0")


@pytest.mark.parametrize("names", [("1", "01"), ("007", "7.00"), ("A01", "A1"), ("0", "00")])
def test_leading_zeros_look_alike(read, names):
    with pytest.warns(InferenceWarning, match="look alike"):
        assert set(read("arm\n" + "\n".join(names)).arms) == set(names)


def test_other_zeros_tell_names_apart(read):
    assert len(read("arm\n1\n10\n100\n101\n11\n1.05\n1.5\n").arms) == 7


GROUPS = "expert,arm,{}\nq,a,\nq,b,south\np,a,north\nr,a,\np,b,north \ns,a,NULL\n"


def groups(log):
    return log.decisions.groups


def test_each_expert_has_a_group_or_none(read):
    right = ("north", "south", None, None)
    log = read(GROUPS.format("Expert_Group"))
    assert groups(log) == groups(read(GROUPS.format("team"), group_column="team")) == right
    assert groups(read(GROUPS.format("expert group"), group_column="")) == (None,) * 4
    assert groups(read("arm,expert group\na,north\nb,north\n")) == ("north",)
    assert groups(read("expert,arm,expert group\np,a,\n")) == (None,)
    pulls = pd.DataFrame({"arm": ["a", "b"], "expert group": ["x", "y"]})
    assert log.history(pulls).arms.tolist() == ["a", "b"]


def test_a_plain_group_header_is_ignored(read):
    log = read(GROUPS.format("group"))
    assert groups(log) == (None,) * 4 and "log.csv: 'group'." in " ".join(log.notes)


def test_a_group_named_na_is_kept_with_a_warning(read):
    with pytest.warns(InferenceWarning, match="'NA' is read as a group"):
        assert groups(read("expert,arm,expert group\np,a,NA\nq,a,EU\n")) == ("NA", "EU")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (GROUPS + "q,a,north\n", {}, "row 8: 'q' is in the group 'north'.*'south' in row 3"),
        (GROUPS + "t,a,North\n", {}, "row 8: .*`case="),
        (GROUPS, {"expert_column": ""}, "row 4: .*`expert_column`"),
        (GROUPS, {"group_column": "team"}, "no column 'team' for `group_column`"),
    ],
)
def test_groups_that_cannot_hold_are_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content.format("expert group"), **options)
