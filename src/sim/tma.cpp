#include "sim/tma.h"

#include <algorithm>
#include <cstring>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

constexpr int kPiece = TensorCopy::kPiece;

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

/// The offset of the tensor's row that holds row `row` of the box, unless it lies outside.
std::optional<int64_t> find_row(const TensorCopy& copy, int row) {
  const TensorMapSpec& map = *copy.map;
  int64_t offset = 0;
  for (int d = 1; d < map.rank; row /= map.box[d++]) {
    const int64_t index = int64_t{copy.origin[d]} + row % map.box[d];
    if (index < 0 || index >= map.extents[d]) return std::nullopt;
    offset += index * map.stride_bytes[d];
  }
  return offset;
}

}  // namespace

void check_tensor_map(const TensorMapSpec& map) {
  const auto require = [](bool holds, std::string_view rule, int64_t value) {
    if (!holds) throw Fault(format("in a tensor map {}, not {}", rule, value));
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
    throw Fault(Check::Alignment,
                format("a TMA tile is at shared byte {}, not a multiple of 128", address));
  }
  if (end() > shared.bytes.size()) {
    throw Fault(Check::Bounds, format("a TMA tile ends at shared byte {}, but the block has {}",
                                      end(), shared.bytes.size()));
  }
  if (int64_t{origin[0]} * map->type.bytes() % kPiece != 0) {
    throw Fault(Check::Alignment,
                format("a TMA box starts at column {}, not on 16 bytes", origin[0]));
  }
  if (direction != Load && *std::min_element(origin.begin(), origin.begin() + map->rank) < 0) {
    throw Fault(Check::Bounds, "a TMA store starts at a negative coordinate");
  }
}

void TensorCopy::for_each_piece(FunctionRef<void(const Piece&)> visit) const {
  const int width = row_bytes(*map);
  const int rows = bytes() / width;
  const int64_t first = int64_t{origin[0]} * map->type.bytes();
  const int64_t limit = map->extents[0] * map->type.bytes();
  for (int row = 0; row < rows; ++row) {
    const std::optional<int64_t> start = find_row(*this, row);
    for (int at = 0; at < width; at += kPiece) {
      const int64_t column = first + at;
      const int64_t inside =
          !start || column < 0 ? 0 : std::clamp<int64_t>(limit - column, 0, kPiece);
      visit({swizzled(address + row * pitch(*map) + at, map->swizzle_bytes),
             start.value_or(0) + column, static_cast<int>(inside)});
    }
  }
}

std::array<uint8_t, TensorCopy::kPiece> TensorCopy::loaded(const Piece& piece) const {
  std::array<uint16_t, kPiece / 2> values{};
  values.fill(map->nan_fill ? 0x7FF7 : 0);
  if (piece.inside > 0)
    std::memcpy(values.data(), static_cast<uint8_t*>(map->base) + piece.offset, piece.inside);
  return std::bit_cast<std::array<uint8_t, kPiece>>(values);
}

bool TensorCopy::perform(SharedMemory& shared) const {
  bool wrote_undefined = false;
  for_each_piece([&](const Piece& piece) {
    uint8_t* values = &shared.bytes[piece.address];
    uint8_t* flags = &shared.undefined[piece.address];
    if (direction == Load) {
      std::ranges::copy(loaded(piece), values);
      std::fill_n(flags, kPiece, 0);
    }
    if (piece.inside == 0) return;
    uint8_t* global = static_cast<uint8_t*>(map->base) + piece.offset;
    if (direction == Store) std::memcpy(global, values, kPiece);
    if (direction == Add) add_piece(map->type, global, values);
    wrote_undefined |= direction != Load && std::memchr(flags, 1, piece.inside) != nullptr;
    if (undefined == nullptr) return;
    direction == Load ? std::copy_n(undefined + piece.offset, piece.inside, flags)
                      : std::copy_n(flags, piece.inside, undefined + piece.offset);
  });
  return wrote_undefined;
}

}  // namespace tilewright::sim
