"""This function runs a loop of our own wrappers, and in a trace records its body once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._recording._trace import current, is_traced, without_capture_mode
from torch_onnx_q._recording._values import scalar_tensor

Body = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


def scan(body: Body, count: int, state: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """Call `body(number, state)` so many times. Return its results stacked, and the last state, of the same shapes."""
    if not is_traced(state[0]):
        results = []
        for number in torch.arange(count, device=state[0].device):
            result, state = body(number, state)
            results.append(result)
        return torch.stack(results), state
    key, fixed = next(current().loop_keys), [0] * len(state)
    with without_capture_mode():
        number, *entered = _ops.loop_enter(key, state, fixed)
    with current().position.in_control_flow():
        result, following = body(number, entered)
    with without_capture_mode():
        trips, goes_on = scalar_tensor(count), scalar_tensor(True)
        *last, stacked = _ops.loop_exit(key, trips, goes_on, goes_on, state, following, [result], fixed, count)
    return stacked, last
