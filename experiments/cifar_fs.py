"""Trains and tests a few-shot classifier on CIFAR-FS.

  python -m experiments.cifar_fs --algo=protonet --ways=5 --shots=1 --data_dir=DIR

The default is MAML, 5-way 1-shot. Any setting of a preset is a flag too: see --helpfull.
"""

from typing import Any

from experiments import classification, command
from experiments.presets import photos
from metajax.data import cifar_fs
from metajax.training.config import Config


def main(given: dict[str, Any]) -> None:
    """Runs the experiment with the settings that the user gave."""
    classification.run_experiment(
        "cifar_fs",
        "CIFAR-FS",
        given,
        photos.cifar_fs,
        lambda config: cifar_fs.load(command.FLAGS.data_dir),
    )


if __name__ == "__main__":
    unused = (*classification.OMNIGLOT_ONLY, *classification.OWN_IMAGES_ONLY, "mirror")
    command.launch(main, Config, without=unused, data=True)
