"""A fused network as a `ModelRuntime`."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ints, ceil_div
from sparseloom.config.resolved import ModelConfig
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import block
from sparseloom.kernels.dense.field_io import Inputs
from sparseloom.kernels.dense.matrix import in_whole_lines
from sparseloom.kernels.embedding.gradient_sums import BagGradients
from sparseloom.kernels.embedding.slice_ids import SliceIds
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices, check_gradients_fit, target_of
from sparseloom.runtime.fused.models import NETWORKS
from sparseloom.runtime.fused.network import Network
from sparseloom.runtime.objectives import Objective, Outputs
from sparseloom.store.statistics import Moments

_EMPTY: Floats = np.zeros(0, np.float32)
_NO_RESULTS = block.Results(
    outputs=np.zeros((0, 0), np.float32),
    stats=np.zeros((0, 3)),
    grad_weights=np.zeros((0, 0), np.float32),
    grad_vectors=_EMPTY,
    num_zeros=0,
    vector_offsets=np.zeros((0, 0), np.uint32),
)


class _Blocks(NamedTuple):
    """Some slices in blocks. A slice is one block, unless it is too large for a core's cache."""

    blocks_per_slice: tuple[int, ...]
    offsets: Ints  # [blocks + 1]
    ids: SliceIds


class FusedRuntime(ModelRuntime):
    """One of `models.NETWORKS`. One kernel computes a block, forwards and backwards, and PyTorch is never loaded."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.objective = Objective(config.labels, config.label_weights)
        self._target = target_of(self.objective)
        self._network = Network(config.inputs.shapes, max_examples=min(config.slice_size, block.MAX_EXAMPLES))
        NETWORKS[config.name](self._network, config)
        self._network.finish()
        self._num_zeros = in_whole_lines(max(dim for (dim,) in config.inputs.shapes.values()))
        self._model: block.Model | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is built anew, as the programs hold addresses in this one's memory."""
        return FusedRuntime, (self.config,)

    def weights(self) -> Mapping[str, Floats]:
        return self._network.parameters.first_values(self.config.seed)

    def plan(self, slices: Slices) -> _Blocks:
        blocks_per_slice = []
        offsets = [0]
        for start, stop in slices.ranges:
            num_blocks = max(ceil_div(stop - start, self._network.max_examples), 1)
            blocks_per_slice.append(num_blocks)
            offsets += [start + (stop - start) * (n + 1) // num_blocks for n in range(num_blocks)]
        block_offsets = np.array(offsets, np.int64)
        return _Blocks(tuple(blocks_per_slice), block_offsets, slices.lookup.by_slice(block_offsets))

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        self._network.parameters.pack(weights, training)
        if self._model is None or (training and not self._model.backward_weights):
            self._model = self._linked_model(training)

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        blocks: _Blocks = slices.model_plan
        results = self._room_for_gradients(len(blocks.offsets) - 1, blocks.ids.numbers.shape)
        labels = slices.examples.labels.reshape(-1)
        batch = block.Batch(blocks.offsets, labels, slices.loss_weights, slices.shifts.reshape(-1))
        self._compute(rows, slices, batch, results)
        self._network.parameters.unpack_sum(results.grad_weights, blocks.blocks_per_slice, grad_dense)

        losses, sum_abs_outputs, squares = results.stats.T.tolist()
        slice_blocks = [slice(*span) for span in pairwise([0, *accumulate(blocks.blocks_per_slice)])]
        max_abs = 2 * math.sqrt(sum(squares))  # Twice, for whatever rounding has lost.
        return Gradients(
            bags=BagGradients(results.grad_vectors, results.vector_offsets, max_abs),
            losses=[sum(losses[span]) for span in slice_blocks],
            sum_abs_outputs=[sum(sum_abs_outputs[span]) for span in slice_blocks],
            moments=[],
        )

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        return self.begin_outputs(rows, slices)()

    def begin_outputs(self, rows: Floats, slices: Slices) -> Callable[[], Outputs]:
        blocks: _Blocks = slices.model_plan
        if len(slices.shared_fields):
            rows = _with_shared_vectors(rows, slices)
        results = block.Results(np.empty((2, blocks.offsets[-1]), np.float32), *_NO_RESULTS[1:])
        batch = block.Batch(blocks.offsets, _EMPTY, _EMPTY, slices.shifts.reshape(-1))

        def forward() -> Outputs:
            self._compute(rows, slices, batch, results)
            return Outputs(results.outputs[0, :, None], results.outputs[1, :, None])

        return forward

    def _linked_model(self, training: bool) -> block.Model:
        """Compile or load the operations. A process that only scores needs none that go backwards."""
        network = self._network
        return block.Model(
            field_words=network.field_words,
            weights=memory.address(network.parameters.values),
            backward_weights=memory.address(network.parameters.backward_values) if training else 0,
            bias_offset=network.parameters.output_bias_offset,
            chunk_examples=network.chunk_examples,
            block_forward=network.block_forward.address,
            block_clearing=network.block_clearing.address if training else 0,
            chunk_forward=network.chunk_forward.address,
            chunk_backward=network.chunk_backward.address if training else 0,
            block_backward=network.block_backward.address if training else 0,
        )

    def _room_for_gradients(self, num_blocks: int, bags_shape: tuple[int, ...]) -> block.Results:
        num_floats = self._num_zeros + num_blocks * self._network.grad_vector_floats
        check_gradients_fit(num_floats)
        grad_vectors = memory.empty(num_floats, np.float32)
        grad_vectors[: self._num_zeros] = 0
        return _NO_RESULTS._replace(
            stats=np.zeros((num_blocks, 3)),
            grad_weights=memory.empty((num_blocks, self._network.parameters.num_floats), np.float32),
            grad_vectors=grad_vectors,
            num_zeros=self._num_zeros,
            vector_offsets=memory.empty(bags_shape, np.uint32),
        )

    def _compute(self, rows: Floats, slices: Slices, batch: block.Batch, results: block.Results) -> None:
        assert self._model is not None, "The weights weren't loaded."
        assert self._model.backward_weights or not len(results.stats), "They were never loaded for training."
        lookup = slices.lookup
        inputs = Inputs(
            rows, slices.model_plan.ids, lookup.bag_index, _EMPTY if lookup.weights is None else lookup.weights
        )
        num_blocks = len(batch.block_offsets) - 1
        num_threads = min(parallel.count(), num_blocks) if num_blocks > 1 else 1
        workspaces = memory.empty((num_threads, self._network.workspace_floats), np.float32)
        parallel.parallel_for(
            block.compute, num_threads, num_blocks, self._model, self._target, inputs, batch, results, workspaces
        )


def _with_shared_vectors(rows: Floats, slices: Slices) -> Floats:
    """Pool the first example's fields, and return the rows with those vectors after them.

    In the plan, each shared field then gets one id, whose row is its vector. So a first layer projects that once a
    block, though it be a bag's, and adds it in the field's turn, as it would each example's own.
    """
    blocks: _Blocks = slices.model_plan
    fields = slices.shared_fields
    blocks.ids.num_distinct[:, fields] = 1
    blocks.ids.numbers[fields] = 0
    vector_offsets = len(rows) + slices.lookup.layout.column_offsets[fields]
    blocks.ids.row_offsets[fields[:, None], blocks.offsets[:-1]] = vector_offsets[:, None]

    [vectors] = slices.lookup.pool(rows, examples=(0, 1))
    return np.concatenate([rows, vectors], out=memory.empty(len(rows) + len(vectors), np.float32))
