"""What a field of `Job` declares besides its type and its default.

The command line, the manual's reference, a resume and `--init-from` all read these declarations. None of them keeps a
list of settings.
"""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

from pydantic.fields import FieldInfo


class Group(Enum):
    """A topic, with its heading in `--help`. It also decides which commands have a setting's flag."""

    LABELS = "Labels"
    FEATURES = "Features"
    FILES = "Files"
    MODEL = "Model"
    OPTIMIZERS = "Optimizers"
    TRAINING = "Training"
    TABLES = "Tables"
    DAYS = "Training day by day"
    """These settings are refused without --days."""
    SAVING = "Saving, resuming and reports"
    LAYOUT = "Threads and processes"


class Resume(Enum):
    """When a command that resumes a run may change a setting. The values are the manual's words."""

    NEVER = "fixed"
    BETWEEN_DAYS = "may change between days"
    ANY_TIME = "may change"
    NOT_REMEMBERED = "not remembered"
    """It says where or how far one command runs. Any other setting that a resume leaves out keeps its stored value."""


class Unset(Enum):
    """What `--unset` does to a setting of a run that has begun."""

    RESETS = auto()
    KEEPS = auto()
    """The stored value stays, as it is what was found in the data."""
    REFUSED = auto()
    """The default was chosen from the data as the run began, and isn't chosen again."""


class Inherit(Enum):
    """When a run that starts with `--init-from` takes the old run's value for a setting that it leaves out."""

    NO_RULE = auto()
    """It isn't taken, unless `training/inheriting.py` has a function for it, as for the model and the columns."""
    ALWAYS = auto()
    IF_DAILY = auto()
    """If both runs go day by day."""
    IF_GIVEN = auto()
    """If the old run was told it. A default is chosen anew."""
    IF_GIVEN_AND_SAME_MODEL = auto()
    FOR_SHARED_COLUMNS = auto()
    """It lists columns, and those that are features of both runs stay listed."""


@dataclass(frozen=True)
class About:
    """The declaration of one setting, which goes in its field's `Annotated`.

    This line in `Job` makes the flag `--dense-lr X`, the keyword `dense_lr=` and the TOML key `dense-lr`:

        dense_lr: Annotated[Amount | None, About(Group.OPTIMIZERS, "X", "The dense parameters' learning rate.")] = None

    The flag's kind follows from the field's type. A bool is a switch. A tuple may be repeated, and its values add up.
    """

    group: Group
    metavar: str | None
    """What stands for the value in the help. A switch has none."""
    help: str
    _: KW_ONLY
    resume: Resume = Resume.NEVER
    unset: Unset = Unset.RESETS
    inherit: Inherit = Inherit.NO_RULE
    flag: str | None = None
    """The flag, if it isn't the field's name with dashes. `--on/--off` gives a switch an opposite."""
    has_flag: bool = True
    """False for a setting that only a keyword or a config can give."""
    splits_commas: bool = True
    """Whether one use of a tuple's flag may hold several values, joined by commas."""
    false_is_a_choice: bool = False
    """Whether False is written to settings.toml and compared on a resume. Otherwise it counts as left out."""
    overrules_a_check: bool = False
    """If so, it is never written to settings.toml, since that is for each command to say."""


def about(field: FieldInfo) -> About:
    """Return the declaration of one of `Job.model_fields`."""
    [declaration] = [item for item in field.metadata if isinstance(item, About)]
    return declaration
