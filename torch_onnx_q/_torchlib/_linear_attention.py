"""This function translates linear attention into a Scan over the tokens."""

import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import Builder, described, new_value, sizes_of
from torch_onnx_q._torchlib._affine import FLOAT
from torch_onnx_q._torchlib._registry import translates


def _for_each_head(op: Builder, x: ir.Value, heads: int) -> ir.Value:
    batch, length, count, width = sizes_of(x)
    if count == heads:
        return x
    owners = [head * count // heads for head in range(heads)]
    return described(op.Gather(x, owners, axis=2), FLOAT, [batch, length, heads, width])


@translates(_ops.linear_attention)
def linear_attention(
    op: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    state: ir.Value,
    decay: ir.Value,
    rate: ir.Value | None,
) -> tuple[ir.Value, ir.Value]:
    query, key = (_for_each_head(op, part, sizes_of(value)[2]) for part in (query, key))
    sequences = [query, key, value, described(op.Exp(decay), FLOAT, sizes_of(decay)), *filter(None, [rate])]
    shapes = ([size for axis, size in enumerate(sizes_of(each)) if axis != 1] for each in sequences)
    body, before, slices = Builder(), new_value(FLOAT, state.shape), [new_value(FLOAT, ir.Shape(s)) for s in shapes]
    queries, keys, new, factors, *rates = slices

    def read(memory: ir.Value, by: ir.Value) -> ir.Value:
        return body.Squeeze(body.MatMul(body.Unsqueeze(by, [2]), memory), [2])

    kept = body.Mul(before, body.Unsqueeze(factors, [3]))
    if rates:
        new = body.Mul(body.Sub(new, read(kept, keys)), *rates)
    after = body.Add(kept, body.Mul(body.Unsqueeze(keys, [3]), body.Unsqueeze(new, [2])))
    outputs = [described(after, FLOAT, sizes_of(state)), described(read(after, queries), FLOAT, sizes_of(slices[2]))]
    last, y = op.Scan(
        state,
        *sequences,
        body=ir.Graph([before, *slices], outputs, nodes=body.nodes, name="linear_attention_step"),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1],
        outputs=2,
    )
    return y, last
