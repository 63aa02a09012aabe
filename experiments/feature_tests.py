"""Tests a method that only fits a classifier on features that are computed once.

A test of 2,000 episodes draws each of a photo benchmark's test images 13 times or more.
"""

import dataclasses

import jax
import numpy as np

from metajax.data.tasks.episodes import Classes
from metajax.registry.builders import build_learner, build_network
from metajax.registry.config import Config
from metajax.runs.job import Model
from metajax.types import Learner

_BATCH_SIZE = 100
_MAX_FEATURE_BYTES = 2**30


def move_to_features(
    config: Config, model: Model, classes: Classes, class_count: int
) -> tuple[Learner, Model, Classes] | None:
    """Returns a learner and model without the network, and the network's features of `classes`.

    They give the scores of `model` on the same episodes. The result is `None` if adaptation or the
    other queries can change an example's features, or if the features would save nothing.

    Args:
        class_count: the number of training classes.
    """
    examples = classes.examples
    drawn_count = config.eval_episodes * config.ways * (config.shots + config.queries)
    is_inductive = not (config.transductive or config.join_support)
    if not (config.capabilities.fits_classifier_only and is_inductive):
        return None
    if drawn_count <= len(examples) or not jax.tree.leaves(model.params["body"]):
        return None
    network, (params, state) = build_network(config, examples.shape[1:]), jax.device_get(model)

    @jax.jit
    def compute_features(model: Model, inputs: jax.Array) -> jax.Array:
        return network.apply(*model, inputs, mask=None, key=None, train=False)[0]

    body = jax.device_put(Model(params["body"], state["body"]))
    size = min(_BATCH_SIZE, len(examples))
    batch_shape = compute_features.eval_shape(body, np.asarray(examples[:size]))
    if len(examples) * batch_shape.size // size * batch_shape.dtype.itemsize > _MAX_FEATURE_BYTES:
        return None
    features = np.empty((len(examples), *batch_shape.shape[1:]), batch_shape.dtype)
    # The last batch overlaps the one before it, so that all have one shape.
    for start in (*range(0, len(examples) - size, size), len(examples) - size):
        rows = slice(start, start + size)
        features[rows] = compute_features(body, np.asarray(examples[rows]))
    head_config = config.replace(network="none", feature_norm=0.0)
    return (
        build_learner(head_config, features.shape[1:], class_count),
        Model({**params, "body": {}}, {**state, "body": {}}),
        dataclasses.replace(classes, examples=features),
    )
