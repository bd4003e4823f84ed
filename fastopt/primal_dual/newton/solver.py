"""The outer loop: when to step, to update the multiplier, to check, and to admit more blocks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastopt._status import SolverStatus
from fastopt.primal_dual.newton.certificate import Certificate, bearable_drift, certify, exact_fit
from fastopt.primal_dual.newton.denoising import dual_ascent, has_settled, suits_dual_ascent
from fastopt.primal_dual.newton.lagrangian import Lagrangian
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt.primal_dual.runs import RunOptions
from fastopt_kernels.arrays import Array

Report = Callable[[int, Array, Array, Certificate | None], bool]
"""Takes the step, x, y and, at a check, the certificate. It says whether to stop."""

_PATIENCE = 60  # Steps without progress, after which a run has stalled.
_CAREFUL_FROM = 10  # The same, after which steps are careful.
_MOST_RETRIES = 15  # After certificates that failed although the steps had converged.
_FINEST_AIM = 1e-16
_WITH_FACTORS = 1e-3
_BEFORE_GROWING = 0.15  # A rough point has too many non-zeros, which would swell the working set.
_FEW = 2  # Blocks that may enter a solution which is then still near.


class Guess(NamedTuple):
    """A point of the whole problem to start from. `is_near` if it nearly solves it."""

    x: Array
    y: Array
    is_near: bool = False


class NewtonRun:
    """One solve at one strength.

    Attributes:
        active: The working set.
        checked, checked_at: The last certificate, and its step. Only the first may be non-finite.
    """

    def __init__(self, active: WorkingSet, lam: float, guess: Guess, plan: RunOptions) -> None:
        self.active, self.lam, self._plan, self._is_near = active, lam, plan, guess.is_near
        self.checked = certify(active, lam, guess.x[active.unknowns], guess.y[active.rows])
        self.checked_at = 0
        self._aim, self._retries = max(plan.tol, _FINEST_AIM), 0

    def finish(self, report: Report) -> SolverStatus:
        """Step until a certificate holds, or the run must end for another reason.

        The checks that are only for the user's eyes never steer it.
        """
        status = self._verdict(self.checked, 0, report, stopped=False, may_end=True)
        if status is not None:
            return status
        if suits_dual_ascent(self.active.whole):
            self.active = WorkingSet.everything(self.active.whole)
            for certificate in dual_ascent(self.active, self.lam, self.checked):
                self._is_near = has_settled(self.checked, certificate)
                step = self.checked_at + 1
                status = self._verdict(certificate, step, report, stopped=False, may_end=True)
                if status is not None:
                    return status
        return self._finish_by_newton(report)

    def _finish_by_newton(self, report: Report) -> SolverStatus:
        plan, step = self._plan, self.checked_at
        inner = self._lagrangian(self._grown() or self.active, self.checked.x, self._is_near)
        idle, nearest, may_grow = 0, math.inf, not self.active.is_whole
        while True:
            inner.step(self._bearable_imbalance(inner) / 2, careful=idle >= _CAREFUL_FROM)
            step, idle = step + 1, idle + 1
            imbalance, infeasibility = self._distances(inner)
            distance = max(imbalance, infeasibility)
            if distance < nearest / 2 or inner.is_lower:
                idle, nearest = 0, min(nearest, distance)
            is_settled = inner.is_settled(_BEFORE_GROWING if may_grow else 1.0)
            steers = distance <= 1 or (may_grow and is_settled)
            stalled = idle > _PATIENCE or self._retries > _MOST_RETRIES
            stalled = stalled or not math.isfinite(distance + inner.value)
            may_end = distance <= 1 or stalled
            due = steers or stalled or step % plan.check_every == 0 or step == plan.maxiter
            stopped = not due and plan.report_every_step and report(step, *self._point(inner), None)
            if due or stopped:
                status = self._verdict(self._certify(inner), step, report, stopped, may_end)
                if status is not None or stalled:
                    return SolverStatus.STALLED if status is None else status

            # A point that is no better than the last is too rough to choose a working set by.
            chooses = distance <= 1 or (steers and self.checked.fun < self.active.fun)
            grown = self._grown() if chooses else None
            if chooses:
                may_grow = grown is not None and not grown.is_whole
            if grown:
                is_near = distance <= 1 and int(np.sum(self.checked.loads > 1 + 1e-6)) <= _FEW
                inner = self._lagrangian(grown, self._point(inner)[0], is_near)
                nearest = math.inf
            elif distance <= 1:  # Rounding has gathered, or the distances were too hopeful.
                self._aim, self._retries = max(self._aim / 4, _FINEST_AIM), self._retries + 1
                multiplier = inner.multiplier
                inner.update_multiplier()  # Its larger σ leaves less to be set to zero.
                inner.start(self.checked.x[self.active.unknowns], multiplier)
            elif is_settled and infeasibility > 1:
                inner.update_multiplier()

    def _verdict(
        self, certificate: Certificate, step: int, report: Report, stopped: bool, may_end: bool
    ) -> SolverStatus | None:
        if not math.isfinite(certificate.fun):
            return SolverStatus.NON_FINITE
        self.checked, self.checked_at = certificate, step
        stopped = stopped or report(step, certificate.x, certificate.y, certificate)
        is_last = step == self._plan.maxiter
        if certificate.error <= self._plan.tol and (may_end or stopped or is_last):
            return SolverStatus.CONVERGED
        if stopped:
            return SolverStatus.STOPPED
        return SolverStatus.OUT_OF_BUDGET if is_last else None

    def _grown(self) -> WorkingSet | None:
        return self.active.grown(self.checked.x, self.checked.loads, self.checked.fun)

    def _lagrangian(self, active: WorkingSet, x: Array, is_near: bool) -> Lagrangian:
        self.active = active
        inner = Lagrangian(active.part, active.systems, self.lam, is_near)
        inner.start(x[active.unknowns], self.checked.y[active.rows])
        return inner

    def _distances(self, inner: Lagrangian) -> tuple[float, float]:
        """The imbalance and the infeasibility, as multiples of what a certificate could bear."""
        unit, rounding = bearable_drift(self.active, self.lam, inner.x, inner.slope_norm)
        self._bearable_drift = (self._sharpened_aim() * unit + rounding) / 2 + 1e-300
        infeasibility = inner.infeasibility / self._bearable_drift
        if inner.cost <= exact_fit(self.active.whole, rounding) / 4:
            return 0.0, infeasibility
        imbalance = abs(inner.imbalance) / self._bearable_imbalance(inner)
        return float(imbalance.max(initial=0.0)), infeasibility

    def _bearable_imbalance(self, inner: Lagrangian) -> Array:
        by_anchors = self._sharpened_aim() * self.lam * self.active.part.anchorage
        return by_anchors + inner.noise / 2 + 1e-300

    def _sharpened_aim(self) -> float:
        """With factors, a step or two more settles the zeros that are in doubt at the tolerance."""
        return self._aim * (_WITH_FACTORS if self.active.systems.uses_factors else 1)

    def _certify(self, inner: Lagrangian) -> Certificate:
        # A zero block whose multiplier is on the sphere is as far from zero as the rest.
        bearable = self._bearable_drift
        x = inner.snapped(min(bearable, 3 * inner.infeasibility + 1e-3 * bearable))
        return certify(self.active, self.lam, x, inner.multiplier, inner.scores)

    def _point(self, inner: Lagrangian) -> tuple[Array, Array]:
        return self.active.in_whole(inner.x, inner.multiplier)
