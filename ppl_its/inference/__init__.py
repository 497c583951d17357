"""The `Target`: a posterior, as samplers, learners and results all see it."""
