#include "cpu/fuse.h"

#include <algorithm>
#include <unordered_map>

namespace tilewright::cpu {
namespace {

/// How many statements may stand between two loops that are joined.
constexpr ptrdiff_t kFarthest = 8;

/// Nothing moves past a statement that is not plain.
bool is_plain(const Stmt& stmt) {
  return !any_stmt({stmt}, [](const Stmt& s) {
    return (s.as<Call>() != nullptr && !is_call(s, Intrinsic::Assume)) || s.as<Jump>() != nullptr ||
           s.as<While>() != nullptr || s.as<Share>() != nullptr;
  });
}

int depth_of(const Block& block) {
  int depth = 0;
  for (const Stmt& stmt : block) {
    for_each_block(stmt, [&](const Block& inner) {
      depth = std::max(depth, depth_of(inner) + (stmt.as<For>() != nullptr ? 1 : 0));
    });
  }
  return depth;
}

bool waits_for_memory(const For& loop) {
  return std::ranges::any_of(effects(loop.body).reads,
                             [](const Buffer& b) { return b->scope == Scope::Global; });
}

/// A shallow loop is better left to get vectors of its own, unless the deep one before it waits for
/// memory: then the more work there is between its loads, the better.
bool suit_each_other(const For& first, const For& second) {
  const int lead = depth_of(first.body) - depth_of(second.body);
  return lead == 0 || (lead > 0 && waits_for_memory(first));
}

/// Whether `second` goes through a row of a few vectors with a number that `first` has only just
/// made of it. It would spend much of its time waiting for that.
bool should_lag(const For& first, const For& second) {
  const auto* row = second.body.size() == 1 ? second.body[0].as<For>() : nullptr;
  const int64_t length = row != nullptr ? row->extent.as_int().value_or(0) : 0;
  return length >= 32 && length <= 512 && first.extent.as_int() > 1 && waits_for_memory(first) &&
         first.body.back().as<For>() == nullptr;
}

/// Whether any two accesses that may meet, and of which one writes, fail `are_harmless`.
bool conflict(const Block& first, const Block& second, Aliasing aliasing,
              FunctionRef<bool(const Expr&, const Expr&)> are_harmless) {
  const std::vector<Access> later = accesses(second);
  return std::ranges::any_of(accesses(first), [&](const Access& a) {
    return std::ranges::any_of(later, [&](const Access& b) {
      return (a.writes || b.writes) &&
             (storage(a.buffer()) == storage(b.buffer()) ||
              aliasing.may_overlap(a.buffer(), b.buffer())) &&
             !are_harmless(a.element, b.element);
    });
  });
}

/// Whether `later` can go before `earlier`.
bool commute(const Block& earlier, const Stmt& later, Aliasing aliasing) {
  const std::set<const void*> bound = bound_in(earlier);
  const auto needs = [&](const Expr& e) {
    return bound.contains(e.get()) || (is_access(e) && bound.contains(storage(e->buffer).get()));
  };
  return !any_node({later}, needs) &&
         !conflict(earlier, {later}, aliasing, [](const Expr&, const Expr&) { return false; });
}

/// The two loops as one, if each trip of `second` needs only the same trip of `first`.
std::optional<For> joined(const For& first, const For& second, Aliasing aliasing, const Loc& loc) {
  if (first.kind != LoopKind::Unordered || !same(first.extent, second.extent) ||
      first.extent->has_load || !suit_each_other(first, second)) {
    return std::nullopt;
  }
  const Effects made = effects(first.body);
  const auto is_passed = [&](const Buffer& b) {
    return b->scope != Scope::Global && made.touches(b);
  };
  if (std::ranges::none_of(storages(second.body), is_passed)) return std::nullopt;

  const Block rest = substitute(second.body, {{second.var, first.var}});
  Block both = first.body;
  append(both, rest);
  const std::set<const void*> inner = bound_in(both);
  const auto tells_trip = [&](const Expr& index) {
    if (!is_index(index.type())) return false;
    const Linear sum = read_linear(index);
    const auto varies = [&](const Expr& e) {
      return e->op == Op::Load || inner.contains(e.get()) || same(e, first.var);
    };
    return sum.coefficient(first.var) != 0 && std::ranges::all_of(sum.terms, [&](const Term& term) {
             return same(term.atom, first.var) || !any_node(term.atom, varies);
           });
  };
  const auto meet_in_one_trip = [&](const Expr& a, const Expr& b) {
    if (a->buffer != b->buffer) return false;
    for (size_t axis = 0; axis < a->args.size(); ++axis) {
      if (same(a->args[axis], b->args[axis]) && tells_trip(a->args[axis])) return true;
    }
    return false;
  };
  if (conflict(first.body, rest, aliasing, meet_in_one_trip)) return std::nullopt;
  if (!should_lag(first, second)) return For{first.var, first.extent, both, first.kind};
  const Expr& trip = first.var;
  return For{trip,
             first.extent + 1,
             {{If{trip < first.extent, first.body}, loc},
              {If{trip > 0, substitute(second.body, {{second.var, trip - 1}})}, loc}}};
}

/// Joins `stmt` to one of the last loops of `block`. What stands between goes before or after them.
bool join_to_earlier(Block& block, const Stmt& stmt, Aliasing aliasing) {
  for (auto at = block.end(); at != block.begin() && block.end() - at <= kFarthest;) {
    if (!is_plain(*--at)) return false;
    std::optional<For> loop = at->as<For>() != nullptr
                                  ? joined(*at->as<For>(), *stmt.as<For>(), aliasing, at->loc())
                                  : std::nullopt;
    if (!loop) continue;
    Block before;
    Block after{*at};
    for (const Stmt& between : std::span(at + 1, block.end()))
      (commute(after, between, aliasing) ? before : after).push_back(between);
    if (!commute({after.begin() + 1, after.end()}, stmt, aliasing)) return false;
    after.front() = {std::move(*loop), at->loc()};
    block.erase(at, block.end());
    append(block, before);
    append(block, after);
    return true;
  }
  return false;
}

class Forwarder {
 public:
  explicit Forwarder(bool has_threads) : has_threads_(has_threads) {}

