#include <deque>

#include "src/diagnose/known_sum.h"
#include "src/diagnose/selftest/checks.h"
#include "src/job/shared_errors.h"

namespace lockstep::selftest {
namespace {

// Among the ranks of each node, as --partition has them.
void check_partition(const Job& job, const Hardware& hardware, Stream& stream, Index length,
                     const OnFinding& report) {
  const ProcessGroup node = job.split(job.topology().node_of[job.rank()]);
  Communicator communicator(node, *hardware.device, hardware.backend);
  KnownSum sum(node, *hardware.device, stream, length);
  abort_on_lone_failure(job, [&] {
    for (const Codec codec : {Codec::kFp32, Codec::kFp16, Codec::kTwoBit}) {
      const Method method = scatter_with(codec, node, *hardware.device);
      report({fmt::format("scatter and gather {}", name_in(kCodecs, codec)),
              sum.error_of(communicator, method, sum.output()), sum.allowed_error(method)});
    }
    return ExitStatus::kDone;
  });
}

}  // namespace

void check_collectives(const Job& job, const Hardware& hardware, Index longest,
                       const OnFinding& report) {
  Device& device = *hardware.device;
  const std::unique_ptr<Stream> stream = device.make_stream();
  std::deque<KnownSum> sums;
  for (const Index length : {Index{33}, Index{1000}, longest})
    sums.emplace_back(job, device, *stream, length);
  const auto check = [&](Communicator& communicator, const Method& method) {
    if (objection_to(method, hardware.native_sum())) return;
    Finding finding{fmt::format("{} {}", name_in(kAlgorithms, method.algorithm),
                                name_in(kCodecs, method.codec)),
                    0, sums[0].allowed_error(method)};
    for (KnownSum& sum : sums) finding.add_case(sum.error_of(communicator, method, sum.output()));
    report(finding);
  };
  for (const bool native : {false, true}) {
    if (native && hardware.native_sum() == NativeSum::kNone) continue;
    Communicator communicator(job, device, hardware.backend, native);
    abort_on_lone_failure(job, [&] {
      for (const Named<Algorithm>& algorithm : kAlgorithms) {
        if (algorithm.value == Algorithm::kAuto ||
            (algorithm.value == Algorithm::kNative) != native)
          continue;
        for (const Named<Codec>& codec : kCodecs)
          check(communicator, {algorithm.value, codec.value});
      }
      return ExitStatus::kDone;
    });
  }
  check_partition(job, hardware, *stream, longest, report);
}

}  // namespace lockstep::selftest
