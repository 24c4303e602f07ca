// Many seeds on several threads, and the counts of what came of them.
#pragma once

#include <cstdint>
#include <string>

namespace tilewright::fuzz {

/// The defaults are the slice that CI runs. `main.cpp` says what each means.
struct Settings {
  uint64_t seed = 0;
  uint64_t programs = 100;
  uint64_t expressions = 20000;
  uint64_t layouts = 150;
  uint64_t jobs = 1;
  uint64_t seconds = 0;
  uint64_t failures = 20;
  uint64_t each_form = 0;
  std::string target = "sim";
  bool reduces = false;
};

/// Prints each failure as it is found, and the counts at the end. Returns whether all was well.
bool run_campaign(const Settings& settings);

}  // namespace tilewright::fuzz
