"""Runs JavaScript on a folder or a file in Chromium, whose WebGPU is emulated on the CPU.

NODE_PATH must lead to a node_modules folder with @huggingface/transformers.
"""

import contextlib
import os
import pathlib
import shutil
import threading
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright
from serve_chat import server_for

QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
_SET_UP = """async () => {
  const runtime = "/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
  const wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  window.hf = await import("/node_modules/@huggingface/transformers/dist/transformers.js");
  Object.assign(hf.env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/models/" });
  Object.assign(hf.env, { useBrowserCache: false, useWasmCache: false });
  hf.env.backends.onnx.wasm.wasmPaths = wasmPaths;
  window.ort = await import("/node_modules/onnxruntime-web/dist/ort.webgpu.mjs");
  ort.env.wasm.wasmPaths = wasmPaths;
}"""


@contextlib.contextmanager
def page_at(folder: pathlib.Path, address: str, has_webgpu: bool = True) -> Iterator[Page]:
    """Serve the folder as the model "chat", beside the example page, and open an address of that server."""
    with server_for(folder, pathlib.Path(os.environ["NODE_PATH"]), 0) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = QUIET + (WEBGPU if has_webgpu else ["--disable-gpu"])
        with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser:
            page = browser.new_page()
            page.set_default_timeout(900_000)
            page.goto(f"http://127.0.0.1:{server.server_port}/{address}")
            try:
                yield page
            finally:
                server.shutdown()


def evaluated(folder: pathlib.Path, function: str, *arguments: object) -> list[object]:
    """Call an async function with each argument. It finds transformers.js as `hf`, and onnxruntime-web as `ort`."""
    with page_at(folder, "models/chat/") as page:
        page.evaluate(_SET_UP)
        return [page.evaluate(function, argument) for argument in arguments]
