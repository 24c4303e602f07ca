// What `tilewright report` writes. Each series is compared with the first of its protocol.
#pragma once

#include "bench/series.h"

namespace tilewright::bench {

std::string to_table(const std::vector<Series>& all);
/// A line for each row of each series. No cell is one that a spreadsheet would run as a formula.
std::string to_csv(const std::vector<Series>& all);
/// One page, with no script, that loads nothing.
std::string to_html(const std::vector<Series>& all);

/// The table's heading and its rows, which the page has too. A case's rows stand together.
struct Cells {
  std::vector<bool> is_number;
  std::vector<std::vector<std::string>> lines;
};

Cells cells_of(const std::vector<Series>& all);

}  // namespace tilewright::bench
