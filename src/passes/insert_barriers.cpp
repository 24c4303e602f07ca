#include "passes/insert_barriers.h"

#include <functional>
#include <unordered_map>

#include "passes/converge.h"
#include "passes/own_parts.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// One access of the kernel's text, with all that it may touch.
struct Touch {
  Buffer storage;
  Interval bytes;  ///< In shared memory, from its start.
  bool writes = false;
  bool atomic = false;
  bool collective = false;
  bool by_async_proxy = false;
  /// A load that the program awaits by itself: it counts as a write only against earlier touches.
  bool is_own_load = false;
  /// The wait that ends it, if it goes on after its statement.
  std::optional<Intrinsic> ends_with;
  std::vector<OwnPart> parts;

  /// Two of these need no barrier: threads do not order their own accesses to global memory.
  bool is_loose() const { return storage->scope == Scope::Global && !collective; }
};

bool alike(const Touch& a, const Touch& b) {
  const auto parts = [](const Touch& t) {
    return std::tie(t.storage, t.bytes.low, t.bytes.high, t.writes, t.atomic, t.collective,
                    t.by_async_proxy, t.is_own_load, t.parts);
  };
  return parts(a) == parts(b);
}

bool overlap(const Touch& a, const Touch& b) {
  if (a.storage->scope != b.storage->scope) return false;
  if (a.storage->scope == Scope::Global) return a.storage == b.storage;
  return a.bytes.low <= b.bytes.high && b.bytes.low <= a.bytes.high;
}

/// `a` is the earlier one.
bool conflict(const Touch& a, const Touch& b) {
  const bool writes = a.writes || b.writes || (b.is_own_load && !a.is_own_load);
  if (!writes || (a.atomic && b.atomic && a.storage == b.storage) || !overlap(a, b)) return false;
  if (a.is_loose() && b.is_loose()) return false;
  return std::ranges::find_first_of(a.parts, b.parts) == a.parts.end();
}

bool are_apart(ThreadRange a, ThreadRange b) { return a.end() <= b.begin || b.end() <= a.begin; }

bool is_in_one_warp(ThreadRange threads) {
  return threads.begin / kWarpSize == (threads.end() - 1) / kWarpSize;
}

int64_t lanes_of(ThreadRange in_one_warp) {
  return ((int64_t{1} << in_one_warp.count) - 1) << in_one_warp.begin % kWarpSize;
}

struct LooseLast {
  bool operator()(const Touch* a, const Touch* b) const {
    return a->is_loose() != b->is_loose() ? b->is_loose() : std::less()(a, b);
  }
};
using Touches = std::set<const Touch*, LooseLast>;

bool conflicts(const Touches& earlier, const Touch& touch) {
  for (const Touch* other : earlier) {
    if (other->is_loose() && (touch.is_loose() || touch.storage->scope != Scope::Global)) break;
    if (conflict(*other, touch)) return true;
  }
  return false;
}

struct State {
  Touches pending;    ///< Since the last barrier.
  Touches in_flight;  ///< A barrier does not order these.
  Touches unfenced;   ///< Stores since the last proxy fence.

  void join(const State& other) {
    pending.insert(other.pending.begin(), other.pending.end());
    in_flight.insert(other.in_flight.begin(), other.in_flight.end());
    unfenced.insert(other.unfenced.begin(), other.unfenced.end());
  }
  friend bool operator==(const State&, const State&) = default;
};

/// The role in which a touch was made.
struct Origin {
  ThreadRange threads;
  bool waits = false;
};

/// What became of a loop that was entered in some state.
struct Outcome {
  Stmt loop;
  ThreadRange threads;
  State before;
  Stmt result;
  State after;
};

class Inserter {
 public:
  Inserter(const Launch& kernel, const Context& context)
      : kernel_(kernel), context_(context), varying_(kernel.body, kernel.thread) {
    varying_.add(kernel.warp);
    walk(kernel.body, context.top, [&](const Stmt& stmt, const Place& place) {
      const auto* call = stmt.as<Call>();
      if (is_call(stmt, Intrinsic::Barrier) || is_call(stmt, Intrinsic::BarrierSignal)) {
        const Interval ids = place.facts.bounds(call->args[0]);
        for (int64_t id = ids.low; ids.within(0, 15) && id <= ids.high; ++id) used_ids_.insert(id);
      }
      for_each_own_access(stmt, [&](const Access& access) {
        if (access.writes && (call == nullptr || !info(call->intrinsic).async_proxy))
          stored_by_threads_.insert(storage(access.buffer()));
      });
    });
    find_handovers();
  }

