"""A checkpoint into a model. All is checked against the model before anything changes.

A checkpoint has up to two dense parameters for a variable: its value, under the variable's name, and what an optimizer
trained, with that optimizer's state, under a `trained_name`. One that was imported from TensorNet's dense table alone
has a single trained parameter for all variables, which doesn't name them.
"""

import math
import re
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, choices
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.store import guards
from sparseloom.store.checkpointing import specs_of
from sparseloom.store.optimizers import SGD
from sparseloom.store.spec import DENSE, RESERVED, TableSpec
from sparseloom.tensornet._impl import folders, rank_group
from sparseloom.tensornet._impl.dense_weights import Weight, name_for_shape
from sparseloom.tensornet._impl.model_state import ModelState
from sparseloom.tensornet._impl.model_store import StoredState
from sparseloom.tensornet._impl.optimizer_settings import sparse_table_spec
from sparseloom.tensornet._impl.running_stats import NormStats
from sparseloom.tensornet._impl.tables import Table
from sparseloom.tools.tensornet import dense, layout
from sparseloom.tools.tensornet.dense import TRAINED, UNNAMED, DenseTable, Parameter, Shape, trained_name
from sparseloom.tools.tensornet.importing import import_checkpoint

Specs: TypeAlias = Mapping[str, TableSpec]

_HOW_TO_SKIP = "To leave such parts as they start, pass skip_mismatch=True."
_NUMBER_SUFFIX = re.compile(r"[_#](\d+)")


