"""A convolution of few channels, batch statistics and pooling, without the full-size output.

That output is a network's largest array, and a CPU spends longer moving it than computing it. Its
statistics follow from those of the input's patches, so each block of images is pooled in cache.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metajax.autodiff.blocks import sum_blocks
from metajax.autodiff.conv import conv_general_dilated
from metajax.autodiff.conv_cpu import MIN_NATIVE_CHANNELS
from metajax.autodiff.conv_forms import Geometry, slice_patches
from metajax.examples import zero_padding
from metajax.linalg import matmul

_BLOCK_PIXELS = 2048


def is_faster(images: jax.Array) -> bool:
    """Returns whether this module's functions beat the plain layers on `images`."""
    is_thin = images.shape[-1] < MIN_NATIVE_CHANNELS
    # The blocks need a count of images that is known: `jax.export` can leave it symbolic.
    has_images = isinstance(images.shape[0], int) and images.shape[0] > 0
    return jax.default_backend() == "cpu" and is_thin and has_images


# An eager caller would otherwise compile the loop in each call.
@functools.partial(jax.jit, static_argnums=3)
def compute_output_moments(
    images: jax.Array, kernel: jax.Array, mask: jax.Array | None, stride: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Returns each filter's mean and variance in `convolve(images, kernel, stride)`.

    With the patches' mean `m` and covariance `C`, a filter `w` has `m @ w` and `w @ C @ w`. `m` and
    `C` do not depend on `kernel`, so an inner loop computes them once.
    """
    images = zero_padding(images, mask)
    image_weights = (
        jnp.ones_like(images, shape=len(images)) if mask is None else mask.astype(images.dtype)
    )
    input_size, strides = images.shape[1:-1], (stride, stride)
    output_size = [math.ceil(side / stride) for side in input_size]
    image_size, weights = math.prod(output_size), jax.lax.collapse(kernel, 0, -1)
    pixel_count = (image_weights.sum() * image_size).clip(1)
    shapes = images.shape, kernel.shape, (len(images), *output_size, kernel.shape[-1])
    padding = tuple(jax.lax.padtype_to_pads(input_size, (3, 3), strides, "SAME"))
    geometry = Geometry(shapes, strides, padding, (1, 1), None)
    # Products of uncentred patches would cancel in the covariance.
    channel_sums = jax.lax.stop_gradient(images).sum((0, 1, 2))
    offset = jnp.tile(channel_sums * image_size / math.prod(input_size) / pixel_count, 9)

    def sum_products(images: jax.Array, image_weights: jax.Array) -> jax.Array:
        patches = slice_patches(images, geometry) - offset[:, None]
        patches *= jnp.repeat(image_weights, image_size)[None]
        return jnp.vstack([patches.sum(1), matmul(patches, patches.T)])

    moments = (
        sum_blocks(sum_products, (images, image_weights), _BLOCK_PIXELS / image_size) / pixel_count
    )
    covariance = moments[1:] - jnp.outer(moments[0], moments[0])
    variance = (weights * matmul(covariance, weights)).sum(0).clip(0)
    return matmul(offset + moments[0], weights), variance


def convolve(images: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Returns the "SAME" convolution of channels-last `images` with a 3x3 `kernel`."""
    layout, kernel = ("NHWC", "HWIO", "NHWC"), kernel.astype(images.dtype)
    return conv_general_dilated(images, kernel, (stride, stride), "SAME", dimension_numbers=layout)


@functools.partial(jax.jit, static_argnums=(2, 3))
def convolve_and_pool(
    images: jax.Array, kernel: jax.Array, pool: Callable[[jax.Array], jax.Array], stride: int
) -> jax.Array:
    """Returns `pool(convolve(images, kernel, stride))`."""
    # Unlike the overlapping blocks of `map_blocks`, equal ones have a cheap derivative.
    max_size = max(1, _BLOCK_PIXELS // math.prod(images.shape[1:-1]))
    size = max(size for size in range(1, max_size + 1) if len(images) % size == 0)
    blocks = images.reshape(len(images) // size, size, *images.shape[1:])
    outputs = jax.lax.map(lambda block: pool(convolve(block, kernel, stride)), blocks)
    return jax.lax.collapse(outputs, 0, 2)
