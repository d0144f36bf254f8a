"""Every private name of torch's that the package uses, and what happens on a release without it."""

import ast
import collections
import pathlib
import re

import onnx
import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_onnx_q
from support import Net, archived, dynamic, exported, mlp
from torch_onnx_q import ExportError, _upstream
from torch_onnx_q._process._patches import as_if_not_exporting

X = torch.ones(2, 32)


def program():
    return torch.export.export(mlp(), (X,))


def custom_operator():
    @torch.library.custom_op("torch_onnx_q_tests::pinned", mutates_args=())
    def pinned(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    return pinned


# By the attributes, something that has them.
OWNERS = {
    "_buffers _parameters _modules _call_impl _compiled_call_impl _forward_hooks _forward_pre_hooks": nn.Module,
    "_schema _overloadname": lambda: torch.ops.aten.add.Tensor,
    "_qualified_op_name": lambda: torch.ops.aten.add,
    "_version": lambda: X,
    "_check": lambda: torch,
    "cache_enabled dispatch": lambda: _upstream.FakeTensorMode(),
    "constant": lambda: _upstream.FakeTensorMode().from_tensor(X),
    "_extract_tensor_metadata": lambda: torch.fx.experimental.proxy_tensor,
    "_deregister_pytree_node": lambda: _upstream.pytree,
    "_cdata": X.untyped_storage,
    "_erased": lambda: torch.fx.Graph().placeholder("x"),
    "_state_dict _constants _graph_module": program,
    "_in_spec": lambda: program().module(),
    "_c": lambda: archived(mlp()),
    "_get_method _method_names": lambda: archived(mlp())._c,
    "_type": lambda: dynamic(mlp())[0]._packed_params._packed_params,
    "_orig_mod": lambda: torch.compile(mlp(), backend="eager"),
    "_init_fn": custom_operator,
    "_is_onnx_exporting": lambda: _upstream.flags,
    "error_on_nested_fx_trace": lambda: _upstream.dynamo_config,
    "_conv_forward": lambda: nn.Conv2d,
    "do_not_emit_stack_traces": lambda: torch.fx.config,
    "backed_size_oblivious": lambda: _upstream.shape_config,
    "evaluate_sym_node tracked_fakes backed_var_to_val deferred_runtime_asserts num_deferred_runtime_asserts": ShapeEnv,
    "_expr": lambda: ShapeEnv().create_unbacked_symint().node,
    "_registry": lambda: _upstream.symbolic_registry,
    "_functions": lambda: _upstream.symbolic_registry.get_function_group("aten::relu"),
    "_overrides": lambda: _upstream.symbolic_registry.get_function_group("aten::relu")._functions,
    "_replace": lambda: collections.namedtuple("Pair", "a b"),
    "_get_all_tensors": lambda: onnx.external_data_helper,
    (
        "_to_copy _unsafe_view _int_mm _assert_tensor_metadata _native_batch_norm_legit_no_training "
        "_weight_int4pack_mm_for_cpu _scaled_mm _convert_weight_to_int4pack_for_cpu _reshape_alias "
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _local_scalar_dense _softmax"
    ): lambda: torch.ops.aten,
}
PINNED = {name: owner for names, owner in OWNERS.items() for name in names.split()}
OF_OTHER_LIBRARIES = {
    "_scale",
    "_model",
    "_orig_forward",
    "_triton_dequant_enabled",
    "_apply_gate",
    "_apply_post_expert_norm",
    "_cpu_transformed",
    "_setup_rotation_online_had",
    "_dequant_scales_dtype",
}  # The tests of those libraries need them.


@pytest.mark.parametrize("name", _upstream.NAMES)
def test_each_private_import_exists(name):
    assert getattr(_upstream, name) is not None


@pytest.mark.parametrize("name", PINNED)
def test_each_private_attribute_exists(name):
    assert hasattr(PINNED[name](), name)


def test_a_toolkit_can_be_run_as_if_outside_the_export():
    heard = []

    def listen(m, x):
        with as_if_not_exporting():
            heard.extend([torch.compiler.is_exporting(), torch.compiler.is_compiling()])
        heard.append(torch.compiler.is_exporting())
        return x + 1

    torch.export.export(Net(listen), (X,), strict=False)
    assert heard == [False, False, True]


def test_no_private_name_goes_unpinned():
    used, imported = set(), set()
    for file in pathlib.Path(torch_onnx_q.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                used.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    assert {name for name in used if name.startswith("_") and not name.endswith("__")} <= {*PINNED, *OF_OTHER_LIBRARIES}
    assert [name for name in imported if "._" in name and not name.startswith("torch_onnx_q")] == []


def test_private_attributes_stay_in_upstream_or_in_their_librarys_own_files():
    package, found = pathlib.Path(torch_onnx_q.__file__).parent, set()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            is_private = isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr)
            if is_private and not re.fullmatch(r"self|cls|.*aten", ast.unparse(node.value)) and node.attr != "_replace":
                found.add(file.relative_to(package).as_posix())
    homes = (
        "_upstream.py",
        "_sources/",
        "_torchscript/",
        "_stand_in/_archives.py",
        "_pretrained/_checkpoints/_transforms.py",
    )
    assert [file for file in found if not file.startswith(homes)] == []


def test_a_missing_name_says_which_releases_work(monkeypatch):
    monkeypatch.setitem(_upstream.NAMES, "gone", "torch.onnx:_gone")
    with pytest.raises(ExportError, match=r"torch\.onnx\._gone.*2\.12 to 2\.16"):
        _ = _upstream.gone


def test_a_newer_torch_warns_once_and_tries(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.99.0"))
    assert all(exported(dynamic(mlp()), X).db(X) > 100 for _ in "ab")
    assert sum("not on 2.99.0" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.filterwarnings("ignore:torch_onnx_q is tested on")
def test_any_failure_on_a_newer_torch_says_which_releases_work(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.98.0"))
    monkeypatch.delattr(ShapeEnv, "evaluate_sym_node")
    with pytest.raises(ExportError, match=r"(?s)evaluate_sym_node.*2\.12 to 2\.16"):
        exported(dynamic(mlp()), X)
