"""This module draws the layers that lose most as a bar chart."""

from collections.abc import Sequence
from xml.etree import ElementTree

from torch_onnx_q._loss._result import LayerLoss
from torch_onnx_q._text._markdown import printable

_MOST_BARS, _ROW, _LONGEST_BAR, _LETTER = 25, 20, 360, 7.3


def bar_chart(layers: Sequence[LayerLoss]) -> bytes:
    """Return an SVG file. The worst layer comes first."""
    shown = layers[:_MOST_BARS]
    left = round(_LETTER * max(len(printable(layer.module)) for layer in shown)) + 20
    size = {"width": str(left + _LONGEST_BAR + 70), "height": str(_ROW * (len(shown) + 1))}
    chart = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px monospace")
    ElementTree.SubElement(chart, "rect", size, fill="white")
    for row, layer in enumerate(shown):
        top, width = _ROW * row + 10, round(_LONGEST_BAR * layer.share / shown[0].share)
        ElementTree.SubElement(chart, "rect", x=str(left), y=str(top), width=str(width), height="15", fill="#3b6ea5")
        for x, label in ((10, printable(layer.module)), (left + width + 6, f"{layer.share:.1%}")):
            ElementTree.SubElement(chart, "text", x=str(x), y=str(top + 12)).text = label
    return ElementTree.tostring(chart, "utf-8")
