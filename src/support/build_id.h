// Which build of Tilewright is running.
#pragma once

#include <string>

namespace tilewright {

/// The linker's hash of the program or library that holds this code, as bytes. It is read from
/// memory, so replacing the file does not change it. Empty if the linker left none.
const std::string& build_id();

}  // namespace tilewright
