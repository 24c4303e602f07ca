// What the command line says of a run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tilewright::bench {

/// Which cases.
struct Selection {
  std::vector<std::string> lists;
  bool validates = false;
  std::string filter;
  int shard = 0, shards = 1;
};

/// How each is measured.
struct Settings {
  std::string target;  ///< As in `CompileOptions`.
  int device = 0;
  std::string protocol = "october";  ///< Or `graph`.
  int samples = 64;                  ///< Of each result, for a check.
  std::optional<int64_t> max_memory;
  double timeout_seconds = 300;
  bool times_peer = true;
  bool allows_busy = false;
  std::vector<std::string> library_folders;  ///< Where to look for NVRTC and cuBLASLt first.
};

}  // namespace tilewright::bench
