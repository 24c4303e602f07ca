// What a program can tell of its threads: which iterations each runs, and what it holds.
#include "cpu/fission.h"
#include "passes/ownership.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kMostDealt = int64_t{1} << 24;

Layout layout_of(const Parallel& loop, const Place& place, LayoutSource layouts) {
  if (loop.layout) return *loop.layout;
  std::vector<int64_t> extents;
  for (const Expr& extent : loop.extents) extents.push_back(constant(extent));
  for (const Access& access : accesses(loop.body)) {
    if (access.buffer()->scope != Scope::Fragment) continue;
    const auto held = layouts().find(storage(access.buffer()));
    if (held == layouts().end()) continue;
    const std::optional<Layout> followed = loop_layout_for(loop, access.element, held->second);
    if (followed && followed->thread_count() <= place.threads.count) return *followed;
  }
  const Grain grain = grain_of(loop);
  return deal_layout(extents, place.threads.count, std::max<int64_t>(grain.vector, 1), grain.axis,
                     false);
}

Block share_by_turns(const Parallel& loop, const Place& place, const Loc& loc) {
  Expr total = make_int(i64, 1);
  for (const Expr& extent : loop.extents) total = total * max(extent, 0);
  const Expr turn = make_var("turn", i64);
  const std::vector<Expr> index =
      unflatten(turn * place.threads.count + place.rank(), loop.extents);
  std::vector<Binding> bindings;
  for (size_t i = 0; i < index.size(); ++i) bindings.push_back({loop.vars[i], index[i]});
  return {{For{turn, ceil_div(total - place.rank(), place.threads.count),
               substitute(loop.body, bindings)},
           loc}};
}

Expr bound_by(const Stmt& stmt) {
  if (const auto* let = stmt.as<Let>()) return let->var;
  return stmt.as<Call>() != nullptr ? stmt.as<Call>()->result : Expr();
}

/// The local arrays that are best kept with the threads as their last dimension, so that a vector
/// of threads finds its elements side by side. One that mostly moves to and from memory is not,
/// since its elements make the better vector; nor is one whose bytes are seen in any other way.
std::set<Buffer> arrays_to_interleave(const Block& body) {
  constexpr int kUsesPerMove = 3;
  std::map<Buffer, int> votes;
  std::set<Buffer> pinned;
  walk(body, [&](const Stmt& stmt) {
    bool moves = false;
    for_each_own_access(stmt, [&](const Access& a) { moves |= a.buffer()->scope != Scope::Local; });
    for_each_own_access(stmt, [&](const Access& access) {
      const Buffer& buffer = access.buffer();
      if (buffer->base || (access.element->op != Op::Load && stmt.as<Store>() == nullptr))
        pinned.insert(storage(buffer));
      const bool is_run = !std::ranges::all_of(
          access.element->args, [](const Expr& i) { return i.as_int().has_value(); });
      if (is_run) votes[buffer] += moves ? -kUsesPerMove : 1;
    });
  });
  std::set<Buffer> found;
  for (const auto& [buffer, count] : votes) {
    if (count > 0 && !pinned.contains(storage(buffer))) found.insert(buffer);
  }
  return found;
}

class Spiller {
 public:
  Spiller(const Block& body, Expr counter, Expr thread, int threads)
      : counter_(std::move(counter)),
        thread_(std::move(thread)),
        threads_(threads),
        interleaved_(arrays_to_interleave(body)) {
    std::vector<Block> loops;
    walk(body, [&](const Stmt& stmt) {
      if (!is_over_threads(stmt)) return;
      loops.push_back({stmt});
      owned_.merge(bound_in(stmt.as<For>()->body));
    });
    for (const Block& loop : loops) {
      for (const Expr& use : taken_over(loop)) {
        if (is_access(use)) {
          array_for(storage(use->buffer));
        } else if (!of_variables_.contains(use.get())) {
          of_variables_[use.get()] =
              make_scratch(use->name, use.type(), Scope::Fragment, {threads_}, Loc::unknown());
        }
      }
    }
  }

