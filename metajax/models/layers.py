"""Flax layers that are optimised for CPUs and exclude padding from batch statistics."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from metajax.autodiff.conv import conv_general_dilated
from metajax.examples import zero_padding
from metajax.models import first_block
from metajax.types import Key

DEFAULT_MOMENTUM = 0.9
_VARIANCE_EPSILON = 1e-5

type _Moments = tuple[jax.Array, jax.Array]


class Conv(nn.Conv):
    """A `flax.linen.Conv` that calls `metajax.models.conv_general_dilated`.

    It has the same arguments and parameters, and maps `(batch, *spatial, in_channels)` to
    `(batch, *output_size, features)`.

    Examples:
        >>> import numpy as np
        >>> from metajax.models import Conv
        >>> layer = Conv(features=1, kernel_size=(2,), padding="VALID", use_bias=False)
        >>> variables = {"params": {"kernel": np.float32([-1, 1]).reshape(2, 1, 1)}}
        >>> layer.apply(variables, np.float32([1, 2, 4]).reshape(1, 3, 1)).tolist()
        [[[1.0], [2.0]]]
    """

    conv_general_dilated: Callable[..., jax.Array] = conv_general_dilated


def _expand_channel_vector(vector: jax.Array, images: jax.Array) -> jax.Array:
    """Reshapes a `(channels,)` vector to broadcast against `images`."""
    return jnp.expand_dims(vector, range(images.ndim - 1))


def _average_rows(rows: jax.Array, mask: jax.Array | None) -> jax.Array:
    row_count = len(rows) if mask is None else mask.sum(dtype=rows.dtype).clip(1)
    return zero_padding(rows, mask).sum(0) / row_count


@jax.custom_jvp
def _compute_moments(rows: jax.Array, mask: jax.Array | None) -> _Moments:
    """Returns each column's mean and variance. E[x²] - E[x]² would cancel on uncentred `rows`."""
    mean = _average_rows(rows, mask)
    centered = rows - mean[None]
    return mean, _average_rows(centered * centered, mask)


@_compute_moments.defjvp
def _compute_moments_jvp(
    primals: tuple[jax.Array, jax.Array | None], tangents: tuple[jax.Array, object]
) -> tuple[_Moments, _Moments]:
    # The derivative of E[x²] - E[x]² is accurate, and needs no centred copy of `rows` in memory.
    (rows, mask), (tangent, _) = primals, tangents
    mean, var = _compute_moments(rows, mask)
    mean_tangent = _average_rows(tangent, mask)
    var_tangent = 2 * (_average_rows(rows * tangent, mask) - mean * mean_tangent)
    return (mean, var), (mean_tangent, var_tangent)


