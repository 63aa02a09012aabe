"""Workload definitions. JAX and PyTorch workers both import this module, so it imports neither."""

import math
from typing import NamedTuple


class Workload(NamedTuple):
    """The specification of one timed unit of work: an outer step with Adam, or an evaluation.

    Attributes:
        input_shape: the shape of one example, `(height, width, channels)` for an image.
        task_count: the meta-batch size, or the number of evaluation episodes.
        filters: the channel count of a convolution, or the width of an MLP's hidden layer.
        is_evaluation: whether to adapt to and score each task, without an outer step.
        device: "cpu" or "gpu".
        precision: "float32" or "tf32", for matrix products and convolutions on a GPU.
    """

    algo: str
    network: str
    input_shape: tuple[int, ...]
    task_count: int
    ways: int
    shots: int
    queries: int
    filters: int = 64
    inner_steps: int = 1
    inner_lr: float = 0.1
    is_evaluation: bool = False
    device: str = "cpu"
    precision: str = "float32"

    @property
    def has_images(self) -> bool:
        """Returns whether the inputs are images."""
        return len(self.input_shape) == 3

    @property
    def is_second_order(self) -> bool:
        """Returns whether the workload differentiates through the inner steps' gradients."""
        return self.algo == "maml" and not self.is_evaluation

    def count_flops(self) -> int:
        """Counts the FLOPs of the network's matrix products, in forward and backward passes."""
        first_layer_macs, *other_layer_macs = _count_layer_macs(self)
        forward_flops = 2 * (first_layer_macs + sum(other_layer_macs))
        gradient_flops = 3 * forward_flops - 2 * first_layer_macs  # The inputs need no gradient.
        support_flops = gradient_flops
        if self.is_second_order:
            support_flops += 2 * gradient_flops - 4 * first_layer_macs
        if self.algo == "reptile":
            query_flops = 0
        else:
            query_flops = forward_flops if self.is_evaluation else gradient_flops
        class_flops = self.inner_steps * self.shots * support_flops + self.queries * query_flops
        return self.task_count * self.ways * class_flops

    def list_peers(self) -> list[str]:
        """Returns the names of the PyTorch implementations that support this workload."""
        if self.algo == "trpo":
            return ["torch"]
        if self.algo not in ("maml", "fomaml", "reptile"):
            return ["torch", "torch.compile"]
        libraries = [] if self.algo == "reptile" else ["torchopt", "higher"]
        return ["torch", "torch.func", "torch.compile", *libraries]


def _count_layer_macs(workload: Workload) -> list[int]:
    """Counts each layer's multiply-accumulate operations (MACs) for one example."""
    network, filters = workload.network, workload.filters
    if network == "mlp":
        return [workload.input_shape[0] * filters, filters**2, filters]
    layer_macs = []
    image_size, _, in_channels = workload.input_shape
    for out_channels in (64, 160, 320, 640) if network == "resnet12" else [filters] * 4:
        if network == "strided":
            image_size = math.ceil(image_size / 2)
        layer_macs.append(image_size**2 * 9 * in_channels * out_channels)
        if network == "resnet12":  # Two more 3x3 convolutions, and the 1x1 shortcut.
            layer_macs.append(image_size**2 * (18 * out_channels + in_channels) * out_channels)
        if network != "strided":
            image_size //= 2
        in_channels = out_channels
    return layer_macs


_OMNIGLOT_SHAPE, _CIFAR_SHAPE = (28, 28, 1), (32, 32, 3)
# (input_shape, task_count, ways, shots, queries) for the methods that fit a head.
_HEAD_EPISODES = {"omniglot": (_OMNIGLOT_SHAPE, 2, 20, 1, 5), "cifar": (_CIFAR_SHAPE, 4, 5, 5, 6)}

# Workloads with several inner steps use a small `inner_lr`: a large one amplifies rounding errors
# beyond the tolerance of the reference check. `inner_lr` does not affect the FLOP count.
WORKLOADS = {
    "sinusoid": Workload("maml", "mlp", (1,), 25, 1, 10, 10, filters=40, inner_lr=0.01),
    "omniglot-5": Workload("maml", "strided", _OMNIGLOT_SHAPE, 32, 5, 1, 1),
    "omniglot-20": Workload(
        "maml", "strided", _OMNIGLOT_SHAPE, 16, 20, 1, 1, inner_steps=5, inner_lr=1e-3
    ),
    "mini": Workload("maml", "conv4", (84, 84, 3), 4, 5, 1, 15, 32, inner_steps=5, inner_lr=0.001),
    "fomaml": Workload("fomaml", "strided", _OMNIGLOT_SHAPE, 32, 5, 1, 1),
    "reptile": Workload(
        "reptile", "strided", _OMNIGLOT_SHAPE, 5, 5, 2, 1, inner_steps=5, inner_lr=1e-3
    ),
    "test-600": Workload(
        "maml", "strided", _OMNIGLOT_SHAPE, 600, 5, 1, 1, inner_steps=3, is_evaluation=True
    ),
    **{
        f"{algo}-{dataset}": Workload(algo, "conv4", *episode)
        for algo in ("protonet", "r2d2", "metaoptnet")
        for dataset, episode in _HEAD_EPISODES.items()
    },
    "resnet12-cifar": Workload("metaoptnet", "resnet12", _CIFAR_SHAPE, 2, 5, 5, 6),
    # 20 rollouts before and after adaptation; the outer optimiser is TRPO.
    "navigation": Workload("trpo", "mlp", (2,), 20, 1, 20, 20, inner_lr=0.5),
    "untuned": Workload("maml", "conv4", (40, 40, 3), 7, 7, 3, 3, 48, inner_steps=2, inner_lr=1e-3),
    # No convolution form or threshold was tuned on these three.
    "untuned-fomaml": Workload("fomaml", "conv4", (48, 48, 1), 6, 10, 2, 2, 24, 3, 1e-3),
    "untuned-protonet": Workload("protonet", "conv4", (64, 64, 3), 3, 8, 2, 4, 40),
    "untuned-strided": Workload("maml", "strided", (36, 36, 3), 12, 4, 4, 2, 96),
}
GPU_WORKLOADS = ("omniglot-5", "omniglot-20", "mini")
SCALING_WORKLOADS = {
    f"{task_count} tasks, {inner_steps} inner": WORKLOADS["omniglot-5"]._replace(
        task_count=task_count, inner_steps=inner_steps
    )
    for task_count, inner_steps in ((32, 1), (320, 1), (4, 5), (4, 50))
}
