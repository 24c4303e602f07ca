// The cubins, and C that does what `cuda/module.cpp` does.
#include <algorithm>

#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "cuda/printer.h"
#include "driver/export/text.h"
#include "support/check.h"

namespace tilewright::exporting {
namespace {

constexpr std::string_view kDeclarations = R"(
#include <dlfcn.h>
#include <pthread.h>

typedef struct {
  int cubin;
  const char* name;
  unsigned threads, shared_bytes, cluster[3];
  int is_cooperative, is_dependent, maps, tensors, scalars;
} tw_kernel;
)";

constexpr std::string_view kLauncher = R"(
// CUlaunchAttribute and CUlaunchConfig.
typedef struct {
  int id;
  unsigned value[16] __attribute__((aligned(8)));
} tw_attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  const void* stream;
  tw_attribute* attributes;
  unsigned attribute_count;
} tw_config;

static struct {
  int (*error_name)(int, const char**);
  int (*current_context)(void**);
  int (*context_id)(void*, unsigned long long*);
  int (*context_device)(int*);
  int (*device_attribute)(int*, int, int);
  int (*load_module)(void**, const void*);
  int (*module_function)(void**, void*, const char*);
  int (*set_attribute)(void*, int, int);
  int (*blocks_per_processor)(int*, void*, int, size_t);
  int (*fill)(void*, unsigned char, size_t, const void*);
  int (*copy)(void*, const void*, size_t, const void*);
  int (*encode_map)(void*, int, uint32_t, void*, const int64_t*, const int64_t*, const uint32_t*,
                    const uint32_t*, int, int, int, int);
  int (*launch)(const tw_config*, void*, void**, void**);
} tw_driver;
static const struct {
  const char* name;
  void* place;
} tw_symbols[] = {{"cuGetErrorName", &tw_driver.error_name},
                  {"cuCtxGetCurrent", &tw_driver.current_context},
                  {"cuCtxGetId", &tw_driver.context_id},
                  {"cuCtxGetDevice", &tw_driver.context_device},
                  {"cuDeviceGetAttribute", &tw_driver.device_attribute},
                  {"cuModuleLoadData", &tw_driver.load_module},
                  {"cuModuleGetFunction", &tw_driver.module_function},
                  {"cuFuncSetAttribute", &tw_driver.set_attribute},
                  {"cuOccupancyMaxActiveBlocksPerMultiprocessor", &tw_driver.blocks_per_processor},
                  {"cuMemsetD8Async", &tw_driver.fill},
                  {"cuMemcpyAsync", &tw_driver.copy},
                  {"cuTensorMapEncodeTiled", &tw_driver.encode_map},
                  {"cuLaunchKernelEx", &tw_driver.launch}};  // The last shows that all were found.

// The code in one context. It is never unloaded, since a graph may still refer to it.
typedef struct {
  unsigned long long id;
  int is_ready;
  void *modules[TW_CUBINS + 1], *functions[TW_KERNELS + 1];
  int resident[TW_KERNELS + 1];
} tw_context;

enum { TW_MOST_CONTEXTS = 64 };
static pthread_mutex_t tw_mutex = PTHREAD_MUTEX_INITIALIZER;
static tw_context tw_contexts[TW_MOST_CONTEXTS];
static int tw_context_count;

static int tw_check(tw_call* call, int result) {
  const char* name = "the CUDA driver gave an error that it cannot name";
  const char* known = 0;
  if (result == 0) return 1;
  if (result == 209)  // CUDA_ERROR_NO_BINARY_FOR_GPU
    return tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "the export is for another architecture than this GPU's");
  if (tw_driver.error_name(result, &known) == 0 && known) name = known;
  return tw_fail(call, TILEWRIGHT_ERROR_DRIVER, name);
}

static int tw_open_driver(tw_call* call) {
  if (tw_driver.launch) return 1;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "libcuda.so.1 cannot be opened");
  for (size_t i = 0; i < sizeof tw_symbols / sizeof *tw_symbols; ++i) {
    void* found = dlsym(library, tw_symbols[i].name);
    if (!found) return tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "the driver is older than CUDA 12");
    __builtin_memcpy(tw_symbols[i].place, &found, sizeof found);
  }
  return 1;
}

