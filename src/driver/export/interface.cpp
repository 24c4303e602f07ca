// What a user of an export sees: its header, and the functions that this declares.
#include <algorithm>
#include <sstream>

#include "driver/export/text.h"
#include "ir/names.h"
#include "support/check.h"

namespace tilewright::exporting {
namespace {

/// The words of C and C++, the macros that usual headers define, and our own parameters.
constexpr std::string_view kReserved =
    "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl "
    "complex concept const const_cast consteval constexpr constinit continue decltype default "
    "delete do double dynamic_cast else enum errno explicit export extern false float for friend "
    "goto I if inline int int64_t linux long mutable namespace new noexcept not not_eq NULL "
    "nullptr "
    "operator or or_eq private protected public register reinterpret_cast requires restrict return "
    "short signed size_t sizeof static static_assert static_cast stderr stdin stdout struct switch "
    "template this thread_local throw true try typedef typeid typename typeof union unix unsigned "
    "using virtual void volatile wchar_t while xor xor_eq "
    "workspace workspace_bytes threads stream tensor tilewright_threads";

struct Status {
  std::string_view name, meaning;
};
/// A code is a place in this list, for good.
constexpr Status kStatuses[] = {
    {"OK", "no error"},
    {"ERROR_NULL", "a pointer is null"},
    {"ERROR_SIZE", "a size or a scalar is out of range"},
    {"ERROR_ALIGNMENT", "a pointer is not aligned"},
    {"ERROR_OVERLAP", "memory that is written overlaps another argument"},
    {"ERROR_REQUIREMENT", "the arguments break a requirement of the kernel"},
    {"ERROR_WORKSPACE", "the workspace is too small"},
    {"ERROR_DEVICE", "there is no processor or GPU here that can run this"},
    {"ERROR_DRIVER", "the CUDA driver refused"},
    {"ERROR_KERNEL", "an assertion failed in the kernel, or its roles deadlocked"}};

constexpr std::string_view kThreads = R"(
// The caller's threads. `parallel_for` must call `task(job, i)` once for each `i` below `tasks`,
// in any order and on any threads, and return when all have. `tasks` is at most `count`.
typedef struct tilewright_threads {
  int count;
  void (*parallel_for)(void* pool, int tasks, void (*task)(void* job, int i), void* job);
  void* pool;
} tilewright_threads;
)";

constexpr std::string_view kChecks = R"(
static int64_t tw_workspace_bytes(const int64_t* v, int threads) {
  tw_call call = {.measures = 1, .threads = threads};
  void* t[TW_TENSORS] = {0};
  int64_t bytes[TW_TENSORS] = {0};
  if (threads < 1 || threads > 65536) tw_fail(&call, TILEWRIGHT_ERROR_SIZE, "there must be 1 to 65536 threads");
  if (!call.status) tw_measure(&call, v, bytes);
  if (!call.status) tw_begin(&call), tw_perform(&call, t, v);
  return call.status ? -call.status : call.taken ? call.taken + 256 - TW_ALIGNMENT : 0;
}

// Fewer rows may need more, if they split their sums.
TW_HELPER int64_t tw_workspace_bytes_up_to(const int64_t* v, int threads) {
  int64_t most = tw_workspace_bytes(v, threads);
  for (int64_t fewer[TW_NUMBERS] = {0}; most >= 0 && fewer[0] < v[0]; ++fewer[0])
    most = tw_max(most, tw_workspace_bytes(fewer, threads));
  return most;
}

static int tw_meet(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  const uint64_t x = (uintptr_t)a, y = (uintptr_t)b;
  return a_bytes > 0 && b_bytes > 0 && x < y + (uint64_t)b_bytes && y < x + (uint64_t)a_bytes;
}

static int tw_run(tw_call* call, void* const* t, const int64_t* v, void* workspace, size_t size) {
  int64_t bytes[TW_TENSORS] = {0};
  const int64_t needed = call->status ? -call->status : tw_workspace_bytes(v, call->threads);
  if (needed < 0) return (int)-needed;
  tw_measure(call, v, bytes);
  for (int i = 0; i < TW_TENSORS; ++i) {
    if (!tw_tensors[i].alignment) bytes[i] = 0;
    if (bytes[i] == 0) continue;
    if (!t[i]) tw_fail(call, TILEWRIGHT_ERROR_NULL, tw_tensors[i].is_null);
    if ((uintptr_t)t[i] % tw_tensors[i].alignment) tw_fail(call, TILEWRIGHT_ERROR_ALIGNMENT, tw_tensors[i].is_unaligned);
    if (workspace && tw_meet(t[i], bytes[i], workspace, size < (uint64_t)needed ? (int64_t)size : needed))
      tw_fail(call, TILEWRIGHT_ERROR_OVERLAP, "the workspace overlaps a tensor");
    for (int j = 0; j < i; ++j) {
      if (tw_tensors[i].is_written || tw_tensors[j].is_written) call->overlaps |= tw_meet(t[i], bytes[i], t[j], bytes[j]);
    }
  }
  if (needed > 0) {
    if (!workspace) tw_fail(call, TILEWRIGHT_ERROR_NULL, "`workspace` is null");
    if ((uintptr_t)workspace % TW_ALIGNMENT) tw_fail(call, TILEWRIGHT_ERROR_ALIGNMENT, "`workspace` does not start on 16 bytes");
    if (size < (uint64_t)needed) tw_fail(call, TILEWRIGHT_ERROR_WORKSPACE, "the workspace is too small");
  }
  call->room = (char*)(((uintptr_t)workspace + 255) / 256 * 256);
  if (!call->status) tw_begin(call);
  if (!call->status) tw_perform(call, t, v);
  return call->status;
}
)";

