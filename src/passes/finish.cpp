#include "passes/finish.h"

#include <algorithm>

#include "support/integers.h"

namespace tilewright {
namespace {

constexpr int64_t kMostUnrolled = 4096;

/// How many statements there are once the unrolled loops are written out.
int64_t unrolled_size(const Block& block) {
  int64_t size = 0;
  for (const Stmt& stmt : block) {
    int64_t inner = 1;
    for_each_block(stmt, [&](const Block& body) { inner += unrolled_size(body); });
    const auto* loop = stmt.as<For>();
    const bool is_unrolled = loop != nullptr && loop->kind == LoopKind::Unrolled;
    size += std::min(
        inner * (is_unrolled ? std::min(loop->extent.as_int().value_or(1), kMostUnrolled) : 1),
        16 * kMostUnrolled);
  }
  return size;
}

Expr cheaper_division(const Expr& e, const Facts& facts) {
  const auto is_natural = [&](const Expr& x) {
    return !x.type().is_signed_integer() || facts.bounds(x).low >= 0;
  };
  if (is_power_of_two(e->args[1].as_int().value_or(0)) || !std::ranges::all_of(e->args, is_natural))
    return e;
  const Type natural{Type::UInt, e.type().bits, e.type().lanes};
  return cast(e.type(), make_expr(e->op == Op::FloorDiv ? Op::TruncDiv : Op::TruncMod, natural,
                                  {cast(natural, e->args[0]), cast(natural, e->args[1])}));
}

/// `f32` holds every integer up to 2^24, and of the narrow floats only two reach that far.
Expr cheaper_cast(const Expr& e, const Facts& facts) {
  const Expr& x = e->args[0];
  const Type to = e.type();
  if (!x.type().is_integer() || !to.is_float() || to.bits >= 32 ||
      ((to == bf16 || to == e8m0) && !facts.bounds(x).within(-(1 << 24), 1 << 24))) {
    return e;
  }
  return make_expr(Op::Cast, to, {make_expr(Op::Cast, f32, {x})});
}

}  // namespace

Block choose_unrolling(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr) return std::nullopt;
    For loop = *stmt.as<For>();
    const int64_t trips = loop.extent.as_int().value_or(INT32_MAX);
    const bool is_short =
        trips <= kMostUnrolled && trips * unrolled_size(loop.body) <= 4 * kMostUnrolled;
    const bool indexes_registers =
        std::ranges::any_of(accesses(loop.body), [&](const Access& access) {
          return access.buffer()->scope == Scope::Local && uses(access.element, loop.var);
        });
    if (is_short && (indexes_registers || loop.kind == LoopKind::Unrolled)) {
      loop.kind = LoopKind::Unrolled;
    } else if (loop.kind != LoopKind::Serial || calls(loop.body, Intrinsic::Wgmma) ||
               calls(loop.body, Intrinsic::Mma) || calls(loop.body, Intrinsic::TmaLoad)) {
      loop.kind = LoopKind::Rolled;
    }
    return Block{{std::move(loop), stmt.loc()}};
  });
}

Block use_up_facts(const Block& body, const Place& start) {
  const Block cheaper = rewrite(body, start, [](const Stmt& stmt, const Place& place) {
    return Block{map_exprs(stmt, [&](const Expr& whole) {
      return rewrite(whole, [&](const Expr& e) {
        if (e->op == Op::Cast) return cheaper_cast(e, place.facts);
        return e->op == Op::FloorDiv || e->op == Op::FloorMod ? cheaper_division(e, place.facts)
                                                              : e;
      });
    })};
  });
  return rewrite(cheaper, [](const Stmt& stmt) {
    const bool only_informs =
        is_call(stmt, Intrinsic::Assume) || is_call(stmt, Intrinsic::CopiesLanded);
    return only_informs ? Replacement(Block{}) : std::nullopt;
  });
}

void collect_arguments(Launch& kernel) {
  std::set<const void*> known{kernel.thread.get(), kernel.warp.get()};
  for (const Expr& var : kernel.block) known.insert(var.get());
  walk(kernel.body, [&](const Stmt& stmt) {
    for_each_expr(stmt, [&](const Expr& e) {
      for_each_node(e, [&](const Expr& node) {
        if (node->op == Op::Var && known.insert(node.get()).second) kernel.scalars.push_back(node);
        if (!is_access(node) || node->buffer->scope != Scope::Global || node->buffer->is_addressed)
          return;
        if (known.insert(storage(node->buffer).get()).second)
          kernel.tensors.push_back(storage(node->buffer));
      });
    });
    if (const auto* let = stmt.as<Let>()) known.insert(let->var.get());
    if (const auto* loop = stmt.as<For>()) known.insert(loop->var.get());
    if (const auto* call = stmt.as<Call>()) known.insert(call->result.get());
  });
}

}  // namespace tilewright
