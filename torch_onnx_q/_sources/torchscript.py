"""This source supports TorchScript modules and functions, whose stand-ins run in our interpreter."""

import functools

from torch import nn

from torch_onnx_q._arguments._signatures import signature_of, with_signature
from torch_onnx_q._calls._position import Position
from torch_onnx_q._findings import Findings
from torch_onnx_q._sources._registry import is_quantizing
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import Run
from torch_onnx_q._tensor_tools._kinds import is_script
from torch_onnx_q._torchscript import ScriptRunner

_NO_OPS = Run(Position(), Findings(), tracing=False, evaluate=False, interpret=True)
_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


class TorchScript(Source):
    def is_quantized(self, module: nn.Module) -> bool:
        return is_script(module) and any(map(is_quantizing, ScriptRunner(module, "", _NO_OPS).operators()))

    def stand_in_for(self, module: object, path: str, run: Run) -> nn.Module | None:
        if not is_script(module):
            return None
        twin = nn.Module()
        twin.training = getattr(module, "training", False)
        runner = ScriptRunner(module, path, run)
        run.tables.update(runner.tables())
        for name in runner.methods:
            method = functools.partial(runner.call, name) if run.interpret else runner.real(name)
            vars(twin)[name] = with_signature(method, signature_of(runner.real(name)))
        vars(twin).update({name: value for name, value in runner.plain_attributes() if not hasattr(twin, name)})
        for table in _HOOK_TABLES:
            if isinstance(hooks := getattr(module, table, None), dict):
                vars(twin)[table] = {key: runner.hook(hook, run.interpret) for key, hook in hooks.items()}
        return twin


SOURCE = TorchScript()
