"""This module holds the table of torch.ao's operators. Importing a module beside this one files its rows."""

import functools

from torch_onnx_q._recording._table import Check, Table, When

TABLE = Table()

operator = TABLE.operator
refuse = TABLE.refuse
on_quantized = functools.partial(operator, when=When.QUANTIZED)
unchecked = functools.partial(operator, check=Check.NOTHING)
unchecked_on_quantized = functools.partial(on_quantized, check=Check.NOTHING)
