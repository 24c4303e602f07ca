// Shared libraries that are opened at run time, so that nothing of CUDA's is ever linked.
#pragma once

#include <dlfcn.h>

#include <string>

#include "support/check.h"

namespace tilewright::cuda {

/// Stays open until the process ends.
class Library {
 public:
  explicit Library(const std::string& path)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread
    if (handle_ == nullptr) throw Error(Loc::unknown(), format("cannot load {}", dlerror()));
  }

  /// Converts to a pointer to any function.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Null if there is none.
  Symbol find(const char* name) const { return {dlsym(handle_, name)}; }

  Symbol operator[](const char* name) const {
    if (const Symbol symbol = find(name); symbol.address != nullptr) return symbol;
    throw Error(Loc::unknown(), format("{} has no {}: CUDA 12 or later is needed", path_, name));
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace tilewright::cuda
