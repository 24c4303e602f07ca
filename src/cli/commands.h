// The subcommands, once their arguments have been read. Each gives its exit status.
#pragma once

#include "bench/settings.h"
#include "ops/export.h"

namespace tilewright::cli {

struct Info {
  static int run();
};

struct Cache {
  bool clears = false;

  int run() const;
};

struct Bench {
  bench::Selection selection;
  bench::Settings settings;
  std::string out;
  std::string shard, max_memory;  ///< As they were typed.
  bool only_plans = false;

  int run();
};

struct Report {
  std::vector<std::string> paths;
  std::string style, out;
  bool merges_all = false;

  int run() const;
};

struct Export {
  std::string operator_name, arguments, out;
  ops::ExportOptions options;

  int run();
};

/// To standard output. Throws an `Error` if it cannot.
void print(const std::string& text);

}  // namespace tilewright::cli
