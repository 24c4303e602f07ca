// An operator as a function of C, with one size that is known only when it is called.
#pragma once

#include "ops/table.h"

namespace tilewright::ops {

/// A dense tensor whose extents are `fixed + per_row * m`.
struct GrowingTensor {
  Type type;
  std::vector<int64_t> fixed, per_row;
};

struct ExportOptions {
  std::string target;
  std::string name;  ///< By default the operator's.
  int64_t most_rows = 4096;
  /// The cores or multiprocessors to plan for. By default this machine's, or else an H100's.
  std::optional<int> processors;
};

struct Exported {
  std::vector<std::string> paths;
  std::vector<std::string> parameters;  ///< Each with its type and shape.
};

/// There is a value for each parameter. Throws the operator's own `ArgumentError` if it takes no
/// number of rows. For a CPU, the work is divided as `cpu::thread_count` says.
Exported export_operator(const Operator& entry,
                         std::span<const Operator::ValueWith<GrowingTensor>> values,
                         const std::string& folder, const ExportOptions& options);

}  // namespace tilewright::ops
