#include "cpu/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <sstream>

#include "support/check.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

constexpr std::string_view kReserved =
    "alignas alignof asm auto bool break case char const constexpr continue default do double else "
    "enum extern false float for goto if inline int linux long nullptr printf fflush register "
    "restrict return short signed sizeof static static_assert struct switch thread_local true "
    "typedef typeof typeof_unqual union unix unsigned void volatile while INLINE OUTLINE AT "
    "VECTOR_AT SHUFFLE RARELY address_zero";

bool is_vector(Type type) { return type.lanes > 1; }
bool is_narrow_float(Type type) { return type.is_float() && type.bits < 32; }
Type bits_of(Type type) { return {Type::UInt, type.bits, type.lanes}; }
/// What the prelude's loads and stores take it for.
Type in_memory(Type type) { return type.bits < 32 ? bits_of(type) : held_as(type); }

/// Of all its lanes.
const Expr& scalar_of(const Expr& e) { return e->op == Op::Splat ? e->args[0] : e; }

bool is_read_anew(const Expr& e) { return e->op == Op::Splat && e->args.size() > 1; }

/// Whether a name could be that of a type or of a function of the prelude.
bool is_ours(std::string_view name) {
  return name.starts_with("tw") ||
         (name.size() > 1 && std::string_view("iuf").find(name[0]) != std::string_view::npos &&
          std::isdigit(static_cast<unsigned char>(name[1])) != 0);
}

}  // namespace

std::string element_type(Type type, Prelude& prelude) {
  if (is_vector(type) || type.bits >= 32) return prelude.type(type);
  return type.bits == 16 ? "u16" : "u8";
}

Values::Values(Prelude& prelude) : prelude_(prelude) {
  std::istringstream reserved{std::string(kReserved)};
  for (std::string word; reserved >> word;) names_.reserve(word);
}

std::string Values::fresh(std::string_view wish) {
  const std::string name = names_.fresh(wish);
  return is_ours(name) ? names_.fresh("v_" + name) : name;
}
std::string Values::declare(const Expr& var) { return current_[var.get()] = fresh(var->name); }
std::string Values::declare(const Buffer& buffer) {
  return current_[buffer.get()] = fresh(buffer->name);
}

std::string Values::operand(const Expr& e) {
  std::string text = (*this)(e);
  // Without a space outside brackets, it binds as tightly as a cast.
  int depth = 0;
  for (const char c : text) {
    depth += c == '(' || c == '[' ? 1 : (c == ')' || c == ']' ? -1 : 0);
    if (depth == 0 && (c == ' ' || c == '-')) return "(" + text + ")";
  }
  return text;
}

std::string Values::call(std::string_view function, Type type, std::span<const Expr> args) {
  std::string text;
  for (const Expr& arg : args) text += (text.empty() ? "" : ", ") + (*this)(arg);
  return format("{}({})", prelude_.use(function, held_as(type)), text);
}

/// Between integers of one width, or between scalars.
std::string Values::as(Type type, const std::string& value) {
  return format("({})({})", prelude_.type(type), value);
}

/// Drops what an integer that is held in 32 bits has beyond its own.
std::string Values::wrap(Type type, const std::string& value) {
  if (type.bits >= 32) return value;
  if (!type.is_signed_integer()) return format("({}) & {}", value, (1 << type.bits) - 1);
  return format("{0} >> {1}",
                as(type, format("{} << {}", as(bits_of(type), value), 32 - type.bits)),
                32 - type.bits);
}

std::string Values::to_bits(Type type, const std::string& value) {
  if (type.is_float() && type.bits >= 32)
    return format("{}({})", prelude_.use("bits", held_as(type)), value);
  if (type.is_bool()) return format("{} & 1", as(bits_of(type), value));
  return type.is_signed_integer() ? wrap(bits_of(type), as(bits_of(type), value)) : value;
}

std::string Values::from_bits(Type type, const std::string& bits) {
  if (type.is_float() && type.bits >= 32)
    return format("{}({})", prelude_.use("as", held_as(type)), bits);
  if (type.is_bool()) return format("({}) != 0", bits);
  if (!type.is_signed_integer()) return bits;
  return type.bits >= 32 ? as(type, bits) : wrap(type, bits);
}

