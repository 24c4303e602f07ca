#include <algorithm>

#include "cpu/vectors.h"
#include "passes/finish.h"
#include "passes/simplify.h"

namespace tilewright::cpu {
namespace {

constexpr int kFewestLanes = 4;
constexpr double kUnknownTrips = 64;
constexpr double kMostUnrolledCost = 192;

// Costs, in instructions.

double cost_of(const Expr& e) {
  if (e->args.empty()) return 0;
  const int lanes = e.type().lanes;
  double own = 1;
  if (is_access(e) && e->args.size() > 1) {
    own = e->args.size() == 2 ? 3 : 2.5 * lanes;
  } else if (e->op == Op::Shuffle) {
    return 1;
  } else if (e->op == Op::Splat || e->op == Op::Reinterpret) {
    own = 0;
  } else if (e->op == Op::Cast && (e.type().bits < 32 || e->args[0].type().bits < 16)) {
    own = 4;
  } else if (e->op == Op::FastExp2) {
    own = 16;
  } else if (e->op >= Op::FloorDiv && e->op <= Op::TruncMod) {
    const Expr& divisor = e->args[1]->op == Op::Splat ? e->args[1]->args[0] : e->args[1];
    own = divisor.as_int() ? 2 : 8 * lanes;
  } else if (lanes == 1 && is_index(e.type()) && e->op != Op::Load) {
    own = 0.25;  // Most of these are addresses, which the C compiler steps along.
  }
  for (const Expr& arg : e->args) own += cost_of(arg);
  return own;
}

double cost_of(const Block& block) {
  double total = 0;
  for (const Stmt& stmt : block) {
    for_each_expr(stmt, [&](const Expr& e) { total += cost_of(e); });
    if (const auto* loop = stmt.as<For>()) {
      const auto trips = loop->extent.as_int();
      const bool is_rest = loop->extent->op == Op::FloorMod;
      const double guess =
          loop->extent->op == Op::FloorDiv && loop->extent->args[1].as_int()
              ? kUnknownTrips / static_cast<double>(constant(loop->extent->args[1]))
              : kUnknownTrips;
      total += (trips     ? static_cast<double>(*trips)
                : is_rest ? 1
                          : guess) *
               (cost_of(loop->body) + 0.5);
    } else if (const auto* branch = stmt.as<If>();
               branch != nullptr && !branch->else_body.empty()) {
      total += (3 * cost_of(branch->then_body) + cost_of(branch->else_body)) / 4;
    } else {
      for_each_block(stmt, [&](const Block& inner) { total += cost_of(inner); });
    }
  }
  return total;
}

/// An index that adds a loop's variable to a loaded value is seen to be contiguous only if the
/// simplifier writes it out at its uses, which it does once the load has a name of its own.
Block name_loads_in_indices(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    const auto* let = stmt.as<Let>();
    if (let == nullptr || let->opaque || !is_index(let->var.type()) || !let->value->has_load)
      return std::nullopt;
    const Linear sum = read_linear(let->value);
    if (std::ranges::all_of(sum.terms, [](const Term& t) { return t.atom->has_load; }))
      return std::nullopt;
    Block block;
    Linear named = sum.constant;
    for (const Term& term : sum.terms) {
      const Expr atom =
          term.atom->has_load ? make_var(let->var->name, term.atom.type()) : term.atom;
      if (term.atom->has_load) block.emplace_back(Let{atom, term.atom}, stmt.loc());
      named.add(Linear(atom), term.coefficient);
    }
    block.emplace_back(Let{let->var, named.build(let->var.type())}, stmt.loc());
    return block;
  });
}

/// The comparisons that guard a loop's accesses, and that one test can decide for all its trips.
class Guards {
 public:
  explicit Guards(const For& loop) : loop_(loop), inner_(bound_in(loop.body)) {
    walk(loop.body, [&](const Stmt& stmt) {
      if (const auto* branch = stmt.as<If>()) add(branch->condition);
    });
    any_node(loop.body, [&](const Expr& e) {
      if (e->op == Op::Select && e->args[1]->has_load) add(e->args[0]);
      return false;
    });
  }

