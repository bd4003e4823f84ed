"""Optimizer mathematics as fast functions on plain arrays."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_NAMESPACES = ("compat", "interop", "primal_dual", "studies")
_HOMES = {
    "_backend": ("use_backend",),
    "_state": ("load_state", "save_state"),
    "_status": ("SolverStatus",),
    "first_order.adagrad": ("Adagrad", "adagrad_step"),
    "first_order.adam": ("Adam", "AdamW", "adam_moments", "adam_step"),
    "first_order.clipping": ("clip_by_global_norm", "global_norm"),
    "first_order.tensors": ("StepInfo",),
    "first_order.sgd": ("SGD", "sgd_step"),
    "first_order.yellowfin": ("YellowFin",),
    "quasi_newton.bfgs": ("UpdateStatus", "bfgs_update"),
    "quasi_newton.damping": ("DampedPair", "double_damping", "modified_damping", "powell_damping"),
    "quasi_newton.kbfgs": ("KBFGS",),
    "quasi_newton.lbfgs": ("LBFGS", "lbfgs_hv"),
    "quasi_newton.minimize": ("minimize",),
    "stochastic.errors": ("SamplingError",),
    "stochastic.loop": ("stochastic_adam",),
    "stochastic.run": ("Run",),
    "stochastic.statistics": ("GradientStats", "gradient_stats"),
    "stochastic.streams": ("seed_globals",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = [*_HOME_OF, *_NAMESPACES]


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]
