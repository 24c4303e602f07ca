#include "cpu/scalars.h"

#include <map>

#include "cpu/vectors.h"
#include "support/formats.h"

namespace tilewright::cpu {
namespace {

Type bits_of(Type type) { return {Type::UInt, static_cast<uint8_t>(type.total_bits())}; }
Type unpacked(Type type) { return type.lanes == 1 ? type : bits_of(type); }

class Unpacker {
 public:
  Expr operator()(const Expr& e) {
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back((*this)(arg));
    const Type type = unpacked(e.type());
    if (is_access(e)) return make_expr(e->op, type, std::move(args), (*this)(e->buffer));
    if (e->op == Op::Var && type != e.type()) {
      Expr& var = vars_[e.get()];
      return var.defined() ? var : var = make_var(e->name, type);
    }
    if (args.empty()) return e;
    if (type == e.type() || e->op == Op::Reinterpret || e->op == Op::Select)
      return fold(e->op, type, std::move(args));
    return of_pair(e->op, e.type().scalar(), args, 0) | of_pair(e->op, e.type().scalar(), args, 1)
                                                            << 16;
  }

  Buffer operator()(const Buffer& buffer) {
    if (buffer->type.lanes == 1 && storage(buffer)->type.lanes == 1) return buffer;
    Buffer& twin = buffers_[buffer];
    if (twin) return twin;
    BufferNode node = *buffer;
    node.type = unpacked(node.type);
    if (node.scope == Scope::Global) {
      node.base = storage(buffer);
    } else if (node.base) {
      node.base = (*this)(node.base);
    }
    return twin = std::make_shared<BufferNode>(std::move(node));
  }

  Stmt operator()(const Stmt& old) {
    const Stmt stmt = map_exprs(old, [&](const Expr& e) { return (*this)(e); });
    if (const auto* let = stmt.as<Let>())
      return {Let{(*this)(let->var), let->value, let->opaque}, old.loc()};
    if (const auto* allocate = stmt.as<Allocate>())
      return {Allocate{(*this)(allocate->buffer)}, old.loc()};
    return stmt;
  }

 private:
  /// The bits of one lane of an operation on two 16-bit floats.
  static Expr of_pair(Op op, Type type, const std::vector<Expr>& args, int lane) {
    const auto operand = [&](int i) {
      return cast(f32, reinterpret(type, cast(u16, args[i] >> 16 * lane)));
    };
    Expr value;
    if (op == Op::Pack) {
      value = args[lane];
    } else if (op == Op::Fma) {
      // In `f32` the sum would be rounded twice.
      value = cast(f64, operand(0)) * cast(f64, operand(1)) + cast(f64, operand(2));
    } else {
      value = fold(op, f32, {operand(0), operand(1)});
    }
    return cast(u32, reinterpret(u16, cast(type, value)));
  }

