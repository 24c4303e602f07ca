// What each GPU architecture has.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tilewright {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kRegisterFile = 65536;

inline constexpr int kRegistersBesideWgmma = 32;

struct Gpu {
  int sm = 90;  ///< The compute capability, times ten. 90 means sm_90a.

  /// TMA, wgmma, stmatrix, setmaxnreg and vector atomics. Newer GPUs take the mma.sync path.
  bool is_hopper() const { return sm == 90; }
  /// mma.sync on 8-bit floats, other than by emulation.
  bool has_fp8_mma() const { return sm == 89 || sm >= 120; }
  bool has_fp8_conversions() const { return sm >= 89; }

  /// What each of this many resident threads starts with.
  static int registers(int threads) { return std::min(kRegisterFile / threads / 8 * 8, 248); }

  /// The most that one block may use. Each resident block costs 1 KiB more.
  int64_t shared_bytes() const {
    if (sm == 80 || sm == 87) return 166'912;
    return sm >= 90 && sm < 120 ? 232'448 : 101'376;
  }
};

}  // namespace tilewright
