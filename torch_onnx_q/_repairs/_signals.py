"""This repair covers the inverse short-time Fourier transform."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._repairs._table import Call, Size, always, repairs


@repairs("istft", "Its decomposition is not valid ONNX, and fixes the length", always)
def _repaired(call: Call) -> Tensor:
    return call.again(istft)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Compute `torch.istft` for any number of frames."""
    if return_complex or (window is not None and window.is_complex()):
        raise Unsupported("It has no form with a complex result. Use return_complex=False.")
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    half = torch.view_as_complex(torch.view_as_real(input)[..., : n_fft // 2 + 1, :, :].transpose(-3, -2).contiguous())
    frames = torch.fft.irfft(half, n_fft, norm="ortho" if normalized else "backward")
    window = torch.ones(width, dtype=frames.dtype) if window is None else window
    window = functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    weights = (window * window).expand(frames.shape[-2], n_fft)
    signal = _overlapped(frames * window, hop) / _overlapped(weights, hop)
    start = n_fft // 2 if center else 0
    if length is None:
        return signal[..., start : -start or None].contiguous()
    return functional.pad(signal, (0, length)).index_select(-1, torch.arange(start, start + length))


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Add frames that start `hop` apart. The same part of each frame makes one row, without gaps or overlaps."""
    width = frames.shape[-1]
    parts = math.ceil(width / hop)
    padded = functional.pad(frames, (0, parts * hop - width))
    rows = (
        functional.pad(padded[..., n * hop : (n + 1) * hop], (0, 0, n, parts - 1 - n)).flatten(-2) for n in range(parts)
    )
    return sum(rows, start=next(rows))[..., : width - parts * hop or None]
