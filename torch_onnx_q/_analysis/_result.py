"""An `Analysis` holds the result, and renders it as text, Markdown or JSON."""

import collections
import dataclasses
import json
import os
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch_onnx_q._analysis._repro import repro_script
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._dispatching._missing import MissingTranslation, by_operator
from torch_onnx_q._errors import ExportError, summarize
from torch_onnx_q._findings import sentences
from torch_onnx_q._inventory._layers import Layer
from torch_onnx_q._inventory._tensors import float_bytes
from torch_onnx_q._text import _markdown


@dataclasses.dataclass(frozen=True)
class UnsupportedOperator:
    operator: str
    reason: str
    nodes: list[MissingTranslation]  # Each has `module`, `source` and `node`.

    @property
    def example(self) -> MissingTranslation:
        return self.nodes[0]

    def __str__(self) -> str:
        return f"{self.operator}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Analysis:
    parameters: dict[str, int]  # Elements by type.
    buffers: dict[str, int]
    bytes: int
    float_bytes: int
    inputs: list[str]
    outputs: list[str]
    operators_before: dict[str, int]  # Nodes by operator, before and after decomposition.
    operators_after: dict[str, int]
    layers: list[Layer]
    unsupported: list[UnsupportedOperator]
    fallbacks: dict[str, str]
    warnings: list[str]
    notes: list[str]
    error: str | None  # Why the model would not export, if it would not.

    @property
    def float_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.is_quantized]

    def _summary(self) -> list[str]:
        share = f", {self.bytes / self.float_bytes:.2f} of the float model's" if self.float_bytes else ""
        still_float = ", ".join(dict.fromkeys(layer.module or "(root)" for layer in self.float_layers))
        counts = [(sum(table.values()), len(table)) for table in (self.operators_before, self.operators_after)]
        return [
            f"Tensors: {_markdown.byte_size(self.bytes)}{share}",
            f"Layers quantized: {len(self.layers) - len(self.float_layers)} of {len(self.layers)}",
            *([f"Still float: {still_float}"] if still_float else []),
            f"Inputs: {'; '.join(self.inputs) or 'none'}",
            f"Outputs: {'; '.join(self.outputs) or 'none'}",
            "Before decomposition: {} nodes, {} operators".format(*counts[0]),
            "After decomposition: {} nodes, {} operators".format(*counts[1]),
        ]

    def _tables(self) -> Iterator[tuple[str, list[str], list[Any]]]:
        missing = [[e.operator, e.reason, len(e.nodes), e.example.node] for e in self.unsupported]
        yield "Unsupported operators", ["Operator", "Reason", "Nodes", "Example"], missing
        places = dict.fromkeys((e.operator, n.module or "(root)", n.source) for e in self.unsupported for n in e.nodes)
        yield "Where they are", ["Operator", "Module", "Source"], list(places)
        yield (
            "Warnings and notes",
            ["Kind", "Text"],
            [*(("warning", w) for w in self.warnings), *(("note", n) for n in self.notes)],
        )
        yield "Fallbacks taken", ["Operator", "Exported through"], sorted(self.fallbacks.items())
        layers = [[x.module or "(root)", x.kind, x.weights, x.activations, f"{x.parameters:,}"] for x in self.layers]
        yield "Layers", ["Module", "Kind", "Weights", "Activations", "Parameters"], layers
        types = sorted({*self.parameters, *self.buffers})
        yield (
            "Tensors",
            ["Type", "Parameters", "Buffers"],
            [[t, f"{self.parameters.get(t, 0):,}", f"{self.buffers.get(t, 0):,}"] for t in types],
        )
        names = sorted({*self.operators_before, *self.operators_after})
        yield (
            "Operators",
            ["Operator", "Before", "After"],
            [[n, self.operators_before.get(n, 0), self.operators_after.get(n, 0)] for n in names],
        )

    def _verdict(self) -> str:
        return "The model exports." if self.error is None else f"The model does not export. {self.error}"

    def __str__(self) -> str:
        tables = (f"{title}\n{_markdown.plain_table(header, rows)}" for title, header, rows in self._tables() if rows)
        return _markdown.printable("\n\n".join([self._verdict(), "\n".join(self._summary()), *tables]))

    __repr__ = __str__

    def to_markdown(self) -> str:
        tables = (f"### {title}\n\n{_markdown.table(header, rows)}" for title, header, rows in self._tables() if rows)
        return "\n\n".join([_markdown.text(self._verdict()), _markdown.bullets(self._summary()), *tables])

    def to_json(self) -> str:
        def place(call: MissingTranslation) -> dict[str, str]:
            return {"module": call.module, "source": call.source, "node": call.node}

        unsupported = [
            {**vars(e), "example": place(e.example), "nodes": list(map(place, e.nodes))} for e in self.unsupported
        ]
        layers = {"layers": list(map(vars, self.layers)), "float_layers": [layer.module for layer in self.float_layers]}
        return json.dumps({**vars(self), **layers, "unsupported": unsupported}, indent=2)

    def write_repro(self, folder: str | os.PathLike[str]) -> list[pathlib.Path]:
        """Write one script per unsupported operator. They hold none of the model's weights or code."""
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        paths = []
        for entry in self.unsupported:
            paths.append(pathlib.Path(folder, "repro_" + re.sub(r"\W+", "_", entry.operator) + ".py"))
            paths[-1].write_text(repro_script(entry.example), encoding="utf-8")
        return paths


