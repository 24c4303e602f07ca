#include "cuda/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <sstream>

#include "ir/walk.h"
#include "support/check.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright {
namespace {

constexpr std::string_view kReserved =
    "alignas alignof and and_eq asm assert auto bitand bitor blockDim blockIdx bool break case "
    "catch char "
    "char8_t char16_t char32_t class co_await co_return co_yield compl concept const const_cast "
    "consteval "
    "constexpr constinit continue decltype default delete do double dynamic_cast else enum "
    "explicit export "
    "extern false float for friend goto gridDim if inline int linux long mutable namespace new "
    "noexcept not "
    "not_eq nullptr offsetof operator or or_eq private protected public register reinterpret_cast "
    "requires "
    "return short signed sizeof static static_assert static_cast struct switch template this "
    "thread_local "
    "threadIdx throw true try typedef typeid typename typeof union unix unroll unsigned using "
    "virtual void "
    "volatile warpSize wchar_t while xor xor_eq DEVICE NULL tw i8 u8 i16 u16 u32 i64 u64 uint2 "
    "uint4 "
    "shared_memory shared_base";

bool is_native_float(Type type) { return type == f32 || type == tf32 || type == f64; }

struct Infix {
  std::string_view text;
  int precedence = 0;
};

constexpr int kUnary = 14;

Infix infix(const Expr& e) {
  const bool logical = e.type().is_bool();
  switch (e->op) {
    case Op::Mul: return {"*", 13};
    case Op::Div:
    case Op::TruncDiv: return {"/", 13};
    case Op::TruncMod: return {"%", 13};
    case Op::Add: return {"+", 12};
    case Op::Sub: return {"-", 12};
    case Op::Shl: return {"<<", 11};
    case Op::Shr: return {">>", 11};
    case Op::Lt: return {"<", 10};
    case Op::Le: return {"<=", 10};
    case Op::Eq: return {"==", 9};
    case Op::Ne: return {"!=", 9};
    case Op::And: return logical ? Infix{"&&", 5} : Infix{"&", 8};
    case Op::Xor: return logical ? Infix{"!=", 9} : Infix{"^", 7};
    case Op::Or: return logical ? Infix{"||", 4} : Infix{"|", 6};
    default: return {};
  }
}

std::string literal(const Expr& e) {
  const Type type = e.type();
  if (type.is_bool()) return e->integer != 0 ? "true" : "false";
  const uint64_t bits = constant_bits(e);
  if (type.is_float()) {
    const double value = decode(type, bits);
    if (!is_native_float(type) || !std::isfinite(value))
      return from_bits(type, format("{:#x}{}", bits, type == f64 ? "ull" : "u"));
    const std::string text =
        type == f64 ? format("{:#}", value) : format("{:#}f", static_cast<float>(value));
    return std::signbit(value) ? "(" + text + ")" : text;
  }
  if (type == u64) return format("{:#x}ull", bits);
  if (type == u32) return format("{}u", bits);
  if (type.bits >= 32 && bits == uint64_t{1} << (type.bits - 1))
    return format("{}({:#x}u)", c_type(type), bits);
  const std::string text = format("{}{}", e->integer, type == i64 ? "ll" : "");
  if (type.bits < 32) return format("{}({})", c_type(type), text);
  return e->integer < 0 ? "(" + text + ")" : text;
}

std::string_view math_name(Op op) {
  switch (op) {
    case Op::Min: return "fmin";
    case Op::Max: return "fmax";
    case Op::Abs: return "fabs";
    case Op::Round: return "rint";
    default: return op_name(op);
  }
}

}  // namespace

std::string_view c_type(Type type) {
  if (type.is_bool()) return "bool";
  if (is_native_float(type)) return type == f64 ? "double" : "float";
  const bool is_signed = type.is_signed_integer() && type.lanes == 1;
  if (type.total_bits() <= 8) return is_signed ? "i8" : "u8";
  if (type.total_bits() == 16) return is_signed ? "i16" : "u16";
  if (type.total_bits() == 32) return is_signed ? "int" : "u32";
  if (type.total_bits() == 64) return is_signed ? "i64" : "u64";
  throw CompileError(Loc::unknown(), format("{} is wider than 64 bits", type.name()));
}

