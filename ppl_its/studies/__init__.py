"""Studies of the method: simulated, compared and in theory."""
