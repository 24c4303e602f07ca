// What host code asks of a device for each number of rows, noted so that C can ask it again.
#pragma once

#include <map>

#include "driver/export/bundle.h"

namespace tilewright::exporting {

/// Host code runs once for each number of rows, from 0 up, on addresses that have no memory behind
/// them. Each run becomes a list of numbers. Nothing is extrapolated, so the export does exactly
/// what that code did, and refuses a number of rows that was not tried.
///
/// The addresses are multiples of `kAlignment` and of nothing larger, and lie apart. The export
/// demands as much of its caller, so no choice rests on more than is checked.
class Trace {
 public:
  explicit Trace(int tensors) : tensors_(tensors) {}

  /// That of an argument or a result.
  static void* address_of(int tensor);

  /// Starts the next number of rows.
  void begin();
  void set_bytes(int tensor, size_t bytes);
  void* take(size_t bytes);
  void clear(const void* memory, size_t bytes);
  void copy(const void* to, const void* from, size_t bytes);
  /// The kernel must outlive the bundle.
  void launch(const CompiledKernel& kernel, std::span<const Argument> arguments);
  /// This number of rows is an error.
  void refuse();

  /// Gives it all but its name, target and ports. The number of rows is `v[0]`.
  void fill(Bundle& bundle) &&;

 private:
  void add_pointer(const void* pointer);

  int tensors_;
  std::vector<std::vector<int64_t>> lists_;
  int regions_ = 0;  ///< Tensors, and the workspaces of this number of rows.
  int most_regions_ = 0;
  const Toolchain* toolchain_ = nullptr;
  std::map<std::pair<const Program*, GuardSet>, size_t> numbers_;
  std::vector<Bundle::Lowered> programs_;
};

}  // namespace tilewright::exporting
