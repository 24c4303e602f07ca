#include "passes/dependence.h"
#include "passes/roles.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int64_t kMostReplicated = 32;
constexpr int64_t kLongestBoundedLoop = 1 << 16;

bool touches_fragment(const Block& block) {
  return std::ranges::any_of(storages(block),
                             [](const Buffer& b) { return b->scope == Scope::Fragment; });
}

/// A layout needs constant extents: a loop over fragments runs to its bound, under a guard.
Block bound_loops(const Block& body, const Context& context) {
  return rewrite(body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
    if (stmt.as<Parallel>() == nullptr || !touches_fragment({stmt})) return std::nullopt;
    Parallel loop = *stmt.as<Parallel>();
    for (size_t i = 0; i < loop.vars.size(); ++i) {
      if (loop.extents[i].as_int()) continue;
      int64_t most = place.facts.bounds(loop.extents[i]).high;
      for (const Stmt& always : loop.body) {
        if (always.as<Store>() == nullptr) continue;
        const Expr& target = always.as<Store>()->target;
        for (int axis = 0; axis < target->buffer->rank() && !target->buffer->in_memory(); ++axis) {
          if (same(target->args[axis], loop.vars[i]))
            most = std::min(most, target->buffer->extents()[axis]);
        }
      }
      if (most > kLongestBoundedLoop) continue;
      loop.body = {{If{loop.vars[i] < loop.extents[i], loop.body}, stmt.loc()}};
      loop.extents[i] = most;
      context.choose(stmt.loc(), Form::BoundedLoop);
    }
    return Block{{loop, stmt.loc()}};
  });
}

struct Usage {
  std::vector<ThreadRange> ranges;
  bool by_single_threads = false;
  bool stored_by_thread_index = false;  ///< As in `f[thread] = ...`.
  bool read_collectively = false;
  bool is_placed = false;    ///< A loop over it must stay on its threads.
  bool is_lent_out = false;  ///< A foreign function takes its registers.
  std::string obstacle;      ///< Why it cannot live in registers.

  /// The range that all the others contain, if there is one.
  std::optional<ThreadRange> innermost() const {
    const ThreadRange least = *std::ranges::min_element(ranges, {}, &ThreadRange::count);
    const auto holds = [&](ThreadRange range) { return range.contains(least); };
    return std::ranges::all_of(ranges, holds) ? std::optional(least) : std::nullopt;
  }
};

std::map<Buffer, Usage> survey(const Block& body, const Place& top,
                               const std::set<Buffer>& placed) {
  std::map<Buffer, Usage> usages;
  walk(body, top, [&](const Stmt& stmt, const Place& place) {
    if (place.in_parallel) return;
    const auto* loop = stmt.as<Parallel>();
    const std::vector<Buffer> touched = loop != nullptr ? storages({stmt}) : std::vector<Buffer>();
    const auto note = [&](const Access& access) {
      const Buffer& fragment = storage(access.buffer());
      if (fragment->scope != Scope::Fragment) return;
      Usage& usage = usages[fragment];
      if (std::ranges::find(usage.ranges, place.threads) == usage.ranges.end()) {
        usage.ranges.push_back(place.threads);
      }
      const bool is_lent = lends_registers(stmt) && access.element->op == Op::Address;
      usage.is_lent_out |= is_lent && is_call(stmt, Intrinsic::Foreign);
      usage.is_placed |=
          loop != nullptr && (loop->given || loop->completion != Completion::InOrder);
      usage.is_placed |= std::ranges::any_of(touched, [&](const Buffer& other) {
        return other != fragment && placed.contains(other);
      });
      usage.by_single_threads |= !is_collective(stmt) && !is_lent;
      usage.stored_by_thread_index |=
          !is_collective(stmt) && access.writes && uses(access.element, top.thread);
      usage.read_collectively |= is_collective(stmt) && access.reads;
      if (access.buffer()->type.total_bits() != fragment->type.total_bits()) {
        usage.obstacle = "it is viewed with elements of another width";
      }
      if (loop != nullptr && !product(loop->extents).as_int()) {
        usage.obstacle = "a parallel loop over it has no constant bound";
      }
    };
    if (loop == nullptr) {
      for_each_own_access(stmt, note);
    } else {
      for (const Access& access : accesses({stmt})) note(access);
    }
  });
  return usages;
}