static int tw_load(tw_call* call, tw_context* context) {
  int device = 0, processors = 0;
  if (!tw_check(call, tw_driver.context_device(&device)) ||
      !tw_check(call, tw_driver.device_attribute(&processors, TW_PROCESSOR_COUNT, device)))
    return 0;
  for (int i = 0; i < TW_KERNELS; ++i) {
    const tw_kernel* kernel = &tw_kernels[i];
    void **module = &context->modules[kernel->cubin], **function = &context->functions[i];
    const unsigned cluster = kernel->cluster[0] * kernel->cluster[1] * kernel->cluster[2];
    const int shared = (int)kernel->shared_bytes;
    int blocks = 0;
    if ((!*module && !tw_check(call, tw_driver.load_module(module, tw_cubins[kernel->cubin]))) ||
        !tw_check(call, tw_driver.module_function(function, *module, kernel->name)) ||
        !tw_check(call, tw_driver.set_attribute(*function, TW_MOST_SHARED_BYTES, shared)) ||
        (cluster > TW_PORTABLE_CLUSTER &&
         !tw_check(call, tw_driver.set_attribute(*function, TW_ALLOWS_LARGE_CLUSTERS, 1))) ||
        !tw_check(call, tw_driver.blocks_per_processor(&blocks, *function, (int)kernel->threads, (size_t)shared)))
      return 0;
    // With none, a persistent grid would be empty and the launch would not get to fail.
    context->resident[i] = (blocks > 1 ? blocks : 1) * processors;
  }
  return context->is_ready = 1;
}

static int tw_find_context(tw_call* call) {
  void* current = 0;
  unsigned long long id = 0;
  if (!tw_open_driver(call)) return 0;
  if (tw_driver.current_context(&current) != 0 || !current)
    return tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "no CUDA context is current on this thread");
  if (!tw_check(call, tw_driver.context_id(current, &id))) return 0;
  int i = 0;
  while (i < tw_context_count && tw_contexts[i].id != id) ++i;
  if (i == TW_MOST_CONTEXTS)
    return tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "the export has been used in too many CUDA contexts");
  if (i == tw_context_count) tw_contexts[tw_context_count++].id = id;
  call->state = &tw_contexts[i];
  return tw_contexts[i].is_ready || tw_load(call, &tw_contexts[i]);
}

static void tw_begin(tw_call* call) {
  if (!tw_runs(call)) return;
  pthread_mutex_lock(&tw_mutex);
  tw_find_context(call);
  pthread_mutex_unlock(&tw_mutex);
}

TW_HELPER void tw_clear(tw_call* call, void* memory, int64_t bytes) {
  if (bytes > 0) tw_check(call, tw_driver.fill(memory, 0, (size_t)bytes, call->queue));
}

TW_HELPER void tw_copy(tw_call* call, void* to, const void* from, int64_t bytes) {
  if (bytes > 0) tw_check(call, tw_driver.copy(to, from, (size_t)bytes, call->queue));
}

TW_HELPER int64_t tw_resident(tw_call* call, int kernel) {
  return ((const tw_context*)call->state)->resident[kernel];
}

// Copies move bits, so only the size of an element matters. The L2 cache fetches 256 bytes at once.
static int tw_encode(tw_call* call, const tw_map* map, void* encoded) {
  static const uint32_t steps[] = {1, 1, 1, 1, 1};
  const int type = map->element_bytes == 8 ? 4 : map->element_bytes / 2;
  const int swizzle = map->swizzle_bytes == 128 ? 3 : map->swizzle_bytes / 32;
  return tw_check(call, tw_driver.encode_map(encoded, type, (uint32_t)map->rank, map->base, map->extents,
                                             map->stride_bytes, map->box, steps, 0, swizzle, 3, 0));
}

