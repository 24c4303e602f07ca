#include "cpu/tasks.h"

#include <bitset>

#include "expr/tabulate.h"

namespace tilewright::cpu {
namespace {

using enum Intrinsic;

constexpr int kNamedBarriers = 16;
/// An mbarrier counts all its arrivals in its low bits, and has those of one phase above them.
constexpr int kCountBits = 44;

/// The threads for which `condition` holds, if they are consecutive.
std::optional<ThreadRange> range_of(const Expr& condition, const Place& place) {
  const auto taken =
      tabulate(condition, {{place.thread, place.threads.count, place.threads.begin}});
  if (!taken) return std::nullopt;
  const auto first = std::ranges::find(*taken, 1);
  const auto end = std::find(first, taken->end(), 0);
  if (std::find(end, taken->end(), 1) != taken->end()) return std::nullopt;
  return ThreadRange{place.threads.begin + static_cast<int>(first - taken->begin()),
                     static_cast<int>(end - first)};
}

Block with_waiting_roles(const Block& block, const Place& place) {
  const auto is_barrier = [](const Stmt& stmt) {
    return is_any(stmt, {BarrierWait, Barrier, BarrierSignal, SyncThreads});
  };
  Block result;
  for (const Stmt& stmt : block) {
    Block same{stmt};
    const auto* branch = stmt.as<If>();
    if (branch != nullptr && uses(branch->condition, place.thread) && any_stmt(same, is_barrier)) {
      const auto takers = range_of(branch->condition, place);
      const auto others =
          branch->else_body.empty() ? ThreadRange{} : range_of(!branch->condition, place);
      if (takers && others) {
        same.clear();
        if (takers->count > 0) same.emplace_back(Role{*takers, branch->then_body}, stmt.loc());
        if (others->count > 0) same.emplace_back(Role{*others, branch->else_body}, stmt.loc());
      }
    }
    for (const Stmt& one : same) {
      result.push_back(map_blocks(one, [&](const Block& inner) {
        return with_waiting_roles(inner, place.inside(one, inner));
      }));
    }
  }
  return result;
}

class BarrierCounter {
 public:
  BarrierCounter(const Block& body, const Context& context) : all_(context.top.threads) {
    std::bitset<kMaxThreads> syncing;
    walk(body, context.top, [&](const Stmt& stmt, const Place& place) {
      if (!is_call(stmt, SyncThreads) || place.threads == all_) return;
      for (int i = place.threads.begin; i < place.threads.end(); ++i) syncing.set(i);
    });
    syncing_in_roles_ = static_cast<int>(syncing.count());
  }

  Replacement operator()(const Stmt& stmt, const Place& place) const {
    const auto* call = stmt.as<Call>();
    if (call == nullptr) return std::nullopt;
    const Loc& loc = stmt.loc();
    const std::vector<Expr>& args = call->args;
    switch (call->intrinsic) {
      case BarrierInit: return Block{make_store(args[0], cast(u64, args[1]) << kCountBits, loc)};
      case BarrierArrive:
      case BarrierExpect: return Block{make_call(AtomicAdd, {args[0], make_int(u64, 1), 0}, loc)};
      case BarrierWait: return Block{make_call(Await, {is_over(args[0], args[1])}, loc)};
      case BarrierTest:
        if (!call->result.defined()) return Block{};
        return Block{{Let{call->result, is_over(args[0], args[1])}, loc}};
      case Post: return Block{make_store(args[0], load_of(args[0]) + 1, loc)};
      case Take:
        return Block{make_call(Await, {load_of(args[0]) > 0}, loc),
                     make_store(args[0], load_of(args[0]) - 1, loc)};
      case BarrierSignal: return Block{arrive(args[0], args[1], {}, place, loc)};
      case Barrier: return wait(args[0], is_const(args[1], 0) ? all_.count : args[1], place, loc);
      case SyncThreads: return wait(0, syncing_in_roles_, place, loc);
      default: return std::nullopt;
    }
  }

