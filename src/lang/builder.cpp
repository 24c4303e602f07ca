// Scopes, control flow, and the statements of one thread.
#include "lang/builder.h"

#include <algorithm>

#include "expr/text.h"
#include "ir/names.h"
#include "ir/walk.h"
#include "lang/ascend/rules.h"
#include "lang/limits.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int kMostThreads = 1024;

/// A `Parallel` in another joins it if it is all that the other does. Otherwise it runs serially.
Parallel merge_nested(Parallel outer) {
  if (!contains<Parallel>(outer.body)) return outer;
  const auto* inner = outer.body.back().as<Parallel>();
  const Block lets(outer.body.begin(), outer.body.end() - 1);
  const auto varies = [&](const Expr& extent) {
    return std::ranges::any_of(outer.vars, [&](const Expr& var) { return uses(extent, var); }) ||
           (!lets.empty() && !extent.as_int());
  };
  const auto is_pure_let = [](const Stmt& s) { return s.as<Let>() != nullptr; };
  if (inner != nullptr && !outer.given && std::ranges::all_of(lets, is_pure_let) &&
      std::ranges::none_of(inner->extents, varies) &&
      !effects(lets).conflicts_with(effects(inner->body))) {
    Parallel merged{outer.vars, outer.extents, lets};
    merged.vars.insert(merged.vars.end(), inner->vars.begin(), inner->vars.end());
    merged.extents.insert(merged.extents.end(), inner->extents.begin(), inner->extents.end());
    append(merged.body, inner->body);
    return merged;
  }
  outer.body = rewrite(outer.body, [](const Stmt& stmt) -> Replacement {
    const auto* nested = stmt.as<Parallel>();
    if (nested == nullptr) return std::nullopt;
    return serial_nest(nested->vars, nested->extents, nested->body, LoopKind::Serial, stmt.loc());
  });
  return outer;
}

/// A view whose size depends on the call must still lie within its tensor.
void require_views_to_fit(Program& program, const Block& body) {
  std::set<Buffer> seen;
  for (const Access& access : accesses(body)) {
    const Buffer& view = access.buffer();
    if (!view->base || !seen.insert(view).second) continue;
    const Expr fits = simplify(size_in_bits(*view) <= size_in_bits(*view->base));
    if (is_const(fits, 1)) continue;
    program.requirements.push_back(
        {fits,
         format("a view of shape {} is larger than `{}`", to_text(view->shape), view->base->name),
         view->loc});
  }
}

void check_sizes_are_bound(const Program& program, const Launch& kernel,
                           FunctionRef<bool(const Expr&)> is_local) {
  std::set<const ExprNode*> bound;
  for (const Parameter& parameter : program.parameters) {
    const auto note = [&](const Expr& e) { bound.insert(e.get()); };
    if (!parameter.tensor) {
      note(parameter.scalar);
      continue;
    }
    for (const Expr& e : parameter.tensor->shape) for_each_node(e, note);
    for (const Expr& e : parameter.tensor->strides) for_each_node(e, note);
  }
  const auto check = [&](const Expr& e, const Loc& loc) {
    for_each_node(e, [&](const Expr& node) {
      if (node->op != Op::Var || is_local(node) || bound.contains(node.get())) return;
      throw CompileError(loc, format("nothing gives `{}` a value", node->name))
          .hint("a dynamic size must occur in the shape or strides of a tensor parameter");
    });
  };
  for (const Expr& extent : kernel.grid) check(extent, kernel.loc);
  walk(kernel.body, [&](const Stmt& stmt) {
    for_each_expr(stmt, [&](const Expr& e) { check(e, stmt.loc()); });
  });
}

}  // namespace

Builder::Builder(std::string name, const Loc& loc) : program_{std::move(name), loc}, frames_(1) {}

void Builder::add_tensor(const Buffer& tensor, bool output) {
  if (visible_.contains(tensor.get())) {
    throw CompileError(tensor->loc, format("`{}` is a parameter twice", tensor->name));
  }
  visible_[tensor.get()] = true;
  program_.parameters.push_back(
      {.name = tensor->name, .tensor = tensor, .output = output, .loc = tensor->loc});
}

