"""Presets for Omniglot and the synthetic glyphs."""

import math

from experiments.presets import Row, Splits, make_gradient_rows, papers, resolve_tables
from metajax.data.omniglot import DRAWINGS_PER_CHARACTER
from metajax.registry.config import Config
from metajax.registry.options import Values

_IMAGES_PER_STEP = 160  # Constant, so that a run's time does not depend on the episode size.
_MAX_GLYPH_STEPS = 3500  # About two minutes.


def _limit_queries(shots: int, queries: int) -> int:
    return max(1, min(queries, DRAWINGS_PER_CHARACTER - shots))


def _make_batch_row(ways: int, shots: int) -> Row:
    queries = _limit_queries(shots, 3)
    task_pair_count = round(_IMAGES_PER_STEP / 2 / (ways * (shots + queries)))
    return {
        "meta_batch": max(2, 2 * task_pair_count),
        "train_shots": shots,
        "train_queries": queries,
    }


def _make_default_table(ways: int, shots: int) -> dict[str, Row]:
    shared = {
        "network": "strided",
        "mirror": True,
        "crop": 1,
        "optimizer": "muon",
        "outer_lr": 5e-3,
        "weight_decay": 0.05,
    }
    rows = make_gradient_rows({**shared, **_make_batch_row(ways, shots), "steps": 3000}, ways)
    head_method = {
        **shared,
        "steps": 4000,
        "meta_batch": 2,
        "outer_lr": 0.01,
        "train_ways": max(ways, 40),
        "train_shots": min(shots, 2),
        "train_queries": 2,
        "bn_momentum": 0.9,
        "feature_norm": 1.0,
    }
    return {
        **rows,
        "maml": {
            **rows["maml"],
            # Tasks of several shots are too easy to learn much from, so MAML trains on one.
            **_make_batch_row(ways, 1),
            "steps": 16_000,
            "feature_norm": 6 * math.sqrt(ways),
        },
        "fomaml": {**rows["fomaml"], "steps": 4000},
        "maml++": {**rows["maml++"], "steps": 2500},
        "imaml": {**rows["imaml"], "steps": 2500},
        "reptile": {
            **rows["reptile"],
            "meta_batch": 4,
            "train_shots": 10,
            "inner_batch": 2 * ways,
            "inner_steps": 5,
            "inner_lr": 0.1,
        },
        "protonet": {**head_method, "scale": 10.0},
        # Weak penalties let a many-way training head whiten features, which a 5-way one cannot.
        "r2d2": {**head_method, "network": "conv4", "scale": 800.0, "ridge": 1.0},
        "metaoptnet": {
            **head_method,
            "network": "conv4",
            "steps": 2400,
            "scale": 1500.0,
            "svm_cost": 1.0,
            "feature_norm": 0.12,
        },
        "pretrain": {
            **head_method,
            # A linear head over thousands of classes meets each too rarely to settle.
            "head": "cosine",
            "steps": 1600,
            "train_ways": 160,
            "train_shots": 1,
            "train_queries": 0,
            "feature_norm": 0.0,
            "eval_inner_steps": 20,
        },
    }


def _make_paper_table(ways: int, shots: int) -> dict[str, Row]:
    is_near_5_ways = ways <= 10  # The papers give 5-way and 20-way settings.
    maml = {
        **papers.MAML,
        "split": "maml",
        "pixels": "binary",
        "network": "maml-strided",
        "head_init": "normal",
        "inner_lr": 2.0,  # The stated 0.4 and 0.1, for a mean loss.
        "inner_steps": 1 if is_near_5_ways else 5,
        "eval_inner_steps": 3 if is_near_5_ways else 5,
        "meta_batch": 32 if is_near_5_ways else 16,
        "train_queries": _limit_queries(shots, shots),
    }
    reptile_20_ways = {
        "steps": 200_000,
        "inner_lr": 5e-4,
        "inner_batch": 20,
        "inner_steps": 10,
        "eval_inner_batch": 10,
    }
    return {
        **papers.make_maml_rows(maml),
        "reptile": {
            **papers.REPTILE,
            "split": "reptile",
            "pixels": "binary-inverted",
            "network": "strided",
            "train_shots": 10,
            "inner_steps": 5,
            "validations": 0,
            **({} if is_near_5_ways else reptile_20_ways),
        },
        "protonet": {
            **papers.PROTONET,
            "split": "vinyals-trainval",
            "pixels": "grey",  # The released code's binary ones score below the paper.
            "train_ways": 60,
            "steps": 8000,  # These spend 94% of the schedule's total rate.
            "keep": "last",
            "validations": 0,
            "eval_episodes": 1000,
            "queries": _limit_queries(shots, 5),
            "train_queries": _limit_queries(shots, 5),
        },
        "r2d2": {**papers.R2D2, "pixels": "binary", "train_ways": 60, "train_queries": 1},
        "pretrain": {**papers.make_pretrain_row(ways, shots), "pixels": "binary", "steps": 25_700},
    }


def resolve_omniglot(dataset_name: str, values: Values, splits: Splits | None = None) -> Config:
    """Returns Omniglot's settings."""
    return resolve_tables(
        dataset_name,
        values,
        lambda shots: {"split": "vinyals", "queries": _limit_queries(shots, shots)},
        default=_make_default_table,
        paper=_make_paper_table,
    )


def resolve_glyphs(dataset_name: str, values: Values, splits: Splits | None = None) -> Config:
    """Returns Omniglot's settings, with fewer steps in the default preset."""
    config = resolve_omniglot(dataset_name, values)
    is_shortened = config.preset == "default" and "steps" not in values
    steps = min(config.steps // 2, _MAX_GLYPH_STEPS) if is_shortened else config.steps
    return config.replace(split="synthetic", pixels="grey", steps=steps)
