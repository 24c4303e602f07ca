#include <fmt/format.h>

#include <algorithm>

#include "bench/report.h"

namespace tilewright::bench {
namespace {

using Line = std::vector<std::string>;

std::string fixed(std::optional<double> value, int digits) {
  return value ? format("{:.{}f}", *value, digits) : "";
}

/// About three digits, or all those before the point.
std::string rate(std::optional<double> value) {
  return fixed(value, value >= 100 ? 0 : (value >= 10 ? 1 : (value >= 1 ? 2 : 3)));
}

std::string exact(std::optional<double> value) { return value > 0 ? format("{}", *value) : ""; }

std::string csv_text(std::string_view text) {
  const size_t start = text.find_first_not_of(" \t\r\n");
  const bool may_run =
      start != 0 || std::string_view("=+-@").find(text[0]) != std::string_view::npos;
  std::string cell = may_run && !text.empty() ? "\"'" : "\"";
  for (const char c : text) cell.append(c == '"' ? 2 : 1, c == '\0' ? ' ' : c);
  return cell + '"';
}

std::string caveats_of(const Row& row) { return format("{}", fmt::join(row.caveats, ", ")); }

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

Cells cells_of(const std::vector<Series>& all) {
  std::vector<std::pair<const Series*, const Row*>> rows;
  for (const Series& series : all) {
    for (const Row* row : series.in_order()) rows.emplace_back(&series, row);
  }
  std::ranges::stable_sort(rows, {}, [](const auto& each) {
    return std::tie(each.second->family, each.second->m, each.second->id);
  });
  Cells cells{{false, false, false, false, true, true, true, true, true, false},
              {{"run", "case", "name", "status", "us", "TFLOP/s", "GB/s", "of cuBLASLt", "of first",
                "note"}}};
  for (const auto& [series, row] : rows) {
    const std::string why = row->reason.empty() ? row->message : row->reason + ": " + row->message;
    cells.lines.push_back({all.size() > 1 ? series->label : "", row->type + " " + row->arguments,
                           row->name, row->status, fixed(row->latency_us, 1), rate(row->tflops()),
                           rate(row->gbps()), fixed(row->to_peer(), 2), fixed(row->to_baseline, 2),
                           row->caveats.empty() ? why : caveats_of(*row)});
  }
  for (auto column = std::ssize(cells.is_number); column-- > 0;) {
    const auto is_blank = [&](const Line& line) { return line[column].empty(); };
    if (!std::all_of(cells.lines.begin() + 1, cells.lines.end(), is_blank)) continue;
    cells.is_number.erase(cells.is_number.begin() + column);
    for (Line& line : cells.lines) line.erase(line.begin() + column);
  }
  return cells;
}

std::string to_table(const std::vector<Series>& all) {
  auto [is_number, lines] = cells_of(all);
  std::vector<size_t> widths(is_number.size());
  for (Line& line : lines) {
    for (size_t i = 0; i < line.size(); ++i)
      widths[i] = std::max(widths[i], width_of(line[i] = printable(line[i], 160)));
  }
  std::string text;
  for (const Line& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) {
      const std::string gap(widths[i] - width_of(line[i]), ' ');
      text += (is_number[i] ? gap + line[i] : line[i] + gap) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  for (const Series& series : all) {
    std::string margin = format("\n{}: ", series.label);
    for (const std::string& line : headlines(series))
      text += std::exchange(margin, "   ") + printable(line, 1000) + "\n";
  }
  return text;
}

std::string to_csv(const std::vector<Series>& all) {
  std::string text =
      "run,backend,device,protocol,id,type,args,name,sources,testlist,scheme,status,reason,message,"
      "m,latency_us,tflops,gbps,peer_latency_us,ratio_to_peer,ratio_to_first_run,caveats\r\n";
  for (const Series& series : all) {
    for (const Row* row : series.in_order()) {
      for (const std::string& label :
           {series.label, series.backend, series.device, series.protocol, row->id, row->type,
            row->arguments, row->name, row->sources, row->list, row->scheme, row->status,
            row->reason, row->message})
        text += csv_text(label) + ",";
      for (const std::optional<double> number :
           {std::optional(row->m), row->latency_us, row->tflops(), row->gbps(), row->peer_us,
            row->to_peer(), row->to_baseline})
        text += exact(number) + ",";
      text += csv_text(caveats_of(*row)) + "\r\n";
    }
  }
  return text;
}

}  // namespace tilewright::bench
