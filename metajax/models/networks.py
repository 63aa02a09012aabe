"""Networks from the few-shot learning literature, which map inputs to flat feature vectors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from metajax.models import first_block
from metajax.models.layers import (
    BatchNorm,
    Conv,
    apply_sliding_max_pool,
    average_pool,
    drop_block,
    max_pool,
)
from metajax.types import Shape

_KERNEL_INIT = nn.initializers.glorot_uniform()
_max_pool_rounding_up = functools.partial(max_pool, round_up=True)  # One object, as a cache key.


class MLP(nn.Module):
    """A multilayer perceptron with a ReLU after every layer, including the last.

    Flattens inputs `(examples, ...)`, and returns `(examples, widths[-1])`. The default widths are
    those of the sinusoid regressor of Finn et al. (2017, https://arxiv.org/abs/1703.03400).

    Attributes:
        widths: the output size of each layer.
        kernel_init: the initializer of the weight matrices.

    Examples:
        >>> import numpy as np
        >>> from metajax.models import MLP
        >>> params = {"dense0": {"kernel": np.float32([[2, -2]]), "bias": np.float32([1, 1])}}
        >>> MLP(widths=(2,)).apply({"params": params}, np.float32([[3]])).tolist()
        [[7.0, 0.0]]
    """

    widths: Sequence[int] = (40, 40)
    kernel_init: jax.nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.lax.collapse(x, 1)
        for index, width in enumerate(self.widths):
            x = nn.relu(nn.Dense(width, kernel_init=self.kernel_init, name=f"dense{index}")(x))
        return x


class _Kernel(nn.Module):
    """The parameter of a `Conv`, without its computation."""

    @nn.compact
    def __call__(self, shape: Shape) -> jax.Array:
        return self.param("kernel", _KERNEL_INIT, shape, jnp.float32)


class _ImageNetwork(nn.Module):
    """Attributes that the image networks share.

    Attributes:
        momentum: the momentum of the batch-norm statistics; see `BatchNorm`.
        dtype: the convolutions' computation dtype. Parameters and batch norm stay in float32.
    """

    momentum: float | None = None
    dtype: DTypeLike | None = None

    @nn.nowrap
    def apply_conv(
        self, name: str, x: jax.Array, filter_count: int, kernel_size: int = 3, **options: Any
    ) -> jax.Array:
        # Batch norm follows every convolution, and would cancel a bias.
        options.setdefault("kernel_init", _KERNEL_INIT)
        layer = Conv(
            filter_count,
            (kernel_size, kernel_size),
            use_bias=False,
            dtype=self.dtype,
            name=name,
            **options,
        )
        return layer(x).astype(jnp.promote_types(x.dtype, jnp.float32))

    @nn.nowrap
    def apply_block(
        self,
        index: int,
        x: jax.Array,
        filter_count: int,
        norm: Callable[..., jax.Array],
        stride: int = 1,
    ) -> jax.Array:
        """Applies a 3x3 convolution and then `norm`, a `BatchNorm` with its other arguments."""
        if jnp.dtype(self.dtype or x.dtype).itemsize >= 4 and first_block.is_faster(x):
            kernel = _Kernel(name=f"conv{index}")((3, 3, x.shape[-1], filter_count))
            return norm(x, kernel=kernel, stride=stride)
        return norm(self.apply_conv(f"conv{index}", x, filter_count, strides=stride))

    @nn.nowrap
    def apply_dropout(self, x: jax.Array, rate: float) -> jax.Array:
        return nn.Dropout(rate, deterministic=not self.has_rng("dropout"))(x)


class Conv4(_ImageNetwork):
    """Four blocks of 3x3 convolution, batch norm and ReLU, each of which halves the resolution.

    The network of Vinyals et al. (2016, https://arxiv.org/abs/1606.04080).
    Maps images `(examples, height, width, channels)`, and an optional `mask` of shape
    `(examples,)`, to `(examples, features)`.

    Attributes:
        filters: the number of output channels of each block.
        strided: downsample by the convolution's stride instead of by max-pooling.
        round_up: when pooling, round an odd size up (as Reptile does) instead of down.
        use_scale: whether batch norm has a scale; MAML's original network has none.
        average: average over spatial positions instead of flattening them.

    Examples:
        >>> import jax
        >>> from metajax.models import Conv4
        >>> images = jax.ShapeDtypeStruct((2, 84, 84, 3), "float32")
        >>> network = Conv4(filters=32)
        >>> features, _ = jax.eval_shape(network.init_with_output, jax.random.key(0), images)
        >>> features.shape
        (2, 800)
    """

    filters: int = 64
    strided: bool = False
    round_up: bool = False
    use_scale: bool = True
    average: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        pool = _max_pool_rounding_up if self.round_up else max_pool
        for index in range(4):
            layer = BatchNorm(self.momentum, self.use_scale, name=f"norm{index}")
            norm = functools.partial(
                layer, mask=mask, train=train, pool=None if self.strided else pool
            )
            x = nn.relu(self.apply_block(index, x, self.filters, norm, 2 if self.strided else 1))
        return x.mean((1, 2)) if self.average else jax.lax.collapse(x, 1)


class PyramidConv4(_ImageNetwork):
    """Four blocks of 3x3 convolution, batch norm and ReLU, each twice as wide as the one before.

    The first three blocks max-pool, so the last three cost the same. The features are the averages
    over positions, standardised by another batch norm, so the weights fit images of any size.
    Maps images `(examples, height, width, channels)`, and an optional `mask` of shape
    `(examples,)`, to `(examples, 8 * filters)`.

    Attributes:
        filters: the number of output channels of the first block.
        downscale: the side length of the squares of pixels that are averaged before that block.

    Examples:
        >>> import jax
        >>> from metajax.models import PyramidConv4
        >>> images = jax.ShapeDtypeStruct((2, 84, 84, 3), "float32")
        >>> network = PyramidConv4(downscale=2)
        >>> features, _ = jax.eval_shape(network.init_with_output, jax.random.key(0), images)
        >>> features.shape
        (2, 256)
    """

    filters: int = 32
    downscale: int = 1

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        x = average_pool(x, self.downscale)
        for index in range(4):
            layer = BatchNorm(self.momentum, name=f"norm{index}")
            pool = max_pool if index < 3 else None
            norm = functools.partial(layer, mask=mask, train=train, pool=pool)
            x = nn.relu(self.apply_block(index, x, self.filters * 2**index, norm))
        # Centred, because only sparse non-negative features can have a cosine near 0.
        return BatchNorm(self.momentum, False, False, name="norm4")(x.mean((1, 2)), mask, train)


class WideConv4(_ImageNetwork):
    """A four-block convolutional network that concatenates the outputs of its last two blocks.

    The network of R2-D2 (Bertinetto et al., 2019, https://arxiv.org/abs/1805.08136).
    Maps images `(examples, height, width, channels)`, and an optional `mask` of shape
    `(examples,)`, to `(examples, features)`.

    Attributes:
        widths: the number of output channels of each block.
        dropout: the dropout rate after the last two blocks.

    Examples:
        >>> import jax
        >>> from metajax.models import WideConv4
        >>> images = jax.ShapeDtypeStruct((2, 32, 32, 3), "float32")
        >>> features, _ = jax.eval_shape(WideConv4().init_with_output, jax.random.key(0), images)
        >>> features.shape
        (2, 8064)
    """

    widths: Sequence[int] = (96, 192, 384, 512)
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        for index, width in enumerate(self.widths):
            block_input, pool = x, max_pool if index < 3 else apply_sliding_max_pool
            layer = BatchNorm(self.momentum, name=f"norm{index}")
            norm = functools.partial(layer, mask=mask, train=train, pool=pool)
            x = nn.leaky_relu(self.apply_block(index, x, width, norm), 0.1)
            x = self.apply_dropout(x, self.dropout) if index >= 2 else x
        return jnp.hstack(
            [jax.lax.collapse(features, 1) for features in (apply_sliding_max_pool(block_input), x)]
        )


class _ResidualBlock(_ImageNetwork):
    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None, train: bool) -> jax.Array:
        def apply_conv_and_norm(name: str, x: jax.Array, kernel_size: int) -> jax.Array:
            he_initializer = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
            x = self.apply_conv(
                f"conv{name}", x, self.width, kernel_size, kernel_init=he_initializer
            )
            return BatchNorm(self.momentum, name=f"norm{name}")(x, mask, train)

        y = nn.leaky_relu(apply_conv_and_norm("0", x, 3), 0.1)
        y = nn.leaky_relu(apply_conv_and_norm("1", y, 3), 0.1)
        return nn.leaky_relu(
            max_pool(apply_conv_and_norm("2", y, 3) + apply_conv_and_norm("_shortcut", x, 1)), 0.1
        )


class ResNet12(_ImageNetwork):
    """A residual network with dropout after its first two blocks and DropBlock after the others.

    The network of MetaOptNet (Lee et al., 2019, https://arxiv.org/abs/1904.03758).
    Maps images `(examples, height, width, channels)`, and an optional `mask` of shape
    `(examples,)`, to `(examples, features)`.

    Attributes:
        widths: the number of output channels of each block of three convolutions.
        dropout: the rate of dropout, and the final rate of DropBlock.
        block_size: the side length of DropBlock's squares.
        warmup: the number of training passes over which DropBlock's rate rises from 0 to `dropout`.

    Examples:
        >>> import jax
        >>> from metajax.models import ResNet12
        >>> images = jax.ShapeDtypeStruct((2, 32, 32, 3), "float32")
        >>> features, _ = jax.eval_shape(ResNet12().init_with_output, jax.random.key(0), images)
        >>> features.shape
        (2, 2560)
    """

    widths: Sequence[int] = (64, 160, 320, 640)
    dropout: float = 0.1
    block_size: int = 5
    warmup: int = 20_000

    @nn.compact
    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        pass_count = self.variable("counters", "passes", jnp.zeros, (), jnp.int32)
        is_stochastic = self.has_rng("dropout") and self.dropout > 0
        if is_stochastic:
            pass_count.value += 1
        rate = self.dropout * jnp.minimum(pass_count.value / self.warmup, 1)
        # Standardising with learned statistics keeps data set constants out of the model.
        x = BatchNorm(self.momentum, False, False, name="standardize")(x, mask, train)
        for index, width in enumerate(self.widths):
            x = _ResidualBlock(self.momentum, self.dtype, width, name=f"block{index}")(
                x, mask, train
            )
            if index < 2:
                x = self.apply_dropout(x, self.dropout)
            elif is_stochastic:
                x = drop_block(self.make_rng("dropout"), x, rate, self.block_size)
        return jax.lax.collapse(x, 1)
