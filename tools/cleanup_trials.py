"""Puts each pass of onnx_ir and onnxscript in the place of our own clean-up, one at a time, and prints what changes."""

import time
from collections.abc import Callable, Iterator
from unittest import mock

import no_telemetry  # noqa: F401

import onnx_ir as ir
import torch
import transformers
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import nn

import torch_onnx_q
import zoo
from torch_onnx_q import _ir_passes
from torch_onnx_q._graph._onnx_graph import CHECKPOINTS, all_nodes
from torch_onnx_q._ir_passes import IrPass, _cleanup, _names

NO_OPS = [rules.no_op_cast_rule, rules.no_op_expand_rule, rules.no_op_transpose_rule]
REPLACEMENTS = _cleanup._Sweep._replacements


def keep_constants(sweep: object, node: ir.Node, seen: dict[object, ir.Node]) -> object:
    return None if node.op_type == "Constant" else REPLACEMENTS(sweep, node, seen)


def lift_constants(model: ir.Model) -> None:
    """Our folding must know the lifted tensors for literals, or this would measure its absence."""
    before = set(model.graph.initializers.values())
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for value in set(model.graph.initializers.values()) - before:
        value.meta[_cleanup.LITERAL] = True


def nothing(*arguments: object) -> None:
    return None


# By what it does: our function, what switches it off, and theirs.
TRIALS: dict[str, tuple[object, str, Callable[..., object], list[IrPass]]] = {
    "idle nodes": (_cleanup, "_is_no_op", nothing, [common.IdentityEliminationPass(), rewriter.RewritePass(NO_OPS)]),
    "equal nodes": (_cleanup, "_earlier_twin", nothing, [common.CommonSubexpressionEliminationPass()]),
    "tied weights": (_cleanup, "_share_tied_weights", nothing, [common.DeduplicateHashedInitializersPass()]),
    "constants": (_cleanup._Sweep, "_replacements", keep_constants, [lift_constants]),
    "folding": (_cleanup, "folded", nothing, [optimizer.fold_constants]),
    "names": (_names, "make_names_unique", nothing, [common.NameFixPass()]),
}


class Branching(nn.Module):
    """Beside a branch, no FX pass merges equal calls, so their labels are still apart."""

    def __init__(self) -> None:
        super().__init__()
        self.shared, self.extra = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.shared(x).sigmoid() * self.shared(x)
        return self.extra(y) if y.sum() > 0 else y


def models() -> Iterator[tuple[str, nn.Module, tuple[object, ...], object]]:
    torch.manual_seed(0)
    tokens, length = torch.randint(1000, (2, 12)), {1: torch.export.Dim.AUTO}
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    bert = zoo.FirstOutput(transformers.BertModel(transformers.BertConfig(num_hidden_layers=12, **sizes))).eval()
    inputs = tokens, torch.ones_like(tokens)
    yield "BERT, dynamic int8", torch.ao.quantization.quantize_dynamic(bert), inputs, (length, length)
    config = transformers.LlamaConfig(num_hidden_layers=12, tie_word_embeddings=True, use_cache=False, **sizes)
    yield "Llama, int4", zoo.weight_only(transformers.LlamaForCausalLM(config).eval(), 4), (tokens,), (length,)
    layers = [layer for _ in range(12) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Dropout())]
    images = torch.randn(2, 16, 8, 8)
    yield "CNN, PT2E", zoo.pt2e(nn.Sequential(*layers), images, zoo.quantizer("xnnpack")), (images,), None
    branching = torch.jit.script(torch.ao.quantization.quantize_dynamic(Branching().eval()))
    yield "TorchScript, branch", branching, (torch.randn(2, 16),), None


def translated(model: nn.Module, inputs: tuple[object, ...], shapes: object) -> ir.Model:
    """The graph as the first clean-up gets it."""
    copies, simplify = [], _ir_passes.simplify

    def copy_first(graph: ir.Model, thorough: bool) -> None:
        copies.append(graph.clone())
        simplify(graph, thorough=thorough)

    with mock.patch.object(_ir_passes, "simplify", copy_first):
        torch_onnx_q.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    return copies[0]


def cleaned(original: ir.Model, theirs: list[IrPass]) -> str:
    model, start = original.clone(), time.perf_counter()
    _ir_passes.run(model, theirs)
    _cleanup.simplify(model, thorough=True)
    _ir_passes.run(model, theirs)  # Our other steps may have made work for them.
    _cleanup.simplify(model, thorough=False)
    _names.make_names_unique(model)
    seconds, stored = time.perf_counter() - start, model.graph.initializers.values()
    values = [*model.graph.inputs, *stored, *(value for node in all_nodes(model) for value in node.outputs)]
    labels = sum(len(value.metadata_props.get(CHECKPOINTS, "").splitlines()) for value in values)
    size, named = sum(value.const_value.nbytes for value in stored), set(original.graph.initializers)
    kept = len(named & set(model.graph.initializers))
    return f"{len(list(all_nodes(model))):6} {len(stored):8} {kept:6} {size:9} {labels:7} {seconds:8.3f}"


def main() -> None:
    for name, model, inputs, shapes in models():
        original = translated(model, inputs, shapes)
        print(f"{name:20}  nodes  tensors  named     bytes  labels  seconds\n{'ours':20} {cleaned(original, [])}")
        for trial, (owner, ours, switched_off, theirs) in TRIALS.items():
            with mock.patch.object(owner, ours, switched_off):
                print(f"{trial:20} {cleaned(original, theirs)}")


if __name__ == "__main__":
    main()
