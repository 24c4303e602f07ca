#include "passes/converge.h"

#include <utility>

namespace tilewright {
namespace {

class Converger {
 public:
  Converger(const Expr& thread, const std::vector<Expr>& barrier, Dependence& varying)
      : thread_(thread), barrier_(barrier), varying_(varying) {}

  Block run(const Block& block, const Expr& active) {
    Block result;
    for (const Stmt& stmt : block)
      append(result, run(stmt, jumps_ ? active && !jumps_->skips : active));
    return result;
  }

 private:
  /// Variables that stand for `continue` and `break`, since no thread may really jump.
  struct Jumps {
    Expr skips;  ///< The rest of this trip.
    Expr has_left;
  };

  static Expr variable(const char* name, Type type, Block& into, const Loc& loc) {
    const Buffer buffer = make_scratch(name, type, Scope::Local, {1}, loc);
    into.emplace_back(Allocate{buffer}, loc);
    Expr held = make_load(buffer, {0, 0});
    into.push_back(make_store(held, make_zero(type), loc));
    return held;
  }

  Expr bind(const Expr& var, const Expr& value, Block& into, const Loc& loc) {
    varying_.add(var);
    into.emplace_back(Let{var, value, true}, loc);
    return var;
  }

  Block branch(const Expr& condition, const Block& then_body, const Block& else_body,
               const Expr& active, const Loc& loc) {
    Block result;
    const Expr taken = bind(make_var("taken", boolean), active && condition, result, loc);
    append(result, run(then_body, taken));
    append(result, run(else_body, active && !taken));
    return result;
  }

  Block repeat(const Expr& active, const Block& first, const Block& body, const Block& last,
               const Loc& loc) {
    Block result;
    Block trip;
    std::optional<Jumps> own;
    if (jumps_out(body))
      own = {variable("skips", boolean, trip, loc), variable("has_left", boolean, result, loc)};
    const Expr more =
        bind(make_var("more", boolean), own ? active && !own->has_left : active, trip, loc);
    const Expr any = make_var("any", boolean);
    trip.push_back(make_call(Intrinsic::BarrierAny, {barrier_[0], barrier_[1], more}, loc, any));
    trip.emplace_back(If{!any, {{Jump{true}, loc}}}, loc);
    append(trip, first);
    const std::optional<Jumps> outer = std::exchange(jumps_, own);
    append(trip, run(body, more));
    jumps_ = outer;
    const Expr stays = own ? more && !own->has_left : more;
    trip.emplace_back(If{stays, last}, loc);
    result.emplace_back(While{true, std::move(trip)}, loc);
    return result;
  }

  Block run(const Stmt& stmt, const Expr& active) {
    const Loc& loc = stmt.loc();
    Block result;
    if (stmt.as<Allocate>() != nullptr) return {stmt};
    if (const auto* let = stmt.as<Let>()) {
      bind(let->var,
           fold(Op::Select, let->value.type(), {active, let->value, make_zero(let->value.type())}),
           result, loc);
    } else if (const auto* call = stmt.as<Call>(); call != nullptr && call->result.defined()) {
      const Expr held = variable("result", call->result.type(), result, loc);
      Call inner = *call;
      inner.result = make_var("result", call->result.type());
      result.emplace_back(If{active, {{inner, loc}, make_store(held, inner.result, loc)}}, loc);
      bind(call->result, held, result, loc);
    } else if (const auto* choice = stmt.as<If>()) {
      return branch(choice->condition, choice->then_body, choice->else_body, active, loc);
    } else if (const auto* role = stmt.as<Role>()) {
      return branch(thread_ >= role->threads.begin && thread_ < role->threads.end(), role->body, {},
                    active, loc);
    } else if (const auto* loop = stmt.as<For>()) {
      const Type type = loop->var.type();
      const Expr count = variable("trip", type, result, loc);
      const Expr extent =
          bind(make_var("trips", type), select(active, loop->extent, make_zero(type)), result, loc);
      append(result, repeat(count < extent, {{Let{loop->var, count, true}, loc}}, loop->body,
                            {make_store(count, count + 1, loc)}, loc));
    } else if (const auto* open = stmt.as<While>()) {
      // A thread that has left the loop must not come back when the condition turns true again.
      const Expr going = variable("going", boolean, result, loc);
      result.push_back(make_store(going, active && open->condition, loc));
      append(result, repeat(going, {}, open->body, {make_store(going, open->condition, loc)}, loc));
    } else if (const auto* jump = stmt.as<Jump>(); jump != nullptr && jumps_) {
      Block marks{make_store(jumps_->skips, true, loc)};
      if (jump->leaves) marks.push_back(make_store(jumps_->has_left, true, loc));
      result.emplace_back(If{active, std::move(marks)}, loc);
    } else if (jump != nullptr) {
      throw CompileError(loc,
                         "threads exchange data through shared memory in this loop, but do not all "
                         "leave it together")
          .hint("give the loop a condition in place of `break` or `continue`");
    } else {
      result.emplace_back(If{active, {stmt}}, loc);
    }
    return result;
  }

  const Expr& thread_;
  const std::vector<Expr>& barrier_;
  Dependence& varying_;
  std::optional<Jumps> jumps_;  ///< Of the innermost loop, if it has any.
};

}  // namespace

Block converge(const Stmt& stmt, const Expr& thread, const std::vector<Expr>& barrier,
               Dependence& varying) {
  return Converger(thread, barrier, varying).run(Block{stmt}, true);
}

}  // namespace tilewright
