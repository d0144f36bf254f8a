"""Each function compares the float model's result with another in the measure of one task."""

import collections
import dataclasses
import difflib
import enum
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese.


class Figure(enum.Enum):
    ERROR = enum.auto()  # Layers are ranked by it. It is 0 for equal results, and small errors add up.
    DIVERGENCE = enum.auto()
    IS_SAME = enum.auto()
    SURPRISE = enum.auto()  # The negative log-probability of the token that really follows.
    FLOAT_SURPRISE = enum.auto()
    COSINE = enum.auto()
    SCORE = enum.auto()
    FLOAT_SCORE = enum.auto()
    WORDS = enum.auto()
    DIFFERING_WORDS = enum.auto()


Figures = dict[Figure, np.ndarray]  # Each has one value for each token, row or sample.


@dataclasses.dataclass(frozen=True)
class Pair:
    """These results have their classes or features on the last axis."""

    expected: np.ndarray
    actual: np.ndarray

    def rows(self) -> tuple[Tensor, Tensor]:
        expected, actual = (torch.tensor(np.atleast_2d(each)).flatten(0, -2) for each in (self.expected, self.actual))
        return expected.float(), actual.float()


def joined(parts: Iterable[Figures]) -> Figures:
    lists = collections.defaultdict(list)
    for part in parts:
        for figure, values in part.items():
            lists[figure].append(values)
    return {figure: np.concatenate(values) for figure, values in lists.items()}


def of_classes(logits: Pair) -> Figures:
    expected, actual = (each.log_softmax(1) for each in logits.rows())
    divergence = torch.where(expected.isfinite(), expected.exp() * (expected - actual), 0).sum(1).clamp(min=0)
    return {Figure.ERROR: divergence.numpy(), Figure.IS_SAME: (expected.argmax(1) == actual.argmax(1)).numpy()}


def of_next_tokens(logits: Pair, following: np.ndarray | None = None) -> Figures:
    """Compare predictions of the next token. With the tokens of a real text, there is a perplexity too."""
    figures = of_classes(logits)
    figures[Figure.DIVERGENCE] = figures[Figure.ERROR]
    if following is not None:
        targets = torch.tensor(following).flatten().long()
        for figure, rows in zip((Figure.FLOAT_SURPRISE, Figure.SURPRISE), logits.rows()):
            figures[figure] = functional.cross_entropy(rows, targets, reduction="none").numpy()
    return figures


def of_vectors(vectors: Pair) -> Figures:
    expected, actual = (each.double() for each in vectors.rows())
    cosine = torch.where((expected == actual).all(1), 1, functional.cosine_similarity(expected, actual, eps=1e-30))
    return {Figure.ERROR: (1 - cosine).numpy(), Figure.COSINE: cosine.numpy()}


def of_scores(scores: Pair) -> Figures:
    expected, actual = (each.flatten().numpy() for each in scores.rows())
    return {Figure.ERROR: np.square(expected - actual), Figure.FLOAT_SCORE: expected, Figure.SCORE: actual}


def _words(text: str) -> list[str]:
    """Split a text. In a script without spaces, each character counts as a word."""
    kept = "".join(
        " " if unicodedata.category(each).startswith("P") else each for each in text.casefold().replace("'", "")
    )
    return _WITHOUT_SPACES.sub(r" \g<0> ", kept).split()


def of_words(expected: str, actual: str) -> Figures:
    """Count the words that are replaced, lost or added. Case and punctuation do not count."""
    own, other = (_words(text) for text in (expected, actual))
    edits = difflib.SequenceMatcher(None, own, other, autojunk=False).get_opcodes()
    differing = sum(max(stop - start, end - first) for kind, start, stop, first, end in edits if kind != "equal")
    return {Figure.WORDS: np.array([len(own)]), Figure.DIFFERING_WORDS: np.array([differing])}


# Outputs by the names that transformers gives them. Of these groups, the first that a model has says most about it.
_TELLING = (
    ("sentence_embedding",),
    ("logits", "pred_boxes"),
    ("start_logits", "end_logits"),
    ("text_embeds", "image_embeds"),
    ("last_hidden_state",),
)


def telling_outputs(names: Sequence[str | None]) -> list[int]:
    """Return the positions of the outputs to measure. Without a known name, that is each of them."""
    found = ([index for index, name in enumerate(names) if name in group] for group in _TELLING)
    return next(filter(None, found), list(range(len(names))))


def of_output(name: str | None, pair: Pair) -> Figures:
    """Choose the measure from an output's name. A matrix without a known name may hold classes or embeddings."""
    if pair.expected.shape[1:] in ((), (1,)):
        return of_scores(pair)
    if name is not None and name.endswith("logits"):
        axis = 1 if pair.expected.ndim == 4 else -1  # A segmentation has its classes first.
        return of_classes(Pair(*(np.moveaxis(each, axis, -1) for each in (pair.expected, pair.actual))))
    by_sample = Pair(*(each.reshape(len(each), -1) for each in (pair.expected, pair.actual)))
    may_be_classes = not any(name in group for group in _TELLING) and pair.expected.ndim == 2
    return (of_classes(pair) if may_be_classes else {}) | of_vectors(by_sample)
