"""Judging samplers against MCMC: comparison, calibration and conformance."""
