#include "expr/node.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright {
namespace {

/// Every walk of an expression takes time for each node. The builder's own limit is far lower,
/// which leaves lowering room to add offsets, guards and casts.
constexpr int kMostNodes = 1 << 17;

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

uint64_t key(Type type) { return type.kind << 16 | type.bits << 8 | type.lanes; }

Expr seal(ExprNode node) {
  uint64_t hash = mix(static_cast<uint64_t>(node.op) << 32, key(node.type));
  hash = mix(hash, static_cast<uint64_t>(node.integer) ^ std::bit_cast<uint64_t>(node.real));
  node.has_load = node.op == Op::Load;
  for (const Expr& arg : node.args) {
    hash = mix(hash, arg->hash);
    node.has_load |= arg->has_load;
    node.size += arg->size;
  }
  if (node.size > kMostNodes) {
    throw CompileError(Loc::unknown(),
                       format("an expression has more than {} operations", kMostNodes))
        .hint("name its parts in the kernel or a macro, so that each is computed once");
  }
  node.hash = hash;
  return Expr(std::make_shared<ExprNode>(std::move(node)));
}

template <class T>
int order(const T& a, const T& b) {
  if (a < b) return -1;
  return b < a ? 1 : 0;
}

bool fits_i32(int64_t value) { return value == static_cast<int32_t>(value); }

}  // namespace

Expr::Expr(bool value) : Expr(make_int(boolean, value ? 1 : 0)) {}
Expr::Expr(int value) : Expr(make_int(i32, value)) {}
Expr::Expr(int64_t value) : Expr(make_int(fits_i32(value) ? i32 : i64, value)) {}
Expr::Expr(double value) : Expr(seal({.op = Op::Const, .type = f32, .real = value})) {}

Type Expr::type() const {
  if (!node_) throw CompileError(Loc::unknown(), "an expression that has no value is used");
  return node_->type;
}

std::optional<int64_t> Expr::as_int() const {
  if (!node_ || node_->op != Op::Const || node_->type.is_float()) return std::nullopt;
  return node_->integer;
}

Expr make_expr(Op op, Type type, std::vector<Expr> args, Buffer buffer) {
  return seal({.op = op, .type = type, .args = std::move(args), .buffer = std::move(buffer)});
}

Expr make_var(std::string name, Type type) {
  // Only the order of these numbers is ever seen, and other compiles cannot disturb that.
  static std::atomic<int64_t> created = 0;
  return seal({.op = Op::Var, .type = type, .integer = ++created, .name = std::move(name)});
}

int64_t wrap(Type type, int64_t value) {
  if (type.is_bool()) return value != 0 ? 1 : 0;
  const int unused = 64 - type.bits;
  const uint64_t high = static_cast<uint64_t>(value) << unused;
  return type.is_signed_integer() ? static_cast<int64_t>(high) >> unused
                                  : static_cast<int64_t>(high >> unused);
}

Expr make_int(Type type, int64_t value) {
  TILE_CHECK(!type.is_float());
  return seal({.op = Op::Const, .type = type, .integer = wrap(type, value)});
}

Expr make_float(Type type, double value) {
  if (type.lanes != 1)
    throw CompileError(Loc::unknown(),
                       format("{} is packed, so it has no such value", type.name()));
  return seal({.op = Op::Const, .type = type, .real = decode(type, encode(type, value))});
}

Expr make_zero(Type type) {
  if (type.lanes != 1 && type.total_bits() <= 64) {
    const Type bits{Type::UInt, static_cast<uint8_t>(type.total_bits())};
    return make_expr(Op::Reinterpret, type, {make_int(bits, 0)});
  }

  if (!type.is_float()) return make_int(type, 0);
  return make_float(type, decode(type, 0));
}

Expr make_load(const Buffer& buffer, std::vector<Expr> indices) {
  return make_expr(Op::Load, buffer->type, std::move(indices), buffer);
}

Expr make_address(const Buffer& buffer, std::vector<Expr> indices) {
  return make_expr(Op::Address, buffer->scope == Scope::Global ? u64 : u32, std::move(indices),
                   buffer);
}

Expr load_of(const Expr& access) {
  TILE_CHECK(is_access(access));
  return access->op == Op::Load ? access : make_load(access->buffer, access->args);
}

