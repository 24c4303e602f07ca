#include "driver/account.h"
#include "support/html.h"

namespace tilewright {
namespace {

constexpr int64_t kRowsShown = 16, kColumnsShown = 32;
constexpr int kMostPatches = 2048;

/// A notebook puts the page inside its own, so every rule is kept to our class.
constexpr std::string_view kStyle = R"(
.tw { font: 14px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1280px;
      margin: auto; padding: 8px 20px 32px; overflow-wrap: anywhere }
.tw h2 { border-top: 1px solid #d0d7de; padding-top: 16px }
.tw table { border-collapse: collapse }
.tw th, .tw td { text-align: left; vertical-align: top; padding: 2px 12px 2px 0 }
.tw th { color: #57606a; font-weight: 600; white-space: nowrap }
.tw .lines { width: 100% }
.tw .lines td { border-top: 1px solid #eef1f4 }
.tw .source { font: 12.5px/1.6 ui-monospace, monospace; white-space: pre-wrap; width: 52% }
.tw .number { text-align: right; white-space: nowrap; color: #57606a }
.tw .poor { color: #b42318; font-weight: 600 }
.tw .chip { display: inline-block; background: #e7f0fb; border-radius: 4px; padding: 0 6px;
            margin: 1px 4px 1px 0; font-size: 12.5px }
.tw .remark { background: #fff3cd; border-radius: 4px; padding: 1px 6px; margin: 1px 0 }
.tw .track { width: 360px; background: #f3f5f7 }
.tw .bar { height: 14px; min-width: 2px; margin-top: 3px; background: #4c86c6 }
.tw .pictures { display: flex; flex-wrap: wrap; gap: 8px 24px; align-items: flex-start }
.tw figure { margin: 0; max-width: 100%; overflow-x: auto }
.tw figcaption { color: #57606a; font-size: 12.5px }
.tw .owners td { font: 10px/18px ui-monospace, monospace; text-align: center; padding: 0;
                 min-width: 24px; border: 1px solid #fff; white-space: nowrap }
)";

/// A hue for each warp, and a shade for each thread.
std::string colour(int thread, bool shaded) {
  return format("hsl({},65%,{}%)", (210 + thread / 32 * 137) % 360,
                shaded ? 88 - thread % 4 * 5 : 74);
}

std::string figure(double value, bool is_poor, const std::string& text) {
  return format(R"(<td class="number{}">{}</td>)", value > 0 && is_poor ? " poor" : "",
                value > 0 ? text : "");
}

std::string to_html(const std::vector<Account::Line>& lines) {
  std::string html = R"(<h3>Source</h3><table class="lines">)";
  std::string_view file;
  for (const Account::Line& line : lines) {
    if (file != line.loc.file) {
      html += format(R"(<tr><th colspan="2" style="white-space:normal">{}</th><th>Became</th>)"
                     "<th>Bank conflicts</th><th>Global efficiency</th></tr>\n",
                     escaped(file = line.loc.file));
    }
    html += format(R"(<tr><td class="number">{}</td><td class="source">{}</td><td>)", line.loc.line,
                   escaped(line.source));
    for (const std::string& one : line.instructions)
      html += format(R"(<span class="chip">{}</span>)", escaped(one));
    for (const std::string& one : line.remarks)
      html += format(R"(<div class="remark">{}</div>)", escaped(one));
    html += format(
        "</td>{}{}</tr>\n",
        figure(line.conflicts, line.conflicts > 1.5,
               line.conflicts == 1 ? "none" : format("{:.1f}-way", line.conflicts)),
        figure(line.efficiency, line.efficiency < 0.75, format("{:.0f}%", 100 * line.efficiency)));
  }
  return html + "</table>\n";
}

std::string shared_map(const Account::Launch& launch) {
  const auto percent = [&](int64_t bytes) {
    return 100 * static_cast<double>(bytes) / static_cast<double>(launch.shared_bytes);
  };
  std::string html =
      R"(<h3>Shared memory</h3><table><tr><th>Buffer</th><th></th><th class="number">Offset</th>)"
      R"(<th class="number">Bytes</th><th></th></tr>)";
  for (const auto& [name, type, offset, bytes, detail] : launch.shared) {
    html += format(R"(<tr><td><code>{}</code></td><td>{}{}{}</td><td class="number">{}</td>)"
                   R"(<td class="number">{}</td><td class="track">)"
                   R"(<div class="bar" style="margin-left:{:.2f}%;width:{:.2f}%"></div></td></tr>)"
                   "\n",
                   escaped(name), escaped(type), detail.empty() ? "" : ", ", detail, offset, bytes,
                   percent(offset), percent(bytes));
  }
  return html + "</table>\n";
}

/// The whole fragment by warp, in patches as large as they can be. Empty if it is too fine a
/// mosaic.
std::string overview(const Account::Fragment& fragment) {
  const auto warp = [&](int64_t row, int64_t column) {
    return fragment.at(row, column).thread / 32;
  };
  const auto repeats = [&](int64_t row) {
    for (int64_t column = 0; column < fragment.columns; ++column) {
      if (warp(row, column) != warp(row - 1, column)) return false;
    }
    return true;
  };
  std::string patches;
  int count = 0;
  for (int64_t top = 0, bottom = 1; top < fragment.rows; top = bottom++) {
    while (bottom < fragment.rows && repeats(bottom)) ++bottom;
    for (int64_t left = 0, right = 1; left < fragment.columns; left = right++) {
      while (right < fragment.columns && warp(top, right) == warp(top, left)) ++right;
      if (++count > kMostPatches) return "";
      patches += format(
          R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}"><title>warp {}</title></rect>)",
          left, top, right - left, bottom - top, colour(32 * warp(top, left), false),
          warp(top, left));
    }
  }
  return format(R"(<figure><svg width="300" height="{}" viewBox="0 0 {} {}" )"
                R"(preserveAspectRatio="none" shape-rendering="crispEdges">{}</svg>)"
                "<figcaption>All of it, with a colour for each warp</figcaption></figure>\n",
                std::clamp<int64_t>(300 * fragment.rows / fragment.columns, 19, 304),
                fragment.columns, fragment.rows, patches);
}

std::string corner(const Account::Fragment& fragment) {
  const int64_t rows = std::min(fragment.rows, kRowsShown);
  const int64_t columns = std::min(fragment.columns, kColumnsShown);
  std::string html = R"(<figure><table class="owners">)";
  for (int64_t row = 0; row < rows; ++row) {
    html += "<tr>";
    for (int64_t column = 0; column < columns; ++column) {
      const auto [thread, slot] = fragment.at(row, column);
      html += format(R"(<td style="background:{}" title="row {}, column {}: slot {}">{}</td>)",
                     colour(thread, true), row, column, slot, thread);
    }
    html += "</tr>\n";
  }
  return html + format(
                    "</table><figcaption>The thread of each element in the first {} x {}"
                    "</figcaption></figure>\n",
                    rows, columns);
}

}  // namespace

std::string to_html(const Account& account) {
  std::string html = format(
      "<!doctype html>\n"
      R"(<html lang="en"><head><meta charset="utf-8">)"
      R"(<meta name="viewport" content="width=device-width, initial-scale=1">)"
      "<title>{0}</title><style>{1}</style></head>\n"
      R"(<body><div class="tw"><h1>{0}</h1><p>{2}</p>)",
      escaped(account.title), kStyle, escaped(account.method));
  for (const Account::Launch& launch : account.launches) {
    html += format("\n<h2>Launch <code>{}</code></h2><table>", escaped(launch.name));
    for (const auto& [name, value] : launch.facts)
      html += format("<tr><th>{}</th><td>{}</td></tr>", name, escaped(value));
    html += "</table>\n" + to_html(launch.lines);
    if (!launch.shared.empty()) html += shared_map(launch);
    for (const Account::Fragment& fragment : launch.fragments) {
      html += format(
          R"(<h3>Fragment <code>{}</code></h3><p>{}: {}.</p><div class="pictures">{}{}</div>)",
          escaped(fragment.name), escaped(fragment.type), fragment.summary, overview(fragment),
          corner(fragment));
    }
  }
  return html + "</div></body></html>\n";
}

}  // namespace tilewright
