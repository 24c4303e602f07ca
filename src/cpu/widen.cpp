#include <algorithm>
#include <map>

#include "cpu/vectors.h"
#include "passes/finish.h"
#include "passes/simplify.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kMostVectorsInArray = 256;

bool is_vector(const Expr& e) { return e.type().lanes > 1; }

/// What a loop does to the buffers that outlive a trip.
class Dependences {
 public:
  Dependences(const For& loop, const Facts& facts)
      : loop_(loop), inner_(bound_in(loop.body)), all_(accesses(loop.body)) {
    const std::set<Buffer> written = effects(loop.body).writes;
    for (const Buffer& owner : written) {
      if (inner_.contains(owner.get())) continue;
      if (only_accumulates(owner, facts)) {
        accumulated.insert(owner);
      } else {
        allow_vectors &= loop.kind == LoopKind::Unordered || keeps_trips_apart(owner);
      }
    }
  }

  bool is_read(const Buffer& owner) const { return count(owner, &Access::reads) > 0; }

  bool allow_vectors = true;
  std::set<Buffer> accumulated;

 private:
  int64_t count(const Buffer& owner, bool Access::*kind) const {
    return std::ranges::count_if(
        all_, [&](const Access& a) { return a.*kind && storage(a.buffer()) == owner; });
  }

  bool is_invariant(const Expr& e) const {
    return !e->has_load && !any_node(e, [&](const Expr& n) {
      return same(n, loop_.var) || inner_.contains(n.get());
    });
  }

  /// Each lane can then keep a total of its own.
  bool only_accumulates(const Buffer& owner, const Facts& facts) const {
    if (owner->scope == Scope::Global ||
        count(owner, &Access::reads) != count(owner, &Access::writes))
      return false;
    std::set<Op> ops;
    return !any_stmt(loop_.body, [&](const Stmt& stmt) {
      const auto* store = stmt.as<Store>();
      if (store == nullptr || storage(store->target->buffer) != owner) return false;
      const std::optional<Accumulation> step = as_accumulation(*store);
      if (!step) return true;
      ops.insert(step->op);
      const bool rounds = step->op == Op::Add && store->value.type().is_float();
      return ops.size() > 1 || store->target->buffer != owner ||
             (rounds && loop_.kind != LoopKind::Unordered) || !is_invariant(store->target) ||
             !facts.bounds(store->target->args[0]).within(0, owner->elements() - 1);
    });
  }

  /// Whether all accesses name one element, which is another in each trip.
  bool keeps_trips_apart(const Buffer& owner) const {
    Expr first;
    for (const Access& access : all_) {
      if (storage(access.buffer()) != owner) continue;
      if (!first.defined()) first = address_of(access.element);
      if (!same(first, address_of(access.element))) return false;
    }
    const Linear position = read_linear(first->args[0]);
    return position.coefficient(loop_.var) != 0 &&
           std::ranges::all_of(position.terms, [&](const Term& term) {
             return same(term.atom, loop_.var) || is_invariant(term.atom);
           });
  }

  const For& loop_;
  std::set<const void*> inner_;
  std::vector<Access> all_;
};

/// Rewrites statements so that they do the work of all values of `lane` at once. What does not
/// depend on it stays scalar. An undefined mask leaves all lanes on.
class Widener {
 public:
  Widener(const Expr& lane, int lanes, const Dependences& dependences, Facts facts)
      : lane_(lane), lanes_(lanes), dependences_(dependences), facts_(std::move(facts)) {
    vars_[lane.get()] = make_expr(Op::LaneNumbers, i32.with_lanes(lanes), {});
  }

  Block run(const Block& block, const Expr& mask) {
    Block result;
    for (const Stmt& stmt : block) {
      if (!failed) std::visit([&](const auto& s) { run(s, mask, result, stmt.loc()); }, stmt->kind);
    }
    return result;
  }

  bool failed = false;
  Block before, after;  ///< The whole loop.

