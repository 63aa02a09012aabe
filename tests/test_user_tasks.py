"""A user's own samplers and arrays: purity, current values, conversions and invalid rows."""

import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, InputError, Task, rl
from metajax.learners.reptile import join_support
from metajax.models import MLP
from tests.support import assert_trees_close, assert_trees_equal

pytestmark = pytest.mark.core
KEY = jax.random.key(0)
SCALING_NETWORK = metajax.lift(lambda scale, inputs: scale * inputs, np.float32(1))
ZERO_STEP_LEARNER = metajax.maml(SCALING_NETWORK, inner_steps=0)
ZERO_STEP_MODEL = {"body": np.float32(1), "head": {}}, {"body": {}}


def make_task(target, query_mask=None):
    batch = Batch(jnp.zeros(2), jnp.zeros(2) + target)
    return Task(batch, batch._replace(mask=query_mask))


def train_learner(learner, sampler, steps, **options):
    return metajax.train(learner, sampler, optax.sgd(0.1), steps=steps, progress=False, **options)


def list_impure_samplers():
    rng, python_rng, counter = np.random.default_rng(0), random.Random(0), itertools.count()
    generator = (make_task(float(i)) for i in itertools.count())
    return [
        lambda key: next(generator),
        lambda key: make_task(rng.normal(size=2) + jax.random.normal(key)),
        lambda key: make_task(python_rng.choice([-1.0, 1.0])),
        lambda key: make_task(jax.random.normal(jax.random.key(next(counter)))),
        lambda key: make_task(jax.random.normal(key, (99,))[next(counter)]),
        lambda key: make_task(jax.lax.map(lambda x: x + rng.normal(), jnp.zeros(2))),
        lambda key: make_task(python_rng.choice([jnp.sin, jnp.cos])(jax.random.normal(key))),
    ]


@pytest.mark.parametrize("index", range(7))
def test_impure_sampler_is_rejected(index):
    sampler, message = list_impure_samplers()[index], r"same key.*jax\.random"
    with pytest.raises(InputError, match=message):
        train_learner(ZERO_STEP_LEARNER, sampler, 1)
    with pytest.raises(InputError, match=message):
        metajax.evaluate(ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, sampler)


def test_sampler_that_concretizes_key_raises_descriptive_error():
    sampler = lambda key: make_task(np.random.default_rng(int(jax.random.bits(key))).normal())
    with pytest.raises(InputError, match=r"traced array.*jax\.random"):
        train_learner(ZERO_STEP_LEARNER, sampler, 1)


def test_sampler_that_recreates_equal_constants_is_accepted():
    sampler = lambda key: make_task(np.random.default_rng(0).integers(3, 4, 2) * np.float32(1))
    assert metajax.evaluate(ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, sampler, episodes=2).mean == 9


@dataclasses.dataclass
class MutableTarget:
    target: float = 1.0

    def __call__(self, key):
        return make_task(self.target)

    def compute_error(self, outputs, targets):
        return self.target * abs(outputs - targets)


@pytest.mark.slow
def test_each_call_uses_current_closure_values(tmp_path):
    mutable = MutableTarget()
    for mutable.target in (1.0, 10.0):
        for metric in (None, mutable.compute_error):
            scores = metajax.evaluate(
                ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, mutable, episodes=2, metric=metric
            )
            assert scores.mean == mutable.target**2
        options = {"name": "fixed", "test": mutable, "steps": 1, "episodes": 2}
        outcome = metajax.experiment(
            tmp_path / str(mutable.target), ZERO_STEP_LEARNER, mutable, optax.sgd(0.1), **options
        )
        assert outcome.result["mse"] == [mutable.target**2]


def test_evaluator_is_not_retraced_for_new_parameters():
    calls, batch = [], Batch(jnp.ones(2), jnp.zeros(2))
    learner = ZERO_STEP_LEARNER._replace(
        predict=lambda *args: calls.append(1) or ZERO_STEP_LEARNER.predict(*args)
    )
    evaluator = metajax.make_evaluator(learner, lambda key: Task(batch, batch), episodes=2)
    for scale in np.float32([2, 3]):
        calls.clear()
        assert evaluator({"body": scale, "head": {}}, {"body": {}}).mean == scale**2
    assert not calls


