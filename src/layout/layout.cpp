#include "layout/layout.h"

#include <algorithm>

namespace tilewright {
namespace {

int64_t count(const std::vector<Digit>& digits) {
  int64_t total = 1;
  for (const Digit& digit : digits) total *= digit.extent;
  return total;
}

/// Calls `visit` with each digit and its value in `number`.
void read_digits(const std::vector<Digit>& digits, const Expr& number,
                 FunctionRef<void(const Digit&, const Expr&)> visit) {
  int64_t weight = 1;
  for (const Digit& digit : digits) {
    const Expr above = number / weight;
    visit(digit, &digit == &digits.back() ? above : above % digit.extent);
    weight *= digit.extent;
  }
}

int64_t padded_extent(const Layout& layout, int axis) {
  int64_t extent = 1;
  for (const auto* digits : {&layout.threads, &layout.registers}) {
    for (const Digit& digit : *digits) extent *= digit.axis == axis ? digit.extent : 1;
  }
  return extent;
}

Expr digit_of(const Layout& layout, const Digit& digit, std::span<const Expr> coordinates) {
  const Expr above = coordinates[digit.axis] / digit.stride;
  const bool is_top = digit.stride * digit.extent == padded_extent(layout, digit.axis);
  return is_top ? above : above % digit.extent;
}

std::vector<Digit> tidy(const std::vector<Digit>& digits) {
  std::vector<Digit> result;
  for (const Digit& digit : digits) {
    if (digit.extent == 1) continue;
    Digit* last = result.empty() ? nullptr : &result.back();
    if (last != nullptr && last->axis == digit.axis &&
        last->stride * last->extent == digit.stride) {
      last->extent *= digit.extent;
    } else {
      result.push_back(digit);
    }
  }
  return result;
}

std::vector<Expr> reshape(std::span<const Expr> index, std::span<const Expr> from,
                          std::span<const Expr> to) {
  if (std::ranges::equal(from, to, same)) return {index.begin(), index.end()};
  return unflatten(flatten(index, from), to);
}

}  // namespace

int64_t Layout::thread_count() const { return count(threads); }
int64_t Layout::slots() const { return count(registers); }
int64_t Layout::replicas() const { return padded_extent(*this, Digit::kReplica); }

bool Layout::is_padded() const {
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (padded_extent(*this, axis) != shape[axis]) return true;
  }
  return false;
}

int64_t Layout::vector_length() const {
  if (registers.empty() || registers[0].stride != 1) return 1;
  return registers[0].extent & -registers[0].extent;
}

std::vector<Expr> Layout::coordinates(const Expr& thread, const Expr& slot) const {
  std::vector<Expr> result(shape.size(), 0);
  const auto step = [&](const Digit& digit, const Expr& value) {
    if (digit.axis != Digit::kReplica)
      result[digit.axis] = result[digit.axis] + value * digit.stride;
  };
  read_digits(threads, thread, step);
  read_digits(registers, slot, step);
  return result;
}

Expr Layout::is_real(std::span<const Expr> coordinates) const {
  Expr real = true;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (padded_extent(*this, axis) > shape[axis]) real = real && coordinates[axis] < shape[axis];
  }
  return real;
}

Expr Layout::is_first_replica(const Expr& thread) const {
  Expr first = true;
  read_digits(threads, thread, [&](const Digit& digit, const Expr& value) {
    if (digit.axis == Digit::kReplica) first = first && value == 0;
  });
  return first;
}

Expr Layout::holds(const Expr& thread, std::span<const Expr> coordinates) const {
  Expr all = thread < thread_count();
  read_digits(threads, thread, [&](const Digit& digit, const Expr& value) {
    if (digit.axis != Digit::kReplica) all = all && value == digit_of(*this, digit, coordinates);
  });
  return all;
}

Expr Layout::slot_of(std::span<const Expr> coordinates) const {
  Expr slot = 0;
  int64_t weight = 1;
  for (const Digit& digit : registers) {
    slot = slot + digit_of(*this, digit, coordinates) * weight;
    weight *= digit.extent;
  }
  return cast(i32, slot);
}

Expr Layout::thread_of(std::span<const Expr> coordinates, const Expr& replica) const {
  Expr thread = 0;
  int64_t weight = 1;
  int64_t copies = 1;
  for (const Digit& digit : threads) {
    if (digit.axis == Digit::kReplica) {
      thread = thread + replica / copies % digit.extent * weight;
      copies *= digit.extent;
    } else {
      thread = thread + digit_of(*this, digit, coordinates) * weight;
    }
    weight *= digit.extent;
  }
  return thread;
}

std::vector<Expr> Layout::from_index(std::span<const Expr> index,
                                     std::span<const Expr> its_shape) const {
  return reshape(index, its_shape, to_exprs(shape));
}

std::vector<Expr> Layout::to_index(std::span<const Expr> coordinates,
                                   std::span<const Expr> its_shape) const {
  return reshape(coordinates, to_exprs(shape), its_shape);
}

Layout Layout::tidied() const { return {shape, tidy(threads), tidy(registers)}; }

Layout Layout::with_runs_along(int axis) const {
  Layout result = *this;
  int64_t run = 1;
  for (auto next = result.registers.begin();; run *= next++->extent) {
    const auto found = std::find_if(next, result.registers.end(), [&](const Digit& digit) {
      return digit.axis == axis && digit.stride == run;
    });
    if (found == result.registers.end()) return result.tidied();
    std::rotate(next, found, found + 1);
  }
}

Layout Layout::without(int axis) const {
  Layout result = *this;
  result.shape[axis] = 1;
  std::erase_if(result.registers, [&](const Digit& digit) { return digit.axis == axis; });
  for (Digit& digit : result.threads) {
    if (digit.axis == axis) digit = {digit.extent};
  }
  return result.tidied();
}

Layout replicated_layout(const std::vector<int64_t>& shape, int64_t threads) {
  Layout layout{shape, {{threads}}, {}};
  for (int axis = static_cast<int>(shape.size()); axis-- > 0;) {
    layout.registers.push_back({shape[axis], axis, 1});
  }
  return layout.tidied();
}

}  // namespace tilewright
