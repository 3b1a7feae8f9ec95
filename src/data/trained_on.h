#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace lockstep {

constexpr std::string_view kHeldOutStart = "# Held out of ";  // Of the list for the user.

// Which samples are held out for validation. training/hold_out.h has the rules.
struct HoldOutRule {
  double share = 0;
  bool takes_ends = false;  // Even a short document gives only its end.
  std::uint64_t by = 0;     // A hash of the name of the column whose groups are held out, if any.

  bool operator==(const HoldOutRule&) const = default;
};

// What one stage of training has seen, so that a later one does not validate on it.
struct TrainedOn {
  HoldOutRule rule;
  // The fingerprints of a few samples that it trained on: the first that a larger share would take.
  std::vector<std::uint64_t> witnesses;

  bool operator==(const TrainedOn&) const = default;
};

}  // namespace lockstep
