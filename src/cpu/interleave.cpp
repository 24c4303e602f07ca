#include <algorithm>
#include <map>

#include "cpu/vectors.h"

namespace tilewright::cpu {
namespace {

/// Enough to hide the latency of an addition, and for bytes to fill a register.
constexpr int kWays = 4;
/// A larger body gains too little to be worth compiling four times.
constexpr size_t kMostNodes = 160;

class Interleaver {
 public:
  Interleaver(const For& loop, Cpu cpu) : loop_(loop), cpu_(cpu) {}

  bool pays() const {
    size_t nodes = 0;
    for (const Stmt& stmt : loop_.body) {
      if (stmt.as<Let>() == nullptr && stmt.as<Store>() == nullptr) return false;
      for_each_expr(stmt, [&](const Expr& e) { nodes += e->size; });
    }
    return loop_.kind == LoopKind::Unordered && nodes <= kMostNodes &&
           loop_.extent.as_int().value_or(kWays) >= kWays &&
           std::ranges::any_of(loop_.body, [&](const Stmt& stmt) {
             return accumulation(stmt) || is_narrow_store(stmt);
           });
  }

  Block run(const Loc& loc) {
    const Expr step = make_var(loop_.var->name, loop_.var.type());
    for (int way = 0; way < kWays; ++way) {
      values_[loop_.var.get()] = step * kWays + way;
      for (const Stmt& stmt : loop_.body) add(stmt, way == kWays - 1);
    }
    const Expr trips = max(loop_.extent, 0);
    Block result{{For{step, trips / kWays, std::exchange(body_, {}), loop_.kind}, loc}};
    if (is_const(trips % kWays, 0)) return result;

    const Expr rest = make_var(loop_.var->name, loop_.var.type());
    values_ = {{loop_.var.get(), trips / kWays * kWays + rest}};
    for (const Stmt& stmt : loop_.body)
      body_.push_back(map_exprs(stmt, [&](const Expr& e) { return in_trip(e); }));
    result.emplace_back(For{rest, trips % kWays, body_, loop_.kind}, loc);
    return result;
  }

 private:
  /// Into a vector of totals that nothing else in the loop touches.
  std::optional<Accumulation> accumulation(const Stmt& stmt) const {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->target->buffer->type.lanes == 1 ||
        !store->target->args[0].as_int())
      return std::nullopt;
    const auto is_total = [&](const Access& a) { return a.buffer() == store->target->buffer; };
    return std::ranges::count_if(accesses(loop_.body), is_total) == 2 ? as_accumulation(*store)
                                                                      : std::nullopt;
  }

  /// Only the last statement of a trip can wait for the next trips. x86 packs several vectors more
  /// cheaply than it narrows each, and streams whole registers faster.
  bool is_narrow_store(const Stmt& stmt) const {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || &stmt != &loop_.body.back() || !cpu_.is_x86()) return false;
    const Expr& target = store->target;
    const Type type = target.type();
    if (type.lanes != cpu_.lanes() || (type.bits != 8 && type.bits != 16) || type.is_bool() ||
        target->args.size() > 1 || target->buffer->type.lanes > 1)
      return false;
    const std::set<const void*> inner = bound_in(loop_.body);
    const auto changes = [&](const Expr& e) {
      return e->op == Op::Load || same(e, loop_.var) || inner.contains(e.get());
    };
    const Linear offset = read_linear(target->args[0]);
    return offset.coefficient(loop_.var) == type.lanes &&
           std::ranges::all_of(offset.terms, [&](const Term& term) {
             return same(term.atom, loop_.var) || !any_node(term.atom, changes);
           });
  }

  Expr in_trip(const Expr& e) const {
    if (const auto found = values_.find(e.get()); found != values_.end()) return found->second;
    if (e->args.empty()) return e;
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(in_trip(arg));
    return make_expr(e->op, e.type(), std::move(args), e->buffer);
  }

  void add(const Stmt& old, bool is_last) {
    const Stmt stmt = map_exprs(old, [&](const Expr& e) { return in_trip(e); });
    if (const auto* let = stmt.as<Let>()) {
      values_[let->var.get()] = bind_new(let->var->name, let->value, body_, old.loc());
    } else if (const std::optional<Accumulation> step = accumulation(old)) {
      add_term(*stmt.as<Store>(), *step, is_last, old.loc());
    } else if (is_narrow_store(old)) {
      add_piece(*stmt.as<Store>(), old.loc());
    } else {
      body_.push_back(stmt);
    }
  }

  void add_term(const Store& store, Accumulation step, bool is_last, const Loc& loc) {
    const Expr& value = store.value;
    std::vector<Expr> args = value->args;
    Expr& part = parts_[store.target->buffer];
    if (part.defined()) {
      args[step.operand] = part;
      part = bind_new("part", make_expr(value->op, value.type(), args), body_, loc);
    } else {
      part = value->op == Op::Fma ? operate(Op::Mul, args[0], args[1]) : args[1 - step.operand];
      part = bind_new("part", part, body_, loc);
    }
    if (is_last)
      body_.emplace_back(Store{store.target, operate(step.op, value->args[step.operand], part)},
                         loc);
  }

  void add_piece(const Store& store, const Loc& loc) {
    const Expr& value = store.value;
    if (pieces_.empty()) start_ = store.target;
    // The printer has quicker ways for casts that it sees together.
    pieces_.push_back(
        value->op == Op::Cast
            ? make_expr(Op::Cast, value.type(), {bind_new("piece", value->args[0], body_, loc)})
            : bind_new("piece", value, body_, loc));
    if (std::ssize(pieces_) * value.type().bits < 32) return;
    const Type type = value.type().with_lanes(cpu_.lanes() * 32 / value.type().bits);
    body_.emplace_back(Store{make_expr(Op::Address, type, start_->args, start_->buffer),
                             make_expr(Op::Concat, type, std::exchange(pieces_, {}))},
                       loc);
  }

  const For& loop_;
  Cpu cpu_;
  Block body_;
  std::map<const ExprNode*, Expr> values_;
  std::map<Buffer, Expr> parts_;
  std::vector<Expr> pieces_;  ///< Not yet stored. They go to `start_`.
  Expr start_;
};

}  // namespace

Block interleave_trips(const Block& body, Cpu cpu) {
  return rewrite(body, [&](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr) return std::nullopt;
    Interleaver interleaver(*stmt.as<For>(), cpu);
    return interleaver.pays() ? Replacement(interleaver.run(stmt.loc())) : std::nullopt;
  });
}

}  // namespace tilewright::cpu