std::string Values::literal(const Expr& e) {
  const Type type = e.type();
  const uint64_t bits = constant_bits(e);
  if (type.is_float() && type.bits >= 32) {
    const double value = decode(type, bits);
    if (!std::isfinite(value)) return from_bits(type, format("{:#x}u", bits));
    return type == f64 ? format("{:#}", value) : format("{:#}f", static_cast<float>(value));
  }
  if (type.is_bool()) return format("{}", bits);
  if (!type.is_signed_integer())
    return format(fmt::runtime(bits < 1024 ? "{}u{}" : "{:#x}u{}"), bits,
                  type.bits == 64 ? "ll" : "");
  if (type.bits >= 32 && bits == uint64_t{1} << (type.bits - 1))
    return as(type, format("{:#x}u", bits));
  return format("{}{}", e->integer, type.bits == 64 ? "ll" : "");
}

std::string Values::convert(Type from, Type to, const std::string& value) {
  const auto through = [&](Type between) {
    between = between.with_lanes(to.lanes);
    return convert(between, to, convert(from, between, value));
  };
  const auto by = [&](std::string_view function, Type type) {
    return format("{}({})", prelude_.use(function, type), value);
  };
  if (from == to) return value;
  if (from.is_bool()) return convert(u32.with_lanes(from.lanes), to, to_bits(from, value));
  if (is_narrow_float(from)) return held_as(to).scalar() == f32 ? by("decode", from) : through(f32);
  if (is_narrow_float(to)) {
    if (held_as(from).scalar() == f32) return by("encode", to);
    // `f32` holds every integer up to 2^24, and of the narrow floats only two reach that far.
    const bool reaches = to.kind == Type::BFloat || to.kind == Type::E8M0;
    if (from.is_integer() && (from.bits < 32 || !reaches)) return through(f32);
    if (from.is_integer()) return through(f64);
    return convert(f32.with_lanes(to.lanes), to, by("toodd", from));
  }
  if (from.is_float() && to.is_integer())
    return wrap(to, by(from.bits == 64 ? "saturatewide" : "saturate", held_as(to)));

  std::string text = value;
  if (held_as(from) != held_as(to)) {
    text = is_vector(to) ? format("__builtin_convertvector({}, {})", value, prelude_.type(to))
                         : as(to, value);
  }
  const bool fits = from.bits < to.bits && (to.is_signed_integer() || !from.is_signed_integer());
  return to.is_float() || fits ? text : wrap(to, text);
}

// Memory.

std::string Values::place(const Expr& access) {
  const Buffer& buffer = access->buffer;
  return format("{}, {}",
                buffer->is_addressed ? "address_zero" : current_.at(storage(buffer).get()),
                (*this)(access->args[0]));
}

/// Of a scalar that has whole bytes, or of an array of vectors.
std::string Values::element(const Expr& access) {
  const Buffer& buffer = access->buffer;
  const std::string type = element_type(buffer->type, prelude_);
  std::string start = buffer->is_addressed ? "address_zero" : current_.at(storage(buffer).get());
  if (buffer->is_addressed || type != element_type(storage(buffer)->type, prelude_))
    start = format("(({}*){})", type, start);
  return format("{}[{}]", start, (*this)(access->args[0]));
}

std::string Values::in_lanes(const char* verb, const char* scattered, const Expr& access,
                             const std::string& stored) {
  std::string text = place(access);
  for (const Expr& arg : std::span(access->args).subspan(1)) text += ", " + (*this)(arg);
  const std::array names{std::string(verb), format("{}masked", verb), std::string(scattered)};
  const Type type = in_memory(access->buffer->type.with_lanes(access.type().lanes));
  return format("{}({}{}{})", prelude_.use(names.at(access->args.size() - 1), type), text,
                stored.empty() ? "" : ", ", stored);
}

std::string Values::load(const Expr& e) {
  const Type type = e.type();
  if (is_vector(e->buffer->type)) return element(e);
  if (is_vector(type) && type.scalar() == i8 && e->args.size() == 1)
    return format("{}({})", prelude_.use("loadsigned", type), place(e));
  const bool is_plain = !is_vector(type) && type.bits >= 8;
  if (type.bits >= 32) return is_plain ? element(e) : in_lanes("load", "gather", e, "");
  return from_bits(type, is_plain ? "(u32)" + element(e) : in_lanes("load", "gather", e, ""));
}

/// As the prelude's stores take it.
std::string Values::stored(const Expr& value) {
  const Type type = value.type();
  const std::string text = (*this)(value);
  if (type.is_bool()) return to_bits(type, text);
  return type.bits < 32 && type.is_signed_integer() ? as(bits_of(type), text) : text;
}

