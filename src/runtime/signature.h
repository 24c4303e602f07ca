// From the arguments of a call to checked pointers and sizes.
#pragma once

#include "ir/program.h"
#include "runtime/formula.h"
#include "tilewright/launch.h"

namespace tilewright {

/// Memory that a call has allocated, and that holds nothing yet.
struct Blank {
  void* data;
  size_t bytes;
  bool is_output;
};

/// One call, once its arguments have been accepted.
struct Invocation {
  SymbolValues values;
  std::pmr::vector<void*> tensors;  ///< For each parameter; then, once they exist, the workspaces.
  std::pmr::vector<Blank> blanks;
  DeviceId device;
};

/// The guards that a call fails, a bit for each. Any past the 64th share the last bit.
using GuardSet = uint64_t;

/// What a program demands of a call, in tables that are quick to check. All variants share it.
class Signature {
 public:
  explicit Signature(const Program& program) : Signature(program, guards(program)) {}
  Signature(const Program& program, const std::vector<Guard>& wishes);

  /// Checks the arguments, finds the dynamic sizes, and allocates each `NewTensor`. Throws an
  /// `ArgumentError` that names the parameter.
  Invocation bind(std::span<const Argument> arguments, DeviceId::Kind kind,
                  const LaunchOptions& options, Arena& arena) const;

  GuardSet failed_guards(const Invocation& call) const;
  /// A flag for each guard.
  std::vector<bool> flags(GuardSet failed) const;
  /// Whether every grid is empty.
  bool launches_nothing(const Invocation& call) const;

  const Symbols& symbols() const { return symbols_; }

 private:
  struct Slot {
    Parameter parameter;
    int symbol = 0;  ///< Of a scalar.
    std::vector<Formula> shape, strides;
  };
  struct Check {
    Formula condition;
    Requirement source;
  };
  struct Assumption {
    Guard::Wish wish;
    size_t parameter;
    Formula condition;
    uintptr_t low_bits;  ///< Of the address, which should be zero.
  };
  struct Given;

  void conform(Given& tensor, SymbolValues& values, Arena& arena) const;
  void solve_sizes(std::span<const Given> tensors, SymbolValues& values) const;
  void check_layout(const Given& tensor, const SymbolValues& values) const;
  /// The parameters whose memory meets another's, where one of the two is written.
  std::pmr::vector<size_t> overlapping(const Invocation& call) const;

  std::string name_;
  bool takes_any_shape_;
  Symbols symbols_;
  std::vector<Slot> slots_;
  std::vector<Check> checks_;
  std::vector<Assumption> guards_;
  std::vector<std::vector<Formula>> grids_;
};

/// The extents of a tensor that is about to be allocated. Throws an `ArgumentError` that names it
/// if one is negative, or if it would be absurdly large.
std::pmr::vector<int64_t> new_shape(std::string_view name, const std::vector<Formula>& shape,
                                    const SymbolValues& values, Arena& arena);
size_t bytes_of(Type type, std::span<const int64_t> shape);

}  // namespace tilewright
