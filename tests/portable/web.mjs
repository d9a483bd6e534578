// Trains the exported digits graph with onnxruntime-web, as a browser would.
import { readFileSync, writeFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const EPOCHS = 20, BATCH = 32;
const TYPES = { F32: ["float32", Float32Array], F64: ["float64", Float64Array], I64: ["int64", BigInt64Array] };
const folder = process.argv[2];

function read(name) {
  const { buffer } = new Uint8Array(readFileSync(`${folder}/${name}`));
  const start = 8 + Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(buffer.slice(8, start)));
  const tensors = {};
  for (const [key, { dtype, shape, data_offsets: [from, to] }] of Object.entries(header)) {
    const [type, Elements] = TYPES[dtype];
    tensors[key] = new ort.Tensor(type, new Elements(buffer.slice(start + from, start + to)), shape);
  }
  return { tensors, header, start, buffer };
}

function rows({ type, data, dims: [count, ...rest] }, from) {
  const to = Math.min(from + BATCH, count), width = data.length / count;
  return new ort.Tensor(type, data.slice(from * width, to * width), [to - from, ...rest]);
}

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(`${folder}/step.onnx`), { executionProviders: ["wasm"] });
const { images, labels } = read("digits.safetensors").tensors;
const { tensors: state, header, start, buffer } = read("step.safetensors");
const rate = state["optimizer.0.lr"].data[0];
for (let epoch = 0; epoch < EPOCHS; epoch++) {
  state["optimizer.0.lr"].data[0] = (rate * (1 + Math.cos((Math.PI * epoch) / EPOCHS))) / 2;
  for (let from = 0; from < labels.size; from += BATCH) {
    const results = await session.run({ images: rows(images, from), labels: rows(labels, from), ...state });
    for (const name in state) state[name] = results[`${name}.next`];
  }
}

// The state keeps its shapes, so it goes back where it lay in the file.
const bytes = new Uint8Array(buffer);
for (const [name, { data }] of Object.entries(state)) {
  bytes.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), start + header[name].data_offsets[0]);
}
writeFileSync(`${folder}/web.safetensors`, bytes);
