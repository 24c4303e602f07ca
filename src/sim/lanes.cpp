#include "sim/lanes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/formats.h"

namespace tilewright::sim {
namespace {

/// A table, since vectors cannot shift each element by its own amount on every processor.
constexpr auto kLaneBits = [] {
  std::array<Mask, kLanes> bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = Mask{1} << lane;
  return bits;
}();

template <class T>
T get(const Register* r, int lane) {
  if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(r[0].lanes[lane] | uint64_t{r[1].lanes[lane]} << 32);
  } else {
    return std::bit_cast<T>(r[0].lanes[lane]);
  }
}

/// Sets `out` to `compute(lane)`, undefined in the given lanes.
template <class Compute>
void fill(Register* out, Mask undefined, Compute compute) {
  using Result = decltype(compute(0));
  std::array<uint32_t, kLanes> low;
  std::array<uint32_t, kLanes> high;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Result result = compute(lane);
    if constexpr (sizeof(Result) == 8) {
      low[lane] = static_cast<uint32_t>(std::bit_cast<uint64_t>(result));
      high[lane] = std::bit_cast<uint64_t>(result) >> 32;
    } else if constexpr (sizeof(Result) == 4) {
      low[lane] = std::bit_cast<uint32_t>(result);
    } else {
      low[lane] = result;
    }
  }
  out[0] = {low, {undefined, undefined, undefined, undefined}};
  if constexpr (sizeof(Result) == 8) out[1] = {high, out[0].undefined};
}

template <class T>
Mask undefined_in(const Register* r) {
  return r[0].any_undefined() | (sizeof(T) == 8 ? r[1].any_undefined() : 0);
}

/// Turns a function of one, two or three `T` into an operation on lanes.
template <class T, class F>
LaneOp lift(F /*stateless*/) {
  return [](Register* file, const Operands& o) {
    const Register* a = file + o.a.index;
    const Register* b = file + o.b.index;
    const Register* c = file + o.c.index;
    Register* out = file + o.out.index;
    if constexpr (std::is_invocable_v<F, T>) {
      fill(out, undefined_in<T>(a), [=](int i) { return F{}(get<T>(a, i)); });
    } else if constexpr (std::is_invocable_v<F, T, T>) {
      fill(out, undefined_in<T>(a) | undefined_in<T>(b),
           [=](int i) { return F{}(get<T>(a, i), get<T>(b, i)); });
    } else {
      fill(out, undefined_in<T>(a) | undefined_in<T>(b) | undefined_in<T>(c),
           [=](int i) { return F{}(get<T>(a, i), get<T>(b, i), get<T>(c, i)); });
    }
  };
}

template <class T>
LaneOp comparison(Op op) {
  switch (op) {
    case Op::Eq: return lift<T>([](T a, T b) { return a == b; });
    case Op::Ne: return lift<T>([](T a, T b) { return a != b; });
    case Op::Lt: return lift<T>([](T a, T b) { return a < b; });
    case Op::Le: return lift<T>([](T a, T b) { return a <= b; });
    default: return nullptr;
  }
}

template <class T, bool Floor, bool Quotient>
void divide(Register* file, const Operands& o) {
  const Register* a = file + o.a.index;
  const Register* b = file + o.b.index;
  Mask undefined = undefined_in<T>(a) | undefined_in<T>(b);
  for (int i = 0; i < kLanes; ++i) undefined |= get<T>(b, i) == 0 ? kLaneBits[i] : 0;
  fill(file + o.out.index, undefined, [=](int i) -> T {
    const T x = get<T>(a, i);
    const T y = get<T>(b, i);
    if (y == 0) return 0;
    bool adjust = false;
    if constexpr (std::is_signed_v<T>) {
      if (y == -1) return Quotient ? -static_cast<std::make_unsigned_t<T>>(x) : 0;
      adjust = Floor && x % y != 0 && (x < 0) != (y < 0);
    }
    return Quotient ? x / y - (adjust ? 1 : 0) : x % y + (adjust ? y : 0);
  });
}

