"""The entries of the benchmarks. Loaders import Pillow, which `import metajax` does not."""

from metajax.data.images.preprocessing import PREPROCESSING_VERSION
from metajax.data.sinusoid import sinusoids
from metajax.registry.entries import ClassificationData, DataRequest, DatasetEntry, RegressionData
from metajax.registry.options import Options, advanced_option, option


class ClassificationOptions(Options):
    """The options of few-shot classification."""

    ways: int = option(5, "Classes in a test episode.", minimum=1, is_test_option=True)
    train_ways: int = advanced_option(5, "Classes in a training episode.", minimum=1)
    random_shots: bool = advanced_option(
        False, "Draw each training episode's shots from 1..train_shots."
    )
    transductive: bool = advanced_option(
        False, "Normalise a test episode's queries together.", is_test_option=True
    )
    join_support: bool = advanced_option(
        False, "In inductive tests, normalise each query with the support set.", is_test_option=True
    )
    label_smoothing: float = advanced_option(
        0.0, "The total weight of the wrong classes in the loss.", maximum=0.99
    )
    pretrain_steps: int = option(
        0, "Steps of --algo=pretrain that supply the initial weights; 0 is none.", legacy_value=0
    )


class PreprocessingOptions(Options):
    """The version of the mapping from image files to inputs."""

    preprocessing: int = advanced_option(
        PREPROCESSING_VERSION,
        "The version of image preprocessing.",
        minimum=1,
        maximum=PREPROCESSING_VERSION,
        has_flag=False,
        legacy_value=1,
    )


class ImageOptions(PreprocessingOptions, ClassificationOptions):
    """The options of every image classification data set."""

    crop: int = advanced_option(0, "The maximum random shift of a training image, in pixels.")
    flip: bool = advanced_option(False, "Mirror half of the training images.")
    jitter: float = advanced_option(
        0.0, "The maximum relative change of brightness, contrast and saturation.", maximum=1
    )
    backbone: str = advanced_option(
        "", "Learn on frozen features: dinov2, or a directory with its weights.", legacy_value=""
    )


class CharacterOptions(ImageOptions):
    """The options of handwritten characters."""

    mirror: bool = advanced_option(False, "Mirrored characters are extra training classes.")


class OmniglotOptions(CharacterOptions):
    """The options of Omniglot."""

    split: str = advanced_option(
        "standard", "Omniglot's split: vinyals, vinyals-trainval, maml or reptile."
    )
    pixels: str = advanced_option(
        "grey",
        "The pixel format; colour is for your own images.",
        choices=("grey", "binary", "binary-inverted", "drawing", "colour"),
    )

    def rotates_test_classes(self) -> bool:
        """Returns false for the split of Reptile's paper, which tests on upright characters."""
        return self.split != "reptile"


def _load_omniglot(options: OmniglotOptions, request: DataRequest) -> ClassificationData:
    from metajax.data import omniglot

    return ClassificationData(
        "Omniglot",
        omniglot.load(request.data_directory, options.split, options.pixels),
        has_rotated_classes=True,
        rotates_test_classes=options.rotates_test_classes(),
    )


def _load_glyphs(options: CharacterOptions, request: DataRequest) -> ClassificationData:
    from metajax.data import glyphs

    return ClassificationData(
        "synthetic glyphs", glyphs.load(), has_rotated_classes=True, rotates_test_classes=True
    )


def _load_cifar_fs(options: ImageOptions, request: DataRequest) -> ClassificationData:
    from metajax.data import cifar_fs

    return ClassificationData("CIFAR-FS", cifar_fs.load(request.data_directory))


def _load_mini_imagenet(options: ImageOptions, request: DataRequest) -> ClassificationData:
    from metajax.data import mini_imagenet

    return ClassificationData("mini-ImageNet", mini_imagenet.load(request.data_directory))


def _load_sinusoids(options: Options, request: DataRequest) -> RegressionData:
    return RegressionData("sinusoids", (1,), sinusoids, plot_limits=(-6, 6))


OMNIGLOT = DatasetEntry(OmniglotOptions, _load_omniglot, preset="omniglot")
GLYPHS = DatasetEntry(CharacterOptions, _load_glyphs, preset="glyphs", reads_files=False)
CIFAR_FS = DatasetEntry(ImageOptions, _load_cifar_fs, preset="cifar_fs")
MINI_IMAGENET = DatasetEntry(ImageOptions, _load_mini_imagenet, preset="mini_imagenet")
SINUSOID = DatasetEntry(
    Options, _load_sinusoids, preset="sinusoid", reads_files=False, cpu_device_count=1
)
