#include "gpu/prefetch.h"

#include <unordered_map>

#include "gpu/tma.h"
#include "passes/tile_rewrites.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// The element that every iteration stores to, whichever way its branches go.
std::optional<Expr> always_stored(const Block& body) {
  for (const Stmt& stmt : body) {
    if (const auto* store = stmt.as<Store>()) return store->target;
    const auto* branch = stmt.as<If>();
    if (branch == nullptr) continue;
    const auto one = always_stored(branch->then_body);
    const auto other = always_stored(branch->else_body);
    if (one && other && same(*one, *other)) return one;
  }
  return std::nullopt;
}

/// Whether `stmt` is a parallel loop that writes nothing but `buffer`, and reads global memory.
bool fills_from_global(const Stmt& stmt, const Buffer& buffer) {
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr || loop->given || loop->completion > Completion::Barrier) return false;
  const Effects touched = effects({stmt});
  return touched.writes == std::set{buffer} && !touched.reads.contains(buffer) &&
         std::ranges::any_of(touched.reads,
                             [](const Buffer& b) { return b->scope == Scope::Global; });
}

/// The box that holds all that a load stores, if there is one.
std::optional<Region> filled_box(const Parallel& load) {
  const std::optional<Expr> target = always_stored(load.body);
  const auto strays = [&](const Access& a) { return a.writes && !same(a.element, *target); };
  if (!target || std::ranges::any_of(accesses(load.body), strays)) return std::nullopt;
  return as_box(load, *target, {});
}

bool are_apart(const Region& a, const Region& b) {
  for (size_t d = 0; a.buffer() == b.buffer() && d < a.extents.size(); ++d) {
    const Expr gap = b.corner->args[d] - a.corner->args[d];
    if (!gap->has_load && Facts().proves(gap >= a.extents[d] || -gap >= b.extents[d])) return true;
  }
  return false;
}

/// Loads that run ahead land in any order, so none may overwrite another.
bool has_disjoint_loads(const Episode& episode) {
  if (episode.loads.size() == 1) return true;
  std::vector<Region> earlier;
  for (const size_t position : episode.loads) {
    const std::optional<Region> box = filled_box(*(*episode.block)[position].as<Parallel>());
    const auto is_apart = [&](const Region& other) { return are_apart(*box, other); };
    if (!box || !std::ranges::all_of(earlier, is_apart)) return false;
    earlier.push_back(*box);
  }
  return true;
}

/// Every shared buffer asks what each statement touches.
class KnownEffects {
 public:
  const Effects& of(const Stmt& stmt) {
    const auto [entry, is_new] = known_.try_emplace(stmt.get());
    if (is_new) entry->second = effects({stmt});
    return entry->second;
  }

 private:
  std::unordered_map<const StmtNode*, Effects> known_;
};

class StreamFinder {
 public:
  /// `unknown` gives what the loader cannot foresee in a pipeline, or outside any; null for
  /// nothing.
  StreamFinder(const Buffer& buffer, FunctionRef<const Dependence*(const For*)> unknown,
               KnownEffects& effects)
      : buffer_(buffer), unknown_(unknown), effects_(effects) {}

  std::optional<Stream> run(const Block& body, const Place& top) {
    if (!scan(body, top, nullptr) || episodes_.empty()) return std::nullopt;
    if (!std::ranges::all_of(episodes_, has_disjoint_loads)) return std::nullopt;
    // An element that an episode leaves alone would keep an earlier episode's value.
    const auto is_whole = [&](const Episode& episode) {
      return coverage(episode) == Coverage::Whole;
    };
    if (!std::ranges::all_of(episodes_, is_whole) &&
        (episodes_.size() > 1 || coverage(episodes_[0]) == Coverage::Varying)) {
      return std::nullopt;
    }
    return Stream{buffer_, std::move(episodes_)};
  }

 private:
  enum class Coverage : uint8_t { Whole, Fixed, Varying };

  Coverage coverage(const Episode& episode) const {
    Coverage result = Coverage::Fixed;
    for (const size_t position : episode.loads) {
      const Parallel& loop = *(*episode.block)[position].as<Parallel>();
      const std::optional<Expr> target = always_stored(loop.body);
      if (target && covers(loop, *target)) return Coverage::Whole;
      const std::optional<Region> box = filled_box(loop);
      const auto is_fixed = [](const Expr& index) { return index.as_int().has_value(); };
      if (!box || !std::ranges::all_of(box->corner->args, is_fixed)) result = Coverage::Varying;
    }
    return result;
  }

  bool is_load(const Stmt& stmt, const Dependence* unknown) const {
    if (!fills_from_global(stmt, buffer_) || contains<Call>({stmt}) || contains<Jump>({stmt}))
      return false;
    if (unknown == nullptr) return true;
    // Its own variables are the one thing in it that may differ between threads.
    const Parallel& loop = *stmt.as<Parallel>();
    std::set<const ExprNode*> own;
    for (const Expr& var : loop.vars) own.insert(var.get());
    return !any_stmt({stmt}, [&](const Stmt& inner) {
      if (const auto* let = inner.as<Let>()) own.insert(let->var.get());
      if (const auto* serial = inner.as<For>()) own.insert(serial->var.get());
      bool found = false;
      for_each_expr(inner, [&](const Expr& e) {
        found = found || any_node(e, [&](const Expr& node) {
                  if (node->op == Op::Load) return unknown->of(node->buffer);
                  return node->op == Op::Var && !own.contains(node.get()) && unknown->of(node);
                });
      });
      return found;
    });
  }

  bool scan(const Block& block, Place place, const For* pipeline) {
    std::optional<Episode> open;
    const auto close = [&] {
      if (!open) return true;
      const auto start = block.begin() + static_cast<ptrdiff_t>(open->loads.front());
      const auto end = block.begin() + static_cast<ptrdiff_t>(open->last_use) + 1;
      episodes_.push_back(*std::exchange(open, std::nullopt));
      return episodes_.back().first_use > episodes_.back().loads.back() && !jumps_out({start, end});
    };
    for (size_t i = 0; i < block.size(); place.pass(block[i++])) {
      const Stmt& stmt = block[i];
      const Effects& touched = effects_.of(stmt);
      if (!touched.touches(buffer_)) continue;
      if (is_load(stmt, unknown_(pipeline))) {
        if (open && open->first_use != 0 && !close()) return false;
        if (!open) open = Episode{&block, {}, 0, 0, pipeline};
        open->loads.push_back(i);
        open->last_use = i;
        open->place = place;
      } else if (!touched.writes.contains(buffer_)) {
        if (!open) return false;
        if (open->first_use == 0) open->first_use = i;
        open->last_use = i;
      } else if (!close() || !scan_inside(stmt, place, pipeline)) {
        return false;
      }
    }
    return close();
  }

  bool scan_inside(const Stmt& stmt, const Place& place, const For* pipeline) {
    const auto* loop = stmt.as<For>();
    const Dependence* unknown = unknown_(pipeline);
    if (is_collective(stmt) || (unknown != nullptr && unknown->steers(stmt))) return false;
    if (loop != nullptr && loop->kind == LoopKind::Pipelined) pipeline = loop;
    bool ok = true;
    for_each_own_access(stmt,
                        [&](const Access& access) { ok &= storage(access.buffer()) != buffer_; });
    for_each_block(stmt, [&](const Block& inner) {
      ok = ok && scan(inner, place.inside(stmt, inner), pipeline);
    });
    return ok;
  }

  const Buffer& buffer_;
  FunctionRef<const Dependence*(const For*)> unknown_;
  KnownEffects& effects_;
  std::vector<Episode> episodes_;
};

}  // namespace

Dependence unforeseeable(const Block& body, const Context& context) {
  return {body, context.top.thread, [&](const Buffer& buffer) {
            return buffer->scope != Scope::Local && !context.is_constant(buffer);
          }};
}

Dependence unforeseeable(const For& loop, const Context& context) {
  // With a barrier in it, the loop may be waiting for what other threads write.
  const bool may_wait = !context.options.implicit_barriers || contains<While>(loop.body) ||
                        calls(loop.body, Intrinsic::Barrier) || context.by_hand ||
                        calls(loop.body, Intrinsic::SyncThreads);
  const std::set<Buffer> written = effects(loop.body).writes;
  return {loop.body, Expr(), [&](const Buffer& buffer) {
            return written.contains(buffer) ||
                   (may_wait && buffer->in_memory() && !context.is_constant(buffer));
          }};
}

int Stream::stages() const {
  int most = 1;
  for (const Episode& episode : episodes)
    most = std::max(most, episode.pipeline != nullptr ? episode.pipeline->stages : 1);
  return most;
}

bool Stream::is_pipelined() const {
  return std::ranges::any_of(episodes,
                             [](const Episode& episode) { return episode.pipeline != nullptr; });
}

std::vector<Stream> find_streams(const Block& body, Loader loader, const Context& context) {
  std::map<const For*, Dependence> known;
  if (loader == Loader::Producer) known.emplace(nullptr, unforeseeable(body, context));
  const auto unknown = [&](const For* pipeline) -> const Dependence* {
    if (loader == Loader::Producer) return &known.at(nullptr);
    if (pipeline == nullptr) return nullptr;
    if (!known.contains(pipeline)) known.emplace(pipeline, unforeseeable(*pipeline, context));
    return &known.at(pipeline);
  };
  KnownEffects touched;
  std::vector<Stream> streams;
  for (const Buffer& buffer : storages(body)) {
    if (buffer->scope != Scope::Shared || buffer->ordering == Ordering::Protocol) continue;
    if (auto stream = StreamFinder(buffer, unknown, touched).run(body, context.top))
      streams.push_back(std::move(*stream));
  }
  return streams;
}

Versions::Versions(const Buffer& buffer, int count, Ordering ordering) : original_(buffer) {
  BufferNode node = *buffer;
  node.shape.insert(node.shape.begin(), count);
  node.strides = row_major_strides(node.shape);
  node.ordering = ordering;
  node.versions = count;
  versioned_[buffer] = std::make_shared<BufferNode>(std::move(node));
}

Buffer Versions::versioned(const Buffer& buffer) {
  Buffer& result = versioned_[buffer];
  if (!result) {
    const Buffer& all = versioned_.at(original_);
    std::vector<Expr> shape = buffer->shape;
    shape.insert(shape.begin(), all->shape.front());
    result = make_view(all, buffer->name, buffer->type, std::move(shape), buffer->loc);
  }
  return result;
}

Stmt Versions::apply(const Stmt& stmt, const Expr& slot) {
  const auto widen = [&](const Buffer& buffer) -> std::optional<LeadingIndex> {
    if (storage(buffer) != original_) return std::nullopt;
    return LeadingIndex{versioned(buffer), slot};
  };
  return add_leading_index({stmt}, widen).front();
}

}  // namespace tilewright
