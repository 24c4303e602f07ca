// Holding a trial's outcomes against its references.
#pragma once

#include "bench/json.h"
#include "bench/trial.h"

namespace tilewright::bench {

/// Row-major places in a matrix: its corners, its centre, those on both sides of 2^31 and 2^32, and
/// then seeded ones up to `count`. All of them if there are no more.
std::vector<int64_t> places_to_check(int64_t rows, int64_t columns, int64_t count);

/// The references are worked out once, however often it looks.
class Check {
 public:
  /// The trial must have run, which shows that the operators take its arguments.
  Check(const Trial& trial, int64_t samples);

  /// At the outcomes as they are now. The record has a `failure` if one has the wrong type or
  /// shape, has an element anywhere that is not finite, or is out of bounds at a sample.
  /// Steps before `first_step` are passed over.
  Json look(size_t first_step = 0) const;

 private:
  struct Sampled {
    size_t step, index;
    std::vector<int64_t> places;
    std::vector<ops::Expected> expected;
  };

  const Trial& trial_;
  std::vector<Sampled> outcomes_;
};

}  // namespace tilewright::bench
