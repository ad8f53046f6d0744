import numpy as np
import pytest
import torch
from support import stored, unit_table

import sparseloom as sl

HISTORIES = [[1, 2, 3, 4], [], [5], [2, 2]]


@pytest.fixture
def table():
    table = sl.Store().table("item", 1, sl.optim.SGD(lr=1))
    table.assign(range(6), np.arange(6.0)[:, None])
    return table


@pytest.mark.parametrize("last", [False, True])
def test_the_newest_are_kept_and_zeros_follow(table, last):
    flat, offsets = torch.tensor([1, 2, 3, 4, 5, 2, 2]), torch.tensor([0, 4, 4, 5, 7][: 4 + last])
    layer = sl.nn.SequenceEmbedding(table, 3, include_last_offset=last)
    for rows, lengths in (layer(flat, offsets), layer(HISTORIES), layer([torch.tensor(each) for each in HISTORIES])):
        assert rows[..., 0].tolist() == [[2, 3, 4], [0, 0, 0], [5, 0, 0], [2, 2, 0]]
        assert (lengths.tolist(), lengths.dtype) == ([3, 0, 1, 2], torch.int64)


@pytest.mark.parametrize(
    ("histories", "most", "shape"),
    [
        (HISTORIES, None, (4, 4)),
        ([[], []], None, (2, 0)),
        ([[], []], 3, (2, 3)),
        ([], 3, (0, 3)),
        ([[2**64 - 1, -2]], 1, (1, 1)),
    ],
)
def test_shapes(table, histories, most, shape):
    layer = sl.nn.SequenceEmbedding(table, most)
    rows, _ = layer(histories)
    assert rows.shape == (*shape, 1)
    rows.sum().backward()
    sl.nn.TableOptimizer(layer).step()


def test_a_shared_id_gets_one_update_and_neither_padding_nor_old_ids_get_any():
    table = unit_table()
    history, candidate = sl.nn.SequenceEmbedding(table, 2), sl.nn.Embedding(table)
    (history([[9, 7, 8], [7]])[0].sum() + candidate(torch.tensor([7])).sum()).backward()
    sl.nn.TableOptimizer([history, candidate]).step()
    assert stored(table) == {7: [3, [pytest.approx(0.9)], [9]], 8: [1, [pytest.approx(0.9)], [1]]}


@pytest.mark.parametrize("arguments", [([1, 2, 3], [0, 2, 1]), ([1, 2, 3], [0, 4]), ([1, 2, 3],), ([[1.5]],)])
def test_bad_input(table, arguments):
    with pytest.raises(sl.InputError):
        sl.nn.SequenceEmbedding(table, 2)(*arguments)
