"""Refusing to run in a forked child, where JAX would wait for ever on its parent's threads."""

import os

_owner: list[int] = []


def enter() -> None:
    """Note that this process uses JAX, and raise if its parent already had when it forked."""
    if not _owner:
        _owner.append(os.getpid())
    if _owner[0] != os.getpid():
        raise RuntimeError(
            "this process was forked after ppl_its had started JAX, which hangs in a fork. Make or "
            "load the agent after forking (for gunicorn, without --preload), or start workers with "
            "multiprocessing.get_context('spawn'), to which an agent can be passed."
        )
