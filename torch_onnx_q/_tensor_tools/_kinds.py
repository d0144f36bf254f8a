"""These tests tell kinds of values apart. PyTorch plans to remove some kinds, so no test needs its class to exist."""

from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._tensor_tools._nesting import leaves


def is_script(model: object) -> bool:
    return isinstance(model, _upstream.classes("ScriptModule", "ScriptFunction"))


def is_script_object(value: object) -> bool:
    """Tell whether a value is a module as TorchScript's own code sees it."""
    return isinstance(value, _upstream.classes("ModuleObject"))


def is_packed_object(value: object) -> bool:
    return isinstance(value, _upstream.classes("ScriptObject")) and not is_script_object(value)


def is_quantized_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and getattr(value, "is_quantized", False)


def is_tensor_subclass(value: object) -> bool:
    """Tell whether a value is a tensor with a representation of its own, as torchao's weights have."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not isinstance(value, _upstream.FakeTensor)
    )


def is_untraceable(value: object) -> bool:
    """Tell whether a value holds what torch.export cannot make a fake copy of, and so must not find."""
    return any(
        is_packed_object(leaf) or is_tensor_subclass(leaf) or is_quantized_tensor(leaf) for leaf in leaves([value])
    )


def is_float_input(value: object) -> bool:
    """Tell whether a dynamic layer's argument is an activation or a state, and not a quantized weight or a bias."""
    return isinstance(value, Tensor) and not is_tensor_subclass(value) and value.is_floating_point() and value.dim() > 1


def is_from(kind: type, *packages: str) -> bool:
    """Tell whether one of these packages defines this very class."""
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))


def derives_from(kind: type, package: str, *names: str) -> bool:
    """Test `issubclass` without importing the library. Without `names`, any class of the package counts."""
    return any(is_from(base, package) and (not names or base.__name__ in names) for base in kind.__mro__)
