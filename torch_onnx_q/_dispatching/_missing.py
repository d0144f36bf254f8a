"""This module describes the nodes that nothing could translate."""

import dataclasses
import re
from typing import Any

from torch import fx

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError, module_label
from torch_onnx_q._graph._fx_nodes import fake_values, module_path, without_values
from torch_onnx_q._graph._source_lines import source_line
from torch_onnx_q._ops._opaque_call import OpaqueCall


@dataclasses.dataclass(frozen=True)
class MissingTranslation:
    """A `MissingTranslation` describes one node that nothing could translate."""

    operator: str
    reason: str
    module: str
    source: str
    node: str
    # The call's arguments, with each tensor replaced by a `TensorSpec`.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    schema: str = ""
    result: Any = None


def by_operator(missing: list[MissingTranslation]) -> dict[str, list[MissingTranslation]]:
    groups: dict[str, list[MissingTranslation]] = {}
    for entry in missing:
        groups.setdefault(entry.operator, []).append(entry)
    return groups


def missing_translation_of(node: fx.Node, reason: str) -> MissingTranslation:
    args, kwargs = without_values(fake_values(node.args)), without_values(dict(fake_values(node.kwargs)))
    schema = str(_upstream.schema_if_any(node.target) or "")
    text, result = node.format_node() or node.name, without_values(node.meta.get("val"))
    return MissingTranslation(
        str(node.target), reason, module_path(node), source_line(node), text, tuple(args), kwargs, schema, result
    )


def missing_for_opaque(node: fx.Node, call: OpaqueCall) -> MissingTranslation:
    name = call.operator.replace("::", ".") if call.overload is None else str(call.overload)
    parameters = _upstream.schema_of(call.overload).arguments if call.overload is not None else []
    kwargs = {p.name: value for p, value in zip(parameters, call.arguments) if p.kwarg_only}
    args = tuple(call.arguments[: len(call.arguments) - len(kwargs)])
    schema = "" if call.overload is None else str(_upstream.schema_of(call.overload))
    return MissingTranslation(
        name,
        call.reason,
        module_path(node),
        source_line(node),
        f"%{node.name} = {name}{args}",
        args,
        kwargs,
        schema,
        without_values(node.meta["val"]),
    )


def unsupported_error(missing: list[MissingTranslation]) -> ExportError:
    """Return one error for all missing translations, with the table entries to write."""
    groups = by_operator(missing)
    lines = [f"{len(groups)} operator{'s' * (len(groups) > 1)} cannot be exported."]
    for name, nodes in groups.items():
        lines += ["", f"{name}: {nodes[0].reason}"]
        lines += dict.fromkeys(
            f"  in {module_label(entry.module)}{', ' if entry.source else ''}{entry.source}" for entry in nodes
        )
    lines += ["", "To translate an operator yourself:", "", "    from onnxscript import opset18 as op", ""]
    functions = {name: re.sub(r"\W", "_", name.removesuffix(".default")) for name in groups}
    for name, nodes in groups.items():
        names = (
            [argument.name for argument in _upstream.parse_schema(nodes[0].schema).arguments]
            if nodes[0].schema
            else ["*args"]
        )
        lines += [
            f"    def {functions[name]}({', '.join(names)}):",
            "        return op.Identity(...)  # Its ONNX operators.",
            "",
        ]
    entries = ", ".join(f"torch.ops.{name}: {function}" for name, function in functions.items())
    lines.append(f"    torch_onnx_q.export(..., custom_translation_table={{{entries}}})")
    module = missing[0].module if len(missing) == 1 else None
    return ExportError("\n".join(lines), operator=", ".join(groups), module=module)