Expr Builder::add_scalar(std::string name, Type type, const Loc& loc) {
  if (type.lanes != 1 || type.bits < 8) {
    throw CompileError(loc, format("the scalar parameter `{}` cannot be {}", name, type.name()));
  }
  Expr var = make_var(name, type);
  program_.parameters.push_back({.name = std::move(name), .scalar = var, .loc = loc});
  return var;
}

Buffer Builder::add_workspace(std::string name, Type type, std::vector<Expr> shape, bool cleared,
                              const Loc& loc) {
  for (Expr& extent : shape) extent = host_value("the shape of global scratch", extent, loc);
  Buffer buffer = make_tensor(std::move(name), type, std::move(shape), {}, loc);
  visible_[buffer.get()] = true;
  program_.workspaces.push_back({buffer, cleared});
  return buffer;
}

Expr Builder::host_value(std::string_view what, const Expr& e, const Loc& loc) const {
  Expr value = resolve(as_index(what, e, loc));
  if (value->has_load ||
      any_node(value, [&](const Expr& n) { return visible_.contains(n.get()); })) {
    throw CompileError(
        loc, format("{} must be known before the launch, but `{}` is not", what, e.str()));
  }
  return value;
}

std::vector<Expr> Builder::open_kernel(std::vector<Expr> grid, std::vector<int> threads,
                                       const Loc& loc) {
  if (in_kernel()) throw CompileError(loc, "a kernel cannot be launched from inside another");
  count_statement(loc);
  if (grid.empty()) grid = {1};
  if (grid.size() > 3 || threads.empty() || threads.size() > 3) {
    throw CompileError(loc, "a grid and a block each have one to three dimensions");
  }
  int64_t total = 1;
  for (const int extent : threads) total *= std::clamp(extent, 0, 1 << 20);
  if (total < 1 || total > kMostThreads) {
    throw CompileError(loc, format("a block has 1 to {} threads, not {}", kMostThreads, total));
  }
  for (Expr& extent : grid) extent = cast(i32, host_value("the size of a grid", extent, loc));
  thread_extents_ = std::move(threads);
  thread_extents_.resize(3, 1);
  frames_.emplace_back();
  Launch& k = program_.kernels.emplace_back();
  k = {.loc = loc, .grid = std::move(grid), .threads = static_cast<int>(total)};
  k.thread = define(make_var("thread"));
  k.warp = make_var("warp");
  for (size_t i = 0; i < k.grid.size(); ++i) k.block.push_back(define(make_var("")));
  return k.block;
}

void Builder::count_statement(const Loc& loc) {
  if (++statements_ <= kMostStatements) return;
  throw CompileError(loc,
                     format("`{}` has more than {} statements", program_.name, kMostStatements))
      .hint("a loop that runs while the kernel is built repeats its body; use a serial loop");
}

void Builder::open(Stmt shell) {
  kernel("a loop or a run-time branch", shell.loc());
  count_statement(shell.loc());
  if (std::ssize(frames_) > kDeepestNesting + 1) {
    throw CompileError(shell.loc(), format("scopes nest more than {} deep", kDeepestNesting));
  }
  for_each_expr(shell, [&](const Expr& e) { check_visible(e, shell.loc()); });
  frames_.push_back({.shell = std::move(shell)});
}

Expr Builder::open_loop(const Expr& start, const Expr& stop, const Expr& step, LoopKind kind,
                        int stages, const Loc& loc) {
  const Expr first = settle(as_index("a loop's start", start, loc), loc);
  const Expr last = settle(as_index("a loop's end", stop, loc), loc);
  const Expr stride = settle(as_index("a loop's step", step, loc), loc);
  if (is_const(stride, 0)) throw CompileError(loc, "a loop's step cannot be 0");
  if (stages < 0) throw CompileError(loc, format("a pipeline cannot have {} stages", stages));
  const Expr trips = stride.as_int().value_or(1) < 0 ? ceil_div(first - last, -stride)
                                                     : (last - first + (stride - 1)) / stride;
  if (kind == LoopKind::Pipelined && (stages == 0 || in_parallel())) kind = LoopKind::Serial;
  const Expr counter = make_var("", trips.type());
  open({For{counter, resolve(trips), {}, kind, kind == LoopKind::Pipelined ? stages : 0}, loc});
  define(counter);
  return is_const(first, 0) && is_const(stride, 1) ? counter
                                                   : bind("", first + counter * stride, loc);
}

