#include <algorithm>
#include <set>

#include "bench/chart.h"
#include "bench/report.h"
#include "support/html.h"

namespace tilewright::bench {
namespace {

constexpr int kColours = 6;
constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tilewright benchmarks</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1240px; margin: 2em auto; padding: 0 1em; }
dt { float: left; width: 1.6em; font-weight: 700; color: var(--c); }
dd { margin: 0 0 .8em 1.6em; overflow-wrap: anywhere; }
.charts { display: grid; gap: 1.2em; grid-template-columns: repeat(auto-fill, minmax(min(100%, 480px), 1fr)); }
.charts.small { grid-template-columns: repeat(auto-fill, minmax(min(100%, 340px), 1fr)); }
figure { margin: 0; align-self: end; }
figcaption { font-weight: 600; overflow-wrap: anywhere; }
.small figcaption { font-size: 12px; }
svg text { font-size: 11px; fill: currentColor; }
svg path { fill: none; stroke: var(--c); stroke-width: 1.6; }
svg circle { fill: var(--c); fill-opacity: .75; }
svg .grid { stroke: #8883; stroke-width: 1; }
svg .rule { stroke: #888; }
.peer path { stroke-dasharray: 4 3; opacity: .7; }
.peer circle { fill: Canvas; stroke: var(--c); }
.c0 { --c: #1f77d0; } .c1 { --c: #e6730f; } .c2 { --c: #1d9c63; }
.c3 { --c: #c2469a; } .c4 { --c: #8a6bd6; } .c5 { --c: #9c8a1a; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; }
th, td { padding: 2px 8px; text-align: left; vertical-align: top; border-bottom: 1px solid #8883; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
</style></head><body>
<h1>Tilewright benchmarks</h1>
)";

/// The series of one protocol. Those of different ones share no chart.
class Section {
 public:
  Section(const std::vector<Series>& all, const std::string& protocol) : all_(all) {
    for (const Series& series : all) {
      if (series.protocol == protocol) members_.push_back(&series);
    }
  }

  std::string html() const {
    Chart to_peer = ratios("Speed beside cuBLASLt", &Row::to_peer);
    Chart to_first = ratios("Speed beside run " + members_[0]->label, &Row::to_baseline);
    const std::string peer = to_peer.html();
    return format(R"(<h2>Protocol {}</h2><div class="charts">{}{}{}</div>{})"
                  R"(<h3>Throughput against M</h3>{}<div class="charts small">{}</div>)",
                  escaped(members_[0]->protocol), roofline().html(), peer, to_first.html(),
                  peer.empty() ? "<p>No peer was timed, so there is no ratio to one.</p>" : "",
                  peer.empty() ? ""
                               : "<p>The dashed lines are cuBLASLt's, after our quantiser where A "
                                 "needs one.</p>",
                  throughputs());
  }

 private:
  int colour(const Series& series) const {
    return static_cast<int>(&series - all_.data()) % kColours;
  }

  static Chart::Point point(double x, double y, const Row& row, std::string_view whose) {
    return {x, y, format("{}: {:.4g}\n{} {}\n{}", whose, y, row.type, row.arguments, row.name)};
  }

  template <class Ratio>
  Chart ratios(const std::string& title, Ratio ratio) const {
    Chart chart{title, "M", "ratio (above 1 is faster)"};
    chart.rules = {{"", 1}};
    for (const Series* series : members_) {
      auto& curve = chart.curves.emplace_back(Chart::Curve{colour(*series), Chart::Curve::Dots});
      for (const auto& [id, row] : series->rows) {
        if (const std::optional<double> y = std::invoke(ratio, row); y && row.m > 0)
          curve.points.push_back(point(row.m, *y, row, series->label));
      }
    }
    return chart;
  }

  /// Where the device's limits are not known, the roofs are the most that any case reached.
  Chart roofline() const {
    Chart chart{"Roofline of the products", "operations for each byte moved", "TFLOP/s"};
    chart.has_log_y = true;
    double most_tflops = 0;
    double most_gbps = 0;
    for (const Series* series : members_) {
      auto& curve = chart.curves.emplace_back(Chart::Curve{colour(*series), Chart::Curve::Dots});
      for (const auto& [id, row] : series->rows) {
        most_gbps = std::max(most_gbps, row.gbps().value_or(0));
        if (!row.tflops() || row.bytes == 0) continue;
        most_tflops = std::max(most_tflops, *row.tflops());
        curve.points.push_back(point(row.flops / row.bytes, *row.tflops(), row, series->label));
      }
    }
    const Series& first = *members_[0];
    const std::string nominal = members_.size() > 1 ? first.label + "'s nominal" : "nominal";
    for (const auto& [type, tflops] : first.tflops_limits)
      chart.rules.push_back({format("{} {}: {:.0f} TFLOP/s", nominal, type, tflops), tflops});
    if (chart.rules.empty())
      chart.rules.push_back({format("most reached: {:.3g} TFLOP/s", most_tflops), most_tflops});
    const double gbps = first.gbps_limit.value_or(most_gbps);
    chart.rules.push_back(
        {format("{}: {:.4g} GB/s", first.gbps_limit ? nominal : "most reached", gbps), 0,
         gbps * 1e-3});
    return chart;
  }

  /// A small chart for each family.
  std::string throughputs() const {
    std::map<std::string, Chart> charts;
    for (const Series* series : members_) {
      const std::string* family = nullptr;
      for (const Row* row : series->in_order()) {
        const std::optional<double> rate = row->flops > 0 ? row->tflops() : row->gbps();
        if (!rate || row->m == 0) continue;
        const Chart blank{row->family, "M", row->flops > 0 ? "TFLOP/s" : "GB/s", 380, 240};
        std::vector<Chart::Curve>& curves = charts.emplace(row->family, blank).first->second.curves;
        if (family == nullptr || *family != row->family) {
          curves.push_back({colour(*series), Chart::Curve::Dashed});
          curves.push_back({colour(*series), Chart::Curve::Joined});
        }
        family = &row->family;
        curves.back().points.push_back(point(row->m, *rate, *row, series->label));
        if (const std::optional<double> ratio = row->to_peer())
          curves[curves.size() - 2].points.push_back(
              point(row->m, *rate / *ratio, *row, "cuBLASLt"));
      }
    }
    std::string html;
    for (const auto& [family, chart] : charts) html += chart.html();
    return html;
  }

  const std::vector<Series>& all_;
  std::vector<const Series*> members_;
};

std::string table(const std::vector<Series>& all) {
  const auto [is_number, lines] = cells_of(all);
  std::string html;
  for (const std::vector<std::string>& line : lines) {
    html += "<tr>";
    for (size_t i = 0; i < line.size(); ++i) {
      html += format("<{0}{1}>{2}</{0}>", &line == lines.data() ? "th" : "td",
                     is_number[i] ? R"( class="number")" : "", escaped(printable(line[i], 1000)));
    }
    html += "</tr>\n";
  }
  return format(R"(<h2>Cases</h2><div class="wide"><table>{}</table></div>)", html);
}

}  // namespace

std::string to_html(const std::vector<Series>& all) {
  std::string html = std::string(kHead) + "<dl>";
  for (int i = 0; const Series& series : all) {
    html += format(R"(<dt class="c{}">{}</dt><dd>)", i++ % kColours, series.label);
    for (const std::string& line : headlines(series)) html += escaped(line) + "<br>";
    html += "</dd>\n";
  }
  html += "</dl>\n";
  for (std::set<std::string> protocols; const Series& series : all) {
    if (protocols.insert(series.protocol).second) html += Section(all, series.protocol).html();
  }
  return html + table(all) + "\n</body></html>\n";
}

}  // namespace tilewright::bench
