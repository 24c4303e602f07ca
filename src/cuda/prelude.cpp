#include "cuda/prelude.h"

#include <algorithm>
#include <array>

#include "support/check.h"

namespace tilewright {
namespace {

struct Definition {
  std::string_view name;
  std::string_view text;
  std::string_view needs;
  int from_sm = 0;  ///< Of several with one name, the first that the GPU has is taken.
};

constexpr auto kDefinitions = std::to_array<Definition>({
    {"TensorMap", "struct alignas(64) TensorMap { u64 opaque[16]; };"},
    {"floor_div", R"(template <class T> DEVICE T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
})"},
    {"floor_mod", R"(template <class T> DEVICE T floor_mod(T a, T b) {
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
})"},
    // NVVM stores a vector word by word if it derives other addresses from that one.
    {"opaque", R"(template <class T> DEVICE T* opaque(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
})"},
    {"get", R"(template <int BITS> DEVICE u32 get(const u32* words, int i) {
  return words[u32(i) / (32 / BITS)] >> u32(i) % (32 / BITS) * BITS & ((1u << BITS) - 1);
})"},
    {"put", R"(template <int BITS> DEVICE void put(u32* words, int i, u32 value) {
  const u32 shift = u32(i) % (32 / BITS) * BITS, mask = ((1u << BITS) - 1) << shift;
  u32& word = words[u32(i) / (32 / BITS)];
  word = (word & ~mask) | (value << shift & mask);
})"},
    {"get_wide", R"(DEVICE u64 get_wide(const u32* words, int i) {
  return u64(words[2 * i + 1]) << 32 | words[2 * i];
})"},
    {"put_wide", R"(DEVICE void put_wide(u32* words, int i, u64 value) {
  words[2 * i] = u32(value), words[2 * i + 1] = u32(value >> 32);
})"},
    {"load_nibble", R"(DEVICE u32 load_nibble(const void* bytes, i64 i) {
  return static_cast<const u8*>(bytes)[i >> 1] >> (i & 1) * 4 & 15;
})"},
    {"store_nibble", R"(DEVICE void store_nibble(void* bytes, i64 i, u32 value) {
  u8* byte = static_cast<u8*>(bytes) + (i >> 1);
  const u32 skew = u64(byte) & 3, shift = skew * 8 + (i & 1) * 4;
  atomicAnd((u32*)(byte - skew), ~(15u << shift));
  atomicOr((u32*)(byte - skew), (value & 15) << shift);
})"},
    {"round_to_odd", R"(DEVICE float round_to_odd(double x) {
  const float cut = __double2float_rz(x);
  return cut == x ? cut : __uint_as_float(__float_as_uint(cut) | 1);
})"},
    {"int_to_odd", R"(DEVICE float int_to_odd(int x) {
  const float cut = __int2float_rz(x);
  return __float2int_rz(cut) == x ? cut : __uint_as_float(__float_as_uint(cut) | 1);
})"},
    // Adding a large power of two rounds the value, and leaves it in the sum's low bits. Those of
    // the addend hold the code's exponent.
    {"narrow", R"(template <int SIGN, int FRACTION, int BIAS, u32 MOST> DEVICE u8 narrow(float x) {
  const u32 cut = 23 - FRACTION;
  const bool is_nan = MOST != (1u << SIGN) - 1 && x != x;
  const float most = __uint_as_float((MOST << cut) + ((127u - BIAS) << 23));
  x = fminf(x, most);
  const float size = fminf(fabsf(x), most);
  const u32 exponent = __float_as_uint(fmaxf(size, __uint_as_float((128u - BIAS) << 23))) >> 23;
  const u32 addend = exponent * ((1u << 23) + (1u << FRACTION)) + (cut << 23) - ((128u - BIAS) << FRACTION);
  const u32 code = __float_as_uint(size + __uint_as_float(addend)) % (1u << SIGN);
  return is_nan ? (1u << SIGN) - 1 : code | (__float_as_uint(x) >> (31 - SIGN) & 1u << SIGN);
})"},
    {"from_float16", R"(DEVICE float from_float16(u16 x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
})"},
    {"from_bfloat16",
     "DEVICE float from_bfloat16(u16 x) { return __uint_as_float(u32(x) << 16); }"},
    {"from_float8_e4m3fn", R"(DEVICE float from_float8_e4m3fn(u8 x) {
  u32 y; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"(u16(x))); return from_float16(y);
})",
     "from_float16", 89},
    {"from_float8_e4m3fn", R"(DEVICE float from_float8_e4m3fn(u8 x) {
  return from_float16((x & 127) == 127 ? 0x7fff : (x & 128) << 8 | (x & 127) << 7) * 256.0f;
})",
     "from_float16"},
    // Neighbours share one conversion.
    {"get_e4m3", R"(DEVICE float get_e4m3(const u32* words, int i) {
  const u16 pair = words[u32(i) / 4] >> (i & 2) * 8;
  u32 y; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"(pair)); return from_float16(y >> (i & 1) * 16);
})",
     "from_float16", 89},
    {"get_e4m3", R"(DEVICE float get_e4m3(const u32* words, int i) {
  return from_float8_e4m3fn(words[u32(i) / 4] >> (i & 3) * 8);
})",
     "from_float8_e4m3fn"},
    {"from_float8_e5m2", "DEVICE float from_float8_e5m2(u8 x) { return from_float16(x << 8); }",
     "from_float16"},
    {"from_float8_e8m0fnu", R"(DEVICE float from_float8_e8m0fnu(u8 x) {
  return __uint_as_float(x == 0 ? 0x400000 : x == 255 ? 0x7fffffff : u32(x) << 23);
})"},
    {"from_float4_e2m1fn", R"(DEVICE float from_float4_e2m1fn(u8 x) {
  return __uint_as_float(int(u32(x) << 28) >> 6 & 0x81c00000) * __uint_as_float(253u << 23);
})"},
    // Not `cvt.rn.f16.f32`: asked for the low byte of its result, ptxas 13.0 converts the number.
    {"to_float16", "DEVICE u16 to_float16(float x) { return to_float16x2(x, 0); }", "to_float16x2"},
    {"to_bfloat16", "DEVICE u16 to_bfloat16(float x) { return to_bfloat16x2(x, 0); }",
     "to_bfloat16x2"},
    {"to_float16x2", R"(DEVICE u32 to_float16x2(float low, float high) {
  u32 y; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y;
})"},
    {"to_bfloat16x2", R"(DEVICE u32 to_bfloat16x2(float low, float high) {
  u32 y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y;
})"},
    {"to_float8_e4m3fnx2", R"(DEVICE u16 to_float8_e4m3fnx2(float low, float high) {
  u16 y; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low)); return y;
})"},
    {"to_float8_e5m2x2", R"(DEVICE u16 to_float8_e5m2x2(float low, float high) {
  u16 y; asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low)); return y;
})"},
    {"to_float8_e4m3fn", "DEVICE u8 to_float8_e4m3fn(float x) { return to_float8_e4m3fnx2(x, 0); }",
     "to_float8_e4m3fnx2", 89},
    {"to_float8_e4m3fn", "DEVICE u8 to_float8_e4m3fn(float x) { return narrow<7, 3, 7, 0x7e>(x); }",
     "narrow"},
    {"to_float8_e5m2", "DEVICE u8 to_float8_e5m2(float x) { return to_float8_e5m2x2(x, 0); }",
     "to_float8_e5m2x2", 89},
    {"to_float8_e5m2", "DEVICE u8 to_float8_e5m2(float x) { return narrow<7, 2, 15, 0x7b>(x); }",
     "narrow"},
    {"to_float4_e2m1fn", "DEVICE u8 to_float4_e2m1fn(float x) { return narrow<3, 1, 1, 7>(x); }",
     "narrow"},
    // There and back, with no code between.
    {"nearest_e2m1", R"(DEVICE float nearest_e2m1(float x) {
  x = fminf(x, 6.0f);
  const float size = fminf(fabsf(x), 6.0f);
  const float unit = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 1.0f);
  return copysignf(fmaf(unit, -0x1p22f, fmaf(unit, 0x1p22f, size)), x);
})"},
    {"to_float8_e8m0fnu", R"(DEVICE u8 to_float8_e8m0fnu(float x) {
  const u32 size = __float_as_uint(x) & 0x7fffffff;
  if (size < 0x800000) return size >= 0x600000;
  return size > 0x7f800000 ? 255 : min((size + 0x400000) >> 23, 254u);
})"},
    {"fma_float16x2", R"(DEVICE u32 fma_float16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a;
})"},
    {"min_float16x2", R"(DEVICE u32 min_float16x2(u32 a, u32 b) {
  asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a;
})"},
    {"max_float16x2", R"(DEVICE u32 max_float16x2(u32 a, u32 b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a;
})"},
    {"fma_bfloat16x2", R"(DEVICE u32 fma_bfloat16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a;
})"},
    {"min_bfloat16x2", R"(DEVICE u32 min_bfloat16x2(u32 a, u32 b) {
  asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a;
})"},
    {"max_bfloat16x2", R"(DEVICE u32 max_bfloat16x2(u32 a, u32 b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a;
})"},
    {"fast_exp2",
     R"(DEVICE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })"},
    {"fast_log2",
     R"(DEVICE float fast_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })"},
    {"dot_bytes", R"(DEVICE int dot_bytes(int sum, u32 a, u32 b) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
})"},
    {"fast_rcp",
     R"(DEVICE float fast_rcp(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })"},
    {"fast_rsqrt",
     R"(DEVICE float fast_rsqrt(float x) { asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })"},
    {"fast_sqrt",
     R"(DEVICE float fast_sqrt(float x) { asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })"},
    {"update", R"(template <class Bits, class F> DEVICE Bits update(Bits* cell, F change) {
  Bits seen = *(volatile Bits*)cell, old;
  do old = seen, seen = atomicCAS(cell, old, change(old)); while (seen != old);
  return old;
})"},
    {"barrier_any", R"(DEVICE bool barrier_any(int id, int threads, bool condition) {
  u32 any = condition;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(any) : "r"(id), "r"(threads) : "memory");
  return any;
})"},
    {"elect", R"(DEVICE bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
})"},
    {"barrier_wait", R"(DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
})",
     "", 90},
    {"barrier_wait", R"(DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
})"},
    {"take", R"(DEVICE void take(u32 semaphore) {
  for (int count = 0; count == 0;)
    asm volatile("ld.acquire.cta.shared.s32 %0, [%1];" : "=r"(count) : "r"(semaphore) : "memory");
  asm volatile("red.relaxed.cta.shared.add.s32 [%0], -1;" :: "r"(semaphore) : "memory");
})"},
    {"barrier_wait_in_cluster", R"(DEVICE void barrier_wait_in_cluster(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
})"},
    {"barrier_test", R"(DEVICE bool barrier_test(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %0; selp.u32 %0, 1, 0, p;}"
               : "+r"(parity) : "r"(barrier) : "memory");
  return parity;
})"},
    {"barrier_test_in_cluster", R"(DEVICE bool barrier_test_in_cluster(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.acquire.cluster.shared.b64 p, [%1], %0; selp.u32 %0, 1, 0, p;}"
               : "+r"(parity) : "r"(barrier) : "memory");
  return parity;
})"},
    {"remote_address", R"(DEVICE u32 remote_address(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank)); return address;
})"},
    {"remote", R"(template <class T> DEVICE T* remote(T* own, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank)); return own;
})"},
    // A null that the compiler knew of would make every access through it undefined.
    {"memory", R"(template <class T> DEVICE T* memory() {
  T* zero; asm("mov.u64 %0, 0;" : "=l"(zero)); __builtin_assume(__isGlobal(zero)); return zero;
})"},
    {"bit_cast", R"(template <class To, class From> DEVICE To bit_cast(From x) {
  To y; memcpy(&y, &x, sizeof y); return y;
})"},
    {"pin", R"(DEVICE void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x) :: "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }
