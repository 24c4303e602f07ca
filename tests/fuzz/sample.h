// A random valid program, with arguments to run it on.
#pragma once

#include <set>

#include "ir/program.h"

namespace tilewright::fuzz {

/// A tensor in the middle of more memory, all of it random, so that a stray store shows.
struct Memory {
  std::vector<uint8_t> bytes;
  size_t start = 0;  ///< Of the tensor, in bytes.
  std::vector<int64_t> shape, strides;
};

struct Sample {
  Program program;
  std::vector<Memory> tensors;  ///< For each parameter; empty for a scalar.
  std::vector<Binding> sizes;   ///< The values of the scalars and the dynamic sizes.
  std::vector<uint64_t> steps;  ///< The parts of the program that can be left out.
  uint64_t schedule = 0;        ///< The simulator's; 0 is its fixed one.
  std::set<std::string> features;
};

/// Leaving a step out changes the others as little as possible, which is how failures are reduced.
Sample generate(uint64_t seed, const std::set<uint64_t>& left_out = {});

}  // namespace tilewright::fuzz
