#include "io/dates.h"

#include <array>
#include <cctype>
#include <cstdlib>
#include <ctime>
#include <string>

namespace lockstep::io {
namespace {

struct DateFormat {
  const char* pattern;
  DateOrder order = DateOrder::kUnknown;  // That it needs, if it needs one.
};

constexpr auto kDateFormats = std::to_array<DateFormat>({{"%Y-%m-%d"},
                                                         {"%Y/%m/%d"},
                                                         {"%d.%m.%Y"},
                                                         {"%d/%m/%Y", DateOrder::kDayFirst},
                                                         {"%d/%m/%y", DateOrder::kDayFirst},
                                                         {"%d-%m-%Y", DateOrder::kDayFirst},
                                                         {"%m/%d/%Y", DateOrder::kMonthFirst},
                                                         {"%m/%d/%y", DateOrder::kMonthFirst},
                                                         {"%m-%d-%Y", DateOrder::kMonthFirst},
                                                         {"%d %b %Y"},
                                                         {"%d-%b-%Y"},
                                                         {"%d-%b-%y"},
                                                         {"%b %d, %Y"},
                                                         {"%b %d %Y"},
                                                         {"%Y-%m"},
                                                         {"%d.%m.%y"},
                                                         {"%d-%m-%y", DateOrder::kDayFirst},
                                                         {"%m-%d-%y", DateOrder::kMonthFirst},
                                                         {"%d %b %y"},
                                                         {"%b %d, %y"}});

// The text must hold nothing after the time and its zone.
std::optional<double> time_in(const char* text) {
  for (const char* pattern : {"%I:%M:%S %p", "%I:%M %p", "%H:%M:%S", "%H:%M"}) {
    std::tm time{};
    char* rest = strptime(text, pattern, &time);
    if (rest == nullptr) continue;
    const double fraction = *rest == '.' ? std::strtod(rest, &rest) : 0;
    if (*rest != 0 && std::string_view(rest) != " UTC" &&
        ((rest = strptime(rest, " %z", &time)) == nullptr || *rest != 0))
      return {};
    return 3600.0 * time.tm_hour + 60.0 * time.tm_min + time.tm_sec + fraction -
           static_cast<double>(time.tm_gmtoff);
  }
  return {};
}

std::optional<double> read_as(const std::string& text, const char* pattern) {
  std::tm date{.tm_mday = 1};
  const char* rest = strptime(text.c_str(), pattern, &date);
  if (rest == nullptr || date.tm_year < 1000 - 1900 || (*rest != 0 && *rest != ' ' && *rest != 'T'))
    return {};
  // strptime takes one digit for a short year, which would make a date of version 1.2.3.
  if (std::string_view(pattern).ends_with('y') &&
      std::isdigit(static_cast<unsigned char>(rest[-2])) == 0)
    return {};
  const int day = date.tm_mday;
  const auto midnight = static_cast<double>(timegm(&date));
  const std::optional<double> time = *rest == 0 ? 0 : time_in(rest + 1);
  if (date.tm_mday != day || !time) return {};  // timegm turns 30 February into a day of March.
  return midnight + *time;
}

}  // namespace

std::optional<double> date_in(std::string_view cell, DateOrder order) {
  if (cell.size() < 4 || cell.size() > 48) return {};
  const std::string text(cell);
  std::optional<double> found;
  for (const DateFormat& format : kDateFormats) {
    const bool is_open = order == DateOrder::kUnknown && format.order != DateOrder::kUnknown;
    if (format.order != DateOrder::kUnknown && format.order != order && !is_open) continue;
    const std::optional<double> seconds = read_as(text, format.pattern);
    if (!seconds) continue;
    if (!is_open) return seconds;
    if (found && found != seconds) return {};
    found = seconds;
  }
  return found ? found : time_in(text.c_str());
}

}  // namespace lockstep::io
