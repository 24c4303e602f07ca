#include "passes/audit.h"

#include <functional>

#include "passes/addresses.h"
#include "passes/dependence.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// Whether `element` differs between any two iterations: each variable is a digit of some index.
bool tells_iterations_apart(const Parallel& loop, const Expr& element,
                            const std::set<const void*>& inner) {
  const auto number_of = [&](const Expr& e) {
    return std::ranges::find(loop.vars, e.get(), &Expr::get) - loop.vars.begin();
  };
  const auto varies = [&](const Expr& e) {
    return e->op == Op::Load || inner.contains(e.get()) || number_of(e) < std::ssize(loop.vars);
  };
  std::vector<bool> is_told(loop.vars.size());
  for (const Expr& index : indices(element)) {
    if (!is_index(index.type())) continue;
    std::vector<std::pair<int64_t, size_t>> digits;
    bool is_clean = true;
    for (const Term& term : read_linear(index).terms) {
      const size_t var = number_of(term.atom);
      var < loop.vars.size() ? digits.push_back({std::abs(term.coefficient), var})
                             : void(is_clean &= !any_node(term.atom, varies));
    }
    std::ranges::sort(digits);
    for (size_t i = 1; i < digits.size(); ++i) {
      const auto extent = loop.extents[digits[i - 1].second].as_int();
      is_clean &= extent && digits[i].first / digits[i - 1].first >= *extent;
    }
    for (const auto& [stride, var] : digits) is_told[var] = is_told[var] || is_clean;
  }
  for (size_t i = 0; i < is_told.size(); ++i) {
    if (!is_told[i] && !is_const(loop.extents[i], 1)) return false;
  }
  return true;
}

/// The storages in which two iterations might meet, in order of first use.
std::vector<Buffer> contested(const Parallel& loop, const std::set<const void*>& inner) {
  const std::vector<Access> all = accesses(loop.body);
  std::vector<Buffer> found = storages(loop.body);
  std::erase_if(found, [&](const Buffer& buffer) {
    const auto any = [&](FunctionRef<bool(const Access&)> test) {
      return std::ranges::any_of(
          all, [&](const Access& a) { return storage(a.buffer()) == buffer && test(a); });
    };
    if (buffer->scope == Scope::Local || !any([](const Access& a) { return a.writes; }) ||
        !any([](const Access& a) { return !a.atomic; })) {
      return true;
    }
    const Expr first = address_of(std::ranges::find(all, buffer, [](const Access& a) {
                                    return storage(a.buffer());
                                  })->element);
    return !any([&](const Access& a) { return !same(address_of(a.element), first); }) &&
           tells_iterations_apart(loop, first, inner);
  });
  return found;
}

/// Visits each element that the statement itself touches, with the condition under which it does.
void for_each_touch(const Stmt& stmt,
                    FunctionRef<void(const Expr& element, const Expr& when)> visit) {
  const std::function<void(const Expr&, const Expr&)> descend = [&](const Expr& e,
                                                                    const Expr& when) {
    const bool is_lazy =
        e->op == Op::Select || ((e->op == Op::And || e->op == Op::Or) && e.type().is_bool());
    for (size_t i = 0; e->has_load && i < e->args.size(); ++i) {
      const bool is_other_side = e->op == Op::Or || i == 2;
      descend(e->args[i],
              is_lazy && i > 0 ? when && (is_other_side ? !e->args[0] : e->args[0]) : when);
    }
    if (is_access(e)) visit(e, when);
  };
  for_each_expr(stmt, [&](const Expr& e) { descend(e, true); });
}

Block check_index(const Expr& element, const Expr& when, const Facts& facts, const Loc& loc) {
  const Expr strays = when && !facts.with(when).simplify(in_bounds(element));
  if (is_const(facts.simplify(strays), 0)) return {};
  Call report{
      .intrinsic = Intrinsic::ReportIndex, .args = element->args, .text = element->buffer->name};
  report.args.insert(report.args.end(), element->buffer->shape.begin(),
                     element->buffer->shape.end());
  return {{If{strays, {{std::move(report), loc}}}, loc}};
}

class Auditor {
 public:
  Auditor(const Parallel& loop, int number, const std::set<const void*>& inner)
      : loop_(loop),
        number_(number),
        contested_(loop.given ? std::vector<Buffer>() : contested(loop, inner)),
        unknown_(loop.body, Expr(), [&, written = effects(loop.body).writes](const Buffer& buffer) {
          return written.contains(buffer) && !inner.contains(buffer.get());
        }) {}

  /// `own` holds the elements that the iteration is sure to have stored, and so may read.
  Block run(const Block& block, Place place, std::vector<Expr> own) const {
    Block result;
    for (const Stmt& stmt : block) {
      const auto* store = stmt.as<Store>();
      for_each_touch(stmt, [&](const Expr& element, const Expr& when) {
        if (unknown_.of(address_of(element)) || unknown_.of(when)) return;
        if (element->buffer->scope == Scope::Fragment)
          append(result, check_index(element, when, place.facts, stmt.loc()));
        if (std::ranges::none_of(own, [&](const Expr& other) { return same(other, element); }))
          append(result, claim(element, when, stmt));
      });
      if (store != nullptr && !unknown_.of(store->target)) own.push_back(load_of(store->target));
      if (can_repeat(stmt)) {
        result.push_back(map_blocks(
            stmt, [&](const Block& inner) { return run(inner, place.inside(stmt, inner), own); }));
      } else if (jumps_out({stmt})) {
        break;
      }
      place.pass(stmt);
    }
    return result;
  }

