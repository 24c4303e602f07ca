#include "sim/memory.h"

#include <cmath>

#include <sys/mman.h>
#include <unistd.h>
#include "sim/registers.h"
#include "sim/watcher.h"
#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

/// Memory that is addressed by bytes. A tensor that the caller brings has no flags: it is all
/// defined.
struct Bytes {
  uint8_t* data;
  uint8_t* undefined;
};

Bytes bytes_of(const Warp& warp, const Access& access) {
  if (access.buffer->scope == Scope::Global)
    return {warp.grid.globals[access.base].data, warp.grid.globals[access.base].undefined};
  SharedMemory& shared = warp.addressed->shared;
  return {shared.bytes.data() + access.base, shared.undefined.data() + access.base};
}

std::string join(std::span<const int64_t> numbers) {
  std::string text;
  for (const int64_t number : numbers) text += format("{}{}", text.empty() ? "" : ", ", number);
  return text;
}

std::vector<int64_t> index_of(const Warp& warp, const Access& access, int lane) {
  std::vector<int64_t> index;
  index.reserve(access.indices.size());
  for (const Value i : access.indices) index.push_back(warp.integer(i, lane));
  return index;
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
      report_index(warp, lane, access.buffer->name, index_of(warp, access, lane), shape);
    });
  }
}

/// A stray pointer must not bring the process down.
void check_mapped(const Warp& warp, const Access& access, int lane, uintptr_t address) {
  static const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  const uintptr_t page = address / page_bytes * page_bytes;
  if (warp.grid.mapped_pages.contains(page)) return;
  // `explain` copies the tensors, but not what they point to.
  if (warp.grid.survey != nullptr ||
      msync(byte_at(nullptr, static_cast<int64_t>(page)), 1, MS_ASYNC) != 0) {
    warp.fail(Check::Bounds, lane,
              format("`{}` leads to the address {:#x}, where there is no memory",
                     access.buffer->name, address));
  }
  warp.grid.mapped_pages.insert(page);
}

void count_traffic(const Warp& warp, const Access& access, uint64_t start_bits,
                   const Positions& positions, Mask lanes) {
  Traffic& traffic = warp.grid.survey->at(warp.current->loc);
  std::array<int64_t, kLanes> by_lane{};
  by_lane.fill(-1);
  std::vector<uint64_t> addresses;
  for_each_lane(lanes, [&](int lane) {
    by_lane[lane] =
        static_cast<int64_t>(addresses.emplace_back((start_bits + positions[lane]) / 8));
  });
  const int bytes = (access.bits + 7) / 8;
  access.buffer->scope == Scope::Shared ? traffic.add_shared(by_lane, bytes)
                                        : traffic.add_global(std::move(addresses), bytes);
}

/// Calls `use(position, lanes)` for each set of active lanes that name the same registers.
template <class Visit>
void for_each_position(Warp& warp, const Access& access, bool writes, Visit use) {
  const auto visit = [&](int64_t position, Mask lanes) {
    touch_registers(warp, access, position, writes);
    use(position, lanes);
  };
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
  const bool is_shared = access.buffer->scope == Scope::Shared;
  if (!is_shared && warp.grid.globals[access.base].is_scratch) return;
  for (int byte = 0; 8 * byte < access.bits; ++byte) {
    const Mask undefined = value[byte / 4].undefined[byte % 4] & warp.active;
    if (undefined == 0) continue;
    if (is_shared) return void(warp.block.stored_origin = value[byte / 4].origin);
    const int lane = first_lane(undefined);
    const int64_t further = 8 * byte / access.buffer->type.total_bits();
    return warp.report_undefined(lane, value[byte / 4].origin,
                                 format("what is stored to `{}`", access.str(warp, lane, further)));
  }
}

/// Notes which element made a load undefined.
void blame_load(Warp& warp, const Access& access, Register* out) {
  for (int byte = 0; 8 * byte < access.bits; ++byte) {
    const Mask undefined = out[byte / 4].undefined[byte % 4];
    if (undefined == 0) continue;
    const int64_t further = 8 * byte / access.buffer->type.total_bits();
    const uint32_t origin =
        warp.blame(format("`{}`", access.str(warp, first_lane(undefined), further)));
    for (int word = 0; 32 * word < access.bits; ++word) out[word].origin = origin;
    return;
  }
}

