// Instructions are written as `asm`, which gcc and clang spell alike. Their headers of intrinsics
// would take longer to read than a kernel takes to compile.
#include "cpu/primitives.h"

namespace tilewright::cpu {
namespace {

using enum Primitive::Shape;
constexpr Cpu::Variant kAll = Cpu::Scalar;
constexpr Cpu::Variant kAvx2 = Cpu::Avx2;
constexpr Cpu::Variant kAvx512 = Cpu::Avx512;
constexpr Cpu::Variant kNeon = Cpu::Neon;

constexpr std::string_view kUnary = "@$(@$ x)";
constexpr std::string_view kBinary = "@$(@$ a, @$ b)";
constexpr std::string_view kTernary = "@$(@$ a, @$ b, @$ c)";
constexpr std::string_view kDecode = "f32$(u32$ x)";
constexpr std::string_view kEncode = "u32$(f32$ x)";
constexpr std::string_view kEncodeTwo = "u32$(f32$ a, f32$ b)";
constexpr std::string_view kEncodeFour = "u32$(f32$ a, f32$ b, f32$ c, f32$ d)";
constexpr std::string_view kJoinTwo = "u32$(u32$ a, u32$ b)";
constexpr std::string_view kUnlessNan = "u32$(f32$ x, u32$ code, u32 other)";
constexpr std::string_view kIntegers = "i32 u32 i64 u64";

constexpr std::string_view kPack = "@$(~$ x)";
constexpr std::string_view kLoad = "~$(const void* p, i64 at)";
constexpr std::string_view kLoadDecoded = "f32$(const void* p, i64 at)";
constexpr std::string_view kMaskedLoad = "~$(const void* p, i64 at, i32$ mask)";
constexpr std::string_view kStore = "void(void* p, i64 at, ~$ x)";
constexpr std::string_view kMaskedStore = "void(void* p, i64 at, i32$ mask, ~$ x)";

// clang-format off
constexpr Primitive kPrimitives[] = {
    // Lanes and masks.
    {"splat", "", Any, kAll, "@$(@ x)", "return (@$){`};"},
    {"mask", "f64 i64 u64", Vector, kAll, "i32$(i64$ x)", "return __builtin_convertvector(x, i32$);"},
    {"mask", "", Any, kAll, "i32$(i32$ x)", "return x;"},
    {"select", "", Scalar, kAll, "@(i32 mask, @ a, @ b)", "return mask ? a : b;"},
    {"select", "f64 i64 u64", Vector, kAll, "@$(i32$ mask, @$ a, @$ b)",
     "i64$ m = __builtin_convertvector(mask, i64$);\n"
     "return (@$)(((i64$)a & m) | ((i64$)b & (m ^ -1)));"},
    {"select", "f32x8 i32x8 u32x8", Vector, kAvx2, "@$(i32$ mask, @$ a, @$ b)",
     "__asm__(\"vblendvps %3, %2, %1, %0\" : \"=x\"(a) : \"x\"(b), \"x\"(a), \"x\"(mask)); return a;"},
    {"select", "", Vector, kAll, "@$(i32$ mask, @$ a, @$ b)",
     "return (@$)(((i32$)a & mask) | ((i32$)b & (mask ^ -1)));"},
    {"bitset", "", Register, kAvx512, "u16(i32$ mask)",
     "u16 r; __asm__(\"vpmovd2m %1, %0\" : \"=k\"(r) : \"v\"(mask)); return r;"},
    {"bitset", "", Register, kAvx2, "u32(i32$ mask)",
     "u32 r; __asm__(\"vmovmskps %1, %0\" : \"=r\"(r) : \"x\"(mask)); return r;"},
    {"any", "", Register, kAvx2, "i32(i32$ mask)", "return tw_bitset_i32$(mask) != 0;"},
    {"any", "", Vector, kAll, "i32(i32$ mask)",
     "i32 r = 0; for (int i = 0; i < #; ++i) r |= mask[i]; return r != 0;"},

    // Bits.
    {"bits", "f32", Scalar, kAll, "u32(f32 x)", "u32 r; __builtin_memcpy(&r, &x, 4); return r;"},
    {"bits", "f64", Scalar, kAll, "u64(f64 x)", "u64 r; __builtin_memcpy(&r, &x, 8); return r;"},
    {"bits", "f32", Vector, kAll, "u32$(f32$ x)", "return (u32$)x;"},
    {"bits", "f64", Vector, kAll, "u64$(f64$ x)", "return (u64$)x;"},
    {"as", "f32", Scalar, kAll, "f32(u32 x)", "f32 r; __builtin_memcpy(&r, &x, 4); return r;"},
    {"as", "f64", Scalar, kAll, "f64(u64 x)", "f64 r; __builtin_memcpy(&r, &x, 8); return r;"},
    {"as", "f32", Vector, kAll, "f32$(u32$ x)", "return (f32$)x;"},
    {"as", "f64", Vector, kAll, "f64$(u64$ x)", "return (f64$)x;"},

    // Each bit of `b` or of `c`, as that of `a` is set or not.
    {"merge", "", Register, kAvx512, kTernary,
     "__asm__(\"vpternlogd $$0xE4, %2, %1, %0\" : \"+v\"(b) : \"v\"(c), \"v\"(a)); return b;"},
    {"merge", "", Any, kAll, kTernary, "return (a & b) | ((a ^ -1) & c);"},

    // Integers. Nothing traps, and as on a GPU, a shift by the width or more leaves nothing.
    {"min", "i32", Register, kAvx2, kBinary,
     "__asm__(\"vpminsd %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"max", "i32", Register, kAvx2, kBinary,
     "__asm__(\"vpmaxsd %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"min", kIntegers, Any, kAll, kBinary, "return tw_select_@$(tw_mask_@$(a < b), a, b);"},
    {"max", kIntegers, Any, kAll, kBinary, "return tw_select_@$(tw_mask_@$(a < b), b, a);"},
    {"abs", kIntegers, Any, kAll, kUnary, "return tw_max_@$(x, -x);"},
    {"popcount", "", Scalar, kAll, kUnary,
     "return sizeof x == 8 ? __builtin_popcountll(x) : __builtin_popcount(x);"},
    {"shl", "", Any, kAll, kBinary,
     "@ last = 8 * sizeof last - 1;\n"
     "return tw_select_@$(tw_mask_@$((b & last) == b), a << (b & last), a ^ a);"},
    {"shr", "", Any, kAll, kBinary,
     "@ last = 8 * sizeof last - 1;\n"
     "return tw_select_@$(tw_mask_@$((b & last) == b), a >> (b & last), a >> last >> 1);"},
    {"truncdiv", "u32 u64", Any, kAll, kBinary, "return a / tw_max_@$(b, tw_splat_@$(1));"},
    {"truncdiv", "", Any, kAll, kBinary,
     "@$ safe = tw_select_@$(tw_mask_@$((b == 0) | (b == -1)), tw_splat_@$(1), b);\n"
     "return tw_select_@$(tw_mask_@$(b == -1), -a, a / safe);"},
    {"truncmod", "", Any, kAll, kBinary, "return a - tw_truncdiv_@$(a, b) * b;"},
    {"floordiv", "u32 u64", Any, kAll, kBinary, "return tw_truncdiv_@$(a, b);"},
    {"floordiv", "", Any, kAll, kBinary,
     "@$ q = tw_truncdiv_@$(a, b);\n"
     "return tw_select_@$(tw_mask_@$((q * b != a) & ((a ^ b) < 0)), q - 1, q);"},
    {"floormod", "", Any, kAll, kBinary, "return a - tw_floordiv_@$(a, b) * b;"},

    // Floats. A NaN is ignored, and -0 is less than +0.
    {"min", "", Any, kAll, kBinary,
     "@$ r = tw_select_@$(tw_mask_@$((a < b) | (b != b)), a, b);\n"
     "return tw_select_@$(tw_mask_@$(a == b), tw_as_@$(tw_bits_@$(a) | tw_bits_@$(b)), r);"},
    {"max", "", Any, kAll, kBinary,
     "@$ r = tw_select_@$(tw_mask_@$((a > b) | (b != b)), a, b);\n"
     "return tw_select_@$(tw_mask_@$(a == b), tw_as_@$(tw_bits_@$(a) & tw_bits_@$(b)), r);"},
    // These give `b` if the two are equal or unordered.
    {"lesser", "f32", Register, kAvx2, kBinary,
     "__asm__(\"vminps %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"lesser", "", Any, kAll, kBinary, "return tw_select_@$(tw_mask_@$(a < b), a, b);"},
    {"greater", "f32", Register, kAvx2, kBinary,
     "__asm__(\"vmaxps %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"greater", "", Any, kAll, kBinary, "return tw_select_@$(tw_mask_@$(a > b), a, b);"},
    // The magnitude of `a`, but at most `b`. It may be anything for a NaN.
    {"capped", "", Register, kAvx512, kBinary,
     "__asm__(\"vrangeps $$10, %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"capped", "", Any, kAll, kBinary, "return tw_lesser_@$(tw_abs_@$(a), b);"},
    {"abs", "f32", Any, kAll, kUnary, "return tw_as_@$(tw_bits_@$(x) & 0x7FFFFFFF);"},
    {"abs", "f64", Any, kAll, kUnary, "return tw_as_@$(tw_bits_@$(x) << 1 >> 1);"},
    {"copysign", "", Any, kAll, kBinary,
     "return tw_as_@$(tw_bits_@$(tw_abs_@$(a)) | (tw_bits_@$(b) ^ tw_bits_@$(tw_abs_@$(b))));"},
    {"fma", "f32", Register, kAvx2, kTernary,
     "__asm__(\"vfmadd231ps %2, %1, %0\" : \"+v\"(c) : \"v\"(a), \"v\"(b)); return c;"},
    {"fma", "f64", Register, kAvx2, kTernary,
     "__asm__(\"vfmadd231pd %2, %1, %0\" : \"+v\"(c) : \"v\"(a), \"v\"(b)); return c;"},
    {"fma", "f32", Register, kNeon, kTernary,
     "__asm__(\"fmla %0.4s, %1.4s, %2.4s\" : \"+w\"(c) : \"w\"(a), \"w\"(b)); return c;"},
    {"fma", "f64", Register, kNeon, kTernary,
     "__asm__(\"fmla %0.2d, %1.2d, %2.2d\" : \"+w\"(c) : \"w\"(a), \"w\"(b)); return c;"},
    {"fma", "", Scalar, kAll, kTernary, "return __builtin_fma\\(a, b, c);"},
    {"sqrt", "f32", Register, kAvx2, kUnary,
     "__asm__(\"vsqrtps %1, %0\" : \"=v\"(x) : \"v\"(x)); return x;"},
    {"sqrt", "f32", Register, kNeon, kUnary,
     "__asm__(\"fsqrt %0.4s, %1.4s\" : \"=w\"(x) : \"w\"(x)); return x;"},
    {"rsqrt", "", Scalar, kAll, kUnary, "return 1 / __builtin_sqrt(x);"},
    {"round", "f32", Register, kAvx512, kUnary,
     "__asm__(\"vrndscaleps $$8, %1, %0\" : \"=v\"(x) : \"v\"(x)); return x;"},
    {"round", "f64", Register, kAvx512, kUnary,
     "__asm__(\"vrndscalepd $$8, %1, %0\" : \"=v\"(x) : \"v\"(x)); return x;"},
    {"round", "f32", Register, kAvx2, kUnary,
     "__asm__(\"vroundps $$8, %1, %0\" : \"=x\"(x) : \"x\"(x)); return x;"},
    {"round", "f64", Register, kAvx2, kUnary,
     "__asm__(\"vroundpd $$8, %1, %0\" : \"=x\"(x) : \"x\"(x)); return x;"},
    {"round", "f32", Register, kNeon, kUnary,
     "__asm__(\"frintn %0.4s, %1.4s\" : \"=w\"(x) : \"w\"(x)); return x;"},
    {"round", "", Scalar, kAll, kUnary, "return __builtin_rint\\(x);"},
    {"floor", "", Vector, kAll, kUnary,
     "@$ r = tw_round_@$(x);\nreturn tw_select_@$(tw_mask_@$(r > x), r - 1, r);"},
    {"ceil", "", Vector, kAll, kUnary, "return -tw_floor_@$(-x);"},
    {"trunc", "", Vector, kAll, kUnary, "return tw_copysign_@$(tw_floor_@$(tw_abs_@$(x)), x);"},
    {"pow", "", Scalar, kAll, kBinary, "return __builtin_pow\\(a, b);"},
    // A product and a sum, fused only where that is quicker.
    {"mad", "", Scalar, kAll, kTernary, "return a * b + c;"},
    {"mad", "", Vector, kAll, kTernary, "return tw_fma_@$(a, b, c);"},
    // Good to 2 ulp. Like the GPU's, it gives zero in place of a subnormal.
    {"fastexp2", "", Any, kAll, kUnary,
     "f32$ bounded = tw_lesser_f32$(x, tw_splat_f32$(128));\n"
     "f32$ shifted = bounded + 0x1.8p23f;\n"
     "f32$ r = bounded - (shifted - 0x1.8p23f);\n"
     "f32$ p = tw_mad_f32$(tw_splat_f32$(1.535336188e-4f), r, tw_splat_f32$(1.339887440e-3f));\n"
     "p = tw_mad_f32$(p, r, tw_splat_f32$(9.618437357e-3f));\n"
     "p = tw_mad_f32$(p, r, tw_splat_f32$(5.550332471e-2f));\n"
     "p = tw_mad_f32$(p, r, tw_splat_f32$(2.402264791e-1f));\n"
     "p = tw_mad_f32$(p, r, tw_splat_f32$(6.931472029e-1f));\n"
     "p = tw_mad_f32$(p, r, tw_splat_f32$(1));\n"
     "p = tw_as_f32$(tw_bits_f32$(p) + (tw_bits_f32$(shifted) << 23));\n"
     "return tw_select_f32$(x >= -126, p, tw_greater_f32$(tw_splat_f32$(0), x));"},

    // Variants with 32 registers have enough to spare.
    {"freeregisters", "", Scalar, kAvx512, "void(void)", ""},
    {"freeregisters", "", Scalar, kAvx2, "void(void)",
     "__asm__ volatile(\"\" ::: \"xmm0\", \"xmm1\", \"xmm2\", \"xmm3\", \"xmm4\", \"xmm5\", \"xmm6\", \"xmm7\",\n"
     "                 \"xmm8\", \"xmm9\", \"xmm10\", \"xmm11\", \"xmm12\", \"xmm13\", \"xmm14\", \"xmm15\");"},
    {"freeregisters", "", Scalar, kAll, "void(void)", ""},

    // From a float to an integer, which saturates. NaN gives 0.
    {"saturate", "i32", Vector, kAll, "i32$(f32$ x)",
     "f32$ least = tw_splat_f32$(-0x1p31f), most = tw_splat_f32$(0x1.FFFFFEp30f);\n"
     "i32$ r = __builtin_convertvector(tw_lesser_f32$(tw_greater_f32$(x, least), most), i32$);\n"
     "return (r | ((x > most) & 127)) & (x == x);"},
    {"saturate", "", Scalar, kAll, "@$(f32$ x)", "return tw_saturatewide_@(x);"},
    {"saturatewide", "i32 i64", Scalar, kAll, "@$(f64$ x)",
     "@ least = (u64)1 << (8 * sizeof least - 1);\n"
     "return x != x ? 0 : x <= least ? least : x >= -(f64)least ? least - 1 : (@)x;"},
    {"saturatewide", "", Scalar, kAll, "@$(f64$ x)", "return !(x > 0) ? 0 : x >= (@)-1 ? (@)-1 : (@)x;"},
    // An odd last bit says that digits were lost, so rounding again gives what rounding once would.
    {"toodd", "", Scalar, kAll, "f32$(f64$ x)",
     "f32 r = x;\n"
     "u32 bits = tw_bits_f32(r) - (__builtin_fabs(r) > __builtin_fabs(x));\n"
     "return r == x || x != x ? r : tw_as_f32(bits | 1);"},

    // Narrow floats. They round to nearest even, a NaN becomes all ones after the sign bit, and the
    // 8- and 4-bit types saturate. `narrow` adds a float so large that the sum's low bits are the
    // rounded digits, and has put the code's exponent into those bits beforehand.
    {"decode", "bf16", Any, kAll, kDecode, "return tw_as_f32$(x << 16);"},
    {"encode", "bf16", Any, kAll, kEncode,
     "u32$ bits = tw_bits_f32$(x);\n"
     "return tw_unlessnan_f32$(x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF);"},
    {"decode", "f16", Register, kAvx2, kDecode,
     "u16$ half = tw_pack_u16$(x); return tw_loaddecoded_f16$(&half, 0);"},
    {"decode", "f16", Register, kNeon, kDecode,
     "f32$ r; __asm__(\"xtn %0.4h, %1.4s\\n\\tfcvtl %0.4s, %0.4h\" : \"=w\"(r) : \"w\"(x)); return r;"},
    {"decode", "f16", Any, kAll, kDecode,
     "u32$ rest = x & 0x7FFF, normal = (rest << 13) + (112 << 23);\n"
     "u32$ tiny = tw_bits_f32$(tw_as_f32$(normal + (1 << 23)) - 0x1p-14f);\n"
     "normal = tw_select_u32$((i32$)rest >= 0x7C00, normal + (112 << 23), normal);\n"
     "return tw_as_f32$(tw_select_u32$((i32$)rest < 0x400, tiny, normal) | (x & 0x8000) << 16);"},
    {"encode", "f16x8 f16x16", Register, kAvx2, kEncode,
     "u16$ half;\n"
     "x = tw_select_f32$(x == x, x, tw_splat_f32$(tw_as_f32(0x7FFFFFFF)));\n"
     "__asm__(\"vcvtps2ph $$0, %1, %0\" : \"=v\"(half) : \"v\"(x));\n"
     "return tw_load_u16$(&half, 0);"},
    {"encode", "f16", Any, kAll, kEncode,
     "u32$ code = tw_narrow_f32$(tw_capped_f32$(x, tw_splat_f32$(65536)), 10, 15);\n"
     "return tw_signed_f32$(x, code, 16, 0x7FFF);"},
    {"narrow", "", Any, kAll, "u32$(f32$ size, int digits, int bias)",
     "u32 least = (u32)(128 - bias) << 23;\n"
     "f32$ power = tw_as_f32$(tw_bits_f32$(size) & 0x7F800000);\n"
     "u32$ bits = tw_bits_f32$(tw_greater_f32$(power, tw_splat_f32$(tw_as_f32(least))));\n"
     "bits += (bits >> (23 - digits)) + (((23u - digits) << 23) - (least >> (23 - digits)));\n"
     "return tw_bits_f32$(size + tw_as_f32$(bits));"},
    {"signed", "", Any, kAll, "u32$(f32$ x, u32$ code, int shift, u32 ones)",
     "code = tw_merge_u32$(tw_splat_u32$(ones), code, tw_bits_f32$(x) >> shift);\n"
     "return tw_unlessnan_f32$(x, code, ones);"},
    {"unlessnan", "", Register, kAvx512, kUnlessNan,
     "u16 nans;\n"
     "__asm__(\"vcmpunordps %2, %2, %1\\n\\tvmovdqa32 %3, %0%{%1%}\"\n"
     "        : \"+v\"(code), \"=&Yk\"(nans) : \"v\"(x), \"v\"(tw_splat_u32$(other)));\n"
     "return code;"},
    {"unlessnan", "", Any, kAll, kUnlessNan, "return tw_select_u32$(x == x, code, tw_splat_u32$(other));"},
    {"decode", "e5m2", Any, kAll, kDecode, "return tw_decode_f16$(x << 8);"},
    {"encode", "e5m2", Any, kAll, kEncode,
     "u32$ code = tw_narrow_f32$(tw_capped_f32$(x, tw_splat_f32$(57344)), 2, 15);\n"
     "return tw_signed_f32$(x, code, 24, 0x7F);"},
    {"decode", "e4m3", Any, kAll, kDecode,
     "u32$ rest = x & 0x7F, normal = (rest << 20) + (120 << 23);\n"
     "u32$ tiny = tw_bits_f32$(tw_as_f32$(normal + (1 << 23)) - 0x1p-6f);\n"
     "normal = tw_select_u32$((i32$)rest < 8, tiny, normal) | (x & 0x80) << 24;\n"
     "return tw_as_f32$(tw_select_u32$(rest == 0x7F, tw_splat_u32$(0x7FFFFFFF), normal));"},
    {"encode", "e4m3x16", Vector, kAvx512, kEncode,
     "u32$ addends = {128, 129, 130, 131, 132, 133, 134, 135, 0, 121, 122, 123, 124, 125, 126, 127};\n"
     "addends = ((addends + 20) << 23) + (addends - 121) * 8;\n"
     "f32$ addend, size = tw_capped_f32$(x, tw_splat_f32$(448));\n"
     "u32$ exponent = tw_bits_f32$(tw_greater_f32$(size, tw_splat_f32$(0x1p-6f))) >> 23;\n"
     "__asm__(\"vpermd %2, %1, %0\" : \"=v\"(addend) : \"v\"(exponent), \"v\"(addends));\n"
     "return tw_signed_f32$(x, tw_bits_f32$(size + addend), 24, 0x7F);"},
    {"encode", "e4m3", Any, kAll, kEncode,
     "u32$ code = tw_narrow_f32$(tw_capped_f32$(x, tw_splat_f32$(448)), 3, 7);\n"
     "return tw_signed_f32$(x, code, 24, 0x7F);"},
    // A permutation looks only at the low bits of each place. With 8 entries, they undo the bits that
    // come with the sign.
    {"decode", "e2m1x16", Register, kAvx512, kDecode,
     "f32$ r = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};\n"
     "__asm__(\"vpermps %2, %1, %0\" : \"=v\"(r) : \"v\"(x), \"vm\"(r)); return r;"},
    {"decode", "e2m1x8", Register, kAvx2, kDecode,
     "u32$ r = (u32$)(f32$){0, .5, 1, 1.5, 2, 3, 4, 6} ^ (u32$){0, 1, 2, 3, 4, 5, 6, 7} << 28;\n"
     "__asm__(\"vpermd %2, %1, %0\" : \"=x\"(r) : \"x\"(x), \"xm\"(r)); return (f32$)(r ^ x << 28);"},
    {"decode", "e2m1", Any, kAll, kDecode,
     "u32$ rest = x & 7, normal = (rest << 22) + (126 << 23);\n"
     "return tw_as_f32$(tw_select_u32$((i32$)rest < 2, -rest & 126 << 23, normal) | (x & 8) << 28);"},
    {"encode", "e2m1", Any, kAll, kEncode,
     "u32$ code = tw_narrow_f32$(tw_capped_f32$(x, tw_splat_f32$(6)), 1, 1);\n"
     "return tw_signed_f32$(x, code, 28, 7);"},
    {"decode", "e8m0", Any, kAll, kDecode,
     "u32$ bits = tw_select_u32$(x == 0, tw_splat_u32$(1 << 22), x << 23);\n"
     "return tw_as_f32$(tw_select_u32$(x == 0xFF, tw_splat_u32$(0x7FFFFFFF), bits));"},
    {"encode", "e8m0", Any, kAll, kEncode,
     "u32$ bits = tw_bits_f32$(tw_abs_f32$(x));\n"
     "u32$ code = tw_min_u32$((bits + (1 << 22)) >> 23, tw_splat_u32$(254));\n"
     "code = tw_select_u32$((i32$)bits < 3 << 21, code ^ code, code);\n"
     "return tw_unlessnan_f32$(x, code, 0xFF);"},

    // Two or four vectors narrowed into one. The packs saturate, and work on each 128 bits apart,
    // which `inorder` makes up for. NaNs and overflows are rare, and get a branch.
    {"squeeze", "u16", Register, kAvx2, kJoinTwo,
     "__asm__(\"vpackusdw %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"squeeze", "i16", Register, kAvx2, kJoinTwo,
     "__asm__(\"vpackssdw %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"squeeze", "u8", Register, kAvx2, kJoinTwo,
     "__asm__(\"vpackuswb %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"squeeze", "i8", Register, kAvx2, kJoinTwo,
     "__asm__(\"vpacksswb %2, %1, %0\" : \"=v\"(a) : \"v\"(a), \"v\"(b)); return a;"},
    {"inorder", "u16", Register, kAvx2, "u32$(u32$ x)", "return SHUFFLE(u32$, x, x, 0, 1, 4, 5, 2, 3, 6, 7);"},
    {"inorder", "u8x16", Register, kAvx512, "u32$(u32$ x)",
     "return SHUFFLE(u32$, x, x, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);"},
    {"inorder", "u8", Register, kAvx2, "u32$(u32$ x)", "return SHUFFLE(u32$, x, x, 0, 4, 1, 5, 2, 6, 3, 7);"},
    {"join", "u16x16", Register, kAvx512, kJoinTwo,
     "u32$ places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};\n"
     "__asm__(\"vpermt2w %2, %1, %0\" : \"+v\"(a) : \"v\"(places * 0x40004 + 0x20000), \"v\"(b)); return a;"},
    {"join", "u16", Register, kAvx2, kJoinTwo, "return tw_inorder_u16$(tw_squeeze_u16$(a & 0xFFFF, b & 0xFFFF));"},
    {"join", "u8", Register, kAvx2, "u32$(u32$ a, u32$ b, u32$ c, u32$ d)",
     "return tw_inorder_u8$(tw_squeeze_u8$(tw_squeeze_u16$(a & 255, b & 255), tw_squeeze_u16$(c & 255, d & 255)));"},
    {"topbits", "u8x16", Register, kAvx512, "u64(u32$ x)",
     "u64 r; __asm__(\"vpmovb2m %1, %0\" : \"=k\"(r) : \"v\"(x)); return r;"},
    {"topbits", "u8", Register, kAvx2, "u32(u32$ x)",
     "u32 r; __asm__(\"vpmovmskb %1, %0\" : \"=r\"(r) : \"x\"(x)); return r;"},
    {"unordered", "", Register, kAvx2, "i32$(f32$ a, f32$ b)",
     "i32$ r; __asm__(\"vcmpunordps %2, %1, %0\" : \"=x\"(r) : \"x\"(a), \"x\"(b)); return r;"},
    {"encodeall", "bf16x16", Register, kAvx512, kEncodeTwo, "return tw_join_u16$(tw_encode_@$(a), tw_encode_@$(b));"},
    {"encodeall", "f16x16", Register, kAvx512, kEncodeTwo,
     "a = (f32$)tw_unlessnan_f32$(a, (u32$)a, 0x7FFFFFFF), b = (f32$)tw_unlessnan_f32$(b, (u32$)b, 0x7FFFFFFF);\n"
     "__asm__(\"vcvtps2ph $$0, %0, %t0\\n\\tvcvtps2ph $$0, %1, %t1\\n\\tvinsertf64x4 $$1, %t1, %0, %0\" : \"+v\"(a), \"+v\"(b));\n"
     "return (u32$)a;"},
    {"encodeall", "bf16", Register, kAvx2, kEncodeTwo,
     "if (RARELY(tw_any_i32$(tw_unordered_f32$(a, b)))) return tw_encodeslowly_@$(a, b);\n"
     "u32$ order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A}, low, high;\n"
     "order = SHUFFLE(u32$, order, order, 0, 1, 2, 3, 0, 1, 2, 3);\n"
     "__asm__(\"vpshufb %2, %0, %0\\n\\tvpshufb %2, %1, %1\" : \"+&x\"(a), \"+x\"(b) : \"xm\"(order));\n"
     "low = SHUFFLE(u32$, (u32$)a, (u32$)b, 0, 1, 8, 9, 4, 5, 12, 13);\n"
     "high = SHUFFLE(u32$, (u32$)a, (u32$)b, 2, 3, 10, 11, 6, 7, 14, 15);\n"
     "u32$ even = (high ^ -1) & tw_pattern_u32$(0x10001);\n"
     "__asm__(\"vpsubusw %2, %1, %0\\n\\tvpsrlw $$15, %0, %0\" : \"=x\"(low) : \"x\"(low), \"x\"(even));\n"
     "return tw_inorder_u16$(high + low);"},
    {"encodeall", "f16", Register, kAvx2, kEncodeTwo,
     "if (RARELY(tw_any_i32$(tw_unordered_f32$(a, b)))) return tw_encodeslowly_@$(a, b);\n"
     "__asm__(\"vcvtps2ph $$0, %0, %x0\\n\\tvcvtps2ph $$0, %1, %x1\\n\\tvinsertf128 $$1, %x1, %0, %0\" : \"+x\"(a), \"+x\"(b));\n"
     "return (u32$)a;"},
    {"encodeall", "e4m3", Register, kAvx2, kEncodeFour,
     "u32$ codes = tw_squeeze_u8$(tw_magnitudes_@$(a, b), tw_magnitudes_@$(c, d)), next;\n"
     "u32$ signs = tw_squeeze_i8$(tw_squeeze_i16$((u32$)a, (u32$)b), tw_squeeze_i16$((u32$)c, (u32$)d));\n"
     "__asm__(\"vpaddusb %2, %1, %0\" : \"=v\"(next) : \"v\"(codes), \"vm\"(tw_pattern_u32$(0x01010101)));\n"
     "if (RARELY(tw_topbits_u8$(next))) return tw_encodeslowly_@$(a, b, c, d);\n"
     "return tw_inorder_u8$(codes | (signs & tw_pattern_u32$(0x80808080)));"},
    {"encodeall", "", Register, kAvx2, kEncodeFour, "return tw_encodeslowly_@$(a, b, c, d);"},
    // As in `narrow`, the sum has the digits in its low half, and the exponent in its high one.
    // Weighing the two gives 16 times the code, since the low half of `power` undoes the bias. That
    // also makes it a NaN for an infinity or a NaN, which a fused operation prefers to the addend's
    // (Intel's manual, "FMA Numeric Behavior"), and which weighs too much for a code.
    {"weighed", "e4m3", Register, kAvx2, kEncode,
     "u32$ power = (u32$)x & tw_pattern_u32$(0x7F800000), least = tw_pattern_u32$(121 << 23 | (u16)(-141 * 8));\n"
     "__asm__(\"vpmaxuw %2, %1, %0\" : \"=v\"(power) : \"v\"(power), \"vm\"(least));\n"
     "u32$ r = (u32$)tw_fma_f32$((f32$)power, tw_splat_f32$(0x1p20f), (f32$)((u32$)x & tw_pattern_u32$(0x7FFFFFFF)));\n"
     "__asm__(\"vpmaddwd %2, %1, %0\" : \"=v\"(r) : \"v\"(r), \"vm\"(tw_pattern_u32$(0x10010)));\n"
     "return r;"},
    {"magnitudes", "e4m3", Register, kAvx2, kEncodeTwo,
     "return tw_squeeze_u16$(tw_weighed_@$(a), tw_weighed_@$(b)) >> 4;"},
    // A constant that is loaded. If gcc 12 knew it for an integer, it would build it at each use.
    {"pattern", "", Register, kAvx2, "u32$(u32 bits)",
     "f32$ r = tw_splat_f32$(tw_as_f32(bits)); __asm__(\"\" : \"+v\"(r)); return (u32$)r;"},
    {"encodeslowly", "f16 bf16", Register, kAvx2, kEncodeTwo,
     "return tw_join_u16$(tw_encode_@$(a), tw_encode_@$(b));"},
    {"encodeslowly", "", Register, kAvx2, kEncodeFour,
     "return tw_join_u8$(tw_encode_@$(a), tw_encode_@$(b), tw_encode_@$(c), tw_encode_@$(d));"},

    // Memory. Two threads may store to the halves of one byte. Whole vectors avoid `memcpy`, by
    // which gcc 12.2 stores a constant that ends in zeros as if all its lanes were the first.
    {"load", "u4", Scalar, kAll, kLoad, "return ((const u8*)p)[at >> 1] >> (at & 1) * 4 & 15;"},
    {"store", "u4", Scalar, kAll, kStore,
     "u8 *byte = (u8*)p + (at >> 1), old = *byte, shift = (at & 1) * 4;\n"
     "while (!__atomic_compare_exchange_n(byte, &old, (old & 0xF0 >> shift) | (x & 15) << shift, 1,\n"
     "                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}"},
    {"load", "u4", Vector, kAll, kLoad,
     "u64 bits = 0;\n"
     "u32$ r, shifts;\n"
     "if (at & 1) return tw_loadslowly_u4$(p, at, tw_splat_i32$(-1));\n"
     "__builtin_memcpy(&bits, (const u8*)p + (at >> 1), # / 2);\n"
     "for (int i = 0; i < #; ++i) shifts[i] = 4 * i;\n"
     "r = tw_select_u32$(shifts < 32, tw_splat_u32$(bits), tw_splat_u32$(bits >> 32));\n"
     "return r >> (shifts & 31) & 15;"},
    {"store", "u4", Vector, kAll, kStore,
     "typedef u64 Pairs __attribute__((vector_size(4 * #)));\n"
     "typedef u8 Bytes __attribute__((vector_size(# / 2)));\n"
     "if (at & 1) { tw_storeslowly_u4$(p, at, tw_splat_i32$(-1), x); return; }\n"
     "Pairs pairs = (Pairs)(x & 15);\n"
     "Bytes bytes = __builtin_convertvector(pairs | pairs >> 28, Bytes);\n"
     "__builtin_memcpy((u8*)p + (at >> 1), &bytes, # / 2);"},
    {"load", "", Scalar, kAll, kLoad, "return ((const @*)p)[at];"},
    {"store", "", Scalar, kAll, kStore, "((@*)p)[at] = x;"},
    {"loaddecoded", "f16", Register, kAvx2, kLoadDecoded,
     "f32$ r; __asm__(\"vcvtph2ps %1, %0\" : \"=v\"(r) : \"m\"(AT(u16, #))); return r;"},
    {"loaddecoded", "bf16x8", Vector, kAvx2, kLoadDecoded,
     "u32$ bytes = {0, 1, 2, 3, 4, 5, 6, 7};\n"
     "f32$ r;\n"
     "__asm__(\"vbroadcasti128 %1, %0\" : \"=x\"(r) : \"m\"(AT(u16, #)));\n"
     "__asm__(\"vpshufb %2, %1, %0\" : \"=x\"(r) : \"x\"(r), \"xm\"(bytes * 0x02020000 + 0x01008080));\n"
     "return r;"},
    // In the place of an `f16`'s, its bits are 256 times too small. Only a NaN's carry into the top
    // bit of the exponent, which starts as a copy of the sign.
    {"loaddecoded", "e4m3x8 e4m3x16", Register, kAvx2, kLoadDecoded,
     "u16$ half;\n"
     "f32$ r;\n"
     "__asm__(\"vpmovsxbw %1, %0\" : \"=v\"(half) : \"m\"(AT(u8, #)));\n"
     "half <<= 7, half ^= (half + 0x80) & 0x4000;\n"
     "__asm__(\"vcvtph2ps %1, %0\" : \"=v\"(r) : \"v\"(half)); return r * 256;"},
    {"loaddecoded", "e4m3", Any, kAll, kLoadDecoded, "return tw_decode_@$(tw_load_u8$(p, at));"},
    {"loaddecoded", "", Any, kAll, kLoadDecoded, "return tw_decode_@$(tw_load_u16$(p, at));"},
    {"loadsigned", "i8", Register, kAvx2, "i32$(const void* p, i64 at)",
     "i32$ r; __asm__(\"vpmovsxbd %1, %0\" : \"=v\"(r) : \"m\"(AT(u8, #))); return r;"},
    {"loadsigned", "i8", Vector, kAll, "i32$(const void* p, i64 at)", "return (i32$)(tw_load_u8$(p, at) << 24) >> 24;"},
    {"load", "u8", Register, kAvx2, kLoad,
     "u32$ r; __asm__(\"vpmovzxbd %1, %0\" : \"=v\"(r) : \"m\"(AT(u8, #))); return r;"},
    {"load", "u16", Register, kAvx2, kLoad,
     "u32$ r; __asm__(\"vpmovzxwd %1, %0\" : \"=v\"(r) : \"m\"(AT(u16, #))); return r;"},
    {"load", "", Vector, kAll, kLoad,
     "return __builtin_convertvector(VECTOR_AT(@, @$), ~$);"},
    {"store", "", Vector, kAll, kStore, "VECTOR_AT(@, @$) = tw_pack_@$(x);"},
    {"pack", "u8x16", Vector, kAvx512, kPack,
     "u8$ r; __asm__(\"vpmovdb %1, %0\" : \"=v\"(r) : \"v\"(x)); return r;"},
    {"pack", "u16x8 u16x16", Vector, kAvx512, kPack,
     "u16$ r; __asm__(\"vpmovdw %1, %0\" : \"=v\"(r) : \"v\"(x)); return r;"},
    {"pack", "u8x8", Vector, kAvx2, kPack,
     "u32$ bytes = tw_splat_u32$(0x0C080400), halves = {0, 4};\n"
     "u64 r __attribute__((vector_size(16)));\n"
     "__asm__(\"vpshufb %2, %1, %t0\\n\\tvpermd %t0, %3, %t0\" : \"=&x\"(r) : \"x\"(x), \"x\"(bytes), \"x\"(halves));\n"
     "return (u8$)r[0];"},
    {"pack", "u16x8", Vector, kAvx2, kPack,
     "u32$ halves = {0x05040100, 0x0D0C0908, 0, 0, 0x05040100, 0x0D0C0908};\n"
     "u16$ r;\n"
     "__asm__(\"vpshufb %2, %1, %t0\\n\\tvpermq $$8, %t0, %t0\" : \"=x\"(r) : \"x\"(x), \"x\"(halves));\n"
     "return r;"},
    {"pack", "u8", Vector, kAll, kPack, "return __builtin_convertvector(tw_pack_u16$(x), u8$);"},
    {"pack", "", Vector, kAll, kPack, "return __builtin_convertvector(x, @$);"},

    {"loadmasked", "u8", Register, kAvx512, kMaskedLoad,
     "u32$ r; __asm__(\"vpmovzxbd %1, %0%{%2%}%{z%}\" : \"=v\"(r) : \"m\"(AT(@, #)), \"Yk\"(tw_bitset_i32$(mask))); return r;"},
    {"loadmasked", "u16", Register, kAvx512, kMaskedLoad,
     "u32$ r; __asm__(\"vpmovzxwd %1, %0%{%2%}%{z%}\" : \"=v\"(r) : \"m\"(AT(@, #)), \"Yk\"(tw_bitset_i32$(mask))); return r;"},
    {"loadmasked", "f32 i32 u32", Register, kAvx512, kMaskedLoad,
     "@$ r; __asm__(\"vmovups %1, %0%{%2%}%{z%}\" : \"=v\"(r) : \"m\"(AT(@, #)), \"Yk\"(tw_bitset_i32$(mask))); return r;"},
    {"loadmasked", "", Vector, kAll, kMaskedLoad,
     "if (!tw_any_i32$(mask ^ -1)) return tw_load_@$(p, at);\n"
     "return tw_any_i32$(mask) ? tw_loadslowly_@$(p, at, mask) : tw_splat_~$(0);"},
    {"storemasked", "u8", Register, kAvx512, kMaskedStore,
     "__asm__(\"vpmovdb %1, %0%{%2%}\" : \"+m\"(AT(@, #)) : \"v\"(x), \"Yk\"(tw_bitset_i32$(mask)));"},
    {"storemasked", "u16", Register, kAvx512, kMaskedStore,
     "__asm__(\"vpmovdw %1, %0%{%2%}\" : \"+m\"(AT(@, #)) : \"v\"(x), \"Yk\"(tw_bitset_i32$(mask)));"},
    {"storemasked", "f32 i32 u32", Register, kAvx512, kMaskedStore,
     "__asm__(\"vmovups %1, %0%{%2%}\" : \"+m\"(AT(@, #)) : \"v\"(x), \"Yk\"(tw_bitset_i32$(mask)));"},
    {"storemasked", "", Vector, kAll, kMaskedStore,
     "if (tw_any_i32$(mask ^ -1)) tw_storeslowly_@$(p, at, mask, x); else tw_store_@$(p, at, x);"},
    {"stream", "u8x8 u16x4", Vector, kAvx2, kStore,
     "__asm__(\"movnti %1, %0\" : \"=m\"(AT(@, #)) : \"r\"((u64)tw_pack_@$(x)));"},
    {"stream", "", Vector, kAvx2, kStore,
     "__asm__(\"vmovntps %1, %0\" : \"=m\"(AT(@, #)) : \"v\"(tw_pack_@$(x)));"},
    {"prefetchnear", "", Scalar, kAvx2, "void(@ address)",
     "__asm__ volatile(\"prefetcht0 %0\" : : \"m\"(*(u8*)address));"},
    {"prefetchnear", "", Scalar, kAll, "void(@ address)", "__builtin_prefetch((void*)address);"},
    // One line of a long run. Intel's servers fetch faster from four pages in turn; Zen 3 does not.
    {"prefetchrun", "", Scalar, kAvx512, "void(@ address)",
     "@ line = address / 64 % 256;\n"
     "tw_prefetch_@((address / 16384 + 1) * 16384 + line % 4 * 4096 + line / 4 * 64);"},
    {"prefetchrun", "", Scalar, kAll, "void(@ address)", "tw_prefetch_@(address);"},
    {"prefetch", "", Scalar, kAll, "void(@ address)", "__builtin_prefetch((void*)address, 0, 2);"},
    {"loadslowly", "", Vector, kAll, kMaskedLoad,
     "~$ r; for (int i = 0; i < #; ++i) r[i] = mask[i] ? tw_load_@(p, at + i) : 0; return r;"},
    {"storeslowly", "", Vector, kAll, kMaskedStore,
     "for (int i = 0; i < #; ++i) if (mask[i]) tw_store_@(p, at + i, x[i]);"},
    {"gather", "", Vector, kAll, "~$(const void* p, i64 at, i32$ mask, i32$ steps)",
     "~$ r; for (int i = 0; i < #; ++i) r[i] = mask[i] ? tw_load_@(p, at + steps[i]) : 0; return r;"},
    {"scatter", "", Vector, kAll, "void(void* p, i64 at, i32$ mask, i32$ steps, ~$ x)",
     "for (int i = 0; i < #; ++i) if (mask[i]) tw_store_@(p, at + steps[i], x[i]);"},
    {"compareswap", "", Scalar, kAll, "~(void* p, i64 at, @ expected, @ desired)",
     "__atomic_compare_exchange_n((@*)p + at, &expected, desired, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);\n"
     "return expected;"},

    // Whatever else takes one float is the C library's.
    {"", "f32 f64", Scalar, kAll, kUnary, "return __builtin_?\\(x);"},
};
// clang-format on

}  // namespace

std::span<const Primitive> primitives() { return kPrimitives; }

}  // namespace tilewright::cpu
