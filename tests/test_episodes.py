"""Episode sampling, augmentation and sinusoid tasks."""

import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from metajax import Classes, InputError, episodes
from metajax.data.sinusoid import sinusoids
from metajax.data.tasks.augmentation import Augmentation
from metajax.data.tasks.episodes import sample_without_replacement
from tests.support import assert_trees_close, assert_trees_equal

pytestmark = pytest.mark.core
KEY = jax.random.key(0)
CLASS_SIZES = [5, 9, 6, 5, 12, 7]
LABELS = np.repeat(np.arange(6), CLASS_SIZES)
INDEXED_CLASSES = Classes.from_arrays(np.arange(len(LABELS)), LABELS)  # An input is its own index.


def sample_tasks(sampler, task_count=3000):
    return jax.device_get(jax.jit(jax.vmap(sampler))(jax.random.split(KEY, task_count)))


def test_sampling_without_replacement_is_uniform_over_permutations():
    choices = sample_without_replacement(jax.random.bits(KEY, (3, 30_000), jnp.uint32), 5).T
    counts = Counter(map(tuple, choices.tolist()))
    assert set(counts) == set(itertools.permutations(range(5), 3))
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_episodes_have_distinct_examples_consistent_labels_and_full_coverage():
    sampler = episodes(INDEXED_CLASSES, ways=3, shots=2, queries=3)
    support, query = tasks = sample_tasks(sampler)
    rows, labels = (
        np.hstack([support[field_index], query[field_index]]) for field_index in range(2)
    )
    assert (support.inputs.shape, query.inputs.shape) == ((3000, 6), (3000, 9))
    assert (np.diff(np.sort(rows)) > 0).all()
    classes = np.stack([LABELS[rows][labels == way].reshape(3000, 5) for way in range(3)], 1)
    assert (classes == classes[..., :1]).all()
    assert (np.diff(np.sort(classes[..., 0])) > 0).all()
    assert set(support.inputs.ravel()) == set(query.inputs.ravel()) == set(range(len(LABELS)))
    # Each class gets each label equally often, so labels are independent of classes.
    assert chisquare(np.bincount((3 * classes[..., 0] + np.arange(3)).ravel())).pvalue > 0.001
    assert_trees_equal(sample_tasks(sampler), tasks)


def test_global_labels_equal_class_indices():
    support, _ = sample_tasks(
        episodes(INDEXED_CLASSES, ways=3, shots=1, queries=0, global_labels=True), 50
    )
    assert_trees_equal(support.targets, LABELS[support.inputs])


def test_variable_shots_partition_examples_by_mask():
    support, query = sample_tasks(
        episodes(INDEXED_CLASSES, ways=2, shots=3, queries=2, min_shots=1), 200
    )
    assert set(support.mask.sum(1)) == {2, 4, 6}
    for task_index in range(200):
        unmasked_inputs = [
            *support.inputs[task_index][support.mask[task_index]],
            *query.inputs[task_index][query.mask[task_index]],
        ]
        assert len(unmasked_inputs) == len(set(unmasked_inputs)) == 10
        assert support.targets[task_index][support.mask[task_index]].mean() == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 4}, "at least 6 examples .* shots=4 and queries=2; got 5 in the class '0'"),
        ({"ways": 7}, "Expected ways <= 6, the number of classes; got ways=7"),
        ({"shots": 0}, "1 <= min_shots <= shots; got .*, shots=0"),
    ],
)
def test_invalid_episode_sizes_raise_descriptive_errors(options, message):
    with pytest.raises(InputError, match=message):
        episodes(INDEXED_CLASSES, **{"ways": 2, "shots": 1, "queries": 2, **options})


def test_subset_preserves_class_examples():
    assert_trees_equal(INDEXED_CLASSES.subset(["4", "2"])["2"], INDEXED_CLASSES["2"])


def test_each_symmetry_is_a_separate_class():
    images = np.arange(36, dtype=np.float32).reshape(2, 3, 3, 2)
    classes = Classes.from_arrays(images, ["a", "a"])
    sampler = episodes(classes, ways=8, shots=1, queries=1, symmetries=8, global_labels=True)
    support, query = sampler(KEY)
    assert sorted(support.targets) == list(range(8))
    for symmetry_index, *pair in zip(support.targets, support.inputs, query.inputs, strict=True):
        expected = np.rot90(images, symmetry_index % 4, (1, 2))[
            :, :, :: -1 if symmetry_index > 3 else 1
        ]
        assert_trees_equal(np.stack(sorted(pair, key=np.sum)), expected)


def test_crops_and_flips_are_shifts_of_the_padded_image():
    image = np.random.default_rng(0).random((5, 6, 3), np.float32)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected_images = [
        padded[top : top + 5, left : left + 6][:, ::direction]
        for top in range(3)
        for left in range(3)
        for direction in (1, -1)
    ]
    augmented = np.asarray(Augmentation(crop=1, flip=True)(KEY, jnp.stack([image] * 300)))
    assert {x.tobytes() for x in augmented} == {x.tobytes() for x in expected_images}


def test_jitter_changes_only_brightness_of_uniform_grey_image():
    augmented = np.asarray(Augmentation(jitter=0.4)(KEY, jnp.full((500, 2, 2, 3), 0.5)))
    assert np.ptp(augmented, axis=(1, 2, 3)).max() < 1e-6
    assert_trees_close([augmented.min(), augmented.max()], [0.3, 0.7], 0.01)


def test_support_and_query_lie_on_one_sinusoid():
    support, query = sample_tasks(sinusoids(5, 7), 300)
    x, y = (
        np.concatenate([support[field_index], query[field_index]], 1) for field_index in range(2)
    )
    basis = np.concatenate([np.sin(x), -np.cos(x)], -1)
    weights = np.linalg.pinv(basis) @ y
    assert_trees_close(basis @ weights, y, 1e-4)
    amplitude, phase = np.hypot(*weights[..., 0].T), np.arctan2(weights[:, 1], weights[:, 0])
    assert_trees_close(
        [amplitude.min(), amplitude.max(), phase.min(), phase.max()], [0.1, 5, 0, np.pi], 0.1
    )


def test_packed_subset_drops_unused_examples_and_samples_equal_tasks():
    subset = INDEXED_CLASSES.subset([5, 0, 2])
    assert (len(subset.examples), len(subset.packed().examples)) == (sum(CLASS_SIZES), 7 + 5 + 6)
    assert not INDEXED_CLASSES.subset([]).packed()
    assert_trees_equal(
        *(
            episodes(classes, ways=3, shots=1, queries=4)(KEY)
            for classes in (subset, subset.packed())
        )
    )
