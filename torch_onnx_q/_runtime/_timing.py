"""A `Timing` says how long a call takes, and where."""

import dataclasses

from torch_onnx_q._text import _markdown


@dataclasses.dataclass
class SlowLayer:
    module: str
    kernels: list[str]  # Its slowest that are no integer kernels.
    share: float  # Of a call's time, spent in such kernels.


@dataclasses.dataclass
class Timing:
    """One call on the first input, in ONNX Runtime on this machine."""

    seconds: float
    outside_integer_kernels: float | None = None  # A share of the time. None for a loop that is too long to profile.
    layers: list[SlowLayer] = dataclasses.field(default_factory=list)  # Those most responsible for it.
    advice: list[str] = dataclasses.field(default_factory=list)

    def duration(self) -> str:
        time = f"{self.seconds * 1e3:.3g} ms" if self.seconds < 0.999 else f"{self.seconds:.1f} s"
        return f"A call takes {time} here."

    def __str__(self) -> str:
        if self.outside_integer_kernels is None:
            return self.duration()
        most = ", ".join(f"{each.module or '(root)'} ({each.share:.0%}, {each.kernels[0]})" for each in self.layers[:3])
        share = f"{self.outside_integer_kernels:.0%} of it outside integer kernels"
        places = f", most in {most}" if most and self.advice else ""
        return _markdown.printable(" ".join([f"{self.duration()[:-1]}, {share}{places}.", *self.advice]))
