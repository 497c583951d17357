"""Many decisions' features, without the zeros that an arm has for the others' coefficients."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """It stands for an array (N, K, d), in which arm k uses only the entries `columns[k]` of θ."""

    values: np.ndarray  # (N, K, m)
    columns: np.ndarray  # (K, m), each row rising; or (1, d) where every arm uses every entry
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

    def __getitem__(self, at: Any) -> Any:
        """Some decisions; or as an array, one decision (K, d) or the pairs `[rows, arms]`."""
        if isinstance(at, tuple):
            columns = np.broadcast_to(self.columns, self.values.shape[1:])[at[1]]
            return self._spread(self.values[at], columns)
        if isinstance(at, int):
            return self._spread(self.values[at], self.columns)
        return replace(self, values=self.values[at])

    def dense(self) -> np.ndarray:
        return self._spread(self.values, self.columns)

    def _spread(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if values.shape[-1] == self.dim:
            return values
        result = np.zeros((*values.shape[:-1], self.dim))
        result[..., np.arange(len(columns))[:, None], columns] = values
        return result