 private:
  Expr wide(const Expr& e) const { return splat(e, lanes_); }
  static Expr any(const Expr& mask) { return make_expr(Op::AnyLane, boolean, {mask}); }
  static Expr inverse(const Expr& mask) { return make_expr(Op::Not, mask.type(), {mask}); }
  Expr both(const Expr& mask, const Expr& more) const {
    if (!is_vector(more)) return mask;
    return mask.defined() ? operate(Op::And, mask, more) : more;
  }
  Expr blend(const Expr& mask, const Expr& chosen, const Expr& other) const {
    return mask.defined()
               ? make_expr(Op::Select, wide(other).type(), {mask, wide(chosen), wide(other)})
               : wide(chosen);
  }
  bool varies(const Expr& e) const {
    return any_node(e, [&](const Expr& n) {
      return vars_.contains(n.get()) || (is_access(n) && locals_.contains(storage(n->buffer)));
    });
  }

  // Expressions.

  Expr value(const Expr& e, const Expr& mask) {
    if (const auto found = vars_.find(e.get()); found != vars_.end()) return found->second;
    if (!varies(e)) return e;
    if (e->op == Op::Load) return access(e, mask);
    failed |= e->op == Op::Address;
    std::vector<Expr> args{value(e->args[0], mask)};
    const bool is_lazy =
        e->op == Op::Select || (e.type().is_bool() && (e->op == Op::And || e->op == Op::Or));
    for (const Expr& arg : std::span(e->args).subspan(1)) {
      const bool if_true = args.size() == 1 && e->op != Op::Or;
      args.push_back(is_lazy && arg->has_load
                         ? value_where(arg, if_true ? args[0] : inverse(args[0]), mask)
                         : value(arg, mask));
    }
    const Type type = e.type().with_lanes(lanes_);
    if (e->op == Op::Select && !is_vector(args[0]))
      return make_expr(Op::Select, type, {args[0], wide(args[1]), wide(args[2])});
    if (is_lazy && e->op != Op::Select && !is_vector(args[0])) {
      const Expr decided = wide(e->op == Op::Or);
      return make_expr(Op::Select, type, {e->op == Op::And ? args[0] : !args[0], args[1], decided});
    }
    const bool is_masked_load = e->op == Op::Select && args[1]->op == Op::Load &&
                                args[1]->args.size() > 1 && e->args[2]->op == Op::Const &&
                                constant_bits(e->args[2]) == 0;
    if (is_masked_load) return args[1];
    for (Expr& arg : args) arg = wide(arg);
    return make_expr(e->op, type, std::move(args));
  }

  /// A load that all lanes share may be safe only if one of them asks for it.
  Expr value_where(const Expr& e, const Expr& condition, const Expr& mask) {
    const Expr narrower = both(mask, condition);
    Expr result = value(e, narrower);
    const auto is_shared_load = [](const Expr& n) { return n->op == Op::Load && !is_vector(n); };
    if (!is_vector(condition) || !any_node(result, is_shared_load)) return result;
    return make_expr(Op::Select, result.type(),
                     {any(narrower), result, splat(make_zero(e.type()), result.type().lanes)});
  }

  /// The terms of an offset that differ between lanes.
  Linear spread_of(const Expr& element) const {
    Linear spread = read_linear(element->args[0]);
    spread.constant = 0;
    std::erase_if(spread.terms, [&](const Term& term) { return !varies(term.atom); });
    return spread;
  }

  /// Whether even the lanes that are off may do it.
  bool is_harmless(const Expr& e) const {
    return e->op == Op::Load && e->buffer->scope != Scope::Global &&
           facts_.bounds(e->args[0]).within(0, e->buffer->elements() - 1);
  }

