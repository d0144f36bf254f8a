"""These repairs cover float layers."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import index_of
from torch_onnx_q._repairs._table import Call, per_axis, repairs

aten = torch.ops.aten
_MEAN, _MAXIMUM = 1, 2  # An embedding bag's modes.


def _has_other_ranks(call: Call) -> bool:
    return any(part.dim() != 4 for part in (call.query, call.key, call.value))


@repairs("scaled_dot_product_attention", "It takes four axes only", _has_other_ranks)
def _attention(call: Call) -> Tensor:
    key, value, mask = call.key, call.value, call.attn_mask
    if call.enable_gqa:
        key, value = (part.repeat_interleave(call.query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scale = torch.scalar_tensor(key.shape[-1]).rsqrt() if call.scale is None else call.scale
    scores = call.query @ key.transpose(-1, -2) * scale
    if call.is_causal:
        scores = torch.where(
            torch.arange(scores.shape[-2])[:, None] >= torch.arange(scores.shape[-1]), scores, -torch.inf
        )
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch.where(scores.amax(-1, keepdim=True) == -torch.inf, 0, scores.softmax(-1))
    return (functional.dropout(weights, call.dropout_p) if call.dropout_p else weights) @ value


def _has_projections(call: Call) -> bool:
    return len(call.params) != (4 if call.has_biases else 2) * call.num_layers * (1 + call.bidirectional)


@repairs("lstm", "It drops the projections", _has_projections)
def _lstm_step_by_step(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    if hasattr(call, "batch_sizes"):
        raise Unsupported("ONNX's LSTM has no projections, and a packed sequence cannot be unrolled. Pad it instead.")
    x = call.x.transpose(0, 1) if call.batch_first else call.x
    directions, last_states = 1 + call.bidirectional, []
    count = len(call.params) // (call.num_layers * directions)
    for layer in range(call.num_layers):
        outputs = []
        for reverse in range(directions):
            index = layer * directions + reverse
            weights, state = call.params[index * count : (index + 1) * count], [part[index] for part in call.hx]
            y, *last = _lstm_direction(x.flip(0) if reverse else x, state, weights)
            outputs.append(y.flip(0) if reverse else y)
            last_states.append(last)
        x = torch.cat(outputs, -1)
    hidden, memory = (torch.stack(parts) for parts in zip(*last_states))
    return x.transpose(0, 1) if call.batch_first else x, hidden, memory


def _lstm_direction(x: Tensor, state: list[Tensor], weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    from_input, from_hidden, *biases, projection = weights
    (hidden, memory), outputs = state, []
    for gates in functional.linear(x, from_input, *biases[:1]).unbind():
        admit, keep, candidate, emit = (gates + functional.linear(hidden, from_hidden, *biases[1:])).chunk(4, -1)
        memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        hidden = functional.linear(emit.sigmoid() * memory.tanh(), projection)
        outputs.append(hidden)
    return torch.stack(outputs), hidden, memory


def _pads_beyond_its_stride(call: Call) -> bool:
    rank = call.weight.dim() - 2
    pairs = zip(per_axis(call.output_padding, rank), per_axis(call.stride, rank)) if call.transposed else ()
    return any(padding >= stride for padding, stride in pairs)


@repairs("convolution", "ONNX Runtime needs `output_padding` below the stride", _pads_beyond_its_stride)
def _transposed_convolution(call: Call) -> Tensor:
    rank = call.weight.dim() - 2
    pads: list[int] = []
    for padding, extra in zip(per_axis(call.padding, rank), per_axis(call.output_padding, rank)):
        pads = [-padding, extra - padding, *pads]
    y = torch.constant_pad_nd(call.again(bias=None, padding=[0] * rank, output_padding=[0] * rank), pads)
    return y if call.bias is None else y + call.bias.reshape(-1, *[1] * rank)


@repairs("conv3d", "Its translation makes a bias of the wrong shape", lambda call: call.bias is None)
def _with_a_bias_of_zeros(call: Call) -> Tensor:
    return call.again(bias=call.weight.new_zeros(call.weight.shape[0]))


def _reads_first_result_only(call: Call) -> bool:
    return not any(index_of(user) != 0 and user.users for user in call.node.users)


def _reads_statistics(call: Call) -> bool:
    return not getattr(call, "training", False) and any(
        index_of(user) in (1, 2) and user.users for user in call.node.users
    )


@repairs(
    "native_batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit_functional",
    "It gives statistics that PyTorch leaves empty",
    _reads_statistics,
)
def _batch_norm(call: Call) -> object:
    y, _, _, *running = call.again()
    return y, call.x.new_zeros(0), call.x.new_zeros(0), *running


@repairs("cross_entropy_loss nll_loss nll_loss_nd", "It needs a batch", lambda call: call.x.dim() == 1)
def _loss_of_one_sample(call: Call) -> Tensor:
    target = call.target.unsqueeze(0) if call.target.is_floating_point() else call.target.reshape(1)
    return call.again(x=call.x.unsqueeze(0), target=target).reshape(())


@repairs("dropout native_dropout", "It takes no probability of 1", lambda call: call.p == 1 and call.train)
def _drop_everything(call: Call) -> object:
    zeros = call.x * 0
    return zeros if call.operator is aten.dropout.default else (zeros, torch.zeros_like(zeros, dtype=torch.bool))


@repairs(
    "embedding_bag _embedding_bag _embedding_bag_forward_only",
    "Its loop hangs or crashes ONNX Runtime on empty bags and on padding",
    _reads_first_result_only,
)
def _embedding_bag(call: Call) -> tuple[Tensor, ...]:
    indices, offsets = call.indices.long(), call.offsets.long()
    count = offsets.shape[0] - call.include_last_offset
    # Each offset starts a bag at its position. What follows the last one, and padding, go to a spare bag.
    starts = indices.new_zeros(indices.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:-1] - 1
    if (padding := getattr(call, "padding_idx", None)) is not None and (
        padding >= 0 or "::_" not in call.operator.name()
    ):
        bags = torch.where(indices == padding % call.weight.shape[0], count, bags)
    rows = call.weight.index_select(0, indices)
    if call.per_sample_weights is not None:
        rows = rows * call.per_sample_weights[:, None]
    places, sums = bags[:, None].expand(rows.shape), rows.new_zeros(count + 1, rows.shape[1])
    sizes = rows.new_zeros(count + 1).scatter_add(0, bags, rows.new_ones(indices.shape))[:, None]
    if call.mode == _MAXIMUM:
        y = torch.where(sizes > 0, (sums - torch.inf).scatter_reduce(0, places, rows, "amax"), 0)
    else:
        y = sums.scatter_add(0, places, rows)
        y = y / sizes.clamp(min=1) if call.mode == _MEAN else y
    return y[:-1], bags, bags, bags
