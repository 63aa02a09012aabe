"""Jobs on several hosts, as processes on the loopback interface."""

import contextlib
import json
import os
import types

import jax
import numpy as np
import pytest
from PIL import Image

import metajax
from experiments import command
from tests.test_dinov2 import write_small_dinov2
from tests.test_fault_tolerance import find_free_address, start_process


@pytest.mark.parametrize("variable", [None, "127.0.0.1:1234"])
def test_coordinator_honours_bind_address_variable(monkeypatch, variable):
    flags = types.SimpleNamespace(coordinator="localhost:1234", num_processes=2, process_id=0)
    options = {}
    monkeypatch.setattr(command, "FLAGS", flags)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **kwargs: options.update(kwargs))
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable or "")
    command._initialize_processes()
    assert options["coordinator_bind_address"] == (variable or flags.coordinator)


@pytest.mark.slow
def test_backbone_run_completes_when_one_host_has_cached_features(tmp_path, monkeypatch):
    rng, data_directory, backbone = np.random.default_rng(0), tmp_path / "data", tmp_path / "dino"
    write_small_dinov2(backbone)
    for index in range(8):
        (data_directory / f"class{index % 4}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        image.save(data_directory / f"class{index % 4}" / f"{index}.png")

    def load_features(process_index):
        monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / f"cache{process_index}"))
        with jax.numpy_rank_promotion("allow"):
            splits = metajax.load_image_classes(data_directory, backbone=backbone, ways=2)
        return splits["test"].examples

    expected_features = load_features(0)
    flags = f"""--algo=protonet --ways=2 --train_ways=2 --shots=1 --train_shots=1 --queries=1
        --train_queries=1 --steps=0 --eval_episodes=2 --num_processes=2
        --coordinator={find_free_address()}""".split()
    paths = {"data_dir": data_directory, "backbone": backbone, "run_dir": tmp_path / "run"}
    flags += [f"--{name}={path}" for name, path in paths.items()]
    with contextlib.ExitStack() as stack:
        jobs = []
        for index in range(2):
            variables = {"METAJAX_CACHE": f"{tmp_path}/cache{index}", "JAX_NUM_CPU_DEVICES": "1"}
            arguments = "experiments.images", *flags, f"--process_id={index}"
            jobs.append(stack.enter_context(start_process(*arguments, env=os.environ | variables)))
        assert [job.wait(300) for job in jobs] == [0, 0]
    assert json.loads((tmp_path / "run" / "result.json").read_text())["summary"]
    assert load_features(1) == pytest.approx(expected_features, abs=1e-5)
