"""This pass fuses attention over a cache of keys and values into GroupQueryAttention.

That operator takes a count of tokens and no mask. So padding is moved behind each row's new tokens, where causality
hides it and the next call overwrites it. A decoder allows that, because its tokens meet in attention only.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._attention import before_head_split, before_repeating_heads, before_swapping_heads
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    aten,
    calls,
    dtype_of,
    index_of,
    module_path,
    rank_of,
    same_sizes,
    shape_of,
    source_of,
)
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._ops._transformer import GAP_IN_A_WINDOW, MASK_OF_ANOTHER_WIDTH
from torch_onnx_q._ops._views import Rotate, named_arguments
from torch_onnx_q._targets.onnxruntime._attention_calls import AttentionCall, attention_calls
from torch_onnx_q._targets.onnxruntime._host import is_at_least
from torch_onnx_q._targets.onnxruntime._matching import Mismatch, columns_of, joined_along, noting_mismatch, results_of
from torch_onnx_q._targets.onnxruntime._picture_attention import LATER_PICTURE, PictureAttention
from torch_onnx_q._targets.onnxruntime._probing import Inputs, Probes, RotaryTable

_WHAT = "attention over a cache"
_ONLY_PADDING = "after a prompt, the attention mask must end with a token, so pad on the left"
_EVICTS = "The cache of a layer with a sliding window keeps only that window, which takes ONNX Runtime 1.32 or later."


@dataclasses.dataclass(frozen=True)
class _Cached:
    """A `_Cached` is a call attention(query, cat(past key, key), cat(past value, value), visible)."""

    node: fx.Node
    operands: tuple[fx.Node, fx.Node, fx.Node]  # The query, and the new keys and values.
    past: tuple[fx.Node, fx.Node]
    present: tuple[fx.Node, fx.Node]
    visible: fx.Node
    scale: float
    soft_cap: float
    sinks: torch.Tensor | None


@dataclasses.dataclass(frozen=True)
class _Call:
    """A `_Call` holds what all layers need to know of the new tokens."""

    sizes: Sequence[fx.Node | int]  # The batch and the length.
    order: fx.Node  # Where each token came from.
    lengths: Sequence[fx.Node]  # As `cached_attention` takes them.
    counts: fx.Node  # Of each row's new tokens, without padding.
    pictures: PictureAttention | None


def fuse_cached_attention(context: Context, may_evict: bool = True, takes_soft_caps: bool = True) -> None:
    """Fuse all layers or none: attention(rotate(q), cat(past, rotate(k)), cat(past, v), mask)  ->  cached_attention"""
    program, attentions = context.program, list(attention_calls(context))
    spec = context.spec
    if spec is None or spec.context_length is None:
        for call in (call for call in attentions if _with_cache(call.key)[1]):
            with noting_mismatch(context, _WHAT, call.node):
                raise Mismatch("GroupQueryAttention lays the cache out its own way. export_pretrained() uses it")
        return
    inputs, layers = Inputs.of(program, spec), []
    probes = Probes(program, inputs, spec.context_length)
    for call in attentions:
        with noting_mismatch(context, _WHAT, call.node):
            layer = _match(call)
            if layer.soft_cap and not takes_soft_caps:
                raise Mismatch("this target's kernel ignores a soft cap")
            probes.window(layer.visible)
            layers.append(layer)
    if inputs.past and len(layers) == len(attentions):
        with noting_mismatch(context, _WHAT, inputs.tokens):
            if not spec.may_move_padding:
                raise Mismatch("padding after a call's last token would change the model's other state")
            _check_the_rest(program, inputs, layers)
            _fuse(context, inputs, layers, probes, may_evict and is_at_least(1, 32) and not spec.keeps_whole_cache)


def _with_cache(node: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    present = before_repeating_heads(node) or node
    parts = joined_along(present, 2) if rank_of(present) == 4 else []
    return present, parts if len(parts) == 2 and parts[0].op == "placeholder" else []


def _match(call: AttentionCall) -> _Cached:
    query, visible = call.query, call.mask
    (keys, key_parts), (values, value_parts) = _with_cache(call.key), _with_cache(call.value)
    if not key_parts or not value_parts:
        raise Mismatch("its keys and values are not simply the cache and the new ones")
    if visible is None:
        raise Mismatch("its mask is not made from the attention mask alone")
    width = shape_of(keys)[3]
    if not same_sizes(shape_of(keys)[1::2], shape_of(values)[1::2]) or width % 8 or dtype_of(keys) == torch.float64:
        raise Mismatch("its keys and values need one width, a multiple of 8, in 16 or 32 bits")
    if call.scale == 0 or len(set(map(dtype_of, (query, *key_parts, *value_parts)))) > 1:
        raise Mismatch("its scale is 0, or its operands differ in type")
    (past_key, key), (past_value, value) = key_parts, value_parts
    settings = call.scale or width**-0.5, call.soft_cap, call.sinks
    return _Cached(call.node, (query, key, value), (past_key, past_value), (keys, values), visible, *settings)


def _check_the_rest(program: Program, inputs: Inputs, layers: Sequence[_Cached]) -> None:
    past, present = inputs.past, inputs.present
    if not layers:
        raise Mismatch("the model computes its attention in a way of its own")
    if [node for layer in layers for node in (*layer.past, *layer.present)] != [
        node for pair in zip(past[::2], past[1::2], present[::2], present[1::2]) for node in pair
    ]:
        raise Mismatch("the cache is not read once in each layer, and returned as it is then")
    if inputs.picture_mark is not None and any(layer.soft_cap or layer.sinks is not None for layer in layers):
        raise Mismatch("its pictures attend ahead, with sinks or a soft cap")
    fused = {layer.node for layer in layers}
    outputs = [node for node in program.outputs() if node not in present]
    outputs += [operand for layer in layers for operand in layer.operands]
    left_out = {*fused, *_needless_checks(program)}
    kept = {step for output in outputs for step in ancestry(output, left_out.__contains__)}
    for reader in (user for node in past for user in node.users if user in kept):
        if not calls(reader, aten.sym_size.int) or named_arguments(reader)["dim"] != 0:
            raise Mismatch("the model also reads its cache elsewhere, as for positions that count padding")


def _needless_checks(program: Program) -> list[fx.Node]:
    """Return the checks to drop: the operator's window does not count padding, and it takes a mask of any width."""
    checks = program.nodes(_ops.stop_if)
    return [node for node in checks if named_arguments(node)["message"] in (GAP_IN_A_WINDOW, MASK_OF_ANOTHER_WIDTH)]


