#include "passes/infer_layouts.h"

#include <unordered_map>

#include "layout/panels.h"
#include "passes/ownership.h"
#include "passes/tile_rewrites.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int64_t kMostWalkedSlots = 64;

struct Use {
  Expr element;
  bool writes;
  Facts facts;

  const Buffer& fragment() const { return storage(element->buffer); }
};

/// A parallel loop that touches fragments.
struct Site {
  /// The greatest is decided next. The last part prefers earlier loops.
  using Rank = std::tuple<bool, bool, int64_t, bool, int64_t>;

  Stmt stmt;
  int threads;
  std::vector<Use> uses;
  const Reduce* feeds = nullptr;  ///< It fills this reduction's source, so it must keep its axes.
  std::optional<Layout> layout;
  int64_t size = 0;
  Grain grain{};
  Rank rank;

  const Parallel& loop() const { return *stmt.as<Parallel>(); }
};

/// Whether several threads may run one iteration: they must all compute the same.
bool is_repeatable(const Parallel& loop) {
  std::set<Buffer> own;
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* allocate = stmt.as<Allocate>()) own.insert(allocate->buffer);
  });
  const Effects touched = effects(loop.body);
  const bool feeds_back = std::ranges::any_of(touched.writes, [&](const Buffer& b) {
    return b->in_memory() ? touched.reads.contains(b)
                          : b->scope == Scope::Local && !own.contains(b);
  });
  return !feeds_back;
}

/// A layout with no threads along the axes in `whole`.
Layout deal_around(const std::vector<int64_t>& shape, const std::set<int>& whole, int64_t threads,
                   int64_t vector, int axis) {
  std::vector<int64_t> rest = shape;
  for (const int kept : whole) rest[kept] = 1;
  Layout layout = deal_layout(rest, threads, vector, axis, true);
  layout.shape = shape;
  for (const int kept : whole) {
    layout.registers.insert(kept == axis ? layout.registers.begin() : layout.registers.end(),
                            {shape[kept], kept, 1});
  }
  return layout.tidied();
}

class Inference {
 public:
  Inference(const Block& body, const Context& context, FragmentLayouts& layouts)
      : context_(context), layouts_(layouts) {
    walk(body, context.top, [&](const Stmt& stmt, const Place& place) { collect(stmt, place); });
    for (Site& site : sites_) {
      site.size = constant(product(site.loop().extents));
      site.grain = grain_of(site.loop());
      note_walked_axes(site);
      site_of_.try_emplace(site.stmt.get(), &site);
      for (const Use& use : site.uses) users_[use.fragment()].push_back(&site);
      enqueue(site);
    }
    while (!undecided_.empty()) decide(*undecided_.extract(undecided_.begin()).mapped());
    // No loop touches these, so any layout will do.
    for (const auto& [fragment, threads] : lent_)
      layouts_.try_emplace(fragment, deal_layout({fragment->elements()}, threads, 4, 0, true));
  }

  /// Gives a loop its layout, and passes through shared memory the fragments that do not fit it.
  Block repair(const Block& block) {
    Block result;
    for (const Stmt& stmt : block) {
      const auto site = site_of_.find(stmt.get());
      if (site == site_of_.end()) {
        result.push_back(map_blocks(stmt, [&](const Block& inner) { return repair(inner); }));
      } else {
        append(result, repair(*site->second));
      }
    }
    return result;
  }

 private:
  void collect(const Stmt& stmt, const Place& place) {
    if (const auto* reduce = stmt.as<Reduce>()) {
      sites_.back().feeds = reduce;
      unreduced_.insert(reduce->result);
    }
    if (lends_registers(stmt) && !place.in_parallel) {
      for (const Buffer& buffer : storages({stmt})) {
        if (buffer->scope != Scope::Fragment) continue;
        lent_[buffer] = place.threads.count;
        if (layouts_.contains(buffer) || !is_call(stmt, Intrinsic::Foreign)) continue;
        context_.remark(stmt.loc(),
                        format("this function sees the registers of `{}` in an order that the "
                               "compiler chooses: give it a layout if that matters",
                               buffer->name));
      }
    }
    if (stmt.as<Parallel>() == nullptr) return;
    Site site{stmt, place.threads.count};
    walk({stmt}, place, [&](const Stmt& inner, const Place& at) {
      for_each_own_access(inner, [&](const Access& access) {
        if (access.buffer()->scope != Scope::Fragment) return;
        const auto seen = std::ranges::find_if(site.uses, [&](const Use& use) {
          return same(use.element, address_of(access.element));
        });
        if (seen == site.uses.end())
          site.uses.push_back({address_of(access.element), access.writes, at.facts});
        else
          seen->writes |= access.writes;
      });
    });
    std::ranges::stable_sort(site.uses, std::greater(), &Use::writes);
    if (!site.uses.empty()) sites_.push_back(std::move(site));
  }

