// Runs as a report sees them.
#pragma once

#include <map>

#include "bench/json.h"

namespace tilewright::bench {

struct Row {
  std::string id;  ///< The same for the same case, in any run.
  std::string type, arguments, name, sources, list, scheme;
  std::string family;  ///< The type and the arguments, but for M.
  std::string status, reason, message, finished_at;
  double m = 0, flops = 0, bytes = 0;
  std::optional<double> latency_us, peer_us;
  /// Above 1 if it is faster than the same case in its series' baseline.
  std::optional<double> to_baseline;
  std::vector<std::string> caveats;  ///< Of its times.

  std::optional<double> tflops() const;
  std::optional<double> gbps() const;
  /// Above 1 is faster than the peer.
  std::optional<double> to_peer() const;
};

/// The rows of one back end under one protocol, from one run or from several that were merged.
struct Series {
  std::string label;     ///< A letter.
  std::string baseline;  ///< The label of the first series with its protocol.
  std::string backend, protocol, device;
  std::vector<std::string> origins, notes;
  std::map<std::string, double> tflops_limits;  ///< By the type of the operands.
  std::optional<double> gbps_limit;
  std::map<std::string, Row> rows;  ///< By id.

  /// By family, and then by M.
  std::vector<const Row*> in_order() const;
};

/// Runs become one series if they were measured alike and have no case in common, as shards have
/// not. With `merges_all`, the same back end, device and protocol suffice, and the newest row
/// counts.
std::vector<Series> read_series(const std::vector<std::string>& paths, bool merges_all);

/// What is said of a series above its rows: counts, and geometric means of its ratios.
std::vector<std::string> headlines(const Series& series);

}  // namespace tilewright::bench
