#include "src/monitor/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "io/encoding.h"
#include "ops/base/types.h"

namespace lockstep::report {
namespace {

constexpr double kLeft = 66;
constexpr double kRight = 500;
constexpr double kTop = 10;
constexpr double kBottom = 240;

// Every mean is over as many points, or a curve would look noisier in one part than in another.
void average_down(std::vector<std::pair<double, double>>& points) {
  constexpr Index kMostPoints = 200;
  const Index count = std::ssize(points);
  if (count <= kMostPoints) return;
  const Index width = ceil_div(count, kMostPoints);
  std::vector<std::pair<double, double>> means(ceil_div(count, width));
  for (Index i = 0; i < std::ssize(means); ++i) {
    for (const auto& [x, y] :
         std::span(points).subspan(std::min(i * width, count - width), width)) {
      means[i].first += x / static_cast<double>(width);
      means[i].second += y / static_cast<double>(width);
    }
  }
  points = std::move(means);
}

// An axis that starts and ends at round numbers, with evenly spaced ticks. On a logarithmic one
// they are powers of ten.
class Axis {
 public:
  Axis(double low, double high, double from, double to, bool is_logarithmic = false)
      : from_(from), to_(to), is_logarithmic_(is_logarithmic) {
    low = scaled(low);
    high = scaled(high);
    // A line that is all but flat is drawn against 0, with ticks of few digits.
    if (!is_logarithmic && high - low <= 0.01 * std::abs(high)) {
      low = std::min(0.0, 1.1 * low);
      high = low == 0 && high == 0 ? 1 : std::max(0.0, 1.1 * high);
    }
    const double rough = std::max(high - low, is_logarithmic ? 5 : 1e-30) / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step_ = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    first_ = std::floor(low / step_);
    steps_ = std::isfinite(rough)
                 ? std::clamp(static_cast<int>(std::ceil(high / step_) - first_), 1, 10)
                 : 1;
  }

  int steps() const { return steps_; }
  double tick(int number) const {
    const double value = (first_ + number) * step_;
    return is_logarithmic_ ? std::pow(10, value) : value;
  }
  double place(double value) const {
    return from_ + (scaled(value) / step_ - first_) / steps_ * (to_ - from_);
  }

 private:
  double scaled(double value) const { return is_logarithmic_ ? std::log10(value) : value; }

  double from_;
  double to_;
  bool is_logarithmic_;
  double step_;
  double first_;
  int steps_;
};

std::string grid(const Axis& across, const Axis& up, std::string_view x_label) {
  std::string svg;
  for (int i = 0; i <= up.steps(); ++i) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0},{2:.1f}H{1}"/><text x="{0}" y="{2:.1f}" dx="-6" dy="4" text-anchor="end">{3:.5g}</text>)",
        kLeft, kRight, up.place(up.tick(i)), up.tick(i));
  }
  for (int i = 0; i <= across.steps(); ++i)
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.8g}</text>)",
                       across.place(across.tick(i)), kBottom + 18, across.tick(i));
  return svg + fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)",
                           (kLeft + kRight) / 2, kBottom + 36, escaped(x_label));
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : io::without_controls(text)) {
    const bool is_special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string_view colour_of(size_t number) {
  // Okabe and Ito's colour-blind-safe palette, with grey instead of its black and yellow.
  constexpr std::array<std::string_view, 7> kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                     "#e69f00", "#56b4e9", "#888888"};
  return kColours[number % kColours.size()];
}

std::string swatch(size_t number, std::string_view label) {
  return fmt::format(R"(<span class="key"><i style="background:{}"></i>{}</span>)",
                     colour_of(number), escaped(label));
}

std::string line_chart(std::string_view title, std::string_view x_label, std::vector<Line> lines,
                       bool may_be_logarithmic) {
  double right = 0;
  double low = INFINITY;
  double high = -INFINITY;
  for (Line& line : lines) {
    average_down(line.points);
    for (const auto& [x, y] : line.points) {
      right = std::max(right, x);
      low = std::min(low, y);
      high = std::max(high, y);
    }
  }
  if (low > high) return "";
  // One run that diverged would flatten all others on a linear scale.
  const bool is_logarithmic = may_be_logarithmic && low > 0 && high > 100 * low;
  const Axis across(0, right, kLeft, kRight);
  const Axis up(low, high, kBottom, kTop, is_logarithmic);
  std::string svg = grid(across, up, x_label);
  for (const Line& line : lines) {
    std::string points;
    for (const auto& [x, y] : line.points)
      points += fmt::format("{:.1f},{:.1f} ", across.place(x), up.place(y));
    svg += fmt::format(R"(<g stroke="{}"><title>{}</title><polyline points="{}"/>)",
                       colour_of(line.colour), escaped(line.name), points);
    for (size_t i = 0; line.points.size() <= 30 && i < line.points.size(); ++i)
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="1.5"/>)",
                         across.place(line.points[i].first), up.place(line.points[i].second));
    for (const double mark : line.marks)
      svg += fmt::format(R"(<path class="restart" d="M{:.1f},{}V{}"/>)", across.place(mark), kTop,
                         kBottom);
    svg += "</g>";
  }
  return fmt::format(
             R"(<figure><figcaption>{0}{1}</figcaption><svg viewBox="0 0 530 282" role="img" aria-label="{0}">{2}</svg></figure>)",
             escaped(title), is_logarithmic ? ", on a logarithmic scale" : "", svg) +
         "\n";
}

std::string bar(const std::vector<std::pair<std::string_view, double>>& coloured_parts,
                double whole) {
  std::string html = R"(<div class="bar">)";
  for (const auto& [colour, size] : coloured_parts)
    html += fmt::format(R"(<i style="background:{};width:{:.2f}%"></i>)", colour,
                        whole > 0 ? 100 * size / whole : 0);
  return html + "</div>";
}

}  // namespace lockstep::report
