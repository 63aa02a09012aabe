"""Training on the data loaders of PyTorch, torchdata, Grain and TensorFlow."""

import multiprocessing

import jax
import numpy as np
import pytest

import metajax
from metajax import Batch, InputError, Task
from tests.test_streams import (
    assert_trained_on,
    generate_tasks,
    make_task,
    raise_interrupt,
    run_experiment,
    run_training,
)

pytestmark = pytest.mark.peer
multiprocessing.set_forkserver_preload(["torch", __name__])  # Each worker would import them again.


class TaskDataset:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return make_task(index, is_ragged=True)


def test_pytorch_workers_feed_training_and_exit():
    from torch.utils.data import DataLoader

    loader = DataLoader(TaskDataset(), batch_size=None, num_workers=2)
    trained = run_training(loader, 12)
    assert not multiprocessing.active_children()
    with pytest.raises(KeyboardInterrupt):
        run_training(loader, 45, resume_from=trained, callback=raise_interrupt)
    assert not multiprocessing.active_children()
    trained = run_training(loader, 25, resume_from=metajax.recover_state())
    assert_trained_on(trained.params, generate_tasks(50, is_ragged=True))


def test_pytorch_conversions_and_stacking():
    import torch
    from torch.utils.data import DataLoader

    inputs = {"x": torch.ones(3, requires_grad=True), "pair": (torch.ones(3).bfloat16(), 0.5)}
    task = Task(*[Batch(inputs | {"code": metajax.PerTask(torch.ones(2))}, np.arange(3))] * 2)
    (converted, _) = metajax.data.tasks.streams.Episodes(DataLoader([task] * 2, None), None)
    dtypes = [leaf.dtype.name for leaf in jax.tree.leaves(converted.support)]
    assert dtypes == ["float32", "bfloat16", "float32", "float32", "int32"]
    with pytest.raises(InputError, match="batch_size=None"):
        run_training(DataLoader(TaskDataset()), 1)
    with pytest.raises(InputError, match=r"got a list.*batch_size=None"):
        run_training(DataLoader(TaskDataset(), 2, collate_fn=list), 1)


def assert_resumes_from_state(path, make_loader, caplog):
    run_experiment(path / "run", make_loader(0), 0)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(path / "run", make_loader(0), 25, callback=raise_interrupt)
    outcome = run_experiment(path / "run", make_loader(1), 25)
    tasks = (
        jax.tree.map(np.asarray, task) for task, _ in zip(make_loader(0), range(50), strict=False)
    )
    assert_trained_on(outcome.params, tasks)
    assert "not saved" not in caplog.text


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_stateful_data_loader_resumes_its_shuffle(tmp_path, caplog, worker_count):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make_loader(seed):
        torch.manual_seed(seed)
        return StatefulDataLoader(TaskDataset(), None, shuffle=True, num_workers=worker_count)

    assert_resumes_from_state(tmp_path, make_loader, caplog)


def test_grain_iterator_resumes(tmp_path, caplog):
    import grain

    dataset = grain.MapDataset.source(TaskDataset()).shuffle(seed=0).repeat()
    assert_resumes_from_state(tmp_path, lambda _: dataset.to_iter_dataset(), caplog)


def test_tf_data_feeds_training():
    import tensorflow as tf

    spec = Batch(*[tf.TensorSpec([None], tf.float64)] * 2)[:2]
    pairs = lambda: ((s[:2], q[:2]) for s, q in generate_tasks(is_ragged=True))
    dataset = tf.data.Dataset.from_generator(pairs, output_signature=(spec, spec))
    dataset = dataset.map(lambda support, query: Task(Batch(*support), Batch(*query)))
    trained = run_training(dataset, 25, resume_from=run_training(dataset, 12))
    assert_trained_on(trained.params, generate_tasks(50, is_ragged=True))
