#include "ir/walk.h"

#include <algorithm>
#include <map>

namespace tilewright {
namespace {

/// `Kind` is a statement's struct, const or not.
template <class Kind, class Visit>
void visit_blocks(Kind& s, const Visit& visit) {
  if constexpr (requires { s.then_body; }) {
    visit(s.then_body);
    visit(s.else_body);
  } else if constexpr (requires { s.body; }) {
    visit(s.body);
  }
}

template <class Kind, class Visit>
void visit_exprs(Kind& s, const Visit& visit) {
  using Plain = std::remove_const_t<Kind>;
  const auto each = [&](auto& list) {
    for (auto& e : list) visit(e);
  };
  if constexpr (requires { s.value; }) visit(s.value);
  if constexpr (requires { s.target; }) visit(s.target);
  if constexpr (requires { s.condition; }) visit(s.condition);
  if constexpr (requires { s.extent; }) visit(s.extent);
  if constexpr (std::is_same_v<Plain, Call>) each(s.args);
  if constexpr (std::is_same_v<Plain, Parallel>) {
    each(s.extents);
    if (s.barrier.defined()) visit(s.barrier);
    if (s.multicast.defined()) visit(s.multicast);
  }
  if constexpr (std::is_same_v<Plain, Gemm>) {
    for (auto* region : {&s.a, &s.b, &s.c}) visit(region->corner);
    visit(s.clear);
  }
}

void for_each_load(const Expr& e, FunctionRef<void(const Access&)> visit) {
  if (!e->has_load) return;
  for_each_node(e, [&](const Expr& node) {
    if (node->op == Op::Load) visit({.element = node, .reads = true});
  });
}

void for_each_operand_access(const Call& call, FunctionRef<void(const Access&)> visit) {
  for (size_t i = 0; i < call.args.size(); ++i) {
    const bool only_reads = i < 64 && (call.read_only >> i & 1) != 0;
    const char use = only_reads ? 'r' : info(call.intrinsic).operand(i);
    if (use == 'v' || use == 'c') continue;
    const bool reads = use != 'w' && use != 'b';
    const bool writes = use == 'w' || use == 'u' || use == 'a';
    for_each_node(call.args[i], [&](const Expr& node) {
      if (node->op == Op::Address) visit({node, reads, writes, use == 'a'});
    });
  }
}

}  // namespace

void for_each_block(const Stmt& stmt, FunctionRef<void(const Block&)> visit) {
  std::visit([&](const auto& s) { visit_blocks(s, visit); }, stmt->kind);
}

void for_each_expr(const Stmt& stmt, FunctionRef<void(const Expr&)> visit) {
  std::visit([&](const auto& s) { visit_exprs(s, visit); }, stmt->kind);
}

Stmt map_blocks(const Stmt& stmt, FunctionRef<Block(const Block&)> replace) {
  std::vector<Block> blocks;
  bool changed = false;
  for_each_block(stmt, [&](const Block& old) {
    blocks.push_back(replace(old));
    changed |= !std::ranges::equal(blocks.back(), old, {}, &Stmt::get, &Stmt::get);
  });
  if (!changed) return stmt;
  return std::visit(
      [&](auto s) {
        auto next = blocks.begin();
        visit_blocks(s, [&](Block& block) { block = std::move(*next++); });
        return Stmt(std::move(s), stmt.loc());
      },
      stmt->kind);
}

Stmt map_exprs(const Stmt& stmt, FunctionRef<Expr(const Expr&)> replace) {
  std::vector<Expr> exprs;
  bool changed = false;
  for_each_expr(stmt, [&](const Expr& old) {
    exprs.push_back(replace(old));
    changed |= exprs.back().get() != old.get();
  });
  if (!changed) return stmt;
  return std::visit(
      [&](auto s) {
        auto next = exprs.begin();
        visit_exprs(s, [&](Expr& e) { e = std::move(*next++); });
        return Stmt(std::move(s), stmt.loc());
      },
      stmt->kind);
}

Place Place::inside(const Stmt& stmt, const Block& inner) const {
  Place place = *this;
  if (const auto* branch = stmt.as<If>()) {
    place.facts.assume(&inner == &branch->then_body ? branch->condition : !branch->condition);
  } else if (const auto* loop = stmt.as<For>()) {
    place.facts.add_range(loop->var, loop->extent);
    place.loops += loop->kind == LoopKind::Tiles || in_parallel ? 0 : 1;
  } else if (stmt.as<While>() != nullptr) {
    place.loops += in_parallel ? 0 : 1;
  } else if (stmt.as<Share>() != nullptr) {
    place.in_parallel = true;
  } else if (const auto* parallel = stmt.as<Parallel>()) {
    for (size_t i = 0; i < parallel->vars.size(); ++i) {
      place.facts.add_range(parallel->vars[i], parallel->extents[i]);
    }
    place.in_parallel = true;
  } else if (const auto* role = stmt.as<Role>()) {
    place.threads = role->threads;
    place.facts.assume(thread >= role->threads.begin && thread < role->threads.end());
  }
  return place;
}

void Place::pass(const Stmt& stmt) {
  if (const auto* let = stmt.as<Let>()) facts.add_binding(let->var, let->value);
  if (is_call(stmt, Intrinsic::Assume)) facts.assume(stmt.as<Call>()->args[0]);
  const auto* branch = stmt.as<If>();
  if (branch != nullptr && !branch->then_body.empty() &&
      is_call(branch->then_body.back(), Intrinsic::Exit) && !jumps_out(branch->then_body)) {
    facts.assume(!branch->condition);
  }
}

void walk(const Block& block, const Place& start,
          FunctionRef<void(const Stmt&, const Place&)> visit) {
  Place here = start;
  for (const Stmt& stmt : block) {
    visit(stmt, here);
    for_each_block(stmt, [&](const Block& inner) {
      if (!inner.empty()) walk(inner, here.inside(stmt, inner), visit);
    });
    here.pass(stmt);
  }
}

void walk(const Stmt& stmt, FunctionRef<void(const Stmt&)> visit) {
  visit(stmt);
  for_each_block(stmt, [&](const Block& inner) { walk(inner, visit); });
}

void walk(const Block& block, FunctionRef<void(const Stmt&)> visit) {
  for (const Stmt& stmt : block) walk(stmt, visit);
}

bool any_stmt(const Block& block, FunctionRef<bool(const Stmt&)> test) {
  return std::ranges::any_of(block, [&](const Stmt& stmt) {
    bool found = test(stmt);
    for_each_block(stmt, [&](const Block& inner) { found = found || any_stmt(inner, test); });
    return found;
  });
}

bool is_call(const Stmt& stmt, Intrinsic intrinsic) {
  const auto* call = stmt.as<Call>();
  return call != nullptr && call->intrinsic == intrinsic;
}

bool is_any(const Stmt& stmt, std::initializer_list<Intrinsic> intrinsics) {
  return std::ranges::any_of(intrinsics, [&](Intrinsic one) { return is_call(stmt, one); });
}

bool calls(const Block& block, Intrinsic intrinsic) {
  return any_stmt(block, [&](const Stmt& stmt) { return is_call(stmt, intrinsic); });
}

bool is_collective(const Stmt& stmt) {
  return stmt.as<Parallel>() != nullptr || stmt.as<Gemm>() != nullptr ||
         stmt.as<Reduce>() != nullptr || stmt.as<Share>() != nullptr;
}

bool lends_registers(const Stmt& stmt) {
  return is_call(stmt, Intrinsic::Foreign) || is_call(stmt, Intrinsic::PinRegisters);
}

bool jumps_out(const Block& block) {
  return std::ranges::any_of(block, [](const Stmt& stmt) {
    bool found = stmt.as<Jump>() != nullptr;
    if (stmt.as<For>() != nullptr || stmt.as<While>() != nullptr || stmt.as<Parallel>() != nullptr)
      return false;
    for_each_block(stmt, [&](const Block& inner) { found = found || jumps_out(inner); });
    return found;
  });
}

bool any_node(const Block& block, FunctionRef<bool(const Expr&)> test) {
  return any_stmt(block, [&](const Stmt& stmt) {
    bool found = false;
    for_each_expr(stmt, [&](const Expr& e) { found = found || any_node(e, test); });
    return found;
  });
}

bool uses(const Block& block, const Expr& var) {
  return any_node(block, [&](const Expr& node) { return node.get() == var.get(); });
}

std::set<const void*> bound_in(const Block& body) {
  std::set<const void*> bound;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) bound.insert(let->var.get());
    if (const auto* loop = stmt.as<For>()) bound.insert(loop->var.get());
    if (const auto* call = stmt.as<Call>()) bound.insert(call->result.get());
    if (const auto* allocate = stmt.as<Allocate>()) bound.insert(allocate->buffer.get());
  });
  return bound;
}

