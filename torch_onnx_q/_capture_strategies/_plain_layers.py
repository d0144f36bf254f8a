"""Float layers on weights that are made from codes. They get labels too, so that verification checks each."""

from __future__ import annotations

from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._tracing._trace import current, is_traced


def labelled_sides(x: Tensor, weight: object) -> tuple[str, ...]:
    """A label between a quantizer and its layer would make verification run other kernels than the file does."""
    trace = current()
    if not (isinstance(weight, Tensor) and is_traced(x) and trace.is_made_from_codes(weight)):
        return ()
    source = trace.last_quantizer(x)
    if source is _ops.dequantize:  # The next quantizer has the label.
        return ()
    return ("in", "out") if source is None else ("out",)
