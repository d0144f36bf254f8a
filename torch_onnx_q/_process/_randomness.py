"""This module keeps an export's random numbers apart from those of the user's program."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from torch_onnx_q import _upstream


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """Undo the model's draws, unless there is another thread, which would then get its own numbers twice."""
    was_alone = threading.active_count() == 1
    of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if was_alone and threading.active_count() == 1:
            torch.set_rng_state(of_torch)
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def state_of_python_and_numpy() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class SameNoise(_upstream.TorchDispatchMode):  # type: ignore[name-defined]
    """This mode gives PyTorch's random operators a generator of their own, which starts alike in each such block."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

    def __torch_dispatch__(
        self,
        func: _upstream.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if str(func).startswith(("aten.empty", "aten.new_empty")):  # What memory holds is noise too.
            result = func(*args, **kwargs)
            return result.zero_() if result.is_floating_point() or result.dtype == torch.int64 else result
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not is_random or (overload := _with_generator(func)) is None:
            return func(*args, **kwargs)
        devices = (value.device for value in args if isinstance(value, torch.Tensor))
        generator = self._generator_on(kwargs.get("device") or next(devices, "cpu"))
        given = [value for value in args if not isinstance(value, torch.Generator)]
        return overload(*given, **{**kwargs, "generator": generator})


@functools.cache
def _with_generator(func: _upstream.OpOverload) -> _upstream.OpOverload | None:
    def names(overload: _upstream.OpOverload) -> set[str]:
        return {argument.name for argument in _upstream.schema_of(overload).arguments}

    packet = func.overloadpacket
    overloads = [func, *(getattr(packet, name) for name in packet.overloads())]
    return next((overload for overload in overloads if names(overload) == {*names(func), "generator"}), None)
