"""Trains and tests a few-shot classifier on Omniglot.

  python -m experiments.omniglot --algo=maml --ways=5 --shots=1

The default is MAML, 5-way 1-shot. Any setting of a preset is a flag too: see --helpfull.
"""

from typing import Any

from experiments import classification, command
from experiments.presets import characters
from metajax.data import omniglot
from metajax.training.config import Config


def main(given: dict[str, Any]) -> None:
    """Runs the experiment with the settings that the user gave."""
    classification.run_experiment(
        "omniglot",
        "Omniglot",
        given,
        characters.omniglot,
        lambda config: omniglot.load(command.FLAGS.data_dir, config.split, config.pixels),
        characters=True,
    )


if __name__ == "__main__":
    command.launch(main, Config, without=classification.OWN_IMAGES_ONLY, data=True)
