#include "gpu/vectorize.h"

#include "passes/addresses.h"

namespace tilewright {
namespace {

constexpr int64_t kLongestVector = 32;

Expr local_at(const Buffer& local, const Expr& index) { return make_load(local, {index, index}); }

Stmt unrolled(const Expr& var, int64_t extent, Block body, const Loc& loc) {
  if (extent == 1) return {If{true, substitute(body, {{var, 0}})}, loc};
  return {For{var, extent, std::move(body), LoopKind::Unrolled}, loc};
}

/// One loop of a power of two of lanes.
class Vectorizer {
 public:
  Vectorizer(Expr lane, int64_t lanes, bool may_copy_async, const Context& context, const Loc& loc)
      : lane_(std::move(lane)),
        lanes_(lanes),
        may_copy_async_(may_copy_async),
        context_(context),
        loc_(loc) {}

  Block run(const Block& body, Facts facts) {
    facts.add_range(lane_, lanes_);
    if (body.empty()) return {};
    const Stmt& first = body.front();
    const auto* let = first.as<Let>();
    if (let != nullptr && !uses(let->value, lane_) &&
        !effects({first}).conflicts_with(effects(body))) {
      facts.add_binding(let->var, let->value);
      Block result{first};
      append(result, run({body.begin() + 1, body.end()}, facts));
      return result;
    }
    if (const std::optional<If> branch = body.size() == 1 ? as_branch(first) : std::nullopt) {
      if (auto result = unswitch(*branch, facts)) return *result;
    }
    if (body.size() > 1 && are_separate_copies(body, facts)) {
      Block result;
      for (const Stmt& copy : body) append(result, run({copy}, facts));
      return result;
    }
    if (auto direct = body.size() == 1 ? move_directly(first, facts) : std::nullopt) return *direct;
    return stage(body, facts);
  }

 private:
  Expr at(const Expr& e, const Expr& lane) const { return substitute(e, {{lane_, lane}}); }

  /// A store of a choice between a load and something else is a choice between two stores.
  static std::optional<If> as_branch(const Stmt& stmt) {
    if (const auto* branch = stmt.as<If>()) return *branch;
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->value->op != Op::Select) return std::nullopt;
    const std::vector<Expr>& args = store->value->args;
    const auto reads_memory = [](const Expr& e) {
      return e->op == Op::Load && e->buffer->in_memory();
    };
    if (!any_node(args[1], reads_memory) && !any_node(args[2], reads_memory)) return std::nullopt;
    return If{args[0],
              {{Store{store->target, args[1]}, stmt.loc()}},
              {{Store{store->target, args[2]}, stmt.loc()}}};
  }

  /// The other way round: a branch whose sides store to one element of memory.
  static Replacement as_one_store(const Stmt& stmt) {
    const auto* branch = stmt.as<If>();
    if (branch == nullptr || branch->then_body.size() != 1 || branch->else_body.size() != 1)
      return std::nullopt;
    const auto* one = branch->then_body[0].as<Store>();
    const auto* other = branch->else_body[0].as<Store>();
    if (one == nullptr || other == nullptr || !one->target->buffer->in_memory() ||
        !same(one->target, other->target)) {
      return std::nullopt;
    }
    return Block{
        make_store(one->target, select(branch->condition, one->value, other->value), stmt.loc())};
  }

  /// As `8 * i + lane < n` does, for 8 lanes and a multiple of 8 as `n`.
  static bool flips_between_vectors(const Expr& condition, const Expr& lane, const Facts& facts) {
    if ((condition->op != Op::Lt && condition->op != Op::Le) ||
        !is_index(condition->args[0].type()))
      return false;
    const Linear gap =
        facts.linear(condition->args[1] - condition->args[0]) - (condition->op == Op::Lt ? 1 : 0);
    const Linear by_lane = Linear(lane) * gap.coefficient(lane);
    const Linear rest = gap - by_lane;
    const Congruence steps = facts.congruence(rest);
    return !uses(rest.build(i64), lane) &&
           facts.bounds(by_lane + steps.remainder).within(0, steps.modulus - 1);
  }