bool is_on_gpu(const Bundle& bundle) { return bundle.target.kind == Target::Cuda; }

std::string how_to_build(const Bundle& bundle) {
  if (is_on_gpu(bundle)) return format("cc -O2 -c {}.c, and link with -ldl -lpthread", bundle.name);
  if (bundle.target.cpu.variant != Cpu::Wasm)
    return format("cc -O2 -fwrapv -c {}.c, and link with -lm", bundle.name);
  return format(
      "Load {0}.mjs; or, for a module of your own: clang --target=wasm32 -msimd128 "
      "-mbulk-memory -O2 -fwrapv -c {0}.c",
      bundle.name);
}

std::string_view c_type(const Port& port) {
  if (port.kind == Port::Tensor) return port.is_written ? "void*" : "const void*";
  if (port.kind == Port::Address) return "void*";
  return port.type == f32 ? "float" : (port.type == f64 ? "double" : "int64_t");
}

/// Of the three functions that take sizes.
struct Prototypes {
  std::string run, workspace_bytes, tensor_bytes;

  Prototypes(const Bundle& bundle, const std::vector<std::string>& names) {
    std::string all;
    std::string sizes;
    for (size_t i = 0; const Port& port : bundle.ports) {
      const std::string parameter = format("{} {}", c_type(port), names[i++]);
      all += format("\n    {},", parameter);
      if (port.kind == Port::Size) sizes += ", " + parameter;
    }
    run = format("int {}_run({}\n    void* workspace, size_t workspace_bytes, {})", bundle.name,
                 all, is_on_gpu(bundle) ? "void* stream" : "const tilewright_threads* threads");
    tensor_bytes = format("int64_t {}_tensor_bytes(int tensor{})", bundle.name, sizes);
    if (!is_on_gpu(bundle)) sizes += ", int threads";
    workspace_bytes = format("int64_t {}_workspace_bytes({})", bundle.name,
                             sizes.empty() ? "void" : sizes.substr(2));
  }
};

/// The value of a port that is no tensor, as `v` holds it.
std::string held(const Port& port, const std::string& name) {
  if (port.kind == Port::Address) return "(int64_t)(uintptr_t)" + name;
  return c_type(port) == "int64_t" ? name : format("tw_{}_bits({})", c_type(port), name);
}

}  // namespace

std::vector<std::string> port_names(const Bundle& bundle) {
  Names names;
  std::istringstream reserved{std::string(kReserved)};
  for (std::string word; reserved >> word;) names.reserve(word);
  std::vector<std::string> all;
  for (const Port& port : bundle.ports) {
    // The limits of <stdint.h> and <limits.h>, which are macros.
    if (port.name.ends_with("_MAX") || port.name.ends_with("_MIN")) names.reserve(port.name);
    all.push_back(names.fresh(port.name));
  }
  return all;
}

std::string print_header(const Bundle& bundle) {
  const std::vector<std::string> names = port_names(bundle);
  const Prototypes prototypes(bundle, names);
  std::string statuses;
  for (int code = 0; const auto& [name, meaning] : kStatuses)
    statuses += format("  TILEWRIGHT_{} = {},  // {}\n", name, code++, meaning);
  std::string notes;
  for (size_t i = 0; const Port& port : bundle.ports)
    notes += format("//   {}: {}\n", names[i++], as_comment(port.note));

  return format(
      R"(// {summary}
//
// {build}
#ifndef TILEWRIGHT_EXPORTED_{name}
#define TILEWRIGHT_EXPORTED_{name}

#include <stddef.h>
#include <stdint.h>

#ifndef TILEWRIGHT_EXPORT_FORMAT
#define TILEWRIGHT_EXPORT_FORMAT {format}

enum {{
{statuses}}};
{threads}#elif TILEWRIGHT_EXPORT_FORMAT != {format}
#error "exports of different formats cannot be included in one file"
#endif

#ifdef __cplusplus
extern "C" {{
#endif

// Gives 0 or an error. It allocates nothing, and any thread may call it.
//
{notes}//   workspace: uninitialised {memory} that starts on {alignment} bytes, for one call at a time
//   {queue}
{run};

// These two give an error negated. Tensors count from 0, in the order above.
{workspace_bytes};
{tensor_bytes};

// What an error means. If it is this thread's latest, the text names its cause.
const char* {name}_error(int code);

#ifdef __cplusplus
}}
#endif
#endif
)",
      fmt::arg("summary", as_comment(bundle.summary)), fmt::arg("name", bundle.name),
      fmt::arg("build", how_to_build(bundle)), fmt::arg("format", kFormat),
      fmt::arg("statuses", statuses), fmt::arg("threads", kThreads), fmt::arg("notes", notes),
      fmt::arg("memory", is_on_gpu(bundle) ? "memory of the GPU" : "memory"),
      fmt::arg("alignment", kAlignment),
      fmt::arg("queue", is_on_gpu(bundle)
                            ? "stream: a CUstream of the current context, which is not waited for"
                            : "threads: or null, for the calling thread alone"),
      fmt::arg("run", prototypes.run), fmt::arg("tensor_bytes", prototypes.tensor_bytes),
      fmt::arg("workspace_bytes", prototypes.workspace_bytes));
}