Block rewrite(const Block& block, FunctionRef<Replacement(const Stmt&)> replace) {
  Block result;
  for (const Stmt& old : block) {
    const Stmt stmt = map_blocks(old, [&](const Block& inner) { return rewrite(inner, replace); });
    if (const Replacement other = replace(stmt)) {
      append(result, *other);
    } else {
      result.push_back(stmt);
    }
  }
  return result;
}

Block rewrite(const Block& block, const Place& start,
              FunctionRef<Replacement(const Stmt&, const Place&)> replace) {
  Block result;
  Place here = start;
  for (const Stmt& old : block) {
    const Stmt stmt = map_blocks(old, [&](const Block& inner) {
      return inner.empty() ? inner : rewrite(inner, here.inside(old, inner), replace);
    });
    append(result, replace(stmt, here).value_or(Block{stmt}));
    here.pass(stmt);
  }
  return result;
}

Block rewrite_exprs(const Block& block, FunctionRef<Expr(const Expr&)> replace) {
  return rewrite(block, [&](const Stmt& stmt) {
    return Block{map_exprs(stmt, [&](const Expr& e) { return rewrite(e, replace); })};
  });
}

Block substitute(const Block& block, const std::vector<Binding>& bindings) {
  return rewrite(block, [&](const Stmt& stmt) {
    return Block{map_exprs(stmt, [&](const Expr& e) { return substitute(e, bindings); })};
  });
}

