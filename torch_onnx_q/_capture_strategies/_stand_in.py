"""A shallow copy of the module tree, which is run and traced so that the user's model never is."""

from __future__ import annotations

import collections
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from torch_onnx_q._arguments._signatures import signature_of
from torch_onnx_q._capture_strategies._detection import is_fake_quantizer, is_untraceable, waits_for_convert
from torch_onnx_q._capture_strategies._graph_module import run_graph
from torch_onnx_q._capture_strategies._position import MAX_UNROLLED, Position, too_long
from torch_onnx_q._capture_strategies._rebinding import Rebinder
from torch_onnx_q._capture_strategies._script import ScriptRunner, is_script
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._weights import qualified

_OBSERVER_SWITCHES = ("observer_enabled", "static_enabled")
_MODULE_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}


class StandIn:
    """Shares the model's tensors and containers. Observers are off, and each module reports its path as it runs.

    With `tracing`, what torch.export must not find is kept in `hidden`. Without, buffers are copies.
    Run it inside `restored`. `interpret` runs TorchScript in Python.
    """

    def __init__(
        self, model: Any, findings: Findings, *, tracing: bool, evaluate: bool = False, interpret: bool = True
    ) -> None:
        self.position = Position()
        self.hidden: list[tuple[nn.Module, str, Any, str]] = []  # Owner, attribute, value, path.
        self.originals: dict[nn.Module, nn.Module] = {}
        self.paths: dict[nn.Module, str] = {}
        self._findings, self._tracing, self._evaluate, self._interpret = findings, tracing, evaluate, interpret
        self._call_counts: collections.Counter[str] = collections.Counter()
        self._copies: dict[int, nn.Module] = {}
        self.root = self._copy(model, "")
        rebind = Rebinder(self._copies)
        for module in self.paths:
            vars(module).update({key: rebind(value) for key, value in vars(module).items()})
        for module, path in self.paths.items():
            if module is not self.root:
                vars(module)["_call_impl"] = functools.partial(self._call, module, path)

    def _call(self, module: nn.Module, path: str, *args: Any, **kwargs: Any) -> Any:
        self._call_counts[path] += 1
        if self._call_counts[path] > MAX_UNROLLED and self._interpret:
            raise too_long(path)
        with self.position.at(path):
            return nn.Module._call_impl(module, *args, **kwargs)

    def _copy(self, module: Any, path: str, in_fake_quantizer: bool = False) -> nn.Module:
        module = module._orig_mod if type(module).__name__ == "OptimizedModule" else module  # From torch.compile.
        if id(module) in self._copies:
            return self._copies[id(module)]
        if is_script(module):
            twin: Any = self._script_copy(module, path)
        else:
            twin = object.__new__(_plain_class(module) if isinstance(module, fx.GraphModule) else type(module))
            vars(twin).update({k: copy.copy(v) if k in _MODULE_TABLES else v for k, v in vars(module).items()})
            vars(twin).pop("_compiled_call_impl", None)
            _wrap_subclasses_again(twin, module)
            vars(twin)["extra_repr"] = str  # A quantized layer's would unpack the weight that is hidden.
        self._copies[id(module)], self.originals[twin], self.paths[twin] = twin, module, path
        twin.training = twin.training and not self._evaluate
        for name, child in twin._modules.items():
            if child is not None:
                twin._modules[name] = self._copy(child, qualified(path, name), is_fake_quantizer(twin))
        if isinstance(module, fx.GraphModule):
            self._interpret_graph(twin, module, path)
        if waits_for_convert(twin) and not in_fake_quantizer:
            self._findings.warn("An observer was never converted, so its layer is float. Call convert() first.", path)
            vars(twin)["forward"] = lambda x: x
        self._separate_tensors(twin, path)
        return twin

    def _script_copy(self, module: Any, path: str) -> nn.Module:
        twin = nn.Module()
        twin.training = getattr(module, "training", False)
        runner = ScriptRunner(module, path, self.position, tracing=self._tracing, evaluate=self._evaluate)
        for name in runner.methods:
            method = functools.partial(runner.call, name) if self._interpret else runner.real(name)
            vars(twin)[name] = _with_signature(method, signature_of(runner.real(name)))
        vars(twin).update({name: value for name, value in runner.plain_attributes() if not hasattr(twin, name)})
        for table in _MODULE_TABLES:
            if "forward" in table and isinstance(hooks := getattr(module, table, None), dict):
                vars(twin)[table] = {key: runner.hook(hook, self._interpret) for key, hook in hooks.items()}
        return twin

    def _interpret_graph(self, twin: nn.Module, module: fx.GraphModule, path: str) -> None:
        for hooks in (twin._forward_pre_hooks, twin._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.export"):  # Checks of the example's sizes.
                    del hooks[key]
        run = functools.partial(run_graph, twin, module, path, self.position)
        vars(twin)["forward"] = _with_signature(run, signature_of(module))

    def _separate_tensors(self, twin: nn.Module, path: str) -> None:
        settings = is_fake_quantizer(twin)
        tables: tuple[Any, ...] = (twin._parameters, twin._buffers, vars(twin))
        for table in tables:
            for name, value in list(table.items()):
                if name in ("_parameters", "_buffers") or not (isinstance(value, Tensor) or is_untraceable(value)):
                    continue
                if isinstance(value, Tensor) and value.is_meta:
                    raise ExportError(
                        f"'{qualified(path, name)}' is on the meta device and has no values. Load the weights first.",
                        module=path,
                    )
                may_be_written = table is not twin._parameters or vars(twin).get("max_norm") is not None
                copied = settings or (may_be_written and not self._tracing)
                if copied and type(value) in (Tensor, nn.Parameter):
                    value = table[name] = value.detach().clone()
                if settings and name in _OBSERVER_SWITCHES:
                    self._switch_off(twin, name, value, path)
                if self._tracing and (settings or is_untraceable(value)):
                    del table[name]
                    self.hidden.append((twin, name, value, qualified(path, name)))

    def _switch_off(self, quantizer: nn.Module, name: str, switch: Tensor, path: str) -> None:
        # A learnable quantizer has both switches, and reads only the second.
        if switch.any() and (name == "static_enabled" or "static_enabled" not in self.originals[quantizer]._buffers):
            self._findings.warn(
                "Observers are still on, so PyTorch's results will drift from the file, which has the current "
                "parameters. Call model.apply(torch.ao.quantization.disable_observer) before you validate.",
                path,
            )
        switch.zero_()


def _wrap_subclasses_again(twin: nn.Module, module: nn.Module) -> None:
    """torchao's `unwrap_tensor_subclass` leaves a weight in parts, behind a parametrization that joins them."""
    if not parametrize.is_parametrized(module):
        return
    chains = cast("dict[str, parametrize.ParametrizationList]", module.parametrizations)
    if all([type(step).__name__ for step in chain] == ["UnwrapTensorSubclass"] for chain in chains.values()):
        twin.__class__ = parametrize.type_before_parametrizations(module)
        del twin._modules["parametrizations"]
        with torch.no_grad():
            twin._parameters.update({name: getattr(module, name) for name in chains})


def _plain_class(module: fx.GraphModule) -> type:
    """torch.export would run a GraphModule without calling it, and so without our mode."""
    return type(type(module).__name__, (nn.Module,), {})


def _with_signature(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward
