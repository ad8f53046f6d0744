"""A checkpoint into a model. All is checked against the model before anything changes."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, choices
from sparseloom.fs.files import Location
from sparseloom.kernels.table import optimizers
from sparseloom.store import guards
from sparseloom.store.checkpointing import specs_of
from sparseloom.store.spec import DENSE, RESERVED, TableSpec
from sparseloom.store.store import backend_of
from sparseloom.tensornet._impl import ranks, saving
from sparseloom.tensornet._impl.dense_weights import Weight, fitting
from sparseloom.tensornet._impl.model_state import ModelState
from sparseloom.tensornet._impl.model_store import StoredState
from sparseloom.tensornet._impl.running_stats import Norm
from sparseloom.tensornet._impl.tables import Table
from sparseloom.tools.tensornet import dense, layout
from sparseloom.tools.tensornet.dense import TRAINED, UNNAMED, DenseTable, Parameter, Shape, trained_name

Specs = Mapping[str, TableSpec]

_LEAVE_OUT = "To leave such parts as they start, pass skip_mismatch=True."


@dataclass(frozen=True)
class Load:
    """It takes two steps, since a subclassed model has its tables from the start and its variables only once called."""

    folder: Location
    skip_missing: bool
    skip_mismatch: bool

    def restore(self, contents: ModelState, with_variables: bool) -> None:
        """The store. Every rank calls this."""
        backend = backend_of(contents.home.open())

        def become(manifest: Manifest, path: Location) -> str:
            self._check_tables(contents, specs := specs_of(manifest, path))
            if with_variables:
                self._sources(contents, specs)
            for name in (name for name, (spec, _) in kept.items() if not specs.get(name, spec).same_rows(spec)):
                raise CheckpointError(f'In {self.folder}, "{name}" has other rows than in the rest of the model.')
            guards.uninterrupted(backend.restore)(manifest, path, specs)
            return manifest.id

        with ranks.current().pause() as first:
            if first:
                kept = {name: (backend.specs[name], backend.export(name)) for name in _of_other_parts(contents)}
                with saving.converted(self.folder, contents) as place:
                    restored = CheckpointDirectory(place).read("latest", become)
                    if place is self.folder:
                        backend.remember(str(place.resolve()), restored, restored)
                for name, (spec, rows) in kept.items():
                    contents.home.put(name, spec, rows)
        contents.home.roots.add(str(self.folder.resolve().parent))
        for member in contents.home.members:
            member.forget()

    def assign(self, contents: ModelState) -> int:
        """The variables, from the restored store. Returns the number of steps that the optimizer had taken."""
        store = contents.home.store
        specs, first = dict(backend_of(store).specs), ranks.current().rank == 0
        sources, states = self._sources(contents, specs), dict[str, Parameter]()
        kind = next(
            (name.split("/")[1] for name, it in specs.items() if name.startswith(TRAINED) and not it.frozen), ""
        )
        if shapes := _unnamed_shapes(contents, specs):
            key = trained_name(kind, UNNAMED)
            states = DenseTable.join(kind, [backend_of(store).export(key)]).split(shapes, specs[key].optimizer)
        moved: dict[str, Parameter] = {}
        for name, weight in contents.weights.items():
            if name in states:
                value = states[name][1].weights
            elif name in sources:
                value = store.dense(fitting(DENSE + sources[name], _stored_shape(weight), specs)[len(DENSE) :]).pull()
            else:
                continue
            weight.variable.assign(value := dense.from_floats(value, np.asarray(weight.variable.numpy())))
            old, new = (fitting(trained_name(kind, it), weight.shape, specs) for it in (sources.get(name, name), name))
            if name in states or (old in specs and not specs[old].frozen):
                weight.parameter, weight.seen = new, value.copy()
                if first and (name in states or old != new):
                    moved[new] = states.get(name) or (specs[old], backend_of(store).export(old))
        if first:
            values = {name: rows.weights for name, (_, rows) in moved.items()}
            contents.home.declare({name: spec for name, (spec, _) in moved.items()}, values)
            for name, (_, rows) in moved.items():
                backend_of(store).replace(name, rows)
            retire(contents)
        for norm in contents.norms:
            if norm.features:
                norm.refresh()
        if DENSE + dense.ITERATIONS not in specs:
            return 0
        return int(dense.from_floats(store.dense(dense.ITERATIONS).pull(), np.zeros((), np.int64)))

    def _check_tables(self, contents: ModelState, specs: Specs) -> None:
        for table in contents.tables:
            own = table.settings._for_rows(table.dim)
            if (saved := specs.get(table.name)) is None and not self.skip_missing:
                known = layout.tables(self.folder) or [name for name in specs if not name.startswith(RESERVED)]
                raise CheckpointError(
                    f'{self.folder} has no table "{table.name}". {choices(table.name, known)} {_LEAVE_OUT}'
                )
            if saved and not saved.same_rows(own):
                raise CheckpointError(
                    f'In {self.folder}, table "{table.name}" has dim {saved.dim} and {type(saved.optimizer).__name__} '
                    f"rows, and its layer has dim {own.dim} and {type(table.settings).__name__}. Make them agree."
                )

    def _sources(self, contents: ModelState, specs: Specs) -> dict[str, str]:
        """For each of the model's variables that the checkpoint has by name, its name there."""
        for norm in (norm for norm in contents.norms if norm.features):
            if (saved := specs.get(DENSE + norm.name)) is None and not self.skip_missing:
                raise CheckpointError(f'{self.folder} has no normalization table "{norm.name}". {_LEAVE_OUT}')
            if saved and saved.shape and saved.shape[0] != norm.width:
                raise CheckpointError(f'In {self.folder}, "{norm.name}" is for another size than {norm.features}.')
        stored = [n[len(DENSE) :] for n, it in specs.items() if it.shape is not None and it.rule.code == optimizers.SGD]
        sources = _pair(contents.weights, [name for name in stored if not name.endswith("]")])
        provided = {id(variable) for norm in contents.norms for variable in norm.pair}
        if unnamed := _unnamed_shapes(contents, specs):
            [table] = (spec for name, spec in specs.items() if name.startswith(TRAINED))
            if (size := sum(map(math.prod, unnamed.values()))) != table.dim:
                raise CheckpointError(f"{self.folder} has {table.dim:,} dense weights, and the model trains {size:,}.")
        for name, weight in contents.weights.items():
            shape = _stored_shape(weight)
            if name in sources and fitting(DENSE + sources[name], shape, specs) not in specs:
                if not self.skip_mismatch:
                    theirs = list(specs[DENSE + sources[name]].shape or ())
                    raise CheckpointError(f'In {self.folder}, "{name}" is {theirs}, not {list(shape)}. {_LEAVE_OUT}')
                del sources[name]
            needed = weight.variable.dtype == "float32" and id(weight.variable) not in provided
            if needed and name not in sources and name not in unnamed and not self.skip_missing:
                raise CheckpointError(f'{self.folder} has no variable "{name}". {choices(name, stored)} {_LEAVE_OUT}')
        return sources


