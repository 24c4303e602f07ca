// The generator's tensors and tiles.
#include <algorithm>
#include <numeric>

#include "generator.h"
#include "number.h"
#include "support/check.h"

namespace tilewright::fuzz {
namespace {

constexpr size_t kMarginBytes = 64;
/// Leaves the compiler room for its own buffers on every target.
constexpr int64_t kSharedBudget = 80 * 1024;

void randomize(std::vector<uint8_t>& bytes, Type type, int low, int high, Random random) {
  // Each choice is a byte or an element, whichever is larger, and is encoded only once.
  constexpr int kChoices = 128;
  const size_t unit = type.bytes();
  std::vector<uint8_t> choices(kChoices * unit);
  for (size_t i = 0; i < choices.size() * 8 / type.bits; ++i) {
    write_element(type, choices.data(), static_cast<int64_t>(i),
                  convert({random.between(low, high)}, i32, type));
  }
  for (size_t i = 0; i + unit <= bytes.size(); i += unit)
    std::copy_n(&choices[random.bits() % kChoices * unit], unit, &bytes[i]);
}

}  // namespace

Buffer Generator::tensor(Type type, Shape shape, int low, int high) {
  const int per_byte = type.bits < 8 ? 2 : 1;
  shape.back() += shape.back() % per_byte;
  const auto size = [&](int64_t value, int chance) -> Expr {
    if (!random_.percent(chance)) return value;
    const Expr var = dynamic_size(format("n{}", names_++), random_.percent(90) ? i32 : i64);
    sample_.sizes.push_back({var, value});
    return var;
  };
  const int dynamic = random_.pick({0, 0, 0, 50, 100});
  // Rows that start on 16 bytes but do not end there tempt the compiler with its widest accesses.
  const int64_t to_boundary = -shape.back() & (128 / type.bits - 1);
  const bool padded = shape.size() > 1 && random_.percent(to_boundary != 0 ? 45 : 15);
  int64_t gap = tidy_ ? 32 : per_byte * random_.between(1, 9);
  if (to_boundary != 0 && random_.percent(75)) gap = to_boundary;
  if (!padded) gap = 0;

  Memory memory{.shape = shape, .strides = shape};
  const bool by_columns = padded && per_byte == 1 && random_.percent(20);
  const size_t innermost = by_columns ? 0 : shape.size() - 1;
  int64_t elements = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t d = by_columns ? i : innermost - i;
    memory.strides[d] = elements;
    elements *= shape[d] + (d == innermost ? gap : 0);
  }
  std::vector<Expr> extents;
  std::vector<Expr> strides;
  for (size_t d = 0; d < shape.size(); ++d) {
    extents.push_back(size(shape[d], dynamic));
    if (padded) strides.push_back(size(memory.strides[d], d == innermost ? 0 : dynamic));
  }

  memory.start = kMarginBytes + (random_.percent(tidy_ ? 3 : 12) ? type.bytes() : 0);
  memory.bytes.resize(2 * kMarginBytes + (elements + per_byte) * type.bits / 8);
  randomize(memory.bytes, type, is_signed(type) ? low : 0, high, Random(random_.bits()));
  sample_.features.insert("a tensor of " + type.name());
  sample_.tensors.push_back(std::move(memory));
  Buffer buffer = make_tensor(format("g{}", names_++), type, extents, strides, {});
  builder_.add_tensor(buffer);
  return buffer;
}

Region Generator::input(Type type, const Shape& shape, std::vector<Coordinate> along) {
  while (along.size() < shape.size()) along.push_back(coordinate());
  Shape whole;
  std::vector<Expr> corner;
  std::vector<Expr> extents = to_exprs(shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    const int64_t extent = shape[d];
    const auto& [value, count] = along[d];
    const int unit = tidy_ ? 16 : 1;
    const int64_t missing = random_.percent(30) ? unit * random_.between(1, 5) % extent : 0;
    const int shift = random_.percent(12) ? random_.pick({-2 * unit, -1, 1, 3, unit}) : 0;
    whole.push_back(random_.between(0, 199) == 0 ? 0 : count * extent - missing);
    corner.push_back((random_.percent(4) ? disguise(value) : value) * extent + shift);
  }
  if (random_.percent(25)) {
    const Coordinate batch = coordinate();
    const int axis = random_.between(0, static_cast<int>(shape.size()) - (tidy_ ? 1 : 0));
    whole.insert(whole.begin() + axis, batch.count);
    corner.insert(corner.begin() + axis, batch.value);
    extents.insert(extents.begin() + axis, 1);
  }
  return {make_address(tensor(type, whole), corner), extents};
}

