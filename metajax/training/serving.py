"""A trained model with compiled `adapt` and `predict`."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from metajax import examples, losses, placement
from metajax.network_losses import NetworkLoss
from metajax.targets import has_label_layout
from metajax.training import program_export
from metajax.training.loop import DivergedError
from metajax.training.serving_inputs import (
    Examples,
    ExampleType,
    convert_examples,
    is_all_true,
    list_false_rows,
)
from metajax.training.serving_padding import PaddingPolicy, SupportPlan, split_queries
from metajax.training.serving_programs import Adaptation, ProgramCache, SupportType
from metajax.types import Batch, InputError, Leaf, Learner, ModelState, Params, PyTree


class _Server:
    """The compiled programs of one model, with the checks on their arguments."""

    def __init__(self, learner: Learner, params: Params, state: ModelState) -> None:
        if not isinstance(learner, Learner):
            raise InputError(f"Expected a metajax.Learner; got a {type(learner).__name__}.")
        self.programs = ProgramCache(learner, params, state)
        self.policy = PaddingPolicy(self.programs)
        self._valid_labels: dict[tuple[ExampleType, int], set[int] | None] = {}

    def adapt(self, inputs: Examples, targets: Examples, plan: SupportPlan) -> Adaptation:
        """Checks the labels and starts an adaptation, without waiting for the device."""
        try:
            adaptation = self.programs.adapt(inputs, targets, plan.size, plan.unmasked_count)
        except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
            if plan.unmasked_count is not None:
                return self.adapt(inputs, targets, SupportPlan(inputs.row_count))
            if isinstance(error, InputError):
                raise
            shapes = [examples.format_shapes(x.tree) for x in (inputs, targets)]
            raise InputError(
                f"The learner cannot adapt to inputs {shapes[0]} and targets {shapes[1]}: {error}"
            ) from error
        self._check_labels(targets, adaptation)
        return adaptation

    def _check_labels(self, targets: Examples, adaptation: Adaptation) -> None:
        """Applies the check of an eager `learner.adapt` to each label that is new."""
        tree, output_spec = targets.tree, adaptation.program.output_spec
        arrays: list[Leaf] = (
            [tree] if isinstance(tree, np.ndarray) else examples.list_example_arrays(tree)
        )
        for index, labels in enumerate(arrays):
            if labels.dtype.kind not in "iu":
                continue
            if (cache_key := (targets.example_type, index)) not in self._valid_labels:
                are_labels = hasattr(output_spec, "shape") and has_label_layout(
                    output_spec, labels[:1]
                )
                class_labels = set(range(output_spec.shape[-1])) if are_labels else None
                self._valid_labels[cache_key] = class_labels
            valid_labels = self._valid_labels[cache_key]
            if valid_labels and not valid_labels.issuperset(values := labels.ravel().tolist()):
                self._check_with_loss(targets, adaptation)
                valid_labels.update(values)  # The loss ignores them, or reads them as values.

    def _check_with_loss(self, targets: Examples, adaptation: Adaptation) -> None:
        learner, output_spec = self.programs.learner, adaptation.program.output_spec
        if isinstance(loss := learner.loss or losses.compute_default_loss, NetworkLoss):
            return
        outputs: Leaf = np.zeros((targets.row_count, *output_spec.shape[1:]), output_spec.dtype)
        try:
            losses.align_batch(loss, outputs, Batch(outputs, targets.tree))
        except InputError:
            # A built-in gradient learner can have an `inner_loss` that accepts other labels. On
            # those that it does not accept, its adaptation is NaN.
            if not hasattr(learner.adapt, "rebuild") or adaptation.has_diverged:
                raise

    def raise_divergence(self, inputs: Examples, targets: Examples) -> NoReturn:
        """Raises the learner's own error for these values, or else `DivergedError`."""
        support = Batch(inputs.tree, targets.tree)
        jax.eval_shape(lambda x: self.programs.adapt_model(x, support), self.programs.weights)
        raise DivergedError(
            f"Adapting to these {inputs.row_count} examples gave NaN or infinity. Scale the inputs "
            "and targets as in training, or lower the inner learning rate."
        )


