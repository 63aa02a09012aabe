"""The sampler with many draws or classes, and its rotations and shifts on a TPU."""

import math
import re

import jax
import numpy as np
import pytest

from metajax import Classes, episodes
from metajax.data.tasks.augmentation import Augmentation, apply_symmetries
from metajax.data.tasks.sampling import sample_without_replacement
from metajax.types import InputError

KEY = jax.random.key(0)


def test_many_draws_match_removal_from_a_list():
    random_bits = np.random.default_rng(0).integers(0, 2**32, (1029, 2), np.uint32)
    population_sizes = np.int32([[1029, 5000]])
    samples = jax.jit(sample_without_replacement)(random_bits, population_sizes)
    for bits, size, actual in zip(random_bits.T, population_sizes[0], samples.T, strict=True):
        population = list(range(size))
        assert actual.tolist() == [population.pop(x % len(population)) for x in bits.tolist()]


def test_class_lookup_does_not_scan_the_names():
    compared_names = []

    class CountingName(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared_names.append(other)
            return str.__eq__(self, other)

    classes = Classes.from_sizes([*map(CountingName, range(100))], np.arange(100), [1] * 100)
    assert classes[99].tolist() == [99]
    assert len(compared_names) < 5
    with pytest.raises(InputError, match="unknown, including '100'"):
        classes[100]


@pytest.mark.parametrize("shape", [(3, 3), (4, 4, 2)])
def test_symmetries_match_numpy(shape):
    images = np.random.default_rng(0).integers(0, 256, (8, *shape), np.uint8)
    rotated = [np.rot90(image, index) for index, image in enumerate(images)]
    expected = rotated[:4] + [image[:, ::-1] for image in rotated[4:]]
    assert np.array_equal(jax.jit(apply_symmetries)(images, np.arange(8)), expected)


def test_shifts_and_flips_match_numpy():
    images = np.random.default_rng(0).random((40, 5, 7, 3), np.float32)
    uniform = np.asarray(jax.random.uniform(KEY, (6, 40)))
    expected = []
    for image, draws in zip(images, uniform.T, strict=True):
        row, column = (5 * draws[:2]).astype(int)
        shifted = np.pad(image, ((2, 2), (2, 2), (0, 0)))[row : row + 5, column : column + 7]
        expected.append(shifted[:, ::-1] if draws[2] < 0.5 else shifted)
    assert np.array_equal(jax.jit(Augmentation(crop=2, flip=True))(KEY, images), expected)


def test_tpu_program_gathers_whole_images():
    classes = Classes.from_sizes("abc", np.zeros((12, 8, 8, 3), np.uint8), [4] * 3)
    augment = Augmentation(crop=2, flip=True)
    sampler = episodes(classes, ways=2, shots=1, queries=2, symmetries=8, augment=augment)
    traced = jax.jit(jax.vmap(sampler)).trace(jax.random.split(KEY, 2))
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    pattern = r"stablehlo.gather.*slice_sizes = array<i64: ([\d, ]+)>.*x(?:ui8|f32)>\n"
    slice_sizes = {math.prod(map(int, x.split(","))) for x in re.findall(pattern, program)}
    assert slice_sizes == {8 * 8 * 3}