/// The elements' bits go as one vector of `u32`.
std::string Values::store_whole(const char* verb, const Expr& address, const Expr& concat) {
  const Type type = concat->args[0].type();
  const bool encodes = type.is_float() && std::ranges::all_of(concat->args, [](const Expr& e) {
                         return e->op == Op::Cast && e->args[0].type().scalar() == f32;
                       });
  std::string pieces;
  for (const Expr& piece : concat->args)
    pieces += (pieces.empty() ? "" : ", ") + (encodes ? (*this)(piece->args[0]) : stored(piece));
  const std::string bits = format(
      "{}({})", encodes ? prelude_.use("encodeall", type) : prelude_.use("join", bits_of(type)),
      pieces);
  return format("{}(&{}, 0, {})", prelude_.use(verb, u32.with_lanes(type.lanes)), element(address),
                bits);
}

std::string Values::store(const Expr& address, const Expr& value) {
  if (value->op == Op::Concat) return store_whole("store", address, value);
  const Type type = value.type();
  if (!is_vector(address->buffer->type) && (is_vector(type) || type.bits < 8))
    return in_lanes("store", "scatter", address, stored(value));
  const std::string text = (*this)(value);
  return format("{} = {}", element(address), text);
}

std::string Values::stream(const Expr& address, const Expr& value) {
  if (value->op == Op::Concat) return store_whole("stream", address, value);
  return in_lanes("stream", "", address, stored(value));
}

// Operations.

std::string Values::infix(const Expr& e, std::string_view symbol) {
  const std::string left = operand(e->args[0]);
  return format("{} {} {}", left, symbol, operand(e->args[1]));
}

std::string Values::on_integers(const Expr& e) {
  const Type type = e.type();
  const bool is_lazy = type.is_bool() && !is_vector(type);
  const std::optional<int64_t> right = scalar_of(e->args.back()).as_int();
  const auto with_constant = [&](std::string_view symbol, int64_t n) {
    return format("{} {} {}", operand(e->args[0]), symbol, n);
  };
  switch (e->op) {
    case Op::And: return infix(e, is_lazy ? "&&" : "&");
    case Op::Or: return infix(e, is_lazy ? "||" : "|");
    case Op::Xor: return infix(e, "^");
    case Op::Not:
      if (type.is_bool()) return (is_lazy ? "!" : "~") + operand(e->args[0]);
      return wrap(type, "~" + operand(e->args[0]));
    case Op::Neg: return wrap(type, "-" + operand(e->args[0]));
    case Op::Shl:
    case Op::Shr: {
      const bool is_left = e->op == Op::Shl;
      const bool is_short = right >= 0 && right < held_as(type).bits;
      const std::string text = is_short ? with_constant(is_left ? "<<" : ">>", *right)
                                        : call(is_left ? "shl" : "shr", type, e->args);
      return is_left ? wrap(type, text) : text;
    }
    case Op::FloorDiv:
      if (!is_power_of_two(right.value_or(0))) return wrap(type, call("floordiv", type, e->args));
      return with_constant(">>", std::countr_zero(static_cast<uint64_t>(*right)));
    case Op::FloorMod:
      return is_power_of_two(right.value_or(0)) ? with_constant("&", *right - 1)
                                                : call("floormod", type, e->args);
    case Op::TruncDiv:
    case Op::TruncMod:
      if (right > 0) return infix(e, e->op == Op::TruncDiv ? "/" : "%");
      return wrap(type, call(op_name(e->op), type, e->args));
    case Op::Min:
    case Op::Max: return call(op_name(e->op), type, e->args);
    case Op::Popcount:
      return as(type, format("{}({})", prelude_.use("popcount", held_as(bits_of(type))),
                             to_bits(type, (*this)(e->args[0]))));
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return wrap(type, infix(e, op_name(e->op)));
    default: return wrap(type, call(op_name(e->op), type, e->args));
  }
}

std::string Values::on_floats(const Expr& e) {
  const Type type = e.type();
  TILE_CHECK(type.bits >= 32);
  if (e->op >= Op::Add && e->op <= Op::Div) return infix(e, op_name(e->op));
  if (e->op == Op::Neg) return "-" + operand(e->args[0]);
  if (e->op == Op::FastExp2) return call("fastexp2", type, e->args);
  // Beside a constant that is neither zero nor NaN, a plain comparison keeps the rules.
  const Expr& right = scalar_of(e->args.back());
  if ((e->op == Op::Min || e->op == Op::Max) && right->op == Op::Const &&
      std::abs(decode(right.type(), constant_bits(right))) > 0)
    return call(e->op == Op::Min ? "lesser" : "greater", type, e->args);
  return call(op_name(e->op), type, e->args);
}

