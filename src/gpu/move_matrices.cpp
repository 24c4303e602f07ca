// ldmatrix and stmatrix move 8 x 8 matrices of 16-bit units. Lane 4g + q gets word q of row g, or,
// transposed, unit g of rows 2q and 2q + 1. Lane 8j + i gives the address of row i of matrix j.
#include "gpu/lowering.h"
#include "layout/panels.h"
#include "passes/ownership.h"

namespace tilewright {
namespace {

/// The one access to memory in `store`, if that is a shared element which is always accessed.
Expr shared_side(const Store& store) {
  std::vector<Expr> found;
  if (store.target->buffer->in_memory()) found.push_back(store.target);
  const bool loads = found.empty();
  Expr value = store.value;
  while (value->op == Op::Cast || value->op == Op::Reinterpret) value = value->args[0];
  if (loads && value->op == Op::Load) found.push_back(value);
  if (found.empty() || found[0]->buffer->scope != Scope::Shared) return {};
  const bool reads_it_too = !loads && any_node(store.value, [&](const Expr& e) {
    return e->op == Op::Load && storage(e->buffer) == storage(found[0]->buffer);
  });
  const auto has_load = [](const Expr& index) { return index->has_load; };
  return reads_it_too || std::ranges::any_of(found[0]->args, has_load) ? Expr() : found[0];
}

/// Whether `offset` is a multiple of `unit` plus exactly the terms given.
bool moves_as(const Linear& offset, const std::vector<Term>& terms, int64_t unit,
              const Facts& facts) {
  Linear rest = offset;
  for (const Term& term : terms) rest.add(Linear(term.atom), -term.coefficient);
  const Expr base = rest.build(i32);
  return std::ranges::none_of(terms, [&](const Term& term) { return uses(base, term.atom); }) &&
         facts.congruence(rest).is_multiple_of(unit);
}

}  // namespace

std::optional<Block> move_matrices(const Parallel& loop, const Layout& layout, const Expr& first,
                                   int64_t count, const Place& place, Lowering& lowering,
                                   const Loc& loc) {
  const auto* store = loop.body.size() == 1 ? loop.body[0].as<Store>() : nullptr;
  const Expr shared = store != nullptr && loop.layout ? shared_side(*store) : Expr();
  if (!shared.defined() || layout.is_padded() || layout.thread_count() % kWarpSize != 0 ||
      place.threads.begin % kWarpSize != 0) {
    return std::nullopt;
  }
  const bool loads = shared->op == Op::Load;
  const Type type = shared->buffer->type;
  const int per_word = 32 / type.total_bits();
  if (per_word == 0 || count % per_word != 0 ||
      (!loads && (!lowering.context().gpu.is_hopper() || layout.replicas() > 1))) {
    return std::nullopt;
  }
  const int64_t words = count / per_word;
  const int matrices = words % 4 == 0 ? 4 : (words % 2 == 0 ? 2 : 1);
  const auto element = [&](const Expr& thread, const Expr& slot) {
    return substitute(address_of(shared), iteration_at(loop, layout, thread, slot).bindings);
  };

  Facts facts = place.facts;
  const auto counter = [&](int64_t extent) {
    Expr var = make_var("n");
    facts.add_range(var, extent);
    return var;
  };
  const Expr g = counter(8);
  const Expr q = counter(4);
  const Expr e = counter(per_word);
  const Expr any_thread = counter(layout.thread_count() / kWarpSize) * kWarpSize + g * 4 + q;
  const Expr probe = element(any_thread, counter(layout.slots() / per_word) * per_word + e);
  const Linear position = facts.linear(shared_offset(probe->buffer, indices(probe)));
  std::vector<Term> along_row{{q, per_word}};
  if (per_word > 1) along_row.push_back({e, 1});
  const bool plain = moves_as(position, along_row, int64_t{4} * per_word, facts);
  if (!plain && (per_word != 2 || !moves_as(position, {{g, 1}}, 8, facts))) return std::nullopt;

  const Expr step = make_var("step");
  const Expr lane = make_var("lane");
  const int64_t chunk = int64_t{matrices} * per_word;
  const Expr base = first + step * chunk;
  const Expr row = place.rank() % 8;
  const Expr warp_start = place.rank() / kWarpSize * kWarpSize;
  const Expr word = base + place.rank() / 8 % matrices * per_word;
  const Expr address =
      plain ? element(warp_start + row * 4, word) : element(warp_start + row / 2, word + row % 2);

  const Buffer held =
      make_scratch(shared->buffer->name + "_words", type, Scope::Local, {chunk}, loc);
  const Block body = rewrite_exprs(loop.body, [&](const Expr& node) {
    return same(node, shared) ? make_expr(node->op, node->type, {lane}, held) : node;
  });
  const Iteration iteration = iteration_at(loop, layout, place.rank(), base + lane);
  const Stmt lanes(For{lane, chunk, substitute(lowering.in_registers(body), iteration.bindings),
                       LoopKind::Vectorized},
                   loc);
  const Stmt move =
      make_call(loads ? Intrinsic::LoadMatrix : Intrinsic::StoreMatrix,
                {make_address(held, {0}), address, matrices, plain ? 0 : 1}, loop.body[0].loc());
  const Block trip{{Allocate{held}, loc}, loads ? move : lanes, loads ? lanes : move};
  return Block{{For{step, count / chunk, trip, LoopKind::Unrolled}, loc}};
}

}  // namespace tilewright
