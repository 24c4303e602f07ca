#include "bench/chart.h"

#include <algorithm>
#include <cmath>

#include "support/html.h"

namespace tilewright::bench {
namespace {

constexpr double kLeft = 56, kRight = 16, kTop = 12, kBottom = 42;

std::string tick_label(double value) {
  if (value >= 1 << 20 && std::fmod(value, 1 << 20) == 0) return format("{:g}M", value / (1 << 20));
  if (value >= 1024 && std::fmod(value, 1024) == 0) return format("{:g}k", value / 1024);
  return format("{:g}", value);
}

class Axis {
 public:
  /// It covers `least` to `most`, between the pixels `from` and `to`.
  Axis(bool is_log, double least, double most, double from, double to)
      : is_log_(is_log), from_(from), to_(to) {
    const double room = std::abs(to - from) / 48;
    if (is_log) {
      low_ = std::log2(least) - 0.2;
      high_ = std::log2(most) + 0.4;
      step_ = std::ceil((high_ - low_) / room);
      if (high_ - low_ < 2) low_ = std::floor(low_), high_ = std::ceil(high_);
      return;
    }
    const double decade = std::pow(10, std::floor(std::log10(most / room)));
    for (const int digit : {10, 5, 2, 1})
      step_ = digit * decade * room >= most ? digit * decade : step_;
    high_ = std::ceil(most * 1.02 / step_) * step_;
  }

  double least() const { return value(low_); }
  double most() const { return value(high_); }
  double pixel(double x) const {
    return from_ + (to_ - from_) * ((is_log_ ? std::log2(x) : x) - low_) / (high_ - low_);
  }
  std::vector<double> ticks() const {
    std::vector<double> all;
    for (auto i = static_cast<int>(std::ceil(low_ / step_)); i * step_ <= high_; ++i)
      all.push_back(value(i * step_));
    return all;
  }

 private:
  double value(double place) const { return is_log_ ? std::exp2(place) : place; }

  bool is_log_;
  double from_, to_;
  double low_ = 0, high_ = 0, step_ = 1;
};

std::string line(const char* style, double x1, double y1, double x2, double y2) {
  return format(R"(<path class="{}" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", style, x1, y1, x2, y2);
}

std::string text(std::string_view content, double x, double y, const char* anchor,
                 double angle = 0) {
  return format(
      R"svg(<text transform="translate({:.1f} {:.1f}) rotate({:.1f})" text-anchor="{}">{}</text>)svg",
      x, y, angle, anchor, escaped(content));
}

/// `ceiling` is where a rising rule ends.
std::string draw(const Chart::Rule& rule, const Axis& x, const Axis& y, double ceiling) {
  if (rule.slope == 0) {
    const double level = y.pixel(rule.height);
    return line("rule", x.pixel(x.least()), level, x.pixel(x.most()), level) +
           text(rule.label, x.pixel(x.least()) + 4, level - 4, "start");
  }
  const double from = std::max(x.least(), y.least() / rule.slope);
  const double to = std::min(x.most(), ceiling / rule.slope);
  if (from >= to) return "";
  const auto [x1, y1] = std::pair(x.pixel(from), y.pixel(from * rule.slope));
  const auto [x2, y2] = std::pair(x.pixel(to), y.pixel(to * rule.slope));
  return line("rule", x1, y1, x2, y2) + text(rule.label, (x1 + x2) / 2 - 5, (y1 + y2) / 2 - 5,
                                             "middle", std::atan2(y2 - y1, x2 - x1) * 180 / M_PI);
}

std::string draw(const Chart::Curve& curve, const Axis& x, const Axis& y) {
  std::string path;
  std::string dots;
  for (const Chart::Point& point : curve.points) {
    path += format("{}{:.1f} {:.1f}", path.empty() ? "M" : "L", x.pixel(point.x), y.pixel(point.y));
    dots += format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.6"><title>{}</title></circle>)",
                   x.pixel(point.x), y.pixel(point.y), escaped(point.tip));
  }
  return format(R"(<g class="c{}{}">{}{}</g>)", curve.colour,
                curve.style == Chart::Curve::Dashed ? " peer" : "",
                curve.style == Chart::Curve::Dots ? "" : format(R"(<path d="{}"/>)", path), dots);
}

}  // namespace

std::string Chart::html() const {
  std::vector<double> xs;
  std::vector<double> ys;
  for (const Curve& curve : curves) {
    for (const Point& point : curve.points) xs.push_back(point.x), ys.push_back(point.y);
  }
  if (xs.empty()) return "";
  for (const Rule& rule : rules) {
    if (rule.slope == 0) ys.push_back(rule.height);
  }
  const double right = width - kRight;
  const double bottom = height - kBottom;
  const Axis x(true, std::ranges::min(xs), std::ranges::max(xs), kLeft, right);
  const Axis y(has_log_y, std::ranges::min(ys), std::ranges::max(ys), bottom, kTop);

  std::string svg;
  for (const double tick : x.ticks()) {
    svg += line("grid", x.pixel(tick), kTop, x.pixel(tick), bottom) +
           text(tick_label(tick), x.pixel(tick), bottom + 15, "middle");
  }
  for (const double tick : y.ticks()) {
    svg += line("grid", kLeft, y.pixel(tick), right, y.pixel(tick)) +
           text(format(fmt::runtime(tick < 1 ? "{:.2g}" : "{:g}"), tick), kLeft - 6,
                y.pixel(tick) + 4, "end");
  }
  svg += text(x_label, (kLeft + right) / 2, height - 8, "middle");
  svg += text(y_label, 12, (kTop + bottom) / 2, "middle", -90);
  for (const Rule& rule : rules) svg += draw(rule, x, y, std::ranges::max(ys));
  for (const Curve& curve : curves) svg += draw(curve, x, y);
  return format(
      R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}">{3}</svg></figure>)"
      "\n",
      escaped(title), width, height, svg);
}

}  // namespace tilewright::bench
