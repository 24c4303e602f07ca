#include "target/tensor_cores.h"

#include "support/integers.h"

namespace tilewright {

Layout accumulator_layout(int64_t m, int64_t n, const GemmPlan& plan) {
  const int64_t rows = int64_t{16} * plan.warps_m;
  const int64_t across = pieces(n, int64_t{8} * plan.warps_n);
  return Layout{{m, n},
                {{4, 1, 2}, {8, 0, 1}, {plan.warps_m, 0, 16}, {plan.warps_n, 1, 8 * across}},
                {{2, 1, 1}, {2, 0, 8}, {across, 1, 8}, {pieces(m, rows), 0, rows}}}
      .tidied();
}

Layout a_layout(int64_t m, int64_t k, Type type, const GemmPlan& plan) {
  const int64_t rows = int64_t{16} * plan.warps_m;
  const int64_t word = 32 / type.bits;
  return Layout{
      {m, k},
      {{4, 1, word}, {8, 0, 1}, {plan.warps_m, 0, 16}, {plan.warps_n}},
      {{word, 1, 1}, {2, 0, 8}, {k / (4 * word), 1, 4 * word}, {pieces(m, rows), 0, rows}}}
      .tidied();
}

Layout b_layout(int64_t n, Type type, const GemmPlan& plan) {
  const int64_t word = 32 / type.bits;
  const int64_t across = pieces(n, int64_t{8} * plan.warps_n);
  return Layout{{n, k_step(type)},
                {{4, 1, word}, {8, 0, 1}, {plan.warps_m}, {plan.warps_n, 0, 8 * across}},
                {{word, 1, 1}, {2, 1, 4 * word}, {across, 0, 8}}}
      .tidied();
}

uint64_t descriptor_bits(const Panels& panels, bool mn_major) {
  const auto width = static_cast<uint64_t>(panels.width_bytes);
  const uint64_t between_panels = mn_major ? panels.rows * width : 16;
  const uint64_t between_eight_rows = 8 * width;
  const uint64_t swizzle = width == 128 ? 1 : (width == 64 ? 2 : 3);
  return (between_panels >> 4) << 16 | (between_eight_rows >> 4) << 32 | swizzle << 62;
}

}  // namespace tilewright
