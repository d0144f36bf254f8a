"""`export()` and `analyze()` take the arguments of `torch.onnx.export`, and turn them into a request."""

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_q import _analysis, _core, _saving, _upstream
from torch_onnx_q._arguments import _symbolics
from torch_onnx_q._arguments._caches import caches_as_lists
from torch_onnx_q._arguments._request import Request, make_request
from torch_onnx_q._arguments._signatures import Model
from torch_onnx_q._capture_strategies import capture
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._detection import Evidence, detect
from torch_onnx_q._errors import ExportError, warn
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._stand_in._restoring import restored
from torch_onnx_q._tensor_tools._kinds import is_script
from torch_onnx_q._text._log import log_fallback, tolerated

stock_export = torch.onnx.export
_ONLY_WITHOUT_DYNAMO = ("training", "operator_export_type", "custom_opsets", "export_modules_as_functions")
_LOOKS_QUANTIZED = (
    "The model looks quantized, in a way that is not recognised. PyTorch's old exporter wrote the file, which runs no "
    "integer kernel and may hold the weights as floats. Export with dynamo=True to keep them packed."
)


def export(
    model: torch.nn.Module | torch.export.ExportedProgram | Callable[..., Any],
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = True,
    dynamic_shapes: dict[str, Any] | tuple[Any, ...] | list[Any] | None = None,
    custom_translation_table: dict[Callable[..., Any], Callable[..., Any]] | None = None,
    report: bool = False,
    optimize: bool = True,
    verify: bool = False,
    profile: bool = False,
    dump_exported_program: bool = False,
    artifacts_dir: str | os.PathLike[str] = ".",
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str]] | Mapping[str, Sequence[int]] | None = None,
    training: torch.onnx.TrainingMode = torch.onnx.TrainingMode.EVAL,
    operator_export_type: torch.onnx.OperatorExportTypes = torch.onnx.OperatorExportTypes.ONNX,
    do_constant_folding: bool = True,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: bool | Collection[type[torch.nn.Module]] = False,
    autograd_inlining: bool = True,
) -> torch.onnx.ONNXProgram | None:
    """Export a model, quantized or not, to ONNX. Each parameter means what it means to `torch.onnx.export`.

    The model may also be TorchScript. Settings of our own go in `torch_onnx_q.options`.

    Returns:
        The ONNX program, or None with `dynamo=False`.

    Raises:
        ExportError: It names the step, the operator and the module.
    """
    given = dict(locals())
    with caches_as_lists((args, kwargs)):
        if not _is_legacy(given):
            return _export(given, legacy=False)
        _export_without_dynamo(given)
    return None


def analyze(
    model_or_exported_program: Model | None = None,
    args: object = (),
    f: object = None,
    *,
    kwargs: dict[str, Any] | None = None,
    **settings: object,
) -> _analysis.Analysis:
    """Describe a model and list its unsupported operators. It writes no file, and does not raise on such a model.

    It takes the arguments of `export`, and leaves `f` alone. A dict in the place of `f` is `kwargs`.
    """
    if model_or_exported_program is not None:
        settings["model"] = model_or_exported_program
    bound = inspect.signature(export).bind(args=args, kwargs=f if isinstance(f, Mapping) else kwargs, **settings)
    bound.apply_defaults()
    given = dict(bound.arguments)
    try:
        with caches_as_lists((given["args"], given["kwargs"])):
            return _analysis.analyze_request(_request_for(given, _is_legacy(given)))
    except ExportError as error:
        log_fallback("analyze reports an error in its arguments")
        return _analysis.from_conversion(Conversion(Request(given["model"])), error)


def _is_legacy(given: dict[str, Any]) -> bool:
    return not (
        given["dynamo"] or isinstance(given["model"], (torch.export.ExportedProgram, torch.onnx.ExportableModule))
    )


def _export_without_dynamo(given: dict[str, Any]) -> None:
    """Give a float model to PyTorch's old exporter, and any other to our own pipeline."""
    request = Request(given["model"], (given["args"], given["kwargs"]))
    if not detect(request).summary() and (runnable := _runnable_request(given)) is not None:
        request = runnable
    evidence = detect(request)
    if evidence.summary() or _quantizes_by_hand(request, evidence):
        _export(given, legacy=True)
        return
    try:
        _by_old_exporter(given)
    except Exception as error:
        with isolated():
            if isinstance(error, ExportError) or not (evidence.in_calls.source or evidence.in_calls.conversion):
                raise
        log_fallback("the old exporter fails on a model that quantizes as it runs")
        _export(given, legacy=True)
    else:
        if evidence.suspect_modules:
            warn(sentences({_LOOKS_QUANTIZED: evidence.suspect_modules})[0])


