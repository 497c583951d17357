"""Crowds across tasks: known answers, one-sided labellers, and tasks with their own arms."""

import numpy as np
import pandas as pd
import pytest

import ppl_its as its


def votes():
    return pd.DataFrame(
        {
            "item": [1, 1, 2, 2, 3, 3],
            "expert": ["al", "bo"] * 3,
            "arm": ["cat", "dog", "dog", "dog", "cat", "cat"],
            "gold": [None, "Dog ", "", "n/a", "cat", "cat"],
        }
    )


def test_any_row_of_a_task_may_give_its_answer():
    log = its.read_log(votes(), task_column="item", answer_column="gold")
    assert [list(x.answers) for x in log.demos()] == [["dog", None, "cat"]] * 2


@pytest.mark.parametrize(
    ("gold", "task", "message"),
    [
        (["cow", *[None] * 5], "item", "the answer 'cow' is no arm"),
        (["cat", "dog", *[None] * 4], "item", "the task '1' has the answers 'cat' and 'dog'"),
        (["cat", *[None] * 5], None, "name those with `task_column`"),
    ],
)
def test_an_answer_that_cannot_be_one_is_refused(gold, task, message):
    with pytest.raises(its.InputError, match=message):
        its.read_log(votes().assign(gold=gold), task_column=task, answer_column="gold")


def stores(rng, sizes, sharpness, count=30):
    """Three buyers make 8 picks each, among some of 12 products."""
    rows = []
    for store in range(count):
        products = rng.permutation(12)[: rng.choice(sizes)]
        values = rng.normal(size=len(products))
        for buyer, beta in enumerate(sharpness):
            belief = values + 0.5 * rng.normal(size=len(products))
            picks = (beta * belief + rng.gumbel(size=(8, len(products)))).argmax(1)
            rows += [(store, buyer, f"p{x}") for x in products[picks]]
    return pd.DataFrame(rows, columns=["store", "expert", "arm"])


@pytest.mark.parametrize("sizes", [[3], [4], [3, 4]])
def test_tasks_that_have_their_own_arms_must_say_so(sizes):
    table = stores(np.random.default_rng(0), sizes, [0, 1, 3])
    with pytest.raises(its.InputError, match=r"its own arms.*`available_column`"):
        its.read_log(table, task_column="store")
    assert len(its.read_log(table, task_column="store", available_column="").arms) == 12


@pytest.mark.parametrize("sharpness", [[0, 1, 3], [2, 2, 2], [3, 5, 8], [50, 50, 50], [2]])
@pytest.mark.parametrize("count", [10, 200])
def test_people_who_keep_to_the_best_arms_are_not_taken_for_that(sharpness, count):
    table = stores(np.random.default_rng(0), [12], sharpness, count)
    assert len(its.read_log(table, task_column="store").tasks) == count


def rules(rng):
    """Each of six rules names one label: for half of its items, and for a twentieth of the rest."""
    truth = rng.choice(["ham", "spam"], 60)
    rows = [
        (item, f"rule {rule}", label)
        for item, answer in enumerate(truth)
        for rule, label in enumerate(["ham", "spam"] * 3)
        if rng.random() < (0.5 if label == answer else 0.05)
    ]
    return pd.DataFrame(rows, columns=["item", "expert", "arm"]), truth


def test_only_one_who_is_silent_elsewhere_is_taken_as_one_sided():
    table, _ = rules(np.random.default_rng(0))
    lazy = pd.DataFrame({"item": table["item"].unique(), "expert": "lazy", "arm": "ham"})
    log = its.read_log(pd.concat([table, lazy]), task_column="item")
    assert [x for x, own in log.default_experts.items() if not own.one_sided] == ["lazy"]


@pytest.mark.slow
def test_one_sided_labellers_are_believed():
    table, truth = rules(np.random.default_rng(0))
    log = its.read_log(table, task_column="item")
    post = its.fit(log.bandit(), log.demos())
    assert post.diagnostics.ok
    counts = pd.crosstab(table["item"], table.arm)
    is_clear = (counts.ham != counts.spam).to_numpy()
    assert (post.prob_best.argmax(1) == counts.to_numpy().argmax(1))[is_clear].mean() > 0.95
    assert np.mean(np.array(log.arms)[post.prob_best.argmax(1)] == truth[counts.index]) > 0.85


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
def test_known_answers_find_the_judges_who_are_right_when_most_are_wrong():
    rng = np.random.default_rng(0)
    gaps, mistakes = rng.normal(size=(2, 120, 1))
    logits = np.hstack([6 * gaps] * 2 + [0.5 * gaps + 3 * mistakes] * 6)
    said = logits + rng.logistic(size=logits.shape) > 0
    truth = gaps[:, 0] > 0
    items, judges = np.indices(said.shape).reshape(2, -1)
    table = pd.DataFrame({"item": items, "expert": judges, "arm": np.where(said.ravel(), "b", "a")})
    table["gold"] = pd.Series(np.where(truth, "b", "a")[items]).where(items < 30)
    log = its.read_log(table, task_column="item", answer_column="gold")
    post = its.fit(log.bandit(), log.demos(), num_draws=300, num_chains=2)

    chance = np.where(truth, post.prob_best[:, 1], post.prob_best[:, 0])
    assert chance[:30].min() > 0.9
    assert np.mean((said.mean(1) > 0.5) == truth) < 0.7
    assert np.mean(chance[30:] > 0.5) > np.mean(said[30:, :2] == truth[30:, None]) - 0.05
    conformity = post.experts().conformity
    assert conformity.iloc[:2].max() < conformity.iloc[2:].min() / 3
