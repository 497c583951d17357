"""Playing a bandit: the Thompson step, and the agent that takes it in a live system."""
