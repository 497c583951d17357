"""A small log with two segments, a quick fit to it, and a reader of reports."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
from scipy.special import softmax

import ppl_its as its

ROWS, ARMS = 300, ["a", "b", "c"]
VALUES = {"new": np.array([1.0, 0.0, 0.3]), "old": np.array([0.0, 1.0, 0.3])}
KNOWN = {"noise_sd": 1.0, "prior_mean": 0.0, "prior_sd": 1.0}
EXPERT = its.Expert(beta=1.0, lam=2.0)
QUICK = {"sampler": "bootstrap", "num_chains": 1}


def draw_table(seed, share_new=0.5):
    rng = np.random.default_rng(seed)
    segment = np.where(rng.random(ROWS) < share_new, "new", "old")
    values = np.array([VALUES[name] for name in segment])
    chances = softmax(values, axis=1)
    arm = (values + rng.gumbel(size=values.shape)).argmax(1)
    columns = {"expert": ["q", "p"] * (ROWS // 2), "segment": segment, "arm": np.array(ARMS)[arm]}
    columns |= {"reward": rng.normal(values[range(ROWS), arm]), "p": chances[range(ROWS), arm]}
    return pd.DataFrame(columns)


def read(table, **options):
    return its.read_log(table, context="segment", **{"propensity_column": ""} | options)


def fitted(log):
    return its.fit(log.bandit(**KNOWN), log.demos(EXPERT), **QUICK)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts, self.rows = set(), [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.texts.append(data.strip())
        if self.rows and data.strip():
            self.rows[-1].append(data.strip())

    def row(self, name):
        return next(row for row in self.rows if row[:1] == [name])
