#include "layouts.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "expr/tabulate.h"
#include "layout/panels.h"
#include "random.h"
#include "support/check.h"
#include "target/tensor_cores.h"

namespace tilewright::fuzz {
namespace {

using Shape = std::vector<int64_t>;
constexpr int64_t kPadding = -1;

int64_t size_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string text(const Layout& layout) {
  std::string all = "shape";
  for (const int64_t extent : layout.shape) all += format(" {}", extent);
  for (const auto* digits : {&layout.threads, &layout.registers}) {
    all += digits == &layout.threads ? ", threads" : ", registers";
    for (const Digit& d : *digits) all += format(" ({}, {}, {})", d.extent, d.axis, d.stride);
  }
  return all;
}

struct Broken {
  std::string promise;
};

void expect(bool holds, std::string_view promise, const Layout& of) {
  if (!holds) throw Broken{format("it is false that {}, for {}", promise, text(of))};
}

/// The flat index of the element in each register of each thread, by the definition of a layout.
class Holdings {
 public:
  explicit Holdings(const Layout& layout) : threads(layout.thread_count()), slots(layout.slots()) {
    std::vector<Digit> digits = layout.registers;
    digits.insert(digits.end(), layout.threads.begin(), layout.threads.end());
    Shape at;
    for (int64_t number = 0; number < threads * slots; ++number) {
      at.assign(layout.shape.size(), 0);
      int64_t rest = number;
      for (const Digit& digit : digits) {
        if (digit.axis != Digit::kReplica) at[digit.axis] += rest % digit.extent * digit.stride;
        rest /= digit.extent;
      }
      int64_t flat = 0;
      for (size_t axis = 0; axis < at.size() && flat != kPadding; ++axis)
        flat = at[axis] < layout.shape[axis] ? flat * layout.shape[axis] + at[axis] : kPadding;
      elements.push_back(flat);
    }
  }

  int64_t at(int64_t thread, int64_t slot) const { return elements[thread * slots + slot]; }

  /// Pairs of a thread and the image of an element that it holds.
  std::set<std::pair<int64_t, int64_t>> pairs(FunctionRef<int64_t(int64_t)> image) const {
    std::set<std::pair<int64_t, int64_t>> all;
    for (int64_t i = 0; i < std::ssize(elements); ++i) {
      if (elements[i] != kPadding) all.emplace(i / slots, image(elements[i]));
    }
    return all;
  }

