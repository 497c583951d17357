"""Raw columns, and the encoding that reads later rows and writes a journal."""

import json

import numpy as np
import pandas as pd
import pytest

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import Encoding, read_log, read_with, write_csv
from ppl_its.problem import Expert, Problem

CONTEXT = ["segment", "age", "member"]
ROLES = {"arm_column": "offer", "reward_column": "sold", "expert_column": "rep"}


def export(count=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "rep": rng.choice(["Ann", "Bo"], count),
            "customer_id": 1000 + np.arange(count),
            "segment": rng.choice(["small", "mid", "large"], count, p=[0.6, 0.25, 0.15]),
            "age": rng.normal(40, 10, count).round(),
            "member": rng.random(count) < 0.4,
            "offer": rng.choice([1, 2, 3], count),
            "sold": rng.integers(2, size=count),
        }
    )


def trips():
    return pd.DataFrame(
        {
            "trip": [7, 7, 7, 8, 8, 9, 9],
            "mode": ["air", "bus", "car", "air", "car", "bus", "car"],
            "took": [0, 0, 1, 1, 0, 1, 0],
            "price": [120, 12, 30, 90, 45, 10, 20],
            "seat": ["wide", "thin", "wide", "thin", "wide", "thin", "soft"],
            "purpose": ["work", None, "work", "fun", "fun", "fun", "fun"],
            "reward": [None, None, 4.5, 7.0, None, 2.0, None],
        }
    )


TRIPS = {"decision_column": "trip", "arm_column": "mode", "chosen_column": "took"}
DESCRIBED = {"features": "price,seat", "context": "purpose"}


def sales(table=None, **options):
    return read_log(export() if table is None else table, context=CONTEXT, **ROLES, **options)


def features(log):
    """(N, K, d) in the order of the table."""
    return log.encoding.features(log.decisions.options)


def test_text_categories_and_booleans_are_read_alike_from_any_source(tmp_path):
    table = export()
    log = sales(table)
    assert log.bandit(curves=False).feature_names[3::3] == (
        *("segment=large[1]", "segment=mid[1]", "segment=(other)[1]", "age[1]", "member[1]"),
    )
    table.assign(segment=" " + table.segment).to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    typed = table.astype({"segment": "category", "member": "boolean"})
    for other in (tmp_path / "log.csv", typed, table.astype(object)):
        np.testing.assert_allclose(features(sales(other)), features(log))


def test_the_prior_is_that_of_exchangeable_levels_with_an_effect_that_the_arms_share():
    table = export()
    log = read_log(table, context="segment", **ROLES)
    with pytest.warns(InferenceWarning, match="never showed 'new' under 'segment'"):
        rows = log.encoding.encode(pd.DataFrame({"segment": ["small", "mid", "large", "new"]}))
    design = rows.features.reshape(12, -1)[:, 3:]
    # Written directly: one effect for each level and arm, less their mean over the log.
    shares = np.append(table.segment.value_counts(normalize=True)[["small", "mid", "large"]], 0)
    centring = np.eye(4) - shares
    expected = np.kron(centring @ centring.T, np.eye(3) + 1) / (1 - shares @ shares) / 2
    cov = log.bandit().prior_cov[3:, 3:]
    np.testing.assert_allclose(design @ cov @ design.T, expected, atol=1e-12)
    # However much is learned about the levels that were seen, the new one keeps its prior.
    seen = design[:9]
    learned = np.linalg.inv(np.linalg.inv(cov) + 1e6 * seen.T @ seen)
    doubt = np.diag(design @ learned @ design.T)
    assert doubt[:9].max() < 1e-5 and doubt[9:].min() >= 2 / (1 - shares @ shares) / 2


def test_missing_values_have_coefficients_of_their_own():
    table = export().astype({"segment": object})
    table.loc[:5, "age"], table.loc[3:8, "segment"] = np.nan, [None, "", "NULL", "n/a", None, None]
    log = sales(table)
    found = pd.DataFrame(features(log)[:, 0], columns=log.bandit(curves=False).feature_names)
    assert found["age[1]"][:6].eq(0).all() and found["age[1]"].mean() == pytest.approx(0)
    np.testing.assert_allclose(found["age=(missing)[1]"], table.age.isna() - 0.1)
    np.testing.assert_allclose(found["segment=(missing)[1]"], table.index.isin(range(3, 9)) - 0.1)
    with pytest.warns(InferenceWarning, match="'age' is missing, as it never was"):
        row = sales().encoding.encode(export(1).assign(age=None))
    assert row.features[0, 0, 12] == 0


