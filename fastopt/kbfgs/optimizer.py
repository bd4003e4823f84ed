"""K-BFGS and K-BFGS(L) for dense layers, on plain arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._intake import Call, is_array
from fastopt._state.fields import SavedFields
from fastopt.first_order.optimizer import Schedule, checked_schedule, saved_schedule, value_at
from fastopt.kbfgs.engine import Engine
from fastopt.kbfgs.layer import LayerWeights
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.settings import checked_rates
from fastopt.kbfgs.state import UpdateCounts
from fastopt.kbfgs.step import KBFGSStep, WarmStart
from fastopt_kernels.arrays import Array

Evaluate = Callable[[], tuple[Any, Sequence[Sequence[Any]]]]


class KBFGS:
    """Train dense layers with the Kronecker-factored BFGS of Goldfarb, Ren and Bahamou (2020).

    For a batch of B rows, let h be a layer's inputs, a = h Wᵀ its pre-activations, and δ = B ∂f/∂a
    for the batch-mean loss f, so that each row of δ is the gradient of that example's own loss.
    ⟨·⟩ is the mean over rows, and ⁺ marks a second pass over the batch at the new weights::

        M ← 0.9 M + 0.1 (δᵀh / B + weight_decay · W)
        A ← 0.9 A + 0.1 hᵀh / B
        W ← W − lr · H_g M H_a
        s̄ ← 0.9 s̄ + 0.1 (⟨a⟩ − ⟨a⁺⟩),  ȳ ← 0.9 ȳ + 0.1 (⟨δ⟩ − ⟨δ⁺⟩)
        H_g ← BFGS(H_g, double_damping(s̄, ȳ, H_g, mu2=√damping))
        H_a ← BFGS(H_a, s, (A + √damping I) s),  where s = H_a ⟨h⟩

    H_g starts as I, and H_a as the inverse of A + √damping I.

    Args:
        weights: For each layer, a matrix W of shape (outputs, inputs), or a pair (W, bias). They
            are written in place, and an entry that you replace in the list is followed. A bias
            may instead be W's last column, if h ends in ones.
        lr: The learning rate, or a function of the step, which counts from 1.
        damping: In (0, 1]. The larger it is, the smaller the factors stay.
        weight_decay: The L2 penalty, on biases too.
        memory: Keep H_g as this many L-BFGS pairs, which is K-BFGS(L). The paper keeps 100.
        input_memory: Likewise for H_a, which then starts as I.
        full_batch: Every step sees all the data: s̄ and ȳ are not averaged, and A starts at 0.
        dtype: That of the state; by default the weights'. In float32, a dense factor skips
            pairs that would take its condition number beyond about 1e6.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(50, 2))
        >>> target = x @ [[3.0], [-2.0]] + 1
        >>> W, b = np.zeros((1, 2)), np.zeros(1)
        >>> def evaluate():
        ...     a = x @ W.T + b
        ...     return np.mean((a - target) ** 2) / 2, [(x, a, a - target)]
        >>> optimizer = fastopt.KBFGS([(W, b)], lr=0.3)
        >>> for _ in range(200):
        ...     loss = optimizer.step(evaluate)
        >>> W.round(2), b.round(2)
        (array([[ 3., -2.]]), array([1.]))
    """

    def __init__(
        self,
        weights: Iterable[Any],
        *,
        lr: Schedule,
        damping: float = 0.3,
        weight_decay: float = 1e-5,
        memory: int | None = None,
        input_memory: int | None = None,
        full_batch: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.lr = lr
        self._rates = checked_rates(0.0, damping, weight_decay)  # Each step fills in its own lr.
        self._weights = _kept(weights)
        layers = _layer_weights(self._weights)
        self._engine = Engine(layers, memory, input_memory, full_batch, dtype)

    @property
    def lr(self) -> Schedule:
        """A number, or a function of the step, counted from 1. It may be set between steps."""
        return self._lr

    @lr.setter
    def lr(self, lr: Schedule) -> None:
        self._lr = checked_schedule("lr", lr)

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._engine.steps

    @property
    def counts(self) -> list[UpdateCounts]:
        """For each layer, its steps and how many of their updates were skipped or damped."""
        return [layer.state.counts for layer in self._engine.layers]

    def __repr__(self) -> str:
        return f"<KBFGS layers={len(self._engine.layers)}, steps={self.steps}, lr={self._lr!r}>"

    def warm_start(self, batches: Iterable[Sequence[Any]]) -> None:
        """Start A as the mean of hᵀh over all rows of a forward pass through the data.

        Without this, the first step's batch serves instead.

        Args:
            batches: For each batch, a list of every layer's h. It is read once.
        """
        with self._engine.lock:
            self._follow_weights()
            with self._engine.call() as call, WarmStart(self._engine, call) as warm_start:
                passes = warm_start.passes()
                for batch in batches:
                    self._add_batch(batch, passes)
                warm_start.finish()

    def step(self, evaluate: Evaluate, *, generators: Iterable[Any] = ()) -> float:
        """Take one step. If it is refused, or a pass raises, weights and state are as they were.

        Args:
            evaluate: Runs forward and backward at the current weights, and returns
                `loss, [(h, a, delta), ...]`. It is called twice, and must use the same batch both
                times. It may reuse its buffers.
            generators: Random generators of your own that `evaluate` draws from, as for dropout.
                The second call repeats the first one's draws from these and from the global ones.

        Returns:
            The loss before the step.

        Raises:
            FloatingPointError: The loss, a gradient or the step is infinite or NaN.
        """
        _checks.function("evaluate", evaluate)
        with self._engine.lock:
            self._follow_weights()
            rates = self._rates._replace(lr=value_at("lr", self._lr, self.steps + 1))
            with (
                self._engine.call() as call,
                KBFGSStep(self._engine, call, rates, generators) as step,
            ):
                loss = self._run_pass(evaluate, step.first_pass())
                step.descend(loss)
                step.check(self._run_pass(evaluate, step.second_pass()))
                step.finish()
            return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, but not of the weights, for `save_state`."""
        with self._engine.lock:
            return {
                "kind": "KBFGS",
                "lr": None if callable(self._lr) else self._lr,
                "damping": self._rates.damping,
                "weight_decay": self._rates.weight_decay,
                **self._engine.state_dict(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that was saved with the same shapes, memories, mode and dtype.

        Its `lr`, `damping` and `weight_decay` replace this optimizer's, except for a function.
        """
        saved = SavedFields(state, "KBFGS")
        lr = saved_schedule("lr", saved, self._lr)
        rates = checked_rates(0.0, saved["damping"], saved["weight_decay"])
        with self._engine.lock, self._engine.loading(saved):
            self._lr, self._rates = lr, rates

    def _follow_weights(self) -> None:
        """Take the arrays that the caller's list holds now."""
        layers, weights = self._engine.layers, _layer_weights(self._weights)
        if len(weights) != len(layers):
            raise ValueError(
                f"weights has {len(weights)} layers, but had {len(layers)} when the optimizer was "
                "made; make a new optimizer"
            )
        for layer, own in zip(layers, weights, strict=True):
            layer.weights = own

    def _add_batch(self, batch: Sequence[Any], passes: Sequence[LayerPass]) -> None:
        inputs = _one_for_each_layer("a warm-start batch", batch, "h", len(passes))
        with self._engine.call() as call:  # A new one, as a call holds on to what it has read.
            for seen, h in zip(passes, inputs, strict=True):
                seen.add_inputs(_read_inputs(call, seen, h))

    def _run_pass(self, evaluate: Evaluate, passes: Sequence[LayerPass]) -> float:
        result = evaluate()
        self._follow_weights()
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("evaluate must return a pair: loss, [(h, a, delta), ...]")
        triples = _one_for_each_layer("evaluate", result[1], "(h, a, delta)", len(passes))
        with self._engine.call() as call:
            for seen, triple in zip(passes, triples, strict=True):
                h, a, delta = _read_triple(call, seen, triple)
                seen.add_inputs(h)
                seen.add_pre_activations(a)
                seen.add_deltas(delta)
                seen.derive_gradients(call, h, delta)
            call.refuse_overlaps()
        return _checks.loss_value(result[0])  # A number, as the next pass may reuse its buffer.


def _kept(weights: Any) -> Sequence[Any]:
    """The caller's own list, so that changes to it are seen, or else a list of its entries."""
    if is_array(weights) or isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        raise TypeError(
            f"weights must list a matrix or a pair (matrix, bias) for each layer; "
            f"got {type(weights).__name__}"
        )
    return weights if isinstance(weights, list) else list(weights)


def _layer_weights(weights: Sequence[Any]) -> list[LayerWeights]:
    layers = []
    for index, entry in enumerate(weights):
        name = f"weights[{index}]"
        if is_array(entry):
            arrays = {name: entry}
        elif isinstance(entry, (tuple, list)) and len(entry) == 2 and is_array(entry[0]):
            arrays = {f"{name}[{i}]": array for i, array in enumerate(entry) if array is not None}
        else:
            raise TypeError(
                f"{name} must be an array or a pair of arrays (matrix, bias); "
                f"got {type(entry).__name__}"
            )
        layers.append(LayerWeights(f"layer {index}", arrays, has_bias=len(arrays) == 2))
    if not layers:
        raise ValueError("weights is empty; it must list at least one layer")
    return layers


def _one_for_each_layer(source: str, entries: object, entry: str, n_layers: int) -> Sequence[Any]:
    needed = f"{source} must give a list of {entry}, one for each of {n_layers} layers"
    if not isinstance(entries, (tuple, list)):
        raise TypeError(f"{needed}; got {type(entries).__name__}")
    if len(entries) != n_layers:
        raise ValueError(f"{needed}; got {len(entries)}")
    return entries


def _read_inputs(call: Call, seen: LayerPass, value: object) -> Array:
    name, layer = f"h of {seen.name}", seen.layer
    h = call.read(name, value, dtype=seen.work.dtype)
    if h.ndim != 2 or not len(h) or h.shape[1] != layer.inputs:
        lacks_ones = h.shape[1:] == (layer.inputs - 1,) and not layer.weights.has_bias
        hint = "; if the matrix ends in a bias, h must end in ones" if lacks_ones else ""
        raise ValueError(
            f"{name} has shape {h.shape}; it must have shape (rows, {layer.inputs}), "
            f"with at least one row{hint}"
        )
    return h


def _read_triple(call: Call, seen: LayerPass, triple: object) -> list[Array]:
    if not isinstance(triple, (tuple, list)) or len(triple) != 3:
        raise TypeError(f"evaluate must give three arrays (h, a, delta) for {seen.name}")
    h = _read_inputs(call, seen, triple[0])
    a = call.read(f"a of {seen.name}", triple[1], shape=(len(h), seen.layer.outputs))
    return [h, a, call.read(f"delta of {seen.name}", triple[2], dtype=h.dtype, shape=a.shape)]
