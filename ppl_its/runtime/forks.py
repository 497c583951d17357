"""Refusing to run in a forked child, where JAX would wait for ever on its parent's threads."""

import os

from ppl_its.runtime.private_names import jax_has_started

_owner: list[int] = []  # the process in which JAX started


def _before_fork() -> None:
    # The user's own code may have started it, as making a NumPyro distribution does.
    if not _owner and jax_has_started():
        _owner.append(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def enter() -> None:
    """Note that this process uses JAX, and raise if its parent already had when it forked."""
    if not _owner:
        _owner.append(os.getpid())
    if _owner[0] != os.getpid():
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX hangs in a fork. Make or "
            "load the agent after forking (for gunicorn, without --preload), or start workers with "
            "multiprocessing.get_context('spawn'), to which an agent can be passed."
        )