  struct Known {
    Expr element;  ///< A load.
    Expr value;    ///< A variable, or a constant.
  };

  Block run(const Block& block, std::vector<Known> known) {
    std::vector<std::pair<Stmt, Expr>> stores;
    for (const Stmt& old : block) {
      const auto forget_written = [&] {
        const std::set<Buffer> written = effects({old}).writes;
        const bool yields = calls({old}, Intrinsic::Await);
        std::erase_if(known, [&](const Known& k) {
          return yields || written.contains(storage(k.element->buffer));
        });
      };
      const auto* store = old.as<Store>();
      if (store == nullptr) forget_written();
      Stmt stmt = map_exprs(old, [&](const Expr& e) { return forward(e, known); });
      stmt = map_blocks(stmt, [&](const Block& inner) { return run(inner, known); });
      Expr var;
      if (store != nullptr) {
        forget_written();
        var = note(*stmt.as<Store>(), known);
      }
      stores.emplace_back(stmt, var);
    }

    Block result;
    for (const auto& [stmt, var] : stores) {
      if (!used_.contains(var.get())) {
        result.push_back(stmt);
        continue;
      }
      result.emplace_back(Let{var, stmt.as<Store>()->value}, stmt.loc());
      result.emplace_back(Store{stmt.as<Store>()->target, var}, stmt.loc());
    }
    return result;
  }

 private:
  /// Gives the variable that is to hold the value, if it needs one.
  Expr note(const Store& store, std::vector<Known>& known) const {
    const Buffer& buffer = store.target->buffer;
    if (store.target->has_load || buffer->scope == Scope::Global ||
        (has_threads_ && buffer->scope != Scope::Local)) {
      return {};
    }
    const Expr var = store.value->op <= Op::Var ? Expr() : make_var(buffer->name, buffer->type);
    known.push_back({load_of(store.target), var.defined() ? var : store.value});
    return var;
  }

  Expr forward(const Expr& whole, const std::vector<Known>& known) {
    if (!whole->has_load || known.empty()) return whole;
    return rewrite(whole, [&](const Expr& e) {
      const auto found =
          std::ranges::find_if(known, [&](const Known& k) { return same(k.element, e); });
      if (found == known.end()) return e;
      return used_.try_emplace(found->value.get(), found->value).first->second;
    });
  }

  bool has_threads_;
  std::unordered_map<const ExprNode*, Expr> used_;
};

}  // namespace

Block fuse_loops(const Block& body, Aliasing aliasing) {
  Block result;
  for (const Stmt& stmt : body) {
    const bool can_join =
        stmt.as<For>() != nullptr && stmt.as<For>()->kind == LoopKind::Unordered && is_plain(stmt);
    if (!can_join || !join_to_earlier(result, stmt, aliasing)) result.push_back(stmt);
  }
  for (Stmt& stmt : result)
    stmt = map_blocks(stmt, [&](const Block& inner) { return fuse_loops(inner, aliasing); });
  return result;
}

Block forward_stores(const Block& body, bool has_threads) {
  return Forwarder(has_threads).run(body, {});
}

}  // namespace tilewright::cpu