std::string to_bits(Type type, const std::string& value) {
  if (type == f64) return format("u64(::__double_as_longlong({}))", value);
  if (is_native_float(type)) return format("::__float_as_uint({})", value);
  if (!type.is_signed_integer() || type.lanes != 1) return value;
  return type.bits == 4 ? format("(({}) & 15)", value)
                        : format("{}({})", c_type({Type::UInt, type.bits}), value);
}

std::string from_bits(Type type, const std::string& bits) {
  if (type == f64) return format("::__longlong_as_double({})", bits);
  if (is_native_float(type)) return format("::__uint_as_float({})", bits);
  if (type == i4) return format("i8(i8(u32({}) << 4) >> 4)", bits);
  return type.total_bits() == 4 ? format("u8(({}) & 15)", bits)
                                : format("{}({})", c_type(type), bits);
}

Values::Values(const Launch& kernel, Prelude& prelude)
    : kernel_(kernel),
      prelude_(prelude),
      shares_memory_in_cluster_(calls(kernel.body, Intrinsic::RemoteLoad) ||
                                calls(kernel.body, Intrinsic::RemoteStore)) {
  std::istringstream reserved{std::string(kReserved)};
  for (std::string word; reserved >> word;) names_.reserve(word);
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* call = stmt.as<Call>();
    const auto* store = stmt.as<Store>();
    for_each_own_access(stmt, [&](const Access& access) {
      const Type type = access.buffer()->type;
      if (access.buffer()->scope != Scope::Local) return;
      bool needs_words = type != storage(access.buffer())->type ||
                         (type.total_bits() < 8 && access.buffer()->elements() > 1);
      if (access.element->op == Op::Address && store != nullptr)
        needs_words |= store->value.type() != type;
      if (access.element->op == Op::Address && is_call(stmt, Intrinsic::Foreign)) {
        exposed_.insert(storage(access.buffer()));
      } else if (access.element->op == Op::Address && call != nullptr) {
        const bool is_sum =
            (call->intrinsic == Intrinsic::Mma || call->intrinsic == Intrinsic::Wgmma) &&
            access.writes;
        const bool takes_any_word = is_sum || call->intrinsic == Intrinsic::Move ||
                                    call->intrinsic == Intrinsic::PinRegisters ||
                                    call->intrinsic == Intrinsic::AtomicAddVector;
        needs_words |= type.total_bits() != 32 || !takes_any_word;
      }
      if (needs_words) in_words_.insert(storage(access.buffer()));
    });
  });
}

std::string Values::declare(const Expr& var) {
  return current_[var.get()] = names_.fresh(var->name);
}
std::string Values::declare(const Buffer& buffer) {
  return current_[buffer.get()] = names_.fresh(buffer->name);
}

std::string Values::allocation(const Buffer& local) {
  const std::string name = declare(local);
  const std::string aligned = exposed_.contains(local) ? "alignas(16) " : "";
  if (in_words(local))
    return aligned + format("u32 {}[{}] = {{}}", name, pieces(local->bytes(), 4));
  return aligned + format("{} {}[{}]", c_type(local->type), name, local->elements());
}

std::string Values::base(const Buffer& view) {
  if (view->is_addressed) return format("{}<{}>()", prelude_.use("memory"), c_type(view->type));
  const std::string& name = current_.at(storage(view).get());
  if (!view->in_memory() || c_type(view->type) == c_type(storage(view)->type)) return name;
  return format("(({}*){})", c_type(view->type), name);
}

/// The offset of `address` in other units.
std::string Values::scaled(const Expr& address, int unit_bits, int plus) {
  const int bits = address->buffer->type.total_bits();
  const Expr& position = offset(address);
  const Expr units =
      bits >= unit_bits ? position * (bits / unit_bits) : position / (unit_bits / bits);
  return print(bits == unit_bits && plus == 0 ? units : simplify(units + plus), 13);
}

bool Values::is_float_array(const Expr& address) const {
  return !in_words(address->buffer) && is_native_float(address->buffer->type);
}

std::string Values::pointer(const Expr& address) {
  const Buffer& buffer = address->buffer;
  const int unit =
      !buffer->in_memory() && in_words(buffer) ? 32 : std::max(buffer->type.total_bits(), 8);
  const std::string position = scaled(address, unit);
  return position == "0" ? base(buffer) : format("({} + {})", base(buffer), position);
}

