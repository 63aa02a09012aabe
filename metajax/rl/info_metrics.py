"""The reduction of an environment's per-step `info` values to a metric of each episode."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from metajax import trees
from metajax.types import InputError, Metrics, PyTree

_SUCCESS_NAMES = ("success", "is_success")  # Environments often give these flags as floats.
_RESERVED_NAMES = ("return", "kl", "loss", "step", "seconds_per_step", "dropped_steps")


def _select_last(values: jax.Array) -> jax.Array:
    return values[jnp.where(jnp.isnan(values), 0, jnp.arange(len(values))).max()]


# Each reduces `(horizon,)` values, which are NaN at the steps that do not count.
_REDUCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "any": lambda values: (jnp.nan_to_num(values) != 0).any().astype(values.dtype),
    "sum": jnp.nansum,
    "mean": jnp.nanmean,
    "last": _select_last,
    "max": jnp.nanmax,
    "min": jnp.nanmin,
}


def choose_reduction(name: str, value: PyTree) -> str:
    """Returns the default reduction: "any" for booleans and success flags, and else "mean"."""
    return "any" if name in _SUCCESS_NAMES or jnp.result_type(value) == jnp.bool_ else "mean"


def check_reductions(reductions: Mapping[str, str]) -> None:
    """Raises `InputError` unless `reductions` maps names to known reductions."""
    if not isinstance(reductions, Mapping) or any(
        reduction not in _REDUCTIONS for reduction in reductions.values()
    ):
        raise InputError(
            f"Expected info_reductions to map info keys to one of {list(_REDUCTIONS)}; "
            f"got {reductions!r}."
        )


def reduce_info(info: PyTree, mask: jax.Array, reductions: Mapping[str, str]) -> Metrics:
    """Reduces `(episodes, horizon)` values to `(episodes,)`, without masked steps and NaNs."""
    check_reductions(reductions)
    values_by_name = {trees.format_path(path): x for path, x in jax.tree.leaves_with_path(info)}
    if unknown_names := reductions.keys() - values_by_name.keys():
        raise InputError(
            f"Expected the keys of info_reductions to be among those of info, "
            f"{list(values_by_name)}; got {sorted(unknown_names)}."
        )
    metrics = {}
    for name, values in values_by_name.items():
        reduce_episode = _REDUCTIONS[reductions.get(name) or choose_reduction(name, values)]
        is_reserved = name in _RESERVED_NAMES or name.startswith("val_") or name.endswith("_before")
        metrics[f"info_{name}" if is_reserved else name] = jax.vmap(reduce_episode)(
            jnp.where(mask, jnp.asarray(values, float), jnp.nan)
        )
    return metrics


def average_info(info: Metrics | None, axis: int) -> Metrics:
    """Averages each metric along `axis`, over the entries that have a value."""
    return jax.tree.map(functools.partial(jnp.nanmean, axis=axis), info or {})
