// What a call of a compiled kernel takes.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "tilewright/device.h"
#include "tilewright/type.h"

namespace tilewright {

/// A tensor that the caller owns. One whose elements are narrower than a byte is passed as bytes
/// (or as pairs), so its last extent and its strides count those.
struct TensorView {
  void* data = nullptr;
  Type type;
  std::span<const int64_t> shape;
  const int64_t* strides = nullptr;  ///< In elements. Null means row-major with no gaps.
  DeviceId device;
};

/// Stands for a tensor that the kernel never touches.
struct Absent {};

/// Stands for a tensor to get from `Caller::allocate`, once the other arguments give its shape.
struct NewTensor {};

using Argument = std::variant<Absent, NewTensor, TensorView, int64_t, double>;

/// The services of the framework that makes a call.
class Caller {
 public:
  static constexpr int kWorkspace = -1;

  virtual ~Caller() = default;

  /// Returns an uninitialised row-major tensor on the call's device, aligned to at least 16 bytes.
  /// `parameter` is the position of a `NewTensor`, or `kWorkspace` for memory that may be given
  /// back to a stream-ordered allocator when the call returns. The shape counts logical elements,
  /// even those narrower than a byte.
  virtual void* allocate(int parameter, Type type, std::span<const int64_t> shape) = 0;

  /// Runs work that takes long: a compile or a simulation. An interpreter drops its lock here.
  virtual void run_blocking(const std::function<void()>& work) { work(); }
};

struct LaunchOptions {
  Stream stream = nullptr;
  /// Without one, workspaces come from the device and no argument may be a `NewTensor`.
  Caller* caller = nullptr;
  /// By default the tensors' device; or, if there are none, the target's first.
  std::optional<DeviceId> device;
  /// On the simulator, the seed of a random schedule. With 0, `TILEWRIGHT_SCHEDULE` may give one.
  uint64_t schedule = 0;
};

}  // namespace tilewright
