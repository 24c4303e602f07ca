#include "sim/memory.h"

#include <cmath>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

/// Memory that is addressed by bytes. Global memory is always defined, and has no such flags.
struct Bytes {
  uint8_t* data;
  uint8_t* undefined;
};

Bytes bytes_of(const Warp& warp, const Access& access) {
  if (access.buffer->scope == Scope::Global) return {warp.grid.globals[access.base].data, nullptr};
  SharedMemory& shared = warp.block.shared;
  return {shared.bytes.data() + access.base, shared.undefined.data() + access.base};
}

std::string join(const std::vector<int64_t>& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += format("{}{}", text.empty() ? "" : ", ", number);
  return text;
}

void check_indices(const Warp& warp, const Access& access, const std::vector<int64_t>& shape,
                   Mask lanes) {
  for (size_t d = 0; d < shape.size(); ++d) {
    const Value index = access.indices[d];
    // Nearly always no lane is outside, active or not, and that is quick to see.
    const auto limit = static_cast<uint32_t>(std::min<int64_t>(shape[d], INT32_MAX));
    uint32_t outside = index.words() - 1;
    for (const uint32_t i : warp[index].lanes) outside |= i >= limit ? 1 : 0;
    for_each_lane(outside != 0 ? lanes : 0, [&](int lane) {
      if (static_cast<uint64_t>(warp.integer(index, lane)) < static_cast<uint64_t>(shape[d]))
        return;
      warp.fail(lane, format("out of bounds: `{}` is outside its shape, ({})",
                             access.str(warp, lane), join(shape)));
    });
  }
}

/// Calls `visit(position, lanes)` for each set of active lanes that name the same registers.
template <class Visit>
void for_each_position(const Warp& warp, const Access& access, Visit visit) {
  if (access.fixed) return visit(*access.fixed, warp.active);
  const Positions positions = locate(warp, access, warp.active);
  for (Mask left = warp.active; left != 0;) {
    const int64_t position = positions[first_lane(left)];
    Mask alike = 0;
    for_each_lane(left, [&](int lane) { alike |= positions[lane] == position ? 1U << lane : 0; });
    visit(position, alike);
    left &= ~alike;
  }
}

/// Calls `use` with a zero of the unsigned type that moves the access, a word at most.
template <class Use>
void with_piece(const Access& access, Use use) {
  if (access.bits <= 8) return use(uint8_t{});
  if (access.bits == 16) return use(uint16_t{});
  use(uint32_t{});
}

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void check_stored(const Warp& warp, const Access& access, const Register* value) {
  if (access.buffer->scope != Scope::Global) return;
  Mask undefined = 0;
  for (int byte = 0; 8 * byte < access.bits; ++byte)
    undefined |= value[byte / 4].undefined[byte % 4];
  undefined &= warp.active;
  if (undefined == 0) return;
  warp.require_defined(undefined,
                       format("what is stored to `{}`", access.str(warp, first_lane(undefined))));
}

uint64_t combine(Intrinsic kind, Type type, bool flushes, uint64_t old, uint64_t operand) {
  if (!type.is_float()) {
    if (kind == Intrinsic::AtomicAdd) return old + operand;
    const uint64_t sign = type.is_signed_integer() ? uint64_t{1} << (type.bits - 1) : 0;
    return ((old ^ sign) < (operand ^ sign)) == (kind == Intrinsic::AtomicMin) ? old : operand;
  }
  const double a = decode(type, old);
  const double b = decode(type, operand);
  if (kind == Intrinsic::AtomicMax) return encode(type, std::fmax(a, b));
  if (kind == Intrinsic::AtomicMin) return encode(type, std::fmin(a, b));
  const auto flush = [&](double x) { return flushes && std::abs(x) < 0x1p-126 ? x * 0 : x; };
  return encode(type, flush(flush(a) + flush(b)));
}

}  // namespace

std::string Access::str(const Warp& warp, int lane) const {
  std::vector<int64_t> index;
  index.reserve(indices.size());
  for (const Value i : indices) index.push_back(warp.integer(i, lane));
  return format("{}[{}]", buffer->name, join(index));
}

Positions locate(const Warp& warp, const Access& access, Mask lanes) {
  const Scope scope = access.buffer->scope;
  const Grid::Global* global = scope == Scope::Global ? &warp.grid.globals[access.base] : nullptr;
  if (const Mask undefined = warp.undefined(access.offset) & lanes; undefined != 0) {
    warp.require_defined(undefined, format("an index into `{}`", access.buffer->name));
  }
  check_indices(warp, access, global != nullptr ? global->shape : access.shape, lanes);

  const int64_t limit = global != nullptr ? global->bits : access.storage_bits;
  const uint64_t start = 8 * (global != nullptr        ? reinterpret_cast<uintptr_t>(global->data)
                              : scope == Scope::Shared ? access.base
                                                       : 0);
  const int alignment = std::min(access.bits, scope == Scope::Local ? 32 : 128);
  const int element_bits = access.buffer->type.total_bits();
  Positions positions;
  for_each_lane(lanes, [&](int lane) {
    const int64_t offset = warp.integer(access.offset, lane);
    if (offset < 0 || offset > limit || offset * element_bits + access.bits > limit) {
      warp.fail(lane, format("out of bounds: {} bytes at `{}` are at element {} of a storage of {}",
                             (access.bits + 7) / 8, access.str(warp, lane), offset,
                             limit / element_bits));
    }
    positions[lane] = offset * element_bits;
    if (((start + positions[lane]) & (alignment - 1)) != 0) {
      warp.fail(lane, format("misaligned: `{}` is not at a multiple of {} bytes",
                             access.str(warp, lane), alignment / 8));
    }
  });
  return positions;
}