def test_rl_evaluation_covers_all_inner_steps_and_uses_current_closure_values():
    mutable, rng = MutableTarget(), np.random.default_rng(0)
    step_environment = lambda key, task, state, action: (state, state, mutable.target, False)
    env = rl.Environment(
        lambda key: 0.0, lambda key, task: (jnp.zeros(1),) * 2, step_environment, horizon=2
    )
    agent = rl.Agent(env, rl.gaussian_policy(1, (2,)), inner_steps=6, rollouts=2)
    params = agent.policy.init(KEY, jnp.zeros(1))
    for mutable.target in (1.0, 10.0):
        assert rl.evaluate(agent, params, tasks=2).curve == [2 * mutable.target] * 7
    impure_agent = dataclasses.replace(
        agent, env=env._replace(sample_task=lambda key: rng.normal())
    )
    with pytest.raises(InputError, match="sample_task"):
        rl.train(impure_agent, rl.TRPO(), steps=1)


def test_inductive_evaluation_rejects_dependence_between_queries(tmp_path):
    learner = metajax.maml(metajax.lift(lambda w, x: w * (x - x.mean(0)), np.float32(1)))
    sampler = lambda key: Task(*[Batch(*jax.random.normal(key, (2, 4)))] * 2)
    with pytest.raises(InputError, match="depends on the other queries"):
        metajax.experiment(
            tmp_path, learner, sampler, optax.sgd(0.1), name="x", test=sampler, steps=1
        )
    assert not list(tmp_path.iterdir())
    assert (
        metajax.evaluate(learner, *ZERO_STEP_MODEL, sampler, episodes=2, transductive=True).mean > 0
    )


@pytest.mark.parametrize("shape", [(6,), (3, 2), (3, 2, 1)])
@pytest.mark.parametrize(
    "build_learner", [metajax.protonet, lambda *args: join_support(metajax.maml(*args))]
)
def test_predictions_are_invariant_to_uint8_inputs_order_and_padding(build_learner, shape):
    rng = np.random.default_rng(len(shape))
    examples, labels = rng.integers(256, size=(12, *shape), dtype=np.uint8), np.arange(12) % 3
    task = metajax.classification_tasks(examples, labels, ways=3, shots=2, queries=2)(KEY)
    scale = 1 if len(shape) == 1 else 255  # Table columns keep their values.
    raw_support, raw_queries = (np.round(scale * batch.inputs).astype(np.uint8) for batch in task)
    assert {row.tobytes() for row in (*raw_support, *raw_queries)} == {
        x.tobytes() for x in examples
    }
    learner = build_learner(metajax.lift(MLP((8,))), 3)
    model = learner.init(KEY, task)

    @jax.jit
    def predict_both_modes(support, inputs):
        adapted = learner.adapt(*model, KEY, support)
        return learner.predict(adapted, inputs), learner.transduce(adapted, inputs, None)

    expected, permutation = predict_both_modes(task.support, task.query.inputs), rng.permutation(6)
    padded = Batch(
        np.concatenate([raw_support, examples[:2]]),
        np.pad(task.support.targets, (0, 2), constant_values=9),
        np.arange(8) < 6,
    )
    for support, inputs in [(padded, task.query.inputs), (task.support, raw_queries)]:
        assert_trees_close(
            predict_both_modes(support, inputs[permutation]),
            tuple(x[permutation] for x in expected),
            1e-3,
        )


def test_network_trained_on_uint8_receives_uint8_at_inference():
    learner = metajax.maml(metajax.lift(lambda w, x: w * x.sum((1, 2)) / 255, np.float32(1)))
    batch = Batch(np.full((2, 1, 1), 51, np.uint8), np.full(2, 0.2, "f"))
    trained = train_learner(learner, lambda key: Task(batch, batch), 1)
    adapted = learner.adapt(trained.params, trained.state, KEY, batch)
    assert_trees_close(learner.predict(adapted, batch.inputs), batch.targets)


def test_regression_tasks_preserve_uint8_column_values():
    ages = np.uint8([[20], [200]])
    task = metajax.regression_tasks(ages, ages[:, 0], [0, 0], shots=1, queries=1)(KEY)
    assert_trees_equal(task.support.inputs[:, 0], task.support.targets)


