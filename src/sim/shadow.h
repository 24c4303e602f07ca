// The race detector: who last wrote each piece of a memory, and who has used it since.
#pragma once

#include <string>
#include <unordered_map>

#include "sim/order.h"
#include "support/function_ref.h"

namespace tilewright::sim {

/// One thread's part in an instruction's accesses to one operand.
struct Visitor {
  Warp& warp;
  int lane;
  Stamp stamp;
  /// What the user calls the memory at an address: `tile[3, 64]`.
  FunctionRef<std::string(int lane, uint64_t address_bits)> name;
};

/// Reports two accesses of which one writes, unless they are ordered, both are atomic, or both
/// store the same value. Addresses and sizes are in bits. An access is a power of two up to 16
/// bytes, and is aligned to its size.
class Shadow {
 public:
  void read(const Visitor& by, uint64_t address, int size) { use(by, address, size, Use::Read); }
  void update(const Visitor& by, uint64_t address, int size) {
    use(by, address, size, Use::Atomic);
  }
  /// Half a byte is in the low bits of `value`.
  void write(const Visitor& by, uint64_t address, int size, const uint8_t* value);

  /// What atomics have released at an address.
  Clock& channel(uint64_t address) { return channels_[address]; }

 private:
  static constexpr int kPageBits = 2048;

  enum class Use : uint8_t {
    Read,
    Atomic,
    Write,
    Echo,  ///< A store of the value that another thread has stored meanwhile.
  };

  /// A cell holds the last write, and the head of a list of the uses since. There each agent has
  /// at most one use of each kind: its latest.
  struct Node {
    Stamp stamp;
    Use use = Use::Write;
    uint32_t next = 0;
  };

  /// Its cells are as wide as the narrowest access so far, so tiles cost few.
  struct Page {
    int cell_shift = 7;
    std::vector<Node> cells;
    std::array<uint8_t, kPageBits / 8> values{};  ///< Stored, or promised by a copy in flight.
  };

  Page& page_for(uint64_t address, int size);
  void refine(Page& page, int cell_shift);
  void use(const Visitor& by, uint64_t address, int size, Use use);
  void use(const Visitor& by, uint64_t address, Node& cell, Use use);
  void write(const Visitor& by, uint64_t address, Node& cell, bool changes);
  /// Whether the visitor comes after the cell's write, or a store of the same value.
  bool sees_write(const Visitor& by, const Node& cell) const;
  uint32_t add(const Node& node);
  void remove(uint32_t& link);

  static void check_order(const Visitor& by, uint64_t address, Use use, const Node& earlier);
  static void check_fence(const Visitor& by, uint64_t address, Use use, const Stamp& write);

  std::unordered_map<uint64_t, Page> pages_;
  std::array<std::pair<uint64_t, Page*>, 512> recent_{};
  std::vector<Node> nodes_{1};
  uint32_t free_ = 0;
  std::unordered_map<uint64_t, Clock> channels_;
};

}  // namespace tilewright::sim
