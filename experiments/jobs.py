"""The part of a supervised job that classification and regression share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from experiments.warm_starts import SourceRun
from metajax.registry.builders import build_learner, build_network, build_optimizer
from metajax.registry.config import Config
from metajax.runs import model_io, user_models, warm_starts
from metajax.runs.checkpoints import Arrays
from metajax.runs.job import (
    Evaluation,
    Job,
    Model,
    Pretraining,
    RunMetadata,
    Training,
    make_supervised_training,
)
from metajax.types import JsonObject, Learner, Sampler


def build_supervised_job(
    dataset_name: str,
    config: Config,
    data_metadata: JsonObject,
    source: model_io.StoredRun | tuple[Sampler, Sampler | None],
    evaluate_model: Callable[[Learner, Model], Evaluation],
    warm_start: SourceRun | Job | None = None,
) -> Job:
    """Returns the job of the learner that `config` describes.

    Args:
        data_metadata: the `data` of run.json, with `input_shape` and `classes`.
        source: a trained run to test, or the training and validation samplers.
        warm_start: a trained run, or a job to run first, that supplies the initial weights.
    """
    input_shape, class_count = data_metadata["input_shape"], data_metadata["classes"]
    metadata = RunMetadata(
        dataset_name,
        config.get_values(),
        data_metadata,
        config.get_legacy_values(),
        config.list_unused_names(dataset_name),
    )
    evaluate = functools.partial(evaluate_model, build_learner(config, input_shape, class_count))
    if isinstance(source, model_io.StoredRun):
        trained_model = model_io.rebuild_model(source, keep=config.keep)
        return Job(metadata, config, Model(trained_model.params, trained_model.state), evaluate)

    def make_training(initial_arrays: Arrays | None) -> Training:
        network = build_network(config, input_shape)
        if initial_arrays:
            network = warm_starts.initialize_from_arrays(network, initial_arrays)
            # Refuses a mismatch before a run directory exists.
            jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, *input_shape)))
        learner = build_learner(config, input_shape, class_count, network=network)
        return make_supervised_training(
            config, learner, build_optimizer(config), *source, transductive=config.transductive
        )

    def continue_from(model: Model) -> Training:
        return make_training(warm_starts.select_body_arrays(user_models.flatten_model(model)))

    if isinstance(warm_start, SourceRun):
        training = make_training(warm_start.arrays)
        return Job(metadata, config, training, evaluate, warm_start_seconds=warm_start.seconds)
    # Building the training now refuses invalid settings before the time for pre-training is spent.
    pretraining = warm_start and Pretraining(warm_start, continue_from)
    return Job(metadata, config, make_training(None), evaluate, pretraining)
