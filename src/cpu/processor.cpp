#include "cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tilewright::cpu {
namespace {

#if defined(__x86_64__)

bool has_f16c() {
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  return __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
}

Cpu::Variant detect() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c())
    return Cpu::Scalar;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Cpu::Avx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return Cpu::Avx512;
  return __builtin_cpu_supports("avx512bf16") ? Cpu::Avx512Bf16 : Cpu::Avx512Vnni;
}

#elif defined(__aarch64__) && defined(__linux__)

Cpu::Variant detect() {
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? Cpu::NeonDot : Cpu::Neon;
}

#elif defined(__aarch64__)

Cpu::Variant detect() { return Cpu::Neon; }

#else

Cpu::Variant detect() { return Cpu::Scalar; }

#endif

}  // namespace

Cpu host_cpu() {
  static const Cpu found{detect()};
  return found;
}

Cpu quickest_cpu() {
#if defined(__x86_64__)
  // Intel's cores multiply `bf16` in pairs at two thirds of the rate of the same values as `f32`.
  if (host_cpu().variant == Cpu::Avx512Bf16 && __builtin_cpu_is("intel")) return {Cpu::Avx512Vnni};
#endif
  return host_cpu();
}

}  // namespace tilewright::cpu