Block replace_buffers(const Block& block, FunctionRef<Buffer(const Buffer&)> replace) {
  const Block replaced = rewrite_exprs(block, [&](const Expr& e) {
    if (!is_access(e)) return e;
    const Buffer other = replace(e->buffer);
    return other == e->buffer ? e : make_expr(e->op, e->type, e->args, other);
  });
  return rewrite(replaced, [&](const Stmt& stmt) -> Replacement {
    if (const auto* allocate = stmt.as<Allocate>()) {
      return Block{{Allocate{replace(allocate->buffer)}, stmt.loc()}};
    }
    if (stmt.as<Reduce>() == nullptr) return std::nullopt;
    Reduce reduce = *stmt.as<Reduce>();
    reduce.source = replace(reduce.source);
    reduce.result = replace(reduce.result);
    return Block{{reduce, stmt.loc()}};
  });
}

Block replace_storage(const Block& block, const Buffer& old, const Buffer& other) {
  std::map<Buffer, Buffer> views{{old, other}};
  return replace_buffers(block, [&](const Buffer& buffer) {
    if (storage(buffer) != old) return buffer;
    Buffer& view = views[buffer];
    if (!view) view = make_view(other, buffer->name, buffer->type, buffer->shape, buffer->loc);
    return view;
  });
}

Block add_leading_index(const Block& block,
                        FunctionRef<std::optional<LeadingIndex>(const Buffer&)> widen) {
  const Block indexed = rewrite_exprs(block, [&](const Expr& e) {
    const std::optional<LeadingIndex> leading = is_access(e) ? widen(e->buffer) : std::nullopt;
    if (!leading) return e;
    std::vector<Expr> index = e->args;
    index.insert(index.begin(), leading->index);
    return make_expr(e->op, e->type, std::move(index), leading->buffer);
  });
  return rewrite(indexed, [](const Stmt& stmt) -> Replacement {
    if (stmt.as<Gemm>() == nullptr) return std::nullopt;
    Gemm gemm = *stmt.as<Gemm>();
    for (Region* region : {&gemm.a, &gemm.b, &gemm.c}) {
      if (region->extents.size() < region->corner->args.size())
        region->extents.insert(region->extents.begin(), 1);
    }
    return Block{{std::move(gemm), stmt.loc()}};
  });
}

void for_each_own_access(const Stmt& stmt, FunctionRef<void(const Access&)> visit) {
  for_each_expr(stmt, [&](const Expr& e) { for_each_load(e, visit); });
  if (const auto* store = stmt.as<Store>()) {
    visit({.element = store->target, .writes = true});
  } else if (const auto* call = stmt.as<Call>()) {
    for_each_operand_access(*call, visit);
  } else if (const auto* gemm = stmt.as<Gemm>()) {
    visit({.element = gemm->a.corner, .reads = true});
    visit({.element = gemm->b.corner, .reads = true});
    visit({.element = gemm->c.corner, .reads = !is_const(gemm->clear, 1), .writes = true});
  } else if (const auto* reduce = stmt.as<Reduce>()) {
    visit({.element = whole(reduce->source).corner, .reads = true});
    visit({.element = whole(reduce->result).corner, .reads = !reduce->clear, .writes = true});
  }
}

std::vector<Access> accesses(const Block& block) {
  std::vector<Access> all;
  walk(block, [&](const Stmt& stmt) {
    for_each_own_access(stmt, [&](const Access& access) { all.push_back(access); });
  });
  return all;
}

bool Effects::touches(const Buffer& buffer) const {
  return reads.contains(storage(buffer)) || writes.contains(storage(buffer));
}

bool Effects::conflicts_with(const Effects& other) const {
  return std::ranges::any_of(writes, [&](const Buffer& b) { return other.touches(b); }) ||
         std::ranges::any_of(other.writes, [&](const Buffer& b) { return touches(b); });
}

Effects effects(const Block& block) {
  Effects result;
  for (const Access& access : accesses(block)) {
    if (access.reads) result.reads.insert(storage(access.buffer()));
    if (access.writes) result.writes.insert(storage(access.buffer()));
  }
  return result;
}

std::vector<Buffer> storages(const Block& block) {
  std::vector<Buffer> ordered;
  std::set<Buffer> seen;
  for (const Access& access : accesses(block)) {
    if (seen.insert(storage(access.buffer())).second) ordered.push_back(storage(access.buffer()));
  }
  return ordered;
}

}  // namespace tilewright