def test_values_not_representable_in_32_bits_are_rejected():
    timestamps, groups = 1_700_000_000_000 + 1000 * np.arange(4)[:, None], np.zeros(4)
    batch, options = Batch(timestamps, np.zeros(4, "f")), {"shots": 1, "queries": 1}
    for invalid_call in [
        lambda: metajax.regression_tasks(timestamps, groups, groups, **options),
        lambda: metajax.regression_tasks(timestamps.astype(float), groups, groups, **options),
        lambda: metajax.regression_tasks(groups, timestamps, groups, **options),
        lambda: metajax.Classes.from_arrays(1e40 * np.ones((4, 1)), groups),
        lambda: train_learner(ZERO_STEP_LEARNER, lambda key: Task(batch, batch), 1),
        lambda: ZERO_STEP_LEARNER.adapt(*ZERO_STEP_MODEL, KEY, batch),
        lambda: metajax.adapt(lambda w, x: w * x.sum(), 1.0, timestamps),
    ]:
        with pytest.raises(InputError, match="Subtract an offset"):
            invalid_call()


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ([[0], [np.nan], [np.inf]], [0, 1, 1], r"Row 1 of the inputs .* \[2\]"),
        ([[0], [1], [2]], [0, 1, np.nan], "Row 2 of the labels"),
        ([[0], [1], [2]], ["a", np.nan, "b"], "Row 1 of the labels"),
        ([[0], [1], [2]], np.array(["a", "b", None]), "Row 2 of the labels"),
    ],
)
def test_invalid_rows_are_reported_by_index_before_training(inputs, labels, message):
    with pytest.raises(InputError, match=message):
        metajax.Classes.from_arrays(inputs, labels)


@pytest.mark.slow
def test_dropped_steps_are_counted_and_stop_training_above_limit(caplog):
    def sample_task(key):
        return make_task(jnp.where(jax.random.uniform(key) < 0.05, jnp.nan, 1.0))

    trained = train_learner(ZERO_STEP_LEARNER, sample_task, 100, meta_batch=1)
    get_task_keys = jax.vmap(
        lambda step: jax.random.split(trained._replace(step=step).key, (1, 2))[0, 0]
    )
    tasks = jax.vmap(sample_task)(get_task_keys(np.arange(100)))
    expected_count = int(np.isnan(tasks.query.targets[:, 0]).sum())
    assert trained.dropped_steps == expected_count > 0
    assert f"{expected_count} of 100 steps were dropped" in caplog.text
    with pytest.raises(
        metajax.DivergedError, match=r"rows \[0, 1\] of the support targets are NaN"
    ):
        train_learner(ZERO_STEP_LEARNER, sample_task, 500, meta_batch=16)


def test_score_summary_counts_empty_and_diverged_episodes():
    def sample_task(key):
        uniform_value = jax.random.uniform(key)
        return make_task(
            jnp.where(uniform_value > 0.9, 1e30, 2.0), jnp.full(2, uniform_value > 0.2)
        )

    keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(KEY, i))[0])(np.arange(100))
    uniform_values = jax.vmap(jax.random.uniform)(keys)
    empty_count = int((uniform_values <= 0.2).sum())
    diverged_count = int((uniform_values > 0.9).sum())
    scores = metajax.evaluate(ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, sample_task, episodes=100)
    assert str(scores) == (
        f"mse 4.000 ± 0.000 ({100 - empty_count - diverged_count} episodes, inductive; "
        f"{diverged_count} more diverged; {empty_count} more had no queries)"
    )


def test_tasks_without_queries_are_rejected_except_by_reptile():
    sampler = metajax.regression_tasks(np.ones(2), np.ones(2), [0, 0], shots=2, queries=0)
    for invalid_call in [
        lambda: train_learner(ZERO_STEP_LEARNER, sampler, 1),
        lambda: metajax.evaluate(ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, sampler),
        lambda: metajax.evaluate(
            ZERO_STEP_LEARNER, *ZERO_STEP_MODEL, lambda key: make_task(1, jnp.zeros(2, bool))
        ),
    ]:
        with pytest.raises(InputError, match="no queries"):
            invalid_call()
    assert train_learner(metajax.reptile(SCALING_NETWORK), sampler, 1).dropped_steps == 0
