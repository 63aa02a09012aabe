"""The entries of the methods that adapt by gradient steps."""

from collections.abc import Callable, Collection
from typing import TypedDict

import jax
import optax
from jax.nn.initializers import Initializer

from metajax.learners.anil import anil
from metajax.learners.gradient_based import make_step_decay_schedule
from metajax.learners.imaml import imaml
from metajax.learners.maml import fomaml, maml
from metajax.learners.maml_plus_plus import maml_plus_plus
from metajax.learners.metasgd import metasgd
from metajax.learners.pretrain import PRETRAIN_HEADS, pretrain
from metajax.learners.reptile import reptile
from metajax.registry.entries import (
    Capabilities,
    MethodEntry,
    MethodOptions,
    Problem,
    TrainableHeadOptions,
)
from metajax.registry.options import advanced_option
from metajax.registry.run_options import AdaptationOptions
from metajax.types import InputError, Learner, Loss, Network, PyTree

HEAD_INITIALIZERS: dict[str, Initializer] = {
    "zeros": jax.nn.initializers.zeros,
    "glorot": jax.nn.initializers.glorot_uniform(),
    "normal": jax.nn.initializers.normal(1.0),
    "small": jax.nn.initializers.truncated_normal(0.01),
}
_MOMENTUM = 0.9


class GradientArguments(TypedDict):
    """The keyword arguments that every meta-learned gradient method takes."""

    outputs: int
    loss: Loss
    inner_lr: PyTree
    inner_steps: int
    eval_inner_steps: int
    head_init: Initializer


class InnerLoopOptions(AdaptationOptions, MethodOptions):
    """The options of any method that adapts by gradient steps."""

    inner_optimizer: str = advanced_option(
        "sgd", "The inner optimiser.", choices=("sgd", "momentum", "adam")
    )
    later_rate: float = advanced_option(
        1.0,
        "With sgd, the factor on inner_lr in the test steps after inner_steps.",
        is_test_option=True,
        legacy_value=1.0,
    )

    def list_inactive_names(self) -> Collection[str]:
        """Returns `later_rate` unless the inner optimiser is SGD."""
        return () if self.inner_optimizer == "sgd" else ("later_rate",)

    def build_inner_optimizer(self, eps_root: float = 1e-8) -> PyTree:
        """Returns a learner's `inner_lr`: a rate, a schedule or an optax transformation.

        Args:
            eps_root: keeps Adam's derivative finite at a zero gradient.
        """
        if self.inner_optimizer == "adam":  # Without momentum, as in Reptile.
            return optax.adam(self.inner_lr, b1=0.0, eps_root=eps_root)
        if self.inner_optimizer == "momentum":
            return optax.sgd(self.inner_lr, momentum=_MOMENTUM)
        if self.later_rate == 1:
            return self.inner_lr
        return make_step_decay_schedule(self.inner_lr, self.inner_steps, self.later_rate)


class GradientOptions(InnerLoopOptions, TrainableHeadOptions):
    """The options of a method that meta-learns the initial weights."""

    head_init: str = advanced_option(
        "zeros", "The initialiser of the head's kernel.", choices=tuple(HEAD_INITIALIZERS)
    )

    def make_arguments(self, problem: Problem) -> GradientArguments:
        """Returns the keyword arguments of `metajax.maml` and its variants."""
        return GradientArguments(
            outputs=problem.ways,
            loss=problem.loss,
            inner_lr=self.build_inner_optimizer(),
            inner_steps=self.inner_steps,
            eval_inner_steps=self.eval_inner_steps,
            head_init=HEAD_INITIALIZERS[self.head_init],
        )


class FomamlOptions(GradientOptions):
    """The options of FOMAML."""

    adapt_norm: bool = advanced_option(True, "Adapt batch norm's parameters too.")

    def make_selector(self) -> bool | Callable[[str], bool]:
        """Returns the `select` argument. Registered networks name each batch norm `norm...`."""
        return self.adapt_norm or (
            lambda path: not any(name.startswith("norm") for name in path.split("/"))
        )


class MamlOptions(FomamlOptions):
    """The options of MAML."""

    remat: bool = advanced_option(False, "Recompute the inner steps to save memory.")


class ReptileOptions(GradientOptions):
    """The options of Reptile."""

    inner_batch: int = advanced_option(0, "Examples in an inner step; 0 is all.")
    eval_inner_batch: int = advanced_option(
        0, "Examples in an inner step at test time; 0 is all.", is_test_option=True
    )

    def build_inner_optimizer(self, eps_root: float = 1e-16) -> PyTree:
        """Returns the inner optimiser. Reptile never differentiates it, so `eps_root` is tiny."""
        return super().build_inner_optimizer(eps_root)

    def check_trainable(self) -> None:
        """Refuses a single step from a frozen zero head, which changes only that head."""
        if (self.inner_steps, self.head_init, self.freeze_head) == (1, "zeros", True):
            raise InputError(
                "--algo=reptile with --head_init=zeros and --freeze_head requires "
                f"--inner_steps >= 2; got {self.inner_steps}."
            )


