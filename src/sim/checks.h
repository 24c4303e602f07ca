// The kinds of fault that the simulator finds, and what it does about each.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string_view>
#include <tuple>

#include "tilewright/error.h"

namespace tilewright::sim {

enum class Check : uint8_t {
  Race,
  Undefined,
  Bounds,
  Divergence,
  Phase,
  Bytes,
  Async,
  Fence,
  Assertion,
  // A kernel cannot go on after one of these.
  Alignment,
  Deadlock,
  Registers,
  Instruction,
};

/// The text starts with the kind, in words.
CheckError make_finding(Check check, const Loc& loc, std::string_view message);

/// For each kind, whether a finding is an error, a warning or nothing.
class Policy {
 public:
  /// Items are separated by commas, and later ones win: `warn,race=off,bounds=error`.
  explicit Policy(std::string_view setting);

  bool is_on(Check check) const { return levels_[static_cast<size_t>(check)] != Off; }
  bool is_fatal(Check check) const { return levels_[static_cast<size_t>(check)] == Fail; }
  /// Whether a finding here would be reported. Each line warns of each kind once.
  bool wants(Check check, const Loc& loc);
  /// Throws it, or prints it as a warning.
  void report(Check check, const CheckError& finding) const;

 private:
  enum Level : uint8_t { Fail, Warn, Off };

  std::array<Level, static_cast<size_t>(Check::Instruction) + 1> levels_{};
  std::set<std::tuple<Check, const char*, int>> warned_;
};

}  // namespace tilewright::sim