  Expr access(const Expr& e, const Expr& mask) {
    const Type type = e->buffer->type.with_lanes(lanes_);
    if (const auto found = locals_.find(storage(e->buffer)); found != locals_.end()) {
      failed |= e->buffer != found->first || varies(e->args[0]);
      return make_expr(e->op, type, e->args, found->second);
    }
    const Type index = e->args[0].type();
    const Linear spread = spread_of(e);
    std::vector<Expr> args{(read_linear(e->args[0]) - spread).build(index)};
    const bool is_contiguous = spread == Linear(lane_);
    if (is_contiguous && is_harmless(e)) return make_expr(e->op, type, std::move(args), e->buffer);
    if (mask.defined() || !is_contiguous) args.push_back(mask.defined() ? mask : wide(true));
    if (!is_contiguous) {
      failed |= index != i32 && !facts_.bounds(spread).fits_i32();
      args.push_back(wide(value(spread.build(i32), mask)));
    }
    return make_expr(e->op, type, std::move(args), e->buffer);
  }

  // Statements.

  void run(const Let& let, const Expr& mask, Block& out, const Loc& loc) {
    const Expr result = value(let.value, mask);
    if (is_vector(result)) {
      vars_[let.var.get()] = bind_new(let.var->name, result, out, loc);
    } else {
      vars_.erase(let.var.get());
      out.emplace_back(let, loc);
    }
  }

  void run(const Allocate& allocate, const Expr& /*mask*/, Block& out, const Loc& loc) {
    BufferNode node = *allocate.buffer;
    failed |= node.elements() > kMostVectorsInArray;
    node.type = node.type.with_lanes(lanes_);
    out.emplace_back(
        Allocate{locals_[allocate.buffer] = std::make_shared<BufferNode>(std::move(node))}, loc);
  }

  void run(const Store& store, const Expr& mask, Block& out, const Loc& loc) {
    const Buffer& owner = storage(store.target->buffer);
    if (dependences_.accumulated.contains(owner)) return accumulate(store, mask, out, loc);
    const Expr stored = value(store.value, mask);
    if (locals_.contains(owner)) return update(access(store.target, mask), stored, mask, out, loc);
    // Lanes that update one element would lose each other's work.
    const Linear spread = spread_of(store.target);
    const bool is_one_to_one = spread.terms.size() == 1 && spread.coefficient(lane_) != 0;
    failed |= !is_one_to_one && dependences_.is_read(owner);
    if (spread.is_constant()) {
      failed |= is_vector(stored);
      out.emplace_back(store, loc);
    } else {
      out.emplace_back(Store{access(store.target, mask), wide(stored)}, loc);
    }
  }

  static Expr contents(const Expr& address) {
    return make_expr(Op::Load, address.type(), address->args, address->buffer);
  }

  void update(const Expr& local, const Expr& stored, const Expr& mask, Block& out,
              const Loc& loc) const {
    out.emplace_back(Store{local, blend(mask, stored, contents(local))}, loc);
  }

  void accumulate(const Store& store, const Expr& mask, Block& out, const Loc& loc) {
    const auto [op, operand] = as_accumulation(store).value();
    const Type type = store.value.type();
    BufferNode node = *make_scratch(store.target->buffer->name, type, Scope::Local, {1}, loc);
    node.type = type.with_lanes(lanes_);
    const Expr totals = make_expr(Op::Address, node.type, {0}, std::make_shared<BufferNode>(node));

    // The operations that have no handy identity do not mind seeing the old value again.
    const Expr old = load_of(store.target);
    const Expr start = op == Op::Add || op == Op::Xor ? cast(type, -0.0) : old;
    append(before, {{Allocate{totals->buffer}, loc}, {Store{totals, wide(start)}, loc}});

    std::vector<Expr> args;
    for (const Expr& arg : store.value->args)
      args.push_back(args.size() == operand ? contents(totals) : wide(value(arg, mask)));
    update(totals, make_expr(store.value->op, node.type, std::move(args)), mask, out, loc);

    Expr rest = contents(totals);
    for (int half = lanes_ / 2; half > 0; half /= 2)
      rest = bind_new("folded",
                      operate(op, rest, shuffle(rest, rest, [&](int i) { return i ^ half; })),
                      after, loc);
    after.emplace_back(
        Store{store.target, operate(op, old, make_expr(Op::FirstLane, type, {rest}))}, loc);
  }

