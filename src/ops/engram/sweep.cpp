#include "ops/engram/sweep.h"

#include <algorithm>

#include "support/integers.h"
#include "tilewright/expert.h"

namespace tilewright::ops {

int64_t Sweep::stride(int64_t count, const Machine& machine, int sharers) const {
  const int64_t blocks = machine.processors * residents() / sharers;
  return std::clamp<int64_t>(blocks, 1, pieces(count, rows_.height())) * rows_.height();
}

int Sweep::stages(int tensors, const Machine& machine) const {
  constexpr int64_t kMostStages = 3;
  constexpr int64_t kOtherBytes = 4096;
  if (machine.target.kind == Target::Host || !rows_.is_held()) return 0;
  const int64_t room = machine.target.gpu.shared_bytes() / residents() - kOtherBytes;
  return static_cast<int>(
      std::min(room / (rows_.length() * rows_.height() * tensors * 2), kMostStages));
}

// A pipelined loop would load by TMA, which takes an instruction for each 512 bytes of one row.
void Sweep::run(const std::vector<Tensor>& tensors, const Expr& stream, const Expr& first,
                const Expr& stride, int stages, const Action& action) const {
  const Expr trips = let("trips", ceil_div(tensors[0].shape()[0] - first, stride));
  const auto top_of = [&](const Expr& trip) { return trip * stride + first; };
  std::vector<Tile> rings;
  for (size_t n = 0; stages > 0 && n < tensors.size(); ++n)
    rings.push_back(shared("ring", tensors[n].type(), {stages, rows_.height(), rows_.length()}));
  // Past the last row, a copy reads nothing but still closes its group.
  const auto start_loading = [&](const Expr& trip) {
    const Slice own{top_of(trip), top_of(trip) + rows_.height()};
    for (size_t n = 0; n < rings.size(); ++n) {
      const Tensor& from = tensors[n];
      start_copy(from.shape().size() == 3 ? from.at(own, stream, all) : from.at(own, all),
                 rings[n].at(trip % stages, all, all));
    }
  };

  for (int trip = 0; trip + 1 < stages; ++trip) start_loading(trip);
  for (const Expr& trip : serial(trips)) {
    const Expr top = top_of(trip);
    if (stages > 0) {
      start_loading(trip + stages - 1);
      wait_for_copies((stages - 1) * static_cast<int>(rings.size()));
    }
    std::vector<Rows::Value> loaded;
    for (size_t n = 0; n < tensors.size(); ++n) {
      const auto in_ring = [&, n, trip](const Expr& i, const Expr& j) {
        return cast(f32, rings[n](trip % stages, i, j));
      };
      const auto in_memory = [&from = tensors[n], stream, top](const Expr& i, const Expr& j) {
        return from.shape().size() == 3 ? from(top + i, stream, j) : from(top + i, j);
      };
      loaded.push_back(stages > 0 ? in_ring : rows_.in_registers("held", in_memory));
    }
    action(top, loaded);
  }
  if (stages > 0) wait_for_copies();
}

}  // namespace tilewright::ops
