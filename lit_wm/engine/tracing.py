"""Compiling the forward and the backward pass of an update as one program, for a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from lit_wm.engine.batches import Batch

Scalars = dict[str, Tensor]
INDUCTOR_OPTIONS: dict[str, Any] = {"fallback_random": True, "size_asserts": False}
"""With fallback_random, the compiled program draws the same random numbers as eager code."""


class CompiledBackward:
    """Fills the gradients of `parameters` from the objectives of `compute_losses`, for batches shaped like `batch`.

    Tracing calls `compute_losses` once, with its side effects. As under a CUDA graph, the program keeps the Python
    values from the trace, and reads and writes every other tensor in place. Inductor caches it on disk.
    """

    def __init__(
        self, compute_losses: Callable[[Batch], tuple[Scalars, Scalars]], parameters: Sequence[Tensor], batch: Batch
    ) -> None:
        def compute_outputs(*tensors: Tensor) -> list[Tensor]:
            objectives, metrics = compute_losses(dict(zip(batch, tensors, strict=True)))
            gradients = torch.autograd.grad(list(objectives.values()), parameters, materialize_grads=True)
            self._metric_names = list(objectives | metrics)
            return [*gradients, *(value.detach() for value in (objectives | metrics).values())]

        inputs = [tensor.contiguous() for tensor in batch.values()]
        program = make_fx(compute_outputs)(*inputs)
        self._parameters, self._state = parameters, _lift_captured_tensors(program)
        with torch.no_grad():
            # Unlike torch._inductor.compile, this entry point uses the cache of whole graphs.
            self._compiled = torch._inductor.standalone_compile(
                program,
                [*inputs, *self._state],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": INDUCTOR_OPTIONS},
            )

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Scalars:
        """Return the objectives and the metrics of `batch`."""
        outputs = self._compiled(*(tensor.contiguous() for tensor in batch.values()), *self._state)
        for parameter, gradient in zip(self._parameters, outputs, strict=False):
            parameter.grad = gradient
        return dict(zip(self._metric_names, outputs[len(self._parameters) :], strict=True))


def _lift_captured_tensors(program: fx.GraphModule) -> list[Tensor]:
    """Return the weights and buffers that `program` captured, which become its last inputs and not constants."""
    graph, placeholders = program.graph, dict[Tensor, fx.Node]()
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        if (tensor := getattr(program, node.target)) not in placeholders:
            with graph.inserting_after(last_input):
                placeholders[tensor] = last_input = graph.placeholder(f"state_{len(placeholders)}")
        node.replace_all_uses_with(placeholders[tensor])
        graph.erase_node(node)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        node.meta.clear()  # Its fake tensors belong to the trace, and Inductor makes its own.
    program.recompile()
    return [tensor.detach() for tensor in placeholders]
