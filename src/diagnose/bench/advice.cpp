#include "src/diagnose/bench/advice.h"

#include <cmath>

#include "collectives/outer/exchange.h"
#include "collectives/outer/sparse.h"
#include "src/sync/exchange_plan.h"

namespace lockstep::bench {
namespace {

// A coarser codec, or an algorithm other than auto's, has to be this much faster to be worth it.
constexpr double kWorthNoise = 1.3;
constexpr double kWorthAFlag = 1.1;

// `native` is left out because it does not repeat, and `vote` because it needs its own optimizer.
const Result* fastest(const std::vector<Result>& results, Index bytes, Codec codec) {
  const auto cost = [](const Result& result) {
    return result.seconds * (result.algorithm == Algorithm::kAuto ? 1 : kWorthAFlag);
  };
  const Result* best = nullptr;
  for (const Result& result : results) {
    if (result.bytes != bytes || result.codec != codec || result.algorithm == Algorithm::kNative ||
        codec == Codec::kVote || !result.is_allreduce)
      continue;
    if (best == nullptr || cost(result) < cost(*best)) best = &result;
  }
  return best;
}

LocalStepSettings round_that_hides(double seconds, double step_seconds) {
  constexpr Index kLongestRound = 200;
  LocalStepSettings local{.every = 10};
  for (local.resolve();
       static_cast<double>(local.delay) * step_seconds < seconds && local.every < kLongestRound;
       local.resolve())
    local = {.every = local.every + 10};
  return local;
}

}  // namespace

Advice advise(const std::vector<Result>& results) {
  const Index bytes = std::ranges::max(results, {}, &Result::bytes).bytes;
  const Result* finest = nullptr;
  const Result* chosen = nullptr;
  int codecs = 0;
  for (const auto& [name, codec] : kCodecs) {  // From the finest to the coarsest.
    const Result* result = fastest(results, bytes, codec);
    if (result == nullptr) continue;
    if (codecs++ == 0) finest = chosen = result;
    if (result->seconds * kWorthNoise < chosen->seconds) chosen = result;
  }
  if (chosen == nullptr)
    return {"none", "Nothing that repeats and suits every optimizer was timed."};
  const std::string flags =
      fmt::format("--codec {} --allreduce {}", name_in(kCodecs, chosen->codec), chosen->name);
  const std::string size = format_bytes(static_cast<double>(bytes));
  if (codecs == 1) return {flags, "No other codec was timed."};
  if (chosen == finest) {
    return {flags,
            fmt::format("{} does not pay here: on {} no coarser codec is {} times as fast as {}.",
                        finest->codec == Codec::kFp32 ? "Compression" : "More compression", size,
                        kWorthNoise, name_in(kCodecs, finest->codec))};
  }
  return {flags, fmt::format("On {} that takes {:.3g} ms, against {:.3g} ms with {}. If a step's "
                             "arithmetic takes much longer than that, the codec matters little.",
                             size, 1e3 * chosen->seconds, 1e3 * finest->seconds,
                             name_in(kCodecs, finest->codec))};
}

Advice advise_local_steps(const std::vector<Result>& results, double step_seconds, int workers,
                          double round_trip) {
  constexpr double kBearableWait = 0.25;  // Of a step. The backward pass hides about as much.
  constexpr Index kShortRound = 20;
  const Index bytes = std::ranges::max(results, {}, &Result::bytes).bytes;
  // Per-step exchanges below 4 bits cost Adam and Muon more than local steps do.
  double every_step = INFINITY;
  const Result* average = nullptr;
  for (const auto& [name, codec] : kCodecs) {
    const Result* result = fastest(results, bytes, codec);
    if (result == nullptr) continue;
    if (block_bytes(codec) >= block_bytes(Codec::kFourBit))
      every_step = std::min(every_step, result->seconds);
    if (average == nullptr || block_bytes(codec) >= block_bytes(Codec::kTwoBit)) average = result;
  }
  const std::string step = fmt::format("a step of {:.3g} ms", 1e3 * step_seconds);
  if (average == nullptr || every_step < kBearableWait * step_seconds)
    return {"--sync-every 1", fmt::format("With {}, local steps would save little.", step)};
  const LocalStepSettings dense = round_that_hides(average->seconds, step_seconds);
  const auto advice = [&](const LocalStepSettings& local, std::string_view codec, double seconds,
                          const std::string& more) {
    return Advice{
        fmt::format("--sync-every {} --optimizer muon --codec {}", local.every, codec),
        fmt::format("With {}, that leaves {:.3g} ms for an average that takes {:.3g} ms.{}", step,
                    1e3 * static_cast<double>(local.delay) * step_seconds, 1e3 * seconds, more)};
  };
  // Sparse updates are gathered and not reduced, so their bytes grow with the workers.
  const auto bytes_of = [&](const outer::Rule& rule) {
    const outer::Layout layout({{"", {outer::kSparseChunk, 64}}}, rule);
    return static_cast<double>(outer::group_bytes_per_round(layout, workers));
  };
  const double share = bytes_of({workers, Codec::kFp32, outer::kDefaultSparseShare}) /
                       bytes_of({workers, average->codec});
  const double latency = std::min(round_trip, average->seconds);
  const double seconds = latency + share * (average->seconds - latency);
  const LocalStepSettings sparse = round_that_hides(seconds, step_seconds);
  const std::string comparison = fmt::format(
      " With {}, sparse sends {:.2g} times the bytes of {}, which needs --sync-every {}.",
      count_of(workers, "worker"), share, name_in(kCodecs, average->codec), dense.every);
  // At the same H it ends a little higher, and at half of it lower.
  return dense.every > kShortRound && 2 * sparse.every <= dense.every
             ? advice(sparse, "sparse", seconds, comparison)
             : advice(dense, name_in(kCodecs, average->codec), average->seconds, comparison);
}

}  // namespace lockstep::bench