  /// Dead code, unless there are named barriers.
  Stmt reset(const Loc& loc) const {
    const std::vector<Expr> at{make_var("i"), make_var("id")};
    return {Parallel{at, named_->shape, {make_store(make_address(named_, at), 0, loc)}}, loc};
  }

 private:
  static Expr is_over(const Expr& barrier, const Expr& parity) {
    const Expr state = load_of(barrier);
    const Expr arrivals = state & make_int(u64, (int64_t{1} << kCountBits) - 1);
    return cast(i32, arrivals / (state >> kCountBits) & 1) != parity;
  }

  /// All the role's threads arrive. `ticket` gets the round that they belong to.
  Stmt arrive(const Expr& id, const Expr& threads, const Expr& ticket, const Place& place,
              const Loc& loc) const {
    const Expr arrived = make_load(named_, {0, id});
    const Expr round = make_load(named_, {1, id});
    Block body{
        make_store(arrived, arrived + place.threads.count, loc),
        {If{arrived >= threads, {make_store(arrived, 0, loc), make_store(round, round + 1, loc)}},
         loc}};
    if (ticket.defined()) body.insert(body.begin(), make_store(ticket, round, loc));
    return {Parallel{.body = std::move(body), .is_tile_operation = true}, loc};
  }

  Block wait(const Expr& id, const Expr& threads, const Place& place, const Loc& loc) const {
    if (place.threads == all_ || place.facts.proves(threads <= place.threads.count))
      return {make_call(SyncRole, {}, loc)};
    const Expr ticket = make_load(make_scratch("ticket", i32, Scope::Fragment, {1}, loc), {0});
    return {arrive(id, threads, ticket, place, loc),
            make_call(Await, {make_load(named_, {1, id}) != ticket}, loc)};
  }

  ThreadRange all_;
  /// Threads that are in none of the roles with a `SyncThreads` will have left by then.
  int syncing_in_roles_ = 0;
  /// For each id, the threads that have arrived, and the rounds that are over.
  Buffer named_ =
      make_scratch("named_barriers", i32, Scope::Fragment, {2, kNamedBarriers}, Loc::unknown());
};

bool has_waiting_role(const Stmt& stmt) {
  return any_stmt({stmt},
                  [](const Stmt& s) { return s.as<Role>() != nullptr && calls({s}, Await); });
}

/// Adds the ranges of the outermost roles, and joins those that overlap.
void add_ranges(const Block& block, std::vector<ThreadRange>& ranges) {
  for (const Stmt& stmt : block) {
    if (stmt.as<Role>() == nullptr) {
      for_each_block(stmt, [&](const Block& inner) { add_ranges(inner, ranges); });
      continue;
    }
    ThreadRange joined = stmt.as<Role>()->threads;
    std::erase_if(ranges, [&](ThreadRange other) {
      if (other.end() <= joined.begin || joined.end() <= other.begin) return false;
      const int begin = std::min(other.begin, joined.begin);
      joined = {begin, std::max(other.end(), joined.end()) - begin};
      return true;
    });
    ranges.push_back(joined);
  }
}

/// Ranges that cover `all`.
std::vector<ThreadRange> with_gaps(std::vector<ThreadRange> ranges, ThreadRange all) {
  for (int next = all.begin; next < all.end();) {
    ThreadRange following{all.end(), 0};
    for (const ThreadRange range : ranges) {
      if (range.begin >= next && range.begin < following.begin && range.count > 0)
        following = range;
    }
    if (following.begin > next) ranges.push_back({next, following.begin - next});
    next = following.end();
  }
  return ranges;
}

/// Whether it names something for the statements after it.
bool binds(const Stmt& stmt) {
  return stmt.as<Let>() != nullptr || stmt.as<Allocate>() != nullptr ||
         (stmt.as<Call>() != nullptr && stmt.as<Call>()->result.defined());
}

Block only_for(const Block& block, ThreadRange threads) {
  return rewrite(block, [&](const Stmt& stmt) {
    const auto* role = stmt.as<Role>();
    return role != nullptr && !threads.contains(role->threads) ? Replacement(Block{})
                                                               : std::nullopt;
  });
}

class TaskFormer {
 public:
  explicit TaskFormer(const Block& body) : written_(effects(body).writes) {}

