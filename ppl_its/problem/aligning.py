"""A Series, a DataFrame or a mapping is read by its labels, and anything else by position."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import pandas as pd
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.problem.names import Name, first_few

T = TypeVar("T")
Labelled: TypeAlias = pd.Series | pd.DataFrame
# What a user may give for an array.
Entries: TypeAlias = ArrayLike | Labelled | Mapping[Name, object]
# The names along one axis, in their order.
Axis: TypeAlias = Sequence[Name] | pd.Index


def labelled(value: T) -> T | Labelled:
    """A mapping as a Series, or as a DataFrame with a row for each key. All else as it is."""
    if not isinstance(value, Mapping):
        return value
    keys = pd.Index(list(value), dtype=object)
    entries = list(value.values())
    if any(map(pd.api.types.is_list_like, entries)):
        rows = [dict(x) if isinstance(x, Mapping | pd.Series) else x for x in entries]
        return pd.DataFrame(rows, keys)
    return pd.Series(entries, keys)


def has_labels(value: object) -> bool:
    return isinstance(value, pd.Series | pd.DataFrame | Mapping)


def aligned(value: T, name: str, *axes: Axis | None) -> T | Labelled:
    """`value` with each axis in the order of the names given for it; None gives no order."""
    if not has_labels(value):
        return value
    table: Labelled = labelled(value)
    for axis, (index, names) in enumerate(zip(table.axes, axes, strict=False)):
        if names is not None and (order := _order(index, names, name)) is not None:
            table = table.take(order, axis=axis)
    return table


def _order(index: pd.Index, names: Axis, name: str) -> list[int] | None:
    """Where each of `names` is in `index`, or None if it goes by position."""
    if isinstance(names, pd.Index) and index.equals(names):  # Even where labels repeat.
        return None
    places = {_text(label): at for at, label in enumerate(index)}
    wanted = list(map(_text, names))
    known = set(wanted)
    # Its type does not tell pandas' own numbering: the keys {10, 2} become a RangeIndex too.
    numbered = index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))
    if numbered and known.isdisjoint(places):
        return None
    if stray := [label for label in places if label not in known]:
        fault = f"include {stray[0]!r}, which is not among {first_few(wanted)}"
    elif missing := [label for label in wanted if label not in places]:
        fault = f"lack {missing[0]!r}"
    elif not len(index) == len(places) == len(wanted):
        fault = "repeat"
    else:
        return [places[label] for label in wanted]
    raise InputError(
        f"{name} is read by its labels, which {fault}; give each name once, "
        "or pass a NumPy array to go by position"
    )


def _text(label: object) -> str:
    """The names of a log are text, even where they are numbers."""
    if isinstance(label, numbers.Real) and not isinstance(label, numbers.Integral):
        return str(int(float(label)) if float(label).is_integer() else label)
    return str(label)