std::vector<Expr> Builder::open_parallel(std::vector<Expr> extents, const Loc& loc) {
  if (extents.empty()) throw CompileError(loc, "a parallel loop needs at least one extent");
  std::vector<Expr> vars;
  for (Expr& extent : extents) {
    extent = resolve(settle(as_index("a loop's extent", extent, loc), loc));
    vars.push_back(make_var("", extent.type()));
  }
  open({Parallel{vars, std::move(extents)}, loc});
  for (const Expr& var : vars) define(var);
  return vars;
}

std::vector<Expr> Builder::open_persistent(std::vector<Expr> domain, const Expr& wave,
                                           const Expr& index, const Expr& group, const Loc& loc) {
  if (domain.empty()) throw CompileError(loc, "a persistent loop needs at least one extent");
  for (Expr& extent : domain) extent = settle(as_index("a loop's extent", extent, loc), loc);
  const Expr columns = domain.back();
  const Expr width = max(min(group, columns), 1);
  domain.back() = width;
  domain.insert(domain.begin(), (columns + width - 1) / width);
  const Expr position = open_loop(index, product(domain), wave, LoopKind::Serial, 0, loc);
  std::vector<Expr> tile = unflatten(position, domain);
  tile.back() = tile.front() * width + tile.back();
  tile.erase(tile.begin());
  for (Expr& coordinate : tile) coordinate = bind("", coordinate, loc);
  open_if(tile.back() < columns, loc);
  frames_.back().closes_parent = true;
  return tile;
}

void Builder::open_while(const Expr& condition, const Loc& loc) {
  open({While{cast(boolean, condition)}, loc});
}

void Builder::open_if(const Expr& condition, const Loc& loc) {
  open({If{cast(boolean, condition)}, loc});
}

void Builder::open_else() {
  Frame& frame = frames_.back();
  TILE_CHECK(frame.shell && frame.shell->as<If>() != nullptr && !frame.then_body);
  for (const void* name : std::exchange(frame.defined, {})) visible_[name] = false;
  frame.then_body = std::exchange(frame.body, {});
}

void Builder::close() {
  TILE_CHECK(in_kernel());
  Frame frame = std::move(frames_.back());
  frames_.pop_back();
  for (const void* name : frame.defined) visible_[name] = false;
  if (!frame.shell) return close_kernel(std::move(frame.body));
  std::optional<Block> next = std::move(frame.then_body);
  Stmt stmt = map_blocks(*frame.shell, [&](const Block&) {
    return next ? *std::exchange(next, std::nullopt) : std::exchange(frame.body, {});
  });
  if (const auto* parallel = stmt.as<Parallel>()) {
    stmt = {merge_nested(*parallel), stmt.loc()};
    check_iterations(*stmt.as<Parallel>(), stmt.loc());
  }
  frames_.back().body.push_back(std::move(stmt));
  if (frame.closes_parent) close();
}

const Launch& Builder::kernel(std::string_view what, const Loc& loc) const {
  if (!in_kernel()) throw CompileError(loc, format("{} must be inside a kernel", what));
  return program_.kernels.back();
}

Launch& Builder::kernel(std::string_view what, const Loc& loc) {
  std::as_const(*this).kernel(what, loc);
  return program_.kernels.back();
}

bool Builder::in_parallel() const {
  return std::ranges::any_of(
      frames_, [](const Frame& f) { return f.shell && f.shell->as<Parallel>() != nullptr; });
}

