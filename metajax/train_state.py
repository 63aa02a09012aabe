"""The state of meta-training, and the compilation of functions that create or advance it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from metajax import optimizers, placement, trees
from metajax.task_program import TaskProgram
from metajax.types import (
    JsonObject,
    Key,
    Metrics,
    ModelState,
    OptimizerState,
    Params,
    PyTree,
    Task,
)


class _TrainStateFields(NamedTuple):
    params: Params
    state: ModelState
    opt_state: OptimizerState
    seed: jax.Array
    step: jax.Array
    failures: jax.Array
    dropped_steps: jax.Array


def select_metrics(record: JsonObject) -> dict[str, float]:
    """Returns a log record without its step and timing."""
    return {name: x for name, x in record.items() if name not in ("step", "seconds_per_step")}


def _summarize_tree(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    value_count = sum(getattr(leaf, "size", 1) for leaf in leaves)
    return f"<{value_count:,} values in {len(leaves)} arrays>"


# Unlike a NamedTuple, its subclass can have attributes that are not part of the pytree.
class TrainState(_TrainStateFields):
    """The complete state of meta-training, from which the next outer step is deterministic.

    It is a named tuple and a pytree of the first seven attributes. `train` sets the other three,
    which a compiled step or `jax.tree.map` resets.

    Attributes:
        params: the meta-parameters.
        state: the model state, which has no gradient, such as running statistics.
        opt_state: the outer optimiser's state.
        seed: a uint32 scalar. With `step`, it determines every random draw.
        step: an int32 scalar: the number of outer steps taken.
        failures: an int32 scalar: the current number of consecutive steps dropped as not finite.
        dropped_steps: an int32 scalar: the total number of dropped steps.
        history: the log records of `train`, each a dict with "step" and the metrics.
        stop_reason: "interrupted", "diverged" or "failed" if `train` raised an exception.
        task_position: how far `train` has consumed an iterable of tasks. Replace it by an integer
            to make `train(resume_from=)` skip that many tasks of a new iterable.

    Examples:
        A step with a NaN loss is counted, and leaves the parameters unchanged:

        >>> import metajax
        >>> train_state = metajax.TrainState.create(params=1.0, state={}, opt_state=(), seed=0)
        >>> train_state = train_state.advance(2.0, {}, (), loss=0.5)
        >>> train_state = train_state.advance(3.0, {}, (), loss=float("nan"))
        >>> float(train_state.params), int(train_state.step), int(train_state.dropped_steps)
        (2.0, 2, 1)
    """

    history: tuple[JsonObject, ...] = ()
    stop_reason: str | None = None
    task_position: Any = None

    def _replace(self, **changes: Any) -> "TrainState":
        """Returns a copy with new values of any attributes."""
        names = "history", "stop_reason", "task_position"
        attributes = {name: changes.pop(name, getattr(self, name)) for name in names}
        train_state = super()._replace(**changes)
        vars(train_state).update(attributes)
        return train_state

    def __repr__(self) -> str:
        parts = [f"step={self.step}", f"params={_summarize_tree(self.params)}"]
        last_record = self.history[-1] if self.history else {}
        parts += [f"{name}={value:.4g}" for name, value in select_metrics(last_record).items()]
        parts += [f"stop_reason={self.stop_reason!r}"] if self.stop_reason else []
        return f"TrainState({', '.join(parts)})"

    @classmethod
    def create(
        cls, params: Params, state: ModelState, opt_state: OptimizerState, seed: jax.Array | int
    ) -> "TrainState":
        """Returns the state before the first step, with all counters at 0."""
        zero = jnp.zeros((), jnp.int32)
        # A weakly typed leaf would change type in the first step, and force a second compilation.
        params, state, opt_state = jax.tree.map(
            lambda x: (
                x if trees.is_frozen(x) or trees.is_key(x) else jnp.array(x, jnp.result_type(x))
            ),
            (params, state, opt_state),
            is_leaf=trees.is_frozen,
        )
        return cls(params, state, opt_state, jnp.asarray(seed, jnp.uint32), zero, zero, zero)

    @property
    def key(self) -> Key:
        """The current step's random key, from a stream that evaluation never uses."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(1), self.seed), self.step)

    def advance(
        self, params: Params, state: ModelState, opt_state: OptimizerState, loss: jax.Array | float
    ) -> "TrainState":
        """Returns the next state; drops the new values unless they and `loss` are finite."""
        new, old = trees.drop_frozen(((params, state, opt_state), tuple(self[:3])))
        is_finite = jnp.isfinite(loss) & trees.stays_finite(
            *((*values[:2], optimizers.list_accumulators(values[2])) for values in (new, old))
        )
        # Without the barrier, XLA compiles the whole condition into each leaf's selection.
        is_finite = jax.lax.optimization_barrier(is_finite)
        params, state, opt_state = optax.tree.where(is_finite, new, old)
        params = trees.restore_frozen(params, self.params)
        failures = jnp.where(is_finite, 0, self.failures + 1)
        dropped_steps = jnp.where(is_finite, self.dropped_steps, self.dropped_steps + 1)
        return TrainState(
            params, state, opt_state, self.seed, self.step + 1, failures, dropped_steps
        )


