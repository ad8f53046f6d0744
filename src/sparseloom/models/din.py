"""The Deep Interest Network (Zhou and others, 2018)."""

from collections.abc import Mapping, Sequence

import torch

from sparseloom.errors import InputError, choices
from sparseloom.models.features import Columns
from sparseloom.models.layers import perceptron
from sparseloom.models.shapes import Shapes

_ATTENTION_SIZE = 32


class DeepInterest(torch.nn.Module):
    """A ReLU network over the other columns' rows and, for each sequence, [u, u * q].

    q is the row of the candidate, the column whose table the sequence shares. The interest u is the sum of
    a([k, q, k * q]) * k over the sequence's n rows k, divided by sqrt(n), where a is 1 plus a small network.
    """

    def __init__(self, shapes: Shapes, hidden: Sequence[int], tables: Mapping[str, str]) -> None:
        super().__init__()
        self.pooled_columns = [name for name, shape in shapes.items() if len(shape) == 1]
        self.candidates = {name: self._candidate(name, tables) for name in shapes if name not in self.pooled_columns}
        if not self.candidates:
            raise InputError("din needs a history. Name it and its candidate's column, as in --sequence history:item.")
        dims = [shapes[name][-1] for name in self.candidates]
        self.attention = torch.nn.ModuleList(perceptron(3 * dim, [_ATTENTION_SIZE], 1) for dim in dims)
        pooled_size = sum(shapes[name][0] for name in self.pooled_columns)
        self.top = perceptron(pooled_size + 2 * sum(dims), hidden, 1)

    def _candidate(self, sequence: str, tables: Mapping[str, str]) -> str:
        """Return the column that shares a sequence's table. Of several, it is the one that the table is named for."""
        table = tables[sequence]
        sharing = [name for name in self.pooled_columns if tables[name] == table]
        if not sharing:
            raise InputError(
                f'din needs a candidate for "{sequence}", and no other column reads the table "{table}". Name the '
                f"candidate's column, as in --sequence {sequence}:COLUMN. {choices(table, self.pooled_columns)}"
            )
        return table if table in sharing else sharing[0]

    def forward(self, features: Columns) -> torch.Tensor:
        parts = [features[name] for name in self.pooled_columns]
        for (name, candidate), attention in zip(self.candidates.items(), self.attention, strict=True):
            keys = features[name]  # [examples, length, dim]
            query = features[candidate]  # [examples, dim]
            queries = query[:, None].expand_as(keys)
            weights = 1 + attention(torch.cat([keys, queries, keys * queries], dim=2))
            # Padding is zeros, so it adds nothing whatever its weight.
            interest = (weights * keys).sum(dim=1) / features.lengths[name].clamp(min=1).sqrt()[:, None]
            parts += [interest, interest * query]
        output: torch.Tensor = self.top(torch.cat(parts, dim=1))[:, 0]
        return output
