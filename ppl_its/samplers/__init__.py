"""One contract, and one file for each sampler."""
