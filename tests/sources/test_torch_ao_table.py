"""The operator table is complete, and its page is current."""

import pathlib

import torch
import torch.ao.quantization.fx._decomposed

import operator_docs
from operator_docs import OPERATORS, REFUSED


def test_every_quantized_operator_is_supported_or_refused():
    names = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "QuantizedCPU")
    }
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("quantized::", "_quantized::", "quantized_decomposed::")):
            names.add(f"{schema.name}.{schema.overload_name}".rstrip("."))
    names = {name for name in names if not name.startswith("testing::")}  # Other tests' own.
    known = {name for name, _ in OPERATORS} | set(REFUSED)
    assert len(names) > 280
    assert sorted(name for name in names if name not in known and name.partition(".")[0] not in known) == []


def test_the_page_is_current():
    page = pathlib.Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text(encoding="utf-8") == operator_docs.render(), "Run python tools/operator_docs.py"