// The driver copies the arguments, maps included, before it returns.
TW_HELPER void tw_launch(tw_call* call, int number, const int64_t* grid, const tw_map* maps,
                         void** tensors, int64_t* scalars) {
  const tw_kernel* kernel = &tw_kernels[number];
  const unsigned* cluster = kernel->cluster;
  uint64_t encoded[TW_MOST_MAPS + 1][16] __attribute__((aligned(128)));
  void* arguments[TW_MOST_ARGUMENTS + 1];
  tw_attribute attributes[3];
  unsigned count = 0;
  if (grid[0] > INT32_MAX || grid[1] > UINT16_MAX || grid[2] > UINT16_MAX) {
    tw_fail(call, TILEWRIGHT_ERROR_SIZE, "the grid is larger than a GPU allows");
    return;
  }
  void** next = arguments;
  for (int i = 0; i < kernel->maps; ++i) {
    if (!tw_encode(call, &maps[i], *next++ = encoded[i])) return;
  }
  for (int i = 0; i < kernel->tensors; ++i) *next++ = &tensors[i];
  for (int i = 0; i < kernel->scalars; ++i) *next++ = &scalars[i];
  if (kernel->is_cooperative) attributes[count++] = (tw_attribute){TW_COOPERATIVE, {1}};
  if (kernel->is_dependent) attributes[count++] = (tw_attribute){TW_DEPENDENT, {1}};
  if (cluster[0] * cluster[1] * cluster[2] > 1)
    attributes[count++] = (tw_attribute){TW_CLUSTER, {cluster[0], cluster[1], cluster[2]}};
  const tw_config config = {{(unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2]},
                            {kernel->threads, 1, 1}, kernel->shared_bytes, call->queue, attributes, count};
  tw_check(call, tw_driver.launch(&config, ((tw_context*)call->state)->functions[number], arguments, 0));
}
)";

/// As a string, which compilers read far faster than a list of numbers.
std::string print_cubin(std::string_view binary, size_t number) {
  constexpr size_t kPerLine = 64;
  std::string text =
      format("\nstatic const char tw_cubin_{}[] __attribute__((aligned(64))) =", number);
  for (size_t at = 0; at < binary.size(); at += kPerLine)
    text += "\n    " + literal(binary.substr(at, kPerLine));
  return text + ";\n";
}

}  // namespace

BackEnd print_for_cuda(const Bundle& bundle) {
  std::string cubins;
  std::string names;
  std::string kernels;
  size_t count = 0;
  size_t most_maps = 0;
  size_t most_arguments = 0;
  for (size_t i = 0; i < bundle.programs.size(); ++i) {
    const Program& program = bundle.programs[i].program;
    cubins += print_cubin(
        cuda::build_cubin(print_cuda(program, bundle.target.gpu), bundle.target.architecture(),
                          bundle.toolchain->nvrtc_path, bundle.toolchain->cache)
            .binary,
        i);
    names += format("tw_cubin_{}, ", i);
    for (const Launch& kernel : program.kernels) {
      const size_t maps = kernel.tensor_maps.size();
      kernels += format("    {{{}, {}, {}, {}, {{{}, {}, {}}}, {:d}, {:d}, {}, {}, {}}},\n", i,
                        literal(kernel.name), kernel.threads, kernel.shared_bytes,
                        kernel.cluster[0], kernel.cluster[1], kernel.cluster[2], kernel.cooperative,
                        kernel.dependent, maps, kernel.tensors.size(), kernel.scalars.size());
      most_maps = std::max(most_maps, maps);
      most_arguments =
          std::max(most_arguments, maps + kernel.tensors.size() + kernel.scalars.size());
      ++count;
    }
  }
  const std::pair<std::string_view, int64_t> constants[] = {
      {"CUBINS", std::ssize(bundle.programs)},
      {"KERNELS", count},
      {"MOST_MAPS", most_maps},
      {"MOST_ARGUMENTS", most_arguments},
      {"PROCESSOR_COUNT", cuda::kDeviceMultiprocessorCount},
      {"MOST_SHARED_BYTES", cuda::kFunctionMaxDynamicSharedBytes},
      {"ALLOWS_LARGE_CLUSTERS", cuda::kFunctionAllowsLargeClusters},
      {"PORTABLE_CLUSTER", cuda::kLargestPortableCluster},
      {"COOPERATIVE", cuda::kLaunchCooperative},
      {"DEPENDENT", cuda::kLaunchProgrammaticSerialization},
      {"CLUSTER", cuda::kLaunchClusterDimension}};
  std::string launcher(kDeclarations);
  for (const auto& [name, value] : constants) launcher += format("#define TW_{} {}\n", name, value);
  launcher += format(
      "static const char* const tw_cubins[] = {{{}0}};\n"
      "static const tw_kernel tw_kernels[] = {{\n{}    {{0}}}};\n{}",
      names, kernels, kLauncher);
  return {cubins, launcher};
}

}  // namespace tilewright::exporting
