"""What the jobs of `measure` and `compare` share: the layout of their checkpoints."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.stochastic.job import Job
from fastopt.stochastic.witnesses import Witnesses
from fastopt.studies.plan import StudyPlan
from fastopt.studies.result import ReliabilityWarning, Study
from fastopt_kernels.arrays import Array, to_host

# A later release may go on from the file, and the baseline only affects the report.
_NEVER_BINDING = ("fastopt", "baseline")


def binding_settings(settings: Mapping[str, Any], free: Sequence[str] = ()) -> dict[str, Any]:
    """Those that a checkpoint must have been made with."""
    return {key: settings[key] for key in settings if key not in (*_NEVER_BINDING, *free)}


class StudyJob(Job[Study]):
    plan: StudyPlan
    warning = ReliabilityWarning

    @abstractmethod
    def saved_progress(self) -> dict[str, Any]:
        """The study's own part of the saved state."""

    @abstractmethod
    def witnesses(self) -> Sequence[Witnesses]:
        """Those of each group of estimators that is drawn together."""

    def resume(
        self, settings: Mapping[str, Any], x: Array, *, free: Sequence[str]
    ) -> tuple[SavedFields, list[Witnesses]] | None:
        """Any `saved_progress` and `witnesses`. The caller checks the `free` settings itself."""
        plan = self.plan
        saved = self.checkpoint.resume(plan.binding(x) | binding_settings(settings, free))
        if saved is None:
            return None
        self.resume_check.check_data(saved)
        groups = saved.sections("witnesses", saved.count("n_witnesses"))
        witnesses = [Witnesses.from_state(group, plan.layout) for group in groups]
        return saved.section("progress"), witnesses

    def state_dict(self) -> dict[str, Any]:
        witnesses = [group.state_dict() for group in self.witnesses()]
        return {
            "progress": self.saved_progress(),
            "witnesses": witnesses,
            "n_witnesses": len(witnesses),
            "data": self.resume_check.saved_data(),
        }

    def check_results(self, pool: Pool) -> None:
        for group in self.witnesses():
            self.resume_check.check_samples(pool, group)
            if group.exact is not None:
                x = self.plan.layout.xp.asarray(group.latest[-1].x)
                exact = partial(self._exact_on_host, x)
                self.resume_check.check_result("reference", group.exact, exact)

    def _exact_on_host(self, x: Array) -> Array:
        return to_host(self.plan.exact_gradient(x))
