"""This module exports an unknown tensor subclass through its own decomposition, if that verifies."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Function
from torch_onnx_q._errors import Unsupported, summarize
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import name_of
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass


def by_own_decomposition(
    func: Function, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: object, **named: object
) -> Tensor:
    """Trace what the subclass does on its inner tensors, and use that if it gives the subclass's own results."""
    trace, kind, name = current(), type(weight).__name__, name_of(weight)
    width, dtype = int(x.shape[-1]), x.dtype
    try:
        if settings or named:
            raise NotImplementedError("only linear layers are tried")
        with untraced():
            graph, inner = _decompose(func, weight, width, dtype)
    except Exception as error:
        raise Unsupported(
            f"The tensor subclass {kind} is not supported, and its own decomposition did not verify "
            f"({summarize(error)}). Quantize this layer with a configuration from docs/flows.md."
        ) from error
    trace.findings.fallbacks[f"tensor subclass {kind}"] = "its own decomposition, which matched it on samples"
    trace.decomposed_layers.add(trace.position.module)
    stored = [trace.store(tensor, f"{name}.{part}") for part, tensor in inner.items()]
    y = graph.forward(x.reshape(-1, width), *stored)
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    return y if bias is None else y + bias


def _decompose(func: Function, weight: Any, width: int, dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
    names, context = weight.__tensor_flatten__()
    inner = {name: getattr(weight, name).detach() for name in names}
    if any(map(is_tensor_subclass, inner.values())):
        raise NotImplementedError("it holds further subclasses")

    def layer(x: Tensor, *tensors: Tensor) -> Tensor:
        return func(
            x, type(weight).__tensor_unflatten__(dict(zip(names, tensors)), context, weight.shape, weight.stride())
        )

    generator = torch.Generator().manual_seed(0)
    samples = [torch.randn(rows, width, generator=generator).to(dtype) for rows in (7, 1, 12)]
    mode = _upstream.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    rows = mode.from_tensor(samples[0], static_shapes=False)
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in inner.values()]
    with mode:
        graph = make_fx(layer, tracing_mode="symbolic")(rows, *fakes)
    for sample in samples:
        torch.testing.assert_close(graph(sample, *inner.values()), func(sample, weight))
    return graph, inner