std::string Values::operator()(const Expr& e) {
  const Type type = e.type();
  const auto first = [&] { return (*this)(e->args[0]); };
  switch (e->op) {
    case Op::Const: return literal(e);
    case Op::Var: return current_.at(e.get());
    case Op::Load: return load(e);
    case Op::Address: {
      const int bits = e->buffer->type.bits;
      const std::string start =
          e->buffer->is_addressed ? "address_zero" : current_.at(storage(e->buffer).get());
      const Expr position = cast(i64, e->args[0]);
      return as(type, format("(u8*){} + {}", start,
                             operand(bits < 8 ? position / 2 : position * (bits / 8))));
    }
    case Op::Cast: {
      const Expr& x = e->args[0];
      if (x->op == Op::Load && x->args.size() == 1 && !is_vector(x->buffer->type) &&
          (x.type().scalar() == e4m3 || (is_narrow_float(x.type()) && x.type().bits == 16)) &&
          type.scalar() == f32)
        return format("{}({})", prelude_.use("loaddecoded", x.type()), place(x));
      return convert(x.type(), type, first());
    }
    case Op::Reinterpret: return from_bits(type, to_bits(e->args[0].type(), first()));
    case Op::Select: {
      if (is_vector(e->args[0].type())) return call("select", type, e->args);
      const std::string condition = operand(e->args[0]);
      const std::string if_true = operand(e->args[1]);
      return format("{} ? {} : {}", condition, if_true, operand(e->args[2]));
    }
    case Op::Eq:
    case Op::Ne:
    case Op::Lt:
    case Op::Le: {
      const Type compared = e->args[0].type();
      // True is -1 in a vector, so booleans are in the opposite order there.
      constexpr std::array kReversed{"==", "!=", ">", ">="};
      const bool is_mask = compared.is_bool() && is_vector(compared);
      std::string text =
          infix(e, is_mask ? kReversed[static_cast<int>(e->op) - static_cast<int>(Op::Eq)]
                           : op_name(e->op));
      return is_vector(type) ? format("{}({})", prelude_.use("mask", held_as(compared)), text)
                             : text;
    }
    case Op::Splat:
      if (is_read_anew(e)) return format("{}({})", prelude_.use("reload", type), place(e->args[0]));
      return format("{}({})", prelude_.use("splat", held_as(type)),
                    type.is_bool() ? "-" + operand(e->args[0]) : first());
    case Op::LaneNumbers: {
      std::string text = "0";
      for (int lane = 1; lane < type.lanes; ++lane) text += format(", {}", lane);
      return format("(({}){{{}}})", prelude_.type(type), text);
    }
    case Op::FirstLane: return format("({})[0]{}", first(), type.is_bool() ? " & 1" : "");
    case Op::AnyLane: return call("any", e->args[0].type(), e->args);
    case Op::Shuffle: {
      std::string text = prelude_.type(bits_of(type));
      for (const Expr& arg : e->args) text += ", " + (*this)(arg);
      return format("SHUFFLE({})", text);
    }
    case Op::DotBf16: return call("dotbf16", type, e->args);
    case Op::DotI16: return call("doti16", type, e->args);
    case Op::DotI8: return call("doti8", type, e->args);
    case Op::DotU8I8: {
      if (!is_read_anew(e->args[2])) return call("dotu8i8", type, e->args);
      const std::string sum = first();
      const std::string bytes = (*this)(e->args[1]);
      return format("{}({}, {}, {})", prelude_.use("dotreloaded", type), sum, bytes,
                    place(e->args[2]->args[0]));
    }
    case Op::DotPairs: return call("dotpairs", type, e->args);
    case Op::AddHalves: return call("addhalves", type, e->args);
    case Op::LookUpBytes: {
      std::vector<Expr> args = e->args;
      for (Expr& word : std::span(args).subspan(1)) word = scalar_of(word);
      return call("lookup", type, args);
    }
    default: return type.is_float() ? on_floats(e) : on_integers(e);
  }
}

}  // namespace tilewright::cpu
