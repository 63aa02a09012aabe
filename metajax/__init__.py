"""Meta-learning in JAX."""

from metajax.data.tasks.arrays import classification_tasks, regression_tasks
from metajax.data.tasks.episodes import Classes, episodes
from metajax.examples import PerTask
from metajax.freezing import freeze
from metajax.implicit import ImplicitOptions
from metajax.inner_loop import Inner, adapt, unroll
from metajax.learners.anil import anil
from metajax.learners.heads import Head, head_learner
from metajax.learners.imaml import imaml
from metajax.learners.maml import fomaml, maml
from metajax.learners.maml_plus_plus import maml_plus_plus
from metajax.learners.metaoptnet import metaoptnet
from metajax.learners.metasgd import metasgd
from metajax.learners.pretrain import pretrain
from metajax.learners.protonet import protonet
from metajax.learners.r2d2 import r2d2
from metajax.learners.reptile import reptile
from metajax.losses import cross_entropy
from metajax.model_wrappers import lift, normalized
from metajax.network_losses import network_loss
from metajax.outer_loop import init, meta_step
from metajax.registry.user_images import load_image_classes
from metajax.runs.comparison import Comparison, compare
from metajax.runs.model_io import export, load, save
from metajax.runs.sweep import run_sweep
from metajax.runs.user_experiments import Outcome, experiment
from metajax.runs.warm_starts import warm_start
from metajax.train_state import TrainState
from metajax.training.evaluation import evaluate, make_evaluator
from metajax.training.interactive_plots import plot_adaptation_curves, plot_learning_curves
from metajax.training.loop import DivergedError, recover_state, train
from metajax.training.scores import Scores
from metajax.training.serving import Predictor, TrainedModel
from metajax.types import Batch, InputError, Learner, Network, Task

__all__ = [
    "Batch",
    "Classes",
    "Comparison",
    "DivergedError",
    "Head",
    "ImplicitOptions",
    "Inner",
    "InputError",
    "Learner",
    "Network",
    "Outcome",
    "PerTask",
    "Predictor",
    "Scores",
    "Task",
    "TrainState",
    "TrainedModel",
    "adapt",
    "anil",
    "classification_tasks",
    "compare",
    "cross_entropy",
    "episodes",
    "evaluate",
    "experiment",
    "export",
    "fomaml",
    "freeze",
    "head_learner",
    "imaml",
    "init",
    "lift",
    "load",
    "load_image_classes",
    "make_evaluator",
    "maml",
    "maml_plus_plus",
    "meta_step",
    "metaoptnet",
    "metasgd",
    "network_loss",
    "normalized",
    "plot_adaptation_curves",
    "plot_learning_curves",
    "pretrain",
    "protonet",
    "r2d2",
    "recover_state",
    "regression_tasks",
    "reptile",
    "run_sweep",
    "save",
    "train",
    "unroll",
    "warm_start",
]
