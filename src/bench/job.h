// What a case comes to: calls of the library's operators, on inputs that a seed determines.
#pragma once

#include "ops/table.h"

namespace tilewright::bench {

/// A tensor whose every element is a function of its place, so the host knows it without a copy.
struct Input {
  enum Fill : uint8_t {
    Normal,      ///< About N(0, 1), times a power of two from 1/4 to 4 for each 128; or any bits.
    Powers,      ///< Of two, from 2^-10 to 2^-3.
    Scales,      ///< Any positive numbers of that size.
    Below,       ///< Integers from 0 up to the `number`.
    EveryBf16,   ///< Each row has the next finite `bf16` as its largest magnitude.
    Boundaries,  ///< Likewise the next of 448 * 2^j and its two neighbours in `f32`.
    Exactly,     ///< The `number`.
    Uniform,     ///< Each row has distinct experts among so many, all of them as likely;
    Zipf,        ///< or each as likely as the inverse of its place;
    SingleHot,   ///< or always the first.
    Earlier,     ///< The next result of the call before.
    Counting,    ///< 0, 1, 2 and so on.
  };

  Type type;
  std::vector<int64_t> shape;
  Fill fill = Normal;
  int64_t number = 0;

  static constexpr int64_t kMostSlots = 1024;
  bool names_experts() const { return fill == Uniform || fill == Zipf || fill == SingleHot; }
};

struct Step {
  using Value = ops::Operator::ValueWith<Input, std::string>;

  /// Flags are false, and all else is absent.
  explicit Step(const ops::Operator& entry);
  /// The operator must be in the library's table.
  Step(std::string_view name, std::initializer_list<std::pair<std::string_view, Value>> given);

  size_t position(std::string_view parameter) const;
  Value& operator[](std::string_view parameter) { return values[position(parameter)]; }
  const Value& operator[](std::string_view parameter) const { return values[position(parameter)]; }

  /// The values, with each tensor as `convert(position, input)` gives it. They point into this.
  template <class Tensor, class Convert>
  std::vector<ops::Operator::ValueWith<Tensor>> with_tensors(Convert convert) const {
    std::vector<ops::Operator::ValueWith<Tensor>> result;
    for (const Value& value : values) {
      std::visit(
          [&]<class T>(const T& given) {
            if constexpr (std::is_same_v<T, Input>) {
              result.emplace_back(convert(result.size(), given));
            } else {
              result.emplace_back(given);
            }
          },
          value);
    }
    return result;
  }

  const ops::Operator* op;
  std::vector<Value> values;  ///< One for each parameter.
};

/// Null if the library has none of that name.
const ops::Operator* find_operator(std::string_view name);

struct Job {
  std::vector<Step> steps;  ///< They are timed together.
  /// How a product's operands are scaled, which a flat list does not say.
  std::string scheme;
  /// If not, it is only checked, at far more places.
  bool is_timed = true;
};

/// One for each step. Throws an `ArgumentError` for some of what the operators would refuse.
std::vector<ops::Reference> references(const Job& job, uint32_t seed);
/// That of one parameter's tensor.
uint32_t seed_of(uint32_t seed, size_t step, size_t position);

struct Cost {
  int64_t rows = 0;  ///< Of the first tensor: M.
  double flops = 0;
  Type multiplied = f32;
  double moved_bytes = 0;   ///< Each input and each last result, once.
  double idle_bytes = 0;    ///< About what idle experts hold, which is left out of that.
  double memory_bytes = 0;  ///< All those, the results between, and the workspaces.
};

Cost cost_of(const Job& job);

}  // namespace tilewright::bench
