"""The models that can label images: each is a frozen encoder, and a learner that adapts on it."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax import losses, parallel, placement
from metajax.data.images.encoding import ImageEncoder
from metajax.data.images.preprocessing import PREPROCESSING_VERSION
from metajax.registry.builders import build_image_encoder, build_learner, build_network
from metajax.registry.catalog import BACKBONES
from metajax.registry.config import Config, create_config
from metajax.registry.options import Values
from metajax.runs import model_io
from metajax.types import InputError, Learner, ModelState, Params, Shape

BUNDLED_MODEL_DIRECTORY = Path(__file__).parent.parent / "shipped"
# Each head's settings for `(shots, ways)`. The constants were fitted to calibrate the probabilities
# on DINOv2's features of CIFAR-FS's validation classes.
_HEADS: dict[str, Callable[[float, int], Values]] = {
    "prototype": lambda shots, ways: {"algo": "protonet", "scale": 22 * shots / (shots + 1.5)},
    "ridge": lambda shots, ways: {"algo": "r2d2", "ridge": 0.25 / ways, "scale": 22.0},
    "svm": lambda shots, ways: {"algo": "metaoptnet", "svm_cost": 1.0, "scale": 34 / shots**0.33},
}
# Ridge is the more accurate head on balanced classes, but is cubic and favours larger classes.
_MAX_AUTO_RIDGE_SUPPORT_SIZE, _MAX_AUTO_RIDGE_IMBALANCE = 1000, 2
_SYMMETRY_COUNT = 8


class Model(NamedTuple):
    """A trained image encoder and learner, which `fit` adapts to any classes. `load` returns one.

    Attributes:
        name: the model's name or path, for error messages.
        reader: the mapping from images to the learner's inputs.
        config: the learner's settings.
        params: the learner's parameters.
        state: the learner's model state.
        head: on a backbone, the head's name or "auto".

    Examples:
        >>> from metajax import classify
        >>> classify.load("omniglot").reader.shape
        (28, 28, 1)
    """

    name: str
    reader: ImageEncoder
    config: Config
    params: Params
    state: ModelState
    head: str | None = None

    def _select_head(self, head: str, class_sizes: tuple[int, ...]) -> "Model":
        if head == "auto":
            is_balanced = max(class_sizes) <= _MAX_AUTO_RIDGE_IMBALANCE * min(class_sizes)
            is_small = sum(class_sizes) <= _MAX_AUTO_RIDGE_SUPPORT_SIZE
            head = "ridge" if is_balanced and is_small else "prototype"
        values = _HEADS[head](statistics.harmonic_mean(class_sizes), len(class_sizes))
        config = self.config.replace(**values)
        params = {"body": {}, "head": {"log_scale": np.log(np.float32(config.scale))}}
        return self._replace(config=config, params=params)

    def ready_for(self, sizes: tuple[int, ...]) -> tuple["Model", Learner]:
        """Returns the model and its learner, configured for classes with these example counts."""
        if len(sizes) < 2:
            raise InputError(f"Classification requires at least 2 classes; got {len(sizes)}.")
        model = self._select_head(self.head, sizes) if self.head else self
        config, capabilities = model.config, model.config.capabilities
        if len(sizes) > config.ways and not capabilities.supports_any_ways:
            raise InputError(
                f"{self.name} is a {config.ways}-way {config.algo} model, and cannot take "
                f"{len(sizes)} classes. The built-in models, and protonet, r2d2 and metaoptnet "
                "runs, take any."
            )
        if sum(sizes) > capabilities.max_support_size:
            raise InputError(
                f"{config.algo} adapts to at most {capabilities.max_support_size:,} examples; "
                f"got {sum(sizes):,}. The prototype head has the highest limit."
            )
        return model, _build_balanced_learner(config, self.reader.shape, sizes)

    def checked(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns `probabilities`, or raises `InputError` if any is not finite."""
        if not np.isfinite(probabilities).all():
            raise InputError(f"{self.name} diverged when it adapted to these examples.")
        return probabilities


