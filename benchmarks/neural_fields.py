"""Meta-learned initialisations of a SIREN and a PINN, beside baselines with tuned inner rules.

Run `python -m benchmarks.neural_fields siren`, which needs CIFAR-FS, or `... pinn`.
"""

import argparse
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import metajax
from metajax.data import cifar_fs
from metajax.inner_loop import InnerOptimizer
from metajax.network_losses import BoundModel
from metajax.runs.job import Model
from metajax.types import Batch, Key, Learner, Loss, Sampler, Task

_FREQUENCY = 30.0  # The SIREN paper's: https://arxiv.org/abs/2006.09661
_PIXELS = np.stack(np.meshgrid(*[np.linspace(-1, 1, 32)] * 2, indexing="ij"), -1).reshape(-1, 2)
_PINN_STEPS = 5
_SIREN_OUTER_STEPS, _PINN_OUTER_STEPS = 3000, 1000


class Siren(nn.Module):
    """Maps `(pixels, 2)` coordinates to `(pixels, 3)` colours."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        first_init = nn.initializers.variance_scaling(1 / 6, "fan_in", "uniform")
        hidden_init = nn.initializers.variance_scaling(2 / _FREQUENCY**2, "fan_in", "uniform")
        for init in (first_init, hidden_init, hidden_init):
            x = jnp.sin(_FREQUENCY * nn.Dense(128, kernel_init=init)(x))
        return nn.Dense(3, kernel_init=hidden_init)(x) + 0.5


def _sample_image_task(images: jax.Array, key: Key) -> Task:
    image = images[jax.random.randint(key, (), 0, len(images))]
    batch = Batch(jnp.asarray(_PIXELS), image.reshape(-1, 3) / 255)
    return Task(batch, batch)


def psnr(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns an image's peak signal-to-noise ratio in dB. The name labels the score."""
    return -10 * jnp.log10(jnp.mean((outputs - targets) ** 2))


def _sample_equation_task(key: Key) -> Task:
    """Samples `u - diffusivity * u'' = source` on [0, 1] with `u(0) = u(1) = 0`."""
    task_key, point_key = jax.random.split(key)
    first, second, diffusivity = jax.random.uniform(
        task_key, (3,), minval=jnp.array([0.5, -1, 0.01]), maxval=jnp.array([1.5, 1, 0.05])
    )

    def make_batch(x: jax.Array) -> Batch:
        modes = first * jnp.sin(jnp.pi * x), second * jnp.sin(2 * jnp.pi * x)
        source = sum((1 + diffusivity * (k * jnp.pi) ** 2) * u for k, u in enumerate(modes, 1))
        return Batch(x, {"source": source, "diffusivity": diffusivity, "solution": sum(modes)})

    return Task(*map(make_batch, jax.random.uniform(point_key, (2, 32, 1))))


