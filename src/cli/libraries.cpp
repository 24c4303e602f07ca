#include "cli/libraries.h"

#include <filesystem>

#include "support/files.h"

namespace tilewright::cli {

namespace fs = std::filesystem;

std::vector<std::string> library_folders() {
  std::error_code error;
  std::vector<fs::path> prefixes;
  if (const fs::path self = fs::read_symlink("/proc/self/exe", error); !error)
    prefixes = {self.parent_path() / "..", self.parent_path() / "../../.venv"};
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = environment(variable)) prefixes.emplace_back(*prefix);
  }

  std::vector<std::string> folders;
  for (const fs::path& prefix : prefixes) {
    for (const fs::path& python : fs::directory_iterator(prefix / "lib", error)) {
      if (!python.filename().string().starts_with("python")) continue;
      for (const char* packages : {"site-packages", "dist-packages"}) {
        for (const char* wheel : {"cu13", "cuda_nvrtc", "cublas"})
          folders.push_back(python / packages / "nvidia" / wheel / "lib");
      }
    }
  }
  return folders;
}

}  // namespace tilewright::cli
