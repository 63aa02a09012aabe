"""Presets for CIFAR-FS and mini-ImageNet."""

import functools

from experiments.presets import Row, Splits, make_gradient_rows, papers, resolve_tables
from metajax.registry.config import Config
from metajax.registry.options import Values

_MINI_TRAIN_CLASS_COUNT = 64
_MINI_PRETRAIN_STEPS = 2800
_HEAD_METHODS = ("protonet", "r2d2", "metaoptnet")


def _make_cold_start_table(ways: int, shots: int) -> dict[str, Row]:
    """Returns the rows that train Conv-4 from random weights on small photos."""
    shared = {
        "steps": 1600,
        "steps_per_call": 5,
        "validations": 5,
        "optimizer": "muon",
        "outer_lr": 5e-3,
        "weight_decay": 0.1,
        "flip": True,
        "crop": 2,
    }
    rows = make_gradient_rows(
        {**shared, "train_queries": max(2, 40 // ways), "meta_batch": 4}, ways
    )
    head_method = {
        **shared,
        "meta_batch": 2,
        "train_ways": max(ways, 16),
        "train_shots": 3,
        "train_queries": 2,
        "bn_momentum": 0.9,
        "feature_norm": 1.0,
    }
    solver_method = {**head_method, "steps": 3200, "crop": 1}
    return {
        **rows,
        "reptile": {
            **rows["reptile"],
            "train_shots": 9,
            "inner_batch": 3 * ways,
            "inner_steps": 3,
            "inner_lr": 0.05,
        },
        "protonet": {**head_method, "scale": 10.0},
        "r2d2": {**solver_method, "scale": 200.0, "ridge": 1.0},
        "metaoptnet": {**solver_method, "scale": 100.0, "svm_cost": 1.0, "feature_norm": 0.2},
        "pretrain": {
            **head_method,
            "head": "centroid",
            "feature_norm": 0.0,
            "eval_inner_steps": 20,
        },
    }


def _make_warm_start_table(ways: int, shots: int) -> dict[str, Row]:
    """Returns the rows that meta-train a pre-trained network briefly."""
    changes = {"network": "pyramid", "steps": 160, "outer_lr": 2e-3, "validations": 2}
    # Training does not depend on the test's shots, so one run serves every test.
    rows = {
        algo: {"train_shots": 1, **row, **changes}
        for algo, row in _make_cold_start_table(ways, shots).items()
    }
    one_shot = {"meta_batch": 4, "train_ways": ways, "train_shots": 1}
    one_shot["train_queries"] = rows["maml"]["train_queries"]
    return {**rows, "protonet": {**rows["protonet"], **one_shot, "scale": 4.0}}


def _is_warm_start(values: Values, default: bool) -> bool:
    return bool(values.get("pretrain_steps", default)) and not values.get("backbone")


def _make_cifar_default_table(values: Values, ways: int, shots: int) -> dict[str, Row]:
    make_table = _make_warm_start_table if _is_warm_start(values, False) else _make_cold_start_table
    return make_table(ways, shots)


def _make_mini_default_table(
    values: Values, splits: Splits | None, ways: int, shots: int
) -> dict[str, Row]:
    def change_rows(rows: dict[str, Row], **changes: int) -> dict[str, Row]:
        return {algo: {**row, "filters": 32, "crop": 6, **changes} for algo, row in rows.items()}

    cold_rows = change_rows(_make_cold_start_table(ways, shots))
    if values.get("backbone"):
        return cold_rows
    # A registered data set can use this preset with fewer classes.
    class_count = len(splits["train"]) if splits else _MINI_TRAIN_CLASS_COUNT
    pretrain = {
        **cold_rows["pretrain"],
        "head": "cosine",
        "network": "pyramid",
        "steps": _MINI_PRETRAIN_STEPS,
        "outer_lr": 0.01,
        "cosine_scale": 6.0,  # Larger scales fit the training classes better, and new ones worse.
        "train_ways": min(class_count, _MINI_TRAIN_CLASS_COUNT),
        "train_shots": 2,
        "train_queries": 0,
    }
    warm_rows = change_rows(
        _make_warm_start_table(ways, shots), pretrain_steps=_MINI_PRETRAIN_STEPS
    )
    # The gradient methods stay cold, because MAML scores less from this warm start at one shot.
    rows = {
        algo: warm_rows[algo] if _is_warm_start(values, algo in _HEAD_METHODS) else cold_row
        for algo, cold_row in cold_rows.items()
    }
    return {**rows, "pretrain": pretrain}


def _make_mini_paper_table(ways: int, shots: int) -> dict[str, Row]:
    is_one_shot = shots == 1
    maml = {
        **papers.MAML,
        "network": "maml-conv4",
        "filters": 32,
        "head_init": "glorot",
        "inner_lr": 0.01 * ways,  # The stated 0.01, for a mean loss.
        "inner_steps": 5,
        "eval_inner_steps": 10,
        "meta_batch": 4 if is_one_shot else 2,
        "queries": shots,
        "clip": 10 * shots / (15 * ways),  # The stated 10, for a mean loss.
        "steps_per_call": 5,
    }
    rows = papers.make_maml_rows(maml)
    return {
        **rows,
        "maml++": {**rows["maml++"], "filters": 48, "meta_batch": 2},
        "reptile": {
            **papers.REPTILE,
            "network": "reptile-conv4",
            "filters": 32,
            "train_shots": 15,
            "inner_steps": 8,
            "eval_inner_batch": 5 if is_one_shot else 15,
        },
        "protonet": {
            **papers.PROTONET,
            "train_ways": 30 if is_one_shot else 20,
            "eval_episodes": 600,
            "steps_per_call": 1,
        },
        "r2d2": {
            **papers.R2D2,
            "train_ways": 16,
            "train_queries": 6,
            "dropout": 0.1,
            "scale": 1e-4,
        },
        "metaoptnet": {**papers.METAOPTNET, "train_shots": 15, "crop": 8, "label_smoothing": 0.1},
        "pretrain": {
            **papers.make_pretrain_row(ways, shots),
            "steps": 960_000,
            "crop": 8,
            "flip": True,
            "jitter": 0.4,
        },
    }


def _make_cifar_paper_table(ways: int, shots: int) -> dict[str, Row]:
    # The published MAML and ProtoNet figures on CIFAR-FS use their mini-ImageNet settings.
    mini_rows = _make_mini_paper_table(ways, shots)
    return {
        **{algo: mini_rows[algo] for algo in ("maml", "fomaml", "protonet")},
        "r2d2": {**papers.R2D2, "train_ways": 20, "train_queries": 3, "dropout": 0.4},
        "metaoptnet": {**papers.METAOPTNET, "train_shots": 5, "crop": 4},
    }


def resolve_cifar_fs(dataset_name: str, values: Values, splits: Splits | None = None) -> Config:
    """Returns CIFAR-FS's settings."""
    return resolve_tables(
        dataset_name,
        values,
        lambda shots: {},
        default=functools.partial(_make_cifar_default_table, values),
        paper=_make_cifar_paper_table,
    )


def resolve_mini_imagenet(
    dataset_name: str, values: Values, splits: Splits | None = None
) -> Config:
    """Returns mini-ImageNet's settings."""
    return resolve_tables(
        dataset_name,
        values,
        lambda shots: {"split": "ravi"},
        default=functools.partial(_make_mini_default_table, values, splits),
        paper=_make_mini_paper_table,
    )
