// Loads the folder at models/chat/ in transformers.js, and streams its answers to the page.
const LOCAL = new URL("node_modules/", import.meta.url).href;
const LIBRARY = "@huggingface/transformers/dist/transformers.js";
const PUBLIC = "https://cdn.jsdelivr.net/npm/@huggingface/transformers@4.3.2";
let library, generator;

async function load(device) {
  const isLocal = (await fetch(LOCAL + LIBRARY, { method: "HEAD" })).ok;
  library = await import(isLocal ? LOCAL + LIBRARY : PUBLIC);
  const { env, pipeline } = library;
  // A cache would keep the files of an earlier export.
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "models/", useBrowserCache: false });
  if (isLocal) {
    const runtime = `${LOCAL}onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify`;
    env.useWasmCache = false;
    env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  }
  generator = await pipeline("text-generation", "chat", {
    device,
    progress_callback({ status, loaded, total }) {
      if (status === "progress_total" && total) postMessage({ kind: "progress", loaded, total });
    },
  });
  postMessage({ kind: "ready" });
}

async function answer(messages, mostTokens) {
  const tokens = [];
  const streamer = new library.TextStreamer(generator.tokenizer, {
    skip_prompt: true,
    callback_function: (text) => postMessage({ kind: "text", text }),
    token_callback_function: (ids) => tokens.push(...ids.map(Number)),
  });
  const prompt = generator.tokenizer.chat_template ? messages : messages.at(-1).content;
  await generator(prompt, { max_new_tokens: mostTokens, do_sample: false, streamer });
  postMessage({ kind: "done", tokens });
}

onmessage = ({ data }) =>
  (data.device ? load(data.device) : answer(data.messages, data.mostTokens)).catch((error) =>
    postMessage({ kind: "error", text: String(error.message ?? error) }),
  );
