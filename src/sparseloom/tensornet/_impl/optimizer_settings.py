"""`tn.core`'s optimizers, which are only settings. A layer or `tn.optimizer.Optimizer` puts them to use."""

from typing import Any, ClassVar

from sparseloom import notices
from sparseloom.errors import InputError, choices
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import check_float
from sparseloom.store.spec import TableSpec
from sparseloom.tools.tensornet.optimizers import DEFAULTS, ftrl_rate, optimizer_of, table_spec

_MOST = {"show_decay_rate": 1, "grad_decay_rate": 1, "mom_decay_rate": 1, "elimination_logic": 1}


class Settings:
    kind: ClassVar[str]

    def __init__(self, **given: Any) -> None:
        name, defaults = type(self).__name__, DEFAULTS[self.kind]
        for key in sorted(given.keys() - defaults.keys()):
            notices.warn(f'{name} ignores "{key}", as it does in TensorNet. {choices(key, defaults)}')
        self.schedule = given.pop("learning_rate") if callable(given.get("learning_rate")) else None
        self.values = {}
        for key, default in defaults.items():
            value = given.get(key, default)
            # Thresholds below 0 are a way to keep every row.
            self.values[key] = check_float(f"{name}'s {key}", value, least=-1e30 if key == "show_threshold" else 0)
            if value > _MOST.get(key, value) or (key == "elimination_logic" and value % 1):
                raise InputError(f"{name}'s {key} must be {'0 or' if default == 0 else 'at most'} 1, not {value!r}.")
        self._for_dense()  # Refuses what the store would.

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("values", ()):
            raise AttributeError(key)
        return self.schedule if key == "learning_rate" and self.schedule else self.values[key]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={getattr(self, key)!r}' for key in self.values)})"

    def _for_rows(self, dim: int) -> TableSpec:
        return table_spec(self.kind, self.values, dim)

    def _for_dense(self) -> Optimizer:
        return optimizer_of(self.kind, self.values, dense=True)

    def _rate(self, learning_rate: float) -> float:
        """As the store's rule takes it."""
        checked = check_float("The learning rate", float(learning_rate))
        return ftrl_rate(checked) if self.kind == "ftrl" else checked

    def _cutoff(self) -> EvictionThreshold | None:
        if "show_threshold" not in self.values:
            return None
        both = bool(self.values.get("elimination_logic"))
        return EvictionThreshold.of(max(self.values["show_threshold"], 0), self.values.get("no_show_days"), both)


class AdaGrad(Settings):
    """AdaGrad(learning_rate=0.01, show_decay_rate=0.98, initial_scale=1.0, initial_g2sum=0, epsilon=1e-8,
    grad_decay_rate=1.0, mom_decay_rate=1.0, show_threshold=0.0, no_show_days=1000, elimination_logic=0)

    A row has one G: G += mean(g ** 2); w -= lr * g / (epsilon + sqrt(G)). For dense weights, see
    `store.optimizers.TensorNetDenseAdagrad`.
    """

    kind = "adagrad"


class Adam(Settings):
    """Adam(learning_rate=0.01, show_decay_rate=0.98, initial_scale=1.0, beta1=0.9, beta2=0.999, epsilon=1e-8)

    Only dense weights get bias correction.
    """

    kind = "adam"


class Ftrl(Settings):
    """Ftrl(learning_rate=0.01, show_decay_rate=0.98, initial_scale=1.0, beta=1, lambda1=0.1, lambda2=1,
    show_threshold=0.0)

    FTRL-Proximal with alpha = 1 / learning_rate, so a smaller rate takes larger steps.
    """

    kind = "ftrl"


def checked(what: str, settings: Any) -> Settings:
    if not isinstance(settings, Settings):
        raise InputError(f"{what} must be tn.core.AdaGrad(), tn.core.Adam() or tn.core.Ftrl(), not {settings!r}.")
    return settings
