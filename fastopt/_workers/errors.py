"""How sampling and workers fail."""

import pickle
import traceback
from typing import Any


class SamplingError(RuntimeError):
    """A gradient could not be drawn, or could not be used.

    If the gradient function raised, its exception is the `__cause__`. From a worker, the cause
    holds the text of the traceback instead.

    Attributes:
        step: The step that failed, counted from 1.
        sample: The index of the sample at fault, counted from 0, if one is.
        exit_code: That of a worker process that died. It is -N if signal N ended the process.
        partial: The result so far: from `stochastic_adam`, the `Run` of the finished steps.

    Example:
        >>> import fastopt
        >>> def grad(x, rng):
        ...     return x if x[0] > 0.75 else [float("nan")]
        >>> try:
        ...     fastopt.stochastic_adam(grad, [1.0], 100, lr=0.1)
        ... except fastopt.SamplingError as error:
        ...     print(error, error.partial.x.round(1))
        step 4, sample 0: grad returned nan at flat index 0 [0.7]
    """

    def __init__(
        self,
        message: str,
        *,
        step: int | None = None,
        sample: int | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.sample = sample
        self.exit_code = exit_code
        self.partial: Any = None

    def __str__(self) -> str:
        place = [f"step {self.step}"] if self.step else []
        if self.sample is not None:
            place.append(f"sample {self.sample}")
        return f"{', '.join(place)}: {self.args[0]}" if place else str(self.args[0])


class SampleValueError(SamplingError, ValueError):
    """A sample has the wrong shape or parts, or is on the wrong device."""


class SampleTypeError(SamplingError, TypeError):
    """A sample is not an array of real numbers."""


class UnfitFunctionError(SamplingError, ValueError):
    """Copies of a function, here or on workers, would not give what the function itself does."""


class UnsendableError(TypeError):
    """A function holds something that cannot leave this process."""


class WorkerLostError(RuntimeError):
    """A Dask worker died, or could not be reached, and took its block of the problem with it.

    Attributes:
        partial: The state at the last check, to pass as `warm_start`, or None if there was none.
    """

    partial: Any = None


def portable(error: BaseException) -> BaseException:
    """The error in a form that survives the network, with the traceback that would be lost."""
    where = "".join(traceback.format_tb(error.__traceback__))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(describe(error))
    error.add_note(f"Raised on a Dask worker:\n{where}")
    return error


def describe(error: BaseException) -> str:
    """An exception's class and message, even if its `__str__` is broken."""
    try:
        message = str(error)
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