template <int N, class T> DEVICE void pin(T* registers) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
})"},
});

/// The names by which code written for TileLang knows the narrow floats.
struct ForeignType {
  Type type;
  std::string_view ours, cudas, header;
  std::string_view clue;  ///< A part of every name that needs the header.
};

constexpr auto kForeignTypes = std::to_array<ForeignType>({
    {f16, "half_t", "__half", "cuda_fp16.h", "half"},
    {bf16, "bfloat16_t", "__nv_bfloat16", "cuda_bf16.h", "bfloat16"},
    {e4m3, "fp8_e4_t", "__nv_fp8_e4m3", "cuda_fp8.h", "fp8_e"},
    {e5m2, "fp8_e5_t", "__nv_fp8_e5m2", "cuda_fp8.h", "fp8_e"},
});

std::string_view ptx_name(Type type) {
  if (type == f16) return "f16";
  if (type == bf16) return "bf16";
  if (type == tf32) return "tf32";
  if (type == e4m3) return "e4m3";
  if (type == e5m2) return "e5m2";
  if (type == i8) return "s8";
  if (type == u8) return "u8";
  return type == i32 ? "s32" : "f32";
}

/// Numbers the operands of one `asm` statement.
class Operands {
 public:
  /// `{%0, %1}` for the first elements of an array.
  std::string array(std::string_view constraint, std::string_view name, int count) {
    std::string text;
    for (int i = 0; i < count; ++i)
      text += (i == 0 ? "{" : ",") + one(constraint, format("{}[{}]", name, i));
    return text + "}";
  }
  std::string one(std::string_view constraint, std::string_view value) {
    std::string& list = constraint.size() > 1 ? outputs_ : inputs_;
    list += format("{}\"{}\"({})", list.empty() ? "" : ", ", constraint, value);
    return format("%{}", count_++);
  }
  std::string statement(std::string_view instruction) const {
    return format("  asm volatile(\"{}\"\n    : {}\n    : {});", instruction, outputs_, inputs_);
  }

