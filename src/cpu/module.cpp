#include "cpu/module.h"

#include <dlfcn.h>

#include <atomic>
#include <cfenv>
#include <cstring>
#include <mutex>

#include "cpu/processor.h"
#include "cpu/thread_pool.h"
#include "runtime/host.h"
#include "support/check.h"
#include "support/files.h"

namespace tilewright::cpu {
namespace {

constexpr int kOutOfMemory = -1;

/// The calling thread's memory for a block. Null if there is not enough.
void* block_memory(size_t bytes) {
  thread_local Handle memory;
  thread_local size_t size = 0;
  if (memory && size >= bytes) return memory.get();
  memory = nullptr;
  try {
    memory = Host::get().allocate(size = bytes);
  } catch (const Error&) {
    return nullptr;
  }
  return std::memset(memory.get(), 0, bytes);
}

/// On x86, stores that go past the caches are ordered by nothing less.
void finish_streamed_stores() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

/// A caller may have asked for another rounding, or for subnormals to be flushed.
class UsualArithmetic {
 public:
  UsualArithmetic() {
    if (is_usual()) return;
    std::fegetenv(&callers_.emplace());
    std::fesetenv(FE_DFL_ENV);
  }
  UsualArithmetic(const UsualArithmetic&) = delete;
  ~UsualArithmetic() {
    if (callers_) std::fesetenv(&*callers_);
  }

 private:
  /// To save the whole environment takes longer than a small block.
  static bool is_usual() {
#ifdef __x86_64__
    constexpr unsigned kFlags = 0x3F, kDefault = 0x1F80;
    return (__builtin_ia32_stmxcsr() & ~kFlags) == kDefault;
#else
    return false;
#endif
  }

  std::optional<std::fenv_t> callers_;
};

/// A graph may outlive the kernel whose launch it has captured, and so keeps this.
class Library {
 public:
  Library(const Plan& plan, std::string binary, Cpu cpu, std::vector<Failure> failures, Loc loc)
      : binary_(std::move(binary)),
        cpu_(cpu),
        failures_(std::move(failures)),
        loc_(std::move(loc)) {
    for (const Plan::Launch& launch : plan.launches)
      kernels_.push_back({nullptr, static_cast<size_t>(launch.geometry.shared_bytes)});
  }

  void load() {
    if (is_loaded_) return;
    const std::lock_guard lock(mutex_);
    // cppcheck-suppress identicalConditionAfterEarlyExit ; another thread may have loaded it.
    if (is_loaded_) return;
    if (cpu_.variant == Cpu::Wasm) {
      throw ArgumentError(loc_, "this kernel was compiled for `cpu:wasm`, which cannot run here")
          .hint("export it and load it from JavaScript, or compile it for `cpu`");
    }
    if (!host_cpu().has(cpu_.variant)) {
      throw ArgumentError(
          loc_, format("this kernel was compiled for `cpu:{}`, which this processor cannot run",
                       cpu_.name()))
          .hint(format("compile it for `cpu`, which here means `cpu:{}`", quickest_cpu().name()));
    }
    const TemporaryFolder folder;
    void* handle = dlopen(folder.write("kernel.so", binary_).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): the message is kept per thread
      throw CompileError(loc_, format("cannot load the compiled kernel: {}", dlerror()))
          .hint("TMPDIR must allow programs to run, and the C compiler must be this machine's");
    }
    handle_.reset(handle, dlclose);
    for (size_t i = 0; i < kernels_.size(); ++i) {
      kernels_[i].run_block =
          reinterpret_cast<BlockFunction*>(dlsym(handle, entry_name(i).c_str()));
      TILE_CHECK(kernels_[i].run_block != nullptr);
    }
    is_loaded_ = true;
  }

  void run(size_t number, std::array<int64_t, 3> grid, void* const* tensors,
           const int64_t* scalars) const {
    const Kernel& kernel = kernels_[number];
    int64_t blocks = 0;
    if (__builtin_mul_overflow(grid[0] * grid[1], grid[2], &blocks))
      throw ArgumentError(
          loc_, format("the grid ({}, {}, {}) has too many blocks", grid[0], grid[1], grid[2]));
    std::atomic<int> failure = 0;
    share_out(blocks, blocks > 1 ? thread_count() : 1, [&](int64_t begin, int64_t end) {
      const UsualArithmetic usual;
      void* memory = block_memory(kernel.memory_bytes);
      int status = memory == nullptr ? kOutOfMemory : 0;
      auto x = static_cast<int>(begin % grid[0]);
      auto y = static_cast<int>(begin / grid[0] % grid[1]);
      auto z = static_cast<int>(begin / grid[0] / grid[1]);
      for (int64_t block = begin; block < end && status == 0; ++block) {
        status = kernel.run_block(tensors, scalars, memory, x, y, z);
        if (++x < grid[0]) continue;
        x = 0;
        if (++y == grid[1]) y = 0, ++z;
      }
      finish_streamed_stores();
      if (status != 0) failure = status;
      return status == 0;
    });
    if (failure == kOutOfMemory)
      throw Error(loc_, format("cannot allocate {} bytes for a block", kernel.memory_bytes));
    if (failure != 0) report(failures_.at(failure - 1));
  }

 private:
  struct Kernel {
    BlockFunction* run_block;
    size_t memory_bytes;
  };

  [[noreturn]] static void report(const Failure& failure) {
    const Loc loc = Loc::in(failure.file, failure.line);
    if (!failure.is_deadlock)
      throw CheckError("assertion", loc, "assertion failed: " + failure.message);
    throw CheckError("deadlock", loc, "deadlock: " + failure.message)
        .hint(
            "target `sim` shows what each warp awaits; if it finds no deadlock, the roles are more "
            "entangled than `cpu` can follow");
  }

  std::string binary_;
  Cpu cpu_;
  std::vector<Failure> failures_;
  Loc loc_;
  std::vector<Kernel> kernels_;
  std::mutex mutex_;
  std::atomic<bool> is_loaded_ = false;
  Handle handle_;
};

class CpuModule final : public Module {
 public:
  explicit CpuModule(std::shared_ptr<Library> library) : library_(std::move(library)) {}

  std::array<int64_t, 3> largest_grid() const override { return {INT32_MAX, INT32_MAX, INT32_MAX}; }

  int resident_blocks(size_t /*kernel*/, DeviceId /*device*/, Caller* /*caller*/) override {
    library_->load();
    return 1;
  }

  void launch(const Dispatch& dispatch, DeviceId /*device*/,
              const LaunchOptions& options) override {
    if (options.stream == nullptr) {
      return run_blocking(options.caller, [this, &dispatch] {
        library_->run(dispatch.kernel, dispatch.grid, dispatch.tensors.data(),
                      dispatch.scalars.data());
      });
    }
    Host::enqueue(options.stream,
                  [library = library_, kernel = dispatch.kernel, grid = dispatch.grid,
                   tensors = std::vector(dispatch.tensors.begin(), dispatch.tensors.end()),
                   scalars = std::vector(dispatch.scalars.begin(), dispatch.scalars.end())] {
                    library->run(kernel, grid, tensors.data(), scalars.data());
                  });
  }

 private:
  std::shared_ptr<Library> library_;
};

}  // namespace

std::unique_ptr<Module> make_module(const Plan& plan, std::string library, Cpu cpu,
                                    std::vector<Failure> failures, const Loc& loc) {
  return std::make_unique<CpuModule>(
      std::make_shared<Library>(plan, std::move(library), cpu, std::move(failures), loc));
}

}  // namespace tilewright::cpu
