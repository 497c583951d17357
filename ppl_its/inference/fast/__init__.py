"""Sufficient statistics and structured frames: faster than the plain model, and never different.

docs/frames.md derives them, and `premise.py` checks that they apply. `fit(..., fast=False)` samples
without them.
"""