  int64_t threads;
  int64_t slots;
  Table elements;
};

int64_t itself(int64_t element) { return element; }

/// What every layout promises, and that its expressions agree with its definition.
void check(const Layout& layout, Random& random) {
  const Holdings held(layout);
  const std::vector<Expr> shape = to_exprs(layout.shape);
  const int64_t size = size_of(layout.shape);
  const Expr thread = make_var("thread");
  const Expr slot = make_var("slot");
  const Expr element = make_var("element");
  const auto table = [](const Expr& e, const std::vector<Axis>& grid) {
    return tabulate(e, grid).value();
  };

  const std::vector<Expr> at = layout.coordinates(thread, slot);
  const Table found = table(select(layout.is_real(at), flatten(at, shape), kPadding),
                            {{thread, held.threads}, {slot, held.slots}});
  expect(found == held.elements, "`coordinates` and `is_real` follow the digits", layout);
  expect(layout.is_padded() == (std::ranges::count(found, kPadding) > 0), "`is_padded` is right",
         layout);
  expect(Holdings(layout.tidied()).elements == found, "`tidied` moves nothing", layout);

  const std::vector<Expr> flat_shape{size};
  const std::vector<Expr> wanted = layout.from_index({&element, 1}, flat_shape);
  const Table slots = table(layout.slot_of(wanted), {{element, size}});
  const Table first = table(layout.is_first_replica(thread), {{thread, held.threads}});
  Table copies(size);
  Table first_copies(size);
  for (int64_t i = 0; i < std::ssize(found); ++i) {
    if (found[i] == kPadding) continue;
    ++copies[found[i]];
    first_copies[found[i]] += first[i / held.slots];
    expect(slots[found[i]] == i % held.slots, "`slot_of` undoes `coordinates`", layout);
  }
  expect(copies == Table(size, layout.replicas()), "each replica has each element", layout);
  expect(first_copies == Table(size, 1), "each element has one first replica", layout);
  expect(held.slots % layout.vector_length() == 0, "the registers are whole vectors", layout);

  const int one = random.between(0, static_cast<int>(size) - 1);
  const Table holders =
      table(layout.holds(thread, wanted), {{element, 1, one}, {thread, held.threads + 40}});
  for (int64_t t = 0; t < std::ssize(holders); ++t) {
    expect((holders[t] != 0) == (t < held.threads && held.at(t, slots[one]) == one),
           "`holds` names the holders", layout);
  }
}

Shape random_shape(Random& random) {
  Shape shape(random.pick({1, 2, 2, 2, 3, 4}));
  for (int64_t& extent : shape)
    extent = random.percent(50) ? 1 << random.between(0, 6) : random.between(1, 70);
  while (size_of(shape) > 1024) shape[random.bits() % shape.size()] /= 2;
  for (int64_t& extent : shape) extent = std::max<int64_t>(extent, 1);
  return size_of(shape) > 1024 ? random_shape(random) : shape;
}

/// Any digits in any order, which no pass need ever make.
Layout arbitrary(Random& random) {
  Layout layout{Shape(random.between(1, 3), 1)};
  for (int count = random.between(1, 6); count > 0; --count) {
    std::vector<Digit>& digits = random.percent(50) ? layout.threads : layout.registers;
    Digit digit{random.pick({1, 2, 2, 3, 4, 5})};
    if (&digits == &layout.registers || random.percent(80)) {
      digit.axis = random.between(0, static_cast<int>(layout.shape.size()) - 1);
      digit.stride = layout.shape[digit.axis];
      layout.shape[digit.axis] *= digit.extent;
    }
    digits.insert(random.percent(60) ? digits.end() : digits.begin(), digit);
  }
  for (int64_t& extent : layout.shape) extent -= random.percent(25) ? extent / 3 : 0;
  return layout;
}

Layout dealt(Random& random) {
  const Shape shape = random_shape(random);
  const int threads = random.percent(70) ? 32 * random.between(1, 8) : random.between(1, 200);
  const int vector = 1 << random.between(0, 4);
  const int axis = random.between(0, static_cast<int>(shape.size()) - 1);
  const bool keeps_axes = random.percent(50);
  Layout layout = deal_layout(shape, threads, vector, axis, keeps_axes);
  expect(layout.thread_count() <= threads, "a deal fits its threads", layout);
  expect(keeps_axes ? layout.shape == shape : size_of(layout.shape) == size_of(shape),
         "a deal is of the tile", layout);
  return layout;
}

void check_reduced(const Layout& layout, Random& random) {
  const int axis = random.between(0, static_cast<int>(layout.shape.size()) - 1);
  const Layout rest = layout.without(axis);
  check(rest, random);
  const int64_t inner = size_of({layout.shape.begin() + axis + 1, layout.shape.end()});
  const auto result = [&](int64_t i) { return i / inner / layout.shape[axis] * inner + i % inner; };
  expect(std::ranges::includes(Holdings(rest).pairs(itself), Holdings(layout).pairs(result)),
         "`without` leaves a thread the results of its elements", layout);
}

/// A proposal is always a layout. It need not follow the map, unless that only moves or drops axes.
void check_transferred(const Layout& from, Random& random) {
  const Shape& shape = from.shape;
  const int64_t size = size_of(shape);
  const int64_t columns = shape.back();
  const int64_t k = random.between(2, 8);
  Shape to = shape;
  std::function<int64_t(int64_t)> image = itself;
  const int kind = random.between(0, 7);
  if (kind == 1) {
    std::rotate(to.begin(), to.end() - 1, to.end());
    image = [=](int64_t i) { return i % columns * (size / columns) + i / columns; };
  } else if (kind == 2) {
    to.back() = 1;
    image = [=](int64_t i) { return i / columns; };
  } else if (kind == 3) {
    to = {size / k + 1};
    image = [=](int64_t i) { return i / k; };
  } else if (kind == 4) {
    to.back() *= k;
    image = [=](int64_t i) { return i * k + k / 2; };
  } else if (kind == 5) {
    to.back() += k;
    image = [=](int64_t i) { return i / columns * (columns + k) + i % columns + k; };
  } else if (kind > 5) {
    to = random_shape(random);
    image = [k, limit = size_of(to)](int64_t i) { return (i ^ k / 4) % limit; };
  }
  const std::optional<Layout> layout =
      transfer_layout(from, to, [&](int64_t i) { return std::optional(image(i)); });
  if (!layout) return;
  expect(size_of(layout->shape) == size_of(to) && layout->thread_count() == from.thread_count(),
         "a transfer keeps the threads, and is of the tile", from);
  if (layout->thread_count() * layout->slots() > 1 << 15) return;
  check(*layout, random);
  expect(kind > 2 ||
             std::ranges::includes(Holdings(*layout).pairs(itself), Holdings(from).pairs(image)),
         "a transfer between axes keeps each element in its thread", from);
}

/// Each run of a thread's registers must be one instruction's operand, as PTX ("Matrix Fragments
/// for mma.m16n8k16") lays it out. Gives the corner of each warp's instructions.
std::vector<std::set<std::pair<int64_t, int64_t>>> instructions(const Layout& layout, int rows,
                                                                int word, int words_in_row) {
  const Holdings held(layout);
  const int64_t columns = layout.shape[1];
  const int halves = rows / 8;
  const int count = halves * words_in_row * word;
  std::vector<std::set<std::pair<int64_t, int64_t>>> corners(held.threads / 32);
  for (int64_t t = 0; t < held.threads; ++t) {
    for (int64_t slot = 0; slot < held.slots; ++slot) {
      const int64_t corner = held.at(t / 32 * 32, slot / count * count);
      const int64_t i = slot % count;
      const int64_t row = corner / columns + t % 32 / 4 + i / word % halves * 8;
      const int64_t column = corner % columns + (i / word / halves * 4 + t % 4) * word + i % word;
      const bool is_real = corner != kPadding && row < layout.shape[0] && column < columns;
      expect(held.at(t, slot) == (is_real ? row * columns + column : kPadding),
             "the registers are where the instruction reads them", layout);
      if (is_real && i == 0) corners[t / 32].emplace(corner / columns, corner % columns);
    }
  }
  return corners;
}

Layout check_tensor_cores(Random& random) {
  const GemmPlan plan{GemmPlan::Mma, random.pick({1, 2, 3, 4}), random.pick({1, 1, 2, 3})};
  const Type type = random.pick({f16, tf32, i8});
  const int word = 32 / type.bits;
  const int m = random.between(1, 80);
  const int n = random.between(1, 40);
  Layout c = accumulator_layout(m, n, plan);
  const Layout a = a_layout(m, k_step(type) * random.between(1, 2), type, plan);
  const Layout b = b_layout(n, type, plan);
  check(random.pick({a, b}), random);
  const auto of_a = instructions(a, 16, word, 2);
  const auto of_b = instructions(b, 8, word, 2);
  const auto of_c = instructions(c, 16, 2, 1);
  for (size_t warp = 0; warp < of_c.size(); ++warp) {
    for (const auto& [row, column] : of_c[warp]) {
      expect(of_a[warp].contains({row, 0}) && of_b[warp].contains({column, 0}),
             "a warp holds the operands of its accumulators", c);
    }
  }
  return c;
}

/// Through any view, each byte of a tile must lie where the hardware's swizzle puts it.
void check_panels(Random& random) {
  const Type type = random.pick({i4, i8, f16, f32, f64});
  const int64_t rows = random.pick({8, 8, 16, 24, 12});
  const int64_t row_bytes = random.pick({32, 64, 96, 128, 256, 48});
  const Shape shape{random.between(1, 2), rows, row_bytes * 8 / type.bits};
  BufferNode node = *make_scratch("tile", type, Scope::Shared, shape, {});
  node.panels = panels_for(node, random.pick({128, 128, 64, 32}));
  const int64_t width = node.panels.width_bytes;
  Buffer view = std::make_shared<BufferNode>(node);
  if (random.percent(60)) {
    const Type other = random.pick({type, i8, f32});
    const int64_t size = node.bytes() * 8 / other.bits;
    const int64_t last = random.pick<int64_t>({size, 4, row_bytes * 8 / other.bits});
    view = make_view(view, "view", other, {size / last, last}, {});
  }
  const Expr i = make_var("i");
  const Table offsets =
      tabulate(shared_offset(view, unflatten(i, view->shape)), {{i, view->elements()}}).value();
  const int bits = view->type.bits;
  std::set<int64_t> taken;
  for (int64_t element = 0; element < view->elements(); ++element) {
    int64_t byte = element * bits / 8;
    if (width != 0) {
      const int64_t column = byte % row_bytes;
      const int64_t panel = byte / (rows * row_bytes) * (row_bytes / width) + column / width;
      byte = (panel * rows + byte / row_bytes % rows) * width + column % width;
      byte ^= (byte >> 7) % (width / 16) << 4;
    }
    const int64_t offset = offsets[element];
    if (offset * bits / 8 == byte && byte < node.bytes() && taken.insert(offset).second) continue;
    throw Broken{format("element {} of a {} view of {} rows of {} bytes, in panels of {}, is at {}",
                        element, view->type.name(), rows, row_bytes, width, offset)};
  }
}

}  // namespace

std::string check_layouts(uint64_t seed) {
  Random random(seed);
  try {
    const Layout layouts[] = {arbitrary(random), dealt(random), check_tensor_cores(random)};
    for (const Layout& layout : layouts) {
      check(layout, random);
      check_reduced(layout, random);
      check_transferred(layout, random);
    }
    check(replicated_layout(random_shape(random), 3), random);
    check_panels(random);
  } catch (const Broken& broken) {
    return broken.promise;
  }
  return "";
}

}  // namespace tilewright::fuzz
