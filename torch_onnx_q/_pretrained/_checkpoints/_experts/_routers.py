"""These functions give a quantized router a linear layer, which it was when the checkpoint was made."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, Self, cast

from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._sources._mixtures import are_experts

_LAYER = "quantized_layer"


def needs_a_layer(modules: Mapping[str, nn.Module], path: str, parts: Mapping[str, Tensor]) -> bool:
    """Tell whether a module stands beside experts, and has a weight that its library would not load."""
    replaces_layers = not {"qweight", "SCB", "weight.absmax"}.isdisjoint(parts)  # The others keep a subclass.
    if path not in modules or type(modules[path]) is nn.Linear:
        return False
    if isinstance(modules[path], nn.Linear) and not replaces_layers:
        return False
    siblings = modules[path.rpartition(".")[0]].children()
    return "weight" in _upstream.own_parameters(modules[path]) and any(map(are_experts, siblings))


def with_a_layer(path: str, parts: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return the parts by path. The bias stays with the router."""
    own = {part: tensor for part, tensor in parts.items() if part == "bias"}
    return {path: own, f"{path}.{_LAYER}": {part: tensor for part, tensor in parts.items() if part not in own}}


def is_own_layer(path: str) -> bool:
    """Tell whether a path names the layer that a quantized router is given."""
    return path.endswith(f".{_LAYER}")


def add_layer(model: nn.Module, path: str) -> nn.Module:
    """Add the layer with this path, and return its router."""
    router = model.get_submodule(path.removesuffix(f".{_LAYER}"))
    weight = router.get_parameter("weight")
    vars(router)["weight"] = _upstream.own_parameters(router).pop("weight")  # transformers still initializes it.
    router.add_module(_LAYER, nn.Linear(weight.shape[1], weight.shape[0], bias=False))
    return router


def use_layer(router: nn.Module) -> None:
    """Make `linear(x, router.weight)` call the layer, so that each family's own routing still runs."""
    del vars(router)["weight"]
    kind, weight = type(router), property(lambda self: _LayerAsWeight(self.get_submodule(_LAYER)))
    router.__class__ = type(kind.__name__, (kind,), {"weight": weight, "__module__": kind.__module__})


class _LayerAsWeight:
    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def to(self, *dtype: object) -> Self:
        """Leave the type to the layer, which follows its input."""
        return self

    type = float = to

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A quantized router's weight has no '{name}'. Choose a checkpoint with a float router.")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: object = None
    ) -> Tensor:
        if func is not functional.linear or kwargs:
            raise ExportError("This router cannot be quantized. Choose a checkpoint with a float router.")
        x, weight, *bias = args
        y = cast(_LayerAsWeight, weight).layer(x)
        return y if not bias or bias[0] is None else y + bias[0]
