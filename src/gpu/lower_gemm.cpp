#include "gpu/lowering.h"
#include "layout/panels.h"
#include "support/integers.h"
#include "target/tensor_cores.h"

namespace tilewright {
namespace {

Type multiplied_as(const Region& operand) {
  return operand.buffer()->type == f32 ? tf32 : operand.buffer()->type;
}

Stmt unrolled(const Expr& var, int64_t extent, Block body, const Loc& loc) {
  return {For{var, extent, std::move(body), LoopKind::Unrolled}, loc};
}

Stmt pin(const Buffer& registers, const Loc& loc) {
  return make_call(Intrinsic::PinRegisters, {make_address(registers, {0}), registers->bytes() / 4},
                   loc);
}

/// The register of the element at a row and a column of a fragment's layout.
Expr register_at(const Buffer& fragment, const Expr& row, const Expr& column, Lowering& lowering) {
  const std::vector<Expr> coordinates{row, column};
  return make_address(lowering.registers(fragment),
                      {lowering.layout(fragment).slot_of(coordinates)});
}

Expr descriptor(const Expr& element, bool mn_major) {
  const Buffer& tile = element->buffer;
  const uint64_t bits = descriptor_bits(storage(tile)->panels, mn_major);
  const Expr start = unswizzled(whole(tile).corner);
  const Expr units = offset(unswizzled(element)) / (16 / tile->type.bytes());
  // Only the low word moves, so the compiler needs no 64-bit additions.
  const Expr low = cast(i32, (start & make_int(u32, 0x3FFFF)) >> make_int(u32, 4)) + units +
                   static_cast<int>(bits & 0xFFFFFFFF);
  return cast(u64, cast(u32, low)) | make_int(u64, static_cast<int64_t>(bits >> 32 << 32));
}

Block by_mma(const Gemm& gemm, Lowering& lowering, const Loc& loc) {
  const Expr down = make_var("down");
  const Expr across = make_var("across");
  const Expr row = down * (16 * gemm.plan.warps_m);
  const Expr column = column_of(across, gemm.plan);
  Call mma{Intrinsic::Mma,
           {register_at(gemm.c.buffer(), row, column, lowering),
            register_at(gemm.a.buffer(), row, gemm.a.corner->args[1], lowering),
            register_at(gemm.b.buffer(), column, 0, lowering)}};
  mma.matrix = {multiplied_as(gemm.a), multiplied_as(gemm.b), gemm.c.buffer()->type};
  const Stmt inner = unrolled(across, pieces(gemm.n(), int64_t{8} * gemm.plan.warps_n),
                              {{std::move(mma), loc}}, loc);
  return {unrolled(down, pieces(gemm.m(), int64_t{16} * gemm.plan.warps_m), {inner}, loc)};
}

class WgmmaEmitter {
 public:
  WgmmaEmitter(const Gemm& gemm, const Place& place, Lowering& lowering, const Loc& loc)
      : gemm_(gemm), lowering_(lowering), loc_(loc), sum_(lowering.registers(gemm.c.buffer())) {
    const int groups_m = gemm.plan.warps_m / 4;
    const Expr group = (lowering.context().warp - place.threads.begin / kWarpSize) / 4;
    group_row_ = group % groups_m * 64;
    group_column_ = group / groups_m % gemm.plan.warps_n * width();
  }

  Block emit(bool waits) const {
    const Expr target = register_at(gemm_.c.buffer(), row(), column(), lowering_);
    if (gemm_.plan.promote) return over_instructions(promoted(target));
    Block block = begin(is_const(gemm_.clear, 1) && !gemm_.in_place ? nullptr : sum_);
    append(block, over_instructions(along_k(target, gemm_.clear)));
    block.push_back(make_call(Intrinsic::WgmmaCommit, {}, loc_));
    if (waits) append(block, end(sum_));
    return block;
  }

 private:
  int64_t width() const { return gemm_.n() / gemm_.plan.warps_n; }
  Expr row() const { return down_ * (16 * gemm_.plan.warps_m); }
  Expr column() const { return across_ * gemm_.plan.n; }

