"""Sufficient statistics and structured frames: faster than the plain model, and never different.

docs/frames.md derives them. `fit(..., fast=False)` samples without them.
"""
