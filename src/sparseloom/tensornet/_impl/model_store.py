"""Which store a layer's state is in.

TensorNet gives every layer a table of its own, whatever its name, and a checkpoint is one store. So each model gets a
store, and since layers are made before their model, they are given their places only when first used.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

from sparseloom.arrays import Floats
from sparseloom.checkpoint.row_files import Rows
from sparseloom.store import guards
from sparseloom.store.backend import Backend
from sparseloom.store.spec import TableSpec
from sparseloom.store.store import Store, backend_of
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.tensornet._impl import ranks

Result = TypeVar("Result")

_ages = count()
_by_share: dict[str, "ModelStore"] = {}
_gathering = guards.Lock()


class StoredState:
    """Something of a model's that a store holds."""

    share: str | None = None
    """Members with the same one want the same home."""

    def __init__(self) -> None:
        self.home: ModelStore | None = None
        self.name = ""
        self.order: tuple[int, int] = (0, next(_ages))

    @property
    def signature(self) -> Hashable:
        """Equal for a member and its twin in a model that has been built again."""
        return self

    def fits(self, home: "ModelStore") -> bool:
        return all(self.signature != other.signature for other in home.members)

    def enter(self, home: "ModelStore") -> None:
        """Take a name there. `self.home` is still the old one."""

    def forget(self) -> None:
        """The store has become a checkpoint, or is another."""

    def settled(self) -> "ModelStore":
        return self.home or gather([self])


class ModelStore:
    def __init__(self) -> None:
        self.members: list[StoredState] = []
        self.roots: set[str] = set()
        """The folders of days that the model has been loaded from or saved to."""
        self.lock = guards.Lock()
        """It guards the members' state. Never wait for a graph with it, as the graph's threads may need it."""
        self._store: Store | None = None
        self._pusher: ThreadPoolExecutor | None = None
        self._pushing: Future[None] | None = None

    @guards.locked
    def open(self) -> Store:
        """Ranks find each other's stores by the order in which they open them."""
        if self._store is None:
            self._store = ranks.current().new_store()
        if pushing := self._pushing:
            wait([pushing])
            self._pushing = None
            pushing.result()
        return self._store

    @property
    def store(self) -> Store:
        return self.open()

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """In the block, rows are updated while the next batch is fetched. Reading `store` waits for that."""
        with ThreadPoolExecutor(1, "sparseloom-push") as pusher:
            try:
                self._pusher = pusher
                yield
            finally:
                with self.lock:
                    self._pusher = None
        self.open()

    @guards.locked
    def step(
        self, rows: Sequence[SparseGradients], dense: Sequence[SparseGradients], receive: Callable[[], Result]
    ) -> Result:
        """If any gradient isn't finite, nothing changes."""
        backend = backend_of(self.store)
        if self._pusher is None or not rows:
            backend.push([*rows, *dense])
            return receive()
        for update in rows:
            update.check()
        backend.push(dense)
        try:
            return receive()
        finally:  # Also on Ctrl-C, as the dense weights have taken their step.
            self._pushing = self._pusher.submit(backend.push, rows)

    def declare(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> None:
        """Make these tables. Those that exist, as after loading, keep their rows and take these settings."""
        _declare(backend_of(self.store), specs, values)

    def put(self, name: str, spec: TableSpec, rows: Rows) -> None:
        self.declare({name: spec}, {name: rows.weights})
        guards.uninterrupted(backend_of(self.store).replace)(name, rows)

    def copy(self, source: "ModelStore", old: str, new: str) -> None:
        if source.is_open and source.store is not self.store and old in (backend := backend_of(source.store)).specs:
            self.put(new, backend.specs[old], backend.export(old))


@guards.uninterrupted
def _declare(backend: Backend, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> None:
    with backend.lock:
        known = backend.specs
        if changed := {name: spec for name, spec in specs.items() if known.get(name, spec) != spec}:
            backend.configure(changed)
        if new := {name: spec for name, spec in specs.items() if name not in known}:
            backend.create(new, {name: values[name] for name in new if name in values})


def gather(members: Iterable[StoredState]) -> ModelStore:
    """Bring the members into one home, along with all that they already live with."""
    with _gathering:
        return _gather(members)


def _gather(members: Iterable[StoredState]) -> ModelStore:
    wanted = sorted(set(members), key=lambda member: member.order)
    homes = list(dict.fromkeys(member.home for member in wanted if member.home))
    new = [member for member in wanted if member.home is None]
    for shared in [_by_share[member.share] for member in new if member.share in _by_share]:
        if shared not in homes and all(member.fits(shared) for member in new):
            homes.append(shared)
    home = next((each for each in homes if each.is_open), homes[0] if homes else ModelStore())
    moving = [member for other in homes if other is not home for member in other.members]
    for member in sorted([*moving, *new], key=lambda member: member.order):
        member.enter(home)
        member.forget()
        home.members.append(member)
        member.home = home
        if member.share is not None:
            _by_share[member.share] = home
    return home


def forget_shares() -> None:
    _by_share.clear()
