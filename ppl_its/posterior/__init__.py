"""The result of a fit, its diagnostics, and its export to ArviZ."""
