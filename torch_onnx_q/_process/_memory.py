"""This module keeps a process that exports many times from growing."""

import contextlib
import ctypes
import gc
import linecache
import platform
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_q import _upstream

_GRAPH_BYTES = 500_000  # About what a small model's graphs take.
_WORTH_COLLECTING = 16_000_000  # A collection takes as long as a small export.
_LARGE_MODEL = 500_000_000
_WORTH_TRIMMING = 2**22  # Elements.


class _Pending:
    """The export lock guards this record of what is yet to be released."""

    environments: ClassVar[list[ShapeEnv]] = []
    garbage = 0
    collections = 0  # The full ones that Python had made when the latest export ended.


def count_garbage(weight_bytes: int) -> None:
    """Count weights that graphs hold in cycles. Python's collector counts objects, and so lets gigabytes wait."""
    _Pending.garbage += weight_bytes


def collect_now(weight_bytes: int) -> None:
    if weight_bytes >= _LARGE_MODEL and gc.isenabled():
        gc.collect()
        trim_after(weight_bytes)


def trim_after(elements: int) -> None:
    """Free pages after work on a weight. glibc keeps those of the temporaries, between the codes that stay."""
    if elements >= _WORTH_TRIMMING and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_later(values: Iterable[Any]) -> None:
    """Note the fake tensors of a trace that we started. One that the user started is theirs to keep."""
    modes = {value.fake_mode for value in values if isinstance(value, _upstream.FakeTensor)}
    _Pending.environments.extend(mode.shape_env for mode in modes if mode.shape_env is not None)


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Collect what earlier exports left, and afterwards empty the caches that PyTorch never would.

    Results stay valid: the caches hold memos, inputs to guards that are solved already, and source for tracebacks.
    """
    if _full_collections() != _Pending.collections:
        _Pending.garbage = 0
    if _Pending.garbage >= _WORTH_COLLECTING and gc.isenabled():
        _Pending.garbage = 0
        gc.collect()
    _Pending.garbage += _GRAPH_BYTES
    sources = _upstream.generated_sources
    earlier_sources, earlier_environments = set(sources), len(_Pending.environments)
    try:
        yield
    finally:
        for file in set(sources) - earlier_sources:  # Each graph's Python code, about ten times per export.
            del sources[file]
            linecache.cache.pop(file, None)
        for method in vars(ShapeEnv).values():  # Their keys hold the environment.
            if hasattr(method, "cache_clear"):
                method.cache_clear()
        # An input's symbolic sizes point back at the environment from C++, where the collector cannot see the cycle.
        while len(_Pending.environments) > earlier_environments:
            _Pending.environments.pop().tracked_fakes = []
        _Pending.collections = _full_collections()


def _full_collections() -> int:
    return gc.get_stats()[-1]["collections"]