@dataclass(frozen=True)
class Loader:
    """Loads one folder in two steps, `restore_store` and `assign_variables`.

    A subclassed model has its tables from the start, and its variables only once it has been called.
    """

    folder: Location
    skip_missing: bool
    skip_mismatch: bool

    def restore_store(self, state: ModelState, *, check_variables: bool) -> None:
        """Replace the model's tables and parameters in its store with the checkpoint's. Every rank calls this."""
        model_store = state.model_store
        model_store.open()
        with rank_group.current().rank_zero_section() as is_rank_zero:
            if is_rank_zero:
                self._restore(state, check_variables)
        model_store.roots.add(str(self.folder.resolve().parent))
        for stored_state in model_store.states:
            stored_state.reset()

    def _restore(self, state: ModelState, check_variables: bool) -> None:
        backend = state.model_store.backend
        kept = {name: (backend.specs[name], backend.export(name)) for name in _tables_of_other_parts(state)}

        def check_and_restore(manifest: Manifest, path: Location) -> str:
            specs = specs_of(manifest, path)
            self._check_tables(state, specs)
            if check_variables:
                self._match_variables(state, specs)
            for name, (spec, _) in kept.items():
                if name in specs and not specs[name].same_rows(spec):
                    raise CheckpointError(f'In {self.folder}, "{name}" has other rows than in the rest of the model.')
            guards.uninterrupted(backend.restore)(manifest, path, specs)
            return manifest.id

        with _in_our_format(self.folder, state) as folder:
            checkpoint_id = CheckpointDirectory(folder).read("latest", check_and_restore)
            if folder is self.folder:
                backend.remember(str(folder.resolve()), checkpoint_id, checkpoint_id)
        for name, (spec, rows) in kept.items():
            state.model_store.replace_table(name, spec, rows)

    def assign_variables(self, state: ModelState) -> int:
        """Set the variables from the restored store. Returns the number of steps that the optimizer had taken."""
        store = state.model_store.store
        specs = dict(state.model_store.backend.specs)
        saved_names = self._match_variables(state, specs)
        kind = _trained_kind(specs)

        new_parameters = _split_unnamed_table(state, specs, kind)
        unnamed = _unnamed_shapes(state, specs)
        renamed = {}
        for name, weight in state.weights.items():
            parameter = name_for_shape(trained_name(kind, name), weight.shape, specs)
            if name in unnamed:
                _, rows = new_parameters[parameter]
                _link(weight, parameter, _assign(weight, rows.weights))
            elif name in saved_names:
                value_name = name_for_shape(DENSE + saved_names[name], _stored_shape(weight), specs)
                value = _assign(weight, store.dense(value_name.removeprefix(DENSE)).pull())
                saved_parameter = name_for_shape(trained_name(kind, saved_names[name]), weight.shape, specs)
                if saved_parameter in specs and not specs[saved_parameter].frozen:
                    _link(weight, parameter, value)
                    if saved_parameter != parameter:
                        renamed[parameter] = saved_parameter

        if rank_group.current().rank == 0:
            for parameter, saved_parameter in renamed.items():
                new_parameters[parameter] = (specs[saved_parameter], state.model_store.backend.export(saved_parameter))
            _put_parameters(state, new_parameters)
            freeze_unclaimed(state)
        for norm in state.norms:
            if norm.is_built:
                norm.refresh()

        if DENSE + dense.ITERATIONS not in specs:
            return 0
        return int(dense.from_floats(store.dense(dense.ITERATIONS).pull(), np.zeros((), np.int64)))

    def _check_tables(self, state: ModelState, specs: Specs) -> None:
        for table in state.tables:
            wanted = sparse_table_spec(table.settings, table.dim)
            saved = specs.get(table.name)
            if saved is None and not self.skip_missing:
                known = layout.tables(self.folder) or [name for name in specs if not name.startswith(RESERVED)]
                raise CheckpointError(
                    f'{self.folder} has no table "{table.name}". {choices(table.name, known)} {_HOW_TO_SKIP}'
                )
            if saved is not None and not saved.same_rows(wanted):
                raise CheckpointError(
                    f'In {self.folder}, table "{table.name}" has dim {saved.dim} and {type(saved.optimizer).__name__} '
                    f"rows, and its layer has dim {wanted.dim} and {type(table.settings).__name__}. Make them agree."
                )

    def _check_norms(self, state: ModelState, specs: Specs) -> None:
        for norm in state.norms:
            if not norm.is_built:
                continue
            saved = specs.get(DENSE + norm.name)
            if saved is None and not self.skip_missing:
                raise CheckpointError(f'{self.folder} has no normalization table "{norm.name}". {_HOW_TO_SKIP}')
            if saved is not None and saved.shape and saved.shape[0] != norm.num_stored_features:
                raise CheckpointError(f'In {self.folder}, "{norm.name}" is for another size than {norm.num_features}.')

    def _check_unnamed_table(self, shapes: Mapping[str, Shape], specs: Specs) -> None:
        [table] = (spec for name, spec in specs.items() if name.startswith(TRAINED))
        size = sum(math.prod(shape) for shape in shapes.values())
        if size != table.dim:
            raise CheckpointError(f"{self.folder} has {table.dim:,} dense weights, and the model trains {size:,}.")

    def _match_variables(self, state: ModelState, specs: Specs) -> dict[str, str]:
        """Check all that has variables. Returns the saved name of each variable that the checkpoint has by name."""
        self._check_norms(state, specs)
        unnamed = _unnamed_shapes(state, specs)
        if unnamed:
            self._check_unnamed_table(unnamed, specs)

        saved_values = [name.removeprefix(DENSE) for name, spec in specs.items() if _holds_a_value(spec)]
        saved_names = _pair_names(state.weights, [name for name in saved_values if not name.endswith("]")])
        set_by_norms = {id(variable) for norm in state.norms for variable in norm.variables}
        for name, weight in state.weights.items():
            shape = _stored_shape(weight)
            if name in saved_names and name_for_shape(DENSE + saved_names[name], shape, specs) not in specs:
                if not self.skip_mismatch:
                    saved_shape = list(specs[DENSE + saved_names[name]].shape or ())
                    raise CheckpointError(
                        f'In {self.folder}, "{name}" is {saved_shape}, not {list(shape)}. {_HOW_TO_SKIP}'
                    )
                del saved_names[name]

            is_needed = weight.variable.dtype == "float32" and id(weight.variable) not in set_by_norms
            is_saved = name in saved_names or name in unnamed
            if is_needed and not is_saved and not self.skip_missing:
                raise CheckpointError(
                    f'{self.folder} has no variable "{name}". {choices(name, saved_values)} {_HOW_TO_SKIP}'
                )
        return saved_names


def freeze_unclaimed(state: ModelState) -> None:
    """Freeze the trained parameters that no variable has claimed: they are behind, or of another model."""
    backend = state.model_store.backend
    claimed = {weight.parameter for weight in state.model_store.states if isinstance(weight, Weight)}
    frozen = {}
    for name, spec in backend.specs.items():
        if name.startswith(TRAINED) and name not in claimed:
            frozen[name] = replace(spec, frozen=True)
    backend.configure(frozen)


@contextmanager
def _in_our_format(folder: Location, state: ModelState) -> Iterator[Location]:
    """Give one of our folders as it is, and one of TensorNet's imported for a while, where every shard can read it."""
    if folders.has_our_checkpoint(folder):
        yield folder
        return
    if rank_group.current().shares_a_disk:
        scratch = files.locate(tempfile.mkdtemp(prefix="sparseloom-"))
    else:
        scratch = folder.parent / f".sparseloom-{secrets.token_hex(8)}"
    try:
        saved_tables = layout.tables(folder)
        kinds = {table.name: table.settings.kind for table in state.tables if table.name in saved_tables}
        import_checkpoint(folder, scratch, kinds, seed=state.model_store.store.seed, only=kinds)
        yield scratch
    finally:
        files.remove_tree(scratch)