@metajax.network_loss
def _compute_physics_loss(model: BoundModel, batch: Batch) -> jax.Array:
    def differentiate(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

    curvature = differentiate(differentiate(model))(batch.inputs)
    diffusion = batch.targets["diffusivity"] * curvature
    residual = model(batch.inputs) - diffusion - batch.targets["source"]
    return residual**2 + jnp.mean(model(jnp.array([[0.0], [1.0]])) ** 2)


def solution_error(outputs: jax.Array, targets: dict[str, jax.Array]) -> jax.Array:
    """Returns the squared error against the exact solution. The name labels the score."""
    return (outputs - targets["solution"]) ** 2


def _choose_inner_rule(compute_error: Callable[[InnerOptimizer], float]) -> InnerOptimizer:
    """Returns the SGD or Adam rule with the lowest error, from rates that bracket the optimum."""
    rules = {f"SGD {rate}": rate for rate in (0.005, 0.01, 0.02, 0.1, 0.3)}
    rules |= {f"Adam {rate}": optax.adam(rate) for rate in (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)}
    errors = {name: compute_error(rule) for name, rule in rules.items()}
    best_name = min(errors, key=errors.__getitem__)
    print(f"Validation errors: {errors}. The baseline uses {best_name}.")
    return rules[best_name]


def _make_adam(rate: float, steps: int) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(rate, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


def _train(
    learner: Learner,
    sampler: Sampler,
    optimizer: optax.GradientTransformation,
    steps: int,
    meta_batch: int,
) -> Model:
    start_time = time.perf_counter()
    trained = metajax.train(
        learner, sampler, optimizer, steps=steps, meta_batch=meta_batch, progress=False
    )
    print(f"Trained {steps} steps in {time.perf_counter() - start_time:.0f} s.")
    return Model(trained.params, trained.state)


def _validate(learner: Learner, model: Model, sampler: Sampler, metric: Loss, sign: int) -> float:
    scores = metajax.evaluate(learner, *model, sampler, episodes=32, metric=metric, curve=False)
    return np.inf if scores.diverged_count else round(sign * scores.mean, 4)


def run_siren(split: str) -> None:
    """Prints the PSNR of MAML's SIREN after 3 steps, and of a random one after 30."""
    samplers = {
        name: jax.tree_util.Partial(_sample_image_task, classes.packed().examples)
        for name, classes in cifar_fs.load().items()
    }
    network = metajax.lift(Siren())
    learner = metajax.maml(
        network,
        loss=lambda outputs, targets: -psnr(outputs, targets),
        inner_loss=optax.squared_error,
        inner_lr=0.1,
        inner_steps=3,
    )
    # The first layer's weights are 70 times the others', so each step is relative to its layer.
    optimizer = optax.chain(
        _make_adam(0.02, _SIREN_OUTER_STEPS), optax.scale_by_param_block_rms(0.01)
    )
    model = _train(learner, samplers["train"], optimizer, _SIREN_OUTER_STEPS, 1)
    print("MAML:", metajax.evaluate(learner, *model, samplers[split], episodes=200, metric=psnr))

    def build_baseline(rule: InnerOptimizer) -> Learner:
        return metajax.maml(network, inner_lr=rule, inner_steps=30)

    model = Model(*metajax.init(learner, samplers["train"], optimizer)[:2])
    rule = _choose_inner_rule(
        lambda x: _validate(build_baseline(x), model, samplers["val"], psnr, -1)
    )
    scores = metajax.evaluate(
        build_baseline(rule), *model, samplers[split], episodes=200, metric=psnr
    )
    print("Random:", scores)


def run_pinn(split: str) -> None:
    """Prints the error of MAML's PINN and of a jointly trained one, after equal steps."""
    network = metajax.lift(
        nn.Sequential(
            [lambda x: 6 * x - 3, nn.Dense(32), jnp.tanh, nn.Dense(32), jnp.tanh, nn.Dense(1)]
        )
    )
    samplers = {
        "val": lambda key: _sample_equation_task(jax.random.fold_in(key, 1)),
        "test": _sample_equation_task,
    }

    def build_baseline(rule: InnerOptimizer) -> Learner:
        return metajax.pretrain(
            network, loss=_compute_physics_loss, inner_lr=rule, eval_inner_steps=_PINN_STEPS
        )

    optimizer = _make_adam(3e-3, _PINN_OUTER_STEPS)
    maml = metajax.maml(network, loss=_compute_physics_loss, inner_lr=0.01, inner_steps=_PINN_STEPS)
    maml_model = _train(maml, _sample_equation_task, optimizer, _PINN_OUTER_STEPS, 8)
    model = _train(build_baseline(0.0), _sample_equation_task, optimizer, _PINN_OUTER_STEPS, 8)
    rule = _choose_inner_rule(
        lambda x: _validate(build_baseline(x), model, samplers["val"], solution_error, 1)
    )
    for name, learner, weights in (
        ("MAML", maml, maml_model),
        ("Joint", build_baseline(rule), model),
    ):
        scores = metajax.evaluate(learner, *weights, samplers[split], metric=solution_error)
        exclusions = scores.describe_exclusions()
        print(f"{name}: squared error {scores.mean:.5f} ± {scores.ci95:.5f}{exclusions}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=("siren", "pinn"))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    arguments = parser.parse_args()
    run_problem = {"siren": run_siren, "pinn": run_pinn}[arguments.problem]
    run_problem(arguments.split)
