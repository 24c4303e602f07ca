#include "sim/tma.h"

#include <algorithm>
#include <cstring>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

/// TMA moves, swizzles and clips stores in units of this many bytes.
constexpr int kPiece = 16;

int row_bytes(const TensorMapSpec& map) { return map.box[0] * map.type.bytes(); }

/// Under a swizzle, the rows of a narrower box are still a whole width apart.
int pitch(const TensorMapSpec& map) { return std::max<int>(row_bytes(map), map.swizzle_bytes); }

void add_piece(Type type, uint8_t* total, const uint8_t* addend) {
  const int size = type.bytes();
  for (int at = 0; at < kPiece; at += size) {
    uint64_t x = 0;
    uint64_t y = 0;
    std::memcpy(&x, total + at, size);
    std::memcpy(&y, addend + at, size);
    x = type.is_float() ? encode(type, decode(type, x) + decode(type, y)) : x + y;
    std::memcpy(total + at, &x, size);
  }
}

/// The start of the tensor's row that holds row `row` of the box; null if it lies outside.
uint8_t* find_row(const TensorCopy& copy, int row) {
  const TensorMapSpec& map = *copy.map;
  int64_t offset = 0;
  for (int d = 1; d < map.rank; row /= map.box[d++]) {
    const int64_t index = int64_t{copy.origin[d]} + row % map.box[d];
    if (index < 0 || index >= map.extents[d]) return nullptr;
    offset += index * map.stride_bytes[d];
  }
  return static_cast<uint8_t*>(map.base) + offset;
}

}  // namespace

void check_tensor_map(const TensorMapSpec& map) {
  const auto require = [](bool holds, std::string_view rule, int64_t value) {
    if (!holds) throw Fault(format("invalid tensor map: {}, not {}", rule, value));
  };
  require(map.rank >= 1 && map.rank <= TensorMapSpec::kMaxRank, "the rank is 1 to 5", map.rank);
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(map.base) % kPiece);
  require(misalignment == 0, "the address modulo 16 is 0", misalignment);
  for (int d = 0; d < map.rank; ++d) {
    const int64_t extent = map.extents[d];
    const int64_t stride = d == 0 ? 0 : map.stride_bytes[d];
    require(extent >= 1 && extent <= int64_t{1} << 32, "an extent is 1 to 2^32", extent);
    require(stride >= 0 && stride < int64_t{1} << 40 && stride % kPiece == 0,
            "a stride is a multiple of 16 bytes, below 2^40", stride);
    require(map.box[d] >= 1 && map.box[d] <= 256, "a side of the box is 1 to 256", map.box[d]);
  }
  const int width = map.swizzle_bytes;
  require(width == 16 || width == 32 || width == 64 || width == 128,
          "a swizzle is 32, 64 or 128 bytes wide", width);
  require(row_bytes(map) % kPiece == 0 && (width == 16 || row_bytes(map) <= width),
          "a row of the box is a multiple of 16 bytes, within the swizzle", row_bytes(map));
}

int TensorCopy::bytes() const {
  int total = map->type.bytes();
  for (int d = 0; d < map->rank; ++d) total *= map->box[d];
  return total;
}

uint32_t TensorCopy::end() const { return address + bytes() / row_bytes(*map) * pitch(*map); }

void TensorCopy::check(const SharedMemory& shared) const {
  if (address % 128 != 0) {
    throw Fault(
        format("misaligned: a TMA tile is at shared byte {}, not a multiple of 128", address));
  }
  if (end() > shared.bytes.size()) {
    throw Fault(format("out of bounds: a TMA tile ends at shared byte {}, but the block has {}",
                       end(), shared.bytes.size()));
  }
  if (int64_t{origin[0]} * map->type.bytes() % kPiece != 0) {
    throw Fault(format("misaligned: a TMA box starts at column {}, not on 16 bytes", origin[0]));
  }
  if (direction != Load && *std::min_element(origin.begin(), origin.begin() + map->rank) < 0) {
    throw Fault("out of bounds: a TMA store starts at a negative coordinate");
  }
}

void TensorCopy::poison(SharedMemory& shared) const {
  const uint32_t last = end();
  for (uint32_t row = address; row < last; row += pitch(*map)) {
    for (int at = 0; at < row_bytes(*map); at += kPiece) {
      shared.poison(swizzled(row + at, map->swizzle_bytes), kPiece);
    }
  }
}

bool TensorCopy::perform(SharedMemory& shared) const {
  const int width = row_bytes(*map);
  const int rows = bytes() / width;
  const int64_t first = int64_t{origin[0]} * map->type.bytes();
  const int64_t limit = map->extents[0] * map->type.bytes();
  std::array<uint16_t, kPiece / 2> fill{};
  fill.fill(map->nan_fill ? 0x7FF7 : 0);

  bool wrote_undefined = false;
  for (int row = 0; row < rows; ++row) {
    uint8_t* global = find_row(*this, row);
    for (int at = 0; at < width; at += kPiece) {
      const uint32_t place = swizzled(address + row * pitch(*map) + at, map->swizzle_bytes);
      uint8_t* piece = &shared.bytes[place];
      uint8_t* undefined = &shared.undefined[place];
      const int64_t column = first + at;
      const int64_t inside =
          global == nullptr || column < 0 ? 0 : std::clamp<int64_t>(limit - column, 0, kPiece);
      if (direction == Load) {
        std::memcpy(piece, fill.data(), kPiece);
        std::memset(undefined, 0, kPiece);
      }
      if (inside == 0) continue;
      if (direction == Load) std::memcpy(piece, global + column, inside);
      if (direction == Store) std::memcpy(global + column, piece, kPiece);
      if (direction == Add) add_piece(map->type, global + column, piece);
      wrote_undefined |= direction != Load && std::memchr(undefined, 1, inside) != nullptr;
    }
  }
  return wrote_undefined;
}

}  // namespace tilewright::sim
