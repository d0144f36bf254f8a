"""A file may keep only a sliding window of its cache. The model's outputs are cut likewise, so that they compare."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor, nn

from torch_onnx_q._graph._onnx_graph import window_of
from torch_onnx_q._stand_in._module_tree import shallow_copy


def with_windows_of(outputs: Sequence[ir.Value], model: nn.Module) -> nn.Module:
    """Return a twin of the model that gives the newest tokens of each such cache."""

    def cut(cache: Tensor, window: int) -> Tensor:
        return cache[:, :, -window:]  # A window of 0 keeps all.

    twin, windows = shallow_copy(model), list(map(window_of, outputs))
    twin.register_forward_hook(lambda _, args, results: tuple(map(cut, results, windows)))
    return twin
