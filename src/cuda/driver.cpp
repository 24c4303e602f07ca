#include "cuda/driver.h"

namespace tilewright::cuda {

const Driver& Driver::get() {
  // Never destroyed, since handles may be released while the process ends.
  static const Driver* const driver = [] {
    const Driver loaded;
    loaded.check(loaded.init(0), "start the CUDA driver");
    return new Driver(loaded);
  }();
  return *driver;
}

void Driver::fail(int result, std::string_view action) const {
  const char* name = nullptr;
  const char* text = nullptr;
  const bool known = error_name(result, &name) == 0 && error_text(result, &text) == 0;
  throw Error(Loc::unknown(), known ? format("cannot {}: {} ({})", action, text, name)
                                    : format("cannot {}: CUDA error {}", action, result));
}

}  // namespace tilewright::cuda
