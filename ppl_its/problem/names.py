"""How a log spells the names of arms, experts and tasks."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime
from typing import TypeAlias

import numpy as np

from ppl_its.errors import InputError

Name: TypeAlias = str | int | float  # of an arm, a feature, an expert, a group or a task

POLICY = "(policy)"  # stands for the expert in rows that no person chose
BETWEEN_PARTS = "/"  # of a task that several columns name
_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", "    ")
_EDGES = re.compile(r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+$")


def tidy(text: str) -> str:
    """`text` without the differences that nobody can see."""
    return unicodedata.normalize("NFC", _EDGES.sub("", text.translate(_SPACES)))


def as_name(value: object) -> str:
    """Names are always text, so that a number is the same name in every file format."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = tidy(as_text(value))
    return text.removesuffix(" 00:00:00") if isinstance(value, datetime) else text


def as_text(value: object) -> str:
    """Some programs store text in Parquet as plain bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def task_name(task: object) -> str:
    """As a log calls the task that a user names, by one value for each of its columns."""
    parts = task if isinstance(task, list | tuple) else [task]
    names = ["" if x is None or x != x else as_name(x) for x in parts]
    if not (names and all(names)):
        raise InputError(f"task is {task!r}, which is empty; give the task a name")
    return BETWEEN_PARTS.join(names)


def natural(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sorting key that puts A2 before A10."""
    key: list[str | tuple[int, str]] = []
    for at, part in enumerate(re.split(r"([0-9]+)", name.casefold())):
        digits = part.lstrip("0")
        key.append((len(digits), digits) if at % 2 else part)
    return key, name


def first_few(names: Sequence[object]) -> str:
    """Enough of `names` to show in a message what they look like."""
    shown = ", ".join(map(repr, names[:8]))
    return f"{shown}, ..." if len(names) > 8 else shown
