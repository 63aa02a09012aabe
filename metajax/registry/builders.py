"""Builds a supervised run's network, learner, optimiser and image encoder from its settings."""

import functools
from typing import TYPE_CHECKING

import optax

from metajax import losses
from metajax.learners.reptile import join_support
from metajax.model_wrappers import normalized
from metajax.registry.catalog import METHODS, NETWORKS
from metajax.registry.config import Config, find_backbone
from metajax.registry.entries import Problem
from metajax.registry.outer_optimizers import build_outer_optimizer
from metajax.types import InputError, Learner, Network, Shape

if TYPE_CHECKING:  # `import metajax` does not load Pillow.
    from metajax.data.images.encoding import ImageEncoder


def build_network(config: Config, input_shape: Shape) -> Network:
    """Returns the network that `config.network` names, for inputs of `input_shape`."""
    entry = NETWORKS[config.network]
    if entry.requires_images and len(input_shape) != 3:
        raise InputError(
            f"--network={config.network} requires inputs of shape (height, width, channels); "
            f"got {input_shape}."
        )
    network = entry.build(config.select_options(entry.options_class), input_shape)
    return normalized(network, config.feature_norm) if config.feature_norm else network


def build_learner(
    config: Config,
    input_shape: Shape,
    class_count: int | None,
    loss: losses.Loss | None = None,
    network: Network | None = None,
) -> Learner:
    """Returns the learner that `config.algo` names.

    Args:
        class_count: the number of training classes; `None` for regression.
        loss: replaces cross-entropy, or squared error in regression.
        network: replaces the result of `build_network`.
    """
    if class_count is None and config.capabilities.fits_classifier_only:
        raise InputError(f"--algo={config.algo} fits a classifier; got regression tasks.")
    if not config.train_queries and config.capabilities.requires_queries:
        raise InputError(f"--algo={config.algo} requires --train_queries >= 1; got 0.")
    cross_entropy = functools.partial(losses.cross_entropy, smoothing=config.label_smoothing)
    loss = loss or (losses.compute_squared_error if class_count is None else cross_entropy)
    learner = METHODS[config.algo].build(
        config.method_options,
        network or build_network(config, input_shape),
        Problem(config.ways, config.train_ways, class_count, loss),
    )
    return join_support(learner) if config.join_support else learner


def build_optimizer(config: Config) -> optax.GradientTransformation:
    """Returns the outer optimiser, or raises `InputError` if the method could learn nothing."""
    config.method_options.check_trainable()
    freeze_head = config.method_options.should_freeze_head()
    return build_outer_optimizer(config, config.steps, freeze_head=freeze_head)


def build_image_encoder(config: Config, input_shape: Shape | None = None) -> "ImageEncoder":
    """Returns the mapping from images to a run's inputs. A trained run gives its `input_shape`."""
    from metajax.data.images.encoding import make_pixel_encoder

    if config.backbone:
        entry = find_backbone(config.backbone)
        return entry.build(config.select_options(entry.options_class), config.backbone)
    return make_pixel_encoder(config.pixels, config.image_size, config.preprocessing, input_shape)