  Block run(const Block& block, ThreadRange threads) const {
    Block result;
    for (std::span rest(block); !rest.empty();) {
      const size_t taken = has_waiting_role(rest[0]) ? fork(rest, threads, result) : 0;
      const ThreadRange inside =
          rest[0].as<Role>() != nullptr ? rest[0].as<Role>()->threads : threads;
      if (taken == 0)
        result.push_back(
            map_blocks(rest[0], [&](const Block& inner) { return run(inner, inside); }));
      rest = rest.subspan(std::max<size_t>(taken, 1));
    }
    return result;
  }

 private:
  /// Whether each task can run a copy of the statement for itself, with only its own roles in it.
  /// The rest of it must be the business of single threads.
  bool can_repeat(const Stmt& stmt) const {
    if (stmt.as<Role>() != nullptr) return true;
    bool can = !is_collective(stmt) && !is_any(stmt, {SyncRole, Exit});
    for_each_own_access(stmt, [&](const Access& a) {
      can &=
          a.atomic || a.buffer()->scope == Scope::Local || !written_.contains(storage(a.buffer()));
    });
    for_each_block(stmt, [&](const Block& inner) {
      can = can && std::ranges::all_of(inner, [&](const Stmt& s) { return can_repeat(s); });
    });
    return can;
  }

  /// Whether the statement can go before roles that come earlier.
  static bool can_precede(const Stmt& stmt, const Block& roles) {
    const auto acts = [](const Stmt& s) {
      return s.as<Role>() != nullptr || (s.as<Call>() != nullptr && !is_call(s, Assume));
    };
    return !any_stmt({stmt}, acts) && !effects({stmt}).conflicts_with(effects(roles));
  }

  /// Gives how many of the statements it has taken: none, unless they make several tasks.
  size_t fork(std::span<const Stmt> rest, ThreadRange all, Block& result) const {
    Block before;
    Block roles;
    size_t taken = 0;
    const auto last_role =
        std::find_if(rest.rbegin(), rest.rend(), [](const Stmt& s) { return contains<Role>({s}); });
    for (const Stmt& stmt : std::span(rest.begin(), last_role.base())) {
      if (jumps_out({stmt})) break;
      if (can_precede(stmt, roles)) {
        before.push_back(stmt);
      } else if (can_repeat(stmt) && !binds(stmt)) {
        roles.push_back(stmt);
      } else {
        break;
      }
      ++taken;
    }
    std::vector<ThreadRange> ranges;
    add_ranges(roles, ranges);
    if (ranges.size() < 2) return 0;
    Share tasks;
    for (const ThreadRange threads : with_gaps(ranges, all))
      tasks.body.emplace_back(Role{threads, run(only_for(roles, threads), threads)}, rest[0].loc());
    append(result, before);
    result.emplace_back(std::move(tasks), rest[0].loc());
    return taken;
  }

  std::set<Buffer> written_;
};

}  // namespace

Block find_waiting_roles(const Block& body, const Context& context) {
  return with_waiting_roles(body, context.top);
}

Block form_tasks(const Block& body, const Context& context) {
  const BarrierCounter counter(body, context);
  Block counted = rewrite(body, context.top, counter);
  if (!calls(counted, Await)) return counted;
  counted.insert(counted.begin(), counter.reset(body.front().loc()));
  return TaskFormer(counted).run(counted, context.top.threads);
}

}  // namespace tilewright::cpu
