"""`join_support` has one set of per-task values for the support set and a query."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metajax
from metajax import Batch, PerTask, Task
from metajax.learners.reptile import join_support
from metajax.types import InputError


@pytest.mark.parametrize("wrap_value", [float, lambda value: PerTask(np.float32([value]))])
def test_join_support_refuses_unequal_per_task_values(wrap_value):
    network = metajax.lift(lambda w, x: w * x["x"] * x["scale"], jnp.float32(1))
    learner, key = join_support(metajax.reptile(network, inner_steps=0)), jax.random.key(0)
    make_inputs = lambda scale: {"x": np.float32([1, 2]), "scale": wrap_value(scale)}
    support = Batch(make_inputs(2), np.float32([0, 0]))
    adapted = learner.adapt(*learner.init(key, Task(support, support)), key, support)
    predict = jax.jit(learner.predict)
    assert predict(adapted, make_inputs(2)).tolist() == [2, 4]
    assert np.isnan(predict(adapted, make_inputs(3))).all()
    with pytest.raises(InputError, match="equal per-task values"):
        learner.predict(adapted, make_inputs(3))