  /// As in `for k in serial(4): for j in parallel(n): y[j] += x[k, j]`, where each thread should
  /// hold whole columns of `x`.
  void note_walked_axes(const Site& site) {
    for (const Use& use : site.uses) {
      const Buffer& view = use.element->buffer;
      const auto varies = [&](const Expr& index) {
        return std::ranges::any_of(site.loop().vars, [&](auto& var) { return uses(index, var); });
      };
      if (std::ranges::none_of(use.element->args, varies)) continue;
      for (int axis = 0; axis < view->rank(); ++axis) {
        const Expr& index = use.element->args[axis];
        if (!varies(index) && !index->has_load && !is_const(view->shape[axis], 1))
          walked_[view->extents()].insert(axis);
      }
    }
  }

  bool can_follow(const Site& site) const {
    return std::ranges::any_of(site.uses, [&](const Use& use) {
      const auto reaches = [&](size_t i) {
        return uses(use.element, site.loop().vars[i]) || is_const(site.loop().extents[i], 1);
      };
      bool all = layouts_.contains(use.fragment()) && use.fragment()->elements() >= site.size;
      for (size_t i = 0; all && i < site.loop().vars.size(); ++i) all = reaches(i);
      return all;
    });
  }

  /// Layouts spread from what is fixed, and from large loops to small ones.
  void enqueue(Site& site) {
    const bool ready = std::ranges::none_of(
        site.uses, [&](const Use& use) { return unreduced_.contains(use.fragment()); });
    site.rank = {ready, site.loop().layout || can_follow(site), site.size, site.feeds != nullptr,
                 sites_.data() - &site};
    undecided_[site.rank] = &site;
  }

  void rank_users_again(const Buffer& fragment) {
    for (Site* site : users_[fragment]) {
      if (undecided_.erase(site->rank) > 0) enqueue(*site);
    }
  }

  /// The fragments that would have to pass through shared memory.
  std::vector<Buffer> misfits(const Site& site, const Layout& layout) const {
    std::vector<Buffer> found;
    const auto add = [&](const Buffer& fragment) {
      if (std::ranges::find(found, fragment) == found.end()) found.push_back(fragment);
    };
    bool runs_once = layout.replicas() > 1 && !is_repeatable(site.loop());
    for (const Use& use : site.uses) {
      const auto known = layouts_.find(use.fragment());
      if (known == layouts_.end()) continue;
      // A store must reach every copy of the element.
      const bool fits = (!use.writes || known->second.replicas() == layout.replicas()) &&
                        holds_all(site.loop(), layout, use.element, known->second, use.facts);
      if (!fits) add(use.fragment());
    }
    for (const Use& use : site.uses) {
      runs_once |= use.writes && layout.replicas() > 1 &&
                   std::ranges::find(found, use.fragment()) != found.end();
    }
    for (const Use& use : site.uses) {
      if (use.writes && runs_once) add(use.fragment());
    }
    return found;
  }

  Layout seed(const Site& site) const {
    const Parallel& loop = site.loop();
    Grain grain = site.grain;
    // The loops that will follow this one may be the ones that touch memory.
    // The widest global elements decide: longer vectors of them would leave gaps between lanes.
    for (const Site& other : sites_) {
      if (other.layout || other.size != site.size) continue;
      const Grain theirs = other.grain;
      const bool is_wider = theirs.is_global &&
                            (!grain.is_global || theirs.vector < grain.vector) &&
                            theirs.axis + 1 == std::ssize(other.loop().vars);
      if (grain.vector == 0 || is_wider) grain = {grain.axis, theirs.vector, theirs.is_global};
    }
    std::vector<int64_t> extents;
    for (const Expr& extent : loop.extents) extents.push_back(constant(extent));
    const bool broadcasts = std::ranges::any_of(sites_, [&](const Site& other) {
      return other.size == site.size &&
             (other.feeds != nullptr || std::ranges::any_of(other.uses, [&](const Use& use) {
                return use.fragment()->elements() != site.size;
              }));
    });
    std::vector<int> reduced;
    for (const Site& other : sites_) {
      if (other.feeds != nullptr && other.feeds->source->extents() == extents)
        reduced.push_back(other.feeds->axis);
    }
    const int64_t vector = grain.vector == 0 ? 4 : grain.vector;
    Layout layout = deal_layout(extents, site.threads, vector, grain.axis, broadcasts, reduced);
    if (const auto walked = walked_.find(extents); walked != walked_.end()) {
      const Layout whole = deal_around(extents, walked->second, site.threads, vector, grain.axis);
      if (whole.slots() <= std::max(layout.slots(), kMostWalkedSlots)) layout = whole;
    }
    if (!is_repeatable(loop)) {
      std::erase_if(layout.threads,
                    [](const Digit& digit) { return digit.axis == Digit::kReplica; });
    }
    return layout;
  }

