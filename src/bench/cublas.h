// cuBLASLt as the peer of our products. It is loaded at run time, and only to be timed.
#pragma once

#include "bench/settings.h"
#include "bench/trial.h"

namespace tilewright::bench {

/// Nothing if it is not wanted or not installed.
std::optional<std::string> cublas_version(const Settings& settings);

class Cublas {
 public:
  /// Throws an `Error` if it cannot be loaded.
  Cublas(const Settings& settings, Device& device);
  ~Cublas();

  /// Whether the job ends in a product of floats, or of FP8 in blocks.
  static bool competes_for(const Job& job);
  /// Whether our quantiser has to run before its product, and so is timed with it.
  static bool needs_quantiser(const Job& job);

  /// A function that does the trial's work, into the trial's results. Throws an `Error` that says
  /// why if cuBLASLt has no way to.
  std::function<void()> bind(Trial& trial) const;

 private:
  struct Api;
  class Product;

  std::unique_ptr<Api> api_;
};

}  // namespace tilewright::bench
