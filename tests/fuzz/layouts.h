// Layouts and panels, against enumeration.
#pragma once

#include <cstdint>
#include <string>

namespace tilewright::fuzz {

/// Tries one random case of each way to make a layout, at every thread, register and element.
/// Describes the first broken promise; empty if none.
std::string check_layouts(uint64_t seed);

}  // namespace tilewright::fuzz
