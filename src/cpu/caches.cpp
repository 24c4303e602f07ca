#include "cpu/caches.h"

#include <algorithm>

#include "cpu/vectors.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kLastCacheBytes = int64_t{32} << 20;
/// For each micro-kernel and tensor.
constexpr int64_t kMostLinesAtOnce = 48;

Expr bytes_of(const Buffer& tensor) {
  Expr bits = make_int(i64, tensor->type.total_bits());
  for (const Expr& extent : std::span(tensor->shape).subspan(tensor->is_addressed ? 1 : 0))
    bits = bits * extent;
  return simplify(bits / 8);
}

/// The rows of a tensor that one trip of a loop loads.
struct Rows {
  Buffer tensor;
  std::vector<Expr> vars, extents;
  Expr start;  ///< The offset of a row in the next trip.
  int64_t lines;

  Expr count() const { return cast(i32, product(extents)); }
};

class TilePrefetcher {
 public:
  TilePrefetcher(const For& loop, Cpu cpu) : loop_(loop), cpu_(cpu), inner_(bound_in(loop.body)) {
    std::vector<const For*> nest;
    for (const Stmt& stmt : loop.body) {
      if (!calls({stmt}, Intrinsic::Multiply)) find_rows(stmt, nest);
    }
  }

  Block body(const Loc& loc) const {
    if (all_rows_.empty()) return loop_.body;
    Block result;
    Block share;
    const Expr turns = make_var("turns");
    result.emplace_back(Let{turns, max(count_micro_kernels(loop_.body), 1)}, loc);
    for (const Rows& rows : all_rows_) {
      const Expr next = make_load(make_scratch("next_row", i32, Scope::Local, {1}, loc), {0});
      const Expr at_once = make_var("rows_at_once");
      append(result,
             {{Allocate{next->buffer}, loc},
              make_store(next, select(loop_.var + 1 < loop_.extent, 0, rows.count()), loc),
              {Let{at_once, min((rows.count() + turns - 1) / turns, kMostLinesAtOnce / rows.lines)},
               loc}});
      share.emplace_back(
          For{make_var("row"), min(at_once, rows.count() - next), fetch_row(rows, next, loc)}, loc);
    }
    append(result, rewrite(loop_.body, [&](const Stmt& stmt) -> Replacement {
             if (!is_call(stmt, Intrinsic::Multiply)) return std::nullopt;
             Parallel together{.body = share};
             together.body.push_back(stmt);
             return Block{{std::move(together), stmt.loc()}};
           }));
    return result;
  }

 private:
  bool is_known_at_start(const Expr& e, std::span<const Expr> but = {}) const {
    return !e->has_load && !any_node(e, [&](const Expr& node) {
      return inner_.contains(node.get()) &&
             std::ranges::find(but, node.get(), &Expr::get) == but.end();
    });
  }

  void find_rows(const Stmt& stmt, std::vector<const For*>& nest) {
    for_each_own_access(stmt, [&](const Access& access) {
      if (access.reads && access.buffer()->scope == Scope::Global && !nest.empty())
        add_rows(access.element, nest);
    });
    const auto* loop = stmt.as<For>();
    if (loop != nullptr) nest.push_back(loop);
    for_each_block(stmt, [&](const Block& block) {
      for (const Stmt& inner : block) find_rows(inner, nest);
    });
    if (loop != nullptr) nest.pop_back();
  }

  void add_rows(const Expr& load, std::span<const For* const> nest) {
    const For& along = *nest.back();
    const Expr& offset = load->args[0];
    if (!along.extent.as_int() || read_linear(offset).coefficient(along.var) != 1 ||
        !uses(offset, loop_.var))
      return;
    Rows rows{load->buffer,
              {},
              {},
              substitute(offset, {{along.var, 0}, {loop_.var, loop_.var + 1}}),
              pieces(constant(along.extent) * load.type().bits, 8 * kLineBytes)};
    for (const For* outer : nest.first(nest.size() - 1)) {
      if (rows.vars.empty() ? !is_known_at_start(outer->extent) : !outer->extent.as_int()) return;
      rows.vars.push_back(outer->var);
      rows.extents.push_back(outer->extent);
    }
    const auto repeats = [&](const Rows& other) {
      return other.tensor == rows.tensor && same(other.start, rows.start);
    };
    if (is_known_at_start(rows.start, rows.vars) && rows.lines > 0 &&
        rows.lines <= kMostLinesAtOnce && std::ranges::none_of(all_rows_, repeats))
      all_rows_.push_back(std::move(rows));
  }

  Expr count_micro_kernels(const Block& block) const {
    Expr count = 0;
    for (const Stmt& stmt : block) {
      if (is_call(stmt, Intrinsic::Multiply))
        count = count + micro_kernels_in(*stmt.as<Call>(), cpu_);
      const auto* loop = stmt.as<For>();
      const Expr trips =
          loop != nullptr && is_known_at_start(loop->extent) ? cast(i32, loop->extent) : 1;
      for_each_block(
          stmt, [&](const Block& inner) { count = count + trips * count_micro_kernels(inner); });
    }
    return count;
  }