  /// Whether `condition` is the same in all `lane`s.
  static bool is_even(const Expr& condition, const Expr& lane, const Facts& facts) {
    if (!uses(condition, lane)) return true;
    if (condition->op == Op::And || condition->op == Op::Or) {
      return is_even(condition->args[0], lane, facts) && is_even(condition->args[1], lane, facts);
    }
    if (flips_between_vectors(condition, lane, facts)) return true;
    const Expr first = substitute(condition, {{lane, 0}});
    return facts.with(first).proves(condition) && facts.with(!first).proves(!condition);
  }

  /// Whether `condition` holds in all lanes if it does in the first and the last.
  bool is_convex(const Expr& condition, const Facts& facts) const {
    if (!uses(condition, lane_)) return true;
    if (condition->op == Op::And)
      return is_convex(condition->args[0], facts) && is_convex(condition->args[1], facts);
    if ((condition->op != Op::Lt && condition->op != Op::Le) ||
        !is_index(condition->args[0].type()))
      return false;
    return std::ranges::all_of(
        facts.linear(condition->args[0] - condition->args[1]).terms,
        [&](const Term& term) { return same(term.atom, lane_) || !uses(term.atom, lane_); });
  }

  std::optional<Block> unswitch(const If& branch, const Facts& facts) {
    const Stmt whole(branch, loc_);
    if (effects({{If{branch.condition}, loc_}}).conflicts_with(effects({whole})))
      return std::nullopt;
    if (is_even(branch.condition, lane_, facts)) {
      const Expr condition = at(branch.condition, 0);
      return Block{{If{condition, run(branch.then_body, facts.with(condition)),
                       run(branch.else_body, facts.with(!condition))},
                    loc_}};
    }
    const bool touches_memory =
        std::ranges::any_of(storages(branch.then_body), &BufferNode::in_memory);
    if (!touches_memory || !is_convex(branch.condition, facts)) return std::nullopt;
    const Expr all = at(branch.condition, 0) && at(branch.condition, lanes_ - 1);
    return Block{
        {If{all, run(branch.then_body, facts.with(all)), {unrolled(lane_, lanes_, {whole}, loc_)}},
         loc_}};
  }

  /// An access seen as `lanes / width` pieces, each of `width` consecutive and aligned elements.
  struct Pieces {
    int64_t width;
    Expr piece;
    Expr element;
    Facts facts;
    Expr lane() const { return piece * width + element; }
  };

  Pieces pieces_of(int64_t width, const Facts& facts) const {
    Pieces result{width, make_var("piece"), make_var("element"), facts};
    result.facts.add_range(result.piece, lanes_ / width);
    result.facts.add_range(result.element, width);
    return result;
  }

  bool is_contiguous(const Expr& access, const Pieces& p) const {
    const Linear position = p.facts.linear(at(offset(access), p.lane())) - Linear(p.element);
    return !uses(position.build(i64), p.element) &&
           p.facts.congruence(position).is_multiple_of(p.width);
  }

  /// The widest pieces of at least `least_bytes` in which all of `all` can move.
  std::optional<Pieces> widest(const std::vector<Expr>& all, int64_t least_bytes,
                               const Facts& facts) const {
    const int bits = all[0]->buffer->type.total_bits();
    for (int64_t width = std::min<int64_t>(lanes_, 128 / bits);
         width > 1 && width * bits >= 8 * least_bytes; width /= 2) {
      Pieces p = pieces_of(width, facts);
      const auto moves = [&](const Expr& access) {
        return context_.is_aligned(access->buffer) && is_contiguous(access, p) &&
               (access->buffer->scope != Scope::Global || is_convex(in_bounds(access), facts));
      };
      if (std::ranges::all_of(all, moves)) return p;
    }
    return std::nullopt;
  }

