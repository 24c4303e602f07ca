#include "sim/shadow.h"

#include "sim/machine.h"
#include "support/check.h"

namespace tilewright::sim {
namespace {

constexpr std::array<std::string_view, 6> kUnits{
    "", "an asynchronous copy", "a TMA store", "a TMA store", "an asynchronous gemm", "a TMA load"};
/// By `Use`.
constexpr std::array<std::string_view, 4> kDone{"read", "updated atomically", "written", "written"};
constexpr std::array<std::string_view, 4> kDoes{"reads", "updates", "writes", "writes"};

/// `thread 3`, or `a TMA store of thread 0 of block (1, 0, 0)`.
std::string author(const Stamp& stamp, int lane, const Warp& reporter) {
  std::string text(kUnits[static_cast<size_t>(stamp.unit)]);
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : " of ") + part; };
  if (is_per_thread(stamp.unit)) add(reporter.code.thread_name(kLanes * stamp.owner + lane));
  if (stamp.unit == Unit::Gemm) add(format("warp {}", stamp.owner));
  if (stamp.block != reporter.block.number) add(reporter.grid.block_name(stamp.block));
  return text;
}

std::string through(Unit unit) {
  return unit == Unit::Thread ? "" : format(" by {}", kUnits[static_cast<size_t>(unit)]);
}

bool same_agents(const Stamp& a, const Stamp& b) {
  return a.owner == b.owner && a.unit == b.unit && a.block == b.block;
}

}  // namespace

void Shadow::check_order(const Visitor& by, uint64_t address, Use use, const Node& earlier) {
  const Warp& warp = by.warp;
  const Mask rivals = unordered(earlier.stamp, warp, by.lane);
  const bool is_async = earlier.stamp.unit != Unit::Thread && earlier.stamp.block == by.stamp.block;
  const Check check = is_async ? Check::Async : Check::Race;
  if (rivals == 0 || !warp.wants(check)) return;
  const auto now = static_cast<size_t>(use);
  const auto then = static_cast<size_t>(earlier.use);
  const std::string who = author(earlier.stamp, first_lane(rivals), warp);
  const std::string message =
      format("{} is {}{} while {} {} it", by.name(by.lane, address), kDone[now],
             through(by.stamp.unit), who, is_async ? "may still use" : kDoes[then]);
  CheckError finding =
      warp.finding(check, by.lane, message)
          .note(warp.code.loc(earlier.stamp.site), format("{} {} it here", who, kDoes[then]));
  if (earlier.stamp.block != by.stamp.block) {
    finding = std::move(finding).hint(
        "blocks run in any order: use atomics, or put the later access in a launch of its own");
  }
  warp.grid.policy.report(check, finding);
}

void Shadow::check_fence(const Visitor& by, uint64_t address, Use use, const Stamp& write) {
  const Warp& warp = by.warp;
  if (is_generic(by.stamp.unit) || !is_generic(write.unit) || is_fenced(write, warp) ||
      !warp.wants(Check::Fence)) {
    return;
  }
  const std::string message =
      format("{} is {}{}, with no proxy fence since it was stored", by.name(by.lane, address),
             kDone[static_cast<size_t>(use)], through(by.stamp.unit));
  warp.grid.policy.report(
      Check::Fence,
      warp.finding(Check::Fence, by.lane, message)
          .note(warp.code.loc(write.site),
                format("{} writes it here", author(write, first_lane(write.lanes), warp))));
}

void Shadow::use(const Visitor& by, uint64_t address, int size, Use use) {
  Page& page = page_for(address, size);
  for (const uint64_t end = address + size; address < end; address += 1 << page.cell_shift) {
    this->use(by, address, page.cells[address % kPageBits >> page.cell_shift], use);
  }
}