def from_conversion(conversion: Conversion, error: BaseException | None) -> Analysis:
    findings, missing = conversion.findings, list(conversion.missing)
    if isinstance(error, ExportError) and error.operator and not missing:
        name = error.operator.replace("::", ".")
        missing.append(conversion.failed_call or MissingTranslation(name, error.reason, error.module or "", "", name))
    counts: dict[bool, collections.Counter[str]] = {False: collections.Counter(), True: collections.Counter()}
    for tensor in conversion.tensors:
        counts[tensor.is_buffer][tensor.dtype] += tensor.elements
    inputs, outputs = _boundary(conversion)
    return Analysis(
        parameters=dict(counts[False]),
        buffers=dict(counts[True]),
        bytes=sum(tensor.bytes for tensor in conversion.tensors),
        float_bytes=float_bytes(conversion.tensors, conversion.layers),
        inputs=inputs,
        outputs=outputs,
        operators_before=dict(conversion.operators_before),
        operators_after=dict(conversion.operators_after),
        layers=conversion.layers,
        unsupported=[UnsupportedOperator(name, nodes[0].reason, nodes) for name, nodes in by_operator(missing).items()],
        fallbacks=dict(findings.fallbacks),
        warnings=sentences(findings.warnings, most=50),
        notes=sentences(findings.notes, most=200),
        error=None if error is None else _first_line(error),
    )


def _first_line(error: BaseException) -> str:
    return error.reason.splitlines()[0] if isinstance(error, ExportError) else summarize(error)


def _boundary(conversion: Conversion) -> tuple[list[str], list[str]]:
    def describe(name: object, dtype: object, shape: Iterable[object]) -> str:
        return f"{name} {str(dtype).removeprefix('torch.')} [{', '.join(map(str, shape))}]"

    if conversion.program is not None:
        graph = conversion.program.model.graph
        io: Any = (graph.inputs, graph.outputs)
        inputs, outputs = ([describe(v.name, v.dtype and v.dtype.numpy(), v.shape or ()) for v in side] for side in io)
    elif conversion.exported is not None:
        signature = conversion.exported.graph_signature
        values: Any = {node.name: node.meta.get("val") for node in conversion.exported.graph.nodes}
        inputs, outputs = (
            [
                describe(name, values[name].dtype, values[name].shape)
                for name in side
                if hasattr(values.get(name), "shape")
            ]
            for side in (signature.user_inputs, signature.user_outputs)
        )
    else:
        inputs, outputs = [], []
    return inputs, outputs