Region Generator::read_only(Type type, const Shape& shape) {
  std::vector<Buffer> known = read_only_;
  std::erase_if(known, [&](const Buffer& buffer) {
    return buffer->type != type || buffer->shape.size() != shape.size();
  });
  if (!known.empty() && random_.percent(25)) {
    std::vector<Expr> corner;
    for (const int64_t extent : shape) corner.push_back(coordinate().value % 2 * (extent / 2));
    return {make_address(random_.pick(known), corner), to_exprs(shape)};
  }
  Region region = input(type, shape);
  read_only_.push_back(region.buffer());
  return region;
}

Region Generator::output(Type type, const Shape& shape) {
  Shape whole = shape;
  std::vector<Expr> corner(shape.size(), 0);
  std::vector<Expr> extents = to_exprs(shape);
  const auto spread = [&](size_t axis, const Coordinate& along) {
    corner[axis] = corner[axis] + along.value * whole[axis];
    whole[axis] *= along.count;
  };
  spread(shape.size() - 1, x_);
  spread(0, y_);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (random_.percent(30)) whole[d] -= random_.pick({1, 2, 5, 8, 24}) % shape[d];
  }
  if (visit_.count > 1) {
    whole.insert(whole.begin(), visit_.count);
    corner.insert(corner.begin(), visit_.value);
    extents.insert(extents.begin(), 1);
  }
  return {make_address(tensor(type, whole), corner), extents};
}

Buffer Generator::allocate(Type type, const Shape& shape, Scope scope) {
  const int64_t bytes = stages_ * std::accumulate(shape.begin(), shape.end(), int64_t{type.bytes()},
                                                  std::multiplies());
  if (scope == Scope::Shared && shared_bytes_ + bytes > kSharedBudget) scope = Scope::Fragment;
  if (scope == Scope::Shared) shared_bytes_ += bytes;
  const char* prefix = scope == Scope::Shared ? "sh" : scope == Scope::Local ? "lo" : "fr";
  return builder_.allocate(format("{}{}", prefix, names_++), type, scope, to_exprs(shape), {});
}

int64_t Generator::extent() {
  int64_t extent =
      large_ ? random_.pick({32, 64, 64, 128}) : random_.pick({8, 16, 16, 32, 32, 32, 64});
  if (!tidy_ && random_.percent(75)) {
    extent = large_ ? random_.pick({17, 33, 40, 48, 56, 65, 72, 96, 130})
                    : random_.pick({1, 2, 3, 5, 7, 8, 9, 12, 17, 20, 24, 33, 40, 56, 65});
  }
  // NVRTC takes up to a minute over a kernel that has hundreds of elements for each thread.
  while (extent * extent > int64_t{threads_ < 128 ? 48 : 136} * threads_) extent = (extent + 1) / 2;
  return extent;
}

Generator::Shape Generator::shape() {
  if (!tiles_.empty() && random_.percent(55)) return random_.pick(tiles_).buffer->extents();
  if (random_.percent(7)) return {extent()};
  if (random_.percent(3)) return {6 * extent()};
  if (random_.percent(10)) return {random_.between(2, 4), extent() / 4 + 1, extent()};
  Shape shape{extent(), extent()};
  if (shape[0] * shape[1] > (large_ ? 4096 : 2048)) shape[random_.between(0, 1)] /= 4;
  return shape;
}

Type Generator::type() {
  if (random_.percent(20)) return random_.pick({i16, i64, f64, tf32, e4m3, e5m2, i8, i4, e2m1});
  return random_.pick({f32, f32, f16, bf16, i32});
}

Type Generator::any_type() {
  return random_.percent(10) ? random_.pick({boolean, boolean, u4, u8, u16, u32, u64}) : type();
}

std::optional<Generator::Tile> Generator::find(FunctionRef<bool(const Tile&)> suits) {
  std::vector<Tile> candidates = tiles_;
  std::erase_if(candidates, [&](const Tile& tile) { return !suits(tile); });
  const uint64_t choice = random_.bits();
  if (candidates.empty()) return std::nullopt;
  return candidates[choice % candidates.size()];
}

Generator::Tile Generator::any_tile() {
  if (!tiles_.empty() && random_.percent(85)) return random_.pick(tiles_);
  const Type element = any_type();
  const Shape extents = shape();
  return load(element, extents, home());
}

}  // namespace tilewright::fuzz
