"""`verify()` tells whether a file is the model that the user quantized."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_onnx_q._arguments import _signatures
from torch_onnx_q._arguments._caches import caches_as_lists
from torch_onnx_q._arguments._signatures import Model
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._runner._reference import Sample
from torch_onnx_q._verification._against_float import loss_against
from torch_onnx_q._verification._result import Verification
from torch_onnx_q._verification._verifier import OnnxSource, Verifier


def verify(
    model: Model,
    onnx_file_or_program: OnnxSource,
    inputs: Sequence[Any],
    *,
    reference: Model | None = None,
    provider: str | None = None,
) -> Verification:
    """Check a file with the ONNX checker, run it in ONNX Runtime, and compare it with the model.

    A file for OpenVINO, QNN or TensorRT also goes to that runtime, if it is installed.

    Args:
        model: The quantized model that was exported. It is not changed.
        onnx_file_or_program: A path, an `ONNXProgram` or a `ModelProto`.
        inputs: A list of example argument tuples. A dict, alone or at a tuple's end, holds keyword arguments.
        reference: The float model. The result's `loss` then says what the file loses against it, on these inputs.
        provider: One of ONNX Runtime's, such as "CUDAExecutionProvider". The file then also runs there.

    Returns:
        A result with `ok`, `layers` and `first_divergence`. A file that is wrong does not raise.
    """
    if not isinstance(inputs, (list, tuple)) or not inputs:
        raise ValueError("inputs must be a list of example argument tuples, such as [(x,)].")
    if reference is not None and not (callable(reference) or isinstance(reference, torch.export.ExportedProgram)):
        raise TypeError(f"reference must be the float model itself, and not a {type(reference).__name__}.")
    examples = [inputs] if isinstance(inputs, tuple) and isinstance(inputs[0], torch.Tensor) else inputs
    samples = [_as_sample(model, example) for example in examples]
    return verify_samples(model, onnx_file_or_program, samples, reference=reference, provider=provider)


def verify_samples(
    model: Model,
    source: OnnxSource,
    samples: list[Sample],
    evaluate: bool = False,
    reference: Model | None = None,
    provider: str | None = None,
) -> Verification:
    with (
        isolated(),
        caches_as_lists(samples),
        Verifier(model, source, samples, evaluate, provider=provider) as verifier,
    ):
        for _, step in verifier.steps():
            if not step():
                break
        if reference is not None and verifier.result.runtimes:
            verifier.result.loss = loss_against(reference, model, *verifier.first_runs(len(samples)))
        return verifier.result


def _as_sample(model: Model, example: object) -> Sample:
    args = tuple(example) if isinstance(example, (list, tuple)) else (example,)
    return _signatures.split_keywords(_signatures.runnable(model), args)