def _fuse(context: Context, inputs: Inputs, layers: Sequence[_Cached], probes: Probes, may_evict: bool) -> None:
    program = context.program
    # Before the graph changes under the probes.
    windows = [probes.window(layer.visible) for layer in layers]
    rotaries = [_rotary_table(context, probes, layer) for layer in layers]
    for check in _needless_checks(program):
        program.replace(check, source_of(check))
    bounded = min(filter(None, windows), default=None) if may_evict else None  # onnxruntime-genai knows one size.
    whole = next((layer.past[0] for layer, window in zip(layers, windows) if not window or window != bounded), None)
    call = _move_padding_last(program, inputs, whole)
    for layer, window, rotary in zip(layers, windows, rotaries):
        _replace(context, layer, call, window, rotary, evicts=bool(window) and window == bounded)
    if bounded:
        context.findings.note(_EVICTS)
    if call.pictures is not None:
        context.findings.note(f"The file stops with an error where it would be wrong: {LATER_PICTURE}.")
    _put_logits_back(program, call.order)
    context.result.shares_cache = True


def _move_padding_last(program: Program, inputs: Inputs, whole_past: fx.Node | None) -> _Call:
    """Reorder all that describes the new tokens.

    Only a past that keeps all tokens tells a mask of fixed width from one that ends with padding.
    """
    tokens, mask, positions = inputs.tokens, inputs.mask, inputs.positions
    readers = {
        source: [user for user in source.users if user.target is not aten.sym_size.int]
        for source in filter(None, (tokens, mask, positions))
    }
    anchor = next(program.nodes())
    add, are_embedded = functools.partial(program.call, anchor), rank_of(tokens) == 3
    ids = add(aten.select.int, tokens, 2, 0) if are_embedded else tokens
    sizes = [program.size(anchor, tokens, axis) for axis in (0, 1)]
    first_new = add(operator.neg, sizes[1])

    def has_a_token(mask: fx.Node, *columns: object) -> fx.Node:
        return add(aten.ne.Scalar, add(aten.sum.default, add(aten.slice.Tensor, mask, 1, *columns)), 0)

    if whole_past is None:
        ends_with_padding = add(aten.logical_not.default, has_a_token(mask, -1))
        is_unclear = add(aten.logical_and.default, ends_with_padding, has_a_token(mask, 0, first_new))
        aligned = add(_ops.stop_if, mask, is_unclear, _ONLY_PADDING)
    else:
        aligned = add(_ops.align_mask, mask, ids, whole_past)
    new_ids, new_mask, order, *lengths = results_of(program, add(_ops.move_padding_last, ids, aligned))

    def reordered(source: fx.Node, token_axis: int, further_axis: int) -> fx.Node:
        index = add(aten.expand_as.default, add(aten.unsqueeze.default, order, further_axis), source)
        return add(aten.gather.default, source, token_axis, index)

    replaced = {tokens: reordered(tokens, 1, 2) if are_embedded else new_ids, mask: new_mask}
    replaced |= {} if positions is None else {positions: reordered(positions, 2, 0)}
    for old, new in replaced.items():
        for reader in readers[old]:
            reader.replace_input_with(old, new)
    counts = add(aten.sum.dim_IntList, add(aten.slice.Tensor, aligned, 1, first_new), [1])
    pictures = None
    if inputs.picture_mark is not None:
        has_past = has_a_token(aligned, 0, first_new)
        pictures = PictureAttention(program, anchor, replaced[tokens], inputs.picture_mark, has_past)
    return _Call(sizes, order, lengths, program.cast(anchor, counts, torch.int32), pictures)


