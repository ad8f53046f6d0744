"""The two-tower model as a `ModelRuntime`. One kernel computes a slice, and PyTorch is never loaded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sparseloom.arrays import Floats, ceil_div
from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import product, two_tower
from sparseloom.kernels.dense.matrix import Matrix, in_whole_lines
from sparseloom.kernels.dense.two_tower import CHUNK, NUM_INPUTS
from sparseloom.kernels.embedding.gradient_sums import BagGradients
from sparseloom.models.shapes import common_dim
from sparseloom.repro import seeds
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices
from sparseloom.runtime.objectives import Outputs
from sparseloom.runtime.retrieval_objective import RetrievalObjective
from sparseloom.runtime.tree_sum import sum_of_rows
from sparseloom.runtime.two_tower import planning
from sparseloom.runtime.two_tower.parameters import ParameterLayout, row_stride, zeros
from sparseloom.runtime.two_tower.planning import Histories, Occurrences, TowerFields, TrainingPlan
from sparseloom.store.lookup import Lookup
from sparseloom.store.statistics import Moments

DROPOUT = 0.2


class TwoTowerRuntime(ModelRuntime):
    """A user tower and an item tower, whose vectors' dot product is a score. `kernels.dense.two_tower` has the formula.

    It gives no output for an example. `runtime.towers` gives the vectors, and `retrieval` ranks items by them.
    """

    objective: RetrievalObjective

    def __init__(self, config: ModelConfig) -> None:
        assert config.retrieval is not None
        self.config = config
        self.objective = RetrievalObjective()
        self._fields = TowerFields(config.inputs, config.retrieval)

        row_shapes = {name: shape[-1:] for name, shape in config.inputs.shapes.items()}
        dim = common_dim(row_shapes, "A two-tower model")
        hidden = config.hidden[0] if config.hidden else 0
        self._layout = ParameterLayout(dim, hidden, config.inputs.sequences[config.retrieval.history])
        self._parameters = zeros((self._layout.num_floats,))
        self._transposed_weights: list[Floats] = []

        draws = seeds.uniform(
            planning.NUM_DROPOUT_MASKS + NUM_INPUTS * self._layout.width, seeds.stream(config.seed, "dropout")
        )
        self.dropout_masks = np.asarray((draws >= DROPOUT) / (1 - DROPOUT), np.float32)
        """Each example's mask is a stretch of these, from a random place on. That costs one draw an example."""

    def weights(self) -> Mapping[str, Floats]:
        return self._layout.first_values(self.config.seed)

    def plan(self, slices: Slices) -> TrainingPlan:
        return planning.plan_training(slices, self._fields, self._layout.width)

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        layout = self._layout
        layout.pack(weights, self._parameters)
        if not training:
            return
        num_inputs = NUM_INPUTS * layout.width
        if not self._transposed_weights:
            shapes = [(layout.hidden_width + 1, row_stride(num_inputs)), (layout.width, row_stride(layout.hidden))]
            self._transposed_weights = [zeros(shape) for shape in shapes]
        hidden_weight = layout.padded(self._parameters, "hidden.weight")[:, : layout.hidden_width]
        output_weight = layout.padded(self._parameters, "output.weight")[:, : layout.width]
        for transposed, weight in zip(self._transposed_weights, (hidden_weight, output_weight), strict=True):
            transposed[: weight.shape[1], : weight.shape[0]] = weight.T

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        plan: TrainingPlan = slices.model_plan
        layout = self._layout
        num_slices = len(slices.ranges)
        num_threads = min(parallel.count(), num_slices)

        vectors = memory.empty((plan.num_rows, layout.width), np.float32)
        vectors[0] = 0
        by_slice = zeros((num_slices, layout.num_floats))
        gradients = two_tower.Gradients(
            users=_matrix_of(vectors, first_row=1),
            items=_matrix_of(vectors, plan.first_item_row),
            histories=_matrix_of(vectors, plan.first_history_row),
            parameters=layout.matrices(by_slice),
            floats_per_slice=layout.num_floats,
            stats=np.empty((num_slices, 2)),
        )
        hidden_weight_transposed, output_weight_transposed = map(_matrix_of, self._transposed_weights)
        backward = two_tower.Backward(
            inverse_temperature=1 / self.objective.temperature,
            dropout_masks=self.dropout_masks,
            hidden_weight_transposed=hidden_weight_transposed,
            output_weight_transposed=output_weight_transposed,
        )
        most_candidates = int(np.diff(plan.softmax.candidate_offsets).max())
        parallel.parallel_for(
            two_tower.train,
            num_threads,
            num_slices,
            self._kernel_model(),
            backward,
            rows,
            plan.users,
            plan.softmax,
            self._scratch(num_threads),
            self._training_scratch(num_threads, in_whole_lines(most_candidates)),
            gradients,
        )

        with np.errstate(over="ignore", invalid="ignore"):  # The push refuses what isn't finite, by name.
            layout.unpack_gradients(sum_of_rows(by_slice), grad_dense)
        losses, squares = gradients.stats.T.tolist()
        max_abs = 2 * math.sqrt(sum(squares))  # Twice, for whatever rounding has lost.
        return Gradients(
            bags=BagGradients(vectors.reshape(-1), plan.vector_offsets, max_abs),
            losses=losses,
            sum_abs_outputs=[0.0] * num_slices,  # A cosine can't grow.
            moments=[],
        )

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        raise InputError("A two-tower model has no label to predict. It finds items, with recommend and similar.")

    def user_vectors(self, rows: Floats, lookup: Lookup) -> Floats:
        """Return [examples, dim] for a lookup of all the model's fields. Any number of threads may ask at once."""
        num_examples = lookup.shape[0]
        fields = self._fields
        features = Occurrences.of(lookup, fields.history_table).in_fields(fields.is_user)
        users = planning.users_of(lookup, Histories.of(lookup, fields.history_table), features)

        vectors = memory.empty((num_examples, self._layout.width), np.float32)
        num_chunks = ceil_div(num_examples, CHUNK)
        num_threads = min(parallel.count(), num_chunks)
        scratch = self._scratch(num_threads)
        parallel.parallel_for(
            two_tower.user_vectors, num_threads, num_chunks, self._kernel_model(), rows, users, scratch, vectors
        )
        return np.ascontiguousarray(vectors[:, : self._layout.dim])

    def item_vectors(self, rows: Floats, lookup: Lookup) -> Floats:
        """Return the same from the item tower. Here the history is one field, as it needn't be laid out by age."""
        num_examples = lookup.shape[0]
        occurrences = Occurrences.of(lookup, self._fields.history_table).in_fields(self._fields.is_item_column)
        items = occurrences.as_bags(occurrences.examples, num_examples)

        vectors = memory.empty((num_examples, self._layout.width), np.float32)
        num_chunks = ceil_div(num_examples, CHUNK)
        num_threads = min(parallel.threads_for(num_examples), num_chunks)
        parallel.parallel_for(two_tower.item_vectors, num_threads, num_chunks, self._layout.dim, rows, items, vectors)
        return np.ascontiguousarray(vectors[:, : self._layout.dim])

    def _kernel_model(self) -> two_tower.Model:
        layout = self._layout
        return two_tower.Model(
            dim=layout.dim,
            width=layout.width,
            hidden=layout.hidden_width,
            parameters=layout.matrices(self._parameters),
            multiply=product.multiply.address,
        )

    def _scratch(self, num_threads: int) -> two_tower.Scratch:
        layout = self._layout
        return two_tower.Scratch(
            inputs=_room(num_threads, CHUNK, NUM_INPUTS * layout.width),
            hidden=_room(num_threads, CHUNK, layout.hidden),
            users=_room(num_threads, CHUNK, layout.width),
        )

    def _training_scratch(self, num_threads: int, num_candidates: int) -> two_tower.TrainingScratch:
        layout = self._layout
        return two_tower.TrainingScratch(
            grad_hidden=_room(num_threads, CHUNK, layout.hidden),
            grad_users=_room(num_threads, CHUNK, layout.width),
            scores=_room(num_threads, CHUNK, num_candidates),
            items=_room(num_threads, num_candidates, layout.width),
            items_transposed=_room(num_threads, layout.width, num_candidates),
            corrections=_room(num_threads, 1, num_candidates),
            inverse_norms=_room(num_threads, 2, max(num_candidates, CHUNK)),
            age_slopes=_room(num_threads, 1, layout.history_length),
        )


def _room(num_threads: int, num_rows: int, num_columns: int) -> Floats:
    return memory.empty((num_threads, num_rows, row_stride(num_columns)), np.float32)


def _matrix_of(array: Floats, first_row: int = 0) -> Matrix:
    stride = array.shape[1]
    return Matrix(memory.address(array) + 4 * first_row * stride, stride, 1)