  static Block fetch_row(const Rows& rows, const Expr& next, const Loc& loc) {
    const Expr number = make_var("row");
    const std::vector<Expr> index = unflatten(number, rows.extents);
    std::vector<Binding> bindings;
    for (size_t i = 0; i < index.size(); ++i) bindings.push_back({rows.vars[i], index[i]});
    const Expr start = make_var("start", i64);
    const Expr line = make_var("line");
    const Expr offset = start + line * (8 * kLineBytes / rows.tensor->type.bits);
    return {{Let{number, next}, loc},
            {Let{start, cast(i64, substitute(rows.start, bindings)), true}, loc},
            {For{line, rows.lines, {prefetch(rows.tensor, offset, loc)}}, loc},
            make_store(next, number + 1, loc)};
  }

  const For& loop_;
  Cpu cpu_;
  std::set<const void*> inner_;
  std::vector<Rows> all_rows_;
};

int64_t step_of(const Expr& access, const For& loop) {
  return read_linear(access->args[0]).coefficient(loop.var);
}

/// Whether the trips of `loop` go through a run of a tensor, a vector at a time or interleaved.
bool runs_through(const Expr& access, const For& loop) {
  const int lanes = access.type().lanes;
  if (lanes == 1 || access->buffer->scope != Scope::Global || access->args.size() != 1 ||
      access->args[0]->has_load)
    return false;
  const int64_t step = step_of(access, loop);
  const auto is_beside = [&](const Access& other) {
    return other.buffer() == access->buffer && other.element->op == access->op;
  };
  return step > 0 && step % lanes == 0 &&
         step / lanes <= std::ranges::count_if(accesses(loop.body), is_beside);
}

/// A line that is only partly stored past the caches costs more than it saves.
bool fills_lines(const Expr& access, const For& loop) {
  const int64_t bytes =
      loop.extent.as_int().value_or(kPageBytes) * step_of(access, loop) * access.type().bits / 8;
  return access.type().bits >= 8 && access.type().bytes() >= 8 &&
         (bytes % (2 * kLineBytes) == 0 || bytes >= kPageBytes / 4);
}

/// The loads with which an innermost loop runs through tensors that the second cache cannot hold.
/// Of those that share a line, only the first.
std::vector<Expr> long_runs(const For& loop) {
  std::vector<Expr> loads;
  for (const Access& access : accesses(loop.body)) {
    const Expr& load = access.element;
    const auto is_near = [&](const Expr& other) {
      const Linear gap = read_linear(load->args[0]) - read_linear(other->args[0]);
      return other->buffer == load->buffer && gap.is_constant() &&
             std::abs(gap.constant) * load.type().bits < 8 * kLineBytes;
    };
    if (access.reads && runs_through(load, loop) && std::ranges::none_of(loads, is_near) &&
        bytes_of(load->buffer).as_int().value_or(INT64_MAX) > kSecondCacheBytes)
      loads.push_back(load);
  }
  return loads;
}

int64_t elements_in(int64_t bytes, const Expr& access) { return 8 * bytes / access.type().bits; }

For with_prefetches(For loop) {
  const std::vector<Expr> loads = long_runs(loop);
  loop.body = rewrite(loop.body, [&](const Stmt& stmt) {
    Block block;
    for_each_own_access(stmt, [&](const Access& access) {
      const Expr& load = access.element;
      if (std::ranges::find(loads, load.get(), &Expr::get) == loads.end()) return;
      // For trips of many lines, a whole page ahead loses a fifth on Zen 3.
      const bool is_wide = step_of(load, loop) >= elements_in(8 * kLineBytes, load);
      const Expr ahead =
          cast(i64, load->args[0]) + elements_in(is_wide ? kPageBytes / 2 : kPageBytes, load);
      const int64_t per_line = loop.kind == LoopKind::Unrolled
                                   ? pieces(elements_in(kLineBytes, load), step_of(load, loop))
                                   : 1;
      block.emplace_back(
          If{loop.var % per_line == 0, {prefetch(load->buffer, ahead, stmt.loc(), "near")}},
          stmt.loc());
    });
    block.push_back(stmt);
    return block;
  });
  return loop;
}

/// Replaces the innermost loops that `stmt` is, or has in its branches.
Stmt map_passes(const Stmt& stmt, FunctionRef<For(const For&)> replace) {
  if (const auto* loop = stmt.as<For>())
    return contains<For>(loop->body) ? stmt : Stmt{replace(*loop), stmt.loc()};
  return map_blocks(stmt, [&](Block block) {
    for (Stmt& inner : block) inner = map_passes(inner, replace);
    return block;
  });
}

