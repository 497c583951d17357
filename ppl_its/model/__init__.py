"""The NumPyro model, and the same density on sufficient statistics."""
