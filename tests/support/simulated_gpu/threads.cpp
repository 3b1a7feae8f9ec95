#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "tests/support/simulated_gpu/machine.h"

namespace simulated {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = (size_t{64} << 10) + 320;  // Uneven, to spread over the cache.

enum class Stop { kRunning, kShuffle, kBallot, kBarrier, kExit };

struct Thread {
  boost::context::fiber own;
  boost::context::fiber scheduler;
  Stop stop = Stop::kRunning;
  std::uint64_t offered = 0;
  std::uint64_t received = 0;
  unsigned from_lane = 0;
};

struct OwnStack {
  char* base;
  boost::context::stack_context allocate() const {
    boost::context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = base + kStackBytes;
    return stack;
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

std::array<Thread, kMostThreads> threads;
alignas(64) char stacks[kMostThreads][kStackBytes];
unsigned current_block = 0;
unsigned current_blocks = 0;

Thread& pause(Stop stop) {
  Thread& thread = threads[toucher.thread];
  thread.stop = stop;
  thread.scheduler = std::move(thread.scheduler).resume();
  return thread;
}

// Rising, falling or shuffled, in turn from launch to launch.
std::vector<unsigned> in_some_order(unsigned count, unsigned turn) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (turn % 3 == 1) std::ranges::reverse(order);
  if (turn % 3 == 2) std::ranges::shuffle(order, std::minstd_rand(turn));
  return order;
}

// Runs a warp up to the next barrier or to its end. True if any lane waits at a barrier.
bool run_warp(unsigned warp, const std::vector<unsigned>& lane_order) {
  const std::span<Thread> lanes(&threads[warp * kWarp], kWarp);
  while (true) {
    for (const unsigned lane : lane_order) {
      if (lanes[lane].stop == Stop::kExit) continue;
      toucher.thread = warp * kWarp + lane;
      toucher.stack = stacks[toucher.thread];
      toucher.stack_end = toucher.stack + kStackBytes;
      lanes[lane].own = std::move(lanes[lane].own).resume();
    }
    const auto count = [&](Stop stop) { return std::ranges::count(lanes, stop, &Thread::stop); };
    if (count(Stop::kShuffle) == kWarp) {
      for (Thread& lane : lanes) lane.received = lanes[lane.from_lane % kWarp].offered;
    } else if (count(Stop::kBallot) == kWarp) {
      std::uint64_t bits = 0;
      for (unsigned lane = 0; lane < kWarp; ++lane) bits |= lanes[lane].offered << lane;
      for (Thread& lane : lanes) lane.received = bits;
    } else {
      require(count(Stop::kBarrier) + count(Stop::kExit) == kWarp,
              "not every lane came to a shuffle or ballot");
      return count(Stop::kBarrier) > 0;
    }
  }
}

void run_block(const Kernel& kernel, const std::vector<unsigned>& warps,
               const std::vector<unsigned>& lanes) {
  const std::span<Thread> block(threads.data(), warps.size() * kWarp);
  for (size_t i = 0; i < block.size(); ++i) {
    Thread& thread = block[i];
    thread.stop = Stop::kRunning;
    thread.own = {std::allocator_arg, OwnStack{stacks[i]}, [&](boost::context::fiber&& scheduler) {
                    thread.scheduler = std::move(scheduler);
                    kernel.body(kernel.arguments.get());
                    thread.stop = Stop::kExit;
                    return std::move(thread.scheduler);
                  }};
  }
  toucher.block_first_phase = toucher.phase + 1;
  for (bool waiting = true; waiting;) {
    ++toucher.phase;
    waiting = false;
    for (const unsigned warp : warps) waiting |= run_warp(warp, lanes);
    require(!waiting || std::ranges::count(block, Stop::kExit, &Thread::stop) == 0,
            "not every thread came to a barrier");
  }
}

}  // namespace

unsigned thread_number() { return toucher.thread; }
unsigned block_number() { return current_block; }
unsigned grid_blocks() { return current_blocks; }

void meet_block() { pause(Stop::kBarrier); }

unsigned ballot(unsigned mask, bool bit) {
  require(mask == ~0U, "a ballot names only some lanes");
  threads[toucher.thread].offered = bit ? 1 : 0;
  return pause(Stop::kBallot).received;
}

std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned from_lane) {
  require(mask == ~0U, "a shuffle names only some lanes");
  threads[toucher.thread].offered = value;
  threads[toucher.thread].from_lane = from_lane;
  return pause(Stop::kShuffle).received;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  constexpr size_t kMostArgumentBytes = 4096;
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || grid.x >= 1U << 31 || grid.y > 65535 || grid.z > 65535 || block.x == 0 ||
      block.x * block.y * block.z > kMostThreads || kernel.argument_bytes > kMostArgumentBytes) {
    return cudaErrorInvalidConfiguration;
  }
  require(grid.y * grid.z * block.y * block.z == 1 && block.x % kWarp == 0 &&
              config.dynamicSmemBytes == 0,
          "only one dimension, whole warps and static shared memory are simulated");
  static unsigned launches = 0;
  enqueue(config.stream, kernel.cost, [=, turn = launches++] {
    const std::vector<unsigned> warps = in_some_order(block.x / kWarp, turn);
    const std::vector<unsigned> lanes = in_some_order(kWarp, turn);
    toucher.kernel = &kernel;
    current_blocks = grid.x;
    for (const unsigned number : in_some_order(grid.x, turn)) {
      current_block = number;
      run_block(kernel, warps, lanes);
    }
    toucher.kernel = nullptr;
    ++toucher.phase;
  });
  return cudaSuccess;
}

}  // namespace simulated