  Expr all_hold = true;

  For without() const {
    For loop = loop_;
    loop.body = rewrite_exprs(loop.body, [&](const Expr& e) { return has(e) ? Expr(true) : e; });
    return loop;
  }

 private:
  bool has(const Expr& e) const {
    return std::ranges::any_of(found_, [&](const Expr& other) { return same(e, other); });
  }

  void add(const Expr& e) {
    if (e->op == Op::And) {
      for (const Expr& arg : e->args) add(arg);
    }
    if ((e->op != Op::Lt && e->op != Op::Le) || !is_index(e->args[0].type()) || e->has_load ||
        has(e))
      return;
    const Linear slack = read_linear(e->args[1]) - read_linear(e->args[0]);
    const auto changes = [&](const Expr& n) {
      return same(n, loop_.var) || inner_.contains(n.get());
    };
    for (const Term& term : slack.terms) {
      if (!same(term.atom, loop_.var) && any_node(term.atom, changes)) return;
    }
    const int64_t growth = slack.coefficient(loop_.var);
    found_.push_back(e);
    all_hold = all_hold && substitute(e, {{loop_.var, growth < 0 ? loop_.extent - 1 : 0}});
  }

  const For& loop_;
  std::set<const void*> inner_;
  std::vector<Expr> found_;
};

class Vectorizer {
 public:
  Vectorizer(Cpu cpu, Aliasing aliasing) : cpu_(cpu), aliasing_(aliasing) {}

  Block run(const Block& block, const Place& start) const {
    Block result;
    for (Place place = start; const Stmt& stmt : block) {
      if (!contains<For>({stmt})) {
        append(result, use_up_facts({stmt}, place));
        place.pass(stmt);
        continue;
      }
      Block best{map_blocks(
          stmt, [&](const Block& inner) { return run(inner, place.inside(stmt, inner)); })};
      if (const auto* loop = stmt.as<For>(); loop != nullptr && !loop->extent->has_load &&
                                             is_plain(loop->body) && !may_read_own_results(*loop)) {
        for (const For& form : forms_of(*loop)) {
          const std::optional<Block> other = in_vectors(form, place, stmt.loc());
          if (other && cost_of(*other) < cost_of(best)) best = *other;
        }
      }
      append(result, best);
      place.pass(stmt);
    }
    return result;
  }

 private:
  static bool is_plain(const Block& body) {
    return !any_stmt(body, [](const Stmt& s) {
      return (s.as<Call>() != nullptr && !is_call(s, Intrinsic::Assume)) ||
             s.as<While>() != nullptr || s.as<Jump>() != nullptr;
    });
  }

  /// Under another tensor's name, that is.
  bool may_read_own_results(const For& loop) const {
    if (loop.kind == LoopKind::Unordered) return false;
    const std::vector<Buffer> all = storages(loop.body);
    return std::ranges::any_of(effects(loop.body).writes, [&](const Buffer& written) {
      return std::ranges::any_of(
          all, [&](const Buffer& other) { return aliasing_.may_overlap(written, other); });
    });
  }

  /// The loop itself and, if it only holds one that fills no whole vectors, the two as one.
  std::vector<For> forms_of(const For& loop) const {
    const auto* inner = loop.body.size() == 1 ? loop.body[0].as<For>() : nullptr;
    if (inner == nullptr || loop.kind != LoopKind::Unordered ||
        inner->kind != LoopKind::Unordered ||
        inner->extent.as_int().value_or(0) % cpu_.lanes() == 0 ||
        loop.extent.as_int().value_or(INT32_MAX) > INT16_MAX ||
        constant(inner->extent) > INT16_MAX) {
      return {loop};
    }
    const Expr flat = make_var(loop.var->name);
    const Block body = substitute(
        inner->body, {{loop.var, flat / inner->extent}, {inner->var, flat % inner->extent}});
    return {loop, {flat, cast(i32, loop.extent * inner->extent), body, loop.kind}};
  }

