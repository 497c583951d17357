"""Judging samplers: comparison, calibration and conformance; and the paper's bound."""
