#include "src/known_sum.h"
#include "src/selftest/checks.h"

namespace lockstep::selftest {

std::vector<Finding> check_collectives(const World& world, const Hardware& hardware) {
  Device& device = *hardware.device;
  const std::unique_ptr<Stream> stream = device.make_stream();
  std::vector<Finding> findings;
  for (const bool native : {false, true}) {
    if (native && hardware.native_sum() == NativeSum::kNone) continue;
    const Connection connection = connect(
        world, device, *stream, native ? Algorithm::kNative : Algorithm::kAuto, hardware.carrier);
    for (const auto& [algorithm_name, algorithm] : kAlgorithms) {
      if (algorithm == Algorithm::kAuto || (algorithm == Algorithm::kNative) != native) continue;
      for (const auto& [codec_name, codec] : kCodecs) {
        const Method method{algorithm, codec};
        if (!objection_to(method, hardware.native_sum()).empty()) continue;
        Finding& finding =
            findings.emplace_back(Finding{fmt::format("{} {}", algorithm_name, codec_name)});
        for (const Index length : {33, 1000, 70001}) {
          KnownSum sum(world, device, *stream, length);
          finding.allowed = sum.allowed_error(method);
          finding.add_case(sum.error_of(*connection.allreduce, method));
        }
      }
    }
    stream->synchronize();
  }
  return findings;
}

}  // namespace lockstep::selftest
