"""Supervised workloads in metajax, with episode sampling and the commands' JAX configuration."""

import functools
from pathlib import Path

import jax
import numpy as np

import metajax
from benchmarks.workloads import Workload
from metajax import outer_loop, parallel, trees
from metajax.cli.process import configure_cpu_devices
from metajax.data.sinusoid import sinusoids
from metajax.registry.builders import build_learner, build_optimizer
from metajax.registry.config import Config
from metajax.train_state import repeat_step
from metajax.types import PyTree, Sampler


def _make_random_image_sampler(workload: Workload) -> Sampler:
    class_count, class_size = 64, 20
    shape = (class_count * class_size, *workload.input_shape)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    classes = metajax.Classes.from_arrays(images, np.arange(len(images)) % class_count)
    return metajax.episodes(
        classes, ways=workload.ways, shots=workload.shots, queries=workload.queries
    )


def _choose_repeat_count(workload: Workload) -> int:
    """Returns the number of steps per compiled call, as in the training commands."""
    if workload.is_evaluation:
        return 1
    if not workload.has_images:
        return 250
    image_count = workload.task_count * workload.ways * (workload.shots + workload.queries)
    pixel_count = image_count * np.prod(workload.input_shape) * workload.inner_steps
    return 10 if pixel_count < 3e5 else 5


class Contender:
    """The compiled outer step or evaluator of a supervised workload."""

    def __init__(self, name: str, workload: Workload, reference_path: Path) -> None:
        self.workload, self.reference_path = workload, reference_path
        configure_cpu_devices(None if workload.has_images else 1)
        config = Config().replace(
            algo=workload.algo,
            network=workload.network,
            filters=workload.filters,
            ways=workload.ways,
            train_ways=workload.ways,
            inner_steps=workload.inner_steps,
            eval_inner_steps=workload.inner_steps,
            inner_lr=workload.inner_lr,
            inner_optimizer="adam" if workload.algo == "reptile" else "sgd",
            head_init="glorot",
            schedule="constant",
            dtype="bfloat16" if name.endswith("bfloat16") else "float32",
        )
        class_count = workload.ways if workload.has_images else None
        self.learner = build_learner(config, workload.input_shape, class_count)
        optimizer = build_optimizer(config)
        self.sampler = outer_loop.replicate_sampler(
            _make_random_image_sampler(workload)
            if workload.has_images
            else sinusoids(workload.shots, workload.queries)
        )
        self.initial_state = self.train_state = metajax.init(self.learner, self.sampler, optimizer)
        run_step = metajax.meta_step(
            self.learner, self.sampler, optimizer, meta_batch=workload.task_count
        )
        self.repeat_count = _choose_repeat_count(workload)
        self.run_steps = repeat_step(run_step, self.repeat_count, final_step=2**30)
        if workload.is_evaluation:
            self.evaluator = metajax.make_evaluator(
                self.learner,
                self.sampler,
                episodes=workload.task_count,
                transductive=True,
                curve=False,
                metric=metajax.cross_entropy,
            )

    def _compute_episode_losses(self) -> np.ndarray:
        return self.evaluator(self.initial_state.params, self.initial_state.state).values[:, 0]

    def run_workload(self) -> None:
        """Runs the evaluation or `repeat_count` outer steps, and blocks until they finish."""
        if self.workload.is_evaluation:
            self._compute_episode_losses()
        else:
            self.train_state, _ = jax.block_until_ready(self.run_steps(self.train_state))

    def _compute_reference(self) -> dict[str, PyTree]:
        """Computes the first step's parameters, tasks and expected result, keyed by pytree path."""
        task_count, root_key = self.workload.task_count, jax.random.key(0)
        if self.workload.is_evaluation:
            keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(root_key, index)))(
                np.arange(task_count)
            )
            expected = {"losses": self._compute_episode_losses()}
        else:
            keys = jax.random.split(self.initial_state.key, (task_count, 2))
            chunk_size = parallel.choose_chunk_size(outer_loop.trace_example_task(self.sampler))
            compute_gradient = functools.partial(
                outer_loop.compute_meta_gradient,
                self.learner,
                meta_batch=task_count,
                chunk=chunk_size,
            )
            expected = jax.jit(compute_gradient)(self.sampler, self.initial_state)[0]
        tasks = jax.jit(lambda sampler, keys: jax.vmap(sampler)(keys))(self.sampler, keys[:, 0])
        reference = {"params": self.initial_state.params, "expected": expected, "tasks": tasks}
        return {
            trees.format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(reference)
        }

    def write_reference(self) -> None:
        """Writes the inputs and the expected result of the first step to `reference_path`."""
        np.savez(self.reference_path, **self._compute_reference())

    def compute_relative_error(self) -> float:
        """Computes the relative L2 error of the first step's result against the reference."""
        expected, actual = (
            np.concatenate(
                [np.ravel(arrays[path]) for path in arrays if path.startswith("expected/")]
            )
            for arrays in (np.load(self.reference_path), self._compute_reference())
        )
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
