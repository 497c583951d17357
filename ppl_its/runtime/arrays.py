"""The types of arrays. An annotation gives the axes too, as `Float[AnyArray, "N K d"]` does.

The axes are N decisions, n rewards or draws, K options, d entries of θ, J experts, G groups and
T tasks.
"""

from typing import TypeAlias

import jax
import numpy as np

# For code that runs both on NumPy's arrays and while JAX traces.
AnyArray: TypeAlias = np.ndarray | jax.Array
