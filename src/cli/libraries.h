// Where NVIDIA's wheels keep the libraries that the command loads.
#pragma once

#include <string>
#include <vector>

namespace tilewright::cli {

/// In the Python environment that the command is installed in, a checkout's, and the active one.
std::vector<std::string> library_folders();

}  // namespace tilewright::cli