def _check_outputs(outputs: np.ndarray, targets: Examples) -> None:
    if outputs.dtype.kind in "biu" or is_all_true(is_valid := np.isfinite(outputs)):
        return
    if any(outputs.ndim > rows.ndim for rows in examples.list_example_arrays(targets.tree)):
        is_valid |= (outputs == -np.inf) & is_valid.any(-1, keepdims=True)  # An excluded class.
    if rows := list_false_rows(is_valid):
        raise DivergedError(
            f"The outputs for rows {rows} of queries are NaN or infinite. Scale the examples as in "
            "training, or lower the inner learning rate."
        )


class Predictor:
    """A model that `TrainedModel.adapt` has adapted to one support set.

    Examples:
        >>> import jax.numpy as jnp, metajax
        >>> learner = metajax.maml(metajax.lift(lambda w, x: w * x, jnp.zeros(())), inner_lr=0.5)
        >>> model = metajax.TrainedModel(learner, {"body": jnp.zeros(()), "head": {}}, {"body": {}})
        >>> predictor = model.adapt([1.0], [2.0], pad=False)
        >>> predictor.predict([3.0, 4.0]).tolist()
        [6.0, 8.0]
    """

    def __init__(self, server: _Server, inputs: Examples, targets: Examples, pad: bool) -> None:
        plan = SupportPlan(inputs.row_count)
        if pad:
            support_type = SupportType(inputs.example_type, targets.example_type)
            plan = server.policy.plan_support(support_type, inputs.row_count)
        self._server, self._pad, self._plan = server, pad, plan
        self._inputs, self._targets = inputs, targets
        self._adaptation = server.adapt(inputs, targets, plan)

    def _adapt_without_padding(self) -> None:
        plan = SupportPlan(self._inputs.row_count)
        self._adaptation = self._server.adapt(self._inputs, self._targets, plan)
        self._plan = plan

    def _predict_blocks(self, queries: Examples) -> list[PyTree]:
        server, adaptation, blocks = self._server, self._adaptation, [range(queries.row_count)]
        if self._pad and queries.row_count > 1:
            padded_blocks = split_queries(queries.example_type, queries.row_count)
            if server.policy.is_inductive(adaptation, queries, len(padded_blocks[0])):
                blocks = padded_blocks
        outputs = [server.programs.predict(adaptation, queries, rows) for rows in blocks]
        first = outputs[0]
        is_sound = (
            isinstance(first, np.ndarray)
            and first.dtype.kind == "f"
            and first.size
            and not math.isnan(first.item(0))
        )
        if is_sound or not np.asarray(adaptation.has_diverged):
            return outputs
        if self._plan.unmasked_count is None:
            server.raise_divergence(self._inputs, self._targets)
        self._adapt_without_padding()
        return self._predict_blocks(queries)

    @placement.suspend_user_mesh
    def predict(self, queries: PyTree) -> PyTree:
        """Returns the learner's outputs for `(queries, ...)` inputs, with NumPy arrays as leaves.

        `queries` has the structure of the support inputs, with their per-task values.

        Raises:
            InputError: if the queries are not finite, or not shaped like the support inputs.
            DivergedError: if the adapted model or an output is NaN or infinite.
        """
        server, inputs, targets = self._server, self._inputs, self._targets
        queries = convert_examples("queries", queries, expected=inputs.example_type)
        queries.example_type.check_shapes("queries", inputs.example_type, "the support inputs")
        row_count = queries.row_count
        if not row_count:
            output_spec = self._adaptation.program.output_spec
            empty_spec = examples.make_example_spec(output_spec, 0)
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), empty_spec)
        check = self._plan.pending_check
        if check and not server.policy.run_support_check(check, inputs, targets, queries):
            self._adapt_without_padding()

        def join_blocks(*outputs: np.ndarray) -> np.ndarray:
            return np.concatenate(outputs)[:row_count]  # Also makes it writable.

        blocks = self._predict_blocks(queries)
        if isinstance(blocks[0], np.ndarray):
            _check_outputs(outputs := join_blocks(*blocks), targets)
            return outputs
        outputs = examples.map_examples(join_blocks, *blocks)
        for leaf in jax.tree.leaves(outputs):
            _check_outputs(leaf, targets)
        return outputs


class _TrainedModelFields(NamedTuple):
    learner: Learner
    params: Params
    state: ModelState
    config: Any = None


