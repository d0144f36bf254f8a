"""These functions split a stack of quantized experts into the tensors of one linear layer for each."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._contents import refuse_other_shape
from torch_onnx_q._pretrained._checkpoints._experts._layers import sizes_of, unknown_experts
from torch_onnx_q._sources._mixtures import are_experts

Parts = dict[str, Tensor]


def split(path: str, experts: nn.Module | None, stored: Mapping[str, Parts]) -> dict[str, Parts]:
    """Return each expert's parts by its path: experts.down_proj  ->  experts.0.down_proj, experts.1.down_proj, ...

    `stored` has the parts of each of the checkpoint's layers, by its path in the model.
    """
    (owner, _, layer), parts = path.rpartition("."), stored[path]
    if experts is None:  # The loader reports it, unless the architecture is known to leave it out.
        return {}
    if not are_experts(experts):
        raise unknown_experts(path, experts)
    count, width, inner = sizes_of(experts)
    shapes = {"gate_up_proj": (2 * inner, width), "gate_proj": (inner, width), "up_proj": (inner, width)}
    shapes["down_proj"] = (width, inner)
    if any(part.startswith("weight.quant_state") and tensor.dim() == 1 for part, tensor in parts.items()):
        each = _of_bitsandbytes(path, parts, (count, *shapes[layer]), bool(experts.is_transposed))
    else:
        codes = {name: stored.get(f"{owner}.{name}", {}).get("weight") for name in shapes}
        turned = codes[layer] is not None and _is_transposed(codes, shapes, bool(experts.is_transposed))
        each = [{part: _piece(part, tensor, n, count, turned) for part, tensor in parts.items()} for n in range(count)]
    return {f"{owner}.{number}.{layer}": own for number, own in enumerate(each)}


def _is_transposed(codes: Mapping[str, Tensor | None], shapes: Mapping[str, tuple[int, int]], if_square: bool) -> bool:
    """Tell whether the inputs run along the rows. A square stack lies as the other stacks of its experts do."""
    stacks = ((tuple(stack.shape[1:]), shapes[name]) for name, stack in codes.items() if stack is not None)
    return next((own == shape[::-1] for own, shape in stacks if shape != shape[::-1]), if_square)


def _piece(part: str, stack: Tensor, number: int, count: int, is_transposed: bool) -> Tensor:
    if part == "weight_shape" and stack.dim() == 1:
        return stack[-2:]
    if stack.dim() < 2 and stack.shape != (count,):  # The experts share it.
        return stack
    if len(stack) != count:
        raise UnusableCheckpoint(
            f"A stack's '{part}' has {len(stack)} experts, and the config has {count}. Correct the config."
        )
    if stack.dim() == 1:
        return stack[number : number + 1]
    return stack[number].T if is_transposed and stack.dim() == 3 else stack[number]


def _of_bitsandbytes(
    path: str, parts: Mapping[str, Tensor], shape: tuple[int, ...], is_transposed: bool
) -> list[Parts]:
    """Split a flat parameter. Quantized scales become the floats that they stand for, since experts share blocks."""
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    fields = {part.removeprefix("weight."): tensor for part, tensor in parts.items() if part.startswith("weight.")}
    state = QuantState.from_dict(fields, device=parts["weight"].device)
    if is_transposed or math.prod(shape[1:]) % state.blocksize:
        raise UnusableCheckpoint(
            f"The blocks of '{path}' do not run along the inputs of one expert, as those of a linear layer of "
            "bitsandbytes do. Quantize the experts one by one, or choose another format."
        )
    refuse_other_shape(path, state.shape, shape)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    experts = []
    for number, (codes, own) in enumerate(zip(parts["weight"].chunk(shape[0]), scales.chunk(shape[0]))):
        one = QuantState(own, state.shape[1:], state.code, state.blocksize, state.quant_type, state.dtype)
        bias = {"bias": parts["bias"][number]} if "bias" in parts else {}
        experts.append(
            {"weight": codes, **bias, **{f"weight.{key}": value for key, value in one.as_dict(True).items()}}
        )
    return experts
