#include "cpu/primitives.h"

namespace tilewright::cpu {
namespace {

using enum Primitive::Shape;
constexpr Cpu::Variant kAll = Cpu::Scalar;
constexpr Cpu::Variant kAvx2 = Cpu::Avx2;

constexpr std::string_view kDot = "@$(@$ sum, u32$ a, u32$ b)";
constexpr std::string_view kOfTwo = "u32$(u32$ a, u32$ b)";
constexpr std::string_view kLookUp = "u32$(u32$ x, u32 a, u32 b, u32 c, u32 d)";

// clang-format off
constexpr Primitive kPrimitives[] = {
    {"dotbf16", "", Register, Cpu::Avx512Bf16, kDot,
     "__asm__(\"vdpbf16ps %2, %1, %0\" : \"+v\"(sum) : \"v\"(a), \"v\"(b)); return sum;"},
    {"doti16", "", Register, Cpu::Avx512Vnni, kDot,
     "__asm__(\"vpdpwssd %2, %1, %0\" : \"+v\"(sum) : \"v\"(a), \"v\"(b)); return sum;"},
    {"doti16", "", Register, kAvx2, kDot,
     "i32$ r; __asm__(\"vpmaddwd %2, %1, %0\" : \"=v\"(r) : \"v\"(a), \"v\"(b)); return sum + r;"},
    {"dotu8i8", "", Register, Cpu::Avx512Vnni, kDot,
     "__asm__(\"vpdpbusd %2, %1, %0\" : \"+v\"(sum) : \"v\"(a), \"v\"(b)); return sum;"},
    {"dotreloaded", "", Register, Cpu::Avx512Vnni, "@$(@$ sum, u32$ a, const void* p, i64 at)",
     "__asm__(\"vpdpbusd %2%{1to#%}, %1, %0\" : \"+v\"(sum) : \"v\"(a), \"m\"(((const u32*)p)[at])); return sum;"},
    {"doti8", "", Register, Cpu::NeonDot, kDot,
     "__asm__(\"sdot %0.4s, %1.16b, %2.16b\" : \"+w\"(sum) : \"w\"(a), \"w\"(b)); return sum;"},
    {"dotu8i8", "", Any, kAll, kDot,
     "u32$ total = (u32$)sum;\n"
     "for (int i = 0; i < 32; i += 8) total += (a >> i & 255) * (u32$)((i32$)(b << (24 - i)) >> 24);\n"
     "return (i32$)total;"},
    {"doti16", "", Register, Cpu::Wasm, kDot,
     "typedef short Halves __attribute__((vector_size(16)));\n"
     "return sum + __builtin_wasm_dot_s_i32x4_i16x8((Halves)a, (Halves)b);"},
    {"doti16", "", Register, Cpu::Neon, kDot,
     "return sum + ((i32$)(a << 16) >> 16) * ((i32$)(b << 16) >> 16) + ((i32$)a >> 16) * ((i32$)b >> 16);"},

    {"reload", "", Register, kAvx2, "@$(const void* p, i64 at)",
     "@$ r; __asm__ volatile(\"vpbroadcastd %1, %0\" : \"=v\"(r) : \"m\"(((const @*)p)[at])); return r;"},
    {"dotpairs", "", Register, kAvx2, kOfTwo,
     "__asm__(\"vpmaddubsw %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    // The odd byte of `a` stays in the first product, and the second takes it out again.
    {"dotpairs", "", Vector, kAll, kOfTwo,
     "typedef short Halves __attribute__((vector_size(4 * #)));\n"
     "typedef u16 Bits __attribute__((vector_size(4 * #)));\n"
     "Bits even = (Bits)((Halves)((Bits)b << 8) >> 8), odd = (Bits)((Halves)b >> 8);\n"
     "return (u32$)((Bits)a * even + ((Bits)a >> 8) * (odd - (even << 8)));"},
    // Left to the C compiler, a chain of these is reordered, and its terms spill.
    {"addhalves", "", Register, kAvx2, kOfTwo,
     "__asm__(\"vpaddw %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"addhalves", "", Vector, kAll, kOfTwo,
     "typedef u16 Bits __attribute__((vector_size(4 * #)));\n"
     "return (u32$)((Bits)a + (Bits)b);"},

    {"lookup", "u32x16", Register, Cpu::Avx512, kLookUp,
     "u32$ table = {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d};\n"
     "__asm__(\"vpshufb %2, %1, %0\" : \"=v\"(x) : \"v\"(table), \"v\"(x)); return x;"},
    {"lookup", "u32x8", Register, kAvx2, kLookUp,
     "u32$ table = {a, b, c, d, a, b, c, d};\n"
     "__asm__(\"vpshufb %2, %1, %0\" : \"=v\"(x) : \"v\"(table), \"v\"(x)); return x;"},
    {"lookup", "", Register, Cpu::Neon, kLookUp,
     "u32$ table = {a, b, c, d};\n"
     "__asm__(\"tbl %0.16b, {%1.16b}, %2.16b\" : \"=w\"(x) : \"w\"(table), \"w\"(x)); return x;"},
    {"lookup", "", Register, Cpu::Wasm, kLookUp,
     "typedef signed char Bytes __attribute__((vector_size(16)));\n"
     "return (u32$)__builtin_wasm_swizzle_i8x16((Bytes)(u32$){a, b, c, d}, (Bytes)x);"},
    {"lookup", "", Any, kAll, kLookUp,
     "u32 table[] = {a, b, c, d};\n"
     "u8 bytes[sizeof x];\n"
     "__builtin_memcpy(bytes, &x, sizeof x);\n"
     "for (u32 i = 0; i < sizeof x; ++i) bytes[i] = table[bytes[i] / 4] >> bytes[i] % 4 * 8;\n"
     "__builtin_memcpy(&x, bytes, sizeof x);\n"
     "return x;"},
};
// clang-format on

}  // namespace

std::span<const Primitive> dot_primitives() { return kPrimitives; }

}  // namespace tilewright::cpu
