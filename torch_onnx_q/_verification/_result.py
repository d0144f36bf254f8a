"""These classes hold what verification found."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from torch_onnx_q._loss import Loss
from torch_onnx_q._runtime._timing import Timing
from torch_onnx_q._text import _markdown

_BAR_WIDTH, _FULL_BAR_DB = 20, 140


@dataclasses.dataclass
class LayerResult:
    """A `LayerResult` compares one ONNX layer on PyTorch's input to it. Figures are the worst over all inputs."""

    module: str
    operator: str
    ok: bool
    sqnr: float
    steps: int | None = None  # The largest difference in codes, for a quantized output.
    kernel: str | None = None  # What ONNX Runtime runs, for a layer that multiplies matrices or convolves.
    on_integer_kernel: bool | None = None
    problem: str = ""
    device: str | None = None  # Where another provider runs it: its own device, or "CPU".

    def __str__(self) -> str:
        return _markdown.printable(f"{self.module or '(root)'} ({self.operator}): {self.problem or 'agrees'}")


@dataclasses.dataclass
class OutputResult:
    """An `OutputResult` compares one output, end to end."""

    name: str
    sqnr: float
    largest_error: float
    top1_agreement: float | None
    noise_floor: float  # PyTorch against itself, with noise in the last bits.


@dataclasses.dataclass
class Verification:
    """A `Verification` holds the verdict in `ok`, and the reasons for a failure in `problems`."""

    layers: list[LayerResult] = dataclasses.field(default_factory=list)
    outputs: list[OutputResult] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    shapes_tried: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    highlights: list[str] = dataclasses.field(default_factory=list)  # The notes that the summary shows too.
    quantized_kernels: int = 0  # Matmuls and convolutions on a quantized weight.
    integer_kernels: int = 0  # Those of them that run on integers.
    is_complete: bool = True  # False if this machine, and not the file, stopped the verification.
    runtimes: list[str] = dataclasses.field(default_factory=list)  # That ran the file. `outputs` are the last one's.
    built_by: list[str] = dataclasses.field(default_factory=list)  # Compilers that built it, and did not run it.
    timing: Timing | None = None  # Of a quantized file that is meant for ONNX Runtime.
    loss: Loss | None = None  # Against a float model. It has no say in `ok`.

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def first_divergence(self) -> LayerResult | None:
        return next((layer for layer in self.layers if not layer.ok), None)

    def __bool__(self) -> bool:
        return self.ok

    def highlight(self, note: str) -> None:
        self.notes.append(note)
        self.highlights.append(note)

    def add(self, more: Verification) -> None:
        """Take in the verification of another graph of the same folder. The timing is that of the slowest."""
        timing = max(filter(None, [self.timing, more.timing]), key=lambda timing: timing.seconds, default=None)
        chosen = {"timing": timing, "is_complete": self.is_complete and more.is_complete, "loss": self.loss}
        for name, value in vars(more).items():
            setattr(self, name, chosen[name] if name in chosen else getattr(self, name) + value)

    def verdict(self) -> str:
        if not self.ok:
            return f"Verification {'failed' if self.is_complete else 'could not finish'}. {self.problems[0]}"
        kernels = ""
        if self.quantized_kernels:
            kernels = f"{self.integer_kernels} of {self.quantized_kernels} run on integer kernels."
        count = len(self.layers)
        agreeing = {0: "The outputs agree", 1: "Its layer agrees"}.get(count, f"All {count} layers agree")
        ran, built = (" and in ".join(dict.fromkeys(names)) for names in (self.runtimes, self.built_by))
        where = [f"It ran in {ran}." if ran else "", f"{built} built its engine." if built else ""]
        return " ".join(filter(None, ["Verification passed.", f"{agreeing} with PyTorch.", kernels, *where]))

    def _tables(self, bar: str) -> list[tuple[list[str], list[list[Any]]]]:
        outputs = [
            [
                o.name,
                f"{o.sqnr:.0f} dB",
                f"{o.noise_floor:.0f} dB",
                f"{o.largest_error:.3g}",
                "" if o.top1_agreement is None else f"{o.top1_agreement:.0%}",
            ]
            for o in self.outputs
        ]
        layers = [
            [
                layer.module or "(root)",
                layer.operator,
                bar * round(_BAR_WIDTH * min(max(layer.sqnr, 0) / _FULL_BAR_DB, 1)),
                f"{layer.sqnr:.0f} dB",
                "" if layer.steps is None else layer.steps,
                " on ".join(filter(None, [layer.kernel, layer.device])),
                layer.problem or "ok",
            ]
            for layer in self.layers
        ]
        slow = [
            [layer.module or "(root)", f"{layer.share:.0%}", ", ".join(layer.kernels)]
            for layer in (self.timing.layers if self.timing else ())
        ]
        tables: list[tuple[list[str], Any]] = [
            (["Output", "SQNR", "PyTorch's noise floor", "Largest error", "Top-1 agreement"], outputs),
            (["Module", "Time outside integer kernels", "Spent in"], slow),
            (
                ["Module", "Operator", f"Agreement, 0 to {_FULL_BAR_DB} dB", "SQNR", "Steps", "Kernel", "Verdict"],
                layers,
            ),
        ]
        return [(header, rows) for header, rows in tables if rows]

    def _remarks(self) -> list[str]:
        return [*self.problems[1:], *self.notes, *(f"Inputs tried: {shapes}" for shapes in self.shapes_tried)]

    def __str__(self) -> str:
        tables = (_markdown.plain_table(*table) for table in self._tables("#"))
        parts = [self.verdict(), str(self.timing or ""), *tables, "\n".join(self._remarks()), str(self.loss or "")]
        return _markdown.printable("\n\n".join(filter(None, parts)))

    def to_markdown(self) -> str:
        tables = (_markdown.table(*table) for table in self._tables("█"))
        sentences = map(_markdown.text, (self.verdict(), str(self.timing or "")))
        loss = ["## Loss against the float model", self.loss.to_markdown()] if self.loss else []
        return "\n\n".join(filter(None, [*sentences, *tables, _markdown.bullets(self._remarks()), *loss]))

    def to_json(self) -> str:
        first = self.first_divergence
        return json.dumps(
            {"ok": self.ok, "first_divergence": first and vars(first), **dataclasses.asdict(self)}, indent=2
        )