void Builder::check_collective(std::string_view what, const Loc& loc) const {
  kernel(what, loc);
  if (in_parallel()) {
    throw CompileError(loc,
                       format("{} involves many threads, so it cannot be in a parallel loop", what))
        .hint("use a serial loop");
  }
}

Expr Builder::linear_thread_index(const Loc& loc) const {
  if (in_npu_kernel()) refuse_threads("a thread index", loc);
  return kernel("a thread index", loc).thread;
}

int Builder::thread_extent(int dimension, const Loc& loc) const {
  linear_thread_index(loc);
  return thread_extents_[checked_dimension(dimension, loc)];
}

Expr Builder::thread_index(int dimension, const Loc& loc) const {
  const int extent = thread_extent(dimension, loc);
  int below = 1;
  for (int i = 0; i < dimension; ++i) below *= thread_extents_[i];
  const Launch& k = program_.kernels.back();
  return below * extent == k.threads ? k.thread / below : k.thread / below % extent;
}

Expr Builder::block_index(int dimension, const Loc& loc) const {
  const Launch& k = kernel("a block index", loc);
  return checked_dimension(dimension, loc) < k.block.size() ? k.block[dimension] : 0;
}

Expr Builder::block_extent(int dimension, const Loc& loc) const {
  const Launch& k = kernel("a block index", loc);
  return checked_dimension(dimension, loc) < k.grid.size() ? k.grid[dimension] : 1;
}

void Builder::set_panel(int width, const Loc& loc) {
  kernel("a block order", loc).panel = std::max(width, 0);
}

Expr Builder::define(Expr var) {
  visible_[var.get()] = true;
  frames_.back().defined.push_back(var.get());
  kept_.push_back(std::make_shared<Expr>(var));
  return var;
}

void Builder::define(const Buffer& buffer) {
  visible_[buffer.get()] = true;
  frames_.back().defined.push_back(buffer.get());
  kept_.push_back(buffer);
}

void Builder::check_visible(const Expr& e, const Loc& loc) const {
  check_size(e, loc);
  for_each_node(e, [&](const Expr& node) {
    if (node->op == Op::Var) {
      const auto found = visible_.find(node.get());
      if (found == visible_.end() || found->second) return;
      throw CompileError(
          loc, format("`{}` is used after the end of the scope that bound it", node.str()))
          .hint("to carry a value out of a loop or a branch, allocate a variable before it");
    }
    if (!is_access(node)) return;
    const Buffer& owner = storage(node->buffer);
    const auto found = visible_.find(owner.get());
    if (found != visible_.end() && found->second) return;
    throw CompileError(loc, format("`{}` is used outside the scope that holds it", owner->name))
        .note(owner->loc, format("`{}` is declared here", owner->name));
  });
}

void Builder::emit(Stmt stmt) {
  kernel("this statement", stmt.loc());
  count_statement(stmt.loc());
  if (const auto* loop = stmt.as<Parallel>()) check_iterations(*loop, stmt.loc());
  for_each_expr(stmt, [&](const Expr& e) { check_visible(e, stmt.loc()); });
  if (!reducers_.empty()) check_reducers(stmt);
  frames_.back().body.push_back(std::move(stmt));
}

Expr Builder::emit_call(Intrinsic intrinsic, std::vector<Expr> args, Type result, const Loc& loc) {
  const Expr var = make_var("", result);
  emit(make_call(intrinsic, std::move(args), loc, var));
  return define(var);
}

Buffer Builder::allocate(std::string name, Type type, Scope scope, std::vector<Expr> shape,
                         const Loc& loc) {
  if (scope == Scope::Global)
    return add_workspace(std::move(name), type, std::move(shape), false, loc);
  const int threads = kernel("an allocation", loc).threads;
  if (shape.empty()) shape = {1};
  for (Expr& extent : shape) extent = resolve(as_index("a shape", extent, loc));
  // What one iteration allocates is its own.
  if (in_parallel()) scope = Scope::Local;
  if (in_npu_kernel() && scope == Scope::Shared) scope = Scope::Fragment;
  Buffer buffer = make_buffer(std::move(name), type, scope, tile_shape(shape, loc), loc);
  define(buffer);
  if (scope == Scope::Shared) {
    count_statement(loc);
  } else {
    if (!in_npu_kernel() || scope == Scope::Local) check_share_of_thread(buffer, threads);
    emit({Allocate{buffer}, loc});
  }
  return buffer;
}