  /// Written out: left a loop, NVVM sometimes keeps it one, and ptxas then fences each trip.
  Block over_instructions(const Block& body) const {
    Block block;
    for (int64_t down = 0; down < gemm_.m() / 16 / gemm_.plan.warps_m; ++down) {
      for (int64_t across = 0; across < width() / gemm_.plan.n; ++across) {
        append(block, substitute(body, {{down_, down}, {across_, across}}));
      }
    }
    return block;
  }

  /// Every register that a wgmma reads must be written before its fence.
  Block begin(const Buffer& sum) const {
    Block block;
    if (sum) block.push_back(pin(sum, loc_));
    if (!gemm_.a.buffer()->in_memory())
      block.push_back(pin(lowering_.registers(gemm_.a.buffer()), loc_));
    block.push_back(make_call(Intrinsic::WgmmaFence, {}, loc_));
    return block;
  }

  Block end(const Buffer& sum) const {
    return {make_call(Intrinsic::WgmmaWait, {0}, loc_), pin(sum, loc_)};
  }

  Stmt instruction(const Expr& target, const Expr& step, const Expr& accumulate) const {
    const Expr k = step * k_step(gemm_.a.buffer()->type);
    const bool a_is_shared = gemm_.a.buffer()->in_memory();
    const Expr a =
        a_is_shared ? descriptor(gemm_.a_at(group_row_ + row(), k), gemm_.transpose_a)
                    : register_at(gemm_.a.buffer(), row(), gemm_.a.corner->args[1] + k, lowering_);
    Call call{Intrinsic::Wgmma,
              {target, a, descriptor(gemm_.b_at(k, group_column_ + column()), !gemm_.transpose_b),
               accumulate}};
    call.matrix = {multiplied_as(gemm_.a),
                   multiplied_as(gemm_.b),
                   sum_->type,
                   gemm_.plan.n,
                   gemm_.transpose_a,
                   !gemm_.transpose_b,
                   is_const(accumulate, 0) && !gemm_.in_place};
    return {std::move(call), loc_};
  }

  Block along_k(const Expr& target, const Expr& clear) const {
    Block block;
    for (int64_t step = 0; step < gemm_.k() / k_step(gemm_.a.buffer()->type); ++step) {
      block.push_back(instruction(target, step, step > 0 ? true : !clear));
    }
    return block;
  }

  Block promoted(const Expr& target) const {
    const Buffer part = make_scratch("part", sum_->type, Scope::Local, {gemm_.plan.n / 2}, loc_);
    const Expr i = make_var("i");
    const Expr total = make_load(sum_, {target->args[0] + i});
    const Expr term = make_load(part, {i});
    Block block{{Allocate{part}, loc_}};
    append(block, begin(nullptr));
    append(block, along_k(make_address(part, {0}), true));
    block.push_back(make_call(Intrinsic::WgmmaCommit, {}, loc_));
    append(block, end(part));
    block.push_back(unrolled(i, part->elements(),
                             {make_store(total, select(gemm_.clear, term, total + term), loc_)},
                             loc_));
    return block;
  }

  const Gemm& gemm_;
  Lowering& lowering_;
  const Loc& loc_;
  Buffer sum_;
  Expr group_row_;
  Expr group_column_;
  Expr down_ = make_var("down");
  Expr across_ = make_var("across");
};

}  // namespace

Block lower_gemm(const Gemm& gemm, const Place& place, Lowering& lowering, const Loc& loc) {
  const int warps = gemm.plan.warps_m * gemm.plan.warps_n;
  const bool all_work = warps * kWarpSize == place.threads.count;
  Block body = gemm.plan.unit == GemmPlan::Mma
                   ? by_mma(gemm, lowering, loc)
                   : WgmmaEmitter(gemm, place, lowering, loc).emit(!gemm.async || !all_work);
  if (!all_work) body = {{If{place.rank() < warps * kWarpSize, std::move(body)}, loc}};
  return {{Share{std::move(body)}, loc}};
}

Block lower_gemm_wait(const Call& wait, Lowering& lowering, const Loc& loc) {
  Block block{make_call(Intrinsic::WgmmaWait, {wait.args[0]}, loc)};
  for (size_t i = 1; i < wait.args.size(); ++i)
    block.push_back(pin(lowering.registers(wait.args[i]->buffer), loc));
  return block;
}

}  // namespace tilewright
