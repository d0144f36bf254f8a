"""These passes lower dynamically quantized layers."""

import operator

from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._saturation import highest_dynamic_code, storable
from torch_onnx_q._graph._fx_nodes import aten
from torch_onnx_q._graph._weights import dynamic_weight, store_weight
from torch_onnx_q._ops._views import DynamicLinear, Recurrence

INEXACT_NOTE = "exact=False: the runtime quantizes activations its own way, so results differ from PyTorch's."
_KEPT = (
    "exact=False: dynamic linear layers stay exact. On this CPU without VNNI, PyTorch's 7-bit activations are faster "
    "than the runtime's 8 bits, which need uint8 weights."
)


class DynamicQuantizers:
    """`DynamicQuantizers` quantizes an input once for all the layers that read it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._results: dict[tuple[fx.Node, int], list[fx.Node]] = {}
        self._may_share = not any(context.program.nodes(_ops.branch))  # A branch may guard the first of them.

    def of(self, layer: DynamicLinear) -> list[fx.Node]:
        """Return the codes, scale and zero point of a layer's input."""
        program, levels = self._context.program, levels_in_file(self._context, layer)
        if (layer.x, levels) not in self._results or not self._may_share:
            results = program.call(layer.node, _ops.quantize_dynamic, layer.x, levels, False)
            self._results[layer.x, levels] = [program.call(layer.node, operator.getitem, results, n) for n in range(3)]
        return self._results[layer.x, levels]


def levels_in_file(context: Context, layer: DynamicLinear | Recurrence) -> int:
    """Return the `levels` that the file quantizes the layer's input with. 0 leaves the choice to the runtime."""
    return layer.levels if context.options.exact or _is_faster_if_exact(context, layer) else 0


def _is_faster_if_exact(context: Context, layer: DynamicLinear | Recurrence) -> bool:
    """Tell whether PyTorch's 7 bits are faster. In a recurrence they are not: its time goes by its number of nodes."""
    has_7_bits = isinstance(layer, DynamicLinear) and layer.levels == 127
    return has_7_bits and context.options.uint8_weights is None and context.saturates_here()


def dynamic_linear_on_floats(context: Context) -> None:
    """Replace dynamic_linear with linear(dequantize(quantize_dynamic(x)), dequantize(w)), on x itself if inexact."""
    program, quantizers = context.program, DynamicQuantizers(context)
    for layer in context.views(DynamicLinear):
        if context.options.exact:
            x = program.call(layer.node, _ops.dequantize_blocks, *quantizers.of(layer), None)
        else:
            x = layer.x
            context.note_inexact(layer.node, INEXACT_NOTE)
        values = store_weight(program, layer.node, dynamic_weight(program, layer))
        program.replace(layer.node, program.call(layer.node, aten.linear.default, x, values, layer.bias))


def lower_dynamic_linear(context: Context) -> None:
    """Replace dynamic_linear(x, w) by integer_matmul(*quantize_dynamic(x), w.T), with one quantization per input."""
    program, quantizers = context.program, DynamicQuantizers(context)
    for layer in context.views(DynamicLinear):
        x, weight = quantizers.of(layer), dynamic_weight(program, layer).permute((1, 0))
        stored = storable(context, weight, layer.node, highest_dynamic_code(levels_in_file(context, layer)))
        program.replace(layer.node, program.call(layer.node, _ops.integer_matmul, *x, *stored, layer.bias))
        if not context.options.exact:
            context.note_inexact(layer.node, _KEPT if _is_faster_if_exact(context, layer) else INEXACT_NOTE)


def lower_dynamic_recurrence(context: Context) -> None:
    """Give each quantized recurrence the weight and the levels that its integer matmul will have."""
    for layer in context.views(Recurrence):
        if layer.scale is not None:
            levels, weight = levels_in_file(context, layer), dynamic_weight(context.program, layer)
            codes, scale, zero_point = storable(context, weight, layer.node, highest_dynamic_code(levels))
            layer.update(weight=codes, scale=scale, zero_point=zero_point, levels=levels)
