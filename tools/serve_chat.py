"""Serves a page on localhost that chats with a folder from `--target web`.

python tools/serve_chat.py out/ [--port 8000] [--node-modules FOLDER]

The page takes transformers.js from jsDelivr, or from a node_modules folder that has it.
"""

import argparse
import functools
import http.server
import pathlib
import urllib.parse
from collections.abc import Mapping

PAGE = pathlib.Path(__file__).with_name("web_chat")


class Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *args: object, roots: Mapping[str, pathlib.Path]) -> None:
        """`roots` are the folders by the start of their addresses."""
        self.roots = roots
        self.extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
        super().__init__(*args)

    def send_head(self) -> object:
        # Another site could give its own name this address, and then read the model.
        if urllib.parse.urlsplit(f"//{self.headers.get('Host', '')}").hostname not in ("localhost", "127.0.0.1"):
            return self.send_error(http.HTTPStatus.FORBIDDEN)
        return super().send_head()

    def translate_path(self, path: str) -> str:
        start = max((start for start in self.roots if path.startswith(start)), key=len, default="/")
        self.directory = str(self.roots[start])
        return super().translate_path(path.removeprefix(start))

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")  # With these two, WebAssembly gets threads.
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def log_message(self, *args: object) -> None:
        pass


def server_for(folder: pathlib.Path, modules: pathlib.Path | None, port: int) -> http.server.ThreadingHTTPServer:
    roots = {"/": PAGE, "/models/chat/": folder, **({"/node_modules/": modules} if modules else {})}
    return http.server.ThreadingHTTPServer(("127.0.0.1", port), functools.partial(Handler, roots=roots))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--node-modules", type=pathlib.Path)
    arguments = parser.parse_args()
    if not all((arguments.folder / name).is_file() for name in ("onnx/model.onnx", "tokenizer.json")):
        parser.error(f"{arguments.folder} has no onnx/model.onnx with a tokenizer. Export a decoder with --target web.")
    try:
        server = server_for(arguments.folder, arguments.node_modules, arguments.port)
    except OSError as error:
        parser.error(f"Port {arguments.port} cannot be used ({error.strerror}). Choose another with --port.")
    print(f"Open http://localhost:{server.server_port}/ and end with Ctrl-C.", flush=True)
    try:
        server.serve_forever()
    except KeyboardInterrupt:
        server.server_close()


if __name__ == "__main__":
    main()
