// SIMD128 through clang's builtins. There is no C library, so nothing here may need one.
#include "cpu/primitives.h"

namespace tilewright::cpu {
namespace {

using enum Primitive::Shape;
constexpr Cpu::Variant kWasm = Cpu::Wasm;

constexpr std::string_view kOfOne = "@$(@$ x)";
constexpr std::string_view kOfTwo = "@$(@$ a, @$ b)";
constexpr std::string_view kLoad = "u32$(const void* p, i64 at)";

// clang-format off
constexpr Primitive kPrimitives[] = {
    // There is no fused form, and one in software would take ten times as long.
    {"fma", "", Any, kWasm, "@$(@$ a, @$ b, @$ c)", "return a * b + c;"},
    {"sqrt", "f32x4 f64x2", Register, kWasm, kOfOne, "return __builtin_wasm_sqrt_@$(x);"},
    {"floor", "f32x4 f64x2", Register, kWasm, kOfOne, "return __builtin_wasm_floor_@$(x);"},
    {"round", "f32x4 f64x2", Register, kWasm, kOfOne, "return __builtin_wasm_nearest_@$(x);"},
    {"lesser", "f32x4", Register, kWasm, kOfTwo, "return __builtin_wasm_pmin_f32x4(b, a);"},
    {"greater", "f32x4", Register, kWasm, kOfTwo, "return __builtin_wasm_pmax_f32x4(b, a);"},
    {"min", "i32x4", Register, kWasm, kOfTwo, "return __builtin_wasm_min_s_i32x4(a, b);"},
    {"max", "i32x4", Register, kWasm, kOfTwo, "return __builtin_wasm_max_s_i32x4(a, b);"},
    {"select", "f32x4 i32x4 u32x4", Register, kWasm, "@$(i32$ mask, @$ a, @$ b)",
     "return (@$)__builtin_wasm_bitselect((i32$)a, (i32$)b, mask);"},
    {"any", "i32x4", Register, kWasm, "i32(i32$ mask)",
     "typedef i8 Bytes __attribute__((vector_size(16)));\n"
     "return __builtin_wasm_any_true_v128((Bytes)mask);"},
    {"saturate", "i32x4", Register, kWasm, "i32$(f32$ x)",
     "return __builtin_wasm_trunc_saturate_s_i32x4_f32x4(x);"},

    // The largest exponent becomes that of an infinity, which the product leaves as it is. No
    // operand is subnormal, which would be slow on the processor beneath.
    {"decode", "f16", Any, kWasm, "f32$(u32$ x)",
     "u32$ rest = x & 0x7FFF;\n"
     "f32$ normal = tw_as_f32$((rest << 13) + (224u << 23)) * 0x1p-112f;\n"
     "f32$ tiny = tw_as_f32$(rest | 126 << 23) - 0.5f;\n"
     "return tw_as_f32$(tw_bits_f32$(tw_select_f32$((i32$)rest < 0x400, tiny, normal)) | x >> 15 << 31);"},
    {"load", "u8x4", Register, kWasm, kLoad,
     "typedef u8 Bytes __attribute__((vector_size(16)));\n"
     "u32 bits;\n"
     "__builtin_memcpy(&bits, (const u8*)p + at, 4);\n"
     "u32$ word = {bits, 0, 0, 0};\n"
     "return (u32$)SHUFFLE(, (Bytes)word, (Bytes)word, 0, 4, 4, 4, 1, 4, 4, 4, 2, 4, 4, 4, 3, 4, 4, 4);"},
    // If clang saw through this, it would work on the halves first, and then shuffle.
    {"load", "u16x4", Register, kWasm, kLoad,
     "u32$ r = __builtin_convertvector(VECTOR_AT(u16, u16$), u32$);\n"
     "__asm__(\"\" : \"+r\"(r));\n"
     "return r;"},
    {"pack", "u8x4", Register, kWasm, "u8$(u32$ x)",
     "typedef u8 Bytes __attribute__((vector_size(16)));\n"
     "return (u8$)((u32$)SHUFFLE(, (Bytes)x, (Bytes)x, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12))[0];"},
    {"pack", "u16x4", Register, kWasm, "u16$(u32$ x)",
     "typedef u16 Halves __attribute__((vector_size(16)));\n"
     "typedef u64 Pair __attribute__((vector_size(16)));\n"
     "return (u16$)((Pair)SHUFFLE(, (Halves)x, (Halves)x, 0, 2, 4, 6, 0, 2, 4, 6))[0];"},

    // V8 puts off arithmetic until a store needs it, and meanwhile spills all that it has loaded.
    {"addhalves", "u32x4", Register, kWasm, kOfTwo,
     "typedef u16 Halves __attribute__((vector_size(16)));\n"
     "u32$ sum = (u32$)((Halves)a + (Halves)b);\n"
     "volatile u32$ needed = sum;\n"
     "return sum;"},

    {"prefetch", "", Scalar, kWasm, "void(@ address)", ""},
    {"prefetchnear", "", Scalar, kWasm, "void(@ address)", ""},
};
// clang-format on

}  // namespace

std::span<const Primitive> wasm_primitives() { return kPrimitives; }

}  // namespace tilewright::cpu
