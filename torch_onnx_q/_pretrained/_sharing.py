"""This module stores a weight once that two files of a folder have, as an embedding and a head that is tied to it."""

import hashlib
import pathlib
from collections.abc import Sequence

import onnx_ir as ir

_MOST_INLINE_BYTES = 2**30


def with_weights_beside(path: pathlib.Path) -> pathlib.Path:
    """Move a file's weights beside it, under the name that optimum and transformers.js look for."""
    ir.save(ir.external_data.load_to_model(ir.load(path)), path, external_data=f"{path.name}_data")
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    return path


def read_weights_from(owners: Sequence[pathlib.Path], reader: pathlib.Path) -> None:
    """Point the reader's weights at equal bytes in the owners' data. The reader then holds its others itself."""
    model, stored = ir.load(reader), [tensor for owner in owners for tensor in _external(ir.load(owner)).values()]
    own = _external(model)
    by_bytes = {_key(tensor): tensor for tensor in stored if tensor.nbytes in {each.nbytes for each in own.values()}}
    twins = {value: twin for value, tensor in own.items() if (twin := by_bytes.get(_key(tensor))) is not None}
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


def _key(tensor: ir.ExternalTensor) -> tuple[ir.DataType, bytes]:
    return tensor.dtype, hashlib.sha256(tensor.tobytes()).digest()