def test_a_level_called_na_survives_pandas():
    table = export().replace({"segment": {"mid": "NA"}})
    log = sales(table)
    assert "segment=NA[1]" in log.bandit().feature_names
    rows = table.assign(segment=table.segment.mask(table.segment == "NA").str.upper())
    np.testing.assert_array_equal(log.encoding.encode(rows).features, features(log))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"c{k}@example.com" for k in range(60)], "'x' looks like a column of identifiers"),
        (pd.Categorical(range(60)), "'x' looks like a column of identifiers"),
        (pd.date_range("2024-01-01", periods=60), "'x' holds dates"),
        (["4l"] + ["41", "52", "7"] * 19 + ["1", "2"], "row 0: 'x' is '4l'.*`categories`"),
        (["Red", "red"] * 30, "differ only in case"),
    ],
)
def test_columns_that_are_no_categories_are_refused_by_name(column, message):
    with pytest.raises(InputError, match=message):
        read_log(export().assign(x=column), context="x", **ROLES)


def test_numbers_may_be_identifiers_or_codes():
    with pytest.raises(InputError, match="'customer_id' looks like a column of identifiers"):
        read_log(export(), context="customer_id", **ROLES)
    table = export().assign(store=[5, 7, 9] * 20, paid=np.arange(60))
    log = read_log(table, context="store,paid", categories="store", **ROLES)
    assert {"store=7[1]", "paid[1]"} <= set(log.bandit().feature_names)
    with pytest.raises(InputError, match="`categories` names 'store'"):
        sales(table, categories="store")


def test_a_table_of_arms_may_have_a_category():
    arms = pd.DataFrame({"arm": [1, 2, 3], "kind": ["gift", "cash", "gift"]})
    log = read_log(export(), arms=arms, features="kind", **ROLES)
    assert log.bandit(curves=False).feature_names == ("(intercept)", "kind=cash", "kind=(other)")
    grown, _ = log.encoding.with_arm(4, {"kind": "cash"})
    np.testing.assert_allclose(
        grown.bandit(log.bandit(curves=False)).actions[:, 1] * 3, [-1, 2, -1, 2]
    )
    with pytest.raises(InputError, match="features are 'kind'"):
        log.encoding.with_arm(4)


def restored(encoding):
    return Encoding.from_data(json.loads(json.dumps(encoding.to_data(), allow_nan=False)))


def test_rows_are_encoded_by_their_headers_also_after_saving():
    table = export().set_axis(range(100, 160))
    log = sales(table)
    rows = table[["member", "customer_id", "age", "segment"]].rename(columns={"age": "Age"})
    for encoding in (log.encoding, restored(log.encoding)):
        assert encoding.columns == tuple(CONTEXT)
        made = encoding.encode(rows[5:9])
        np.testing.assert_array_equal(made.features, features(log)[5:9])
        assert made.index.tolist() == [105, 106, 107, 108] and made.available is None
    with pytest.raises(InputError, match="no column 'age', which the log had"):
        log.encoding.encode(rows.drop(columns="Age"))
    with pytest.raises(InputError, match="damaged"):
        Encoding.from_data({"schema": {}})


def test_options_are_encoded_by_decision():
    log = read_log(trips(), **TRIPS, **DESCRIBED)
    made = restored(log.encoding).encode(trips().drop(columns=["took", "reward"])[::-1])
    assert made.index.tolist() == [9, 8, 7]
    np.testing.assert_array_equal(made.features[::-1], features(log))
    np.testing.assert_array_equal(made.available[::-1], log.demos()[0].available)


def test_a_newer_table_keeps_the_centring_and_the_arms():
    log, newer = sales(), export(9, seed=1).query("offer != 2")
    later = read_with(log.encoding, newer)
    assert later.arms == log.arms and later.reward == "bernoulli"
    np.testing.assert_array_equal(features(later), log.encoding.encode(newer).features)
    with pytest.raises(InputError, match="unknown arm '4'"):
        read_with(log.encoding, newer.assign(offer=4))