/// The address at which the prefetches of `load` end, if `loop` reads more than a page with it.
Expr end_of_prefetches(const Expr& load, const For& loop) {
  const int64_t trips = loop.extent.as_int().value_or(0);
  const int64_t page = elements_in(kPageBytes, load);
  if (trips * step_of(load, loop) <= page) return {};
  const Expr end = cast(i64, substitute(load->args[0], {{loop.var, trips}})) + page;
  return make_expr(Op::Address, load->buffer->type, {end}, load->buffer);
}

/// One pass reads a long row, and a later one only stores what is made of it. That one gets to
/// prefetch what lies behind the row, or memory would take turns at reading and writing.
Block prefetch_next_rows(const Block& block) {
  Block result;
  Expr next;
  for (const Stmt& old : block) {
    const std::set<const void*> inner = bound_in({old});
    const auto is_inner = [&](const Expr& e) { return inner.contains(e.get()); };
    const Expr known = next;
    result.push_back(map_passes(map_blocks(old, prefetch_next_rows), [&](For loop) {
      if (const std::vector<Expr> loads = long_runs(loop); !loads.empty()) {
        const Expr end = end_of_prefetches(loads.front(), loop);
        if (end.defined() && !any_node(end, is_inner)) next = end;
        return loop;
      }
      const auto* store = loop.body.empty() ? nullptr : loop.body.back().as<Store>();
      if (!known.defined() || store == nullptr || !runs_through(store->target, loop)) return loop;
      const int64_t step = step_of(store->target, loop);
      const Expr start = known->args[0] + cast(i64, loop.var) * step;
      for (int64_t at = 0; at < step; at += elements_in(kLineBytes, known))
        loop.body.insert(loop.body.begin(), prefetch(known->buffer, start + at, old.loc(), "run"));
      next = {};
      return loop;
    }));
  }
  return result;
}

/// The loop in two forms, of which one is for large tensors whose vectors are aligned.
Block past_the_caches(const For& loop, const std::set<Buffer>& read, const Loc& loc) {
  const std::set<const void*> inner = bound_in(loop.body);
  For streaming = loop;
  Expr suits = true;
  streaming.body = rewrite(loop.body, [&](const Stmt& stmt) -> Replacement {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || !runs_through(store->target, loop) || !fills_lines(store->target, loop))
      return std::nullopt;
    const Buffer& tensor = store->target->buffer;
    const Expr start = substitute(store->target->args[0], {{loop.var, 0}});
    const Expr is_large = bytes_of(tensor) >= kLastCacheBytes;
    if (is_const(is_large, 0) || read.contains(storage(tensor)) ||
        any_node(start,
                 [&](const Expr& e) { return inner.contains(e.get()) || same(e, loop.var); })) {
      return std::nullopt;
    }
    const Expr low_bits = make_int(u64, store->value.type().bytes() - 1);
    suits = suits && is_large && (make_expr(Op::Address, u64, {start}, tensor) & low_bits) == 0;
    return Block{make_call(Intrinsic::StreamStore, {store->target, store->value}, stmt.loc())};
  });
  if (is_const(suits, 1)) return {{loop, loc}};
  return {{If{suits, {{std::move(streaming), loc}}, {{loop, loc}}}, loc}};
}

}  // namespace

Stmt prefetch(const Buffer& buffer, const Expr& offset, const Loc& loc, const char* manner) {
  Call call{Intrinsic::Prefetch, {make_expr(Op::Address, u64, {cast(i64, offset)}, buffer)}};
  call.text = manner;
  return {std::move(call), loc};
}

Block adapt_prefetches(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    if (!is_call(stmt, Intrinsic::Prefetch)) return std::nullopt;
    const Expr& start = stmt.as<Call>()->args[0];
    const Expr second = cast(i64, start->args[0]) + 8 * kLineBytes / start->buffer->type.bits;
    return Block{prefetch(start->buffer, start->args[0], stmt.loc()),
                 prefetch(start->buffer, second, stmt.loc())};
  });
}

Block prefetch_tiles(const Block& body, Cpu cpu) {
  return rewrite(body, [&](const Stmt& stmt) -> Replacement {
    if (stmt.as<For>() == nullptr || stmt.as<For>()->extent->has_load ||
        !calls({stmt}, Intrinsic::Multiply))
      return std::nullopt;
    For loop = *stmt.as<For>();
    loop.body = TilePrefetcher(loop, cpu).body(stmt.loc());
    return Block{{std::move(loop), stmt.loc()}};
  });
}

Block stream_tensors(const Block& body, Cpu cpu) {
  const std::set<Buffer> read = effects(body).reads;
  const bool prefetches = !calls(body, Intrinsic::Multiply);
  return rewrite(
      prefetches ? prefetch_next_rows(body) : body, [&](const Stmt& stmt) -> Replacement {
        if (stmt.as<For>() == nullptr || contains<For>(stmt.as<For>()->body)) return std::nullopt;
        const For loop = prefetches ? with_prefetches(*stmt.as<For>()) : *stmt.as<For>();
        return cpu.is_x86() ? past_the_caches(loop, read, stmt.loc()) : Block{{loop, stmt.loc()}};
      });
}

}  // namespace tilewright::cpu
