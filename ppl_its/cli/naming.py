"""The library's errors name arguments. On the command line they name flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ppl_its.errors import InputError


@contextmanager
def as_flags(*names: str, **words: str) -> Iterator[None]:
    """In an `InputError`, write each of `names` as its flag, and replace each of `words`."""
    words = {name: f"--{name.replace('_', '-')}" for name in names} | words
    try:
        yield
    except InputError as error:
        pattern = rf"(?<![\w'.-])({'|'.join(map(re.escape, words))})(?![\w'-])"
        raise InputError(re.sub(pattern, lambda match: words[match[1]], str(error))) from None
