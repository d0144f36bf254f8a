"""A `StandIn` is a shallow copy of the module tree, which is run and traced so that the user's model never is."""

import collections
import copy
import dataclasses
import functools
import operator
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._signatures import signature_of, with_signature
from torch_onnx_q._arguments._state import KEYWORD, State
from torch_onnx_q._calls._position import MAX_UNROLLED, Position, too_long
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import holds_codes, tensors_in
from torch_onnx_q._stand_in._adapter import Adapter, ModuleCopy, Run
from torch_onnx_q._stand_in._attributes import Attributes
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._stand_in._graph_module import run_graph
from torch_onnx_q._stand_in._namespaces import variables_of
from torch_onnx_q._stand_in._rebinding import Rebinder
from torch_onnx_q._stand_in._restoring import has_own_storage
from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._tensor_tools._kinds import is_untraceable
from torch_onnx_q._text import _progress
from torch_onnx_q._text._paths import qualified

_LARGEST_COPIED_CODES = 2**20  # Bytes.
_MODULE_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}


@dataclasses.dataclass(frozen=True)
class Hidden:
    """This is an attribute that torch.export must not find."""

    owner: nn.Module
    name: str
    value: object
    path: str
    is_setting: bool


class StandIn:
    """A stand-in shares the model's tensors and containers. Each module reports its path as it runs.

    With `tracing`, what torch.export must not find is kept in `hidden`. Without, buffers are copies.
    Run it inside `restored`.
    """

    def __init__(
        self,
        model: object,
        adapters: Sequence[Adapter],
        findings: Findings,
        *,
        tracing: bool,
        evaluate: bool = False,
        interpret: bool = True,
        state: State | None = None,
    ) -> None:
        self.position = Position()
        self.hidden: list[Hidden] = []
        self.originals: dict[nn.Module, nn.Module] = {}
        self.paths: dict[nn.Module, str] = {}
        self._adapters, self._state = adapters, state
        self._run = Run(
            self.position, findings, tracing, evaluate, interpret, {}, frozenset(state.attributes if state else ())
        )
        self.adapted_steps, self.observing = self._run.adapted_steps, self._run.observing
        self.call_module: Callable[..., object] = operator.call  # It gets a module's `forward`, and the arguments.
        self._call_counts: collections.Counter[str] = collections.Counter()
        self._copies: dict[int, nn.Module] = {}
        self._on_cpu: ByIdentity[Tensor] = ByIdentity()  # So that tied weights stay tied.
        self.root = self._copy(cast(nn.Module, model), "", None)
        self.attributes = Attributes(self.paths, self._run.tables, variables_of(self.originals.values()))
        self._numbers = {module: number for number, module in enumerate(self.paths, 1)}
        rebind = Rebinder(self._copies)
        for module in self.paths:
            vars(module).update({key: rebind(value) for key, value in vars(module).items()})
        for module in self.paths:
            if module is not self.root:  # A method, since NNCF wraps it as one.
                vars(module)["_call_impl"] = types.MethodType(self._call, module)

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Call the stand-in without gradients or warnings. Give it inputs that it may write to."""
        with torch.no_grad(), warnings.catch_warnings(), self.position.at(""):
            warnings.simplefilter("ignore")
            return self.with_state(self.root, args, kwargs)

    def with_state(self, call: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Make a call. One that brings its state gets the next state after its outputs."""
        if self._state is None or KEYWORD not in kwargs:
            return call(*args, **kwargs)
        own = dict(kwargs)
        tensors = tensors_in(own.pop(KEYWORD))
        with self.attributes.holding(self._state, tensors, tensors_in((args, own))):
            return call(*args, **own), self.attributes.read(self._state)

    def _call(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        path = self.paths[module]
        self._call_counts[path] += 1
        if self._call_counts[path] > MAX_UNROLLED and self._run.interpret:
            raise too_long(path)
        _progress.passing(path, self._numbers[module], len(self._numbers))
        with self.position.at(path):
            return self.call_module(_upstream.call_module, module, *args, **kwargs)

    def _copy(self, module: nn.Module, path: str, parent: nn.Module | None) -> nn.Module:
        if isinstance(module, _upstream.OptimizedModule):  # From torch.compile.
            module = _upstream.uncompiled_module(module)
        if id(module) in self._copies:
            return self._copies[id(module)]
        replacements = (adapter.stand_in_for(module, path, self._run) for adapter in self._adapters)
        twin = next((replacement for replacement in replacements if replacement is not None), None)
        if twin is None:
            twin = shallow_copy(module)
            for adapter in self._adapters:
                adapter.adapt(ModuleCopy(twin, module, parent, path), self._run)
        self._copies[id(module)], self.originals[twin], self.paths[twin] = twin, module, path
        twin.training = twin.training and not self._run.evaluate
        for name, child in _upstream.own_modules(twin).items():
            if child is not None:
                _upstream.own_modules(twin)[name] = self._copy(child, qualified(path, name), twin)
        if isinstance(module, fx.GraphModule):
            self._interpret_graph(twin, module, path)
        self._separate_tensors(twin, path)
        return twin

    def _interpret_graph(self, twin: nn.Module, module: fx.GraphModule, path: str) -> None:
        for hooks in (_upstream.forward_pre_hooks(twin), _upstream.forward_hooks(twin)):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.export"):  # Checks of the example's sizes.
                    del hooks[key]
        run = functools.partial(run_graph, twin, module, path, self.position)
        vars(twin)["forward"] = with_signature(run, signature_of(module))

    def _separate_tensors(self, twin: nn.Module, path: str) -> None:
        are_settings = any(adapter.holds_settings(twin) for adapter in self._adapters)
        is_read = any(adapter.reads(self.originals[twin]) for adapter in self._adapters)
        tables: tuple[dict[str, Any], ...] = (_upstream.own_parameters(twin), _upstream.own_buffers(twin), vars(twin))
        for table in tables:
            may_be_written = table is not _upstream.own_parameters(twin) or vars(twin).get("max_norm") is not None
            needs_copies = are_settings or (may_be_written and not self._run.tracing and not is_read)
            for name, value in list(table.items()):
                if name in _MODULE_TABLES or not (isinstance(value, Tensor) or is_untraceable(value)):
                    continue
                if isinstance(value, Tensor) and value.is_meta and table is not vars(twin):
                    raise ExportError(
                        f"'{qualified(path, name)}' is on the meta device and has no values. Load the weights first.",
                        module=path,
                    )
                if needs_copies and type(value) in (Tensor, nn.Parameter) and (are_settings or _may_be_copied(value)):
                    value = table[name] = value.detach().clone()
                if self._run.tracing and (are_settings or is_read or is_untraceable(value)):
                    del table[name]
                    self.hidden.append(Hidden(twin, name, value, qualified(path, name), are_settings))
                elif self._run.tracing and value.device.type not in ("cpu", "meta"):
                    table[name] = self._on_cpu.setdefault(value, on_cpu(value))


def _may_be_copied(tensor: Tensor) -> bool:
    """Tell whether a tensor is neither a packed weight nor a view of an array, which must see its changes.

    `WriteGuard` undoes writes to those.
    """
    is_packed_weight = holds_codes(tensor) and tensor.nbytes > _LARGEST_COPIED_CODES
    is_borrowed = has_own_storage(tensor) and not tensor.untyped_storage().resizable()
    return not (is_packed_weight or is_borrowed)


def shallow_copy(module: nn.Module) -> nn.Module:
    twin: nn.Module = object.__new__(_plain_class(module) if isinstance(module, fx.GraphModule) else type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if name in _MODULE_TABLES else value
    vars(twin).pop("_compiled_call_impl", None)
    vars(twin)["extra_repr"] = str  # A quantized layer's would unpack the weight that is hidden.
    return twin


def _plain_class(module: fx.GraphModule) -> type:
    """Return a plain class of the same name. torch.export runs a GraphModule without a call, so without our mode."""
    return type(type(module).__name__, (nn.Module,), {})
