// A job's tensors on a device, and its calls.
#pragma once

#include "bench/job.h"

namespace tilewright::bench {

/// After its first run it allocates nothing, so it can be captured in a graph.
class Trial final : public Caller {
 public:
  Trial(const Job& job, uint32_t seed, Device& device, Stream stream);

  void run(size_t step);
  void run();
  /// Gives back their values to the inputs that a run updates.
  void refill() const;
  /// Overwrites the results and the workspaces, so that what no later run writes is noticed.
  void poison_results() const;
  void drop_workspaces();

  const Job& job() const { return job_; }
  Device& device() const { return device_; }
  Stream stream() const { return stream_; }
  /// One for each step, like the next.
  const ops::Reference& reference(size_t step) const { return references_[step]; }
  /// The results of its last run, and then the inputs that it updates. Shapes count single
  /// elements.
  std::vector<TensorView> outcomes(size_t step) const;
  ops::MaybeTensor input(size_t step, std::string_view parameter) const;
  ops::Matrix values(size_t step, std::string_view parameter) const;
  size_t allocated_bytes() const;

 private:
  struct Tensors {
    std::vector<ops::Array> inputs;  ///< By parameter.
    std::vector<ops::Array> results, workspaces;
  };

  void* allocate(int parameter, Type type, std::span<const int64_t> shape) override;
  ops::Array make(Type type, std::span<const int64_t> shape) const;
  void fill_input(size_t step, size_t position) const;

  const Job& job_;
  uint32_t seed_;
  Device& device_;
  Stream stream_;
  std::vector<ops::Reference> references_;
  std::vector<Tensors> tensors_;
  size_t running_ = 0;  ///< The step, and how many workspaces it has taken.
  size_t workspaces_taken_ = 0;
};

}  // namespace tilewright::bench
