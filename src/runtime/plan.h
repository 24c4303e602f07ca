// The host's part of a lowered program: what to allocate, and what to launch with which arguments.
#pragma once

#include "runtime/signature.h"
#include "runtime/tensor_map.h"

namespace tilewright {

/// Plain data, so that the disk cache can keep it. Tensors are numbered as in `Invocation`.
struct Plan {
  struct Scratch {
    std::string name;
    Type type;
    std::vector<Formula> shape;
    bool cleared = false;

    auto fields() { return std::tie(name, type, shape, cleared); }
  };

  struct Map {
    int tensor = 0;
    TensorMapSpec fixed;  ///< All but the address, the extents and the strides.
    std::vector<Formula> extents, strides_bytes;

    auto fields() { return std::tie(tensor, fixed, extents, strides_bytes); }
  };

  struct Geometry {
    int threads = 0;
    int shared_bytes = 0;
    std::array<int, 3> cluster{1, 1, 1};
    bool cooperative = false;
    bool dependent = false;
  };

  struct Launch {
    std::string name;
    Geometry geometry;
    std::vector<Formula> grid;
    std::vector<Map> maps;
    std::vector<int> tensors;
    std::vector<Formula> scalars;

    auto fields() { return std::tie(name, geometry, grid, maps, tensors, scalars); }
  };

  std::vector<Scratch> workspaces;
  std::vector<Launch> launches;

  auto fields() { return std::tie(workspaces, launches); }
};

Plan make_plan(const Program& lowered, const Symbols& symbols);

/// One launch with all its numbers. The arguments are in the order that the lowered kernel lists.
struct Dispatch {
  size_t kernel;
  std::array<int64_t, 3> grid;
  std::span<const TensorMapSpec> maps;
  std::span<void*> tensors;
  std::span<int64_t> scalars;  ///< Each in its low bytes.
  const SymbolValues& values;
  const Handle& state;  ///< What `Module::begin_call` gave.
};

/// The kernels of a plan, in a form that one kind of device runs. Any thread may use it.
class Module {
 public:
  virtual ~Module() = default;

  /// Gives whatever the module wants to keep from one launch of a call to the next.
  virtual Handle begin_call(std::span<const Blank> /*blanks*/, const LaunchOptions& /*options*/) {
    return {};
  }
  virtual std::array<int64_t, 3> largest_grid() const {
    return {INT32_MAX, UINT16_MAX, UINT16_MAX};
  }
  /// How many blocks of the kernel the device holds at once.
  virtual int resident_blocks(size_t kernel, DeviceId device, Caller* caller) = 0;
  virtual void launch(const Dispatch& dispatch, DeviceId device, const LaunchOptions& options) = 0;
};

/// Takes and clears the workspaces, then launches each kernel whose grid is not empty.
void run(const Plan& plan, Module& module, Device& device, Invocation& call,
         const LaunchOptions& options, Arena& arena);

/// Runs slow work in the way that the caller, if there is one, wants it run.
inline void run_blocking(Caller* caller, const std::function<void()>& work) {
  caller != nullptr ? caller->run_blocking(work) : work();
}

/// Its place among the parameters, which the workspaces follow.
int tensor_number(const Program& program, const Buffer& tensor);

}  // namespace tilewright