  void decide(Site& site) {
    int64_t least = INT64_MAX;
    const auto consider = [&](const std::optional<Layout>& layout) {
      if (!layout || layout->thread_count() > site.threads) return;
      if (site.feeds != nullptr && layout->shape != site.feeds->source->extents()) return;
      int64_t cost = 0;
      for (const Buffer& fragment : misfits(site, *layout)) cost += fragment->bytes() + 1024;
      if (cost < least) {
        least = cost;
        site.layout = layout;
      }
    };
    if (site.loop().layout) {
      site.layout = *site.loop().layout;
      least = 0;
    }
    for (const Use& use : site.uses) {
      const auto known = layouts_.find(use.fragment());
      if (least > 0 && known != layouts_.end())
        consider(loop_layout_for(site.loop(), use.element, known->second));
    }
    const bool is_constrained = std::ranges::any_of(
        site.uses, [&](const Use& use) { return layouts_.contains(use.fragment()); });
    for (const Site& other : sites_) {
      if (least == 0 || !is_constrained) break;
      if (other.layout && other.threads == site.threads &&
          std::ranges::equal(other.loop().extents, site.loop().extents, same)) {
        consider(other.layout);
      }
    }
    if (least > 0) consider(seed(site));
    TILE_CHECK(site.layout.has_value());

    for (const Use& use : site.uses) {
      if (layouts_.contains(use.fragment())) continue;
      const Buffer& view = use.element->buffer;
      const std::optional<Layout> projected =
          fragment_layout_for(site.loop(), *site.layout, use.element);
      layouts_[use.fragment()] =
          projected ? *projected
                    : deal_layout(view->extents(), site.threads, 4, view->rank() - 1, true);
      rank_users_again(use.fragment());
    }
    if (site.feeds != nullptr) {
      layouts_[site.feeds->result] = site.layout->without(site.feeds->axis);
      if (unreduced_.erase(site.feeds->result) > 0) rank_users_again(site.feeds->result);
    }
  }

  Stmt copy_by(const Layout& layout, const Buffer& from, const Buffer& to, const Loc& loc) const {
    const std::vector<Expr> shape = to_exprs(layout.shape);
    std::vector<Expr> vars;
    for (size_t i = 0; i < shape.size(); ++i) vars.push_back(make_var("i"));
    const auto element = [&](const Buffer& buffer) {
      return make_load(make_view(buffer, buffer->name, buffer->type, shape, loc), vars);
    };
    return {Parallel{.vars = vars,
                     .extents = shape,
                     .body = {make_store(element(to), element(from), loc)},
                     .layout = std::make_shared<Layout>(layout)},
            loc};
  }

  Block repair(const Site& site) const {
    const Loc& loc = site.stmt.loc();
    Parallel loop = site.loop();
    loop.layout = std::make_shared<Layout>(*site.layout);
    Block before;
    Block after;
    for (const Buffer& fragment : misfits(site, *site.layout)) {
      context_.remark(
          loc, format("`{}` passes through shared memory here, because other threads hold it",
                      fragment->name));
      context_.choose(loc, Form::PassedThroughShared);
      BufferNode node =
          *make_scratch(fragment->name, fragment->type, Scope::Shared, fragment->extents(), loc);
      node.panels = panels_for(node);
      const Buffer shared = std::make_shared<BufferNode>(std::move(node));
      const Effects touched = effects(loop.body);
      const Store* store = only_store(site.stmt);
      const bool is_overwritten =
          !touched.reads.contains(fragment) && store != nullptr && covers(loop, store->target);
      if (!is_overwritten) before.push_back(copy_by(layouts_.at(fragment), fragment, shared, loc));
      if (touched.writes.contains(fragment))
        after.push_back(copy_by(layouts_.at(fragment), shared, fragment, loc));
      loop.body = replace_storage(loop.body, fragment, shared);
    }
    before.emplace_back(std::move(loop), loc);
    append(before, after);
    return before;
  }

  const Context& context_;
  FragmentLayouts& layouts_;
  std::vector<Site> sites_;
  std::unordered_map<const StmtNode*, const Site*> site_of_;
  std::map<Buffer, std::vector<Site*>> users_;
  std::map<Site::Rank, Site*, std::greater<>> undecided_;
  std::set<Buffer> unreduced_;
  std::map<std::vector<int64_t>, std::set<int>> walked_;  ///< By the shape of the fragment.
  std::map<Buffer, int> lent_;  ///< With the number of threads that hold each.
};

}  // namespace

Block infer_layouts(const Block& body, const Context& context, FragmentLayouts& layouts) {
  return Inference(body, context, layouts).repair(body);
}

}  // namespace tilewright
