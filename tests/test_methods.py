"""Tests of each gradient-based method against its mathematical definition."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, Task
from metajax.data.sinusoid import sinusoids
from metajax.learners.gradient_based import (
    add_linear_head,
    make_batch_loss,
    make_step_decay_schedule,
)
from metajax.learners.reptile import _sample_minibatches, join_support
from metajax.losses import compute_default_loss
from metajax.models import MLP
from tests.support import (
    LEARNERS,
    WAYS,
    TinyNetwork,
    assert_trees_close,
    assert_trees_equal,
    cast_to_float64,
    compute_finite_differences,
    has_different_leaves,
    make_sampler,
)

KEY = jax.random.key(0)
NETWORK = metajax.lift(TinyNetwork())
RANDOM_HEAD_INIT = jax.nn.initializers.normal(0.3)


def make_problem(learner):
    """Returns a float64 task, initial parameters and state, and the objective as a function."""
    task = jax.jit(lambda sample: sample(KEY))(make_sampler(np.float64))
    params, state = cast_to_float64(jax.jit(learner.init)(KEY, task))
    return task, params, state, lambda params: learner.objective(params, state, KEY, task, 0)[0]


def make_unadapted_loss(state, batch):
    loss_fn = make_batch_loss(add_linear_head(NETWORK, WAYS), compute_default_loss)
    return lambda params: loss_fn(params, state, batch, None)[0]


@pytest.mark.core
@pytest.mark.parametrize(
    "learner_name", ["maml", "anil", "metasgd", "maml++", "protonet", "r2d2", "metaoptnet"]
)
def test_exact_meta_gradients_match_finite_differences(float64, learner_name):
    _, params, _, compute_objective = make_problem(LEARNERS[learner_name])
    assert_trees_close(
        jax.jit(jax.grad(compute_objective))(params),
        compute_finite_differences(compute_objective, params),
        1e-6,
    )


def test_fomaml_gradient_equals_query_gradient_at_adapted_params(float64):
    task, params, state, compute_objective = make_problem(LEARNERS["fomaml"])
    adapted_params = LEARNERS["fomaml"].adapt(params, state, KEY, task.support).params
    assert has_different_leaves(adapted_params, params)
    expected = jax.jit(jax.grad(make_unadapted_loss(state, task.query)))(adapted_params)
    assert_trees_close(jax.jit(jax.grad(compute_objective))(params), expected, 1e-10)


def test_one_step_reptile_on_one_batch_equals_sgd():
    learner = metajax.reptile(NETWORK, WAYS, inner_lr=0.3, inner_steps=1)
    task = make_sampler()(KEY)
    initial_state = metajax.init(learner, lambda key: task, optax.sgd(0.5))
    final_state = metajax.train(learner, lambda key: task, optax.sgd(0.5), steps=7, meta_batch=1)
    params = initial_state.params
    compute_gradient = jax.jit(jax.grad(make_unadapted_loss(initial_state.state, task.support)))
    for _ in range(7):
        params = jax.tree.map(
            lambda param, grad: param - 0.5 * 0.3 * grad, params, compute_gradient(params)
        )
    assert_trees_close(final_state.params, params)


@pytest.mark.slow
def test_reptile_adam_state_persists_and_affects_adaptation():
    learner = LEARNERS["reptile"]
    train_state = metajax.train(learner, make_sampler(), optax.sgd(0.5), steps=3, meta_batch=2)
    assert optax.tree.get(train_state.state, "count") == 3 * 5
    initial_state = metajax.init(learner, make_sampler(), optax.sgd(0.5)).state
    support = make_sampler()(KEY).support
    adapt_to_support = jax.jit(learner.adapt)
    assert has_different_leaves(
        *(
            adapt_to_support(train_state.params, state, KEY, support).params
            for state in (train_state.state, initial_state)
        )
    )


@pytest.mark.parametrize("mask", [None, np.array([True, False, True, True, False, True])])
def test_reptile_minibatches_cover_shuffled_epochs_of_unmasked_examples(mask):
    unmasked_indices = [0, 1, 2, 3, 4, 5] if mask is None else [0, 2, 3, 5]
    sampled_indices = _sample_minibatches(
        KEY, Batch(jnp.arange(6), None, mask), 3, 4, is_test=False
    )
    epochs = np.reshape(sampled_indices, (-1, len(unmasked_indices))).tolist()
    assert all(sorted(epoch) == unmasked_indices for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) > 1


def test_reptile_objective_ignores_support_padding(float64):
    learner = metajax.reptile(NETWORK, WAYS, inner_lr=0.3)
    task, params, state, compute_objective = make_problem(learner)
    truncated_task = Task(Batch(task.support.inputs[:4], task.support.targets[:4]), task.query)
    masked_task = Task(task.support._replace(mask=jnp.arange(6) < 4), task.query)
    results = [
        jax.jit(learner.objective)(params, state, KEY, variant, 0)
        for variant in (truncated_task, masked_task)
    ]
    assert_trees_close(*results, 1e-10)
    assert has_different_leaves(results[0][0], compute_objective(params))


def test_join_support_normalizes_each_query_with_support(float64):
    learner = LEARNERS["maml"]
    (support, query), params, state, _ = make_problem(learner)
    joint_learner = join_support(learner)
    logits = joint_learner.predict(joint_learner.adapt(params, state, KEY, support), query.inputs)
    joint_inputs = jnp.concatenate([support.inputs, query.inputs[2:3]])
    assert_trees_close(
        logits[2],
        learner.transduce(learner.adapt(params, state, KEY, support), joint_inputs, None)[-1],
    )


@pytest.mark.slow
def test_anil_equals_maml_restricted_to_head(float64):
    options = {"inner_lr": 0.5, "inner_steps": 2, "head_init": RANDOM_HEAD_INIT}
    head_only_maml = metajax.maml(
        NETWORK, WAYS, select=lambda path: path.startswith("head"), **options
    )
    task, params, state, compute_objective = make_problem(LEARNERS["anil"])
    assert_trees_close(
        *(
            jax.jit(jax.grad(objective_fn))(params)
            for objective_fn in (compute_objective, make_problem(head_only_maml)[3])
        ),
        1e-10,
    )
    assert_trees_equal(
        LEARNERS["anil"].adapt(params, state, KEY, task.support).params["body"], params["body"]
    )


@pytest.mark.slow
def test_first_order_metasgd_rate_gradients_match_finite_differences(float64):
    learner = metajax.metasgd(NETWORK, WAYS, head_init=RANDOM_HEAD_INIT, first_order=True)
    _, params, _, compute_objective = make_problem(learner)
    assert_trees_close(
        jax.grad(compute_objective)(params)["rates"],
        compute_finite_differences(compute_objective, params)["rates"],
        1e-7,
    )


@pytest.mark.slow
def test_maml_plus_plus_anneals_loss_weights_and_has_per_step_normalization(float64):
    def build_learner(steps=None):
        return metajax.maml_plus_plus(
            NETWORK, WAYS, inner_lr=0.5, inner_steps=3, eval_inner_steps=steps, anneal_steps=100
        )

    learner = build_learner()
    task, params, state, compute_objective = make_problem(learner)

    def compute_query_loss(adapted):
        return compute_default_loss(
            learner.transduce(adapted, task.query.inputs, None), task.query.targets
        )

    losses = learner.trace(params, state, KEY, task.support, compute_query_loss).mean(1)[1:]
    compute_objective_at_step = jax.jit(
        lambda step: learner.objective(params, state, KEY, task, step)[0]
    )
    assert_trees_close(compute_objective_at_step(0), losses.mean())
    assert_trees_close(compute_objective_at_step(1000), losses @ jnp.array([0.01, 0.01, 0.98]))
    offset_grads = jax.grad(compute_objective)(params)["weights"]["body"]["norm"]["offset"]
    assert len(np.unique(np.abs(offset_grads).sum(1))) == 4
    assert len(build_learner(5).trace(params, state, KEY, task.support, compute_query_loss)) == 6


@pytest.mark.slow
def test_imaml_gradient_matches_unrolled_gradient(float64):
    options = {"inner_lr": 0.01, "inner_steps": 400, "strength": 20.0, "cg_steps": 40}
    task, params, state, compute_objective = make_problem(
        metajax.imaml(NETWORK, WAYS, head_init=RANDOM_HEAD_INIT, **options)
    )

    def compute_unrolled_objective(initial_params):
        def compute_proximal_loss(weights, _):
            squared_distance = optax.tree.norm(
                optax.tree.sub(weights, initial_params), squared=True
            )
            return make_unadapted_loss(state, task.support)(weights) + 10 * squared_distance

        adapted_params = metajax.adapt(
            compute_proximal_loss, initial_params, None, optimizer=0.01, steps=400
        )
        return make_unadapted_loss(state, task.query)(adapted_params)

    assert_trees_close(
        *(
            jax.jit(jax.value_and_grad(objective_fn))(params)
            for objective_fn in (compute_objective, compute_unrolled_objective)
        ),
        1e-4,
    )


@pytest.mark.parametrize("method", [metajax.imaml, metajax.fomaml, metajax.reptile])
@pytest.mark.slow
def test_memory_is_constant_in_inner_steps(float64, method):
    def measure_temporary_bytes(steps):
        _, params, _, compute_objective = make_problem(method(NETWORK, WAYS, inner_steps=steps))
        compiled = jax.jit(jax.grad(compute_objective)).lower(params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(40) < 1.1 * measure_temporary_bytes(4)


@pytest.mark.slow
def test_pretraining_fits_mean_task_and_maml_has_lower_adapted_error():
    def compute_error_curve(method):
        learner = method(metajax.lift(MLP()), 1, inner_lr=0.01, eval_inner_steps=3)
        train_state = metajax.train(
            learner, sinusoids(), optax.adam(3e-3), steps=1500, meta_batch=6
        )
        return metajax.evaluate(
            learner, train_state.params, train_state.state, sinusoids(), episodes=500
        ).curve

    # E[A^2] / 2 minus the mean task's power, (E[A] * 2 / pi)^2 * E[cos^2 x].
    mean_task_power = (2.55 * 2 / np.pi) ** 2 * (0.5 + np.sin(10) / 20)
    residual_variance = (4.9**2 / 12 + 2.55**2) / 2 - mean_task_power
    baseline_curve = compute_error_curve(metajax.pretrain)
    assert baseline_curve[0] == pytest.approx(residual_variance, rel=0.12)
    assert compute_error_curve(metajax.maml)[-1] < baseline_curve[-1] / 2


def test_step_decay_schedule_prevents_divergence_after_decay_step():
    def compute_final_weight(factor):
        schedule = make_step_decay_schedule(2.5, 1, factor)
        return metajax.adapt(lambda w, _: w**2 / 2, 1.0, None, optimizer=schedule, steps=3)

    assert compute_final_weight(1.0) == (-1.5) ** 3
    assert compute_final_weight(0.2) == -1.5 * 0.5**2


def test_pretrain_refuses_sampler_without_global_labels():
    learner, optimizer = LEARNERS["pretrain"], optax.sgd(0.1)
    with pytest.raises(metajax.InputError, match=r"index all 24 training classes; .* same 3"):
        metajax.meta_step(learner, make_sampler(), optimizer, meta_batch=2)


def test_swapped_params_and_state_are_refused():
    learner, task = LEARNERS["maml"], make_sampler()(jax.random.key(0))
    params, state = jax.eval_shape(learner.init, jax.random.key(0), task)
    with pytest.raises(metajax.InputError, match="opposite order"):
        jax.eval_shape(learner.adapt, state, params, jax.random.key(0), task.support)


def test_cosine_pretraining_and_its_test_use_scaled_cosines():
    network = metajax.lift(lambda params, inputs: inputs, {})
    learner = metajax.pretrain(
        network, 2, classes=2, head="cosine", cosine_scale=3.0, eval_inner_steps=0
    )
    batch = metajax.Batch(np.float32([[5, 0], [0, 7]]), np.arange(2))
    task = metajax.Task(batch, batch)
    params, state = learner.init(KEY, task)
    params["head"]["kernel"] = 9 * jnp.eye(2)
    loss, _ = jax.jit(learner.objective)(params, state, KEY, task, 0)
    assert_trees_close(loss, np.log1p(np.exp(-3.0)))
    logits = learner.predict(learner.adapt(params, state, KEY, batch), np.float32([[3, 4]]))
    assert_trees_close(logits, np.float32([[3 * 0.6, 3 * 0.8]]))