def _runnable_request(given: dict[str, Any]) -> Request | None:
    with tolerated("the arguments do not fit the model", ExportError):
        model, args, kwargs = given["model"], given["args"], given["kwargs"]
        return make_request(model, args, kwargs, legacy=True, evaluate=True, uses_symbolics=True)
    return None


def _quantizes_by_hand(request: Request, evidence: Evidence) -> bool:
    """Tell whether a trace finds quantized weights. The old exporter would write them as floats, without a word."""
    if not isinstance(request.model, torch.nn.Module) or is_script(request.model):
        return False
    with isolated(), tolerated("the model cannot be tried for quantization", ExportError):
        if evidence.suspect_modules or evidence.in_calls.rounded_weight:
            return capture(request, Findings(), []).recognised_layers > 0
    return False


def _refuse_what_only_the_old_exporter_does(given: dict[str, Any]) -> None:
    """Refuse such arguments. The other export types concern unsupported operators, which our file never has."""
    modes = torch.onnx.TrainingMode
    modules = given["model"].modules() if isinstance(given["model"], torch.nn.Module) else ()
    is_training = given["training"] in (modes.TRAINING, True) or (
        given["training"] == modes.PRESERVE and any(getattr(module, "training", False) for module in modules)
    )
    wanted = {
        "training": is_training,
        "operator_export_type": given["operator_export_type"] == torch.onnx.OperatorExportTypes.ONNX_ATEN,
        "export_modules_as_functions": bool(given["export_modules_as_functions"]),
    }
    if names := [name for name, is_wanted in wanted.items() if is_wanted]:
        raise ExportError(f"A quantized model cannot be exported with this {' and '.join(names)}. Leave it out.")


def _by_old_exporter(given: dict[str, Any]) -> None:
    """Run the old exporter, but keep it from overwriting in place, updating observers or meeting another thread."""
    file = given["f"]
    with isolated(), restored(given["model"]), contextlib.ExitStack() as stack:
        if _saving.is_replaceable(file):
            _saving.check_destination(file)
            file = str(stack.enter_context(_saving.drafted(file)))
        stock_export(**{**given, "f": file})


def _request_for(given: dict[str, Any], legacy: bool) -> Request:
    """Build the request. `given` has every parameter of `export`."""
    translations = given["custom_translation_table"] or {}
    if legacy:
        _refuse_what_only_the_old_exporter_does(given)
        translations = {**_symbolics.registered(given["opset_version"] or _upstream.DEFAULT_OPSET), **translations}
    defaults = export.__kwdefaults__ or {}
    return make_request(
        given["model"],
        given["args"],
        given["kwargs"],
        **{name: given[name] for name in ("input_names", "output_names", "dynamic_shapes", "dynamic_axes")},
        legacy=legacy,
        opset=given["opset_version"],
        translations=translations,
        optimize=given["optimize"],
        evaluate=legacy,
        uses_symbolics=legacy,
        custom_opsets=(legacy and given["custom_opsets"]) or {},
        ignored=[name for name in _ONLY_WITHOUT_DYNAMO if not legacy and given[name] != defaults[name]],
    )


def _export(given: dict[str, Any], legacy: bool) -> torch.onnx.ONNXProgram:
    request = _request_for(given, legacy)
    # A module made from an ExportedProgram always says that it is training, and cannot be told otherwise.
    is_training = getattr(request.model, "training", False) and not _upstream.is_from_a_program(request.model)
    if is_training and not request.evaluate:
        warn("Exporting a model while it is in training mode. Call model.eval() first, unless that is intended.")
    destination = _core.Destination(
        given["f"],
        external_data=given["external_data"] and not legacy,
        with_weights=given["export_params"],
        weights_as_inputs=bool(given["keep_initializers_as_inputs"]) or (legacy and not given["export_params"]),
    )
    reporting = Reporting(
        verbose=given["verbose"] is True if legacy else given["verbose"] is not False,
        **{name: given[name] for name in ("report", "profile", "dump_exported_program", "artifacts_dir")},
    )
    return _core.export(request, destination, reporting, [request.example()] if given["verify"] else None).program


export.__signature__ = inspect.signature(stock_export)  # type: ignore[attr-defined]
