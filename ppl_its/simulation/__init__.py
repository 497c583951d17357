"""Regret in simulated and replayed worlds."""
