"""These classes hold what a file loses against the float model."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable

import numpy as np

from torch_onnx_q._loss._measures import Figure, Figures
from torch_onnx_q._text import _markdown

_BAR_WIDTH, _MOST_KEPT = 30, 8
# Beyond these, people notice that the model has changed.
_LARGE_DIVERGENCE, _LOW_AGREEMENT, _LOW_COSINE, _LARGE_SHARE_OF_WORDS = 0.4, 0.75, 0.9, 0.2


@dataclasses.dataclass
class LayerLoss:
    module: str
    share: float  # Of the sum over all layers, each measured as the only quantized one.


@dataclasses.dataclass
class Loss:
    """A `Loss` compares the file with the float model. A figure that does not fit the task is None."""

    samples: str  # What it was measured on, in words.
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    float_perplexity: float | None = None
    mean_cosine: float | None = None
    lowest_cosine: float | None = None
    score_error: float | None = None  # The root mean square, for a model that gives one number.
    float_score_spread: float | None = None
    differing_words: int | None = None
    words: int | None = None
    layers: list[LayerLoss] = dataclasses.field(default_factory=list)  # The worst first.

    @classmethod
    def of(cls, figures: Figures, samples: str) -> Loss:
        def reduced(figure: Figure, reduce: Callable[[np.ndarray], np.floating] = np.mean) -> float | None:
            return float(reduce(figures[figure])) if figure in figures else None

        if Figure.WORDS in figures:
            counts = (int(figures[figure].sum()) for figure in (Figure.DIFFERING_WORDS, Figure.WORDS))
            return cls(samples, differing_words=next(counts), words=next(counts))
        return cls(
            samples,
            reduced(Figure.DIVERGENCE),
            reduced(Figure.IS_SAME),
            reduced(Figure.SURPRISE, lambda values: np.exp(values.mean())),
            reduced(Figure.FLOAT_SURPRISE, lambda values: np.exp(values.mean())),
            reduced(Figure.COSINE),
            reduced(Figure.COSINE, np.min),
            reduced(Figure.SCORE, lambda values: np.sqrt(np.square(values - figures[Figure.FLOAT_SCORE]).mean())),
            reduced(Figure.FLOAT_SCORE, np.std),
        )

    @property
    def is_large(self) -> bool:
        """Tell whether the file loses very much. The comparisons are such that a NaN does."""
        if self.kl_divergence is not None:
            return not self.kl_divergence <= _LARGE_DIVERGENCE
        spread = self.float_score_spread
        return (
            (self.lowest_cosine is not None and not self.lowest_cosine >= _LOW_COSINE)
            or (self.top1_agreement is not None and self.top1_agreement < _LOW_AGREEMENT)
            or (
                self.score_error is not None
                and spread is not None
                and spread > 0
                and not self.score_error <= spread / 2
            )
            or (self.differing_words or 0) > _LARGE_SHARE_OF_WORDS * (self.words or 0)
        )

    @property
    def to_keep(self) -> list[str]:
        """Return the worst layers, up to those that cause half of the loss."""
        before = np.cumsum([0, *(layer.share for layer in self.layers)])
        return [layer.module for layer, share in zip(self.layers[:_MOST_KEPT], before) if share < 0.5]

    def sentence(self) -> str:
        parts = []
        if self.kl_divergence is not None:
            parts += [f"KL divergence {self.kl_divergence:.3g}", f"top-token agreement {self.top1_agreement:.0%}"]
        elif self.top1_agreement is not None:
            parts += [f"top-1 agreement {self.top1_agreement:.0%}"]
        if self.perplexity is not None:
            parts += [f"perplexity {self.perplexity:.1f} against {self.float_perplexity:.1f}"]
        if self.mean_cosine is not None:
            parts += [f"mean cosine {self.mean_cosine:.4f}", f"lowest {self.lowest_cosine:.4f}"]
        if self.score_error is not None:
            parts += [f"scores differ by {self.score_error:.3g}, where they spread by {self.float_score_spread:.3g}"]
        if self.words is not None:
            parts += [f"{self.differing_words} of {self.words} words differ"]
        return f"Loss against the float model, on {self.samples}: {', '.join(parts)}."

    def advice(self, flag: str = "") -> str:
        """Say which layers to keep at more bits, with the command's flag for that if there is one."""
        if not (names := self.to_keep):
            return ""
        share = sum(layer.share for layer in self.layers[: len(names)])
        listing = " ".join(f"{flag} {shlex.quote(name)}" for name in names) if flag else ", ".join(names)
        return f"Keep at more bits what causes {share:.0%} of the loss: {listing}"

    def _sentences(self, flag: str = "") -> list[str]:
        return list(filter(None, [self.sentence(), "That is very much." * self.is_large, self.advice(flag)]))

    def _table(self, bar: str) -> tuple[list[str], list[list[str]]]:
        rows = [
            [each.module, f"{each.share:.1%}", bar * round(_BAR_WIDTH * each.share / self.layers[0].share)]
            for each in self.layers
        ]
        return ["Layer", "Share of the loss", "Beside the worst"], rows

    def __str__(self) -> str:
        header, rows = self._table("#")
        table = [_markdown.plain_table(header, rows[:_MOST_KEPT])] if rows else []
        return _markdown.printable("\n\n".join([" ".join(self._sentences()), *table]))

    def to_markdown(self, flag: str = "", plot: str = "") -> str:
        parts = list(map(_markdown.text, self._sentences(flag)))
        if self.layers:
            parts += ["Each layer was measured in PyTorch, as the only quantized one."]
            parts += [f"![The layers that lose most]({plot})"] if plot else []
            parts += [_markdown.table(*self._table("█"))]
        return "\n\n".join(parts)