def _rotary_table(context: Context, probes: Probes, layer: _Cached) -> RotaryTable | None:
    """Return the table of a rotary embedding that the operator can apply itself."""
    query, key, _ = map(Rotate.match, layer.operands)
    if query is None or key is None:
        return None
    with noting_mismatch(context, "a rotary embedding with its attention", layer.node):
        if (query.cos, query.sin, query.interleaved) != (key.cos, key.sin, key.interleaved):
            raise Mismatch("queries and keys have their own rotary tables")
        if shape_of(query.x)[3] % 16 or shape_of(query.cos)[3] % 8:
            raise Mismatch("the width of a head, or of its turned part, is no multiple of 16")
        if (rotary := probes.rotary_table(query.cos, query.sin, query.interleaved)) is None:
            raise Mismatch("its rotary tables do not follow from the position alone")
        return rotary
    return None


def _replace(
    context: Context, layer: _Cached, call: _Call, window: int | None, rotary: RotaryTable | None, evicts: bool
) -> None:
    program, node, (query, key, value) = context.program, layer.node, layer.operands
    add, heads = functools.partial(program.call, node), shape_of(query)[1]
    tables: Sequence[fx.Node | None] = (None, None)
    interleaved = False
    if rotary is not None:
        tables, interleaved = _tables(context, node, rotary), Rotate.of(query).interleaved
        query, key = Rotate.of(query).x, Rotate.of(key).x
    operands = [_heads_joined(program, node, operand, call.sizes) for operand in (query, key, value)]
    packed = _before_splitting(operands)
    given = operands if packed is None else (packed, None, None)
    arguments = *given, *layer.past, *call.lengths, *tables, heads, layer.scale, window, interleaved
    sinks = (
        None if layer.sinks is None else program.constant(layer.sinks.to(dtype_of(query)), f"{module_path(node)}.sinks")
    )
    fused = add(_ops.general_cached_attention, *arguments, sinks, layer.soft_cap, call.counts if evicts else None)
    y, *present = results_of(program, fused)
    for old, new in zip(layer.present, present):
        program.graph.output_node().replace_input_with(old, new)
    if call.pictures is not None:
        y = call.pictures.instead_of(node, y, layer.operands, layer.scale, window)
    split = add(aten.reshape.default, y, [*call.sizes, heads, -1])
    program.replace(node, add(aten.transpose.int, split, 1, 2))