Register shared_addresses(const Warp& warp, const Access& access, Mask lanes) {
  TILE_CHECK(access.buffer->scope == Scope::Shared);
  const Positions positions = locate(warp, access, lanes);
  Register addresses{};
  for_each_lane(lanes,
                [&](int lane) { addresses.lanes[lane] = access.base + positions[lane] / 8; });
  return addresses;
}

Register* registers_at(const Warp& warp, const Access& access) {
  TILE_CHECK(access.buffer->scope == Scope::Local);
  if (access.fixed) return warp.file + access.base + *access.fixed / 32;
  warp.uniform(access.offset, "the number of a register");
  return warp.file + access.base + locate(warp, access, warp.active)[first_lane(warp.active)] / 32;
}

void load(const Warp& warp, const Access& access, Register* out) {
  const int words = (access.bits + 31) / 32;
  std::fill_n(out, words, Register{});
  if (access.buffer->scope == Scope::Local) {
    if (access.bits < 8) out->undefined[0] = warp.active;
    return for_each_position(warp, access, [&](int64_t position, Mask lanes) {
      copy_bits(out, 0, warp.file + access.base, position, access.bits, lanes);
    });
  }
  const Positions positions = locate(warp, access, warp.active);
  const Bytes memory = bytes_of(warp, access);
  with_piece(access, [&]<class Piece>(Piece) {
    for_each_lane(warp.active, [&](int lane) {
      for (int word = 0; word < words; ++word) {
        const int64_t at = positions[lane] / 8 + int64_t{4} * word;
        const auto piece = read<Piece>(memory.data + at);
        out[word].lanes[lane] = access.bits < 8 ? piece >> positions[lane] % 8 & 0xF : piece;
        if (memory.undefined == nullptr || read<Piece>(memory.undefined + at) == 0) continue;
        for (int byte = 0; byte < int{sizeof(Piece)}; ++byte) {
          out[word].mark(lane, byte, memory.undefined[at + byte] != 0);
        }
      }
    });
  });
}

void store(const Warp& warp, const Access& access, const Register* value) {
  if (access.buffer->scope == Scope::Local) {
    return for_each_position(warp, access, [&](int64_t position, Mask lanes) {
      copy_bits(warp.file + access.base, position, value, 0, access.bits, lanes);
    });
  }
  const Positions positions = locate(warp, access, warp.active);
  check_stored(warp, access, value);
  const Bytes memory = bytes_of(warp, access);
  bool changed = false;
  with_piece(access, [&]<class Piece>(Piece) {
    for_each_lane(warp.active, [&](int lane) {
      for (int word = 0; 32 * word < access.bits; ++word) {
        const int64_t at = positions[lane] / 8 + int64_t{4} * word;
        const auto old = read<Piece>(memory.data + at);
        auto piece = static_cast<Piece>(value[word].lanes[lane]);
        if (const int shift = positions[lane] % 8; access.bits < 8) {
          piece = (old & ~(0xF << shift)) | (piece & 0xF) << shift;
        }
        changed |= piece != old;
        std::memcpy(memory.data + at, &piece, sizeof piece);
        for (int byte = 0; memory.undefined != nullptr && byte < int{sizeof piece}; ++byte) {
          uint8_t& undefined = memory.undefined[at + byte];
          undefined = value[word].undefined[byte] >> lane & (access.bits < 8 ? undefined : 1);
        }
      }
    });
  });
  warp.grid.changes += changed ? 1 : 0;
}

void compute_address(const Warp& warp, const Access& access, Value out) {
  const bool global = access.buffer->scope == Scope::Global;
  const uint64_t start =
      global ? reinterpret_cast<uintptr_t>(bytes_of(warp, access).data) : access.base;
  const Mask undefined = warp.undefined(access.offset);
  for_each_lane(warp.active, [&](int lane) {
    const auto bits =
        static_cast<uint64_t>(warp.integer(access.offset, lane)) * access.buffer->type.total_bits();
    warp.set(out, lane, start + (static_cast<int64_t>(bits) >> 3), has(undefined, lane));
  });
}

void update_atomically(const Warp& warp, Intrinsic kind, const Access& access, Value value,
                       std::optional<Value> old) {
  const Type type = value.type.scalar();
  TILE_CHECK(access.buffer->in_memory() && type.bits >= 8);
  const Positions positions = locate(warp, access, warp.active);
  check_stored(warp, access, &warp[value]);
  const Bytes memory = bytes_of(warp, access);
  const bool flushes = type == f32 && access.buffer->scope == Scope::Global;
  const Mask undefined_values = warp.undefined(value);
  const int size = type.bytes();

  for_each_lane(warp.active, [&](int lane) {
    const int64_t at = positions[lane] / 8;
    const int total = value.type.bytes();
    uint8_t* flags = memory.undefined == nullptr ? nullptr : memory.undefined + at;
    const bool was_undefined = flags != nullptr && std::memchr(flags, 1, total) != nullptr;
    if (flags != nullptr)
      std::memset(flags, was_undefined || has(undefined_values, lane) ? 1 : 0, total);
    if (old) {
      uint64_t before = 0;
      std::memcpy(&before, memory.data + at, std::min(total, 8));
      warp.set(*old, lane, before, was_undefined);
    }
    for (int byte = 0; byte < total; byte += size) {
      const uint64_t operand = warp.bits({value.index + byte / 4, type}, lane) >> 8 * (byte % 4);
      uint64_t before = 0;
      std::memcpy(&before, memory.data + at + byte, size);
      const uint64_t after =
          combine(kind, type, flushes, before, operand & ~uint64_t{0} >> (64 - type.bits));
      std::memcpy(memory.data + at + byte, &after, size);
      warp.grid.changes += after != before ? 1 : 0;
    }
  });
}

}  // namespace tilewright::sim
