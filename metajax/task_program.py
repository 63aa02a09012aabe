"""Compiling a program over many tasks, with a chunk size that fits the device's memory."""

import math
from collections.abc import Callable

import jax

from metajax import examples, parallel, placement
from metajax.types import InputError, PyTree, Task

_GIB = 2**30
_SUGGESTED_MEMORY_FRACTION = 0.75  # Memory is only roughly proportional to a task's size.
_TARGET_BUDGET_FRACTION = 0.9  # Part of a program's memory does not shrink with its chunk.
_ASSUMED_MEMORY_FRACTION = 8  # For a program that the compiler rejects without giving its size.


def _reduce_size(size: int, memory_fraction: float) -> int:
    """Returns the largest power of two that should fit the budget, and at least 1.

    With so few candidates, a small change of the compiler's figures rarely changes the choice.
    """
    return 2 ** max(0, math.floor(math.log2(size * _TARGET_BUDGET_FRACTION / memory_fraction)))


def _describe_smaller_task(task: Task | None, scale: float) -> str:
    """Describes tasks that require `scale` times the memory of `task`."""
    if task is None:
        return f"About {100 * scale:.2g}% of these tasks, rollouts or time steps would fit."
    count = sum(examples.count_examples(batch) for batch in task)
    options = [f"about {int(count * scale):,} examples (shots and queries) instead of {count:,}"]
    for images in examples.list_example_arrays(task.support.inputs)[:1]:
        if images.ndim == 4:
            side = images.shape[1]
            options += [f"an image size of about {int(side * scale**0.5)} instead of {side}"]
    return f"A task would fit with {', or '.join(options)}. A smaller network needs less too."


class TaskProgram:
    """`jax.jit` of `function(chunk_size, *args)`, which maps over `task_count` tasks.

    Each call moves its arguments to the program's devices. The first call compiles for the default
    chunk size, and compiles again only if that program exceeds the memory budget. A call that is
    being traced belongs to another program, so it takes the current chunk size unchecked.

    Args:
        chunk: the user's chunk size, which is never reduced.
        task: the shapes of one supervised task, which give the default chunk size.
        uses_all_devices: include the devices without a task, so that the results are on all.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        task_count: int,
        chunk: int | None,
        task: Task | None = None,
        *,
        uses_all_devices: bool = False,
    ) -> None:
        parallel.check_task_count(task_count)
        self._function = jax.jit(function, static_argnums=0)
        self._task_count, self._task = task_count, task
        self._is_chunk_fixed, self._is_fitted = bool(chunk), False
        self.device_count = (
            jax.device_count() if uses_all_devices else placement.count_busy_devices(task_count)
        )
        self._chunk_size = chunk or (
            parallel.choose_chunk_size(task) if task else math.ceil(task_count / self.device_count)
        )

    def place_arguments(self, args: PyTree) -> PyTree:
        """Returns `args` on the program's devices."""
        with placement.use_devices(self.device_count):
            return placement.place_arrays(args)

    def _compile(self, args: PyTree) -> jax.stages.Compiled:
        """Compiles for the current chunk size. JAX caches the result for the call that follows."""
        return self._function.lower(self._chunk_size, *placement.place_arrays(args)).compile()

    def compute_memory_fraction(self, *args: PyTree) -> float:
        """Returns the memory of a call with the current chunk size, relative to the budget."""
        with placement.use_devices(self.device_count):
            try:
                return parallel.compute_memory_fraction(self._compile(args))
            except jax.errors.JaxRuntimeError as error:  # Accelerators' compilers check memory too.
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                return _ASSUMED_MEMORY_FRACTION

    def __call__(self, *args: PyTree) -> PyTree:
        """Returns `function(chunk_size, *args)`."""
        return self.run_placed(self.place_arguments(args))

    def run_placed(self, args: PyTree) -> PyTree:
        """Calls the program with a result of `place_arguments`."""
        with placement.use_devices(self.device_count):
            if not (self._is_fitted or placement.is_tracing()):
                self._fit_memory(args)
                self._is_fitted = True
            return self._function(self._chunk_size, *args)

    def _fit_memory(self, args: PyTree) -> None:
        while (memory_fraction := self.compute_memory_fraction(*args)) > 1:
            size = parallel.count_chunk_tasks(self._task_count, self._chunk_size)
            if size == 1 or self._is_chunk_fixed:
                return self._check_memory(self._compile(args), size)
            self._chunk_size = _reduce_size(size, memory_fraction)

    def _check_memory(self, program: jax.stages.Compiled, chunk_size: int) -> None:
        """Raises `InputError`, with sizes that would fit, if `program` exceeds the whole memory."""
        allocated_bytes = parallel.count_allocated_bytes(program)
        argument_bytes = getattr(program.memory_analysis(), "argument_size_in_bytes", 0)
        memory_bytes = min(
            parallel.get_device_memory(), parallel.get_free_address_space() + argument_bytes
        )
        if argument_bytes + allocated_bytes <= memory_bytes:
            return
        scale = _SUGGESTED_MEMORY_FRACTION * max(0, memory_bytes - argument_bytes) / allocated_bytes
        if chunk_size > 1:
            advice = f"Omit chunk={self._chunk_size}, so that it is chosen to fit."
        else:
            advice = _describe_smaller_task(self._task, scale)
            if device_count := int(parallel.count_sharing_devices() * scale):
                advice += f" Or compute fewer tasks at once: JAX_NUM_CPU_DEVICES={device_count}."
        required_bytes = argument_bytes + allocated_bytes
        raise InputError(
            f"Expected the compiled program to fit in {memory_bytes / _GIB:,.1f} GiB of memory; it "
            f"requires {required_bytes / _GIB:,.1f} GiB with chunk={chunk_size}. {advice}"
        )