 private:
  std::string outputs_;
  std::string inputs_;
  int count_ = 0;
};

}  // namespace

std::string Prelude::define(const std::string& name, const std::string& text) {
  if (std::ranges::find(names_, name) == names_.end()) {
    names_.push_back(name);
    text_ += text + "\n";
  }
  return "tw::" + name;
}

std::string Prelude::use(std::string_view name) {
  const auto* found = std::ranges::find_if(
      kDefinitions, [&](const Definition& d) { return d.name == name && d.from_sm <= gpu_.sm; });
  if (found == kDefinitions.end()) internal_error(format("no device function `{}`", name));
  if (!found->needs.empty()) use(found->needs);
  return define(std::string(name), std::string(found->text));
}

std::string Prelude::mma(const MatrixForm& form, bool float_accumulator) {
  const std::string_view sum = ptx_name(form.accumulator);
  const std::string name = format("mma_{}_{}_{}{}", sum, ptx_name(form.a), ptx_name(form.b),
                                  float_accumulator ? "" : "_bits");
  Operands operands;
  const std::string d =
      operands.array(float_accumulator ? "+f" : "+r", "d", form.accumulator.bits / 8);
  const std::string a = operands.array("r", "a", 4);
  const std::string b = operands.array("r", "b", 2);
  const std::string instruction =
      format("mma.sync.aligned.m16n8k{}.row.col.{}.{}.{}.{} {}, {}, {}, {};", 256 / form.a.bits,
             sum, ptx_name(form.a), ptx_name(form.b), sum, d, a, b, d);
  return define(
      name, format("template <class T> DEVICE void {}(T* d, const u32* a, const u32* b) {{\n{}\n}}",
                   name, operands.statement(instruction)));
}

