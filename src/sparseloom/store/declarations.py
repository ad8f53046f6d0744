"""The settings that a program gives its tables, which hold against those in a checkpoint.

A program may declare a table and then restore, or restore and then declare it. Either way, the table ends up with the
checkpoint's rows and the program's settings.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparseloom.arrays import Floats
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend
from sparseloom.store.spec import TableSpec


@dataclass
class Declarations:
    """What one store has been told of its tables. The caller holds the backend's lock."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By table, the fields of its `TableSpec` that the program has given."""
    only_restored: set[str] = field(default_factory=set)
    """The tables that came from a checkpoint, and have not been declared."""

    def declare(
        self, backend: Backend, given: Mapping[str, dict[str, Any]], default: TableSpec, values: Mapping[str, Floats]
    ) -> list[str]:
        """Make those of some tables that don't exist, and return their names.

        One that has only been restored takes the given settings. Any other must have them already.

        Args:
            backend: Where the tables are.
            given: By table, some fields of its `TableSpec`.
            default: A new table's other fields.
            values: The first rows of those that are dense parameters.
        """
        existing = backend.specs
        revised = {}
        others = {}
        for name, settings in given.items():
            present = existing.get(name)
            spec = replace(present or default, **settings)
            if name in self.only_restored and present and spec != present and spec.same_rows(present):
                revised[name] = spec
            else:
                others[name] = spec

        created = backend.create(others, {name: values[name] for name in others if name in values})
        checkpointing.revise(backend, revised)
        for name, settings in given.items():
            self.remember(name, settings)
            self.only_restored.discard(name)
        return created

    def remember(self, name: str, settings: Mapping[str, Any]) -> None:
        self.settings[name] = {**self.settings.get(name, {}), **settings}

    def after_restore(self, tables: Collection[str]) -> None:
        """Take note that these are now the store's only tables."""
        self.settings = {name: settings for name, settings in self.settings.items() if name in tables}
        self.only_restored = set(tables) - self.settings.keys()
