"""Rules of docs/architecture.md that import-linter cannot check."""

import ast
import pathlib

import torch_onnx_q
from torch_onnx_q._options import TARGETS

PACKAGE = pathlib.Path(torch_onnx_q.__file__).parent
TREES = {str(file.relative_to(PACKAGE)): ast.parse(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}


def nodes(kind, *, within=""):
    files = (file for file in TREES if file.startswith(within))
    return [(file, node) for file in files for node in ast.walk(TREES[file]) if isinstance(node, kind)]


def places(found):
    return [f"{file}:{node.lineno}" for file, node in found]


def test_the_top_level_stays_short():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 14


def test_parameters_have_real_types():
    annotations = [ast.unparse(node.annotation) for _, node in nodes(ast.arg) if node.annotation]
    assert annotations.count("Any") / len(annotations) < 0.03


def test_no_stage_knows_a_target_by_name():
    stages = (
        "_capture_strategies",
        "_fx_passes",
        "_torchlib",
        "_ir_passes",
        "_verification",
        "_conversion",
        "_tracer",
        "_pretrained",
    )
    assert places((file, node) for file, node in nodes(ast.Constant, within=stages) if node.value in TARGETS) == []


def test_no_pass_reads_an_argument_by_its_position():
    subscripts = nodes(ast.Subscript, within=("_fx_passes", "_targets"))
    assert places((file, node) for file, node in subscripts if ast.unparse(node.value).endswith(".args")) == []


def test_no_error_is_swallowed_in_silence():
    def is_silent(handler):
        return "log_fallback(" not in ast.unparse(handler) and not isinstance(handler.body[-1], ast.Raise)

    answering = ("_runtime/_worker.py", "_cli/__init__.py")  # They hand the error to the parent process or the user.
    handlers = [(file, node) for file, node in nodes(ast.ExceptHandler) if file not in answering and is_silent(node)]
    suppressed = [(file, node) for file, node in nodes(ast.Attribute) if node.attr == "suppress"]
    assert places(handlers + suppressed) == []


def test_one_file_holds_what_is_patched_globally():
    def patches(call):
        name, own = ast.unparse(call.func), ("self", "trace", "current()")
        return name.endswith("config.patch") or (name == "switched" and ast.unparse(call.args[0]) not in own)

    assert {file for file, node in nodes(ast.Call) if patches(node)} == {"_process/_patches.py"}


def test_only_the_runner_and_the_tracer_make_a_stand_in():
    makers = {file for file, node in nodes(ast.Call) if ast.unparse(node.func) == "StandIn"}
    assert makers == {"_runner/__init__.py", "_tracer/__init__.py"}


def test_each_package_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.name for path in pathlib.Path(__file__).parents[1].glob("*/test_*.py")}
    assert {name for name in folders if not (PACKAGE / f"_{name}").is_dir()} == {"end_to_end", "project"}
