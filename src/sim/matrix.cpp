#include "sim/matrix.h"

#include <algorithm>
#include <cstring>

#include "support/check.h"

namespace tilewright::sim {
namespace {

using Line = TensorCore::Line;
constexpr int kRows = TensorCore::kRows;

/// Rows of A, or columns of B, with a bit for each that holds something undefined.
template <int N>
struct Lines {
  std::array<Line, N> lines;
  uint32_t undefined = 0;
};

template <int N>
Lines<N> from_registers(const Register* registers) {
  constexpr int kGroups = N / 8;
  Lines<N> out;
  for (int r = 0; r < 2 * kGroups; ++r) {
    const Mask undefined = registers[r].any_undefined();
    for (int lane = 0; lane < kLanes; ++lane) {
      const int line = lane / 4 + 8 * (r % kGroups);
      out.lines[line][lane % 4 + 4 * (r / kGroups)] = registers[r].lanes[lane];
      out.undefined |= (undefined >> lane & 1) << line;
    }
  }
  return out;
}

/// A matrix descriptor, taken apart.
struct Descriptor {
  uint32_t start, leading, stride, base, width;

  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3FFF) << 4),
        leading((bits >> 16 & 0x3FFF) << 4),
        stride((bits >> 32 & 0x3FFF) << 4),
        base((bits >> 49 & 7) << 7),
        width(bits >> 62 == 0 ? 16 : 256 >> (bits >> 62)) {}

  /// Of byte `b` along K in row or column `i`.
  uint32_t k_major(uint32_t i, uint32_t b) const {
    return place(i / 8 * stride + i % 8 * width + (width == 16 ? b / 16 * leading + b % 16 : b));
  }
  /// Of byte `c` along M or N at depth `k`.
  uint32_t mn_major(uint32_t c, uint32_t k) const {
    const auto [across, down] =
        width == 16 ? std::pair(stride, leading) : std::pair(leading, stride);
    return place(c / width * across + c % width + k % 8 * width + k / 8 * down);
  }
  uint32_t place(uint32_t offset) const { return swizzled(start + offset - base, width) + base; }
};

/// Either way round, the hardware reads aligned runs of 16 bytes.
template <int N>
Lines<N> from_shared(const SharedMemory& shared, const Descriptor& matrix, bool mn_major,
                     int first) {
  Lines<N> out;
  const auto read = [&](uint32_t address, void* values, void* undefined) {
    if (size_t{address} + 16 > shared.bytes.size()) {
      throw Fault(Check::Bounds, format("wgmma reads shared byte {}, but the block has {}", address,
                                        shared.bytes.size()));
    }
    std::memcpy(values, &shared.bytes[address], 16);
    std::memcpy(undefined, &shared.undefined[address], 16);
  };
  for (int i = 0; !mn_major && i < N; ++i) {
    std::array<uint64_t, 4> undefined{};
    read(matrix.k_major(first + i, 0), out.lines[i].data(), undefined.data());
    read(matrix.k_major(first + i, 16), &out.lines[i][4], &undefined[2]);
    if ((undefined[0] | undefined[1] | undefined[2] | undefined[3]) != 0) out.undefined |= 1U << i;
  }
  for (int i = 0; mn_major && i < N; i += 8) {
    for (int k = 0; k < 16; ++k) {
      std::array<uint16_t, 8> values{};
      std::array<uint16_t, 8> undefined{};
      read(matrix.mn_major(2 * (first + i), k), values.data(), undefined.data());
      for (int j = 0; j < 8; ++j) {
        uint32_t& word = out.lines[i + j][k / 2];
        word = k % 2 == 0 ? values[j] : word | uint32_t{values[j]} << 16;
        if (undefined[j] != 0) out.undefined |= 1U << (i + j);
      }
    }
  }
  return out;
}

/// Adds eight columns into their accumulator: four registers, or two that hold pairs of f16.
void multiply(const TensorCore& core, uint32_t undefined_rows, const Lines<8>& b, bool half,
              Register* d) {
  for (int n = 0; n < 8; ++n) {
    Register& upper = d[half ? 0 : n % 2];
    Register& lower = d[half ? 1 : 2 + n % 2];
    const int shift = half ? 16 * (n % 2) : 0;
    const uint32_t bits = half ? 0xFFFFU << shift : ~0U;
    TensorCore::Column column;
    for (int g = 0; g < 8; ++g) {
      column[g] = (upper.lanes[4 * g + n / 2] & bits) >> shift;
      column[g + 8] = (lower.lanes[4 * g + n / 2] & bits) >> shift;
    }
    core.accumulate(b.lines[n], column);
    for (int g = 0; g < 8; ++g) {
      const int lane = 4 * g + n / 2;
      upper.lanes[lane] = (upper.lanes[lane] & ~bits) | column[g] << shift;
      lower.lanes[lane] = (lower.lanes[lane] & ~bits) | column[g + 8] << shift;
    }

    const uint32_t rows = has(b.undefined, n) ? ~0U : undefined_rows;
    for (int row = 0; rows != 0 && row < kRows; ++row) {
      for (int byte = shift / 8; has(rows, row) && byte < (half ? shift / 8 + 2 : 4); ++byte) {
        (row < 8 ? upper : lower).mark(4 * (row % 8) + n / 2, byte, true);
      }
    }
  }
}