Expr Builder::resolve(const Expr& e) const {
  return simplify(rewrite(e, [&](const Expr& node) {
    const auto found = pure_values_.find(node.get());
    return found == pure_values_.end() ? node : found->second;
  }));
}

Expr Builder::bind(std::string name, const Expr& value, const Loc& loc) {
  const Type type = value.type();
  if (value->op == Op::Const || !in_kernel()) return value;
  if (value->op == Op::Var) {
    suggest_name(value, name);
    return value;
  }
  check_size(value, loc);
  const Expr var = make_var(std::move(name), type);
  if (is_index(type) && !value->has_load) {
    Expr pure = resolve(value);
    if (pure.as_int()) return pure;
    if (is_small(pure)) pure_values_[var.get()] = pure;
  }
  emit({Let{var, value}, loc});
  return define(var);
}

/// Evaluates the loads of `e` now.
Expr Builder::settle(const Expr& e, const Loc& loc) { return e->has_load ? bind("", e, loc) : e; }

Expr Builder::resolve_index(const Buffer& buffer, int dimension, const Expr& index,
                            const Loc& loc) const {
  const Expr value = as_index("an index", index, loc);
  return Facts().bounds(value).high < 0 ? value + buffer->shape[dimension] : value;
}

Expr Builder::element(const Buffer& buffer, std::vector<Expr> index, const Loc& loc) const {
  if (index.empty() && is_const(product(buffer->shape), 1)) index.assign(buffer->shape.size(), 0);
  check_rank(buffer, index.size(), loc);
  for (int i = 0; i < buffer->rank(); ++i) index[i] = resolve_index(buffer, i, index[i], loc);
  const auto reducer = reducers_.find(buffer);
  const bool is_partial = reducer != reducers_.end() && reducer->second.is_filled();
  return make_load(is_partial ? reducer->second.partial : buffer, std::move(index));
}

Region Builder::region(const Buffer& buffer, const std::vector<Subscript>& index,
                       const Loc& loc) const {
  check_rank(buffer, index.size(), loc);
  std::vector<Expr> corner;
  std::vector<Expr> extents;
  for (int i = 0; i < buffer->rank(); ++i) {
    const Subscript& part = index[i];
    corner.push_back(part.low.defined() ? resolve_index(buffer, i, part.low, loc) : 0);
    const Expr end =
        part.high.defined() ? resolve_index(buffer, i, part.high, loc) : buffer->shape[i];
    extents.push_back(part.is_slice ? narrowest(resolve(end - corner.back())) : 1);
    if (extents.back().as_int().value_or(0) < 0) {
      throw CompileError(
          loc, format("a slice of `{}` has the extent {}", buffer->name, extents.back().str()));
    }
  }
  return {make_address(buffer, std::move(corner)), std::move(extents)};
}

void Builder::store(const Expr& element, const Expr& value, const Loc& loc) {
  emit(make_store(address_of(element), value, loc));
}

void Builder::jump(bool leaves, const Loc& loc) {
  for (auto frame = frames_.rbegin(); frame != frames_.rend() && frame->shell; ++frame) {
    if (frame->shell->as<If>() != nullptr || frame->shell->as<Role>() != nullptr) continue;
    if (frame->shell->as<Parallel>() != nullptr && leaves) {
      throw CompileError(loc, "a parallel loop has no order, so it cannot be left early");
    }
    emit({Jump{leaves}, loc});
    return;
  }
  throw CompileError(loc, format("`{}` is not inside a loop", leaves ? "break" : "continue"));
}

