// The simulator's conversions and float arithmetic, against the hardware. Each recording is a few
// lines of PTX: the moving of bits is done here, and all that involves a number by the simulator.
#include <map>

#include "recordings.h"
#include "sim/lanes.h"

namespace tilewright::sim {
namespace {

using Registers = std::vector<Register>;

Register run(LaneOp op, Type from, Type to, Registers operands) {
  operands.resize(4);
  op(operands.data(), {{3, to}, {0, from}, {1, from}, {2, from}});
  return operands[3];
}

Register convert(const Register& x, Type from, Type to) {
  return from == to ? x : run(conversion(from, to), from, to, {x});
}

Register compute(Op op, Type type, const Registers& operands) {
  return run(arithmetic(op, type), type, type, operands);
}

Register shift(Op op, const Register& x, int bits) {
  return compute(op, u32, {x, broadcast(bits)});
}

/// One of a packed pair, as an `f32`.
Register part(const Register& pair, Type type, int which) {
  const Register top = shift(Op::Shl, pair, 32 - type.bits * (which + 1));
  return convert(shift(Op::Shr, top, 32 - type.bits), type, f32);
}

Register pair(Type type, const Register& low, const Register& high) {
  return compute(Op::Or, u32,
                 {convert(low, f32, type), shift(Op::Shl, convert(high, f32, type), type.bits)});
}

Register permute(const Registers& in) {
  Register out{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t bytes = in[0].lanes[lane] | uint64_t{in[1].lanes[lane]} << 32;
    for (int i = 0; i < 4; ++i) {
      const uint32_t choice = in[2].lanes[lane] >> 4 * i;
      const auto byte = static_cast<int8_t>(bytes >> 8 * (choice & 7));
      out.lanes[lane] |= static_cast<uint32_t>((byte >> ((choice & 8) != 0 ? 7 : 0)) & 0xFF)
                         << 8 * i;
    }
  }
  return out;
}

Register execute(const std::vector<std::string>& opcode, const Registers& in) {
  static const std::map<std::string, Type> kPairs = {
      {"f16x2", f16}, {"bf16x2", bf16}, {"e4m3x2", e4m3}, {"e5m2x2", e5m2}};
  const std::string& name = opcode[0];
  const std::string& last = opcode.back();
  if (name == "mov" || last == "u16") return in[0];
  if (name == "prmt") return permute(in);
  if (name == "shl") return compute(Op::Shl, u32, in);
  if (name == "and") return compute(Op::And, u32, in);
  if (name == "lop3") return compute(Op::Or, u32, {compute(Op::And, u32, {in[0], in[1]}), in[2]});
  if (name != "cvt") {
    const Op op = name == "sub" ? Op::Sub : name == "mul" ? Op::Mul : Op::Fma;
    Registers low;
    Registers high;
    for (const Register& operand : in) {
      low.push_back(part(operand, kPairs.at(last), 0));
      high.push_back(part(operand, kPairs.at(last), 1));
    }
    return pair(kPairs.at(last), compute(op, f32, low), compute(op, f32, high));
  }
  const std::string& to = opcode[opcode.size() - 2];
  if (to == "s8") {
    const Register rounded = convert(compute(Op::Round, f32, in), f32, i32);
    return compute(Op::Min, i32,
                   {compute(Op::Max, i32, {rounded, broadcast(-128)}), broadcast(127)});
  }
  if (last == "f32") return pair(kPairs.at(to), in[1], in[0]);
  return pair(kPairs.at(to), part(in[0], kPairs.at(last), 0), part(in[0], kPairs.at(last), 1));
}

/// Runs the program for the 32 inputs from `first` on.
Register replay(const std::string& ptx, uint32_t low_mask, uint32_t first) {
  std::map<std::string, Register> named;
  for (uint32_t lane = 0, i = first; lane < kLanes; ++lane, ++i) {
    named["%0"].lanes[lane] = i << 16 | (mix(~i) & low_mask);
    named["%1"].lanes[lane] = mix(i);
  }
  for (std::string line : split(ptx, ';')) {
    std::erase(line, ',');
    std::vector<std::string> words = split(line, ' ');
    std::erase(words, "");
    if (words[1] == "{g") {
      named["h"] = shift(Op::Shr, named["%0"], 16);
      continue;
    }
    Registers in;
    for (const std::string& word : std::span(words).subspan(2)) {
      in.push_back(named.contains(word) ? named[word] : broadcast(std::stoul(word, nullptr, 0)));
    }
    named[words[1]] = execute(split(words[0], '.'), in);
  }
  return named["%0"];
}

TEST(Recordings, ConversionsAndPackedArithmetic) {
  int replayed = 0;
  for (const Json& recording : recordings("scalar")) {
    // The IR has no rounding to tf32: tensor cores are given `f32`, and ignore its low bits.
    if (recording["name"] == "A11 f32 to tf32") continue;
    Words out;
    for (uint32_t first = 0; first < 65536; first += kLanes) {
      const Register result = replay(recording["ptx"], recording["low_mask"], first);
      out.insert(out.end(), result.lanes.begin(), result.lanes.end());
    }
    expect_output(recording, out);
    ++replayed;
  }
  EXPECT_EQ(replayed, 34);
}

}  // namespace
}  // namespace tilewright::sim
