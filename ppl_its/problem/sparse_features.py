"""Many decisions' features, without the zeros that an arm has for the others' coefficients."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self, overload

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """It stands for an array (N, K, d), in which arm k uses only the entries `columns[k]` of θ."""

    values: Float[np.ndarray, "N K m"]
    columns: Int[np.ndarray, "#K m"]  # Each row rises. Where every arm uses all of θ, there is one.
    dim: int
    ndim: ClassVar[int] = 3

    @classmethod
    def of(cls, features: "np.ndarray | SparseFeatures") -> "SparseFeatures":
        if isinstance(features, SparseFeatures):
            return features
        return cls(features, np.arange(features.shape[2])[None], features.shape[2])

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.values), self.values.shape[1], self.dim

    def __len__(self) -> int:
        return len(self.values)

    @overload
    def __getitem__(self, at: int | tuple[np.ndarray, np.ndarray]) -> np.ndarray: ...
    @overload
    def __getitem__(self, at: slice | np.ndarray) -> Self: ...
    def __getitem__(self, at: int | tuple | slice | np.ndarray) -> np.ndarray | Self:
        """Some decisions; or as an array, one decision (K, d) or the pairs `[rows, arms]`."""
        if isinstance(at, tuple):
            _, arms = at
            columns = np.broadcast_to(self.columns, self.values.shape[1:])[arms]
            return self._spread(self.values[at], columns)
        if isinstance(at, int):
            return self._spread(self.values[at], self.columns)
        return replace(self, values=self.values[at])

    def dense(self) -> Float[np.ndarray, "N K d"]:
        return self._spread(self.values, self.columns)

    def _spread(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if values.shape[-1] == self.dim:
            return values
        result = np.zeros((*values.shape[:-1], self.dim))
        result[..., np.arange(len(columns))[:, None], columns] = values
        return result
