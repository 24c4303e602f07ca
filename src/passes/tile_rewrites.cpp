#include "passes/tile_rewrites.h"

#include "support/formats.h"

namespace tilewright {
namespace {

bool is_zero(const Expr& e) { return e->op == Op::Const && constant_bits(e) == 0; }

/// Forward analysis of which fragments hold nothing but zeros.
class ClearFolder {
 public:
  explicit ClearFolder(const Context& context) : context_(context) {}

  Block run(const Block& block, std::set<Buffer>& zeros) {
    Block result;
    for (const Stmt& stmt : block) {
      const auto* gemm = stmt.as<Gemm>();
      const Store* store = only_store(stmt);
      const bool is_loop = stmt.as<For>() != nullptr || stmt.as<While>() != nullptr;
      if (gemm != nullptr && zeros.contains(storage(gemm->c.buffer()))) {
        Gemm overwriting = *gemm;
        overwriting.clear = true;
        context_.choose(stmt.loc(), Form::FoldedClear);
        result.emplace_back(std::move(overwriting), stmt.loc());
      } else if (is_loop || stmt.as<If>() != nullptr) {
        result.push_back(map_blocks(stmt, [&](const Block& inner) {
          std::set<Buffer> at_start = is_loop ? kept_by(inner, zeros) : zeros;
          return run(inner, at_start);
        }));
      } else {
        result.push_back(stmt);
      }
      for (const Buffer& written : effects({stmt}).writes) zeros.erase(written);
      if (store != nullptr && is_zero(store->value) &&
          store->target->buffer->scope == Scope::Fragment &&
          covers(*stmt.as<Parallel>(), store->target)) {
        zeros.insert(storage(store->target->buffer));
      }
    }
    return result;
  }

 private:
  /// Those of `zeros` that a trip through `body` leaves alone or clears again at its top level.
  static std::set<Buffer> kept_by(const Block& body, const std::set<Buffer>& zeros) {
    std::set<Buffer> kept;
    for (const Buffer& fragment : zeros) {
      const auto last = std::find_if(body.rbegin(), body.rend(), [&](const Stmt& s) {
        return effects({s}).writes.contains(fragment);
      });
      const Store* store = last == body.rend() ? nullptr : only_store(*last);
      if (last == body.rend() || (store != nullptr && is_zero(store->value) && !jumps_out(body) &&
                                  covers(*last->as<Parallel>(), store->target))) {
        kept.insert(fragment);
      }
    }
    return kept;
  }