std::string print_entries(const Bundle& bundle) {
  std::vector<std::string> names;
  std::string table, places, tensors, numbers, sizes;
  const std::vector<std::string> shown = port_names(bundle);
  for (const Port& port : bundle.ports) {
    const std::string& called = shown[names.size()];
    const std::string name = names.emplace_back(format("a{}", names.size()));
    if (port.kind == Port::Tensor) {
      table += format(
          "    [{}] = {{{}, {:d}, \"`{}` is null\", \"`{}` does not start on {} bytes\"}},\n",
          port.place, port.alignment, port.is_written, called, called, port.alignment);
      places += format("{}, ", port.place);
      tensors += format("  t[{}] = (void*){};\n", port.place, name);
      continue;
    }
    const std::string assignment = format("  v[{}] = {};\n", port.place, held(port, name));
    numbers += assignment;
    if (port.kind == Port::Size) sizes += assignment;
  }
  std::string meanings;
  for (const Status& status : kStatuses) meanings += format("\n      {},", literal(status.meaning));
  const Prototypes prototypes(bundle, names);
  const std::string_view start =
      is_on_gpu(bundle)
          ? "  tw_call call = {.threads = 1, .queue = stream};\n"
          : R"(  tw_call call = {.threads = threads ? threads->count : 1, .queue = threads};
  if (call.threads > 1 && !threads->parallel_for) tw_fail(&call, TILEWRIGHT_ERROR_NULL, "`parallel_for` is null");
)";

  return format(R"(
enum {{ TW_TENSORS = {tensor_count}, TW_NUMBERS = {number_count}, TW_ALIGNMENT = {alignment} }};

static const struct {{
  unsigned alignment, is_written;
  const char *is_null, *is_unaligned;
}} tw_tensors[TW_TENSORS] = {{
{table}}};
{checks}
{run} {{
  void* t[TW_TENSORS] = {{0}};
  int64_t v[TW_NUMBERS] = {{0}};
{start}{tensors}{numbers}  return tw_run(&call, t, v, workspace, workspace_bytes);
}}

{workspace_bytes} {{
  int64_t v[TW_NUMBERS] = {{0}};
{sizes}  return tw_workspace_bytes{up_to}(v, {threads});
}}

{tensor_bytes} {{
  static const int places[] = {{{places}-1}};
  tw_call call = {{.measures = 1}};
  int64_t v[TW_NUMBERS] = {{0}}, bytes[TW_TENSORS] = {{0}};
{sizes}  if (tensor < 0 || tensor >= (int)(sizeof places / sizeof *places) - 1)
    return tw_fail(&call, TILEWRIGHT_ERROR_SIZE, "there is no tensor of that number"), -call.status;
  tw_measure(&call, v, bytes);
  return call.status ? -call.status : bytes[places[tensor]];
}}

const char* {name}_error(int code) {{
  static const char* const meanings[] = {{{meanings}}};
  if (code != 0 && code == tw_last_status) return tw_last_cause;
  return code >= 0 && code < (int)(sizeof meanings / sizeof *meanings) ? meanings[code] : "no such error";
}}
)",
                fmt::arg("tensor_count", bundle.tensors), fmt::arg("number_count", bundle.numbers),
                fmt::arg("alignment", kAlignment), fmt::arg("table", table.empty() ? "{0}" : table),
                fmt::arg("checks", kChecks), fmt::arg("run", prototypes.run),
                fmt::arg("start", start), fmt::arg("tensors", tensors),
                fmt::arg("numbers", numbers),
                fmt::arg("workspace_bytes", prototypes.workspace_bytes), fmt::arg("sizes", sizes),
                fmt::arg("threads", is_on_gpu(bundle) ? "1" : "threads"),
                fmt::arg("tensor_bytes", prototypes.tensor_bytes), fmt::arg("places", places),
                fmt::arg("name", bundle.name), fmt::arg("meanings", meanings),
                fmt::arg("up_to", bundle.counts_rows ? "_up_to" : ""));
}

}  // namespace tilewright::exporting
