// Random choices that are the same with every compiler and standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace tilewright::fuzz {

/// Make one choice in a statement: C++ leaves the order in which operands are evaluated open.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  /// SplitMix64.
  uint64_t bits() {
    uint64_t x = state_ += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  /// Both ends included.
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }
  bool percent(int chance) { return between(0, 99) < chance; }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[bits() % options.size()];
  }
  template <class T>
  T pick(const std::vector<T>& options) {
    return options[bits() % options.size()];
  }

 private:
  uint64_t state_;
};

}  // namespace tilewright::fuzz
