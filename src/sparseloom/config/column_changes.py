"""A change to the columns of a daily run, as a command asks for it and as the run remembers it."""

from typing import Any

from pydantic import BaseModel, ConfigDict

CHANGE_FLAGS = ("add_columns", "drop_columns", "refit_buckets")


class ColumnChange(BaseModel):
    """What changes as one day begins. It is stored in checkpoints, so the names of its fields can't change.

    `--days 2026-01-05 --add-columns price --numeric price --drop-columns site` is remembered as:

        day       "2026-01-05"
        added     ("price",)
        settings  {"numeric": ["price"]}
        dropped   ("site",)
        gone      ("site", "site*item")
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    day: str = ""
    """Until it is made, the first day on which it may be, or blank for the next one."""
    added: tuple[str, ...] = ()
    settings: dict[str, Any] = {}
    """The flags that say how the added columns are read."""
    renamed: dict[str, str] = {}
    """Each new name, by the old one."""
    dropped: tuple[str, ...] = ()
    refitted: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()
    """Once it is made: the names that the run has lost by it, those of crosses and the like included."""
    unjoined: tuple[str, ...] = ()
    """Likewise each --join that has lost its last column."""

    @property
    def is_empty(self) -> bool:
        return not (self.added or self.renamed or self.dropped or self.refitted)

    @property
    def new_names(self) -> tuple[str, ...]:
        return (*self.added, *self.renamed.values())

    def as_flags(self) -> str:
        """Return the flags that ask for it, such as `--add-columns price --drop-columns site`."""
        at_day = f"@{self.day}" if self.day else ""
        lists = {
            "--add-columns": [*self.added, *(f"{new}={old}" for old, new in self.renamed.items())],
            "--drop-columns": self.dropped,
            "--refit-buckets": self.refitted,
        }
        return " ".join(f"{flag} {','.join(name + at_day for name in names)}" for flag, names in lists.items() if names)
