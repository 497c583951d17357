"""The library's errors and warnings name arguments. On the command line they name flags."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from ppl_its.errors import InputError

_FLAGS = {
    r"sampler=NUTS\(target_accept=([\d.]+)\)": r"--target-accept \1",
    r"sampler=['\"](\w+)['\"]": r"--sampler \1",
    r"([Tt]ake more draws)": r"\1 (--draws)",
    r"Give prior_mean and prior_cov (.*?), or infer prior_mean and prior_scale": (
        r"Give --prior-mean and --prior-sd \1, or leave them out to infer them"
    ),
    r"contradict noise_sd =": "contradict a noise sd of",
    r"Give noise_sd (.*?), or infer it": r"Give --noise-sd \1, or leave it out to infer it",
    r"raise max_tree_depth": "raise --max-tree-depth",
    r"Exact\(budget=[^)]*\)": r"\g<0>, in Python",
    r"reward='(\w+)'": r"--reward \1",
    r"noise_sd=([\d.e+-]*\d)": r"--noise-sd \1",
    r"Leave beta out": "Leave --beta out",
}


# Users' own text stands in single quotes, and is passed over.
_ARGUMENT = re.compile(r"(?<!\w)'.*?'(?!\w)|`([a-z_]+)(?:=([^`]+))?`")


def in_terminal(message: str) -> str:
    """`message` with each argument in backticks as its flag.

    `noise_sd` is --noise-sd, `case='keep'` is --case keep, and `constants=False` --no-constants.
    """

    def flag(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        name = match[1].replace("_", "-")
        value = match[2]
        if value == "False":
            return f"--no-{name}"
        if value in (None, "True"):
            return f"--{name}"
        return f"--{name} " + shlex.quote(value.strip("'"))

    return _ARGUMENT.sub(flag, message)


def with_flags(advice: str) -> str:
    """The library's advice, in the words of the command line."""
    advice = in_terminal(advice)
    for pattern, replacement in _FLAGS.items():
        advice = re.sub(pattern, replacement, advice)
    return advice


@contextmanager
def as_flags(*names: str, **words: str) -> Iterator[None]:
    """In an `InputError`, write each of `names` as its flag, and replace each of `words`."""
    words = {name: f"--{name.replace('_', '-')}" for name in names} | words
    try:
        yield
    except InputError as error:
        pattern = rf"(?<![\w'.-])({'|'.join(map(re.escape, words))})(?![\w'-])"
        raise InputError(re.sub(pattern, lambda match: words[match[1]], str(error))) from None