std::string Prelude::wgmma(const MatrixForm& form, bool float_accumulator, bool a_in_registers) {
  const bool overwrites = form.fresh;
  const std::string shape = format("m64n{}k{}.{}.{}.{}", form.n, 256 / form.a.bits,
                                   ptx_name(form.accumulator), ptx_name(form.a), ptx_name(form.b));
  std::string name = format(
      "wgmma_{}_{}{}{}{}", shape, a_in_registers ? "r" : (form.a_mn_major ? "m" : "k"),
      form.b_mn_major ? "n" : "k", overwrites ? "_first" : "", float_accumulator ? "" : "_bits");
  std::ranges::replace(name, '.', '_');
  Operands operands;
  const std::string constraint =
      std::string(overwrites ? "=" : "+") + (float_accumulator ? "f" : "r");
  const std::string d = operands.array(constraint, "d", form.n * form.accumulator.bits / 64);
  const std::string a = a_in_registers ? operands.array("r", "a", 4) : operands.one("l", "a");
  const std::string b = operands.one("l", "b");
  std::string flags = form.a.is_integer() ? "" : ", 1, 1";
  if (form.a.bits == 16 && !a_in_registers) flags += form.a_mn_major ? ", 1" : ", 0";
  if (form.a.bits == 16) flags += form.b_mn_major ? ", 1" : ", 0";
  std::string instruction = format("wgmma.mma_async.sync.aligned.{} {}, {}, {}, {}{};", shape, d, a,
                                   b, overwrites ? "0" : "p", flags);
  if (!overwrites)
    instruction = format("{{.reg .pred p; setp.ne.b32 p, {}, 0; {}}}",
                         operands.one("r", "accumulate"), instruction);
  return define(
      name,
      format("template <class T> DEVICE void {}(T* d, {} a, u64 b, int accumulate) {{\n{}\n}}",
             name, a_in_registers ? "const u32*" : "u64", operands.statement(instruction)));
}

std::string Prelude::foreign_type(Type type) {
  for (const ForeignType& known : kForeignTypes) {
    if (known.type != type) continue;
    foreign_types_ += known.ours;
    return format("::{}", known.ours);
  }
  return "";
}

/// CUDA's headers take longer to read than most kernels, so only those that are named come in.
std::string Prelude::foreign_text() const {
  if (foreign_source_.empty() && foreign_types_.empty()) return "";
  std::string text = R"(#include <cstdint>
using uint = unsigned; using uchar = unsigned char; using ushort = unsigned short;
#define TL_DEVICE __device__ __forceinline__
)";
  for (const ForeignType& known : kForeignTypes) {
    if ((foreign_source_ + foreign_types_).find(known.clue) == std::string::npos) continue;
    text += format("#include <{}>\nusing {} = {};\n", known.header, known.ours, known.cudas);
  }
  return text + foreign_source_ + "\n";
}

std::string Prelude::text() const {
  return foreign_text() +
         format(
             R"(using i8 = signed char; using u8 = unsigned char; using i16 = short; using u16 = unsigned short;
using u32 = unsigned; using i64 = long long; using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__

namespace tw {{
{}}}  // namespace tw
)",
             text_);
}

}  // namespace tilewright
