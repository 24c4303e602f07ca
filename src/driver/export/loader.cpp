// The JavaScript module that loads a `.wasm`, in node or in a browser.
#include "driver/export/text.h"
#include "support/check.h"

namespace tilewright::exporting {
namespace {

constexpr std::string_view kLoader = R"js(
async function read(url) {
  if (url.protocol === "file:") return (await import("node:fs/promises")).readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${url}: ${response.status}`);
  return response.arrayBuffer();
}

// `source` is the bytes of the .wasm or a WebAssembly.Module; by default, the file beside this one.
export default async function load(source) {
  source ??= await read(new URL(`${NAME}.wasm`, import.meta.url));
  const module = source instanceof WebAssembly.Module ? source : await WebAssembly.compile(source);
  const { exports } = await WebAssembly.instantiate(module);
  const tensors = PORTS.filter((port) => port.kind === "tensor");
  const addresses = new WeakMap();
  let top = exports.__heap_base.value;

  // Growing the memory empties every earlier view of it.
  const view = (address, length) => new Uint8Array(exports.memory.buffer, address, length);
  const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

  function take(length) {
    const address = Math.ceil(top / 64) * 64;
    const pages = Math.ceil((address + length - exports.memory.buffer.byteLength) / 65536);
    if (pages > 0) exports.memory.grow(pages);
    top = address + length;
    return address;
  }

  function fail(code) {
    const text = view(exports[`${NAME}_error`](code));
    const cause = new TextDecoder().decode(text.subarray(0, text.indexOf(0)));
    throw Object.assign(new Error(`${NAME}: ${cause}`), { code });
  }

  function number({ name, kind }, args) {
    const value = args[name];
    if (kind === "address" && addresses.has(value)) return addresses.get(value);
    if (kind === "real" && typeof value === "number") return value;
    const isWhole = Number.isInteger(value) || ["bigint", "boolean"].includes(typeof value);
    if ((kind === "size" || kind === "integer") && isWhole && BigInt(value) >> 63n === BigInt(value) >> 64n)
      return BigInt(value);
    const wanted = { address: "what keep() gave", real: "a number" }[kind] ?? "an integer of 64 bits";
    throw new TypeError(`${NAME}: \`${name}\` must be ${wanted}`);
  }

  function measure(what, args, before, after) {
    const sizes = PORTS.filter((port) => port.kind === "size").map((port) => number(port, args));
    const bytes = Number(exports[`${NAME}_${what}_bytes`](...before, ...sizes, ...after));
    return bytes < 0 ? fail(-bytes) : bytes;
  }

  function tensorBytes(name, sizes = {}) {
    const index = tensors.findIndex((port) => port.name === name);
    if (index < 0) throw new TypeError(`${NAME}: there is no tensor \`${name}\``);
    return measure("tensor", sizes, [index], []);
  }

  // Memory inside the module, for as long as that lives: a copy of a typed array, or so many zeros.
  function keep(content) {
    const isArray = ArrayBuffer.isView(content);
    const byteLength = isArray ? content.byteLength : content;
    if (!Number.isSafeInteger(byteLength) || byteLength < 0)
      throw new TypeError(`${NAME}: keep() takes a typed array, or a number of bytes`);
    if (isArray && content.buffer === exports.memory.buffer) content = bytesOf(content).slice();
    const address = take(byteLength);
    const kept = { byteLength, get bytes() { return view(address, byteLength); } };
    isArray ? kept.bytes.set(bytesOf(content)) : kept.bytes.fill(0);
    addresses.set(kept, address);
    return kept;
  }

  // Takes the arguments by name. A tensor is what keep() gave, or a typed array, which is copied in,
  // and out again if it is written.
  function run(args) {
    const start = top;
    const copies = [];
    function place({ name, isWritten, isUsed }) {
      const given = args[name];
      const length = isUsed ? tensorBytes(name, args) : 0;
      if (length === 0) return 0;
      if (!addresses.has(given) && !(ArrayBuffer.isView(given) && given.buffer !== exports.memory.buffer))
        throw new TypeError(`${NAME}: \`${name}\` must be a typed array of your own, or what keep() gave`);
      if (given.byteLength < length)
        throw new RangeError(`${NAME}: \`${name}\` needs ${length} bytes, but has ${given.byteLength}`);
      if (addresses.has(given)) return addresses.get(given);
      const address = take(length);
      view(address, length).set(bytesOf(given).subarray(0, length));
      if (isWritten) copies.push(() => bytesOf(given).set(view(address, length)));
      return address;
    }
    try {
      const size = measure("workspace", args, [], [1]);
      const values = PORTS.map((port) => (port.kind === "tensor" ? place(port) : number(port, args)));
      const code = exports[`${NAME}_run`](...values, take(size), size, 0);
      if (code !== 0) fail(code);
      for (const copy of copies) copy();
    } finally {
      top = start;
    }
  }

  return { run, keep, tensorBytes };
}
)js";

std::string_view kind_of(const Port& port) {
  switch (port.kind) {
    case Port::Tensor: return "tensor";
    case Port::Size: return "size";
    case Port::Address: return "address";
    default: return port.type == f32 || port.type == f64 ? "real" : "integer";
  }
}

}  // namespace

std::string print_loader(const Bundle& bundle) {
  const std::vector<std::string> names = port_names(bundle);
  std::string ports;
  for (size_t i = 0; const Port& port : bundle.ports) {
    ports += format("  {{ name: \"{}\", kind: \"{}\"{}{} }}, // {}\n", names[i++], kind_of(port),
                    port.alignment > 0 ? ", isUsed: true" : "",
                    port.is_written ? ", isWritten: true" : "", as_comment(port.note));
  }
  return format("// {}\n\nconst NAME = \"{}\";\nconst PORTS = [\n{}];\n{}",
                as_comment(bundle.summary), bundle.name, ports, kLoader);
}

}  // namespace tilewright::exporting