std::string Values::byte_pointer(const Expr& address) {
  if (address->buffer->in_memory() || !in_words(address->buffer)) return pointer(address);
  return format("((u8*){} + {})", base(address->buffer), scaled(address, 8));
}

std::string Values::get(const Buffer& local, int bits, const std::string& index) {
  const std::string element = format("{}[{}]", base(local), index);
  if (!in_words(local)) return to_bits(local->type, element);
  if (bits == 32) return element;
  const std::string function =
      bits == 64 ? prelude_.use("get_wide") : format("{}<{}>", prelude_.use("get"), bits);
  return format("{}({}, {})", function, base(local), index);
}

std::string Values::put(const Buffer& local, int bits, const std::string& index,
                        const std::string& value) {
  if (!in_words(local))
    return format("{}[{}] = {}", base(local), index, from_bits(local->type, value));
  if (bits == 32) return format("{}[{}] = {}", base(local), index, value);
  const std::string function =
      bits == 64 ? prelude_.use("put_wide") : format("{}<{}>", prelude_.use("put"), bits);
  return format("{}({}, {}, {})", function, base(local), index, value);
}

std::string Values::get_bits(const Expr& address, int bits, int index) {
  return get(address->buffer, bits, scaled(address, bits, index));
}

std::string Values::set_bits(const Expr& address, int bits, int index, const std::string& value) {
  return put(address->buffer, bits, scaled(address, bits, index), value);
}

std::string Values::load(const Expr& e) {
  const Buffer& buffer = e->buffer;
  const Type type = buffer->type;
  const std::string position = print(offset(e), 0);
  if (!buffer->in_memory() && in_words(buffer))
    return from_bits(type, get(buffer, type.total_bits(), position));
  if (buffer->in_memory() && type.total_bits() < 8) {
    return from_bits(type,
                     format("{}({}, {})", prelude_.use("load_nibble"), base(buffer), position));
  }
  // Tensors of other 8-bit types pass for booleans, so a byte may be neither 0 nor 1.
  if (buffer->in_memory() && type.is_bool())
    return format("(((const u8*){})[{}] != 0)", base(buffer), position);
  return format("{}[{}]", base(buffer), position);
}

std::string Values::store(const Expr& address, Type type, const std::string& value) {
  const Buffer& buffer = address->buffer;
  if (!buffer->in_memory() && in_words(buffer))
    return set_bits(address, type.total_bits(), 0, to_bits(type, value));
  const std::string position = print(offset(address), 0);
  if (buffer->in_memory() && type.total_bits() < 8) {
    return format("{}({}, {}, {})", prelude_.use("store_nibble"), base(buffer), position, value);
  }
  return format("{}[{}] = {}", base(buffer), position, value);
}

std::string Values::call(const std::string& function, const std::vector<Expr>& args) {
  std::string text;
  for (const Expr& arg : args) text += (text.empty() ? "" : ", ") + print(arg, 0);
  return format("{}({})", function, text);
}

std::string Values::conversion(Type to, const Expr& value) {
  Type from = value.type();
  if (to == f32 && from == e2m1 && value->op == Op::Cast && value->args[0].type() == f32)
    return call(prelude_.use("nearest_e2m1"), value->args);
  const bool is_in_word = from == e4m3 && value->op == Op::Load && !value->buffer->in_memory() &&
                          in_words(value->buffer);
  std::string text = print(is_in_word ? offset(value) : value, 0);
  if (from.is_float() && !is_native_float(from)) {
    text = is_in_word ? format("{}({}, {})", prelude_.use("get_e4m3"), base(value->buffer), text)
                      : format("{}({})", prelude_.use("from_" + from.name()), text);
    from = f32;
  }
  if (to.is_float() && !is_native_float(to)) {
    // A value that `float` cannot hold must still be rounded only once.
    if (from != f32 && from != tf32 && from.bits >= 32)
      text = format("{}({})", prelude_.use(from == i32 ? "int_to_odd" : "round_to_odd"), text);
    return format("{}({})", prelude_.use("to_" + to.name()), text);
  }
  if (from.is_float() && to.is_integer()) {
    const char* wide = to.bits == 64 ? "ll" : "int";
    text =
        format("::__{}2{}{}_rz({})", c_type(from), to.is_signed_integer() ? "" : "u", wide, text);
  }
  if (to.bits == 4) return from_bits(to, text);
  return c_type(to) == c_type(from) ? format("({})", text) : format("{}({})", c_type(to), text);
}

