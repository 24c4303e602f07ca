// What this machine has of the things that the targets need.
#pragma once

#include <string>
#include <vector>

namespace tilewright {

struct Finding {
  std::string subject, found;
  std::string remedy = {};  ///< Empty if all is well.
  bool is_needed = true;    ///< By the default target.
};

/// It tries each compiler on a line of code. NVRTC is first looked for in `library_folders`.
std::vector<Finding> survey(const std::vector<std::string>& library_folders);

}  // namespace tilewright
