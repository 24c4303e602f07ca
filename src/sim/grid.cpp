#include "sim/grid.h"

#include "support/check.h"

namespace tilewright::sim {

std::string Code::thread_name(int thread) const {
  for (const NpuUnit& unit : units) {
    if (unit.threads.contains({thread, 1})) return unit.name;
  }
  return format("thread {}", thread);
}

std::string Code::shared_name(uint32_t address) const {
  std::string text;
  for (const auto& [buffer, start] : shared) {
    if (address < start || address >= start + buffer->bytes()) continue;
    text += format("{}byte {} of `{}`", text.empty() ? "" : " or ", address - start, buffer->name);
  }
  return text.empty() ? format("shared byte {}", address) : text;
}

Grid::Grid(const Setup& setup)
    : Setup(setup),
      finds_races(policy.is_on(Check::Race) || policy.is_on(Check::Async) ||
                  policy.is_on(Check::Fence)),
      random(schedule) {}

std::array<int64_t, 3> Grid::block_index(int64_t number) const {
  int64_t rank = number % code->cluster_size();
  int64_t cluster = number / code->cluster_size();
  std::array<int64_t, 3> index{};
  for (size_t d = 0; d < index.size(); ++d) {
    const int64_t side = code->cluster[d];
    index[d] = cluster % (extents[d] / side) * side + rank % side;
    cluster /= extents[d] / side;
    rank /= side;
  }
  return index;
}

std::string Grid::block_name(int64_t number) const {
  const auto [x, y, z] = block_index(number);
  return format("block ({}, {}, {})", x, y, z);
}

}  // namespace tilewright::sim
