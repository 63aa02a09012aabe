"""The bilevel workloads in PyTorch, on the weights and batches of the JAX contender."""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.bilevel.workloads import HEAD_COUNT, INNER_LR, BilevelWorkload

type Params = dict[str, Tensor]
"""Weights by their Flax path. They keep Flax's shapes, so the gradients compare directly."""
type Examples = tuple[Tensor, Tensor]
type LossFn = Callable[[Params, Examples], Tensor]


def _apply_dense(params: Params, name: str, x: Tensor) -> Tensor:
    kernel = params[f"{name}/kernel"].reshape(x.shape[-1], -1)
    return functional.linear(x, kernel.T, params[f"{name}/bias"].flatten())


def _apply_transformer(workload: BilevelWorkload, params: Params, tokens: Tensor) -> Tensor:
    def normalize(x: Tensor, index: int) -> Tensor:
        scale, bias = (params[f"LayerNorm_{index}/{name}"] for name in ("scale", "bias"))
        return functional.layer_norm(x, scale.shape, scale, bias, 1e-6)

    x = functional.embedding(tokens, params["Embed_0/embedding"]) + params["Embed_1/embedding"]
    for layer in range(workload.depth):
        attention, normalized = f"MultiHeadDotProductAttention_{layer}", normalize(x, 2 * layer)
        query, key, value = (
            _apply_dense(params, f"{attention}/{name}", normalized)
            .unflatten(-1, (HEAD_COUNT, -1))
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + _apply_dense(params, f"{attention}/out", heads.transpose(1, 2).flatten(2))
        hidden = _apply_dense(params, f"Dense_{2 * layer}", normalize(x, 2 * layer + 1))
        hidden = functional.gelu(hidden, approximate="tanh")
        x = x + _apply_dense(params, f"Dense_{2 * layer + 1}", hidden)
    return _apply_dense(params, f"Dense_{2 * workload.depth}", normalize(x, 2 * workload.depth))


def _apply_mlp(workload: BilevelWorkload, params: Params, x: Tensor) -> Tensor:
    for layer in range(workload.depth):
        x = _apply_dense(params, f"Dense_{layer}", x).relu()
    return _apply_dense(params, f"Dense_{workload.depth}", x)


def _apply_lstm(workload: BilevelWorkload, params: Params, tokens: Tensor) -> Tensor:
    input_kernel, hidden_kernel, bias = (
        torch.cat([params[f"OptimizedLSTMCell_0/{source}{gate}/{name}"] for gate in "ifgo"], -1)
        for source, name in (("i", "kernel"), ("h", "kernel"), ("h", "bias"))
    )
    embeddings = functional.embedding(tokens, params["Embed_0/embedding"])
    hidden = cell = torch.zeros(len(tokens), workload.width)
    outputs = []
    for projection in functional.linear(embeddings, input_kernel.T, bias).unbind(1):
        gates = torch.addmm(projection, hidden, hidden_kernel)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return _apply_dense(params, "Dense_0", torch.stack(outputs, 1))


def _apply_unet(workload: BilevelWorkload, params: Params, images: Tensor) -> Tensor:
    layer_indices = itertools.count()

    def apply_block(x: Tensor) -> Tensor:
        for _ in range(2):
            name = f"Conv_{next(layer_indices)}"
            kernel = params[f"{name}/kernel"].permute(3, 2, 0, 1)
            x = functional.silu(functional.conv2d(x, kernel, params[f"{name}/bias"], padding=1))
        return x

    x, skips = images.permute(0, 3, 1, 2), []  # Channels stay last in memory, as oneDNN prefers.
    for _ in range(workload.depth - 1):
        skips.append(apply_block(x))
        x = functional.avg_pool2d(skips[-1], 2)
    x = apply_block(x)
    for skip in reversed(skips):
        x = apply_block(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1))
    return _apply_dense(params, "Dense_0", x.permute(0, 2, 3, 1))


_MODELS = {
    "transformer": _apply_transformer,
    "mlp": _apply_mlp,
    "lstm": _apply_lstm,
    "unet": _apply_unet,
}


def _compute_loss(workload: BilevelWorkload, params: Params, examples: Examples) -> Tensor:
    logits = _MODELS[workload.model](workload, params, examples[0])
    return functional.cross_entropy(logits.flatten(0, -2), examples[1].flatten())


