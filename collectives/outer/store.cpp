#include "collectives/outer/store.h"

#include <algorithm>

#include "ops/base/clock.h"
#include "ops/base/text.h"

namespace lockstep::outer {

void check_store_name(const std::string& place) {
  if (place.empty()) refuse("the store has no name.");
  if (!is_s3(place)) {
    const size_t slash = place.find('/');
    if (slash == std::string::npos || slash == 0 || place[slash - 1] != ':') return;
    refuse(
        "a store is a folder or s3://BUCKET/PREFIX. For a server other than Amazon's, set "
        "AWS_ENDPOINT_URL.");
  }
  const std::string bucket = place.substr(5, place.find('/', 5) - 5);
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '.' || letter == '_';
  };
  if (bucket.empty() || !std::ranges::all_of(bucket, is_plain) ||
      place.find_first_of("?@") != std::string::npos)
    refuse(
        "a store in S3 is named s3://BUCKET/PREFIX, and nothing more. Its key belongs in "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
}

double poll_interval(double waited) { return std::clamp(waited / 8, 0.01, 5.0); }

PatientStore::PatientStore(const std::string& place, double patience, Signals& signals)
    : place_(place.substr(0, std::max<size_t>(1, place.find_last_not_of('/') + 1))),
      patience_(patience),
      signals_(signals) {
  check_store_name(place);
  store_ = is_s3(place) ? open_s3_store(place_, patience, signals) : open_folder_store(place_);
}

void PatientStore::retry(const std::function<void()>& call) {
  constexpr double kLongestPause = 30;
  constexpr double kWorthANote = 3;
  const double started = now();
  for (double pause = 0.05;; pause = std::min({2 * pause, kLongestPause, patience_ / 8})) {
    try {
      call();
      if (is_down_.exchange(false)) signals_.note(fmt::format("{} answers again.", place_));
      return;
    } catch (const Unreachable& error) {
      const double waited = now() - started;
      if (waited >= patience_)
        throw Unreachable(fmt::format("the store {} could not be reached for {}: {}.", place_,
                                      format_duration(waited), error.what()));
      if (waited > kWorthANote && !is_down_.exchange(true))
        signals_.note(fmt::format("cannot reach {}: {}. Trying again for up to {}.", place_,
                                  error.what(), format_duration(patience_)));
    }
    signals_.sleep(pause);
  }
}

std::optional<std::string> PatientStore::get(const std::string& name, Index most) {
  std::optional<std::string> bytes;
  retry([&] { bytes = store_->get(name, most); });
  if (bytes) signals_.bytes_received += std::ssize(*bytes);
  return bytes;
}

bool PatientStore::put(const std::string& name, std::string_view bytes) {
  bool is_new = false;
  retry([&] { is_new = store_->put(name, bytes); });
  signals_.bytes_sent += std::ssize(bytes);
  return is_new;
}

}  // namespace lockstep::outer
