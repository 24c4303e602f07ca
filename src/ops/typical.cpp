#include "ops/typical.h"

#include <fmt/format.h>

#include "support/integers.h"

namespace tilewright::ops {

Calls typical_calls(std::initializer_list<std::string_view> patterns,
                    std::span<const UsualSizes> sizes, std::span<const int> tokens) {
  Calls calls;
  for (const std::string_view pattern : patterns) {
    for (const auto [n, k] : sizes) {
      for (const int m : tokens) {
        calls.push_back("{" +
                        fmt::format(fmt::runtime(pattern), fmt::arg("m", m), fmt::arg("n", n),
                                    fmt::arg("k", k), fmt::arg("gn", pieces(n, 128)),
                                    fmt::arg("gk", pieces(k, 128)), fmt::arg("wk", k / 8),
                                    fmt::arg("slots", 8 * m)) +
                        "}");
      }
    }
  }
  return calls;
}

Calls for_serving(const std::string& pattern) { return typical_calls({pattern}); }

Calls for_training(const std::string& pattern) {
  return typical_calls({pattern}, kUsualRows, std::span(kUsualTokens).subspan(3, 2));
}

}  // namespace tilewright::ops
