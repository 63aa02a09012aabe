"""Meta-reinforcement learning: adapt a policy by policy gradients, and learn where to start."""

from metajax.rl import job as _job  # noqa: F401  Registers `Agent` with `metajax.experiment`.
from metajax.rl.agent import Agent, evaluate, explore
from metajax.rl.config import load
from metajax.rl.environments import Environment, navigation
from metajax.rl.gymnasium_environments import from_gymnasium
from metajax.rl.policies import Policy, categorical_policy, gaussian_policy, with_context
from metajax.rl.training import init, meta_step, train
from metajax.rl.trpo import TRPO

__all__ = [
    "TRPO",
    "Agent",
    "Environment",
    "Policy",
    "categorical_policy",
    "evaluate",
    "explore",
    "from_gymnasium",
    "gaussian_policy",
    "init",
    "load",
    "meta_step",
    "navigation",
    "train",
    "with_context",
]
