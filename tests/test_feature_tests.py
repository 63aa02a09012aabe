"""Testing on features that are computed once gives the scores of testing on pixels."""

import jax
import numpy as np
import pytest

import metajax
from experiments.feature_tests import move_to_features
from experiments.supervised import resolve_config
from metajax.registry.builders import build_learner
from metajax.runs.job import Model

# The count of images is no multiple of the batch size.
PIXELS = np.random.default_rng(0).integers(0, 256, (130, 4, 4, 3), np.uint8)
CLASSES = metajax.Classes.from_arrays(PIXELS, np.arange(130) % 10)
VALUES = {"network": "mlp", "filters": 8, "shots": 2, "eval_episodes": 6}


def compute_probability(logits, labels):
    return (jax.nn.softmax(logits) * jax.nn.one_hot(labels, logits.shape[1])).sum(1)


@pytest.mark.parametrize("algo", ["r2d2", "pretrain"])
def test_features_give_the_scores_of_pixels(algo, allow_rank_promotion):
    def evaluate(learner, model, classes):
        sampler = metajax.episodes(classes, ways=5, shots=2, queries=3)
        return metajax.evaluate(learner, *model, sampler, episodes=6, metric=compute_probability)

    config = resolve_config("cifar_fs", {**VALUES, "algo": algo})
    batch = metajax.Batch(np.zeros((1, 4, 4, 3), np.float32), np.zeros(1, int))
    learner = build_learner(config, PIXELS.shape[1:], 10)
    model = Model(*learner.init(jax.random.key(0), metajax.Task(batch, batch)))
    actual = evaluate(*move_to_features(config, model, CLASSES, 10)).values
    np.testing.assert_allclose(actual, evaluate(learner, model, CLASSES).values, rtol=1e-4)
    assert actual[:, -1].std() > 1e-3


@pytest.mark.parametrize(
    "values",
    [
        {"algo": "maml", "transductive": False},
        {"algo": "pretrain", "head": "finetune"},
        {"algo": "protonet", "transductive": True},
    ],
)
def test_features_that_depend_on_the_episode_are_not_reused(values):
    config = resolve_config("cifar_fs", VALUES | values)
    assert move_to_features(config, Model({"body": np.ones(1)}, {}), CLASSES, 10) is None