Expr address_of(const Expr& access) {
  if (!is_access(access)) {
    throw CompileError(Loc::unknown(), format("`{}` is not an element of a buffer", access.str()));
  }
  return access->op == Op::Address ? access : make_address(access->buffer, access->args);
}

Expr with_args(const Expr& e, std::vector<Expr> args) {
  if (is_access(e)) return make_expr(e->op, e->type, std::move(args), e->buffer);
  // Substitution may have widened one side.
  if (args.size() == 2 && args[0].type() != args[1].type() && args[0].type().is_integer()) {
    for (Expr& arg : args) arg = cast(e->args[0].type(), arg);
  }
  return fold(e->op, e->type, std::move(args));
}

uint64_t constant_bits(const Expr& constant) {
  const Type type = constant.type();
  if (type.is_float()) return encode(type, constant->real);
  return static_cast<uint64_t>(wrap({Type::UInt, type.bits}, constant->integer));
}

int64_t constant(const Expr& e) {
  const std::optional<int64_t> value = e.as_int();
  if (!value) internal_error(format("`{}` is not a constant", e.str()));
  return *value;
}

bool same(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return true;
  return a.defined() && b.defined() && a->hash == b->hash && compare(a, b) == 0;
}

int compare(const Expr& a, const Expr& b) {
  if (a.get() == b.get()) return 0;
  if (const int c = order(a->op, b->op)) return c;
  if (const int c = order(a->integer, b->integer)) return c;
  if (const int c = order(std::bit_cast<int64_t>(a->real), std::bit_cast<int64_t>(b->real)))
    return c;
  if (const int c = order(key(a->type), key(b->type))) return c;
  if (const int c = order(a->args.size(), b->args.size())) return c;
  for (size_t i = 0; i < a->args.size(); ++i) {
    if (const int c = compare(a->args[i], b->args[i])) return c;
  }
  if (a->buffer == b->buffer) return 0;
  if (const int c = order(a->buffer->name, b->buffer->name)) return c;
  return order(a->buffer, b->buffer);
}

void for_each_node(const Expr& e, FunctionRef<void(const Expr&)> visit) {
  for (const Expr& arg : e->args) for_each_node(arg, visit);
  visit(e);
}

bool any_node(const Expr& e, FunctionRef<bool(const Expr&)> test) {
  return test(e) || std::ranges::any_of(e->args, [&](const Expr& a) { return any_node(a, test); });
}

bool uses(const Expr& e, const Expr& var) {
  return any_node(e, [&](const Expr& node) { return node.get() == var.get(); });
}

bool is_small(const Expr& e) {
  int budget = 96;
  return !any_node(e, [&](const Expr&) { return --budget < 0; });
}

Expr rewrite(const Expr& e, FunctionRef<Expr(const Expr&)> replace) {
  std::vector<Expr> args;
  for (size_t i = 0; i < e->args.size(); ++i) {
    Expr arg = rewrite(e->args[i], replace);
    if (arg.get() == e->args[i].get()) continue;
    if (args.empty()) args = e->args;
    args[i] = std::move(arg);
  }
  return replace(args.empty() ? e : with_args(e, std::move(args)));
}

Expr substitute(const Expr& e, const std::vector<Binding>& bindings) {
  return rewrite(e, [&](const Expr& node) {
    if (node->op != Op::Var) return node;
    for (const Binding& binding : bindings) {
      if (binding.var.get() == node.get()) return cast(node.type(), binding.value);
    }
    return node;
  });
}

std::vector<Expr> to_exprs(const std::vector<int64_t>& values) {
  return {values.begin(), values.end()};
}

Expr product(std::span<const Expr> factors) {
  Expr total = 1;
  for (const Expr& factor : factors) total = total * factor;
  return total;
}

Expr flatten(std::span<const Expr> index, std::span<const Expr> shape) {
  Expr position = 0;
  for (size_t i = 0; i < index.size(); ++i) position = position * shape[i] + index[i];
  return position;
}

std::vector<Expr> unflatten(const Expr& position, std::span<const Expr> shape) {
  std::vector<Expr> index(shape.size());
  Expr rest = position;
  for (size_t i = shape.size(); i-- > 1;) {
    index[i] = rest % shape[i];
    rest = rest / shape[i];
  }
  if (!index.empty()) index[0] = rest;
  return index;
}

}  // namespace tilewright
