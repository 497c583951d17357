"""The report's segments and lift, and writing it from Python."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import ppl_its as its
from ppl_its.report.findings import Findings
from ppl_its.report.words import experts_in_words

from segmented import ARMS, EXPERT, KNOWN, QUICK, Page, draw_table, fitted, read


def test_the_segments_and_the_lift_follow_from_the_draws():
    table = draw_table(0)
    log = read(table)
    posterior = fitted(log)
    values = {
        name: posterior.theta[0] @ log.options({"segment": name})["features"].T
        for name in ("new", "old")
    }
    gaps = np.array(
        [
            values[row.segment][:, values[row.segment].mean(0).argmax()]
            - values[row.segment][:, ARMS.index(row.arm)]
            for row in table.itertuples()
        ]
    )
    found = Findings.of(log, posterior).segments
    # The report takes half of the draws.
    error = 4 * gaps.mean(0).std() / np.sqrt(500)
    assert found.overall["mean"] == pytest.approx(gaps.mean(), abs=error)
    assert found.overall["low"] == pytest.approx(np.quantile(gaps.mean(0), 0.05), abs=2 * error)
    segments = found.by_context.loc["segment"]
    assert segments.best.to_dict() == {"new": "a", "old": "b"}
    assert segments.decisions.to_dict() == table.segment.value_counts().to_dict()
    for name, rows in (*table.groupby("segment"), *table.groupby("expert")):
        part = segments if name in values else found.by_expert
        assert part["mean"][name] == pytest.approx(gaps[rows.index].mean(), abs=2 * error)


def test_an_experts_decisions_are_counted_even_where_rows_are_sampled(monkeypatch):
    log = read(draw_table(0))
    posterior = fitted(log)
    monkeypatch.setattr("ppl_its.report.segments._ROWS", 201)
    found = Findings.of(log, posterior)
    assert found.segments.by_expert.decisions.to_dict() == {"p": 150, "q": 150}


def test_python_writes_the_report_with_segments_as_text(tmp_path):
    log = read(draw_table(0).replace({"segment": {"new": "<b>new"}}))
    posterior = fitted(log)
    assert its.write_report(log, tmp_path / "page.html", posterior=posterior, **QUICK) is posterior
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;new" in page and "<b>" not in page and "posterior.nc" not in page
    for words in ("The best arm for each segment", "a lift of +0.", "left on the table"):
        assert words in page
    with pytest.raises(its.InputError, match="a fit to this log"):
        its.write_report(read(draw_table(1)), tmp_path / "page.html", posterior=posterior)
    with pytest.raises(its.InputError, match="cannot be written"):
        its.write_report(log, tmp_path / "absent" / "page.html")


@pytest.mark.slow
@pytest.mark.parametrize("people", [0, 100])
def test_a_policy_is_not_reported_as_an_expert(people, tmp_path):
    table = draw_table(0)
    own = table[people:]
    journal = read(table).encoding.journal(own, own.index, own.arm, own.p, own.reward)
    log = read(pd.concat([table[:people], journal]))
    posterior = its.fit(log.bandit(**KNOWN), log.demos(EXPERT), **QUICK)
    its.write_report(log, tmp_path / "page.html", posterior=posterior, **QUICK)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "(policy)" not in page and "a policy among 3 arms" in page
    assert ("<h2>Experts</h2>" in page) == bool(people)


def test_a_contrary_expert_has_one_verdict():
    log = read(draw_table(0))
    found = Findings.of(log, fitted(log))
    found = replace(found, experts=found.experts.assign(guide="fair", prob_contrary=[0.5, 0.95]))
    fair, contrary = found.about_experts()
    assert fair.startswith("'p' is a fair guide") and contrary.endswith("an arm: 'q'.")
    assert found.experts_in_words().guide.tolist() == ["fair", "contrary"]


def test_bias_and_lapse_are_shown_where_the_model_has_them():
    row = {"decisions": 5, "gain": 0.5, "prob_picks_best": 0.5, "guide": "fair"}
    for name, value in (("beta", 2.0), ("lam", 4.0), ("bias", 0.5), ("lapse", 0.02)):
        row |= {name: value, f"{name}_low": value / 2, f"{name}_high": 2 * value}
    table = pd.DataFrame([row])
    words = experts_in_words(table).iloc[0]
    assert (words.bias, words.lapse) == ("0.5 (0.25 to 1)", "2.0% (1.0% to 4.0%)")
    assert "bias" not in experts_in_words(table.drop(columns="bias"))


def test_a_straight_fit_has_no_curves():
    log = read(draw_table(0))
    with pytest.raises(its.InputError, match="no curves"):
        its.plot_curves(fitted(log))


def bent_log():
    """Two arms along a context, and a price with a peak, which changes from one row to the next."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arm": rng.choice(["$new", "old"], 400), "age": rng.uniform(20, 80, 400)})
    table[["price_$new", "price_old"]] = rng.integers(1, 10, (400, 2))
    is_new = table.arm == "$new"
    price = table["price_$new"].where(is_new, table.price_old)
    table["reward"] = rng.normal(is_new * ((table.age - 50) / 20) ** 2 - (price - 4) ** 2 / 10, 0.3)
    return table, its.read_log(table, context="age", features="price")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
def test_each_curve_is_the_summary_along_its_number_and_is_on_the_page(tmp_path):
    table, log = bent_log()
    demos = log.demos(its.Expert(beta=0.0, lam=0.0))
    # A curve is drawn from at most 1000 draws, and the summary from all of them.
    posterior = its.fit(log.bandit(), demos, num_chains=1, num_draws=1000)
    usual = {"age": table.age.mean(), "price": table.filter(like="price").to_numpy().mean()}

    def means(**changes):
        row = usual | changes
        row = {"age": row["age"], "price_$new": row["price"], "price_old": row["price"]}
        return posterior.summary(**log.options(row))["mean"]

    figure = Figure()
    by_price, by_age = figure.subplots(1, 2)
    assert its.plot_curves(posterior, ax=[by_price, by_age]) is figure
    (line,) = by_price.lines
    assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(4)
    for price, value in line.get_xydata():
        assert value == pytest.approx(means(price=price).mean(), abs=1e-6)
    assert [text.get_text() for text in by_age.get_legend().get_texts()] == list(log.arms)
    for arm, line in zip(log.arms, by_age.lines, strict=True):
        for age, value in line.get_xydata()[::10]:
            assert value == pytest.approx(means(age=age)[arm], abs=1e-6)
    figure.draw_without_rendering()

    its.write_report(log, tmp_path / "page.html", posterior=posterior, **QUICK)
    page = Page(tmp_path / "page.html")
    assert {"Curves", "curve(age)", "curve(price)"} <= set(page.texts)
