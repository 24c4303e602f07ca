#include "cuda/descriptors.h"

#include <algorithm>
#include <span>
#include <utility>

#include "expr/linear.h"
#include "ir/walk.h"
#include "target/gpu.h"

namespace tilewright {
namespace {

/// NVVM lifts every descriptor that never changes out of its loop. Beyond so many, they overflow
/// the uniform registers, and then spill.
constexpr size_t kMostKept = 56;

/// A descriptor is its low word, as an `i32`, joined to a constant high word. To add all constants
/// last, in 64 bits, takes one instruction, where a new pair of words takes three.
Expr with_constants_last(const Expr& descriptor) {
  if (descriptor->op != Op::Or) return descriptor;
  Expr low = descriptor->args[0];
  while (low->op == Op::Cast && low.type() != i32) low = low->args[0];
  Linear word = read_linear(low);
  const int64_t constants = descriptor->args[1]->integer + std::exchange(word.constant, 0);
  return make_expr(Op::Add, u64,
                   {make_expr(Op::Cast, u64, {word.build(i32)}), make_int(u64, constants)});
}

/// Those of the descriptors that are one of the bases plus a constant.
size_t count_fixed(const Block& body, const std::vector<Binding>& bases) {
  const auto varies = [&](const Expr& e) {
    const auto is_it = [&](const Binding& base) { return same(base.var, e); };
    return e->op == Op::Load || (e->op == Op::Var && std::ranges::none_of(bases, is_it));
  };
  std::vector<Expr> found;
  walk(body, [&](const Stmt& stmt) {
    if (!is_call(stmt, Intrinsic::Wgmma)) return;
    for (const Expr& operand : std::span(stmt.as<Call>()->args).subspan(1, 2)) {
      const auto is_it = [&](const Expr& other) { return same(operand, other); };
      if (operand->op != Op::Address && !any_node(operand, varies) &&
          std::ranges::none_of(found, is_it))
        found.push_back(operand);
    }
  });
  return found.size();
}

/// Gives each gemm its own copy of the bases, by a shuffle, which no compiler lifts out of a loop.
Block renew_bases(const Block& block, const std::vector<Binding>& bases) {
  Block result;
  std::vector<Binding> renewed;
  for (const Stmt& stmt : block) {
    if (is_call(stmt, Intrinsic::WgmmaFence)) {
      renewed.clear();
      const auto is_wgmma = [](const Stmt& next) { return is_call(next, Intrinsic::Wgmma); };
      const Block gemm(&stmt + 1,
                       std::find_if_not(&stmt + 1, block.data() + block.size(), is_wgmma));
      for (const Binding& base : bases) {
        if (!uses(gemm, base.var)) continue;
        renewed.push_back({base.var, make_var("tile")});
        result.push_back(make_call(Intrinsic::ShuffleIndex,
                                   {base.var, 0, kWarpSize, make_int(u32, -1)}, stmt.loc(),
                                   renewed.back().value));
      }
    }
    const Stmt inner = map_blocks(stmt, [&](const Block& own) { return renew_bases(own, bases); });
    append(result, is_call(stmt, Intrinsic::Wgmma) ? substitute({stmt}, renewed) : Block{inner});
  }
  return result;
}

}  // namespace

std::vector<Binding> hoist_descriptors(Launch& kernel) {
  const auto varies = [&](const Expr& e) {
    return e->op == Op::Load || (e->op == Op::Var && !same(e, kernel.warp));
  };
  std::vector<Binding> bases;
  const auto base_for = [&](const Expr& value) {
    for (const Binding& base : bases) {
      if (same(base.value, value)) return base.var;
    }
    bases.push_back({make_var("tile"), value});
    return bases.back().var;
  };
  const auto hoist = [&](const Expr& e) {
    if (e->op != Op::Cast || e.type() != u32 || e->args[0].type() != i32) return e;
    const Linear word = read_linear(e->args[0]);
    Linear fixed;
    for (const auto& [atom, coefficient] : word.terms) {
      if (!any_node(atom, varies)) fixed.add(Linear(atom), coefficient);
    }
    if (fixed.is_constant()) return e;
    return cast(u32, (word - fixed + Linear(base_for(fixed.build(i32)))).build(i32));
  };
  kernel.body = rewrite(kernel.body, [&](const Stmt& stmt) -> Replacement {
    if (!is_call(stmt, Intrinsic::Wgmma)) return {};
    Call call = *rewrite_exprs({stmt}, hoist).front().as<Call>();
    // These are so short that issue slots set the pace. Others lose by the longer first sum.
    if (call.matrix.n <= 64 && call.args[1]->op == Op::Address)
      call.args[2] = with_constants_last(call.args[2]);
    return Block{{std::move(call), stmt.loc()}};
  });
  if (count_fixed(kernel.body, bases) > kMostKept) kernel.body = renew_bases(kernel.body, bases);
  return bases;
}

}  // namespace tilewright
