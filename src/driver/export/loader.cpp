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
  const addresses = new WeakMap(), kinds = new WeakMap();
  let top = exports.__heap_base.value;

  // Growing the memory empties every earlier view of it.
  const view = (address, length) => new Uint8Array(exports.memory.buffer, address, length);
  const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  // Such as "Float32Array". Plain bytes have none, and may stand for any type.
  const kindOf = (array) => array?.[Symbol.toStringTag]?.match(/^(?!Uint8).*Array$/)?.[0];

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
    const kind = kindOf(content);
    if (isArray && content.buffer === exports.memory.buffer) content = bytesOf(content).slice();
    const address = take(byteLength);
    const kept = { byteLength, get bytes() { return view(address, byteLength); } };
    isArray ? kept.bytes.set(bytesOf(content)) : kept.bytes.fill(0);
    addresses.set(kept, address);
    if (isArray) kinds.set(kept, kind);
    return kept;
  }

  // The bytes of a tensor that a call uses.
  function check({ name, isUsed, isFixed, arrays }, args) {
    const given = args[name];
    const length = isUsed ? tensorBytes(name, args) : 0;
    if (length === 0) return 0;
    if (!addresses.has(given) && !(ArrayBuffer.isView(given) && given.buffer !== exports.memory.buffer))
      throw new TypeError(`${NAME}: \`${name}\` must be a typed array of your own, or what keep() gave`);
    const kind = kinds.get(given) ?? kindOf(given);
    if (kind && !arrays.test(kind)) throw new TypeError(`${NAME}: \`${name}\` cannot be a ${kind}`);
    if (given.byteLength < length || (isFixed && given.byteLength > length))
      throw new RangeError(`${NAME}: \`${name}\` needs ${length} bytes, but has ${given.byteLength}`);
    return length;
  }

  // Gives each tensor's address, and the stretches of the caller's buffers that were copied in.
  // Arrays that overlap are one stretch, so they overlap here too.
  function place(args) {
    const places = new Map(), arrays = [], stretches = [];
    for (const port of tensors) {
      const given = args[port.name], length = check(port, args);
      if (length === 0 || addresses.has(given)) places.set(port, length && addresses.get(given));
      else arrays.push({ port, buffer: given.buffer, start: given.byteOffset, end: given.byteOffset + length });
    }
    for (const array of arrays.sort((a, b) => a.start - b.start)) {
      array.stretch = stretches.find(({ buffer, end }) => buffer === array.buffer && end > array.start);
      if (!array.stretch) stretches.push((array.stretch = { ...array }));
      array.stretch.end = Math.max(array.stretch.end, array.end);
      array.stretch.isWritten ||= array.port.isWritten;
    }
    for (const stretch of stretches) {
      stretch.bytes = new Uint8Array(stretch.buffer, stretch.start, stretch.end - stretch.start);
      stretch.address = take(stretch.bytes.length);
      view(stretch.address, stretch.bytes.length).set(stretch.bytes);
    }
    for (const { port, start, stretch } of arrays) places.set(port, stretch.address + start - stretch.start);
    return { places, stretches };
  }

  // Takes the arguments by name. A tensor is what keep() gave, or a typed array, which is copied in,
  // and out again if it is written.
  function run(args) {
    const start = top;
    try {
      const size = measure("workspace", args, [], [1]);
      const { places, stretches } = place(args);
      const values = PORTS.map((port) => places.get(port) ?? number(port, args));
      const code = exports[`${NAME}_run`](...values, take(size), size, 0);
      if (code !== 0) fail(code);
      for (const { isWritten, bytes, address } of stretches) {
        if (isWritten) bytes.set(view(address, bytes.length));
      }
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

/// A pattern for the names of the typed arrays that may hold a type.
std::string arrays_of(Type type) {
  const int bits = std::max<int>(type.bits, 8);
  if (type.scalar() == f32 || type.scalar() == f64) return format("Float{}", bits);
  return format("(Ui|I)nt{}{}", bits, type.scalar() == f16 ? "|Float16" : "");
}

}  // namespace

std::string print_loader(const Bundle& bundle) {
  const std::vector<std::string> names = port_names(bundle);
  std::string ports;
  for (size_t i = 0; const Port& port : bundle.ports) {
    ports += format("  {{ name: \"{}\", kind: \"{}\"", names[i++], kind_of(port));
    if (port.alignment > 0) ports += format(", isUsed: true, arrays: /{}/", arrays_of(port.type));
    if (port.is_written) ports += ", isWritten: true";
    if (port.is_fixed) ports += ", isFixed: true";
    ports += format(" }}, // {}\n", as_comment(port.note));
  }
  return format("// {}\n\nconst NAME = \"{}\";\nconst PORTS = [\n{}];\n{}",
                as_comment(bundle.summary), bundle.name, ports, kLoader);
}

}  // namespace tilewright::exporting
