"""Presets as data: for each data set, the settings of each method."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from metajax.data.tasks.episodes import Classes
from metajax.registry.catalog import METHODS
from metajax.registry.config import Config, create_config
from metajax.registry.options import Values
from metajax.types import InputError

type Row = dict[str, Any]
"""Option values by name. `Config` validates them."""
type Table = Callable[[int, int], dict[str, Row]]
"""`(ways, shots) ->` a row for each method."""
type Splits = Mapping[str, Classes]
type Preset = Callable[[str, Values, Splits | None], Config]
"""`(dataset_name, explicit_values, loaded_splits) ->` the settings of a run."""

_ON_BACKBONE_FEATURES: Row = {
    "network": "none",
    "optimizer": "adam",
    "steps": 300,
    "crop": 0,
    "flip": False,
    "jitter": 0.0,
    "mirror": False,
}


def override_row(row: Row, values: Values) -> Row:
    """Returns `row` under explicit `values`. By default, a test has at least training's steps."""
    eval_inner_steps = max(row.get("eval_inner_steps", 1), int(values.get("inner_steps", 0)))
    row = {**row, "eval_inner_steps": eval_inner_steps}
    if row.get("pretrain_steps"):  # A short trial should not wait for the whole pre-training.
        fraction = min(1, int(values.get("steps", row["steps"])) / row["steps"])
        row["pretrain_steps"] = max(1, round(fraction * row["pretrain_steps"]))
    return {**row, **values}


def resolve_tables(
    dataset_name: str, values: Values, make_base_row: Callable[[int], Row], **tables: Table
) -> Config:
    """Layers `make_base_row(shots)`, the method's row in the chosen table, and `values`."""
    config = create_config(values, dataset_name)
    rows = tables[config.preset](config.ways, config.shots)
    base_preset = METHODS[config.algo].base_preset
    method_row = rows.get(config.algo, rows.get(base_preset or ""))
    if method_row is None:
        raise InputError(
            f"There is no {config.preset} preset for {config.algo} on {dataset_name}; expected "
            f"--algo, or its entry's base_preset ({base_preset}), among {', '.join(rows)}."
        )
    row = {
        "train_ways": config.ways,
        "train_shots": config.shots,
        "val_shots": config.shots,
        **make_base_row(config.shots),
        **method_row,
        **(_ON_BACKBONE_FEATURES if config.backbone else {}),
    }
    return create_config(override_row(row, values), dataset_name)


def make_gradient_rows(base_row: Row, ways: int) -> dict[str, Row]:
    """Returns our rows for MAML, its variants and Reptile, as changes to `base_row`."""
    inner_lr = 0.5
    # With more ways, the first step leaves more errors, so a second one would overshoot further.
    later_rate = min(1.0, 5 / ways)
    maml = {
        **base_row,
        # From a zero head, one step then gives logits of ten times a cosine, at any ways. A higher
        # rate would do the same for the head, but destabilise the layers below it.
        "feature_norm": math.sqrt(20 * ways),
        "inner_lr": inner_lr,
        "eval_inner_steps": 3,
        "later_rate": later_rate,
        "transductive": True,
    }
    # Without second derivatives, the head's meta-gradient is only noise.
    first_order = {**maml, "freeze_head": True}
    return {
        "maml": maml,
        "fomaml": first_order,
        "reptile": {
            **first_order,
            "feature_norm": 0.0,
            "later_rate": 1.0,
            "train_queries": 0,
            "eval_inner_steps": 5,
        },
        "anil": {**maml},
        "metasgd": {**maml, "eval_inner_steps": 1},
        "maml++": {**maml, "inner_steps": 2, "eval_inner_steps": 2, "anneal_steps": 1000},
        "imaml": {
            **first_order,
            "inner_steps": 2,
            "eval_inner_steps": 2,
            # iMAML trains its second step and learns no rates, so both steps must be shorter.
            "inner_lr": inner_lr * math.sqrt(later_rate),
            "strength": 0.5,
            "cg_steps": 2,
            "damping": 10.0,
        },
    }