  int lanes_for(const For& loop, int most) const {
    const int64_t trips = loop.extent.as_int().value_or(INT32_MAX);
    int lanes = most;
    while (lanes > kFewestLanes && trips % lanes != 0 && trips < int64_t{3} * lanes) lanes /= 2;
    return trips < lanes ? 0 : lanes;
  }

  /// With whole registers of 32-bit lanes, or of 64-bit ones if it needs those.
  std::optional<Block> with_rest(const For& loop, const Place& place, const Loc& loc) const {
    int lanes = lanes_for(loop, cpu_.lanes());
    if (lanes == 0) return std::nullopt;
    std::optional<Block> block = widen(loop, lanes, place, loc);
    const auto is_too_wide = [&](const Expr& e) {
      return e.type().total_bits() > 32 * cpu_.lanes();
    };
    if (block && lanes > kFewestLanes && any_node(*block, is_too_wide))
      block = widen(loop, lanes /= 2, place, loc);
    if (!block) return std::nullopt;

    const Expr rest = make_var(loop.var->name, loop.var.type());
    const Expr extent = max(loop.extent, 0);
    const Block body = substitute(loop.body, {{loop.var, extent / lanes * lanes + rest}});
    append(
        *block,
        use_up_facts(simplify({{For{rest, extent % lanes, body, loop.kind}, loc}}, place), place));
    return block;
  }

  std::optional<Block> in_vectors(const For& loop, const Place& place, const Loc& loc) const {
    std::optional<Block> masked = with_rest(loop, place, loc);
    if (!masked) return std::nullopt;
    const Guards guards(loop);
    const Expr all_hold = place.facts.simplify(guards.all_hold);
    if (all_hold.as_int()) return masked;
    std::optional<Block> plain = with_rest(guards.without(), place, loc);
    if (!plain) return masked;
    const Expr test = use_up_facts({{If{all_hold}, loc}}, place).at(0).as<If>()->condition;
    return Block{{If{test, std::move(*plain), std::move(*masked)}, loc}};
  }

  Cpu cpu_;
  Aliasing aliasing_;
};

/// An extent that has a load is evaluated once, before its loop.
Block name_extents(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr || !stmt.as<For>()->extent->has_load) return std::nullopt;
    For loop = *stmt.as<For>();
    const Let trips{make_var("trips", loop.extent.type()), loop.extent};
    loop.extent = trips.var;
    return Block{{trips, stmt.loc()}, {std::move(loop), stmt.loc()}};
  });
}

/// Whatever the program said was meant for a GPU.
Block unroll_short_loops(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr) return std::nullopt;
    For loop = *stmt.as<For>();
    const bool is_short = loop.extent.as_int() && cost_of(Block{stmt}) <= kMostUnrolledCost &&
                          !calls(loop.body, Intrinsic::Multiply) &&
                          !calls(loop.body, Intrinsic::Transpose) &&
                          !calls(loop.body, Intrinsic::Await);
    loop.kind = is_short ? LoopKind::Unrolled : LoopKind::Serial;
    return Block{{std::move(loop), stmt.loc()}};
  });
}

}  // namespace

Block flatten_accesses(const Block& body) {
  return rewrite_exprs(body, [](const Expr& e) {
    return is_access(e) ? make_expr(e->op, e.type(), {offset(e)}, e->buffer) : e;
  });
}

Block vectorize(const Block& body, const Place& start, Cpu cpu, Aliasing aliasing) {
  if (cpu.lanes() == 1) return unroll_short_loops(use_up_facts(body, start));
  const Block named = simplify(name_loads_in_indices(name_extents(body)), start);
  return unroll_short_loops(interleave_trips(Vectorizer(cpu, aliasing).run(named, start), cpu));
}

}  // namespace tilewright::cpu