  /// Does `wide` to each piece that is within the bounds of `access`, and `narrow` to the elements
  /// of the others.
  Stmt guarded(const Expr& access, const Pieces& p, const Stmt& wide, const Stmt& narrow) const {
    const auto in_piece = [&](const Stmt& stmt, const Expr& element) {
      return substitute({stmt}, {{lane_, p.piece * p.width + element}});
    };
    Block body = in_piece(wide, 0);
    if (access->buffer->scope == Scope::Global) {
      const Expr inside = p.facts.simplify(at(in_bounds(access), p.lane()));
      Expr all = substitute(inside, {{p.element, 0}});
      Block rest = in_piece(narrow, p.element);
      if (!is_even(inside, p.element, p.facts)) {
        all = all && substitute(inside, {{p.element, p.width - 1}});
      } else if (const auto* store = narrow.as<Store>();
                 store != nullptr && same(address_of(store->value), address_of(access))) {
        rest =
            in_piece(make_store(store->target, make_zero(access->buffer->type), loc_), p.element);
      } else {
        rest.clear();
      }
      body = {
          {If{all, std::move(body), {unrolled(p.element, p.width, std::move(rest), loc_)}}, loc_}};
    }
    return unrolled(p.piece, lanes_ / p.width, std::move(body), loc_);
  }

  Stmt move(const Expr& to, const Expr& from, const Pieces& p, const Loc& loc) const {
    const int64_t bytes = p.width * to->buffer->type.total_bits() / 8;
    return guarded(to->buffer->in_memory() ? to : from, p,
                   make_call(Intrinsic::Move, {address_of(to), address_of(from), bytes}, loc),
                   make_store(to, load_of(from), loc));
  }

  /// Whether no lane of one access names an element that a lane of the other does.
  bool are_apart(const Expr& a, const Expr& b, const Facts& facts) const {
    for (int axis = 0; a->buffer == b->buffer && axis < a->buffer->rank(); ++axis) {
      const Expr& index = a->args[axis];
      if (index->has_load) continue;
      const int64_t gap = facts.simplify(index - b->args[axis]).as_int().value_or(0);
      const Interval reach = facts.bounds(facts.linear(index - at(index, 0)));
      if (gap != 0 && reach.within(0, std::abs(gap) - 1)) return true;
    }
    return false;
  }

  /// Whether the statements are copies that could each have a loop of their own.
  bool are_separate_copies(const Block& body, const Facts& facts) const {
    constexpr size_t kMostCopies = 16;
    const auto is_copy = [](const Stmt& stmt) {
      const auto* store = stmt.as<Store>();
      if (store == nullptr) return false;
      return (store->value->op == Op::Cast ? store->value->args[0] : store->value)->op == Op::Load;
    };
    if (body.size() > kMostCopies || !std::ranges::all_of(body, is_copy)) return false;
    const std::vector<Access> all = accesses(body);
    for (const Access& one : all) {
      const auto meets = [&](const Access& other) {
        return &other != &one && storage(other.buffer()) == storage(one.buffer()) &&
               !are_apart(one.element, other.element, facts);
      };
      if (one.writes && std::ranges::any_of(all, meets)) return false;
    }
    return true;
  }

  /// A plain copy needs no registers of its own.
  std::optional<Block> move_directly(const Stmt& stmt, const Facts& facts) const {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->value->op != Op::Load) return std::nullopt;
    const Expr& to = store->target;
    const Expr& from = store->value;
    const auto reads_target = [&](const Expr& e) {
      return e->op == Op::Load && storage(e->buffer) == storage(to->buffer);
    };
    if (any_node(to, reads_target) || any_node(from, reads_target)) return std::nullopt;
    if (to->buffer->in_memory() != from->buffer->in_memory()) {
      const auto p = widest({to, from}, 1, facts);
      return p ? std::optional(Block{move(to, from, *p, stmt.loc())}) : std::nullopt;
    }
    if (!may_copy_async_ || to->buffer->scope != Scope::Shared ||
        from->buffer->scope != Scope::Global)
      return std::nullopt;
    std::optional<Pieces> p = widest({to, from}, 4, facts);
    if (!p && to->buffer->type.total_bits() >= 32) p = pieces_of(1, facts);
    if (!p || !is_even(p->facts.simplify(at(in_bounds(from), p->lane())), p->element, p->facts))
      return std::nullopt;
    const int64_t bytes = p->width * to->buffer->type.total_bits() / 8;
    const Stmt copy =
        make_call(Intrinsic::CopyAsync, {to, address_of(from), bytes, in_bounds(from)}, stmt.loc());
    return Block{unrolled(p->piece, lanes_ / p->width,
                          substitute({copy}, {{lane_, p->piece * p->width}}), loc_)};
  }

