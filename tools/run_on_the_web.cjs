// Runs the ONNX file named by the argument in onnxruntime-web. Inputs and the first output are JSON.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

async function main() {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(process.argv[2]), { executionProviders: ["wasm"] });
  const feeds = {};
  for (const [name, { type, dims, data }] of Object.entries(JSON.parse(fs.readFileSync(0, "utf8")))) {
    feeds[name] = new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
  }
  const output = (await session.run(feeds))[session.outputNames[0]];
  console.log(JSON.stringify({ dims: output.dims, data: Array.from(output.data) }));
}

main();
