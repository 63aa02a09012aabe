"""The entries of the pre-trained backbones."""

import functools
from typing import TYPE_CHECKING

import jax

from metajax import parallel, placement
from metajax.network_inputs import convert_inputs
from metajax.registry.datasets import PreprocessingOptions
from metajax.registry.entries import BackboneEntry
from metajax.types import Params

if TYPE_CHECKING:  # `import metajax` loads neither Pillow nor Flax.
    from metajax.data.images.encoding import ImageEncoder


@functools.lru_cache(1)
def _load_dinov2(source: str) -> "ImageEncoder":
    from metajax.data.images.encoding import ImageEncoder
    from metajax.models import dinov2

    weight_paths = dinov2.locate_weights(source)
    module, variables = dinov2.load_model(*weight_paths)

    def compute_features(variables: Params, image: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.numpy.asarray(module.apply(variables, convert_inputs(image)))

    replicated = placement.replicate_tree(variables)
    embed = functools.partial(parallel.map_rows, compute_features, replicated)
    return ImageEncoder("dinov2", dinov2.prepare_image, (module.width,), embed, tuple(weight_paths))


def _build_dinov2(options: PreprocessingOptions, source: str) -> "ImageEncoder":
    encoder = _load_dinov2(source)
    prepare = functools.partial(encoder.prepare, preprocessing=options.preprocessing)
    return encoder._replace(prepare=prepare, preprocessing=options.preprocessing)


DINOV2 = BackboneEntry(PreprocessingOptions, _build_dinov2)
