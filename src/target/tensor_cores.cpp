#include "target/tensor_cores.h"

#include "support/integers.h"

namespace tilewright {
namespace {

/// The strides along K of a quad's threads, and of the two halves of an instruction.
std::pair<int64_t, int64_t> k_strides(Type type, const GemmPlan& plan) {
  const int64_t word = 32 / type.bits;
  if (plan.woven && word == 1) return {2, 1};
  return {word, 4 * word};
}

int64_t weave(const GemmPlan& plan) { return plan.woven ? kWovenColumns / 8 : 1; }

}  // namespace

Expr column_of(const Expr& instruction, const GemmPlan& plan) {
  return instruction / weave(plan) * (8 * weave(plan)) + instruction % weave(plan);
}

Layout accumulator_layout(int64_t m, int64_t n, const GemmPlan& plan) {
  const int64_t rows = int64_t{16} * plan.warps_m;
  const int64_t across = pieces(n, int64_t{8} * plan.warps_n);
  const int64_t w = weave(plan);
  return Layout{
      {m, n},
      {{4, 1, 2 * w}, {8, 0, 1}, {plan.warps_m, 0, 16}, {plan.warps_n, 1, 8 * across}},
      {{2, 1, w}, {2, 0, 8}, {w, 1, 1}, {across / w, 1, 8 * w}, {pieces(m, rows), 0, rows}}}
      .tidied();
}

Layout a_layout(int64_t m, int64_t k, Type type, const GemmPlan& plan) {
  const int64_t rows = int64_t{16} * plan.warps_m;
  const auto [by_thread, by_half] = k_strides(type, plan);
  return Layout{{m, k},
                {{4, 1, by_thread}, {8, 0, 1}, {plan.warps_m, 0, 16}, {plan.warps_n}},
                {{32 / type.bits, 1, 1},
                 {2, 0, 8},
                 {2, 1, by_half},
                 {k / k_step(type), 1, k_step(type)},
                 {pieces(m, rows), 0, rows}}}
      .tidied();
}

Layout b_layout(int64_t n, Type type, const GemmPlan& plan) {
  const int64_t across = pieces(n, int64_t{8} * plan.warps_n);
  const int64_t w = weave(plan);
  const auto [by_thread, by_half] = k_strides(type, plan);
  return Layout{{n, k_step(type)},
                {{4, 1, by_thread}, {8, 0, w}, {plan.warps_m}, {plan.warps_n, 0, 8 * across}},
                {{32 / type.bits, 1, 1}, {2, 1, by_half}, {w, 0, 1}, {across / w, 0, 8 * w}}}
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
