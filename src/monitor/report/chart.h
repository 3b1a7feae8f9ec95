#pragma once

#include <string>
#include <vector>

// Pieces of HTML. All text that they are given is escaped.
namespace lockstep::report {

std::string escaped(std::string_view text);
std::string_view colour_of(size_t number);
std::string swatch(size_t number, std::string_view label);

struct Line {
  size_t colour = 0;
  std::string name;
  std::vector<std::pair<double, double>> points;
  std::vector<double> marks;  // The x values at which to draw dashed vertical lines.
};

// Empty if no line has points. Long lines are averaged down.
std::string line_chart(std::string_view title, std::string_view x_label, std::vector<Line> lines,
                       bool may_be_logarithmic = true);

// Draws a stacked horizontal bar, scaled so that `whole` fills the width.
std::string bar(const std::vector<std::pair<std::string_view, double>>& coloured_parts,
                double whole);

}  // namespace lockstep::report
