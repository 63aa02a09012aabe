"""Rotations and random augmentation of images, on the device.

They move whole images and slices, because a TPU is slow at gathering single pixels.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np


def _select_images(condition: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    return jnp.where(condition.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def apply_symmetries(images: jax.Array, symmetry_indices: jax.Array) -> jax.Array:
    """Rotates each image by 90 degrees times its symmetry index, and reflects it for 4 to 7."""
    is_reflected, turn_counts = symmetry_indices >= 4, symmetry_indices % 4
    # On a CPU, a third select would make this four times slower than the gather does.
    images = jnp.stack([images, images.swapaxes(1, 2)])[turn_counts % 2, jnp.arange(len(images))]
    images = _select_images((turn_counts == 1) | (turn_counts == 2), images[:, ::-1], images)
    return _select_images((turn_counts >= 2) ^ is_reflected, images[:, :, ::-1], images)


def _shift_images(images: jax.Array, offsets: jax.Array, crop: int) -> jax.Array:
    """Pads each side with `crop` zeros, and slices each image at its `(2, images)` offsets."""
    padded = jnp.pad(images, ((0, 0), (crop, crop), (crop, crop), (0, 0)))
    starts = jnp.pad(offsets, ((0, 1), (0, 0)))
    slice_image = functools.partial(
        jax.lax.dynamic_slice, slice_sizes=images.shape[1:], allow_negative_indices=False
    )
    return jax.vmap(slice_image, (0, 1))(padded, starts)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A function `(key, images) -> images` on `(images, height, width, channels)` in [0, 1].

    Attributes:
        crop: the maximum translation along each axis, in pixels. Padding is zero.
        flip: whether to flip each image horizontally with probability 0.5.
        jitter: scales brightness, contrast and saturation by factors within `1 +- jitter`.
    """

    crop: int = 0
    flip: bool = False
    jitter: float = 0.0

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        image_count, _, _, channel_count = images.shape
        uniform = jax.random.uniform(key, (6, image_count, 1, 1), images.dtype)
        if self.crop:
            offsets = (uniform[:2, :, 0, 0] * (2 * self.crop + 1)).astype(jnp.int32)
            images = _shift_images(images, offsets, self.crop)
        if self.flip:
            images = _select_images(uniform[2] < 0.5, images[:, :, ::-1], images)
        if self.jitter:
            brightness, contrast, saturation = 1 + self.jitter * (2 * uniform[3:, ..., None] - 1)
            luma_weights = np.array(
                [0.299, 0.587, 0.114] if channel_count == 3 else [1 / channel_count] * channel_count
            )

            def compute_luma(x: jax.Array) -> jax.Array:
                return (x * luma_weights.astype(x.dtype)[None, None, None]).sum(-1, keepdims=True)

            def blend_images(base: jax.Array | float, factor: jax.Array) -> jax.Array:
                return jnp.clip(base + factor * (images - base), 0, 1)

            images = blend_images(0.0, brightness)
            images = blend_images(compute_luma(images).mean((1, 2), keepdims=True), contrast)
            images = blend_images(compute_luma(images), saturation)
        return images