  /// What may move out of the loop.
  class Mobility {
   public:
    explicit Mobility(const Block& body) : all_(accesses(body)), written_(effects(body).writes) {
      walk(body, [&](const Stmt& stmt) {
        if (const auto* let = stmt.as<Let>()) inner_.insert(let->var.get());
        if (const auto* loop = stmt.as<For>()) inner_.insert(loop->var.get());
        if (const auto* call = stmt.as<Call>()) inner_.insert(call->result.get());
        if (stmt.as<For>() != nullptr || stmt.as<While>() != nullptr)
          written_in_loop_.merge(effects({stmt}).writes);
      });
    }

    bool is_known_outside(const Expr& e) const {
      return !any_node(e, [&](const Expr& node) {
        return inner_.contains(node.get()) ||
               (node->op == Op::Load && written_.contains(storage(node->buffer)));
      });
    }

    /// The storage is only read, or only this element of it is touched and its one write comes
    /// last.
    bool is_movable(const Expr& access) const {
      if (written_in_loop_.contains(storage(access->buffer))) return false;
      if (!std::ranges::all_of(access->args, [&](const Expr& e) { return is_known_outside(e); }))
        return false;
      bool has_been_written = false;
      for (const Access& other : all_) {
        if (storage(other.buffer()) != storage(access->buffer) ||
            !written_.contains(storage(access->buffer)))
          continue;
        if (has_been_written || !same(address_of(other.element), address_of(access))) return false;
        has_been_written = other.writes;
      }
      return true;
    }

   private:
    std::vector<Access> all_;
    std::set<Buffer> written_;
    std::set<Buffer> written_in_loop_;  ///< A write in an inner loop never comes last.
    std::set<const ExprNode*> inner_;
  };

  Buffer lanes_for(const Expr& access, Type type, Block& into) const {
    Buffer held = make_scratch(access->buffer->name + "_lanes", type, Scope::Local, {lanes_}, loc_);
    into.emplace_back(Allocate{held}, loc_);
    return held;
  }

  /// How many elements one atomic can add to, by their type.
  int64_t atomic_lanes(Type type) const {
    if (type == f16 || type == bf16) return context_.gpu.is_hopper() ? 8 : (type == f16 ? 2 : 1);
    return type == f32 && context_.gpu.is_hopper() ? 4 : 1;
  }

  /// Leaves a store or an atomic of each lane's value in registers, and adds the wide form to
  /// `after`.
  Stmt stage_write(const Stmt& stmt, const Mobility& mobility, const Facts& facts, Block& before,
                   Block& after) const {
    if (const auto* branch = stmt.as<If>();
        branch != nullptr && branch->then_body.size() == 1 && branch->else_body.empty() &&
        mobility.is_known_outside(branch->condition) && is_even(branch->condition, lane_, facts)) {
      Block later;
      const Stmt inner = stage_write(branch->then_body[0], mobility, facts, before, later);
      after.emplace_back(If{at(branch->condition, 0), std::move(later)}, loc_);
      return {If{branch->condition, {inner}}, stmt.loc()};
    }
    const auto* store = stmt.as<Store>();
    const auto* atomic = is_call(stmt, Intrinsic::AtomicAdd) ? stmt.as<Call>() : nullptr;
    if (atomic != nullptr && (atomic->result.defined() || !is_const(atomic->args[2], 0) ||
                              atomic->args[0]->buffer->scope != Scope::Global)) {
      return stmt;
    }
    if (store == nullptr && atomic == nullptr) return stmt;
    // cppcheck-suppress nullPointerRedundantCheck
    const Expr& target = store != nullptr ? store->target : atomic->args[0];
    std::optional<Pieces> p = target->buffer->in_memory() && mobility.is_movable(target)
                                  ? widest({target}, 1, facts)
                                  : std::nullopt;
    if (p && atomic != nullptr)
      p = pieces_of(std::min(p->width, atomic_lanes(target->buffer->type)), facts);
    if (!p || p->width == 1) return stmt;
    const Expr held = local_at(lanes_for(target, target->buffer->type, before), lane_);
    after.push_back(store != nullptr
                        ? move(target, held, *p, stmt.loc())
                        : guarded(target, *p,
                                  make_call(Intrinsic::AtomicAddVector,
                                            {target, address_of(held), p->width}, stmt.loc()),
                                  make_call(Intrinsic::AtomicAdd, {target, held, 0}, stmt.loc())));
    return make_store(held, store != nullptr ? store->value : atomic->args[1], stmt.loc());
  }