class TrainedModel(_TrainedModelFields):
    """A learner with its trained weights, which unpacks as `(learner, params, state, config)`.

    It holds the compiled programs, so create it once and call `adapt` for each task.

    Attributes:
        learner: the `Learner`.
        params: its trained parameters.
        state: their model state.
        config: the settings of a loaded run, as attributes.

    Examples:
        >>> import jax.numpy as jnp, metajax
        >>> learner = metajax.maml(metajax.lift(lambda w, x: w * x, jnp.zeros(())), inner_lr=0.5)
        >>> model = metajax.TrainedModel(learner, {"body": jnp.zeros(()), "head": {}}, {"body": {}})
        >>> model.adapt([1.0], [2.0]).predict([3.0]).tolist()
        [6.0]
    """

    # `load` sets these: the training examples' types, and whether uint8 inputs are ambiguous.
    _input_type: ExampleType | None = None
    _target_type: ExampleType | None = None
    _refuses_uint8 = False

    def __repr__(self) -> str:
        return f"TrainedModel({sum(map(np.size, jax.tree.leaves(self.params))):,} parameters)"

    @functools.cached_property
    def _server(self) -> _Server:
        return _Server(self.learner, self.params, self.state)

    def _convert_support(self, inputs: PyTree, targets: PyTree) -> tuple[Examples, Examples]:
        if type(targets) is tuple and all(map(np.isscalar, targets)):  # As from `zip(*pairs)`.
            targets = list(targets)
        # Copies, because `predict` can adapt again after the caller has reused its buffers.
        inputs = convert_examples("inputs", inputs, expected=self._input_type, copy=True)
        targets = convert_examples("targets", targets, expected=self._target_type, copy=True)
        if not inputs.row_count or (
            inputs.row_count != targets.row_count and examples.list_example_arrays(targets.tree)
        ):
            raise InputError(
                "Expected at least one support example, with a target for each input; got "
                f"{inputs.row_count} inputs and {targets.row_count} targets. A list of equal "
                "shapes is one array: put several arrays in a tuple or a dict."
            )
        if self._input_type:
            inputs.example_type.check_shapes("inputs", self._input_type, "training")
        if self._refuses_uint8 and np.uint8 in inputs.example_type.dtypes:
            raise InputError(
                "Got uint8 inputs, but the run does not record whether its network converts them. "
                "Pass its training sampler to metajax.load as `sampler`."
            )
        return inputs, targets

    @placement.suspend_user_mesh
    def adapt(self, inputs: PyTree, targets: PyTree, *, pad: bool = True) -> Predictor:
        """Adapts to a support set in a compiled program, which is shared by similar sizes.

        Args:
            inputs: `(examples, ...)`, or a pytree of such arrays and of per-task values.
            targets: `(examples,)` integer labels from 0, `(examples, ...)` real values, a pytree
                as for `inputs`, or `None`.
            pad: pad the support set and the queries where that changes no prediction. If false,
                each size is compiled.

        Raises:
            InputError: for an empty support set, NaN, wrong shapes or labels without an output.
        """
        return Predictor(self._server, *self._convert_support(inputs, targets), pad)

    @placement.suspend_user_mesh
    def export_program(
        self, path: str | Path, inputs: PyTree, targets: PyTree, *, platforms: Sequence[str] = ()
    ) -> jax.export.Exported:
        """Writes `adapt` and `predict`, with the weights, as a file that runs without metajax.

        `jax.export.deserialize` reads it, and `call(inputs, targets, mask, queries)` runs it on any
        number of queries. The number of support rows is free if the learner can be traced with a
        symbolic size, and otherwise `len(inputs)`. `mask` is `(rows,)` booleans, false on padding;
        a false entry makes the outputs NaN for a learner that does not support padding. The
        program takes a `PerTask`'s plain value, and a plain tuple for a named one or a dataclass.

        Args:
            path: the output file. The write is atomic, and replaces only an earlier program.
            inputs: a support set of the largest size, whose shapes and dtypes the program takes.
            targets: its targets.
            platforms: platforms to support besides the current one, such as "cuda" or "tpu".

        Returns:
            The program, whose `in_avals` state the shapes that it takes.
        """
        server, support = self._server, self._convert_support(inputs, targets)
        server.adapt(*support, SupportPlan(support[0].row_count))
        return program_export.export_program(
            Path(path).expanduser(), server.programs, server.policy, *support, platforms
        )
