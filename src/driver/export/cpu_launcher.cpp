// The kernels for a CPU, and C that does what `cpu/module.cpp` does.
#include <algorithm>

#include "cpu/c_compiler.h"
#include "cpu/prelude.h"
#include "cpu/printer.h"
#include "driver/export/text.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::exporting {
namespace {

/// In place of the flags that `cpu/c_compiler.cpp` gives.
constexpr std::string_view kBeforeKernels =
    R"(#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "these kernels state their own arithmetic: build this file without -ffast-math or any part of it"
#endif
#pragma GCC diagnostic push
#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#pragma clang fp contract(off)
#else
#pragma GCC optimize("wrapv", "no-strict-aliasing", "fp-contract=off", "no-tree-vectorize")
#pragma GCC push_options
)";

/// gcc has no name for all of its warnings.
constexpr std::string_view kWarnings[] = {"aggressive-loop-optimizations",
                                          "array-bounds",
                                          "bool-compare",
                                          "bool-operation",
                                          "int-in-bool-context",
                                          "int-to-pointer-cast",
                                          "maybe-uninitialized",
                                          "misleading-indentation",
                                          "overflow",
                                          "parentheses",
                                          "pointer-sign",
                                          "psabi",
                                          "restrict",
                                          "sign-compare",
                                          "strict-aliasing",
                                          "stringop-overflow",
                                          "stringop-overread",
                                          "tautological-compare",
                                          "type-limits",
                                          "uninitialized",
                                          "unused-but-set-parameter",
                                          "unused-but-set-variable",
                                          "unused-function",
                                          "unused-label",
                                          "unused-local-typedefs",
                                          "unused-parameter",
                                          "unused-value",
                                          "unused-variable"};

constexpr std::string_view kLauncher = R"(
// The caller may have asked for another rounding, or for subnormals to be flushed.
#if defined(__x86_64__)
static uint64_t tw_swap_arithmetic(uint64_t next) {
  const uint64_t old = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr((unsigned)next);
  __builtin_ia32_sfence();  // Stores that go past the caches are ordered by nothing less.
  return old;
}
#define TW_USUAL_ARITHMETIC 0x1F80
#elif defined(__aarch64__)
static uint64_t tw_swap_arithmetic(uint64_t next) {
  uint64_t old;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(next) : "memory");
  return old;
}
#define TW_USUAL_ARITHMETIC 0
#else
static uint64_t tw_swap_arithmetic(uint64_t next) { return next; }
#define TW_USUAL_ARITHMETIC 0
#endif

typedef struct {
  int kernel, threads, failure;
  int64_t blocks, next;
  const int64_t *grid, *scalars;
  void* const* tensors;
  u8* memory;
} tw_job;

// Each thread draws runs of blocks, which shrink towards the end. So one that starts late, or only
// after the others have ended, holds nothing up.
static void tw_work(void* given, int thread) {
  tw_job* job = (tw_job*)given;
  const int64_t* grid = job->grid;
  const uint64_t callers = tw_swap_arithmetic(TW_USUAL_ARITHMETIC);
  int failure = 0;
  while (!failure && !__atomic_load_n(&job->failure, __ATOMIC_RELAXED)) {
    const int64_t left = job->blocks - __atomic_load_n(&job->next, __ATOMIC_RELAXED);
    const int64_t count = tw_max(left / (4 * (int64_t)job->threads), 1);
    const int64_t first = __atomic_fetch_add(&job->next, count, __ATOMIC_RELAXED);
    if (first >= job->blocks) break;
    int x = (int)(first % grid[0]), y = (int)(first / grid[0] % grid[1]);
    int z = (int)(first / grid[0] / grid[1]);
    for (int64_t i = tw_min(count, job->blocks - first); i > 0 && !failure; --i) {
      failure = tw_kernels[job->kernel](job->tensors, (const i64*)job->scalars,
                                        job->memory + (size_t)thread * TW_BLOCK_BYTES, x, y, z);
      if (++x < grid[0]) continue;
      x = 0;
      if (++y == grid[1]) y = 0, ++z;
    }
  }
  tw_swap_arithmetic(callers);
  if (failure) __atomic_store_n(&job->failure, failure, __ATOMIC_RELAXED);
}

// No macro shows that clang may reorder arithmetic, so this sum does.
__attribute__((noinline)) static int tw_rounds_each_step(void) {
  volatile float small = 0.25f;
  return small + 0x1.8p23f - 0x1.8p23f == 0;
}

static void tw_begin(tw_call* call) {
  call->state = tw_take(call, (int64_t)call->threads * TW_BLOCK_BYTES);
  if (tw_runs(call) && !(TW_IS_SUPPORTED)) tw_fail(call, TILEWRIGHT_ERROR_DEVICE, TW_UNSUPPORTED);
  if (!tw_runs(call)) return;
  const uint64_t callers = tw_swap_arithmetic(TW_USUAL_ARITHMETIC);
  if (!tw_rounds_each_step()) tw_fail(call, TILEWRIGHT_ERROR_DEVICE, "the export was built with a part of -ffast-math");
  tw_swap_arithmetic(callers);
}

TW_HELPER void tw_clear(tw_call* call, void* memory, int64_t bytes) {
  (void)call;
  if (bytes > 0) __builtin_memset(memory, 0, (size_t)bytes);
}