template <class T>
LaneOp integer_arithmetic(Op op) {
  using U = std::make_unsigned_t<T>;
  constexpr U kBits = 8 * sizeof(T);
  switch (op) {
    case Op::Add: return lift<U>([](U a, U b) { return a + b; });
    case Op::Sub: return lift<U>([](U a, U b) { return a - b; });
    case Op::Mul: return lift<U>([](U a, U b) { return a * b; });
    case Op::FloorDiv: return divide<T, true, true>;
    case Op::FloorMod: return divide<T, true, false>;
    case Op::TruncDiv: return divide<T, false, true>;
    case Op::TruncMod: return divide<T, false, false>;
    case Op::Min: return lift<T>([](T a, T b) { return a < b ? a : b; });
    case Op::Max: return lift<T>([](T a, T b) { return a < b ? b : a; });
    case Op::And: return lift<U>([](U a, U b) { return a & b; });
    case Op::Or: return lift<U>([](U a, U b) { return a | b; });
    case Op::Xor: return lift<U>([](U a, U b) { return a ^ b; });
    // PTX clamps the distance of a shift to the width.
    case Op::Shl: return lift<U>([](U a, U b) { return b < kBits ? a << b : 0; });
    case Op::Shr:
      return lift<T>(
          [](T a, T b) { return static_cast<U>(b) < kBits ? a >> b : a >> (kBits - 1) >> 1; });
    case Op::Not: return lift<U>([](U a) { return ~a; });
    case Op::Neg: return lift<U>([](U a) { return -a; });
    case Op::Abs:
      return lift<T>([](T a) { return a > 0 ? static_cast<U>(a) : -static_cast<U>(a); });
    case Op::Popcount: return lift<U>([](U a) { return static_cast<U>(std::popcount(a)); });
    case Op::DotU8I8:
      return lift<U>([](U sum, U a, U b) {
        for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * static_cast<int8_t>(b >> i);
        return sum;
      });
    case Op::PermuteBytes:
      return lift<U>([](U low, U high, U selector) {
        const uint64_t all = uint64_t{high} << 32 | low;
        U result = 0;
        for (int i = 0; i < 4; ++i) result |= (all >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
        return result;
      });
    default: return comparison<T>(op);
  }
}

/// The GPU's arithmetic has one `f32` NaN.
float settle(float x) { return x == x ? x : std::bit_cast<float>(0x7FFFFFFF); }
double settle(double x) { return x; }

/// Computed in double, and rounded once.
template <class T>
T rounded(double x) {
  return settle(static_cast<T>(x));
}

/// A NaN is ignored, and -0 is less than +0.
template <class T>
T extreme(bool least, T a, T b) {
  if (a != a || b != b) return settle(a != a ? b : a);
  return (a < b || (a == b && std::signbit(a))) == least ? a : b;
}

template <class T>
LaneOp float_arithmetic(Op op) {
  switch (op) {
    case Op::Add: return lift<T>([](T a, T b) { return settle(a + b); });
    case Op::Sub: return lift<T>([](T a, T b) { return settle(a - b); });
    case Op::Mul: return lift<T>([](T a, T b) { return settle(a * b); });
    case Op::Div: return lift<T>([](T a, T b) { return settle(a / b); });
    case Op::Fma: return lift<T>([](T a, T b, T c) { return settle(std::fma(a, b, c)); });
    case Op::Min: return lift<T>([](T a, T b) { return extreme(true, a, b); });
    case Op::Max: return lift<T>([](T a, T b) { return extreme(false, a, b); });
    case Op::Neg: return lift<T>([](T a) { return -a; });
    case Op::Abs: return lift<T>([](T a) { return std::abs(a); });
    case Op::CopySign: return lift<T>([](T a, T b) { return std::copysign(a, b); });
    case Op::Floor: return lift<T>([](T a) { return settle(std::floor(a)); });
    case Op::Ceil: return lift<T>([](T a) { return settle(std::ceil(a)); });
    case Op::Trunc: return lift<T>([](T a) { return settle(std::trunc(a)); });
    case Op::Round: return lift<T>([](T a) { return settle(std::nearbyint(a)); });
    case Op::Sqrt: return lift<T>([](T a) { return settle(std::sqrt(a)); });
    case Op::Rsqrt: return lift<T>([](T a) { return rounded<T>(1 / std::sqrt(double{a})); });
    case Op::Exp: return lift<T>([](T a) { return rounded<T>(std::exp(double{a})); });
    case Op::Exp2: return lift<T>([](T a) { return rounded<T>(std::exp2(double{a})); });
    case Op::Log: return lift<T>([](T a) { return rounded<T>(std::log(double{a})); });
    case Op::Log2: return lift<T>([](T a) { return rounded<T>(std::log2(double{a})); });
    case Op::Log1p: return lift<T>([](T a) { return rounded<T>(std::log1p(double{a})); });
    case Op::Tanh: return lift<T>([](T a) { return rounded<T>(std::tanh(double{a})); });
    case Op::Sin: return lift<T>([](T a) { return rounded<T>(std::sin(double{a})); });
    case Op::Cos: return lift<T>([](T a) { return rounded<T>(std::cos(double{a})); });
    case Op::Erf: return lift<T>([](T a) { return rounded<T>(std::erf(double{a})); });
    case Op::Pow:
      return lift<T>([](T a, T b) { return rounded<T>(std::pow(double{a}, double{b})); });
    default: return comparison<T>(op);
  }
}

float flush(double wide) {
  const auto x = rounded<float>(wide);
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

/// The hardware's approximations are not published. These are the values that they approach.
LaneOp fast_arithmetic(Op op) {
  switch (op) {
    case Op::FastExp2: return lift<float>([](float a) { return flush(std::exp2(double{a})); });
    case Op::FastLog2:
      return lift<float>([](float a) { return flush(std::log2(double{flush(a)})); });
    case Op::FastRcp: return lift<float>([](float a) { return flush(1.0 / flush(a)); });
    case Op::FastRsqrt:
      return lift<float>([](float a) { return flush(1 / std::sqrt(double{flush(a)})); });
    case Op::FastSqrt: return lift<float>([](float a) { return flush(std::sqrt(flush(a))); });
    default: return float_arithmetic<float>(op);
  }
}

/// Calls `use` with a zero of the C++ type that computes for `type`.
template <class Use>
LaneOp with_native(Type type, Use use) {
  if (type.is_float()) return type.bits == 64 ? use(0.0) : use(0.0F);
  if (type.is_signed_integer()) return type.bits == 64 ? use(int64_t{}) : use(int32_t{});
  return type.bits == 64 ? use(uint64_t{}) : use(uint32_t{});
}

bool is_narrow_float(Type type) { return type.is_float() && type.bits < 32; }

template <class To, class From>
To convert(From x) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (x != x) return 0;
    if (x <= static_cast<From>(Limits::min())) return Limits::min();
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(x);
}

void widen(Register* file, const Operands& o) {
  const Register& a = file[o.a.index];
  fill(file + o.out.index, a.any_undefined(),
       [&](int i) { return rounded<float>(decode(o.a.type, a.lanes[i])); });
}

template <class From>
void narrow(Register* file, const Operands& o) {
  const Register* a = file + o.a.index;
  fill(file + o.out.index, undefined_in<From>(a), [&](int i) {
    return static_cast<uint32_t>(encode(o.out.type, static_cast<double>(get<From>(a, i))));
  });
}

}  // namespace

