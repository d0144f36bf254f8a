"""A file records how it was made, so that `verify` can read the model in the same way."""

import dataclasses
import json

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import all_nodes, codes_of, type_of
from torch_onnx_q._options import TARGETS, Options
from torch_onnx_q._version import VERSION

_VERSION, _OPTIONS, _ARGUMENTS = (f"pkg.torch_onnx_q.{key}" for key in ("version", "options", "arguments"))
_BEFORE_4_BITS = 20  # An opset.


@dataclasses.dataclass(frozen=True)
class Provenance:
    """These are the settings that decide which tensors a file holds."""

    options: Options
    opset: int | None  # If the user asked for one.
    keeps_roundings: bool = False  # Those between static layers, even with `exact=False`, as 0.2.0 did.


def record(model: ir.Model, options: Options, opset: int | None) -> None:
    model.metadata_props[_VERSION] = VERSION
    model.metadata_props[_OPTIONS] = json.dumps(dataclasses.asdict(options))
    model.metadata_props[_ARGUMENTS] = json.dumps({"opset_version": opset})


def is_recorded(model: ir.Model) -> bool:
    """Tell whether our own passes wrote a file. A float model's file is PyTorch's."""
    return _OPTIONS in model.metadata_props


def recorded_options(model: ir.Model) -> Options:
    """Return the options that shape a file. One from a later release may name a target that this one lacks."""
    recorded = json.loads(model.metadata_props.get(_OPTIONS, "{}"))
    target = recorded["target"] if recorded.get("target") in TARGETS else Options.target
    return Options(target, bool(recorded.get("exact", True)), recorded.get("uint8_weights"))


def provenance_of(model: ir.Model, has_tolerances: bool) -> Provenance:
    """Return how a file was made. `has_tolerances` says whether one of its labels allows for changed roundings."""
    if _ARGUMENTS in model.metadata_props:
        return Provenance(recorded_options(model), json.loads(model.metadata_props[_ARGUMENTS])["opset_version"])
    # Up to 0.3.0, a file records no opset, and its weights' sign depends on the CPU. Unsigned weights come with every
    # zero point that it may have.
    options = dataclasses.replace(recorded_options(model), uint8_weights=True)
    has_standard_form = any(map(_is_in_standard_form, all_nodes(model)))
    opset = max(model.opset_imports[""], _BEFORE_4_BITS + 1) if has_standard_form else _BEFORE_4_BITS
    return Provenance(options, opset, keeps_roundings=not has_tolerances)


def _is_in_standard_form(node: ir.Node) -> bool:
    codes = codes_of(node) if node.op_type == "DequantizeLinear" else None
    if codes is None or not codes.is_initializer():
        return False
    return type_of(codes).bitwidth == 4 or any(user.op_type == "MatMul" for user in node.successors())
