// The simplifier and its facts, against direct evaluation.
#pragma once

#include <cstdint>
#include <string>

namespace tilewright::fuzz {

/// Tries one random expression at many points. Describes the first disagreement; empty if none.
/// Variables stay below 2^26: the normal form regroups sums, so one with several terms may overflow
/// at the very ends of its type where the original does not.
std::string check_simplifier(uint64_t seed);

}  // namespace tilewright::fuzz
