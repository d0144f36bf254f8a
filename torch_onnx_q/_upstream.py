"""This file holds each private name of torch and onnx that we use. Imports are resolved on first use.

The private names of a quantization library, and TorchScript's private methods, stay in that library's own source.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import sympy
import torch

from torch_onnx_q._errors import ExportError, warn
from torch_onnx_q._text._log import tolerated

OLDEST, NEWEST = (2, 12), (2, 16)
_RELEASES = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
_EXPORTER = "torch.onnx._internal.exporter"

NAMES = {
    "DEFAULT_OPSET": "torch.onnx._constants:ONNX_DEFAULT_OPSET",
    "newest_opset": "onnxscript.version_converter._version_converter:SUPPORTED_MAX_ONNX_OPSET",
    "TORCHLIB_OPSET": f"{_EXPORTER}._constants:TORCHLIB_OPSET",
    "CAPTURE_STRATEGIES": f"{_EXPORTER}._capture_strategies:CAPTURE_STRATEGIES",
    "ONNXRegistry": f"{_EXPORTER}._registration:ONNXRegistry",
    "SymbolicTensor": f"{_EXPORTER}._tensors:SymbolicTensor",
    "flags": f"{_EXPORTER}._flags",
    "convert_str_to_export_dim": f"{_EXPORTER}._dynamic_shapes:convert_str_to_export_dim",
    "flatten_dynamic_shapes": f"{_EXPORTER}._dynamic_shapes:_flatten_dynamic_shapes_to_axes",
    "decomposition_table": f"{_EXPORTER}._decomp:create_onnx_friendly_decomposition_table",
    "implemented_overloads": f"{_EXPORTER}._decomp:get_onnx_implemented_overloads",
    "registered_decompositions": "torch._decomp:decomposition_table",
    "dispatch": f"{_EXPORTER}._dispatching:dispatch",
    "insert_type_promotion": f"{_EXPORTER}._fx_passes:insert_type_promotion_nodes",
    "remove_assertions": f"{_EXPORTER}._fx_passes:remove_assertion_nodes",
    "prepare_program": f"{_EXPORTER}._core:_prepare_exported_program_for_export",
    "translate_program": f"{_EXPORTER}._core:_exported_program_to_onnx_program",
    "rename_inputs": f"{_EXPORTER}._ir_passes:rename_inputs",
    "rename_outputs": f"{_EXPORTER}._ir_passes:rename_outputs",
    "TypePromotionTable": "torch.onnx._internal.fx.passes.type_promotion:TypePromotionTable",
    "TypePromotionInterpreter": "torch.onnx._internal.fx.passes.type_promotion:_TypePromotionInterpreter",
    "type_promotion_rule": "torch.onnx._internal.fx.passes.type_promotion:get_type_promotion_rule",
    "onnxscript_apis": "torch.onnx._internal._lazy_import:onnxscript_apis",
    "symbolic_registry": "torch.onnx._internal.torchscript_exporter.registration:registry",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "on_meta_tensors": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "pytree": "torch.utils._pytree",
    "deregister_container": "torch.utils._pytree:_deregister_pytree_node",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "no_python_dispatcher": "torch._dispatch.python:no_python_dispatcher",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "parse_schema": "torch._C:parse_schema",
    "shape_config": "torch.fx.experimental._config",
    "lazy_graph_code": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "tensor_metadata": "torch.fx.passes.shape_prop:_extract_tensor_metadata",
    "dynamo_config": "torch._dynamo.config",
    "generated_sources": "torch.fx.graph_module:_loader.eval_cache",
    "buffer_hooks": "torch.nn.modules.module:_global_buffer_registration_hooks",
    "UserError": "torch._dynamo.exc:UserError",
    "custom_operators": "torch._library.custom_ops:OPDEFS",
    "quantized_from_codes": "torch:_make_per_tensor_quantized_tensor",
    "assume": "torch:_check",
    "call_module": "torch.nn:Module._call_impl",
    "all_tensors": "onnx.external_data_helper:_get_all_tensors",
    # torch 2.16 has dropped the public names of TorchScript.
    "ScriptModule": "torch.jit._script:ScriptModule",
    "ScriptFunction": "torch._C:ScriptFunction",
    "ScriptMethod": "torch._C:ScriptMethod",
    "ScriptObject": "torch._C:ScriptObject",
    "ModuleObject": "torch._C:ScriptModule",
    "OptimizedModule": "torch._dynamo.eval_frame:OptimizedModule",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "interpret_sympy": "torch.utils._sympy.interp:sympy_interp",
    "PythonArithmetic": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "Mod": "torch.utils._sympy.functions:Mod",
    "PythonMod": "torch.utils._sympy.functions:PythonMod",
    "ScriptChildren": "torch._C:ModuleDict",
    "ConcreteModuleType": "torch._C:ConcreteModuleType",
    "ScriptGraph": "torch._C:Graph",
    "run_script_graph": "torch._C:_jit_interpret_graph",
    "load_script": "torch.jit._serialization:load",
}

# Private attributes. The tables of a module are its own, and not copies.
own_parameters: Callable[[object], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[object], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[object], dict[str, Any]] = attrgetter("_modules")
forward_hooks: Callable[[object], dict[int, Callable[..., object]]] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[object], dict[int, Callable[..., object]]] = attrgetter("_forward_pre_hooks")
uncompiled_module: Callable[[object], torch.nn.Module] = attrgetter("_orig_mod")
script_object: Callable[[object], Any] = attrgetter("_c")
schema_of: Callable[[object], torch.FunctionSchema] = attrgetter("_schema")
qualified_name: Callable[[object], str] = attrgetter("_qualified_op_name")
overload_name: Callable[[object], str] = attrgetter("_overloadname")
body_of: Callable[[object], Callable[..., object]] = attrgetter("_init_fn")
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
address_of: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
is_erased: Callable[[torch.fx.Node], bool] = attrgetter("_erased")
original_symbol: Callable[[object], sympy.Expr] = attrgetter("_expr")  # Before the trace has replaced any.


def schema_if_any(target: object) -> torch.FunctionSchema | None:
    return getattr(target, "_schema", None)


def has_schema(target: object) -> bool:
    return hasattr(target, "_schema")


def is_from_a_program(module: object) -> bool:
    return isinstance(module, torch.fx.GraphModule) and hasattr(module, "_in_spec")


def unshare_tensors(program: torch.export.ExportedProgram) -> None:
    """Give a program its own tables of tensors. Those derived from one another share them."""
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)


def replace_graph_module(program: torch.export.ExportedProgram, module: torch.fx.GraphModule) -> None:
    program._graph_module = module


def custom_symbolics(opset: int) -> Iterator[tuple[str, Callable[..., object]]]:
    """Yield each operator's name and the function that `register_custom_op_symbolic` was given for it."""
    for name, group in __getattr__("symbolic_registry")._registry.items():
        if (overrides := group._functions._overrides) and (symbolic := group.get(opset)) in overrides.values():
            yield name, symbolic


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        value = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise ExportError(
            f"torch {torch.__version__} has no {NAMES[name].replace(':', '.')}. Install one of {_RELEASES}."
        ) from error
    return value


@functools.cache
def classes(*names: str) -> tuple[type, ...]:
    """Return those of the named classes that this torch still has, for `isinstance`."""
    return tuple(kind for name in names if (kind := _if_present(NAMES[name])) is not None)


def _if_present(path: str) -> type | None:
    with tolerated(f"this torch has no {path}", ImportError, AttributeError):
        return pkgutil.resolve_name(path)
    return None


def advice_if_untested(version: str) -> str:
    is_newer = tuple(int(part) for part in version.split(".")[:2]) > NEWEST
    return f"torch_onnx_q is tested on {_RELEASES}, not on {version}." if is_newer else ""


@functools.cache
def warn_if_untested(version: str) -> None:
    if advice := advice_if_untested(version):
        warn(f"{advice} Check the file with verify=True.")
