// One call of an operator: it checks the arguments, allocates, and launches.
#pragma once

#include "ops/library.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

using Shape = std::vector<int64_t>;

inline constexpr std::array kFloats{bf16, f16, f32};
inline constexpr std::array kIndices{i32, i64};
/// Kernels count rows and columns in 32 bits, and a tile may reach past the last.
inline constexpr int64_t kLongestSide = INT32_MAX - (1 << 20);

/// The shape of `tensor`, with another last extent.
Shape with_columns(const TensorView& tensor, int64_t columns);
/// That of a tensor with an element for each row of `tensor`.
Shape rows_of(const TensorView& tensor);
Strided as_matrix(const Array& array);

/// Refuses arguments in an operator's name.
class Checker {
 public:
  Checker(std::string_view name, Loc loc) : name_(name), loc_(std::move(loc)) {}

  [[noreturn]] void refuse(std::string_view problem) const;
  /// The position of `given` among the choices.
  size_t choose(std::string_view name, std::string_view given,
                const std::vector<std::string_view>& choices) const;
  void expect_type(std::string_view name, Type given, std::span<const Type> types) const;
  void expect_shape(std::string_view name, const TensorView& tensor, const Shape& shape,
                    std::string_view reason = "") const;
  void expect_not_negative(std::string_view name, double value) const;
  void expect_within(std::string_view name, int64_t value, int64_t least, int64_t most) const;

 protected:
  std::string_view name() const { return name_; }
  const Loc& loc() const { return loc_; }

 private:
  std::string_view name_;
  Loc loc_;
};

class Call : public Checker {
 public:
  enum Runs : uint8_t { UnlessRehearsed, Always };

  /// The call runs where `first` is.
  Call(std::string_view name, const TensorView& first, const LaunchOptions& options, const Loc& loc,
       Runs runs = UnlessRehearsed);

  const Machine& machine() const { return machine_; }
  /// In a rehearsal, an operator launches the kernels for every number of rows.
  bool is_rehearsal() const { return rehearsal_ != nullptr; }

  /// Refuses one of another type or device, or whose sizes or strides no kernel takes.
  void expect_usable(std::string_view name, const TensorView& tensor,
                     std::span<const Type> types) const;
  /// The tensor as a matrix, with any strides. It is copied if it has no such form.
  Strided matrix(std::string_view name, const TensorView& tensor, std::span<const Type> types);
  /// The same with neighbours in a row adjacent, and rows apart.
  Strided rows(std::string_view name, const TensorView& tensor, std::span<const Type> types);
  Strided rows(const Strided& matrix);
  /// And with no gaps between its rows.
  Strided dense(const Strided& matrix);
  /// As one row of floats.
  Strided vector(std::string_view name, const MaybeTensor& tensor, int64_t length);

  Array output(Type type, Shape shape);
  Strided workspace(Type type, int64_t rows, int64_t columns);
  /// Into a dense matrix of as many elements, with a cast.
  void gather(const Strided& from, const Strided& to);
  void scatter(const Strided& dense, const Strided& to);
  void clear(const Strided& dense) const;
  /// It starts only when all earlier work on the stream has ended, and ends before any later.
  void copy(const Strided& from, const Strided& to) const;

  template <class Recipe>
  void launch(const Recipe& recipe, std::initializer_list<Operand> operands) {
    run(kernel_for(recipe, machine_), operands);
  }
  template <class Recipe>
  void launch(const Recipe& recipe, const std::vector<Operand>& operands) {
    run(kernel_for(recipe, machine_), operands);
  }

 private:
  /// A dense copy of a tensor that has more strides than one kernel takes.
  Strided gather_by_parts(const TensorView& tensor);
  void move(const Strided& from, const Strided& to, bool goes_back);
  void run(LazyKernel& kernel, std::span<const Operand> operands);
  void* allocate(int position, Type type, std::span<const int64_t> shape, Handle& memory) const;

  DeviceId device_;
  const LaunchOptions& options_;
  const Machine& machine_;
  Rehearsal* rehearsal_;
  int outputs_ = 0;
  std::vector<Handle> workspaces_;
};

}  // namespace tilewright::ops