class LearnedRateOptions(GradientOptions):
    """The options of a method that meta-learns the rates of SGD."""

    def build_inner_optimizer(self, eps_root: float = 0.0) -> float:
        """Returns the initial rate. The learner applies `later_rate` to the rates it learns."""
        if self.inner_optimizer != "sgd":
            raise InputError(
                "A method that learns its inner rates requires --inner_optimizer=sgd; "
                f"got {self.inner_optimizer!r}."
            )
        return self.inner_lr


class MamlPlusPlusOptions(LearnedRateOptions):
    """The options of MAML++."""

    anneal_steps: int = advanced_option(
        7500, "Outer steps until only the last inner step's loss counts.", minimum=1
    )


class ImamlOptions(GradientOptions):
    """The options of iMAML."""

    strength: float = advanced_option(2.0, "The proximal regularisation strength.", minimum=1e-6)
    cg_steps: int = advanced_option(5, "Conjugate-gradient iterations.", minimum=1)
    damping: float = advanced_option(0.0, "The value added to the linear system's diagonal.")


class PretrainOptions(InnerLoopOptions):
    """The options of the pre-training baseline."""

    head: str = advanced_option(
        "finetune", "The adaptation after pre-training.", choices=PRETRAIN_HEADS
    )
    cosine_scale: float = advanced_option(
        10.0, "The logit of a cosine of 1, with --head=cosine.", minimum=1e-6, legacy_value=10.0
    )

    def list_inactive_names(self) -> Collection[str]:
        """Returns the options of the other heads. The centroid head takes no steps."""
        if self.head == "centroid":
            return (*InnerLoopOptions.get_types(), "cosine_scale")
        return (*super().list_inactive_names(), *["cosine_scale"] * (self.head != "cosine"))


def _build_maml(options: MamlOptions, network: Network, problem: Problem) -> Learner:
    arguments = options.make_arguments(problem)
    return maml(network, **arguments, select=options.make_selector(), remat=options.remat)


def _build_fomaml(options: FomamlOptions, network: Network, problem: Problem) -> Learner:
    return fomaml(network, **options.make_arguments(problem), select=options.make_selector())


def _build_reptile(options: ReptileOptions, network: Network, problem: Problem) -> Learner:
    return reptile(
        network,
        **options.make_arguments(problem),
        inner_batch=options.inner_batch or None,
        eval_inner_batch=options.eval_inner_batch or None,
    )


def _build_anil(options: GradientOptions, network: Network, problem: Problem) -> Learner:
    return anil(network, **options.make_arguments(problem))


def _build_metasgd(options: LearnedRateOptions, network: Network, problem: Problem) -> Learner:
    return metasgd(network, **options.make_arguments(problem), later_rate=options.later_rate)


def _build_maml_plus_plus(
    options: MamlPlusPlusOptions, network: Network, problem: Problem
) -> Learner:
    return maml_plus_plus(
        network,
        **options.make_arguments(problem),
        anneal_steps=options.anneal_steps,
        later_rate=options.later_rate,
    )


def _build_imaml(options: ImamlOptions, network: Network, problem: Problem) -> Learner:
    return imaml(
        network,
        **options.make_arguments(problem),
        strength=options.strength,
        cg_steps=options.cg_steps,
        damping=options.damping,
    )


def _build_pretrain(options: PretrainOptions, network: Network, problem: Problem) -> Learner:
    return pretrain(
        network,
        problem.ways,
        loss=problem.loss,
        inner_lr=options.build_inner_optimizer(),
        eval_inner_steps=options.eval_inner_steps,
        classes=problem.class_count,
        head=options.head,
        cosine_scale=options.cosine_scale,
    )


def _get_pretrain_capabilities(options: PretrainOptions) -> Capabilities:
    return Capabilities(
        supports_any_ways=True,
        fits_classifier_only=options.head != "finetune",
        requires_queries=False,
        uses_global_labels=True,
    )


MAML = MethodEntry(MamlOptions, _build_maml)
FOMAML = MethodEntry(FomamlOptions, _build_fomaml)
REPTILE = MethodEntry(ReptileOptions, _build_reptile, Capabilities(requires_queries=False))
ANIL = MethodEntry(GradientOptions, _build_anil)
METASGD = MethodEntry(LearnedRateOptions, _build_metasgd)
MAML_PLUS_PLUS = MethodEntry(MamlPlusPlusOptions, _build_maml_plus_plus)
IMAML = MethodEntry(ImamlOptions, _build_imaml)
PRETRAIN = MethodEntry(PretrainOptions, _build_pretrain, _get_pretrain_capabilities)
