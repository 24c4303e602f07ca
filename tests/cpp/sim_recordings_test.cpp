// The models of the matrix instructions and of TMA, against the hardware.
#include <cstring>
#include <map>

#include "recordings.h"
#include "sim/matrix.h"
#include "sim/tma.h"

namespace tilewright::sim {
namespace {

/// One warp's registers, from a list that goes thread by thread.
std::vector<Register> registers(const Words& all, size_t warp = 0, size_t warps = 1) {
  std::vector<Register> out(all.size() / warps / kLanes);
  for (size_t i = 0; i < out.size() * kLanes; ++i) {
    out[i % out.size()].lanes[i / out.size()] = all[warp * out.size() * kLanes + i];
  }
  return out;
}

Words listed(const std::vector<Register>& warp, Words out = {}) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (const Register& r : warp) out.push_back(r.lanes[lane]);
  }
  return out;
}

SharedMemory memory(const Words& content) {
  SharedMemory shared(content.size() * 4);
  std::memcpy(shared.bytes.data(), content.data(), shared.bytes.size());
  return shared;
}

Words listed(const SharedMemory& shared) {
  Words out(shared.bytes.size() / 4);
  std::memcpy(out.data(), shared.bytes.data(), shared.bytes.size());
  return out;
}

/// From the three suffixes that start at `d`.
MmaTypes types_at(const std::vector<std::string>& parts, size_t d) {
  const std::map<std::string, Type> types = {{"f32", f32},   {"f16", f16},   {"bf16", bf16},
                                             {"tf32", tf32}, {"e4m3", e4m3}, {"e5m2", e5m2},
                                             {"s32", i32},   {"s8", i8},     {"s4", i4}};
  return {types.at(parts[d + 1]), types.at(parts[d + 2]), types.at(parts[d])};
}

TEST(Recordings, WarpInstructions) {
  const Json all = recordings("warp");
  ASSERT_EQ(all.size(), 19U);
  for (const Json& recording : all) {
    const auto parts = split(recording["instruction"], '.');
    if (parts[0] == "mma") {
      auto d = registers(words(recording["c"]));
      mma_sync(TensorCore::Unit::HopperMma, types_at(parts, 6),
               registers(words(recording["a"])).data(), registers(words(recording["b"])).data(),
               d.data());
      expect_output(recording, listed(d));
      continue;
    }
    SharedMemory shared = memory(words(recording["shared"]));
    const Register addresses = registers(words(recording["address"]))[0];
    auto matrices = registers(words(recording["registers"]));
    if (parts[0] == "ldmatrix") {
      ldmatrix(shared, addresses, parts[5] == "trans", matrices);
      expect_output(recording, listed(matrices));
    } else {
      stmatrix(shared, addresses, parts[5] == "trans", matrices);
      expect_output(recording, listed(shared));
    }
  }
}

void replay_wgmma(const Json& recording) {
  const auto parts = split(recording["instruction"], '.');
  const auto flags = split(recording["immediates"], ',');
  const bool a_in_registers = recording.contains("a");
  Wgmma op{.types = types_at(parts, 5), .n = std::stoi(parts[4].substr(4))};
  op.negate_a = !flags.empty() && flags[0] == "-1";
  op.negate_b = !flags.empty() && flags[1] == "-1";
  op.transpose_a = flags.size() == 4 && flags[2] == "1";
  op.transpose_b = flags.size() > 2 && flags.back() == "1";

  Words content = words(recording.value("shared_low", ""));
  content.resize(24576 / 4);
  for (const uint32_t word : words(recording["shared_high"])) content.push_back(word);
  const SharedMemory shared = memory(content);
  const auto descriptor = [&](const char* key, size_t step) {
    const Words halves = words(recording[key]);
    return halves[2 * step] | uint64_t{halves[2 * step + 1]} << 32;
  };

  const size_t steps = recording["steps"];
  Words out;
  for (int warp = 0; warp < 4; ++warp) {
    auto d = registers(words(recording["c"]), warp, 4);
    for (size_t step = 0; step < steps; ++step) {
      op.accumulate = step > 0 || recording["accumulate"] == 1;
      op.a_descriptor = a_in_registers ? 0 : descriptor("desc_a", step);
      op.b_descriptor = descriptor("desc_b", step);
      const auto a = registers(words(recording.value("a", "")), 4 * step + warp, 4 * steps);
      wgmma(op, warp, shared, a_in_registers ? a.data() : nullptr, d.data());
    }
    out = listed(d, out);
  }
  expect_output(recording, out);
}

TEST(Recordings, WgmmaLayouts) {
  const Json all = recordings("wgmma_layouts");
  ASSERT_EQ(all.size(), 58U);
  for (const Json& recording : all) replay_wgmma(recording);
}

TEST(Recordings, WgmmaArithmetic) {
  const Json all = recordings("wgmma_arithmetic");
  ASSERT_EQ(all.size(), 24U);
  for (const Json& recording : all) replay_wgmma(recording);
}

TEST(Recordings, Tma) {
  const Json all = recordings("tma");
  ASSERT_EQ(all.size(), 19U);
  for (const Json& recording : all) {
    ASSERT_EQ(recording["type"], 9);
    Words global = words(recording["global"]);
    SharedMemory shared = memory(words(recording["shared"]));
    const TensorMapSpec map{.base = global.data(),
                            .extents = {recording["columns"], recording["rows"]},
                            .stride_bytes = {0, recording["pitch"]},
                            .box = {recording["box_x"], recording["box_y"]},
                            .type = bf16,
                            .rank = 2,
                            .swizzle_bytes = recording["swizzle"],
                            .nan_fill = recording["nan_fill"] == 1};
    TensorCopy copy{
        .map = &map, .origin = {recording["x"], recording["y"]}, .address = recording["address"]};
    if (recording["operation"] == "store") copy.direction = TensorCopy::Store;
    if (recording["operation"] == "add") copy.direction = TensorCopy::Add;
    check_tensor_map(map);
    copy.check(shared);
    copy.perform(shared);
    expect_output(recording, copy.direction == TensorCopy::Load ? listed(shared) : global);
  }
}

}  // namespace
}  // namespace tilewright::sim