@functools.lru_cache(32)  # Equal learners then share their compiled programs.
def _build_balanced_learner(
    config: Config, input_shape: Shape, class_sizes: tuple[int, ...]
) -> Learner:
    ways = len(class_sizes)
    # Each class keeps the total weight that it had in training, at any size and any ways.
    class_weights = np.mean(class_sizes) / np.array(class_sizes) * min(1, ways / config.ways)

    def compute_balanced_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        values = losses.cross_entropy(logits[:, :ways], labels, config.label_smoothing)
        return values * jnp.asarray(class_weights, values.dtype)[labels]

    if config.capabilities.supports_any_ways:
        config = config.replace(ways=ways)
    return build_learner(config, input_shape, ways, compute_balanced_loss)


def _load_backbone(source: str, head: str) -> Model:
    if head not in ("auto", *_HEADS):
        raise InputError(f"Expected a head among {', '.join(_HEADS)}; got {head!r}.")
    config = create_config({"backbone": source, "network": "none", "feature_norm": 1.0})
    return Model(source, build_image_encoder(config), config, {}, {"body": {}}, head)


def _load_run(name: str, path: Path) -> Model:
    stored_run = model_io.read_stored_run(path)
    data = stored_run.metadata["data"]
    if not data.get("classes"):
        raise InputError(
            f"Expected a run on images; {stored_run.path} describes a run of "
            f"experiments.{stored_run.metadata['experiment']}."
        )
    _, params, state, config = model_io.rebuild_model(stored_run)
    if path.parent == BUNDLED_MODEL_DIRECTORY:  # The versions agree on their clean drawings.
        config = config.replace(preprocessing=PREPROCESSING_VERSION)
    encoder = build_image_encoder(config, tuple(data["input_shape"]))
    if not config.capabilities.fits_classifier_only:
        return Model(name, encoder, config, params, state)

    # Only the head adapts, so the network becomes part of the encoder and reads each image once.
    network = build_network(config, encoder.shape)
    body = placement.replicate_tree((params["body"], state["body"]))

    def compute_features(body: tuple[Params, ModelState], inputs: jax.Array) -> jax.Array:
        return network.apply(*body, inputs[None])[0][0]

    def embed_pixels(pixels: np.ndarray) -> np.ndarray:
        return parallel.map_rows(compute_features, body, encoder.embed(pixels))

    return Model(
        name,
        encoder._replace(embed=embed_pixels),
        config.replace(network="none", feature_norm=0.0),
        {**params, "body": {}},
        {"body": {}},
    )


def _add_symmetry_features(model: Model) -> Model:
    """Concatenates the features of a drawing's rotations and reflections, whose errors differ."""

    def embed_pixels(pixels: np.ndarray) -> np.ndarray:
        reflections = pixels, pixels[:, :, ::-1]
        views = [np.rot90(view, turns, (1, 2)) for view in reflections for turns in range(4)]
        features = model.reader.embed(np.concatenate(views))
        return np.hstack(np.split(features, _SYMMETRY_COUNT)) / np.float32(_SYMMETRY_COUNT**0.5)

    return model._replace(reader=model.reader._replace(embed=embed_pixels))


@placement.suspend_user_mesh
def load(model: str | Path = "dinov2", head: str | None = None) -> Model:
    """Loads an image encoder and its learner once, for any number of calls to `fit`.

    Args:
        model: "dinov2" for photos, "omniglot" for drawings and symbols, a run directory, or a
            directory with DINOv2's weights.
        head: for DINOv2, "prototype", "ridge" or "svm". By default, ridge on up to 1,000 examples
            if no class is over twice the size of another, and prototypes otherwise.

    Examples:
        >>> from metajax import classify
        >>> classify.load("omniglot").config.algo
        'protonet'
    """
    is_bundled = model == "omniglot"
    path = BUNDLED_MODEL_DIRECTORY / "omniglot.npz" if is_bundled else Path(model).expanduser()
    if model in BACKBONES or (path / "config.json").exists():
        return _load_backbone(str(model), head or "auto")
    if not path.exists():
        raise InputError(f"Expected dinov2, omniglot or a run directory; there is no {model}.")
    if head:
        raise InputError(f"Only DINOv2 has a choice of heads; got head={head!r} with {model}.")
    loaded_model = _load_run(str(model), path)
    return _add_symmetry_features(loaded_model) if is_bundled else loaded_model
