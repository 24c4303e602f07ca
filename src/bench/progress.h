// A line for each case that ends, and on a terminal a bar below them.
#pragma once

#include <chrono>

#include "bench/cases.h"

namespace tilewright::bench {

/// Estimates the time of the cases to come: so much for each, and so much for its size.
class Forecast {
 public:
  explicit Forecast(std::span<const double> sizes);

  void add(double size, double seconds);
  /// Nothing at first.
  std::optional<double> seconds_left() const;

 private:
  double cases_left_, size_left_;
  bool has_started_ = false;
  double count_ = 0, sizes_ = 0, seconds_ = 0, squares_ = 0, products_ = 0;
};

class Progress {
 public:
  explicit Progress(const std::vector<const Case*>& cases);
  Progress(const Progress&) = delete;
  ~Progress();

  void start(const Case& c);
  void end(const Case& c, const Json& row);

 private:
  std::string time_left() const;
  void draw(std::string_view bar) const;

  size_t total_;
  size_t done_ = 0;
  Forecast forecast_;
  std::chrono::steady_clock::time_point start_;
};

/// To standard output. A reader that has gone, or a full disk, stops no run.
void say(std::string_view text);

}  // namespace tilewright::bench