Expr Builder::atomic(Intrinsic kind, const Expr& element, const Expr& value, MemoryOrder order,
                     const Loc& loc) {
  const Expr target = address_of(element);
  check_atomic(kind, target->buffer, loc);
  const Type type = target->buffer->type;
  return emit_call(kind, {target, cast(type, value), static_cast<int>(order)}, type, loc);
}

Expr Builder::shuffle(Intrinsic kind, const Expr& value, const Expr& lane, const Expr& width,
                      const Expr& mask, const Loc& loc) {
  if (const auto lanes = width.as_int(); lanes && (*lanes < 1 || 32 % *lanes != 0)) {
    throw CompileError(loc, format("a shuffle's width must divide 32, and {} does not", *lanes));
  }
  return emit_call(kind, {value, cast(i32, lane), cast(i32, width), cast(u32, mask)}, value.type(),
                   loc);
}

Expr Builder::warp_reduce(Reduction kind, const Expr& value, const Loc& loc) {
  if (value.type() == i32 || value.type() == u32)
    return emit_call(Intrinsic::WarpReduce, {value, static_cast<int>(kind)}, value.type(), loc);
  const Reduce operation{.kind = kind};
  Expr total = bind("", value, loc);
  for (int distance = 16; distance > 0; distance /= 2) {
    const Expr other = shuffle(Intrinsic::ShuffleXor, total, distance, 32, -1, loc);
    total = bind("", operation.combine(total, other), loc);
  }
  return total;
}

void Builder::sync_threads(const Loc& loc) {
  check_collective("a barrier", loc);
  emit(make_call(Intrinsic::SyncThreads, {}, loc));
}

void Builder::sync_threads(const Expr& id, const Expr& threads, const Loc& loc) {
  check_collective("a barrier", loc);
  check_named_barrier(id, threads, loc);
  emit(make_call(Intrinsic::Barrier, {cast(i32, id), cast(i32, threads)}, loc));
}

void Builder::sync_warp(const Expr& mask, const Loc& loc) {
  emit(make_call(Intrinsic::SyncWarp, {cast(u32, mask)}, loc));
}

void Builder::exit_thread(const Loc& loc) { emit(make_call(Intrinsic::Exit, {}, loc)); }

void Builder::assume(const Expr& condition, const Loc& loc) {
  if (in_kernel()) emit(make_call(Intrinsic::Assume, {cast(boolean, condition)}, loc));
}

void Builder::require(const Expr& condition, std::string message, const Loc& loc) {
  const Expr test = cast(boolean, condition);
  if (is_const(test, 1)) return;
  if (in_kernel() || test->has_load) {
    emit({Call{Intrinsic::Assert, {test}, {}, std::move(message)}, loc});
  } else {
    program_.requirements.push_back({test, std::move(message), loc});
  }
}

void Builder::print(std::string message, std::vector<Expr> values, const Loc& loc) {
  emit({Call{Intrinsic::Print, std::move(values), {}, std::move(message)}, loc});
}

Program Builder::finish() {
  if (in_kernel()) {
    const auto& shell = frames_.back().shell;
    throw CompileError(shell ? shell->loc() : program_.kernels.back().loc,
                       "this scope was left before its end, by `break` or `return`");
  }
  if (program_.kernels.empty()) {
    throw CompileError(program_.loc, format("`{}` launches no kernel", program_.name));
  }
  Names names;
  for (Launch& k : program_.kernels) {
    k.name = names.fresh(program_.name + "_kernel");
    check_sizes_are_bound(program_, k,
                          [&](const Expr& var) { return visible_.contains(var.get()); });
    require_views_to_fit(program_, k.body);
    k.body = follow_pointers(k.body);
    const Effects touched = effects(k.body);
    for (Parameter& parameter : program_.parameters) {
      parameter.read |= touched.reads.contains(parameter.tensor);
      parameter.written |= touched.writes.contains(parameter.tensor);
    }
  }
  for (Parameter& parameter : program_.parameters) {
    if (parameter.tensor) parameter.name = parameter.tensor->name;
  }
  return std::move(program_);
}

}  // namespace tilewright