uint64_t combine(Intrinsic kind, Type type, bool flushes, uint64_t old, uint64_t operand) {
  if (kind == Intrinsic::AtomicOr) return old | operand;
  if (kind == Intrinsic::AtomicSwap) return operand;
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

void watch_atomic(Warp& warp, const Access& access, const Positions& positions, MemoryOrder order) {
  const Watcher watcher(warp, access);
  if (watcher.is_idle()) return;
  const bool acquires = order != MemoryOrder::Relaxed && order != MemoryOrder::Release;
  const bool releases = order != MemoryOrder::Relaxed && order != MemoryOrder::Acquire;
  for_each_lane(warp.active, [&](int lane) {
    if (acquires) subscribe(warp, watcher.channel(positions[lane]));
    watcher.update(lane, positions[lane], access.bits);
  });
  if (!releases) return;
  const Clock all = publish(warp);
  for_each_lane(warp.active, [&](int lane) { watcher.channel(positions[lane]).join(all); });
}

}  // namespace

std::string Access::str(const Warp& warp, int lane, int64_t further) const {
  std::vector<int64_t> index = index_of(warp, *this, lane);
  if (!index.empty()) index.back() += further;
  if (buffer->is_addressed && !index.empty()) index.erase(index.begin());
  return format("{}[{}]", buffer->name, join(index));
}

void report_index(const Warp& warp, int lane, std::string_view buffer,
                  std::span<const int64_t> index, std::span<const int64_t> shape) {
  warp.report(Check::Bounds, lane,
              format("`{}[{}]` is outside its shape, ({})", buffer, join(index), join(shape)));
}

Positions locate(const Warp& warp, const Access& access, Mask lanes) {
  const Scope scope = access.buffer->scope;
  const Grid::Global* global = scope == Scope::Global ? &warp.grid.globals[access.base] : nullptr;
  if (const Mask undefined = warp.undefined(access.offset) & lanes; undefined != 0) {
    warp.report_undefined(first_lane(undefined), warp[access.offset].origin,
                          format("an index into `{}`", access.buffer->name));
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
      const std::string message =
          format("{} bytes at `{}` are at element {} of a storage of {}", (access.bits + 7) / 8,
                 access.str(warp, lane), offset, limit / element_bits);
      // A GPU lets a block stray anywhere in its own shared memory.
      const double bit = 8.0 * access.base + static_cast<double>(offset) * element_bits;
      const bool is_harmless =
          scope == Scope::Shared && element_bits >= 8 && bit >= 0 &&
          bit + access.bits <= 8.0 * static_cast<double>(warp.code.shared_bytes);
      if (!is_harmless) warp.fail(Check::Bounds, lane, message);
      warp.report(Check::Bounds, lane, message);
    }
    positions[lane] = offset * element_bits;
    if (access.buffer->is_addressed) check_mapped(warp, access, lane, positions[lane] / 8);
    if (((start + positions[lane]) & (alignment - 1)) != 0) {
      warp.fail(
          Check::Alignment, lane,
          format("`{}` is not at a multiple of {} bytes", access.str(warp, lane), alignment / 8));
    }
  });
  if (warp.grid.survey != nullptr && access.moves_data && scope != Scope::Local)
    count_traffic(warp, access, start, positions, lanes);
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

void load(Warp& warp, const Access& access, Register* out) {
  const int words = (access.bits + 31) / 32;
  std::fill_n(out, words, Register{});
  if (access.buffer->scope == Scope::Local) {
    if (access.bits < 8) out->undefined[0] = warp.active;
    return for_each_position(warp, access, false, [&](int64_t position, Mask lanes) {
      copy_bits(out, 0, warp.file + access.base, position, access.bits, lanes);
    });
  }
  const Positions positions = locate(warp, access, warp.active);
  const Bytes memory = bytes_of(warp, access);
  if (const Watcher watcher(warp, access); !watcher.is_idle())
    for_each_lane(warp.active, [&](int lane) { watcher.read(lane, positions[lane], access.bits); });
  with_piece(access, [&]<class Piece>(Piece) {
    for_each_lane(warp.active, [&](int lane) {
      for (int word = 0; word < words; ++word) {
        const int64_t at = positions[lane] / 8 + int64_t{4} * word;
        const auto piece = read<Piece>(byte_at(memory.data, at));
        out[word].lanes[lane] = access.bits < 8 ? piece >> positions[lane] % 8 & 0xF : piece;
        if (memory.undefined == nullptr || read<Piece>(memory.undefined + at) == 0) continue;
        for (int byte = 0; byte < int{sizeof(Piece)}; ++byte) {
          out[word].mark(lane, byte, memory.undefined[at + byte] != 0);
        }
      }
    });
  });
  blame_load(warp, access, out);
}

