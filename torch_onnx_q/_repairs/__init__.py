"""These repairs rewrite the calls that PyTorch's own translations get wrong, in operators that they get right.

Each row says when its operator's translation is wrong, so that a float model keeps PyTorch's graph everywhere else.
Importing a module files its rows.
"""

from torch_onnx_q._repairs import (
    _arithmetic,
    _edge_cases,
    _indexing,
    _integers,
    _layers,
    _pools,
    _resizing,
    _signals,
)
from torch_onnx_q._repairs._table import REPAIRS, Repair, find_repair, per_axis
