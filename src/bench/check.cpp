#include "bench/check.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <random>
#include <set>

#include "bench/chores.h"
#include "runtime/signature.h"
#include "support/formats.h"

namespace tilewright::bench {
namespace {

constexpr size_t kMostRecorded = 256;

double element(Type type, const char* bytes, int64_t place) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes + place * type.bits / 8, type.bytes());
  if (type.bits == 4) bits >>= place % 2 * 4;
  if (type.is_float()) return decode(type, bits);
  if (!type.is_signed_integer()) return static_cast<double>(bits);
  const int spare = 64 - type.bits;
  return static_cast<double>(static_cast<int64_t>(bits << spare) >> spare);
}

std::vector<double> read(const TensorView& tensor, const std::vector<int64_t>& places,
                         Stream stream) {
  Device& device = Device::get(tensor.device);
  const Type type = tensor.type;
  const size_t total = bytes_of(type, tensor.shape);
  const bool is_whole = total <= 4096 * places.size();
  const int64_t per_read = type.bits == 4 ? 2 : 1;
  std::vector<char> bytes(is_whole ? total : places.size() * type.bytes());
  if (is_whole) device.copy(bytes.data(), tensor.data, total, stream);
  for (size_t i = 0; i < places.size() && !is_whole; ++i) {
    device.copy(&bytes[i * type.bytes()],
                static_cast<char*>(tensor.data) + places[i] * type.bits / 8, type.bytes(), stream);
  }
  device.synchronize(stream);
  std::vector<double> values;
  for (int64_t i = 0; const int64_t place : places)
    values.push_back(
        element(type, bytes.data(), is_whole ? place : i++ * per_read + place % per_read));
  return values;
}

/// The most that rounding to the type changes a number of this size.
double half_step(Type type, double size) {
  if (!type.is_float()) return 0.5;
  const uint64_t code = std::max<uint64_t>(encode(type, size), 1);
  const double value = decode(type, code);
  return std::fmax(decode(type, code + 1) - value, value - decode(type, code - 1)) / 2;
}

class Errors {
 public:
  /// Whether it passes.
  bool add(Type type, double actual, ops::Expected expected) {
    const double low = nearest_value(type, expected.value - expected.slack);
    const double high = nearest_value(type, expected.value + expected.slack);
    const double error = actual == expected.value ? 0 : std::abs(actual - expected.value);
    const double limit =
        expected.slack + half_step(type, std::abs(expected.value) + expected.slack);
    const bool passes = low <= actual && actual <= high;
    ++count_;
    failures_ += passes ? 0 : 1;
    largest_ = std::max(largest_, error);
    if (expected.value != 0) relative_ = std::max(relative_, error / std::abs(expected.value));
    of_limit_ = std::max(of_limit_, error / limit);
    squares_ += error * error;
    if (std::isfinite(expected.value)) expected_squares_ += expected.value * expected.value;
    return passes;
  }

  Json json() const {
    return {{"checked", count_},
            {"failures", failures_},
            {"max_abs_error", largest_},
            {"max_rel_error", relative_},
            {"max_error_to_limit", of_limit_},
            {"rms_error", std::sqrt(squares_ / static_cast<double>(std::max<int64_t>(count_, 1)))},
            {"normalised_rms_error", squares_ > 0 ? std::sqrt(squares_ / expected_squares_) : 0}};
  }

 private:
  int64_t count_ = 0, failures_ = 0;
  double largest_ = 0, relative_ = 0, of_limit_ = 0, squares_ = 0, expected_squares_ = 0;
};

}  // namespace

std::vector<int64_t> places_to_check(int64_t rows, int64_t columns, int64_t count) {
  const int64_t all = rows * columns;
  std::vector<int64_t> places(all <= count ? all : 0);
  std::iota(places.begin(), places.end(), 0);
  if (all <= count) return places;

  std::set<int64_t> taken;
  const auto take = [&](int64_t place) {
    if (place < all && std::ssize(places) < count && taken.insert(place).second)
      places.push_back(place);
  };
  for (const int64_t place : {all - 1, int64_t{0}, columns - 1, all - columns}) take(place);
  take(rows / 2 * columns + columns / 2);
  for (const int bits : {31, 32}) take((int64_t{1} << bits) - 1), take(int64_t{1} << bits);
  for (std::mt19937_64 random(all); std::ssize(places) < count;)
    take(static_cast<int64_t>(random() % all));
  return places;
}

Check::Check(const Trial& trial, int64_t samples) : trial_(trial) {
  for (size_t step = 0; step < trial.job().steps.size(); ++step) {
    const auto& afford = trial.reference(step).affordable_rows;
    for (size_t index = 0; const ops::Outcome& outcome : trial.reference(step).outcomes) {
      const std::vector<int64_t> rows = afford ? afford(index) : std::vector<int64_t>();
      const int64_t columns = outcome.columns();
      Sampled sampled{step, index++};
      for (const int64_t place :
           places_to_check(afford ? std::ssize(rows) : outcome.rows(), columns, samples)) {
        const int64_t row = afford ? rows[place / columns] : place / columns;
        const ops::Expected expected = outcome.at(row, place % columns);
        if (expected.slack == ops::kAnything.slack) continue;
        sampled.places.push_back(row * columns + place % columns);
        sampled.expected.push_back(expected);
      }
      outcomes_.push_back(std::move(sampled));
    }
  }
}

Json Check::look(size_t first_step) const {
  Json record{{"results", Json::array()}};
  for (const Sampled& sampled : outcomes_) {
    if (sampled.step < first_step) continue;
    const ops::Outcome& wanted = trial_.reference(sampled.step).outcomes[sampled.index];
    const TensorView tensor = trial_.outcomes(sampled.step).at(sampled.index);
    const auto blame = [&](const std::string& problem) {
      record.emplace("failure", format("result {} of `{}` {}", sampled.index,
                                       trial_.job().steps[sampled.step].op->name, problem));
    };
    if (tensor.type != wanted.type || !std::ranges::equal(tensor.shape, wanted.shape)) {
      blame(format("is {}[{}], and should be {}[{}]", tensor.type.name(),
                   fmt::join(tensor.shape, ","), wanted.type.name(), fmt::join(wanted.shape, ",")));
      continue;
    }

    Errors errors;
    Json samples = Json::array();
    const std::vector<double> actual = read(tensor, sampled.places, trial_.stream());
    for (size_t i = 0; i < actual.size(); ++i) {
      const auto [row, column] = std::div(sampled.places[i], wanted.columns());
      const double value = sampled.expected[i].value;
      if (!errors.add(tensor.type, actual[i], sampled.expected[i]) && !record.contains("failure"))
        blame(format("has {} at ({}, {}), and should have {}", actual[i], row, column, value));
      if (i < kMostRecorded) samples.push_back({row, column, actual[i], value});
    }
    const ops::Reference& reference = trial_.reference(sampled.step);
    if (wanted.elements() > 0 && !reference.leaves_gaps &&
        std::ranges::count(reference.may_be_infinite, sampled.index) == 0 &&
        !is_finite(tensor, trial_.stream()))
      blame("has an element that is unwritten or not finite");
    record["results"].push_back(errors.json());
    record["results"].back()["samples"] = std::move(samples);
  }
  return record;
}

}  // namespace tilewright::bench
