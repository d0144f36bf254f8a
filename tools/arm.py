"""Runs files in ONNX Runtime's aarch64 wheel under qemu. That proves numbers, and its times mean nothing.

python tools/arm.py    installs an Arm Python and the wheel in the folder that ARM_ROOT names

It needs micromamba, and Debian's qemu-user and libc6-arm64-cross.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

import numpy as np

ONNXRUNTIME, PYTHON = "1.32.0", "3.11"
# By qemu's name for a core: its part number, and its features. Only the first has dot-product instructions.
CORES = {
    "neoverse-n1": ("0xd0c", "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"),
    "cortex-a72": ("0xd08", "fp asimd aes pmull sha1 sha2 crc32 cpuid"),
}
_LIBRARIES = pathlib.Path("/usr/aarch64-linux-gnu/lib")
_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.savez(sys.argv[3], *session.run(None, dict(numpy.load(sys.argv[2]))))
"""


def _root() -> pathlib.Path:
    return pathlib.Path(os.environ["ARM_ROOT"])


def install() -> None:
    root = _root()
    if not (root / "python" / "bin" / "python").exists():
        place = ["--platform", "linux-aarch64", "--prefix", str(root / "python"), "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", *place, f"python={PYTHON}"], check=True)
    if not (root / "site" / f"onnxruntime-{ONNXRUNTIME}.dist-info").exists():
        platforms = ["--platform", "manylinux_2_28_aarch64", "--platform", "manylinux2014_aarch64"]
        place = ["--target", str(root / "site"), "--python-version", PYTHON, "--only-binary", ":all:", "--no-compile"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"]
        subprocess.run([*pip, *platforms, *place, f"onnxruntime=={ONNXRUNTIME}"], check=True)
    for core, (part, features) in CORES.items():
        (root / core / "proc").mkdir(parents=True, exist_ok=True)
        if not (root / core / "lib").exists():
            (root / core / "lib").symlink_to(_LIBRARIES)
        # ONNX Runtime reads this file, and crashes on that of an x86 machine.
        fields = {"Features": features, "CPU implementer": "0x41", "CPU architecture": 8, "CPU part": part}
        lines = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
        text = "".join(f"processor\t: {number}\n{lines}\n" for number in range(os.cpu_count() or 1))
        (root / core / "proc" / "cpuinfo").write_text(text, encoding="utf-8")


def python_on(core: str, script: str, *arguments: object) -> str:
    root = _root()
    command = ["qemu-aarch64", "-cpu", core, "-L", root / core, root / "python" / "bin" / "python", "-c", script]
    environment = {"PYTHONPATH": str(root / "site"), "ORT_DISABLE_TELEMETRY": "1", "PATH": os.environ["PATH"]}
    done = subprocess.run([*command, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def run_on(core: str, path: pathlib.Path, feeds: Mapping[str, np.ndarray]) -> Sequence[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = (pathlib.Path(folder, name) for name in ("inputs.npz", "outputs.npz"))
        np.savez(inputs, **feeds)
        python_on(core, _SCRIPT, path, inputs, outputs)
        with np.load(outputs) as results:
            return list(results.values())


if __name__ == "__main__":
    install()
