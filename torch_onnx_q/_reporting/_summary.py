"""The closing summary fits one screen: what was written, how large it is, whether it is right, and one next step."""

import re
from collections.abc import Sequence

from torch_onnx_q._findings import Findings
from torch_onnx_q._inventory._layers import Layer
from torch_onnx_q._loss import Loss
from torch_onnx_q._verification import Verification

_MOST_MESSAGES, _MOST_HIGHLIGHTS = 4, 3
_STATEMENTS = ("The ", "These ", "It ", "Its ", "They ", "Their ")  # A sentence that starts so is no step to take.


def summary(
    written: str,
    layers: Sequence[Layer],
    findings: Findings,
    verification: Verification | None,
    loss: Loss | None = None,
    step_for_loss: str = "",
) -> list[str]:
    """Return the summary's lines. `written` is the first, with the size."""
    messages = [
        (kind, *_fact_and_advice(message), {module for module in modules if module})
        for kind, table in (("Warning", findings.warnings), ("Note", findings.notes))
        for message, modules in table.items()
    ]
    lines = [written, *_of_layers(layers, verification), _of_verification(verification, loss is not None)]
    lines += [] if loss is None else [loss.sentence()]
    for kind, fact, _, modules in messages[:_MOST_MESSAGES]:
        lines.append(f"{kind}: {fact}" + (f" That concerns {_counted(len(modules), 'module')}." if modules else ""))
    if len(messages) > _MOST_MESSAGES:
        lines.append(f"The report has {_counted(len(messages) - _MOST_MESSAGES, 'more message')}.")
    steps = [advice for kind, _, advice, _ in messages if kind == "Warning"]
    steps += [step_for_loss]
    steps += verification.timing.advice if verification is not None and verification.timing else []
    steps += [advice for kind, _, advice, _ in messages if kind == "Note"]
    steps += ["Check the file with verify=True."] if verification is None else []
    return [*lines, *(f"Next: {step}" for step in list(filter(None, steps))[:1])]


def _fact_and_advice(message: str) -> tuple[str, str]:
    """Split a message after its first sentence. Further statements and lines are details for the report."""
    fact, *rest = re.split(r"(?<=\.) ", message.splitlines()[0])
    return fact, "" if all(sentence.startswith(_STATEMENTS) for sentence in rest) else " ".join(rest)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _of_layers(layers: Sequence[Layer], verification: Verification | None) -> list[str]:
    """Count each layer once, although several graphs of a folder may hold it."""
    distinct = {(layer.module, layer.kind, layer.parameters): layer.is_quantized for layer in layers}
    sentence = f"{sum(distinct.values())} of {_counted(len(distinct), 'layer')} quantized."
    if verification is not None and (total := verification.quantized_kernels):
        share = {0: "None", total: "All"}.get(
            verification.integer_kernels, f"{verification.integer_kernels / total:.0%}"
        )
        sentence += f" {share} of their matmuls and convolutions run on integer kernels."
    return [sentence] if distinct else []


def _of_verification(verification: Verification | None, has_loss: bool) -> str:
    if verification is None or not verification.ok:
        return "It is not verified."
    sentences = [f"Verification passed in {' and in '.join(dict.fromkeys(verification.runtimes))}."]
    sentences += ["The file is the quantized model."] if has_loss else []  # So that nobody takes it for the float one.
    sentences += [f"{name} built its engine." for name in dict.fromkeys(verification.built_by)]
    sentences += list(dict.fromkeys(verification.highlights))[-_MOST_HIGHLIGHTS:]
    return " ".join([*sentences, *([verification.timing.duration()] if verification.timing else [])])
