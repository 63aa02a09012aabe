"""Writes every learner's meta-gradient: `python -m tests.meta_gradients FILE [ADDRESS PROCESS]`."""

import functools
import sys

import jax
import numpy as np
import optax

if __name__ == "__main__":
    output_path, *cluster_args = sys.argv[1:]
    if cluster_args:
        address, process_id = cluster_args
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, int(process_id), **options)

    from metajax import outer_loop
    from tests.support import LEARNERS, make_sampler

    results = {"devices": jax.device_count()}
    for name in (name for name in LEARNERS if "-" not in name):
        sampler = outer_loop.replicate_sampler(make_sampler(global_labels=name == "pretrain"))
        train_state = outer_loop.init(LEARNERS[name], sampler, optax.sgd(0.1))
        compute_gradient = jax.jit(
            functools.partial(outer_loop.compute_meta_gradient, LEARNERS[name], meta_batch=7)
        )
        grads, state, _ = jax.device_get(compute_gradient(sampler, train_state))
        results[name] = np.concatenate([np.ravel(x) for x in jax.tree.leaves((grads, state))])
    np.savez(output_path, **results)
