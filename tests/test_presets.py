"""Presets, and the flags that override them."""

import functools

import pytest

from experiments.presets.rl import resolve_rl
from experiments.supervised import resolve_config
from metajax import InputError
from metajax.registry.catalog import METHODS


def test_rl_preset_matches_optimizer_and_refuses_unused_flags():
    assert resolve_rl({"algo": "reptile"}).outer_lr == 1
    assert resolve_rl({"algo": "reptile", "optimizer": "adam"}).outer_lr == 1e-3
    assert resolve_rl({"optimizer": "adam", "outer_lr": 0.1}).outer_lr == 0.1
    with pytest.raises(InputError, match=r"--outer_lr=0\.1 has no effect .* --optimizer=trpo"):
        resolve_rl({"outer_lr": 0.1})


def test_presets_resolve_and_explicit_values_override_them():
    for dataset_name in ("omniglot", "glyphs", "cifar_fs", "mini_imagenet"):
        for algo in METHODS:
            config = resolve_config(
                dataset_name, {"algo": algo, "ways": 20, "shots": 5, "outer_lr": 0.125, "steps": 7}
            )
            assert (config.outer_lr, config.steps, config.ways) == (0.125, 7, 20)
    assert [resolve_config("omniglot", {"shots": k}).queries for k in (1, 5, 15)] == [1, 5, 5]
    assert resolve_config("cifar_fs", {"shots": 5}).queries == 15
    assert resolve_rl({"env": "ant_dir", "preset": "paper"}).test_rates == [0.1, 0.001, 0.001]
    with pytest.raises(InputError, match="no paper preset for metaoptnet"):
        resolve_config("omniglot", {"algo": "metaoptnet", "preset": "paper"})
    with pytest.raises(InputError, match="no default preset for protonet"):
        resolve_config("sinusoid", {"algo": "protonet"})


def test_eval_inner_steps_default_to_at_least_inner_steps():
    presets = [
        functools.partial(resolve_config, name) for name in ("omniglot", "images", "sinusoid")
    ]
    for preset in (*presets, resolve_rl):
        default_steps = preset({}).eval_inner_steps
        assert preset({"inner_steps": 2}).eval_inner_steps == default_steps
        assert preset({"inner_steps": 12}).eval_inner_steps == 12
        assert preset({"inner_steps": 12, "eval_inner_steps": 2}).eval_inner_steps == 2


def test_paper_rl_baseline_uses_maml_rates():
    maml, baseline = (
        resolve_rl({"algo": algo, "preset": "paper"}) for algo in ("maml", "pretrain")
    )
    assert (baseline.steps, baseline.test_rates) == (maml.steps, [0.5, 0.25, 0.25])
