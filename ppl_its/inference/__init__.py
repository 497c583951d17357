"""What a sampler is given, and the samplers."""