void Shadow::use(const Visitor& by, uint64_t address, Node& cell, Use use) {
  if (cell.stamp.time != 0 && use != Use::Echo) {
    sees_write(by, cell) ? check_fence(by, address, use, cell.stamp)
                         : check_order(by, address, use, cell);
  }
  bool is_recorded = false;
  bool has_ended_block = false;
  for (uint32_t* link = &cell.next; *link != 0;) {
    Node& node = nodes_[*link];
    if (node.use != use) {
      // An echo changes nothing, so it disturbs only atomics, which may have changed the value.
      const bool has_atomic = node.use == Use::Atomic || use == Use::Atomic;
      if (has_atomic) check_order(by, address, use, node);
    } else if (node.stamp.block != by.stamp.block) {
      // Of the blocks that have ended, one is enough to show a race, and keeps the list short.
      if (by.warp.grid.has_ended[node.stamp.block] && std::exchange(has_ended_block, true))
        node.stamp.lanes = 0;
    } else if (same_agents(node.stamp, by.stamp)) {
      const bool joins = node.stamp.time == by.stamp.time && node.stamp.site == by.stamp.site;
      node.stamp.lanes =
          joins ? node.stamp.lanes | by.stamp.lanes : node.stamp.lanes & ~by.stamp.lanes;
      is_recorded |= joins;
    }
    node.stamp.lanes == 0 ? remove(*link) : void(link = &node.next);
  }
  if (!is_recorded) cell.next = add({by.stamp, use, cell.next});
}

void Shadow::write(const Visitor& by, uint64_t address, int size, const uint8_t* value) {
  Page& page = page_for(address, size);
  const int step = 1 << page.cell_shift;
  for (int done = 0; done < size; done += step) {
    const size_t bit = address % kPageBits + done;
    uint8_t* known = &page.values[bit / 8];
    bool changes = false;
    if (step < 8) {
      const int difference = (*known >> bit % 8 ^ value[done / 8] >> done % 8) & 0xF;
      *known ^= difference << bit % 8;
      changes = difference != 0;
    }
    for (int byte = 0; byte < step / 8; ++byte) {
      changes |= std::exchange(known[byte], value[done / 8 + byte]) != value[done / 8 + byte];
    }
    write(by, address + done, page.cells[bit >> page.cell_shift], changes);
  }
}

void Shadow::write(const Visitor& by, uint64_t address, Node& cell, bool changes) {
  if (cell.stamp.time != 0) {
    bool is_concurrent = unordered(cell.stamp, by.warp, by.lane) != 0;
    for (uint32_t i = cell.next; i != 0 && !changes; i = nodes_[i].next) {
      changes |= nodes_[i].use == Use::Atomic;
      is_concurrent |= nodes_[i].use == Use::Echo;
    }
    if (!changes && is_concurrent) return use(by, address, cell, Use::Echo);
    check_order(by, address, Use::Write, cell);
    check_fence(by, address, Use::Write, cell.stamp);
  }
  for (; cell.next != 0; remove(cell.next)) check_order(by, address, Use::Write, nodes_[cell.next]);
  cell.stamp = by.stamp;
}

bool Shadow::sees_write(const Visitor& by, const Node& cell) const {
  if (unordered(cell.stamp, by.warp, by.lane) == 0) return true;
  for (uint32_t i = cell.next; i != 0; i = nodes_[i].next) {
    const Stamp& echo = nodes_[i].stamp;
    if (nodes_[i].use == Use::Echo && unordered(echo, by.warp, by.lane) != echo.lanes) return true;
  }
  return false;
}

Shadow::Page& Shadow::page_for(uint64_t address, int size) {
  const uint64_t number = address / kPageBits;
  auto& [cached, page] = recent_[number % recent_.size()];
  if (page == nullptr || cached != number) {
    cached = number;
    page = &pages_[number];
  }
  const int shift = std::countr_zero<unsigned>(size);
  if (page->cells.empty() || shift < page->cell_shift) refine(*page, shift);
  return *page;
}

void Shadow::refine(Page& page, int cell_shift) {
  std::vector<Node> cells(kPageBits >> cell_shift);
  for (size_t i = 0; i < cells.size() && !page.cells.empty(); ++i) {
    const Node& whole = page.cells[i >> (page.cell_shift - cell_shift)];
    cells[i].stamp = whole.stamp;
    for (uint32_t n = whole.next; n != 0; n = nodes_[n].next)
      cells[i].next = add({nodes_[n].stamp, nodes_[n].use, cells[i].next});
  }
  for (Node& cell : page.cells) {
    while (cell.next != 0) remove(cell.next);
  }
  page.cells = std::move(cells);
  page.cell_shift = cell_shift;
}

uint32_t Shadow::add(const Node& node) {
  if (free_ == 0) {
    nodes_.push_back(node);
    return nodes_.size() - 1;
  }
  const uint32_t index = std::exchange(free_, nodes_[free_].next);
  nodes_[index] = node;
  return index;
}

void Shadow::remove(uint32_t& link) {
  const uint32_t index = std::exchange(link, nodes_[link].next);
  nodes_[index].next = std::exchange(free_, index);
}

}  // namespace tilewright::sim
