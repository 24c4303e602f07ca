#include "sim/survey.h"

#include <algorithm>
#include <array>

namespace tilewright::sim {
namespace {

template <class T>
int64_t count_distinct(std::vector<T>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return std::ssize(values);
}

}  // namespace

/// A pass serves 128 bytes: a whole warp of words, or a half or a quarter of wider accesses. Lanes
/// that want one word share it.
void Traffic::add_shared(std::span<const int64_t, 32> addresses, int bytes) {
  const int words = std::clamp(bytes / 4, 1, 4);
  for (int first = 0; first < 32; first += 32 / words) {
    std::vector<int64_t> wanted;
    for (const int64_t address : addresses.subspan(first, 32 / words)) {
      for (int word = 0; address >= 0 && word < words; ++word) wanted.push_back(address / 4 + word);
    }
    if (count_distinct(wanted) == 0) continue;
    std::array<int, 32> by_bank{};
    for (const int64_t word : wanted) ++by_bank[word % 32];
    passes += std::ranges::max(by_bank);
    ++least_passes;
  }
}

void Traffic::add_global(std::vector<uint64_t> addresses, int bytes) {
  used_bytes += bytes * count_distinct(addresses);
  for (uint64_t& address : addresses) address /= 32;
  moved_bytes += std::max(bytes, 32) * count_distinct(addresses);
}

}  // namespace tilewright::sim
