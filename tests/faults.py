"""Plants faults in a file, and measures in ONNX Runtime how far each moves the outputs."""

import copy
import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from support import arrays

_OTHER_OPERATORS = {"Relu": "Abs", "Add": "Sub", "Sum": "Max", "Sigmoid": "Tanh", "Tanh": "Sigmoid", "Mul": "Add"}
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def _change_tensor(array, r):
    array, flat = array.copy(), r.randrange(array.size)
    axis = r.randrange(array.ndim) if array.ndim else 0
    kind = r.choice(["swap", "zero", "all", "one"]) if array.ndim and array.shape[axis] > 1 else "all"
    view = np.moveaxis(array, axis, 0) if array.ndim else array
    if kind == "swap":
        a, b = r.sample(range(len(view)), 2)
        view[[a, b]] = view[[b, a]]
    elif kind == "zero":
        view[r.randrange(len(view))] = 0
    elif kind == "one":
        array.flat[flat] = -array.flat[flat] if array.dtype.kind not in "iub" else array.flat[flat] ^ 64
    else:
        array = array * r.choice([1.06, 1.25, 2]) if array.dtype.kind not in "iub" else array ^ array.dtype.type(2)
    return kind, array


def _in_a_tensor(proto, r):
    tensor = r.choice([t for t in proto.graph.initializer if t.data_type != onnx.TensorProto.INT64 and 0 not in t.dims])
    array = numpy_helper.to_array(tensor)
    kind, changed = _change_tensor(array, r)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(changed).astype(array.dtype), tensor.name))
    return f"{kind} of {tensor.name}"


def _in_an_operator(proto, r):
    node = r.choice([node for node in proto.graph.node if node.op_type in _OTHER_OPERATORS] or [None])
    if node is None:
        return _in_a_tensor(proto, r)
    node.op_type = _OTHER_OPERATORS[node.op_type]
    return f"{node.name} as {node.op_type}"


def _in_a_value(proto, r):
    """Scales all of a value, one row or one channel. The value keeps its name, and so its labels."""
    graph = proto.graph
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    index, node = r.choice(
        [
            (index, node)
            for index, node in enumerate(graph.node)
            if node.output[0] in types
            and types[node.output[0]].elem_type in _FLOATS
            and types[node.output[0]].shape.dim
        ]
    )
    name, shape = node.output[0], [dim.dim_value or 1 for dim in types[node.output[0]].shape.dim]
    axis, kind = r.randrange(len(shape)), r.choice(["all", "slice"])
    factor = np.ones([size if n == axis else 1 for n, size in enumerate(shape)])
    factor.flat[slice(None) if kind == "all" else r.randrange(factor.size)] = r.choice([0, 1.1, 1.3, 2])
    dtype = helper.tensor_dtype_to_np_dtype(types[name].elem_type)
    graph.initializer.append(numpy_helper.from_array(factor.astype(dtype), "const_fault"))
    node.output[0] = "before_fault"
    graph.node.insert(index + 1, helper.make_node("Mul", ["before_fault", "const_fault"], [name]))
    return f"{kind} of {name} along {axis} times {factor.max() if factor.all() else 0}"


def _run(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, dict(zip((value.name for value in session.get_inputs()), arrays(inputs))))


def visible_faults(proto, inputs, count, seed=0):
    """`count` files, with descriptions, in each of which some output has moved by 5% of its standard deviation."""
    r, before = random.Random(seed), [y.astype(np.float64) for y in _run(proto, inputs)]
    while count:
        faulty = copy.deepcopy(proto)
        description = r.choice([_in_a_tensor, _in_a_tensor, _in_an_operator, _in_a_value, _in_a_value])(faulty, r)
        try:
            after = _run(faulty, inputs)
        except Exception:  # A file that does not run is too easy to catch.
            continue
        if any(not np.abs(new - old).max() < 0.05 * old.std() for old, new in zip(before, after)):
            count -= 1
            yield description, faulty