def retire(contents: ModelState) -> None:
    """Freeze the trained parameters that no variable has claimed: they are behind, or of another model."""
    backend = backend_of(contents.home.store)
    claimed = {member.parameter for member in contents.home.members if isinstance(member, Weight)}
    others = {name: spec for name, spec in backend.specs.items() if name.startswith(TRAINED) and name not in claimed}
    backend.configure({name: replace(spec, frozen=True) for name, spec in others.items()})


def _of_other_parts(contents: ModelState) -> list[str]:
    """The parts of a model have one store, and loading one part must leave the others' rows and statistics."""

    def names(members: Iterable[StoredState]) -> set[str]:
        return {DENSE * isinstance(it, Norm) + it.name for it in members if isinstance(it, Table | Norm)}

    others = names(contents.home.members) - names([*contents.tables, *contents.norms])
    return sorted(others & backend_of(contents.home.store).specs.keys())


def _stored_shape(weight: Weight) -> Shape:
    return dense.as_floats(np.asarray(weight.variable.numpy())).shape


def _unnamed_shapes(contents: ModelState, specs: Specs) -> dict[str, Shape]:
    """If the checkpoint's only dense table doesn't name its variables, the model's that it must stand for."""
    trained = [name for name in specs if name.startswith(TRAINED)]
    if len(trained) != 1 or trained[0].split("/", 2)[2] != UNNAMED or specs[trained[0]].frozen:
        return {}
    names = dense.in_table_order(name for name, weight in contents.weights.items() if weight.variable.trainable)
    return {name: contents.weights[name].shape for name in names}


def _pair(own: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """TensorNet's names may have more scopes, and other numbers, as "dense_3/bias". Then they are paired in order."""
    groups = defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for side, names in enumerate((own, stored)):
        for name in sorted(names, key=lambda name: [int(n) for n in re.findall(r"[_#](\d+)", name)]):
            groups[re.sub(r"[_#]\d+", "", "/".join(name.lower().split("/")[-2:]))][side].append(name)
    pairs: dict[str, str] = {}
    for mine, theirs in groups.values():
        exact = {name: name for name in mine if name in theirs}
        pairs |= dict(zip(mine, theirs, strict=True)) if len(exact) < len(mine) == len(theirs) else exact
    return pairs