LaneOp arithmetic(Op op, Type type) {
  if (type.lanes != 1 || is_narrow_float(type)) return nullptr;
  if (type.is_bool() && op == Op::Not) return lift<uint32_t>([](uint32_t a) { return a ^ 1; });
  if (type.is_float()) return type.bits == 64 ? float_arithmetic<double>(op) : fast_arithmetic(op);
  if (type.bits == 64) {
    return type == i64 ? integer_arithmetic<int64_t>(op) : integer_arithmetic<uint64_t>(op);
  }
  return type.is_signed_integer() ? integer_arithmetic<int32_t>(op)
                                  : integer_arithmetic<uint32_t>(op);
}

LaneOp conversion(Type from, Type to) {
  if (from.lanes != 1 || to.lanes != 1) return nullptr;
  if (is_narrow_float(from)) {
    if (to != f32) return nullptr;
    if (from == bf16) return lift<uint32_t>([](uint32_t a) { return a << 16; });
    if (from == f16) return lift<uint32_t>([](uint32_t a) { return settle(f16_to_float(a)); });
    return widen;
  }
  if (from == f32 && to == bf16) return lift<float>([](float a) { return float_to_bf16(a); });
  if (from == f32 && to == f16) return lift<float>([](float a) { return float_to_f16(a); });
  return with_native(from, [&]<class From>(From) -> LaneOp {
    if (is_narrow_float(to)) return narrow<From>;
    if (to.is_bool()) return lift<From>([](From a) { return a != 0; });
    return with_native(
        to, []<class To>(To) { return lift<From>([](From a) { return convert<To>(a); }); });
  });
}