std::string Values::operation(const Expr& e, int at_least) {
  const Type type = e.type();
  const Expr& a = e->args.front();
  const Expr& b = e->args.back();
  if (e->op == Op::FloorDiv || e->op == Op::FloorMod) {
    const bool divides = e->op == Op::FloorDiv;
    if (const int64_t n = b.as_int().value_or(0); is_power_of_two(n)) {
      const Expr other =
          make_int(type, divides ? std::countr_zero(static_cast<uint64_t>(n)) : n - 1);
      return operation(make_expr(divides ? Op::Shr : Op::And, type, {a, other}), at_least);
    }
    return call(format("{}<{}>", prelude_.use(divides ? "floor_div" : "floor_mod"), c_type(type)),
                e->args);
  }
  if (const Infix op = infix(e); op.precedence != 0) {
    // Beside a shift or a bitwise operator, any other operator gets brackets, as a reader would
    // want.
    const bool is_bitwise = op.precedence == 11 || (op.precedence >= 6 && op.precedence <= 8);
    const std::string left = print(a, is_bitwise ? kUnary : op.precedence);
    const std::string text =
        format("{} {} {}", left, op.text, print(b, is_bitwise ? kUnary : op.precedence + 1));
    return op.precedence < at_least ? "(" + text + ")" : text;
  }
  if (e->op == Op::Neg) return format("(-{})", print(a, kUnary));
  if (e->op == Op::Not) return format("({}{})", type.is_bool() ? "!" : "~", print(a, kUnary));
  if (type.lanes != 1)
    return call(prelude_.use(format("{}_{}", op_name(e->op), type.name())), e->args);
  if (e->op >= Op::FastExp2) return call(prelude_.use(op_name(e->op)), e->args);
  if (type.is_float())
    return call(format("::{}{}", math_name(e->op), type == f64 ? "" : "f"), e->args);
  if (e->op == Op::DotU8I8) return call(prelude_.use("dot_bytes"), e->args);
  if (e->op == Op::PermuteBytes) return call("::__byte_perm", e->args);
  if (e->op == Op::Popcount)
    return format("{}(::__popc{}({}))", c_type(type), type.bits == 64 ? "ll" : "",
                  to_bits(type, print(a, 0)));
  return call(format("::{}", op_name(e->op)), e->args);
}

std::string Values::print(const Expr& e, int at_least) {
  const Type type = e.type();
  switch (e->op) {
    case Op::Const: return literal(e);
    case Op::Var: return current_.at(e.get());
    case Op::Load: return load(e);
    case Op::Address: {
      if (e->buffer->scope == Scope::Global) return format("u64({})", pointer(e));
      const auto placement =
          std::ranges::find(kernel_.shared, storage(e->buffer), &Placement::buffer);
      return format("(shared_base + {})", scaled(e, 8, static_cast<int>(placement->offset_bytes)));
    }
    case Op::Cast: return conversion(type, e->args[0]);
    case Op::Reinterpret: return from_bits(type, to_bits(e->args[0].type(), print(e->args[0], 0)));
    case Op::Pack: return call(prelude_.use("to_" + type.name()), e->args);
    case Op::Select: {
      const std::string condition = print(e->args[0], 4);
      const std::string if_true = print(e->args[1], 4);
      return format("({} ? {} : {})", condition, if_true, print(e->args[2], 4));
    }
    default: break;
  }
  // C computes on narrow integers as `int`, where a product of two `u16` could overflow.
  if (!type.is_integer() || type.bits >= 32) return operation(e, at_least);
  if (e->op != Op::Mul && e->op != Op::Shl) return format("{}({})", c_type(type), operation(e, 0));
  return format(
      "{}({})", c_type(type),
      operation(make_expr(e->op, u32, {cast(u32, e->args[0]), cast(u32, e->args[1])}), 0));
}

}  // namespace tilewright
