"""The errors and the warning that the package raises."""


class InputError(ValueError):
    """An argument or a file is wrong. The message says where, and what to do."""


class SamplerError(ValueError):
    """A sampler cannot serve a problem. The message says why, and names one that can."""


class InferenceWarning(UserWarning):
    """A result was computed, but there is a reason to doubt it."""