  Block run(const Block& block, Place place, State& state) {
    Block result;
    for (const Stmt& stmt : block) {
      if ((stmt.as<Role>() != nullptr && may_wait({stmt})) || calls({stmt}, Intrinsic::Exit))
        append(result, protect_roles({&stmt, &block.back() + 1}, place, state));
      append(result, run(stmt, place, state));
      place.pass(stmt);
    }
    return result;
  }

  Block lower_role_barriers(const Block& body) {
    return rewrite(body, context_.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
      if (!is_call(stmt, Intrinsic::SyncRole)) return std::nullopt;
      return Block{sync(place.threads, stmt.loc())};
    });
  }

  Block fence_at_uses(const Block& body) const {
    const auto needs_fence = [&](const Stmt& stmt) {
      const auto* call = stmt.as<Call>();
      return call != nullptr && info(call->intrinsic).async_proxy &&
             std::ranges::any_of(storages({stmt}), [&](auto& b) { return is_fenced_at_use(b); });
    };
    return rewrite(body, [&](const Stmt& stmt) -> Replacement {
      if (!is_collective(stmt) || !any_stmt({stmt}, needs_fence)) return std::nullopt;
      context_.choose(stmt.loc(), Form::ProxyFence);
      return Block{make_call(Intrinsic::FenceProxy, {}, stmt.loc()), stmt};
    });
  }

 private:
  bool is_watched(const Buffer& owner) const {
    if (owner->scope == Scope::Global)
      return context_.options.implicit_barriers && !context_.is_constant(owner) &&
             !context_.stored_once.contains(owner);
    return owner->scope == Scope::Shared &&
           (owner->ordering == Ordering::Always ||
            (owner->ordering == Ordering::Implicit && context_.options.implicit_barriers));
  }

  void find_handovers() {
    std::vector<std::pair<Origin, Effects>> roles;
    walk(kernel_.body, [&](const Stmt& stmt) {
      if (const auto* role = stmt.as<Role>())
        roles.emplace_back(Origin{role->threads, may_wait(role->body)}, effects(role->body));
      if (is_call(stmt, Intrinsic::RemoteStore) || is_call(stmt, Intrinsic::RemoteSend))
        handed_over_.insert(storage(stmt.as<Call>()->args[0]->buffer));
    });
    for (const auto& [reader, its] : roles) {
      for (const auto& [writer, theirs] : roles) {
        if ((!reader.waits && !writer.waits) || !are_apart(reader.threads, writer.threads))
          continue;
        std::ranges::set_intersection(its.reads, theirs.writes,
                                      std::inserter(handed_over_, handed_over_.end()));
      }
    }
  }

  /// Where the program's own barriers order a tile's stores, none of ours can follow a fence by the
  /// writers. The readers then fence, before each use.
  bool is_fenced_at_use(const Buffer& owner) const {
    return owner->scope == Scope::Shared && owner->ordering != Ordering::Protocol &&
           stored_by_threads_.contains(owner) &&
           (!is_watched(owner) || handed_over_.contains(owner));
  }

  /// How many elements from the one named an access of this statement covers; 0 if that is not
  /// known.
  static int64_t width_of(const Stmt& stmt, const Access& access) {
    const auto* call = stmt.as<Call>();
    if (call == nullptr || access.element->op == Op::Load ||
        info(call->intrinsic).operands == "avc")
      return 1;
    if (call->intrinsic == Intrinsic::AtomicAddVector) return constant(call->args[2]);
    if (call->intrinsic != Intrinsic::Move && call->intrinsic != Intrinsic::CopyAsync) return 0;
    return constant(call->args[2]) * 8 / access.buffer()->type.total_bits();
  }

  Touch describe(const Stmt& stmt, const Access& access, const Place& place,
                 bool collective) const {
    const Buffer& owner = storage(access.buffer());
    Touch touch{owner, {}, access.writes, access.atomic, collective};
    const auto* call = access.element->op == Op::Address ? stmt.as<Call>() : nullptr;
    touch.by_async_proxy = call != nullptr && info(call->intrinsic).async_proxy;
    if (call != nullptr && (call->by_hand || call->intrinsic == Intrinsic::RemoteSend))
      touch.is_own_load = std::exchange(touch.writes, false);
    if (call != nullptr && call->intrinsic == Intrinsic::Wgmma)
      touch.ends_with = Intrinsic::WgmmaWait;
    if (call != nullptr && call->intrinsic == Intrinsic::CopyAsync)
      touch.ends_with = Intrinsic::CopyWait;
    const int64_t width = width_of(stmt, access);
    if (width > 0) touch.parts = own_parts(access.element, width, place);
    if (owner->scope == Scope::Global) return touch;
    touch.bytes = {0, owner->bytes() - 1};
    const Interval elements = place.facts.bounds(offset(access.element));
    const int bits = access.buffer()->type.total_bits();
    if (width > 0 && elements.within(0, access.buffer()->elements())) {
      touch.bytes = {elements.low * bits / 8,
                     std::min(((elements.high + width) * bits - 1) / 8, touch.bytes.high)};
    }
    const int64_t start =
        std::ranges::find(kernel_.shared, owner, &Placement::buffer)->offset_bytes;
    touch.bytes = {touch.bytes.low + start, touch.bytes.high + start};
    return touch;
  }

  /// Those of the statement itself, or with `deep`, of everything in it too.
  std::vector<const Touch*> touches(const Stmt& stmt, const Place& place, bool deep,
                                    bool collective = false) {
    collective |= is_collective(stmt);
    auto [entry, is_new] = touches_.try_emplace(stmt.get(), stmt, std::vector<Touch>());
    std::vector<Touch>& own = entry->second.second;
    if (is_new) {
      for_each_own_access(stmt, [&](const Access& access) {
        if (is_watched(storage(access.buffer())))
          own.push_back(describe(stmt, access, place, collective));
      });
      // A tensor map hides the tensor that it stores to.
      if (is_call(stmt, Intrinsic::TmaStore) && !stmt.as<Call>()->by_hand && place.loops > 0 &&
          context_.options.implicit_barriers) {
        own.push_back({kernel_.tensor_maps[constant(stmt.as<Call>()->args[0])].tensor,
                       {},
                       true,
                       false,
                       true});
      }
    }
    std::vector<const Touch*> all;
    for (const Touch& touch : own) all.push_back(&touch);
    if (!deep || !is_relevant(stmt)) return all;
    for_each_block(stmt, [&](const Block& block) {
      Place here = place.inside(stmt, block);
      for (const Stmt& inner : block) {
        for (const Touch* touch : touches(inner, here, true, collective)) all.push_back(touch);
        here.pass(inner);
      }
    });
    return all;
  }

  bool is_relevant(const Stmt& stmt) const {
    return std::ranges::any_of(storages({stmt}), [&](const Buffer& b) { return is_watched(b); }) ||
           calls({stmt}, Intrinsic::TmaStore);
  }

  std::vector<Expr> barrier_of(ThreadRange threads, const Loc& loc) {
    if (threads.count == kernel_.threads) return {0, 0};
    if (threads == ThreadRange{0, context_.threads}) return {0, threads.count};
    if (!threads.whole(kWarpSize)) {
      throw CompileError(loc,
                         format("threads {} to {} need a barrier here, but are not whole warps",
                                threads.begin, threads.end() - 1));
    }
    auto [entry, is_new] = ids_.try_emplace({threads.begin, threads.count}, 15);
    while (is_new && !used_ids_.insert(entry->second).second) {
      if (--entry->second == 0)
        throw CompileError(
            loc, "the kernel's groups of threads need more than the 16 barriers of a block");
    }
    return {entry->second, threads.count};
  }

  Stmt sync(ThreadRange threads, const Loc& loc) {
    if (is_in_one_warp(threads) && (threads.count == kWarpSize || threads.count < kernel_.threads))
      return make_call(Intrinsic::SyncWarp, {make_int(u32, lanes_of(threads))}, loc);
    return make_call(Intrinsic::Barrier, barrier_of(threads, loc), loc);
  }

  /// What must come before these touches.
  Block protect(const std::vector<const Touch*>& next, const Place& place, State& state,
                const Loc& loc) {
    bool needs_fence = false;
    bool needs_barrier = false;
    std::vector<const Touch*> tested;
    for (const Touch* touch : next) {
      const auto is_alike = [&](const Touch* other) { return alike(*other, *touch); };
      if (std::ranges::any_of(tested, is_alike)) continue;
      tested.push_back(touch);
      const auto meets = [&](const Touch* other) { return overlap(*other, *touch); };
      needs_fence |= touch->by_async_proxy && !is_fenced_at_use(touch->storage) &&
                     std::ranges::any_of(state.unfenced, meets);
      needs_barrier = needs_barrier || conflicts(state.pending, *touch);
    }
    Block block;
    if (needs_fence) {
      context_.choose(loc, Form::ProxyFence);
      block.push_back(make_call(Intrinsic::FenceProxy, {}, loc));
    }
    if (needs_fence || needs_barrier) {
      context_.choose(loc, Form::Barrier);
      block.push_back(sync(place.threads, loc));
    }
    for (const Stmt& stmt : block) observe(*stmt.as<Call>(), place, state);
    return block;
  }

  void observe(const Call& call, const Place& place, State& state) {
    if (call.intrinsic == Intrinsic::FenceProxy) {
      // The fence counts only once a barrier has followed it.
      state.pending.insert(state.unfenced.begin(), state.unfenced.end());
      state.unfenced.clear();
    } else if (call.intrinsic == Intrinsic::Barrier || call.intrinsic == Intrinsic::BarrierAny) {
      if (is_const(call.args[1], 0) || is_const(call.args[1], place.threads.count))
        state.pending.clear();
    } else if (call.intrinsic == Intrinsic::SyncWarp) {
      const int64_t mask = call.args[0].as_int().value_or(0);
      if (is_in_one_warp(place.threads) && (lanes_of(place.threads) & ~mask) == 0)
        state.pending.clear();
    } else if (call.intrinsic == Intrinsic::SyncRole) {
      state.pending.clear();
    } else if (call.intrinsic == Intrinsic::CopiesLanded) {
      observe({Intrinsic::CopyWait, {0}}, place, state);
    } else if (call.intrinsic == Intrinsic::CopyWait || call.intrinsic == Intrinsic::WgmmaWait) {
      std::erase_if(state.in_flight, [&](const Touch* touch) {
        if (touch->ends_with != call.intrinsic) return false;
        complete(touch, state);
        return is_const(call.args[0], 0);
      });
    }
  }

  static void complete(const Touch* touch, State& state) {
    state.pending.insert(touch);
    if (touch->writes && touch->storage->scope == Scope::Shared) state.unfenced.insert(touch);
  }

  /// A statement that no barrier goes into.
  Block as_unit(const Stmt& stmt, const Place& place, bool deep, State& state) {
    const std::vector<const Touch*> all = touches(stmt, place, deep);
    Block result = protect(all, place, state, stmt.loc());
    for (const Touch* touch : all) {
      if (touch->ends_with) state.in_flight.insert(touch);
      if (touch->ends_with != Intrinsic::CopyWait) complete(touch, state);
    }
    if (const auto* call = stmt.as<Call>()) observe(*call, place, state);
    if (deep && stmt.as<Call>() == nullptr) {
      walk(stmt, [&](const Stmt& inner) {
        if (is_call(inner, Intrinsic::CopyWait) || is_call(inner, Intrinsic::WgmmaWait))
          observe(*inner.as<Call>(), place, state);
      });
    }
    result.push_back(stmt);
    return result;
  }

  /// The touches in a statement that are better protected before it. A loop that only reads would
  /// otherwise have its barrier in every trip, and the guard of a prefetch would have one that the
  /// statements after it cannot count on.
  std::vector<const Touch*> early_touches(const Stmt& stmt, const Place& place) {
    const bool is_loop = stmt.as<For>() != nullptr;
    const auto synchronises = [](const Stmt& s) {
      return is_call(s, Intrinsic::Barrier) || is_call(s, Intrinsic::BarrierWait) ||
             is_call(s, Intrinsic::CopyWait) || is_call(s, Intrinsic::SyncWarp);
    };
    if ((!is_loop && !calls({stmt}, Intrinsic::CopyAsync)) || any_stmt({stmt}, synchronises))
      return {};
    std::vector<const Touch*> all = touches(stmt, place, true);
    if (is_loop && std::ranges::any_of(all, &Touch::writes)) all.clear();
    return all;
  }

  /// A branch or a loop that all the threads go through together.
  Block run_uniform(const Stmt& stmt, const Place& place, State& state) {
    Block result = protect(early_touches(stmt, place), place, state, stmt.loc());
    append(result, as_unit(stmt, place, false, state));
    Stmt& current = result.back();
    if (stmt.as<If>() != nullptr) {
      State joined;
      current = map_blocks(stmt, [&](const Block& inner) {
        State side = state;
        Block block = run(inner, place.inside(stmt, inner), side);
        joined.join(side);
        return block;
      });
      state = std::move(joined);
      return result;
    }
    current = run_nest(stmt, place, state);
    return result;
  }

  /// Each trip of an outer loop runs the inner ones again, which would take exponential time if
  /// their outcomes were not kept.
  Stmt run_nest(const Stmt& loop, const Place& place, State& state) {
    if (place.loops < 2) return run_loop(loop, place, state);
    const auto [first, last] = outcomes_.equal_range(loop.get());
    for (auto entry = first; entry != last; ++entry) {
      const Outcome& known = entry->second;
      if (known.threads != place.threads || known.before != state) continue;
      state = known.after;
      return known.result;
    }
    State before = state;
    Stmt result = run_loop(loop, place, state);
    outcomes_.emplace(loop.get(), Outcome{loop, place.threads, std::move(before), result, state});
    return result;
  }

  /// Goes round until the state settles.
  Stmt run_loop(const Stmt& stmt, const Place& place, State& state) {
    Stmt current = stmt;
    const State outer_jumps = std::exchange(at_jumps_, {});
    for (State before; true;) {
      before = state;
      const Stmt previous = current;
      current = map_blocks(previous, [&](const Block& inner) {
        State trip = before;
        Block block = run(inner, place.inside(previous, inner), trip);
        // A `while` tests its condition again after each trip.
        if (stmt.as<While>() != nullptr) {
          Block test = as_unit(stmt, place, false, trip);
          block.insert(block.end(), test.begin(), test.end() - 1);
        }
        state.join(trip);
        return block;
      });
      state.join(at_jumps_);
      if (state == before) break;
    }
    at_jumps_ = outer_jumps;
    return current;
  }

  /// Whether `body` may stand still until other threads have done something.
  bool may_wait(const Block& body) const {
    for (const Intrinsic wait :
         {Intrinsic::BarrierWait, Intrinsic::BarrierTest, Intrinsic::Barrier,
          Intrinsic::ClusterWait, Intrinsic::GrowRegisters, Intrinsic::Take}) {
      if (calls(body, wait)) return true;
    }
    if (!contains<While>(body)) return false;
    const Dependence on_others(body, Expr(), [&](const Buffer& buffer) {
      return buffer->in_memory() && !context_.is_constant(buffer);
    });
    return any_stmt(body,
                    [&](const Stmt& s) { return s.as<While>() != nullptr && on_others.steers(s); });
  }

  /// A barrier after a role that waits would hang, and threads that have left cannot fence. So what
  /// the roles among `rest` need of the code that all threads ran is placed before them.
  Block protect_roles(std::span<const Stmt> rest, const Place& place, State& state) {
    std::vector<const Touch*> all;
    for (Place here = place; const Stmt& stmt : rest) {
      if (stmt.as<Role>() != nullptr)
        std::ranges::copy(touches(stmt, here, true), std::back_inserter(all));
      here.pass(stmt);
    }
    State common = state;
    for (Touches* some : {&common.pending, &common.unfenced})
      std::erase_if(*some, [&](const Touch* touch) { return origins_.contains(touch); });
    const Block result = protect(all, place, common, rest.front().loc());
    for (const Stmt& stmt : result) observe(*stmt.as<Call>(), place, state);
    return result;
  }

  Block run_role(const Stmt& stmt, const Place& place, State& state) {
    const Role& role = *stmt.as<Role>();
    const Origin here{role.threads, !kernel_.units.empty() || may_wait(role.body)};
    // Roles of which one waits run side by side, and a barrier between them would hang. What this
    // role's own threads did earlier, a barrier within it can order.
    State outside = state;
    State inside;
    for (Touches State::*some : {&State::pending, &State::unfenced}) {
      std::erase_if(outside.*some, [&](const Touch* touch) {
        const auto origin = origins_.find(touch);
        if (origin == origins_.end() || (!here.waits && !origin->second.waits)) return false;
        const ThreadRange others = origin->second.threads;
        if (role.threads.contains(others)) return (inside.*some).insert(touch).second;
        return are_apart(others, role.threads);
      });
    }
    const std::vector<const Touch*> all = touches(stmt, place, true);
    Block result = protect(all, place, outside, stmt.loc());
    for (const Stmt& added : result) {
      observe(*added.as<Call>(), place, state);
      observe(*added.as<Call>(), place, inside);
    }
    result.push_back(map_blocks(
        stmt, [&](const Block& inner) { return run(inner, place.inside(stmt, inner), inside); }));
    for (const Touch* touch : all) {
      complete(touch, state);
      origins_[touch] = here;
    }
    return result;
  }

  Block run(const Stmt& stmt, const Place& place, State& state) {
    if (stmt.as<Jump>() != nullptr) at_jumps_.join(state);
    const auto* role = stmt.as<Role>();
    const bool nests = role != nullptr || stmt.as<If>() != nullptr || stmt.as<For>() != nullptr ||
                       stmt.as<While>() != nullptr;
    if (!nests) return as_unit(stmt, place, true, state);
    if (role != nullptr && (role->threads.whole(kWarpSize) ||
                            (is_in_one_warp(role->threads) && may_wait(role->body)))) {
      return run_role(stmt, place, state);
    }
    // With a collective operation or a barrier in it, the program vouches that all threads agree.
    const bool is_vouched =
        role == nullptr && !converged_.contains(stmt.get()) && any_stmt({stmt}, [](const Stmt& s) {
          return is_collective(s) || is_call(s, Intrinsic::Barrier);
        });
    if (is_vouched || !varying_.steers(stmt)) return run_uniform(stmt, place, state);
    if (!converged_.contains(stmt.get()) && is_relevant(stmt) && exchanges_within(stmt, place)) {
      context_.choose(stmt.loc(), Form::Converged);
      const Block together =
          converge(stmt, kernel_.thread, barrier_of(place.threads, stmt.loc()), varying_);
      walk(together, [&](const Stmt& s) {
        if (s.as<If>() != nullptr) converged_.try_emplace(s.get(), s);
      });
      return run(together, place, state);
    }
    Block result = as_unit(stmt, place, true, state);
    if (jumps_out({stmt})) at_jumps_.join(state);
    return result;
  }

  /// Whether the statement would need a barrier inside it.
  bool exchanges_within(const Stmt& stmt, const Place& place) {
    std::vector<std::vector<const Touch*>> earlier;
    const auto meets_earlier = [&](const std::vector<const Touch*>& next) {
      return std::ranges::any_of(earlier, [&](const auto& group) {
        return std::ranges::any_of(group, [&](const Touch* a) {
          return std::ranges::any_of(next,
                                     [&](const Touch* b) { return a != b && conflict(*a, *b); });
        });
      });
    };
    bool found = false;
    const std::function<void(const Stmt&, const Place&, bool)> visit =
        [&](const Stmt& s, const Place& at, bool repeats) {
          const std::vector<const Touch*> own = touches(s, at, is_collective(s));
          found = found || meets_earlier(own);
          earlier.push_back(own);
          found = found || (repeats && !is_collective(s) && meets_earlier(own));
          if (is_collective(s)) return;
          for_each_block(s, [&](const Block& block) {
            Place here = at.inside(s, block);
            for (const Stmt& inner : block) {
              visit(inner, here, repeats || s.as<For>() != nullptr || s.as<While>() != nullptr);
              here.pass(inner);
            }
          });
        };
    visit(stmt, place, false);
    return found;
  }

  const Launch& kernel_;
  const Context& context_;
  Dependence varying_;
  /// Statements are kept beside what is known of them, so that their addresses stay their own.
  std::unordered_map<const StmtNode*, std::pair<Stmt, std::vector<Touch>>> touches_;
  std::unordered_map<const StmtNode*, Stmt> converged_;
  std::unordered_multimap<const StmtNode*, Outcome> outcomes_;
  std::map<const Touch*, Origin> origins_;
  std::set<Buffer> handed_over_;  ///< Written and read by roles or blocks that run side by side.
  State at_jumps_;
  std::set<int64_t> used_ids_{0};
  std::set<Buffer> stored_by_threads_;  ///< Rather than by TMA alone.
  std::map<std::pair<int, int>, int> ids_;
};

}  // namespace

Block insert_barriers(const Launch& kernel, const Context& context) {
  State state;
  Inserter inserter(kernel, context);
  const Block body = inserter.run(kernel.body, context.top, state);
  return inserter.fence_at_uses(inserter.lower_role_barriers(body));
}

}  // namespace tilewright