void wrap(Register* file, const Operands& o) {
  const Register a = file[o.a.index];
  Register& out = file[o.out.index];
  const int spare = 32 - o.out.type.total_bits();
  if (o.out.type.is_signed_integer() && o.out.type.lanes == 1) {
    for (int i = 0; i < kLanes; ++i)
      out.lanes[i] = static_cast<int32_t>(a.lanes[i] << spare) >> spare;
  } else if (o.out.type == boolean) {
    for (int i = 0; i < kLanes; ++i) out.lanes[i] = (a.lanes[i] & 0xFF) != 0 ? 1 : 0;
  } else {
    for (int i = 0; i < kLanes; ++i) out.lanes[i] = a.lanes[i] << spare >> spare;
  }
  out.undefined = a.undefined;
}

void choose(Register* file, const Operands& o) {
  const Register condition = file[o.a.index];
  const Mask taken = truth(condition);
  for (int word = 0; word < o.out.words(); ++word) {
    const Register& yes = file[o.b.index + word];
    const Register& no = file[o.c.index + word];
    Register out;
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t pick = condition.lanes[i] != 0 ? ~0U : 0;
      out.lanes[i] = (yes.lanes[i] & pick) | (no.lanes[i] & ~pick);
    }
    for (int byte = 0; byte < 4; ++byte) {
      out.undefined[byte] =
          condition.any_undefined() | (yes.undefined[byte] & taken) | (no.undefined[byte] & ~taken);
    }
    file[o.out.index + word] = out;
  }
}

void inherit_origin(Register* file, const Operands& o) {
  for (const Value operand : {o.c, o.b, o.a}) {
    if (file[operand.index].any_undefined() == 0) continue;
    for (int word = 0; word < o.out.words(); ++word)
      file[o.out.index + word].origin = file[operand.index].origin;
  }
}

void copy_bits(Register* to, int64_t to_bit, const Register* from, int64_t from_bit, int bits,
               Mask lanes) {
  to += to_bit / 32;
  from += from_bit / 32;
  if (bits >= 32 && lanes == kAllLanes) {
    std::memmove(to, from, sizeof(Register) * (bits / 32));
    return;
  }
  const int up = static_cast<int>(to_bit % 32);
  const int down = static_cast<int>(from_bit % 32);
  const int run = std::min(bits, 32);
  const uint32_t field = ~0U >> (32 - run) << up;
  for (int done = 0; done < bits; done += 32, ++to, ++from) {
    const Register source = *from;
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t changed = (lanes & kLaneBits[i]) != 0 ? field : 0;
      to->lanes[i] = (to->lanes[i] & ~changed) | (source.lanes[i] >> down << up & changed);
    }
    for (int byte = 0; 8 * byte < run; ++byte) {
      Mask& undefined = to->undefined[up / 8 + byte];
      // Half a byte can make its byte defined, but cannot spoil the other half.
      const Mask incoming = source.undefined[down / 8 + byte] & (run < 8 ? undefined : kAllLanes);
      undefined = (undefined & ~lanes) | (incoming & lanes);
      if ((incoming & lanes) != 0) to->origin = source.origin;
    }
  }
}

Mask truth(const Register& r) {
  Mask mask = 0;
  for (int i = 0; i < kLanes; ++i) mask |= r.lanes[i] != 0 ? kLaneBits[i] : 0;
  return mask;
}

Register broadcast(uint32_t word) {
  Register r{};
  r.lanes.fill(word);
  return r;
}

}  // namespace tilewright::sim