type StepFn = Callable[[TrainState], tuple[TrainState, Metrics]]


def _restore_frozen(train_state: TrainState, source: TrainState) -> TrainState:
    return TrainState(trees.restore_frozen(train_state.params, source.params), *train_state[1:])


def compile_step(run_step: Callable[..., tuple[TrainState, Metrics]]) -> Callable[..., Any]:
    """Compiles a step whose last argument is the state, without frozen parameters as outputs."""
    compiled_step = jax.jit(lambda *args: trees.drop_frozen(run_step(*args)))

    def run_compiled_step(*args: PyTree) -> tuple[TrainState, Metrics]:
        train_state, metrics = compiled_step(*args)
        return _restore_frozen(train_state, args[-1]), metrics

    return run_compiled_step


def compile_task_step(
    run_step: Callable[..., tuple[TrainState, Metrics]],
    meta_batch: int,
    chunk: int | None,
    task: Task | None = None,
    *,
    uses_all_devices: bool = False,
) -> Callable[..., tuple[TrainState, Metrics]]:
    """Like `compile_step`, but as a `TaskProgram` of `run_step(chunk_size, *args)`."""
    program = TaskProgram(
        lambda *args: trees.drop_frozen(run_step(*args)),
        meta_batch,
        chunk,
        task,
        uses_all_devices=uses_all_devices,
    )

    @placement.suspend_user_mesh
    def run_compiled_step(*args: PyTree) -> tuple[TrainState, Metrics]:
        args = program.place_arguments(args)
        train_state, metrics = program.run_placed(args)
        return _restore_frozen(train_state, args[-1]), metrics

    return run_compiled_step


def replicate_state(train_state: TrainState) -> TrainState:
    """Returns `train_state` on all devices, with the attributes that are not in its pytree."""
    return train_state._replace(**placement.place_arrays(train_state._asdict()))


def compile_init(create_state: Callable[..., TrainState], *args: PyTree) -> TrainState:
    """Returns `create_state(*args)` on all devices, and keeps pretrained arrays out of `jit`."""
    pretrained_arrays: list[jax.Array] = []

    def create_without_pretrained(*args: PyTree) -> TrainState:
        train_state, arrays = trees.remove_pretrained(create_state(*args))
        pretrained_arrays.extend(arrays)
        return train_state

    train_state = jax.jit(create_without_pretrained)(*args)
    if pretrained_arrays:  # As NumPy arrays, so that CPU devices share them.
        train_state = trees.insert_pretrained(train_state, map(np.asarray, pretrained_arrays))
    return placement.replicate_tree(train_state)


def run_repeatedly(
    repeat_count: int, step: StepFn, final_step: jax.Array | int, start: TrainState
) -> tuple[TrainState, Metrics]:
    """Takes at most `repeat_count` steps, up to `final_step`, in a loop that can be compiled.

    Metrics are averaged over the steps that were not dropped. One compiled call amortises the
    dispatch and the page faults of newly allocated buffers.
    """

    def accumulate_step(
        _: jax.Array, carry: tuple[TrainState, Metrics]
    ) -> tuple[TrainState, Metrics]:
        train_state, totals = carry
        train_state, metrics = trees.drop_frozen(step(_restore_frozen(train_state, start)))
        new_totals = optax.tree.add(totals, metrics)
        return train_state, optax.tree.where(train_state.failures > 0, totals, new_totals)

    step_count = jnp.minimum(repeat_count, final_step - start.step)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), jax.eval_shape(step, start)[1])
    carry = trees.drop_frozen(start), zeros
    end, totals = jax.lax.fori_loop(0, step_count, accumulate_step, carry)
    finite_count = step_count - (end.dropped_steps - start.dropped_steps)
    return end, jax.tree.map(lambda total: total / finite_count.astype(total.dtype), totals)


def repeat_step(step: StepFn, repeat_count: int, *, final_step: int) -> StepFn:
    """Returns a step that runs `step` `repeat_count` times in one call, up to step `final_step`."""
    return Partial(compile_step(functools.partial(run_repeatedly, repeat_count)), step, final_step)
