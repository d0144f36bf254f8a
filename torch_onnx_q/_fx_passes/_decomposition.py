"""These passes make the graph functional and all its operators translatable, without tracing all of it again."""

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._fx_passes._expansion import Expander
from torch_onnx_q._graph._mutation import made_functional, remove_mutation
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._text._log import logged_pass


def decompose(exported: torch.export.ExportedProgram, expander: Expander) -> Program:
    """Expand calls one by one. For whatever is left, use PyTorch's decomposition, which traces the whole graph."""
    program = made_functional(Program(exported))
    with logged_pass("expand_all", program.operators):
        failure = expander.expand_all(program)
    if failure is None and not _has_subgraphs(program) and remove_mutation(program):
        _upstream.remove_assertions(program.exported.graph_module)
        return program
    try:
        exported = program.finish().run_decompositions(expander.table)
    except Exception as error:
        raise failure or error from error
    _upstream.remove_assertions(exported.graph_module)
    program = Program(exported)
    expander.repair_all(program)
    expander.refuse_faults_in_subgraphs(program)
    return program


def _has_subgraphs(program: Program) -> bool:
    return any(isinstance(node.target, _upstream.HigherOrderOperator) for node in program.nodes())


def promote_types(program: Program) -> None:
    """Run PyTorch's type promotion only on calls whose operands differ in type. Running the rest costs a trace."""
    before = set(program.graph.nodes)
    _insert_casts(program)
    for node in set(program.graph.nodes) - before:  # A cast of an operand inherits the labels of its reader.
        node.meta.pop(LABELS, None)


def _insert_casts(program: Program) -> None:
    module = program.exported.graph_module
    if _has_subgraphs(program):
        program.finish()
        _upstream.insert_type_promotion(module)
        return
    rules = _upstream.TypePromotionTable()
    interpreter = _upstream.TypePromotionInterpreter(module, rules)
    interpreter.env = {node: node.meta.get("val") for node in program.graph.nodes}
    with program.fake_mode, _upstream.python_dispatcher(), fx.traceback.preserve_node_meta():
        for node in program.nodes():
            if _mixes_types(node) and _upstream.type_promotion_rule(node, rules):
                interpreter.run_node(node)


def _mixes_types(node: fx.Node) -> bool:
    result = node.meta.get("val")
    if not isinstance(result, Tensor) or not isinstance(node.target, _upstream.OpOverload):
        return False
    operands = [
        value.meta.get("val") if isinstance(value, fx.Node) else value for value in (*node.args, *node.kwargs.values())
    ]
    numbers = {float: torch.float32, int: torch.int64, bool: torch.bool}
    types = {getattr(value, "dtype", None) or numbers.get(type(value), type(value)) for value in operands}
    return types != {result.dtype} or result.dtype != torch.float32