@pytest.mark.parametrize("prior_mean", [None, 0.5])
def test_a_new_arm_has_the_prior_that_it_would_have_had(prior_mean):
    log = sales()
    old = log.bandit(prior_mean=prior_mean)
    grown, kept = old.encoding.with_arm(4)
    bandit, whole = grown.bandit(old), sales(arms=[1, 2, 3, 4])
    expected = whole.bandit(prior_mean=prior_mean)
    assert bandit.feature_names == expected.feature_names and bandit.names == whole.arms
    np.testing.assert_allclose(bandit.prior_cov, expected.prior_cov)
    np.testing.assert_allclose(bandit.prior_mean, expected.prior_mean)
    np.testing.assert_allclose(bandit.prior_cov[np.ix_(kept, kept)], old.prior_cov)
    np.testing.assert_allclose(grown.encode(export()).features, expected.expanded(features(whole)))


def journal_of(log, **options):
    rows = export(12, seed=2)[[*CONTEXT, "customer_id"]]
    reward = [1, 0, np.nan] * 4
    calls = [rows[:1], rows[1:7].iloc[:, ::-1], rows[7:]]
    return log.encoding.journal(calls, range(12), [1, 2, 3] * 4, [0.5] * 12, reward, **options)


@pytest.mark.parametrize("roles", [{}, ROLES])
def test_a_journal_is_read_as_it_is(roles, tmp_path):
    journal = journal_of(sales())
    write_csv(journal, tmp_path / "journal.csv")
    for source in (journal, tmp_path / "journal.csv"):
        log = read_log(source, context=CONTEXT, missing_reward="zero", **roles)
        (demos,) = log.demos(Expert(beta=5.0))
        assert (log.experts, demos.expert.beta, demos.expert.lam) == ((), 0, 0)
        np.testing.assert_array_equal(demos.rewards, [1, 0, np.nan] * 4)
        assert log.decisions.propensities.tolist() == [0.5] * 12
        assert len(Problem.of(log.bandit(), demos).rows.arms) == 8


def test_peoples_rows_and_a_journal_mix():
    first = sales()
    mixed = pd.concat([export(), journal_of(first)], ignore_index=True)
    before = mixed.copy()
    for log in (sales(mixed), read_with(first.encoding, mixed)):
        assert log.experts == ("Ann", "Bo") and len(log) == 72
        demos = {d.name: d for d in log.demos()}
        assert demos["(policy)"].arms.tolist() == ["1", "2", "3"] * 4
        assert demos["Ann"].expert.beta is None
        assert np.isnan(log.decisions.propensities).sum() == 60
    pd.testing.assert_frame_equal(mixed, before)


def test_a_journal_says_which_arms_there_were():
    journal = journal_of(sales(arms=[1, 2, 3, 4]), num_arms=[3] * 6 + [4] * 6)
    (demos,) = read_log(journal, context=CONTEXT).demos()
    assert demos.available[:, 3].tolist() == [False] * 6 + [True] * 6
    plain = read_log(export(), **ROLES).encoding
    assert len(read_log(plain.journal(None, ["x", "y"], [1, 2], [0.3, 1], [0, 1]))) == 2
    assert sales().encoding.journal([], [], [], [], []).columns[1:4].tolist() == CONTEXT


@pytest.mark.parametrize(
    "took", [[0, 0, 1, 1, 0, 1, 0], [*["car"] * 3, "air", "air", "bus", "bus"]]
)
def test_a_journal_of_options_is_read_alone_or_mixed(took):
    people = trips().assign(took=took)
    first = read_log(people, **TRIPS, **DESCRIBED)
    rows = trips().drop(columns=["took", "reward"])
    played = ["bus", "air", "car", "air"]
    journal = first.encoding.journal([rows, rows[:3]], range(4), played, [0.4] * 4, [1, 2, 3, 4])
    mixed = pd.concat([people, journal])
    for log in (read_log(journal, **DESCRIBED), read_log(mixed, **TRIPS, **DESCRIBED)):
        demos = log.demos()[0]
        assert (demos.arms.tolist(), demos.rewards.tolist()) == (played, [1, 2, 3, 4])
        assert demos.available.sum(1).tolist() == [3, 2, 2, 3]
    assert log.demos()[1].arms.tolist() == ["car", "air", "bus"]


def test_propensities_are_read_only_where_they_are_named():
    table = export().assign(propensity=0.25)
    assert np.isnan(sales(table).decisions.propensities).all()
    assert (sales(table, propensity_column="propensity").decisions.propensities == 0.25).all()
    with pytest.raises(InputError, match="row 0: 'p' is 25; the chance"):
        sales(table.assign(p=25), propensity_column="p")