 private:
  bool can_repeat(const Stmt& stmt) const {
    if (const auto* let = stmt.as<Let>()) return !unknown_.of(let->var);
    if (const auto* store = stmt.as<Store>()) return !unknown_.of(store->target->buffer);
    return stmt.as<Call>() == nullptr && !unknown_.steers(stmt);
  }

  Block claim(const Expr& element, const Expr& when, const Stmt& stmt) const {
    const Buffer& buffer = element->buffer;
    const auto found = std::ranges::find(contested_, storage(buffer));
    if (found == contested_.end()) return {};
    Claim kind = element->op == Op::Load ? Claim::Read : Claim::Atomic;
    Expr value = make_zero(u64);
    if (const auto* store = stmt.as<Store>(); store != nullptr && kind != Claim::Read) {
      const bool is_known = !unknown_.of(store->value) && store->value.type().total_bits() <= 64;
      kind = is_known ? Claim::Write : Claim::WriteOfUnknown;
      if (is_known) value = bits_of(store->value);
    }

    Expr position = make_int(i64, 0);
    for (int d = 0; d < buffer->rank(); ++d)
      position = position + cast(i64, element->args[d]) * buffer->strides[d];
    Expr iteration = make_int(i64, 0);
    for (size_t d = 0; d < loop_.vars.size(); ++d)
      iteration = iteration * loop_.extents[d] + loop_.vars[d];
    std::vector<Expr> args{number_,
                           static_cast<int>(found - contested_.begin()),
                           static_cast<int>(kind),
                           position * buffer->type.total_bits(),
                           value,
                           iteration,
                           buffer->rank()};
    args.insert(args.end(), element->args.begin(), element->args.end());
    args.insert(args.end(), loop_.extents.begin(), loop_.extents.end());
    const Call call{
        .intrinsic = Intrinsic::ClaimElement, .args = std::move(args), .text = buffer->name};
    return {{If{when && in_bounds(element), {{call, stmt.loc()}}}, stmt.loc()}};
  }

  static Expr bits_of(const Expr& value) {
    const Type type = value.type();
    if (type.lanes == 1)
      return type.is_float() ? reinterpret(u64, cast(f64, value)) : cast(u64, value);
    return cast(u64, reinterpret({Type::UInt, static_cast<uint8_t>(type.total_bits())}, value));
  }

  const Parallel& loop_;
  int number_;
  std::vector<Buffer> contested_;
  Dependence unknown_;
};

}  // namespace

bool iterations_may_meet(const Parallel& loop) {
  return !contested(loop, bound_in(loop.body)).empty();
}

Block audit_loop(const Parallel& loop, int number, const Facts& facts) {
  Place place{facts};
  for (size_t i = 0; i < loop.vars.size(); ++i)
    place.facts.add_range(loop.vars[i], loop.extents[i]);
  const Block audit = Auditor(loop, number, bound_in(loop.body)).run(loop.body, place, {});
  return contains<Call>(audit) ? audit : Block{};
}

Block audit_indices(const Block& body, const Place& start) {
  return rewrite(body, start, [](const Stmt& stmt, const Place& place) -> Replacement {
    if (place.in_parallel) return std::nullopt;
    Block result;
    const auto check = [&](const Expr& element, const Expr& when) {
      append(result, check_index(element, when, place.facts, stmt.loc()));
    };
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->plan.unit == GemmPlan::Wgmma) {
      for (const Region* region : {&gemm->a, &gemm->b}) {
        const std::vector<int> axes = region->axes();
        std::vector<Expr> steps;
        for (const int axis : axes) steps.push_back(region->extents[axis] - 1);
        check(region->corner, true);
        check(region->at(axes, steps), true);
      }
    } else if (!is_collective(stmt)) {
      for_each_touch(stmt, [&](const Expr& element, const Expr& when) {
        if (element->buffer->scope == Scope::Fragment) check(element, when);
      });
    }
    result.push_back(stmt);
    return result;
  });
}

void remark_on_plain_races(const Parallel& loop, const Context& context) {
  if (loop.given) return;
  std::vector<Expr> stored;
  for (const Stmt& stmt : loop.body) {
    if (jumps_out({stmt})) return;
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->target->buffer->scope == Scope::Local) continue;
    const Expr old = load_of(store->target);
    const auto is_old = [&](const Expr& e) { return same(e, old); };
    const bool updates = any_node(store->value, is_old) && std::ranges::none_of(stored, is_old);
    stored.push_back(old);
    for (size_t i = 0; updates && i < loop.vars.size(); ++i) {
      if (loop.extents[i].as_int().value_or(0) > 1 &&
          !Dependence(loop.body, loop.vars[i]).of(store->target)) {
        context.remark(stmt.loc(),
                       format("this is a race: iterations that differ only in `{}` all update one "
                              "element of `{}`. Use a serial loop, a reduction or an atomic",
                              loop.vars[i]->name, store->target->buffer->name));
      }
    }
  }
}

}  // namespace tilewright
