"""This module stores a weight once that two files of a folder have, as an embedding and a head that is tied to it."""

import pathlib

import numpy as np
import onnx_ir as ir

_MOST_INLINE_BYTES = 2**30


def read_weights_from(owner: pathlib.Path, reader: pathlib.Path) -> None:
    """Point the reader's weights at equal bytes in the owner's data. The reader then holds its others itself."""
    model, stored = ir.load(reader), list(_external(ir.load(owner)).values())
    own = _external(model)
    twins = {value: twin for value, tensor in own.items() for twin in stored if _are_equal(tensor, twin)}
    if not twins or sum(own[value].nbytes for value in own.keys() - twins.keys()) > _MOST_INLINE_BYTES:
        return
    for value, tensor in own.items():
        if (twin := twins.get(value)) is None:
            (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])
        else:
            place = twin.location, twin.offset, twin.length
            value.const_value = ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=str(value.name))
    for tensor in (*own.values(), *stored):
        tensor.release()
    ir.save(model, reader)
    reader.with_name(f"{reader.name}.data").unlink()


def _external(model: ir.Model) -> dict[ir.Value, ir.ExternalTensor]:
    values = model.graph.initializers.values()
    return {value: value.const_value for value in values if isinstance(value.const_value, ir.ExternalTensor)}


def _are_equal(a: ir.ExternalTensor, b: ir.ExternalTensor) -> bool:
    if (a.dtype, a.nbytes) != (b.dtype, b.nbytes):
        return False
    left, right = (each.numpy().reshape(-1).view(np.uint8) for each in (a, b))
    return np.array_equal(left, right)
