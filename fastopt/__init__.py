"""Optimizer mathematics as fast functions on plain arrays."""

__version__ = "0.2.0"

from fastopt import compat, interop, primal_dual, studies
from fastopt._backend import use_backend
from fastopt._minimize.box import Bounds
from fastopt._minimize.driver import minimize
from fastopt._state.file import load_state, save_state
from fastopt._status import SolverStatus
from fastopt._workers.errors import SamplingError
from fastopt.first_order.adagrad import Adagrad, adagrad_step
from fastopt.first_order.adam import Adam, AdamW, adam_moments, adam_step
from fastopt.first_order.clipping import clip_by_global_norm, global_norm
from fastopt.first_order.guard import StepInfo
from fastopt.first_order.lion import Lion, lion_step
from fastopt.first_order.rmsprop import RMSprop, rmsprop_step
from fastopt.first_order.sgd import SGD, sgd_step
from fastopt.first_order.yellowfin.optimizer import YellowFin
from fastopt.kbfgs.optimizer import KBFGS
from fastopt.quasi_newton.bfgs import BFGS, bfgs_update
from fastopt.quasi_newton.damping import (
    DampedPair,
    double_damping,
    modified_damping,
    powell_damping,
)
from fastopt.quasi_newton.lbfgs import LBFGS, lbfgs_hv
from fastopt.quasi_newton.status import UpdateStatus
from fastopt.stochastic.loop import stochastic_adam
from fastopt.stochastic.run import Run
from fastopt.stochastic.samples import Parts
from fastopt.stochastic.statistics import GradientStats, gradient_stats
from fastopt.stochastic.streams import seed_globals

__all__ = [
    "BFGS",
    "KBFGS",
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Bounds",
    "DampedPair",
    "GradientStats",
    "Lion",
    "Parts",
    "RMSprop",
    "Run",
    "SamplingError",
    "SolverStatus",
    "StepInfo",
    "UpdateStatus",
    "YellowFin",
    "adagrad_step",
    "adam_moments",
    "adam_step",
    "bfgs_update",
    "clip_by_global_norm",
    "compat",
    "double_damping",
    "global_norm",
    "gradient_stats",
    "interop",
    "lbfgs_hv",
    "lion_step",
    "load_state",
    "minimize",
    "modified_damping",
    "powell_damping",
    "primal_dual",
    "rmsprop_step",
    "save_state",
    "seed_globals",
    "sgd_step",
    "stochastic_adam",
    "studies",
    "use_backend",
]