  void run(const If& branch, const Expr& mask, Block& out, const Loc& loc) {
    const Expr condition = value(branch.condition, mask);
    if (!is_vector(condition)) {
      Block then_body = run(branch.then_body, mask);
      out.emplace_back(If{condition, std::move(then_body), run(branch.else_body, mask)}, loc);
      return;
    }
    const Expr holds = bind_new("holds", condition, out, loc);
    for (const Block* side : {&branch.then_body, &branch.else_body}) {
      if (side->empty()) continue;
      const Expr taken = bind_new(
          "taken", both(mask, side == &branch.then_body ? holds : inverse(holds)), out, loc);
      out.emplace_back(If{any(taken), run(*side, taken)}, loc);
    }
  }

  void run(const For& loop, const Expr& mask, Block& out, const Loc& loc) {
    failed |= varies(loop.extent);
    const Facts outside = facts_;
    if (loop.extent.as_int()) facts_.add_range(loop.var, loop.extent);
    out.emplace_back(For{loop.var, loop.extent, run(loop.body, mask), loop.kind}, loc);
    facts_ = outside;
  }

  template <class Other>
  void run(const Other& /*stmt*/, const Expr& /*mask*/, Block& /*out*/, const Loc& /*loc*/) {
    failed = true;
  }

  Expr lane_;
  int lanes_;
  const Dependences& dependences_;
  Facts facts_;
  std::map<const ExprNode*, Expr> vars_;
  std::map<Buffer, Buffer> locals_;
};

}  // namespace

std::optional<Accumulation> as_accumulation(const Store& store) {
  const Expr& value = store.value;
  const Expr old = load_of(store.target);
  if (value->op == Op::Fma)
    return same(value->args[2], old) ? std::optional(Accumulation{Op::Add, 2}) : std::nullopt;
  for (const Op op : {Op::Add, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor}) {
    for (size_t i = 0; value->op == op && i < 2; ++i) {
      if (same(value->args[i], old)) return Accumulation{op, i};
    }
  }
  return std::nullopt;
}

Expr shuffle(const Expr& a, const Expr& b, FunctionRef<int(int)> place) {
  std::vector<Expr> args{a, b};
  for (int i = 0; i < a.type().lanes; ++i) args.emplace_back(place(i));
  return make_expr(Op::Shuffle, a.type(), std::move(args));
}

std::optional<Block> widen(const For& loop, int lanes, const Place& place, const Loc& loc) {
  const Dependences dependences(loop, place.facts);
  if (!dependences.allow_vectors) return std::nullopt;
  const Expr step = make_var(loop.var->name, loop.var.type());
  const Expr steps = place.facts.simplify(loop.extent / lanes);
  const Expr lane = make_var("lane");
  Place inside = place;
  inside.facts.add_range(step, steps);
  inside.facts.add_range(lane, lanes);
  inside.facts.assume(step * lanes + lanes <= loop.extent);

  Widener widener(lane, lanes, dependences, inside.facts);
  const Block trip = simplify(substitute(loop.body, {{loop.var, step * lanes + lane}}), inside);
  Block body = widener.run(use_up_facts(trip, inside), {});
  if (widener.failed) return std::nullopt;
  Block result = std::move(widener.before);
  // Without a loop of one trip, the one around it is innermost, and gets prefetches.
  result.push_back(is_const(steps, 1) ? Stmt{If{true, substitute(body, {{step, 0}})}, loc}
                                      : Stmt{For{step, steps, std::move(body), loop.kind}, loc});
  append(result, widener.after);
  return result;
}

}  // namespace tilewright::cpu
