#include <bitset>

#include "expr/tabulate.h"
#include "passes/roles.h"
#include "target/gpu.h"

namespace tilewright {
namespace {

/// The threads that may be at a statement.
struct Present {
  std::bitset<kMaxThreads> threads;
  bool together = true;  ///< If one of them is, all are.
};

struct Departure {
  Stmt by;
  Present who;
};

class DepartureChecker {
 public:
  explicit DepartureChecker(const Place& top) : top_(top), differing_vars_{top.thread} {}

  Present within(Present present, ThreadRange range) const {
    for (int i = 0; i < kMaxThreads; ++i)
      present.threads[i] = present.threads[i] && range.contains({i, 1});
    return present;
  }

  void visit(const Block& block, const Present& present) {
    if (present.threads.none()) return;
    for (const Stmt& stmt : block) {
      if (is_collective(stmt)) {
        check(stmt, present);
      } else if (is_call(stmt, Intrinsic::Exit) || stmt.as<Jump>() != nullptr) {
        gone_.push_back({stmt, present});
      } else if (const auto* role = stmt.as<Role>()) {
        visit(role->body, within(present, role->threads));
      } else if (const auto* branch = stmt.as<If>()) {
        visit(branch->then_body, where(present, branch->condition));
        visit(branch->else_body, where(present, !branch->condition));
      } else if (const auto* let = stmt.as<Let>()) {
        if (differs(let->value)) differing_vars_.push_back(let->var);
      } else if (const auto* store = stmt.as<Store>()) {
        note_store(*store);
      } else {
        Present inside = present;
        for_each_expr(stmt, [&](const Expr& bound) { inside.together &= !differs(bound); });
        for_each_block(stmt, [&](const Block& body) { visit_loop(body, inside); });
      }
    }
  }

 private:
  /// Whether the value was computed from the thread's index.
  bool differs(const Expr& value) const {
    return any_node(value, [&](const Expr& e) {
      if (e->op == Op::Load) return differing_locals_.contains(e->buffer);
      return std::ranges::any_of(differing_vars_, [&](const Expr& var) { return same(e, var); });
    });
  }

  void note_store(const Store& store) {
    const Buffer& buffer = store.target->buffer;
    if (buffer->scope != Scope::Local) return;
    if (differs(store.value)) {
      differing_locals_.insert(buffer);
    } else if (buffer->elements() == 1) {
      differing_locals_.erase(buffer);
    }
  }

  Present where(Present present, const Expr& condition) const {
    if (!differs(condition)) return present;
    if (condition->op == Op::And)
      return where(where(present, condition->args[0]), condition->args[1]);
    const auto taken = tabulate(condition, {{top_.thread, top_.threads.count}});
    present.together &= taken.has_value();
    for (int i = 0; taken && i < top_.threads.count; ++i)
      present.threads[i] = present.threads[i] && (*taken)[i] != 0;
    return present;
  }

  /// Those who `continue` are back for the next trip, and those who `break` after the loop.
  void visit_loop(const Block& body, const Present& present) {
    const auto before = std::ssize(gone_);
    const auto come_back = [&](bool all) {
      const auto is_back = [&](const Departure& departure) {
        return departure.by.as<Jump>() != nullptr && (all || !departure.by.as<Jump>()->leaves);
      };
      gone_.erase(std::remove_if(gone_.begin() + before, gone_.end(), is_back), gone_.end());
    };
    visit(body, present);
    come_back(false);
    if (std::ssize(gone_) > before && any_stmt(body, is_collective)) visit(body, present);
    come_back(true);
  }

  void check(const Stmt& collective, const Present& present) const {
    for (const auto& [by, who] : gone_) {
      const auto missing = who.threads & present.threads;
      if (missing.none() || (missing == present.threads && who.together)) continue;
      throw CompileError(collective.loc(), "some threads that share this operation may have left")
          .note(by.loc(), "they leave here")
          .hint("put the operation under a condition on the thread, such as `thread < 128`");
    }
  }

  const Place& top_;
  std::vector<Departure> gone_;
  std::vector<Expr> differing_vars_;
  std::set<Buffer> differing_locals_;
};

}  // namespace

void check_departures(const Block& body, const Context& context) {
  DepartureChecker checker(context.top);
  checker.visit(body, checker.within({std::bitset<kMaxThreads>().set()}, context.top.threads));
}

}  // namespace tilewright