  std::map<const ExprNode*, Expr> vars_;
  std::map<Buffer, Buffer> buffers_;
};

Expr updated(Intrinsic kind, const Expr& old, const Expr& operand) {
  const Type type = old.type();
  if (kind == Intrinsic::AtomicSwap) return operand;
  if (kind == Intrinsic::AtomicOr)
    return reinterpret(type, reinterpret(bits_of(type), old) | reinterpret(bits_of(type), operand));
  const Type wide = summed_as(type);
  const Expr a = cast(wide, old);
  const Expr b = cast(wide, operand);
  if (kind == Intrinsic::AtomicAdd) return cast(type, a + b);
  return cast(type, kind == Intrinsic::AtomicMax ? max(a, b) : min(a, b));
}

Block expand_atomic(const Call& call, const Loc& loc) {
  const Type type = call.args[1].type();
  Block block;
  std::vector<Expr> index = call.args[0]->args;
  if (index.back()->has_load) index.back() = bind_new("offset", index.back(), block, loc);
  const Expr target = with_args(call.args[0], index);
  const Expr operand = bind_new("operand", call.args[1], block, loc);
  if (target->buffer->scope != Scope::Global) {
    if (call.result.defined()) block.emplace_back(Let{call.result, load_of(target)}, loc);
    block.push_back(make_store(target, updated(call.intrinsic, load_of(target), operand), loc));
    return block;
  }
  const Expr old = make_load(make_scratch("old", bits_of(type), Scope::Local, {1}, loc), {0, 0});
  const Expr found = make_var("found", old.type());
  const Expr desired = updated(call.intrinsic, reinterpret(type, old), operand);
  const Block attempt{make_call(Intrinsic::CompareSwap,
                                {target, old, reinterpret(old.type(), desired)}, loc, found),
                      {If{found == old, {{Jump{true}, loc}}}, loc},
                      make_store(old, found, loc)};
  append(block, {{Allocate{old->buffer}, loc},
                 make_store(old, reinterpret(old.type(), load_of(target)), loc),
                 {While{true, attempt}, loc}});
  if (call.result.defined()) block.emplace_back(Let{call.result, reinterpret(type, old)}, loc);
  return block;
}

}  // namespace

Block unpack(const Block& body) {
  if (!any_node(body, [](const Expr& e) {
        return e.type().lanes != 1 || (is_access(e) && (e->buffer->type.lanes != 1 ||
                                                        storage(e->buffer)->type.lanes != 1));
      })) {
    return body;
  }
  Unpacker unpacker;
  return rewrite(body, [&](const Stmt& stmt) { return Block{unpacker(stmt)}; });
}

Block hold_decoded(const Block& body, Cpu cpu) {
  // AVX-512 narrows so cheaply that staying in the first cache counts for more.
  const int64_t most_elements = cpu.has(Cpu::Avx512) ? 4096 : 16384;
  Block result = body;
  for (const Buffer& tile : storages(body)) {
    if (tile->scope == Scope::Global || !tile->type.is_float() || tile->type.bits >= 32 ||
        tile->elements() > most_elements)
      continue;
    BufferNode node = *tile;
    node.type = f32;
    const Buffer wide = std::make_shared<BufferNode>(std::move(node));
    Block changed = rewrite_exprs(result, [&](const Expr& e) {
      const bool decodes = e->op == Op::Cast && e.type() == f32 && e->args[0]->op == Op::Load &&
                           e->args[0]->buffer == tile;
      return decodes ? make_load(wide, e->args[0]->args) : e;
    });
    changed = rewrite(changed, [&](const Stmt& stmt) -> Replacement {
      if (stmt.as<Allocate>() != nullptr && stmt.as<Allocate>()->buffer == tile)
        return Block{{Allocate{wide}, stmt.loc()}};
      const auto* store = stmt.as<Store>();
      if (store == nullptr || store->target->buffer != tile) return std::nullopt;
      return Block{
          make_store(make_address(wide, store->target->args), cast(f32, store->value), stmt.loc())};
    });
    if (!effects(changed).touches(tile)) result = std::move(changed);
  }
  return result;
}

Block expand_atomics(const Block& body) {
  return rewrite(body, [](const Stmt& stmt) -> Replacement {
    const auto* call = stmt.as<Call>();
    if (call == nullptr || info(call->intrinsic).operands != "avc") return std::nullopt;
    return expand_atomic(*call, stmt.loc());
  });
}

Block drop_gpu_forms(const Block& body) {
  return rewrite_exprs(body, [](const Expr& e) {
    switch (e->op) {
      case Op::PermuteBytes: return by_shifts(e);
      case Op::FastLog2: return log2(e->args[0]);
      case Op::FastRcp: return 1.0 / e->args[0];
      case Op::FastRsqrt: return 1.0 / sqrt(e->args[0]);
      case Op::FastSqrt: return sqrt(e->args[0]);
      default: return e;
    }
  });
}

}  // namespace tilewright::cpu