def _tables_of_other_parts(state: ModelState) -> list[str]:
    """Return what loading must leave alone: the parts of a model have one store, and each can be loaded by itself."""
    of_all_parts = _table_names(state.model_store.states)
    of_this_part = _table_names([*state.tables, *state.norms])
    return sorted((of_all_parts - of_this_part) & state.model_store.backend.specs.keys())


def _table_names(states: Iterable[StoredState]) -> set[str]:
    """Return the names in the store of the tables and statistics among these."""
    names = set()
    for state in states:
        if isinstance(state, Table):
            names.add(state.name)
        elif isinstance(state, NormStats):
            names.add(DENSE + state.name)
    return names


def _holds_a_value(spec: TableSpec) -> bool:
    """Return whether this is a variable's value, and not a table, statistics or what an optimizer trains."""
    return spec.shape is not None and isinstance(spec.optimizer, SGD) and not spec.optimizer.momentum


def _trained_kind(specs: Specs) -> str:
    """Return the kind of optimizer that last trained the dense weights, or "" if none has."""
    for name, spec in specs.items():
        if name.startswith(TRAINED) and not spec.frozen:
            return name.split("/")[1]
    return ""


def _stored_shape(weight: Weight) -> Shape:
    return dense.as_floats(np.asarray(weight.variable.numpy())).shape


def _assign(weight: Weight, stored: Floats) -> Array:
    """Give a variable a value as the store holds it, and return that in the variable's own type."""
    value = dense.from_floats(stored, np.asarray(weight.variable.numpy()))
    weight.variable.assign(value)
    return value


def _link(weight: Weight, parameter: str, value: Array) -> None:
    """Have a weight train on with a parameter that already has its value, and so with the optimizer's state."""
    weight.parameter = parameter
    weight.last_pulled = value.copy()


def _put_parameters(state: ModelState, parameters: Mapping[str, Parameter]) -> None:
    specs = {name: spec for name, (spec, _) in parameters.items()}
    state.model_store.declare(specs, {name: rows.weights for name, (_, rows) in parameters.items()})
    for name, (_, rows) in parameters.items():
        state.model_store.backend.replace(name, rows)


def _unnamed_shapes(state: ModelState, specs: Specs) -> dict[str, Shape]:
    """If the checkpoint's only dense table doesn't name its variables, return the shapes of those that it must hold."""
    trained = [name for name in specs if name.startswith(TRAINED)]
    if len(trained) != 1 or trained[0].split("/", 2)[2] != UNNAMED or specs[trained[0]].frozen:
        return {}
    names = dense.in_table_order(name for name, weight in state.weights.items() if weight.variable.trainable)
    return {name: state.weights[name].shape for name in names}


def _split_unnamed_table(state: ModelState, specs: Specs, kind: str) -> dict[str, Parameter]:
    """Return a trained parameter for each variable in such a table, by the name that it will have in the store."""
    shapes = _unnamed_shapes(state, specs)
    if not shapes:
        return {}
    table_name = trained_name(kind, UNNAMED)
    table = DenseTable.join(kind, [state.model_store.backend.export(table_name)])
    by_variable = table.split(shapes, specs[table_name].optimizer)
    return {
        name_for_shape(trained_name(kind, name), shapes[name], specs): by_variable[name]
        for name in state.weights
        if name in shapes
    }


def _pair_names(model_names: Collection[str], saved_names: Collection[str]) -> dict[str, str]:
    """Return the saved name for each of the model's that has one.

    TensorNet's names may have more scopes, and other numbers, as "dense_3/bias". Where as many names on each side are
    alike but for those, they are paired in the order of their numbers.
    """
    saved_groups = _group_alike(saved_names)
    pairs: dict[str, str] = {}
    for key, in_model in _group_alike(model_names).items():
        saved = saved_groups.get(key, [])
        exact = [name for name in in_model if name in saved]
        if len(exact) < len(in_model) == len(saved):
            pairs.update(zip(in_model, saved, strict=True))
        else:
            pairs.update({name: name for name in exact})
    return pairs


def _group_alike(names: Collection[str]) -> dict[str, list[str]]:
    """Group names by their layer and variable without numbers, as "dense/bias", each in the order of its numbers."""

    def numbers_in(name: str) -> list[int]:
        return [int(number) for number in _NUMBER_SUFFIX.findall(name)]

    groups = defaultdict[str, list[str]](list)
    for name in sorted(names, key=numbers_in):
        layer_and_variable = "/".join(name.lower().split("/")[-2:])
        groups[_NUMBER_SUFFIX.sub("", layer_and_variable)].append(name)
    return groups
