"""What a sampler is given: the `Target` protocol, and the two routes that provide one."""