/// The fragment becomes a shared buffer. A store that all threads made alike is now made by one.
Block move_to_shared(const Block& body, const Buffer& fragment, const Place& top) {
  const Buffer shared = make_scratch(fragment->name, fragment->type, Scope::Shared,
                                     fragment->extents(), fragment->loc);
  return rewrite(replace_storage(body, fragment, shared), top,
                 [&](const Stmt& stmt, const Place& place) -> Replacement {
                   const auto* allocate = stmt.as<Allocate>();
                   if (allocate != nullptr && allocate->buffer == shared) return Block{};
                   const auto* store = stmt.as<Store>();
                   if (store == nullptr || place.in_parallel ||
                       storage(store->target->buffer) != shared || uses(store->target, top.thread))
                     return std::nullopt;
                   const Expr value = make_var("value", store->value.type());
                   const Stmt once(Store{store->target, value}, stmt.loc());
                   return Block{{Let{value, store->value}, stmt.loc()},
                                {Parallel{{make_var("i")}, {1}, {once}}, stmt.loc()}};
                 });
}

/// Collective operations on the fragment are left to the threads that own it.
Block narrow_to(const Block& body, const Buffer& fragment, ThreadRange owners,
                const Context& context) {
  return rewrite(body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
    if (!is_collective(stmt) || place.threads == owners || !effects({stmt}).touches(fragment)) {
      return std::nullopt;
    }
    context.choose(stmt.loc(), Form::NarrowedToOwners);
    return Block{{Role{owners, {stmt}}, stmt.loc()}};
  });
}

}  // namespace

Block house_fragments(const Launch& kernel, const Context& context, FragmentLayouts& pinned) {
  std::set<Buffer> placed;
  for (const Annotation& annotation : kernel.annotations) {
    if (annotation.threads) placed.insert(annotation.buffer);
  }
  Block body = bound_loops(kernel.body, context);
  const std::vector<Buffer> all = storages(body);
  std::map<Buffer, Usage> usages = survey(body, context.top, placed);

  // Narrowing an operation may narrow the other fragments in it, so this repeats until it settles.
  for (bool changed = true; changed;) {
    changed = false;
    for (const Buffer& fragment : all) {
      const auto found = usages.find(fragment);
      if (found == usages.end() || found->second.ranges.size() == 1) continue;
      const std::optional<ThreadRange> owners = found->second.innermost();
      if (!owners || found->second.by_single_threads || found->second.is_placed) continue;
      body = narrow_to(body, fragment, *owners, context);
      usages = survey(body, context.top, placed);
      changed = true;
    }
  }

  const Dependence varying(body, context.top.thread);
  for (const Buffer& fragment : all) {
    if (!usages.contains(fragment)) continue;
    Usage& usage = usages.at(fragment);
    // Programs also use a fragment as each thread's own array.
    const bool is_scattered = usage.stored_by_thread_index && usage.read_collectively;
    const bool is_private =
        varying.of(fragment) && !is_scattered && !(usage.is_placed && usage.ranges.size() > 1);
    if (is_scattered) usage.obstacle = "threads store to it by their own index";
    if (usage.ranges.size() > 1 && !is_private)
      usage.obstacle = "different groups of threads use it";
    if (usage.by_single_threads && !is_private && fragment->elements() > kMostReplicated) {
      usage.obstacle = "it is indexed outside a parallel loop";
    }
    if (!usage.obstacle.empty() && is_private) {
      throw CompileError(fragment->loc,
                         format("each thread stores its own values in the fragment `{}`, and {}",
                                fragment->name, usage.obstacle))
          .hint("allocate it as a local buffer");
    }
    if (!usage.obstacle.empty() && usage.is_lent_out) {
      throw CompileError(fragment->loc,
                         format("a foreign function takes the registers of `{}`, but {}",
                                fragment->name, usage.obstacle));
    }
    if (!usage.obstacle.empty()) {
      context.remark(fragment->loc, format("`{}` is kept in shared memory, because {}",
                                           fragment->name, usage.obstacle));
      context.choose(fragment->loc, Form::KeptInShared);
      body = move_to_shared(body, fragment, context.top);
    } else if (usage.by_single_threads) {
      context.choose(fragment->loc, Form::ReplicatedFragment);
      pinned[fragment] = replicated_layout(
          fragment->extents(), std::ranges::max(usage.ranges, {}, &ThreadRange::count).count);
    }
  }
  return body;
}

}  // namespace tilewright