void store(Warp& warp, const Access& access, const Register* value) {
  if (access.buffer->scope == Scope::Local) {
    return for_each_position(warp, access, true, [&](int64_t position, Mask lanes) {
      copy_bits(warp.file + access.base, position, value, 0, access.bits, lanes);
    });
  }
  const Positions positions = locate(warp, access, warp.active);
  check_stored(warp, access, value);
  const Bytes memory = bytes_of(warp, access);
  const Watcher watcher(warp, access);
  bool changed = false;
  with_piece(access, [&]<class Piece>(Piece) {
    for_each_lane(warp.active, [&](int lane) {
      for (int word = 0; 32 * word < access.bits; ++word) {
        const int64_t at = positions[lane] / 8 + int64_t{4} * word;
        const auto old = read<Piece>(byte_at(memory.data, at));
        auto piece = static_cast<Piece>(value[word].lanes[lane]);
        if (const int shift = positions[lane] % 8; access.bits < 8) {
          piece = (old & ~(0xF << shift)) | (piece & 0xF) << shift;
        }
        changed |= piece != old;
        std::memcpy(byte_at(memory.data, at), &piece, sizeof piece);
        for (int byte = 0; memory.undefined != nullptr && byte < int{sizeof piece}; ++byte) {
          uint8_t& undefined = memory.undefined[at + byte];
          undefined = value[word].undefined[byte] >> lane & (access.bits < 8 ? undefined : 1);
        }
      }
      const auto low = static_cast<uint8_t>(value->lanes[lane]);
      watcher.write(lane, positions[lane], access.bits,
                    access.bits < 8 ? &low : byte_at(memory.data, positions[lane] / 8));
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

void update_atomically(Warp& warp, Intrinsic kind, MemoryOrder order, const Access& access,
                       Value value, std::optional<Value> old) {
  const Type type = value.type.scalar();
  TILE_CHECK(access.buffer->in_memory() && type.bits >= 8);
  const Positions positions = locate(warp, access, warp.active);
  check_stored(warp, access, &warp[value]);
  const Bytes memory = bytes_of(warp, access);
  watch_atomic(warp, access, positions, order);
  const bool is_output =
      access.buffer->scope == Scope::Global && !warp.grid.globals[access.base].is_scratch;
  const bool flushes = type == f32 && access.buffer->scope == Scope::Global;
  const Mask undefined_values = warp.undefined(value);
  const int size = type.bytes();

  for_each_lane(warp.active, [&](int lane) {
    const int64_t at = positions[lane] / 8;
    const int total = value.type.bytes();
    uint8_t* flags = memory.undefined == nullptr ? nullptr : memory.undefined + at;
    const bool is_replaced = kind == Intrinsic::AtomicSwap && !old;
    const bool was_undefined =
        flags != nullptr && !is_replaced && std::memchr(flags, 1, total) != nullptr;
    const uint32_t origin = was_undefined ? warp.blame(format("`{}`", access.str(warp, lane))) : 0;
    if (was_undefined && is_output)
      warp.report_undefined(lane, origin, format("the result in `{}`", access.str(warp, lane)));
    if (flags != nullptr)
      std::memset(flags, was_undefined || has(undefined_values, lane) ? 1 : 0, total);
    if (old) {
      uint64_t before = 0;
      std::memcpy(&before, byte_at(memory.data, at), std::min(total, 8));
      warp.set(*old, lane, before, was_undefined);
      if (was_undefined) warp[*old].origin = origin;
    }
    for (int byte = 0; byte < total; byte += size) {
      const uint64_t operand = warp.bits({value.index + byte / 4, type}, lane) >> 8 * (byte % 4);
      uint64_t before = 0;
      std::memcpy(&before, byte_at(memory.data, at + byte), size);
      const uint64_t after =
          combine(kind, type, flushes, before, operand & ~uint64_t{0} >> (64 - type.bits));
      std::memcpy(byte_at(memory.data, at + byte), &after, size);
      warp.grid.changes += after != before ? 1 : 0;
    }
  });
}

void blame_operands(Warp& warp, std::span<Register> results,
                    std::initializer_list<std::span<const Register>> operands) {
  for (Register& result : results) {
    if (result.any_undefined() == 0 || result.origin != 0) continue;
    for (const auto operand : operands) {
      for (const Register& r : operand)
        result.origin = r.any_undefined() != 0 ? r.origin : result.origin;
    }
    if (result.origin == 0) result.origin = warp.blame("a part of a shared tile");
  }
}

}  // namespace tilewright::sim