  const Context& context_;
};

/// `second` with its load of the tile replaced by what `first` put there.
std::optional<Stmt> forwarded(const Stmt& first, const Stmt& second) {
  const Store* in = only_store(first);
  const Store* out = only_store(second);
  if (in == nullptr || out == nullptr || out->target->buffer->scope != Scope::Global ||
      second.as<Parallel>()->completion != Completion::InOrder)
    return std::nullopt;
  const Buffer& tile = in->target->buffer;
  const Expr read = out->value->op == Op::Cast ? out->value->args[0] : out->value;
  const Parallel& filling = *first.as<Parallel>();
  const auto reads = effects({first}).reads;
  const auto is_fragment = [](const Buffer& b) { return b->scope == Scope::Fragment; };
  if (tile->scope != Scope::Shared || read->op != Op::Load || read->buffer != tile ||
      reads.empty() || !std::ranges::all_of(reads, is_fragment) || out->target->has_load ||
      !std::ranges::equal(in->target->args, filling.vars, same) || !covers(filling, in->target) ||
      !std::ranges::equal(read->args, second.as<Parallel>()->vars, same) ||
      !covers(*second.as<Parallel>(), read)) {
    return std::nullopt;
  }
  std::vector<Binding> bindings;
  for (size_t i = 0; i < filling.vars.size(); ++i)
    bindings.push_back({filling.vars[i], read->args[i]});
  Parallel joined = *second.as<Parallel>();
  joined.body = {make_store(out->target, substitute(in->value, bindings), second.loc())};
  return Stmt(std::move(joined), second.loc());
}

/// `later` is what other statements may read once `block` has ended.
Block forward_in(const Block& block, const std::set<Buffer>& later, const Context& context) {
  Block result;
  std::set<Buffer> live = later;
  for (size_t i = block.size(); i-- > 0;) {
    const Stmt& stmt = block[i];
    const std::optional<Stmt> joined = i > 0 ? forwarded(block[i - 1], stmt) : std::nullopt;
    if (joined && !live.contains(storage(only_store(block[i - 1])->target->buffer))) {
      context.choose(stmt.loc(), Form::ForwardedEpilogue);
      result.push_back(*joined);
      --i;
      continue;
    }
    const std::set<Buffer> reads = effects({stmt}).reads;
    result.push_back(is_collective(stmt) ? stmt : map_blocks(stmt, [&](const Block& inner) {
      if (stmt.as<If>() != nullptr) return forward_in(inner, live, context);
      if (stmt.as<Role>() != nullptr) return inner;
      // The next trip may read a tile too, unless its only reader is the copy that goes away.
      std::set<Buffer> next = live;
      std::set<Buffer> once;
      for (const Access& access : accesses(inner)) {
        if (access.reads && !once.insert(storage(access.buffer())).second)
          next.insert(storage(access.buffer()));
      }
      return forward_in(inner, next, context);
    }));
    live.insert(reads.begin(), reads.end());
  }
  return {result.rbegin(), result.rend()};
}

}  // namespace

Stmt loop_over(const Buffer& tile, FunctionRef<Stmt(const std::vector<Expr>&)> body) {
  std::vector<Expr> vars;
  for (int i = 0; i < tile->rank(); ++i) vars.push_back(make_var("i"));
  Stmt inner = body(vars);
  const Loc loc = inner.loc();
  return {Parallel{vars, tile->shape, {std::move(inner)}}, loc};
}

const Store* only_store(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  return loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<Store>() : nullptr;
}

bool covers(const Parallel& loop, const Expr& access) {
  const std::vector<Expr>& shape = access->buffer->shape;
  const auto elements = product(loop.extents).as_int();
  if (!elements || product(shape).as_int() != elements) return false;
  Facts facts;
  for (size_t i = 0; i < loop.vars.size(); ++i) facts.add_range(loop.vars[i], loop.extents[i]);
  return facts.proves(flatten(indices(access), shape) == flatten(loop.vars, loop.extents));
}

Block fold_clears(const Block& body, const Context& context) {
  std::set<Buffer> zeros;
  return contains<Gemm>(body) ? ClearFolder(context).run(body, zeros) : body;
}

Block forward_epilogues(const Block& body, const Context& context) {
  return contains<Gemm>(body) && !contains<Role>(body) ? forward_in(body, {}, context) : body;
}

Block isolate_reductions(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    const auto* op = stmt.as<Reduce>();
    if (op == nullptr) return std::nullopt;
    const Loc& loc = stmt.loc();
    // Narrow floats are widened for each operation anyway, so they stay wide until the end.
    const Type type = summed_as(op->result->type);
    std::vector<int64_t> shape = op->source->extents();
    Reduce inner = *op;
    inner.source = make_scratch(op->source->name + "_terms", type, Scope::Fragment, shape, loc);
    shape[op->axis] = 1;
    inner.result = make_scratch(op->result->name + "_part", type, Scope::Fragment, shape, loc);
    inner.clear = true;
    const Stmt fill = loop_over(inner.source, [&](const std::vector<Expr>& at) {
      return make_store(make_address(inner.source, at), op->term(make_load(op->source, at)), loc);
    });
    const Stmt drain = loop_over(op->result, [&](const std::vector<Expr>& at) {
      const Expr old = make_load(op->result, at);
      const Expr part =
          make_load(inner.result, unflatten(flatten(at, op->result->shape), inner.result->shape));
      return make_store(old, op->clear ? part : op->combine(cast(type, old), part), loc);
    });
    return Block{
        {Allocate{inner.source}, loc}, {Allocate{inner.result}, loc}, fill, {inner, loc}, drain};
  });
}

}  // namespace tilewright
