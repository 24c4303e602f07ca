#include "simplifier.h"

#include <algorithm>

#include "expr/facts.h"
#include "number.h"
#include "random.h"
#include "support/check.h"

namespace tilewright::fuzz {
namespace {

/// Nodes are built raw, so that constant folding is put to the test as well. The second and third
/// variables are those of loops.
class Expressions {
 public:
  Expressions(Random& random, std::vector<Expr> vars) : random_(random), vars_(std::move(vars)) {}

  Expr integer(Type type, int depth) {
    using enum Op;
    if (!made_.empty() && random_.percent(12)) return as(type, random_.pick(made_));
    if (depth == 0 && random_.percent(10)) return as(type, vars_[random_.between(1, 2)] - 5);
    if (depth == 0) return random_.percent(75) ? as(type, random_.pick(vars_)) : number(type);
    const Expr a = integer(type, depth - 1);
    const auto other = [&] { return integer(type, random_.between(0, depth - 1)); };
    const Op op = random_.pick(
        {Add,      Add,      Add,      Sub,      Sub,      Mul,      Mul, FloorDiv, FloorDiv,
         FloorDiv, FloorMod, FloorMod, FloorMod, TruncDiv, TruncMod, Min, Max,      And,
         Or,       Xor,      Shl,      Shr,      Neg,      Abs,      Not, Select,   Cast});
    std::vector<Expr> args{a};
    if (op == Cast) return as(type, integer(random_.pick({i32, i64, u32, i8, u8}), depth - 1));
    if (op == Select) {
      args = {condition(depth - 1), a, other()};
    } else if (op == Shl || op == Shr) {
      args.push_back(make_int(type, random_.between(0, 6)));
    } else if (op >= FloorDiv && op <= TruncMod && random_.percent(20)) {
      // The rules for a divisor that varies need one that is known to be positive.
      args.push_back(as(type, vars_[random_.between(1, 2)] + 1));
    } else if (op != Neg && op != Abs && op != Not) {
      args.push_back(random_.percent(op == Add || op == Sub ? 25 : 75) ? number(type) : other());
    }
    return made_.emplace_back(make_expr(op, type, args));
  }

  Expr condition(int depth) {
    using enum Op;
    if (depth > 0 && random_.percent(10)) return make_expr(Not, boolean, {condition(depth - 1)});
    if (depth > 0 && random_.percent(25)) {
      const Op op = random_.pick({And, Or});
      return make_expr(op, boolean, {condition(depth - 1), condition(depth - 1)});
    }
    const Op op = random_.pick({Lt, Lt, Le, Eq, Ne});
    const Type type = random_.percent(85) ? i32 : i64;
    return make_expr(op, boolean, {integer(type, depth), integer(type, random_.between(0, depth))});
  }

 private:
  static Expr as(Type type, const Expr& e) {
    return e.type() == type ? e : make_expr(Op::Cast, type, {e});
  }

  Expr number(Type type) {
    if (random_.percent(3))
      return make_int(type, random_.pick({1 << 16, 1 << 30, INT32_MAX, -(1 << 30)}));
    if (random_.percent(50))
      return make_int(type, random_.pick({2, 4, 4, 8, 8, 16, 32, 64, 3, 7, 15}));
    return make_int(type, random_.between(-6, 12));
  }

  Random& random_;
  std::vector<Expr> vars_;
  std::vector<Expr> made_;
};

/// Nothing where the expression is undefined.
std::optional<int64_t> value_at(const Expr& e, const std::vector<Expr>& vars,
                                const std::vector<int64_t>& point, Overflow overflow = {}) {
  const auto leaf = [&](const Expr& var) {
    return Number{point[std::ranges::find(vars, var.get(), &Expr::get) - vars.begin()]};
  };
  try {
    return evaluate(e, leaf, overflow).integer;
  } catch (const Unspecified&) {
    return std::nullopt;
  }
}

}  // namespace

std::string check_simplifier(uint64_t seed) {
  Random random(seed);
  const std::vector<Expr> vars{make_var("n"), make_var("i"), make_var("j"), make_var("x")};
  const Expr& n = vars[0];
  const std::vector<Expr> extents{random.pick<Expr>({4, 7, 32, 128, n, ceil_div(n, 8)}),
                                  random.pick<Expr>({2, 8, 12, 64, vars[1] + 1})};
  Expressions make(random, vars);
  const Expr assumed =
      random.pick<Expr>({true, n % 8 == 0, n > 0, make.condition(1), make.condition(2)});
  Facts facts;
  facts.add_range(vars[1], extents[0]);
  facts.add_range(vars[2], extents[1]);
  facts.assume(assumed);

  const int depth = random.between(1, 4);
  const Expr e = random.percent(35) ? make.condition(depth)
                                    : make.integer(random.pick({i32, i32, i64}), depth);
  const Expr simplified = facts.simplify(e);
  const Interval bounds = e.type().is_bool() ? Interval{} : facts.bounds(e);
  const auto [modulus, remainder] = e.type().is_bool() ? Congruence{} : facts.congruence(e);

  for (int tries = 0; tries < 24; ++tries) {
    std::vector<int64_t> point{
        random.pick({random.between(-4, 40), 8 * random.between(0, 20), 1 << 20}), 0, 0,
        random.pick({random.between(-70, 70), random.between(-3, 3), (1 << 26) - 1})};
    bool possible = true;
    for (int d = 0; possible && d < 2; ++d) {
      const auto extent = static_cast<int>(value_at(extents[d], vars, point).value_or(0));
      possible = extent > 0;
      if (possible) point[d + 1] = random.pick({0, extent - 1, random.between(0, extent - 1)});
    }
    if (!possible || value_at(assumed, vars, point) != 1) continue;
    const std::optional<int64_t> value = value_at(e, vars, point);
    if (!value) continue;

    std::string problem;
    if (const auto other = value_at(simplified, vars, point, Overflow::Wraps); other != value) {
      problem = format("`{}` is {}", simplified.str(), other ? format("{}", *other) : "undefined");
    } else if (bounds.low > std::max(*value, -Interval::kNone) || bounds.high < *value) {
      problem = format("its bounds are {} and {}", bounds.low, bounds.high);
    } else if (modulus == 0 ? *value != remainder
                            : (__int128_t{*value} - remainder) % modulus != 0) {
      problem = format("it should be {} modulo {}", remainder, modulus);
    }
    if (problem.empty()) continue;
    return format(
        "`{}` is {}, but {}\n  at n = {}, i = {} of {}, j = {} of {}, x = {}, assuming `{}`",
        e.str(), *value, problem, point[0], point[1], extents[0].str(), point[2], extents[1].str(),
        point[3], assumed.str());
  }
  return "";
}

}  // namespace tilewright::fuzz