TW_HELPER void tw_copy(tw_call* call, void* to, const void* from, int64_t bytes) {
  (void)call;
  if (bytes > 0) __builtin_memmove(to, from, (size_t)bytes);
}

TW_HELPER int64_t tw_resident(tw_call* call, int kernel) { return (void)call, (void)kernel, 1; }

TW_HELPER void tw_launch(tw_call* call, int kernel, const int64_t* grid, const tw_map* maps,
                         void** tensors, int64_t* scalars) {
  const tilewright_threads* pool = (const tilewright_threads*)call->queue;
  (void)maps;
  if (tw_max(grid[0], tw_max(grid[1], grid[2])) > INT32_MAX ||
      (double)grid[0] * (double)grid[1] * (double)grid[2] > 0x1p62) {
    tw_fail(call, TILEWRIGHT_ERROR_SIZE, "the grid has too many blocks");
    return;
  }
  const int64_t blocks = grid[0] * grid[1] * grid[2];
  tw_job job = {kernel, (int)tw_min(call->threads, blocks), 0, blocks, 0, grid, scalars, tensors,
                (u8*)call->state};
  if (job.threads == 1) {
    tw_work(&job, 0);
  } else {
    pool->parallel_for(pool->pool, job.threads, tw_work, &job);
  }
  if (job.failure) tw_fail(call, TILEWRIGHT_ERROR_KERNEL, tw_failures[job.failure]);
}
)";

/// The kernels alone are built for the variant, so the launcher can ask whether it is there.
struct Extensions {
  std::string for_gcc, for_clang;
  std::string family = "1";  ///< A condition for the preprocessor.
  std::string test = "1";    ///< One for the launcher.

  explicit Extensions(Cpu cpu) {
    for (const std::string& name : cpu::x86_extensions(cpu)) {
      for_clang = for_gcc += (for_gcc.empty() ? "" : ",") + name;
      // clang 14 cannot ask for F16C, which every processor with AVX2 has.
      if (name != "f16c") test += format(" && __builtin_cpu_supports(\"{}\")", name);
    }
    if (cpu.is_x86()) family = "defined(__x86_64__)", test = "__builtin_cpu_init(), " + test;
    if (cpu.is_arm()) family = "defined(__aarch64__)";
    if (cpu.variant == Cpu::Wasm) family = "defined(__wasm_simd128__)";
    if (cpu.variant == Cpu::NeonDot) for_gcc = "arch=armv8.2-a+dotprod", for_clang = "dotprod";
  }
};

}  // namespace

BackEnd print_for_cpu(const Bundle& bundle) {
  const Cpu cpu = bundle.target.cpu;
  cpu::Prelude prelude(cpu);
  std::vector<cpu::Failure> failures;
  std::string kernels;
  std::string entries;
  int64_t block_bytes = 0;
  int count = 0;
  for (const Bundle::Lowered& lowered : bundle.programs) {
    for (const Launch& kernel : lowered.program.kernels) {
      const std::string entry = format("tw_kernel_{}", count++);
      kernels += format("\nstatic tw_kernel {};", entry);
      kernels += cpu::print_kernel(kernel, entry, prelude, failures);
      entries += entry + ", ";
      block_bytes = std::max(block_bytes, round_up(kernel.shared_bytes, 256));
    }
  }

  const Extensions extensions(cpu);
  const bool extends = !extensions.for_gcc.empty();
  std::string text = format("#if !({})\n#error \"this file was exported for {}\"\n#endif\n{}",
                            extensions.family, bundle.target.str(), kBeforeKernels);
  text += "#pragma GCC diagnostic ignored \"-Wpragmas\"\n";
  for (const std::string_view warning : kWarnings)
    text += format("#pragma GCC diagnostic ignored \"-W{}\"\n", warning);
  text += "#endif\n";
  if (extends) {
    text += format(R"(#ifdef __clang__
#pragma clang attribute push(__attribute__((target("{}"))), apply_to = function)
#else
#pragma GCC target("{}")
#endif
)",
                   extensions.for_clang, extensions.for_gcc);
  }
  text += prelude.text();
  text += "\ntypedef int tw_kernel(void* const*, const i64*, u8*, int, int, int);\n" + kernels;
  text +=
      format("\n#ifndef __clang__\n#pragma GCC pop_options\n{}#endif\n#pragma GCC diagnostic pop\n",
             extends ? "#else\n#pragma clang attribute pop\n" : "");

  std::string causes;
  for (const auto& [is_deadlock, file, line, message] : failures) {
    causes += ",\n    " + literal(format("{}:{}: {}: {}", file.substr(file.rfind('/') + 1), line,
                                         is_deadlock ? "deadlock" : "assertion failed", message));
  }
  return {text,
          format(R"(
static tw_kernel* const tw_kernels[] = {{{}0}};
static const char* const tw_failures[] = {{0{}}};
#define TW_BLOCK_BYTES {}
#define TW_IS_SUPPORTED {}
#define TW_UNSUPPORTED "this processor cannot run code for {}"
{})",
                 entries, causes, block_bytes, extensions.test, bundle.target.str(), kLauncher)};
}

}  // namespace tilewright::exporting
