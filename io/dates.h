#pragma once

#include <optional>
#include <string_view>

namespace lockstep::io {

// How to read a date such as 01/02/2024.
enum class DateOrder { kUnknown, kDayFirst, kMonthFirst };

// The seconds since 1970 of a date with or without a time, or since midnight of a time alone. A
// time with no zone counts as UTC. With kUnknown, a date that could be two days gives nothing.
std::optional<double> date_in(std::string_view cell, DateOrder order);

}  // namespace lockstep::io