def _differentiate(loss: Tensor, params: Params, create_graph: bool = False) -> Params:
    grads = torch.autograd.grad(loss, list(params.values()), create_graph=create_graph)
    return dict(zip(params, grads, strict=True))


def _apply_gradient(params: Params, grads: Params) -> Params:
    return {path: param - INNER_LR * grads[path] for path, param in params.items()}


def _compute_with_autograd(
    loss_fn: LossFn, steps: int, params: Params, support: Examples, query: Examples
) -> Params:
    adapted = params = {path: param.detach().requires_grad_() for path, param in params.items()}
    for _ in range(steps):
        adapted = _apply_gradient(adapted, _differentiate(loss_fn(adapted, support), adapted, True))
    return _differentiate(loss_fn(adapted, query), params)


def _compute_with_torchopt(
    loss_fn: LossFn, steps: int, params: Params, support: Examples, query: Examples
) -> Params:
    import torchopt

    adapted = params = {path: param.detach().requires_grad_() for path, param in params.items()}
    optimizer = torchopt.sgd(INNER_LR)
    optimizer_state = optimizer.init(params)
    for _ in range(steps):
        grads = _differentiate(loss_fn(adapted, support), adapted, True)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, inplace=False)
        adapted = torchopt.apply_updates(adapted, updates, inplace=False)
    return _differentiate(loss_fn(adapted, query), params)


def _run_functional_step(loss_fn: LossFn, params: Params, support: Examples) -> Params:
    return _apply_gradient(params, torch.func.grad(loss_fn)(params, support))


def _compute_with_func(
    loss_fn: LossFn, steps: int, params: Params, support: Examples, query: Examples
) -> Params:
    def compute_outer_loss(params: Params) -> Tensor:
        for _ in range(steps):
            params = _run_functional_step(loss_fn, params, support)
        return loss_fn(params, query)

    return torch.func.grad(compute_outer_loss)(params)


def _compute_with_compiled_steps(
    loss_fn: LossFn, steps: int, params: Params, support: Examples, query: Examples
) -> Params:
    """Compiles one step and its backward pass; the whole loop would compile `steps` copies."""
    adapted = params = {path: param.detach().requires_grad_() for path, param in params.items()}
    for _ in range(steps):
        adapted = _run_compiled_step(loss_fn, adapted, support)
    return _differentiate(_compute_compiled_loss(loss_fn, adapted, query), params)


_run_compiled_step = torch.compile(_run_functional_step, fullgraph=True)
_compute_compiled_loss = torch.compile(lambda loss_fn, *args: loss_fn(*args), fullgraph=True)
_GRADIENT_FUNCTIONS = {
    "torch": _compute_with_autograd,
    "torch.func": _compute_with_func,
    "torch.compile": _compute_with_compiled_steps,
    "torchopt": _compute_with_torchopt,
}


class Contender:
    """A PyTorch peer: `torch`, `torch.func`, `torch.compile` or `torchopt`."""

    repeat_count = 1

    def __init__(self, name: str, workload: BilevelWorkload, reference_path: Path) -> None:
        tensors = {path: torch.from_numpy(array) for path, array in np.load(reference_path).items()}
        params, self.expected = (
            {path.removeprefix(prefix): x for path, x in tensors.items() if path.startswith(prefix)}
            for prefix in ("params/", "expected/")
        )
        batches = [
            (tensors[f"{batch}/inputs"], tensors[f"{batch}/targets"].long())
            for batch in ("support", "query")
        ]
        function, loss_fn = _GRADIENT_FUNCTIONS[name], functools.partial(_compute_loss, workload)
        self.function = functools.partial(function, loss_fn, workload.inner_steps, params, *batches)

    def _compute_gradient(self) -> Params:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            return self.function()

    def run_workload(self) -> None:
        """Computes the meta-gradient."""
        self._compute_gradient()

    compile_step = run_workload

    def measure_bytes(self) -> int:
        """Returns the peak size of the tensors that one meta-gradient allocates."""
        with torch.profiler.profile(profile_memory=True) as profile:
            self.run_workload()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    def compute_relative_error(self) -> float:
        """Computes the relative L2 error of the meta-gradient against the reference."""
        actual = self._compute_gradient()
        error = math.hypot(*(float((actual[path] - x).norm()) for path, x in self.expected.items()))
        return error / math.hypot(*(float(x.norm()) for x in self.expected.values()))