class BatchNorm(nn.Module):
    """Batch normalisation that excludes padding from its statistics, with optional max-pooling.

    Computes `scale * (x - mean) / sqrt(var + 1e-5) + offset` for each channel (Ioffe and Szegedy,
    2015, https://arxiv.org/abs/1502.03167).

    It is called as `layer(x, mask, train, pool=None, kernel=None, stride=1)`, with `x` of shape
    `(examples, ..., channels)`, and `mask` of shape `(examples,)` or `None`. The result has the
    shape of `x`, or of `pool(x)`. `pool` is a max-pooling function. It is applied before the
    affine transformation, which gives the same result from a quarter of the elements. A 3x3
    `kernel` makes the layer convolve `x` first, at `stride`, without storing the raw result.

    Attributes:
        momentum: the old statistics' weight. At 0, the state is the latest batch's statistics.
            `None` means 0.9, or less where a learner passes `max_momentum`.
        use_scale: whether to learn `scale`.
        use_offset: whether to learn `offset`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from metajax.models import BatchNorm
        >>> inputs, mask = np.float32([[1], [5], [100]]), np.array([True, True, False])
        >>> initialize = jax.jit(BatchNorm().init_with_output, static_argnames="train")
        >>> outputs, _ = initialize(jax.random.key(0), inputs, mask, train=True)
        >>> [round(row[0], 3) for row in outputs.tolist()[:2]]
        [-1.0, 1.0]
    """

    momentum: float | None = None
    use_scale: bool = True
    use_offset: bool = True

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array | None,
        train: bool,
        pool: Callable[[jax.Array], jax.Array] | None = None,
        kernel: jax.Array | None = None,
        stride: int = 1,
    ) -> jax.Array:
        channel_shape = (x if kernel is None else kernel).shape[-1:]
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channel_shape, x.dtype)
        running_var = self.variable("batch_stats", "var", jnp.ones, channel_shape, x.dtype)
        mean, var = running_mean.value, running_var.value
        if train:
            if kernel is None:
                rows = jax.lax.collapse(zero_padding(x, mask), 0, -1)
                row_mask = (
                    None if mask is None else jnp.repeat(mask.ravel(), len(rows) // mask.size)
                )
                mean, var = _compute_moments(rows, row_mask)
            else:
                mean, var = first_block.compute_output_moments(x, kernel, mask, stride)
            momentum = DEFAULT_MOMENTUM if self.momentum is None else self.momentum
            if not self.is_initializing():
                for variable, batch_value in ((running_mean, mean), (running_var, var)):
                    variable.value = momentum * variable.value + (1 - momentum) * batch_value
        scale = jax.lax.rsqrt(var + _VARIANCE_EPSILON)
        if self.use_scale:
            scale *= self.param("scale", nn.initializers.ones, channel_shape)
        shift = -mean * scale
        if self.use_offset:
            shift += self.param("offset", nn.initializers.zeros, channel_shape)
        if pool:
            # A negative scale turns the maximum into a minimum, so apply its sign before pooling.
            sign = jnp.where(scale < 0, -1.0, 1.0)
            scale, sign = scale * sign, _expand_channel_vector(sign, x)
            x = (
                pool(x * sign)
                if kernel is None
                else first_block.convolve_and_pool(x, kernel * sign, pool, stride)
            )
        elif kernel is not None:
            x = first_block.convolve(x, kernel * _expand_channel_vector(scale, kernel), stride)
            return x + _expand_channel_vector(shift, x)
        return x * _expand_channel_vector(scale, x) + _expand_channel_vector(shift, x)


def _select_maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    # Cheaper to differentiate than `maximum`, which splits ties; a NaN in `b` still propagates.
    return jnp.where(a >= b, a, b)


@jax.custom_jvp
def _pool_windows(windows: jax.Array) -> jax.Array:
    rows = jnp.maximum(windows[:, :, 0], windows[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])


@functools.partial(jax.checkpoint, prevent_cse=False)  # Stores `argmax`, not a full-size mask.
def _select_in_windows(windows: jax.Array, argmax: jax.Array) -> jax.Array:
    is_maximum = argmax[:, :, None, :, None] == jnp.arange(4.0).reshape(1, 1, 2, 1, 2, 1)
    return jnp.where(is_maximum, windows, 0).sum((2, 4))


@_pool_windows.defjvp
def _pool_windows_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The transpose of select-and-sum is one fused pass; that of slicing is four padded copies.
    (windows,), (tangent,) = primals, tangents
    a, b, c, d = (windows[:, :, row, :, column] for row in range(2) for column in range(2))
    is_in_top_row = jnp.maximum(a, b) >= jnp.maximum(c, d)
    argmax = jnp.where(is_in_top_row, jnp.where(a >= b, 0.0, 1.0), jnp.where(c >= d, 2.0, 3.0))
    return _pool_windows(windows), _select_in_windows(tangent, argmax)


def max_pool(x: jax.Array, round_up: bool = False) -> jax.Array:
    """Applies 2x2 max-pooling at stride 2. A spatial axis of size 1 keeps its size.

    Args:
        x: `(images, height, width, channels)`.
        round_up: pad an axis of odd size, instead of discarding its last row or column.

    Returns:
        An array of shape `(images, height // 2, width // 2, channels)`; with `round_up`, the
        divisions round up.

    Examples:
        >>> import numpy as np
        >>> from metajax.models import max_pool
        >>> image = np.float32([[1, 2, 3], [4, 5, 6]]).reshape(1, 2, 3, 1)
        >>> max_pool(image).tolist()
        [[[[5.0]]]]
        >>> max_pool(image, round_up=True).tolist()
        [[[[5.0], [6.0]]]]
    """
    image_count, *input_size, channel_count = x.shape
    height, width = (max(1, (side + round_up) // 2) for side in input_size)
    pad_widths = [
        (0, 2 * new_size - old_size, 0)
        for new_size, old_size in zip((height, width), input_size, strict=True)
    ]
    x = jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(0, 0, 0), *pad_widths, (0, 0, 0)])
    return _pool_windows(x.reshape(image_count, height, 2, width, 2, channel_count))


def average_pool(x: jax.Array, size: int) -> jax.Array:
    """Averages disjoint squares of side `size`, and discards the remaining rows and columns."""
    image_count, height, width, channel_count = x.shape
    height, width = height // size, width // size
    x = x[:, : height * size, : width * size]
    return x.reshape(image_count, height, size, width, size, channel_count).mean((2, 4))


def apply_sliding_max_pool(x: jax.Array) -> jax.Array:
    """Applies 2x2 max-pooling at stride 1 along each spatial axis of size greater than 1."""
    x = _select_maximum(x[:, :-1], x[:, 1:]) if x.shape[1] > 1 else x
    return _select_maximum(x[:, :, :-1], x[:, :, 1:]) if x.shape[2] > 1 else x


def drop_block(key: Key, x: jax.Array, rate: float | jax.Array, block_size: int) -> jax.Array:
    """Applies DropBlock (Ghiasi et al., 2018, https://arxiv.org/abs/1810.12890).

    Zeroes squares of side `block_size` in each channel of `x`, about a fraction `rate` of all
    units, and rescales the others by the inverse of the retained fraction.
    """
    image_count, height, width, channel_count = x.shape
    block_size = min(block_size, height, width)
    seed_grid_shape = (height - block_size + 1, width - block_size + 1)
    seed_probability = rate * height * width / (block_size**2 * math.prod(seed_grid_shape))
    seeds = jax.random.bernoulli(
        key, seed_probability, (image_count, *seed_grid_shape, channel_count)
    ).astype(x.dtype)
    keep_mask = 1 - nn.max_pool(
        seeds, (block_size, block_size), padding=[(block_size - 1, block_size - 1)] * 2
    )
    return x * keep_mask * (keep_mask.size / keep_mask.sum().clip(1))
