// Charts as inline SVG.
#pragma once

#include <string>
#include <vector>

namespace tilewright::bench {

/// All coordinates are positive. The x axis is logarithmic.
struct Chart {
  struct Point {
    double x, y;
    std::string tip;
  };
  struct Curve {
    enum Style : uint8_t { Dots, Joined, Dashed };

    int colour;  ///< A number for the page's style sheet, as the class `c0` and so on.
    Style style;
    std::vector<Point> points;
  };
  /// A line that rises as `slope * x`, or is level at `height`.
  struct Rule {
    std::string label;
    double height = 0, slope = 0;
  };

  std::string title, x_label, y_label;
  int width = 560, height = 380;
  bool has_log_y = false;
  std::vector<Curve> curves;
  std::vector<Rule> rules;

  /// A `figure` element; or nothing, if there is no point.
  std::string html() const;
};

}  // namespace tilewright::bench
