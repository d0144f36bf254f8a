"""The dynamic sizes of a trace's inputs translate its symbols into places, which mean the same in every trace."""

from collections.abc import Sequence
from typing import cast

import sympy
import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._graph._guards import Place, Sizes, place_of, size_at


class InputSizes:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._sizes: dict[Place, torch.SymInt] = {
            (position, axis): cast(torch.SymInt, size)
            for position, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt) and size.node.hint is not None
        }
        self.example: dict[Place, int] = {place: int(size.node.hint) for place, size in self._sizes.items()}
        self._meanings: dict[sympy.Symbol, sympy.Expr] = {}
        for place, size in self._sizes.items():
            if _upstream.original_symbol(size.node).is_Symbol:
                self._meanings.setdefault(_upstream.original_symbol(size.node), size_at(place))
        for place, size in self._sizes.items():  # A derived `Dim`, such as 2 * d, may be all that an input has of d.
            if len(unknown := size.node.expr.free_symbols - self._meanings.keys()) == 1:
                (symbol,) = unknown
                self._meanings[symbol] = sympy.solve(self.in_places(size.node.expr) - size_at(place), symbol)[0]

    def in_places(self, expression: sympy.Basic) -> sympy.Basic:
        return expression.xreplace(self._meanings)

    def knows(self, expression: sympy.Basic) -> bool:
        return expression.free_symbols <= self._meanings.keys()

    def free_places(self) -> list[Place]:
        """Return the places that no guard has made equal to a number or to other sizes."""
        return [place for place, size in self._sizes.items() if self.in_places(size.node.expr) == size_at(place)]

    def with_fixed_sizes(self, expression: sympy.Basic) -> sympy.Basic:
        """Put in the number of each axis that the trace has fixed."""
        fixed = (place for place, size in self._sizes.items() if size.node.expr.is_number)
        return self._at(expression, {place: self.example[place] for place in fixed})

    def following(self, change: Sizes) -> Sizes:
        """Return the sizes of all axes after a change. Those that a guard makes depend on it change too."""
        formulas = {place: self.in_places(size.node.expr) for place, size in self._sizes.items()}
        roots = {place_of(formulas[place]): size for place, size in change.items() if formulas[place].is_Symbol}
        sizes = {**self.example, **roots}
        return {place: int(self._at(formula, sizes)) for place, formula in formulas.items()}

    def keeps_equations(self, sizes: Sizes) -> bool:
        """Tell whether these sizes meet all that the trace has used to simplify its expressions."""
        environment = next(iter(self._sizes.values())).node.shape_env
        zeros = [*environment.divisible, *(symbol - other for symbol, other in environment.replacements.items())]
        return all(self._at(self.in_places(zero), sizes) == 0 for zero in zeros if self.knows(zero))

    @staticmethod
    def _at(expression: sympy.Basic, sizes: Sizes) -> sympy.Basic:
        places = {symbol: place_of(symbol) for symbol in expression.free_symbols if symbol.name.startswith("size_")}
        return expression.xreplace({name: sympy.Integer(sizes[at]) for name, at in places.items() if at in sizes})
