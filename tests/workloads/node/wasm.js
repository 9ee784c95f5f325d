// wasm.js SECONDS [churn]: spends that much CPU time in WebAssembly, 70% under `heavy` and 30% under `light`. The calls
// go through a generic wrapper at first, and then through a compiled one. With `churn`, module after module takes the
// same addresses, and each has a digit in its names that its caller has too.
"use strict";

const sized = (bytes) => [bytes.length, ...bytes];
const text = (name) => sized([...name].map((character) => character.charCodeAt(0)));
const list = (items) => [items.length, ...items.flat()];
const section = (kind, bytes) => [kind, ...sized(bytes)];

// Function 0 is imported. 1 counts its argument down, 2 and 3 call that, and 4 calls the imported one. Only 1 and 2
// are in the name section, 3 has the name of its export, and 5, which 4 goes through, has none.
function compile(suffix) {
  const countDown = [0, 3, 64, 32, 0, 65, 1, 107, 34, 0, 13, 0, 11, 11];
  // So long that V8 doesn't inline it.
  const padded = (body) => [body[0], ...Array(600).fill(1), ...body.slice(1)];
  const long = (bytes) => [(bytes.length & 127) | 128, bytes.length >> 7, ...bytes];
  const call = (callee) => [0, 32, 0, 16, callee, 11];
  const exported = (name, number) => [...text(name), 0, number];
  const names = list([
    [1, ...text(`spin${suffix}`)],
    [2, ...text("heavy")],
  ]);
  const bytes = [
    [0, 97, 115, 109, 1, 0, 0, 0],
    section(1, list([[96, 1, 127, 0]])),
    section(2, list([[...text("js"), ...text("back"), 0, 0]])),
    section(3, list([0, 0, 0, 0, 0])),
    section(7, list([exported("first", 2), exported("light", 3), exported("leave", 4)])),
    [10, ...long(list([countDown, call(1), call(1), call(5), call(0)].map((body) => long(padded(body)))))],
    section(0, [...text("name"), ...section(0, text("engine")), ...section(1, names)]),
  ];
  const module = new WebAssembly.Module(new Uint8Array(bytes.flat()));
  return new WebAssembly.Instance(module, { js: { back } }).exports;
}

function back(milliseconds) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
}

const isDone = () => process.cpuUsage().user > process.argv[2] * 1e6;

function work() {
  const { first, light, leave } = compile("");
  while (!isDone()) {
    for (let call = 0; call < 100; call++) first(14e4);
    light(6e6);
  }
  leave(200);
}

function lane0(steps) {
  compile("0").first(steps);
}

function lane1(steps) {
  compile("1").first(steps);
}

function churn() {
  for (let turn = 0; !isDone(); turn++) {
    (turn % 2 ? lane1 : lane0)(turn % 7 ? 2e6 : 2e8);
    globalThis.gc();
  }
}

(process.argv[3] ? churn : work)();
setTimeout(() => {}, 200);