void check_operands(const Wgmma& op, bool a_in_registers) {
  const auto [a, b, d] = op.types;
  if (op.n < 8 || op.n > 256 || op.n % (a.is_integer() && op.n > 24 ? 16 : 8) != 0) {
    throw Fault(format("there is no wgmma on {} with N = {}", a.name(), op.n));
  }
  if (a.bits != b.bits || a.bits < 8 || (a.bits == 16 && a != b)) {
    throw Fault(format("there is no wgmma on {} and {}", a.name(), b.name()));
  }
  if (((op.transpose_a || op.transpose_b) && a.bits != 16) || (op.transpose_a && a_in_registers)) {
    throw Fault("wgmma transposes only 16-bit operands in shared memory");
  }
}

/// Calls `move(register, lane, byte of the register, address)` for each 16-bit element.
template <class Move>
void for_each_element(const SharedMemory& shared, const Register& addresses, bool transpose,
                      int count, Move move) {
  for (int j = 0; j < count; ++j) {
    for (int row = 0; row < 8; ++row) {
      const uint32_t address = addresses.lanes[8 * j + row];
      if (address % 16 != 0 || size_t{address} + 16 > shared.bytes.size()) {
        throw Fault(address % 16 != 0 ? Check::Alignment : Check::Bounds,
                    format("lane {} puts a row of 16 bytes at shared byte {} of {}", 8 * j + row,
                           address, shared.bytes.size()));
      }
      for (int column = 0; column < 8; ++column) {
        const auto [g, i] = transpose ? std::pair(column, row) : std::pair(row, column);
        move(j, 4 * g + i / 2, 2 * (i % 2), address + 2 * column);
      }
    }
  }
}

uint8_t* bytes_of(Register& r, int lane) { return reinterpret_cast<uint8_t*>(&r.lanes[lane]); }

}  // namespace

void mma_sync(TensorCore::Unit unit, MmaTypes types, const Register* a, const Register* b,
              Register* d) {
  const Lines<kRows> rows = from_registers<kRows>(a);
  const TensorCore core(unit, types, rows.lines);
  multiply(core, rows.undefined, from_registers<8>(b), types.d == f16, d);
}

void wgmma(const Wgmma& op, int warp, const SharedMemory& shared, const Register* a, Register* d) {
  check_operands(op, a != nullptr);
  Lines<kRows> rows = a != nullptr ? from_registers<kRows>(a)
                                   : from_shared<kRows>(shared, Descriptor(op.a_descriptor),
                                                        op.transpose_a, kRows * warp);
  if (op.negate_a != op.negate_b) {
    const uint32_t signs = op.types.a.bits == 8    ? 0x80808080
                           : op.types.a.bits == 16 ? 0x80008000
                                                   : 0x80000000;
    for (Line& line : rows.lines) {
      for (uint32_t& word : line) word ^= signs;
    }
  }
  const TensorCore core(TensorCore::Unit::Wgmma, op.types, rows.lines);
  const Descriptor b(op.b_descriptor);
  const bool half = op.types.d == f16;
  const int registers = half ? 2 : 4;
  for (int n = 0; n < op.n; n += 8, d += registers) {
    if (!op.accumulate) std::fill_n(d, registers, Register{});
    multiply(core, rows.undefined, from_shared<8>(shared, b, op.transpose_b, n), half, d);
  }
}

void for_each_piece(const Wgmma& op, int warp, bool a_in_registers,
                    FunctionRef<void(uint32_t)> visit) {
  const auto visit_lines = [&](uint64_t descriptor, bool mn_major, int first, int count) {
    const Descriptor matrix(descriptor);
    for (int piece = 0; piece < 2 * count; ++piece) {
      visit(mn_major ? matrix.mn_major(2 * first + piece / 16 * 16, piece % 16)
                     : matrix.k_major(first + piece / 2, piece % 2 * 16));
    }
  };
  if (!a_in_registers) visit_lines(op.a_descriptor, op.transpose_a, kRows * warp, kRows);
  visit_lines(op.b_descriptor, op.transpose_b, 0, op.n);
}

void ldmatrix(const SharedMemory& shared, const Register& addresses, bool transpose,
              std::span<Register> matrices) {
  std::ranges::fill(matrices, Register{});
  for_each_element(shared, addresses, transpose, static_cast<int>(matrices.size()),
                   [&](int j, int lane, int byte, uint32_t address) {
                     std::memcpy(bytes_of(matrices[j], lane) + byte, &shared.bytes[address], 2);
                     matrices[j].undefined[byte] |= Mask{shared.undefined[address]} << lane;
                     matrices[j].undefined[byte + 1] |= Mask{shared.undefined[address + 1]} << lane;
                   });
}

void stmatrix(SharedMemory& shared, const Register& addresses, bool transpose,
              std::span<const Register> matrices) {
  for_each_element(shared, addresses, transpose, static_cast<int>(matrices.size()),
                   [&](int j, int lane, int byte, uint32_t address) {
                     for (int i = 0; i < 2; ++i) {
                       shared.bytes[address + i] = matrices[j].lanes[lane] >> 8 * (byte + i);
                       shared.undefined[address + i] = matrices[j].undefined[byte + i] >> lane & 1;
                     }
                   });
}

}  // namespace tilewright::sim
