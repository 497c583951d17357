"""The benchmark's problems: their definitions, and in `data/` their logs and reference draws."""
