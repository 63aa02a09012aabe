"""Bilevel workloads. JAX and PyTorch workers both import this module, so it imports neither."""

from typing import NamedTuple

INNER_LR = 0.01
HEAD_COUNT = 4


class BilevelWorkload(NamedTuple):
    """The gradient of a query loss in the initial weights, after SGD steps on a support batch.

    Attributes:
        input_shape: the shape of a batch, which is also that of the query batch.
        class_count: the number of outputs, and of token types.
        width: the channel count of a hidden layer; in the U-Net, of the outermost one.
        depth: the number of blocks, hidden layers or resolutions.
    """

    model: str
    input_shape: tuple[int, ...]
    class_count: int
    width: int
    depth: int
    inner_steps: int = 5


BILEVEL_WORKLOADS = {
    "transformer": BilevelWorkload("transformer", (4, 128), 256, width=128, depth=6),
    "mlp": BilevelWorkload("mlp", (512, 256), 10, width=256, depth=4),
    "lstm": BilevelWorkload("lstm", (32, 32), 64, width=128, depth=1),
    "unet": BilevelWorkload("unet", (4, 32, 32, 3), 4, width=16, depth=3),
}
