"""The generative model, as a NumPyro program, and its parts."""