  /// One instruction converts two `f32` to a narrower float. An `e4m3` goes by way of that.
  Stmt pack(const Stmt& stmt, const Mobility& mobility, const Facts& facts, Block& before,
            Block& after) const {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->target->buffer->in_memory() || store->value->op != Op::Cast)
      return stmt;
    const Type from = store->value->args[0].type();
    if (from != f32 && from != e4m3) return stmt;
    const Type type = store->value.type();
    const Pieces p = pieces_of(2, facts);
    const bool has_pairs = type == f16 || type == bf16 ||
                           ((type == e4m3 || type == e5m2) && context_.gpu.has_fp8_conversions());
    if (!has_pairs || lanes_ < 2 || !mobility.is_movable(store->target) ||
        !is_contiguous(store->target, p))
      return stmt;
    context_.choose(stmt.loc(), Form::PackedConversion);
    const Buffer wide = lanes_for(store->target, f32, before);
    const Expr pair = make_expr(Op::Pack, type.with_lanes(2),
                                {local_at(wide, p.piece * 2), local_at(wide, p.piece * 2 + 1)});
    after.push_back(unrolled(p.piece, lanes_ / 2,
                             {{Store{at(store->target, p.piece * 2), pair}, stmt.loc()}}, loc_));
    return make_store(local_at(wide, lane_), cast(f32, store->value->args[0]), stmt.loc());
  }

  Block stage(Block body, const Facts& facts) const {
    Block before;
    Block packs;
    Block after;
    if (lanes_ > 1 && !jumps_out(body)) {
      body = rewrite(body, as_one_store);
      const Mobility mobility(body);
      std::vector<Binding> staged;
      const auto stage_load = [&](const Expr& e, const Loc& loc) {
        if (e->op != Op::Load || !e->buffer->in_memory() || !uses(e, lane_)) return e;
        for (const Binding& known : staged) {
          if (same(known.var, e)) return known.value;
        }
        const bool is_sure = is_unconditional(e, body);
        if (!mobility.is_movable(e) || (!is_sure && !is_harmless(e, facts))) return e;
        // An offset that was simplified under a condition may stray where that is false.
        const Expr load = is_sure ? e : facts.simplify(with_offset(e));
        const auto p = widest({load}, 1, facts);
        if (!p) return e;
        staged.push_back({e, local_at(lanes_for(e, e.type(), before), lane_)});
        before.push_back(move(staged.back().value, load, *p, loc));
        return staged.back().value;
      };
      body = rewrite(body, [&](const Stmt& stmt) {
        return Block{map_exprs(stmt, [&](const Expr& whole) {
          return rewrite(whole, [&](const Expr& e) { return stage_load(e, stmt.loc()); });
        })};
      });
      for (Stmt& stmt : body) stmt = stage_write(stmt, mobility, facts, before, after);
      const Mobility in_registers(body);
      for (Stmt& stmt : body) stmt = pack(stmt, in_registers, facts, before, packs);
    }
    before.emplace_back(For{lane_, lanes_, std::move(body), LoopKind::Unrolled}, loc_);
    append(before, packs);
    append(before, after);
    return before;
  }

  /// Whether `load` may run where the program does not ask for it. It must not race with a store,
  /// and only global memory forgives a stray index.
  bool is_harmless(const Expr& load, const Facts& facts) const {
    if (load->buffer->scope == Scope::Global) return context_.is_constant(load->buffer);
    return context_.options.implicit_barriers && facts.proves(in_bounds(load));
  }

  static bool is_unconditional(const Expr& load, const Block& body) {
    return std::ranges::any_of(body, [&](const Stmt& stmt) {
      bool found = false;
      for_each_expr(stmt, [&](const Expr& e) { found = found || always_evaluates(e, load); });
      return found;
    });
  }

  static bool always_evaluates(const Expr& e, const Expr& part) {
    const bool is_lazy =
        e->op == Op::Select || ((e->op == Op::And || e->op == Op::Or) && e.type().is_bool());
    if (is_lazy) return always_evaluates(e->args[0], part);
    return same(e, part) || std::ranges::any_of(e->args, [&](const Expr& arg) {
             return always_evaluates(arg, part);
           });
  }

  Expr lane_;
  int64_t lanes_;
  bool may_copy_async_;
  const Context& context_;
  const Loc& loc_;
};