  Replacement operator()(const Stmt& stmt) {
    if (!is_over_threads(stmt)) return std::nullopt;
    For loop = *stmt.as<For>();
    const Loc& loc = stmt.loc();
    const auto kept = [&](const Expr& var) {
      return make_load(of_variables_.at(var.get()), {thread_});
    };
    Block reloads;
    for (const Expr& use : taken_over({stmt})) {
      if (!is_access(use)) reloads.emplace_back(Let{use, kept(use)}, loc);
    }
    loop.body = rewrite(loop.body, [&](const Stmt& inner) -> Replacement {
      const auto* allocate = inner.as<Allocate>();
      if (allocate != nullptr && of_buffers_.contains(allocate->buffer)) return Block{};
      const Expr var = bound_by(inner);
      if (!of_variables_.contains(var.get())) return std::nullopt;
      return Block{inner, make_store(kept(var), var, loc)};
    });
    loop.body.insert(loop.body.begin() + 1, reloads.begin(), reloads.end());
    loop.body = rewrite_exprs(loop.body, [&](const Expr& e) {
      if (!is_access(e) || !of_buffers_.contains(storage(e->buffer))) return e;
      return make_expr(e->op, e->type, with_threads(e->buffer, e->args, thread_),
                       array_for(e->buffer));
    });
    return Block{{std::move(loop), loc}};
  }

 private:
  bool is_over_threads(const Stmt& stmt) const {
    return stmt.as<For>() != nullptr && same(stmt.as<For>()->var, counter_);
  }

  /// A variable or an access for each thing that only other loops over threads bind or allocate.
  std::vector<Expr> taken_over(const Block& loop) const {
    std::set<const void*> seen = bound_in(loop);
    std::vector<Expr> found;
    any_node(loop, [&](const Expr& e) {
      const void* identity =
          is_access(e) ? static_cast<const void*>(storage(e->buffer).get()) : e.get();
      if (owned_.contains(identity) && seen.insert(identity).second) found.push_back(e);
      return false;
    });
    return found;
  }

  std::vector<Expr> with_threads(const Buffer& local, std::vector<Expr> axes,
                                 const Expr& added) const {
    axes.insert(interleaved_.contains(local) ? axes.end() : axes.begin(), added);
    return axes;
  }

  const Buffer& array_for(const Buffer& local) {
    Buffer& array = of_buffers_[local];
    if (array) return array;
    const std::vector<Expr> shape = with_threads(local, local->shape, threads_);
    BufferNode node = *make_buffer(local->name, local->type, Scope::Fragment, shape, local->loc);
    if (local->base) node.base = array_for(local->base);
    return array = std::make_shared<BufferNode>(std::move(node));
  }

  Expr counter_, thread_;
  int threads_;
  std::set<Buffer> interleaved_;
  std::set<const void*> owned_;
  std::map<const ExprNode*, Buffer> of_variables_;
  std::map<Buffer, Buffer> of_buffers_;
};

}  // namespace

Block share_of_thread(const Parallel& loop, const Place& place, LayoutSource layouts,
                      const Loc& loc) {
  const std::optional<int64_t> size = product(loop.extents).as_int();
  if (!size || *size <= 0 || *size > kMostDealt) return share_by_turns(loop, place, loc);
  const Layout layout = layout_of(loop, place, layouts);
  const Expr slot = make_var("slot");
  const Iteration iteration = iteration_at(loop, layout, place.rank(), slot);
  const Stmt real(If{iteration.is_real, substitute(loop.body, iteration.bindings)}, loc);
  const Expr takes_part =
      place.rank() < layout.thread_count() && layout.is_first_replica(place.rank());
  return {{If{takes_part, {{For{slot, layout.slots(), {real}}, loc}}}, loc}};
}

Block spill_across_cuts(const Block& body, const Expr& counter, const Expr& thread, int threads) {
  Spiller spiller(body, counter, thread, threads);
  return rewrite(body, [&](const Stmt& stmt) { return spiller(stmt); });
}

}  // namespace tilewright::cpu
