#include "bench/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

namespace tilewright::bench {
namespace {

using Clock = std::chrono::steady_clock;

double size_of(const Case& c) {
  constexpr double kFlopsPerByte = 300;  // Where an H100 is as busy as its memory.
  return c.cost.flops + kFlopsPerByte * c.cost.moved_bytes;
}

std::vector<double> sizes_of(const std::vector<const Case*>& cases) {
  std::vector<double> sizes;
  for (const Case* c : cases) sizes.push_back(size_of(*c));
  return sizes;
}

std::string outcome_of(const Json& row) {
  const Json& metrics = row["metrics"];
  if (row["status"] != "ok")
    return format("{}: {}", text_of(row["reason"]), text_of(row["message"]));
  if (metrics.empty()) return "passed";
  const bool has_flops = metrics.contains("tflops");
  std::string text =
      format("{:.1f} us, {:.4g} {}", metrics["latency_us"].get<double>(),
             metrics[has_flops ? "tflops" : "gbps"].get<double>(), has_flops ? "TFLOP/s" : "GB/s");
  if (const Json& ratio = at(metrics, "/peer/ratio"); ratio.is_number())
    text += format(", {:.2f} of cuBLASLt", ratio.get<double>());
  return at(metrics, "/telemetry/throttled") == true ? text + ", throttled" : text;
}

}  // namespace

Forecast::Forecast(std::span<const double> sizes)
    : cases_left_(static_cast<double>(sizes.size())),
      size_left_(std::accumulate(sizes.begin(), sizes.end(), 0.0)) {}

void Forecast::add(double size, double seconds) {
  cases_left_ -= 1;
  size_left_ -= size;
  // The first case has the start of everything in its time.
  if (!std::exchange(has_started_, true)) return;
  count_ += 1;
  sizes_ += size;
  seconds_ += seconds;
  squares_ += size * size;
  products_ += size * seconds;
}

std::optional<double> Forecast::seconds_left() const {
  if (count_ == 0) return std::nullopt;
  // The line of least squares, with neither its slope nor its start below zero. Cases far smaller
  // than those to come say little about the slope.
  const double doubt = 0.1 * size_left_ / std::max(cases_left_, 1.0);
  const double spread = count_ * (squares_ + doubt * doubt) - sizes_ * sizes_;
  const double fitted = spread > 0 ? (count_ * products_ - sizes_ * seconds_) / spread : 0;
  const double slope = std::clamp(fitted, 0.0, seconds_ / sizes_);
  return cases_left_ * (seconds_ - slope * sizes_) / count_ + slope * std::max(size_left_, 0.0);
}

Progress::Progress(const std::vector<const Case*>& cases)
    : total_(cases.size()), forecast_(sizes_of(cases)) {}

Progress::~Progress() { draw(""); }

std::string Progress::time_left() const {
  const std::optional<double> left = forecast_.seconds_left();
  if (!left) return "?:?? left";
  const auto seconds = static_cast<int64_t>(std::min(std::ceil(*left), 1e9));
  return seconds < 3600
             ? format("{}:{:02} left", seconds / 60, seconds % 60)
             : format("{}:{:02}:{:02} left", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

void Progress::draw(std::string_view bar) const {
  winsize window{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) return;
  const size_t width = window.ws_col > 4 ? window.ws_col - 4 : 76;
  std::fputs(format("\r{}\033[K", printable(bar, width)).c_str(), stderr);
}

void Progress::start(const Case& c) {
  constexpr size_t kCells = 24;
  start_ = Clock::now();
  draw(format("[{:<{}}] {}/{}, {}  {} {}", std::string(kCells * done_ / total_, '#'), kCells, done_,
              total_, time_left(), c.type, summary(c.args)));
}

void Progress::end(const Case& c, const Json& row) {
  forecast_.add(size_of(c), std::chrono::duration<double>(Clock::now() - start_).count());
  draw("");
  say(format("[{}/{}, {}] {} {} {}: {}\n", ++done_, total_, time_left(), text_of(row["status"]),
             printable(c.id), printable(summary(c.args), 160), printable(outcome_of(row), 400)));
}

void say(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace tilewright::bench