Block vectorize_loop(const For& loop, const Facts& facts, bool in_share, const Context& context,
                     const Loc& loc) {
  const int64_t extent = loop.extent.as_int().value_or(0);
  if (extent <= 0 || jumps_out(loop.body) || any_stmt(loop.body, [](const Stmt& s) {
        return is_call(s, Intrinsic::Barrier) || is_collective(s);
      })) {
    return {
        {For{loop.var, loop.extent, loop.body, extent > 0 ? LoopKind::Unrolled : LoopKind::Serial},
         loc}};
  }
  const int64_t lanes = std::min(extent & -extent, kLongestVector);
  if (lanes == extent)
    return Vectorizer(loop.var, lanes, in_share, context, loc).run(loop.body, facts);
  const Expr group = make_var("group");
  const Expr lane = make_var("lane");
  Facts inner = facts;
  inner.add_range(group, extent / lanes);
  const Block body = substitute(loop.body, {{loop.var, group * lanes + lane}});
  return {unrolled(group, extent / lanes,
                   Vectorizer(lane, lanes, in_share, context, loc).run(body, inner), loc)};
}

/// Whether all that the statements do is to store to shared memory what they read elsewhere.
bool only_fills_shared(const Block& block) {
  const Effects touched = effects(block);
  return touched.writes.size() == 1 && (*touched.writes.begin())->scope == Scope::Shared &&
         !touched.reads.contains(*touched.writes.begin());
}

bool only_loads_registers(const Block& block) {
  const Effects touched = effects(block);
  return !contains<Call>(block) && std::ranges::none_of(touched.writes, &BufferNode::in_memory) &&
         std::ranges::all_of(touched.reads,
                             [](const Buffer& b) { return b->scope == Scope::Global; });
}

Block vectorize_in(const Block& block, Place place, bool may_copy_async, bool in_share,
                   const Context& context) {
  Block result;
  Block in_flight;
  const auto land = [&] {
    if (in_flight.empty()) return;
    const Loc loc = in_flight.back().loc();
    append(result,
           {make_call(Intrinsic::CopyCommit, {}, loc), make_call(Intrinsic::CopyWait, {0}, loc)});
    in_flight.clear();
  };
  for (const Stmt& old : block) {
    const auto* share = in_share ? nullptr : old.as<Share>();
    // The program waits for the asynchronous copies that it starts itself.
    const bool copies = share != nullptr && only_fills_shared(share->body) &&
                        (share->async || !calls(share->body, Intrinsic::CopyAsync));
    // Copies that follow each other share one wait, and loads of registers need not wait for them.
    const bool goes_ahead = copies ? !share->async
                                   : old.as<Allocate>() != nullptr ||
                                         (share != nullptr && only_loads_registers(share->body));
    if (!goes_ahead || effects({old}).conflicts_with(effects(in_flight))) land();
    const Stmt stmt = map_blocks(old, [&](const Block& inner) {
      return inner.empty() ? inner
                           : vectorize_in(inner, place.inside(old, inner), may_copy_async || copies,
                                          in_share || share != nullptr, context);
    });
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind == LoopKind::Vectorized) {
      append(result, vectorize_loop(*loop, place.facts, may_copy_async, context, stmt.loc()));
    } else {
      result.push_back(stmt);
    }
    if (copies && !share->async && calls({stmt}, Intrinsic::CopyAsync)) in_flight.push_back(stmt);
    place.pass(stmt);
  }
  land();
  return result;
}

}  // namespace

Block vectorize(const Block& body, const Context& context) {
  return vectorize_in(body, context.top, false, false, context);
}

}  // namespace tilewright