def _tables(context: Context, anchor: fx.Node, rotary: RotaryTable) -> list[fx.Node]:
    """Add calls that compute the rotary tables as the file loads. Stored, they would take up to 100 MB."""
    program, add = context.program, functools.partial(context.program.call, anchor)
    positions = add(aten.arange.default, context.spec and context.spec.context_length, dtype=torch.float32)
    frequencies = program.constant(rotary.frequencies, "rotary_frequencies")
    angles = add(aten.mul.Tensor, add(aten.unsqueeze.default, positions, 1), frequencies)
    tables = [add(function, angles) for function in (aten.cos.default, aten.sin.default)]
    scaled = tables if rotary.factor == 1 else [add(aten.mul.Tensor, table, rotary.factor) for table in tables]
    return [program.cast(anchor, table, dtype_of(anchor)) for table in scaled]


def _heads_joined(program: Program, anchor: fx.Node, x: fx.Node, sizes: Sequence[fx.Node | int]) -> fx.Node:
    if (whole := before_head_split(x)) is not None:
        return whole
    _, heads, _, width = shape_of(x)
    return program.call(anchor, aten.reshape.default, _heads_third(program, anchor, x), [*sizes, heads * width])


def _heads_third(program: Program, anchor: fx.Node, x: fx.Node) -> fx.Node:
    """Move the heads to the third axis. A norm of each head is the same on either side of the transposition."""
    if calls(x, _ops.rms_norm) and (swapped := before_swapping_heads(source_of(x))) is not None:
        return program.call_on(anchor, x, swapped)
    return before_swapping_heads(x) or program.call(anchor, aten.transpose.int, x, 1, 2)


def _before_splitting(parts: Sequence[fx.Node]) -> fx.Node | None:
    """Return the tensor whose columns these are, all of them and in order."""
    if any(part.meta.get(LABELS) for part in parts):
        return None
    if all(calls(part, operator.getitem) and calls(source_of(part), _ops.split_columns) for part in parts):
        split = source_of(parts[0])
        is_whole = [(source_of(part), index_of(part)) for part in parts] == [
            (split, n) for n in range(len(split.meta["val"]))
        ]
        return source_of(split) if is_whole else None
    pieces = [piece for part in parts if (piece := columns_of(part)) is not None]
    if len(pieces) < len(parts) or len({whole for whole, _ in pieces}) > 1:
        return None
    whole = pieces[0][0]
    return (
        whole if [column for _, columns in pieces for column in columns] == list(range(shape_of(whole)[-1])) else None
    )


def _put_logits_back(program: Program, order: fx.Node) -> None:
    output = program.graph.output_node()
    logits, add = program.outputs()[0], functools.partial(program.call, output)
    if same_sizes(shape_of(logits)[:2], shape_of(order)):
        _, places = results_of(program, add(aten.sort.default, order, 1))
        rows = add(aten.unsqueeze.default, add(aten.arange.default, program.size(output, order, 0)), 1)
        output.replace_input_with(logits, add(aten.index.Tensor, logits, [rows, places]))
