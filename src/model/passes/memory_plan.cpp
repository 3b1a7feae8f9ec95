#include "src/model/passes/memory_plan.h"

namespace lockstep {
namespace {

// cuBLAS picks its kernels by alignment, up to this many bytes.
constexpr Index kAlignment = 256;

// `first` and `last` are the numbers of instructions.
struct Lifetime {
  Index bytes = 0;
  Index first = std::numeric_limits<Index>::max();
  Index last = -1;

  void include(Index time) {
    first = std::min(first, time);
    last = std::max(last, time);
  }
  bool meets(const Lifetime& other) const { return first <= other.last && other.first <= last; }
};

std::vector<Lifetime> lifetimes_in(const Program& program, Index samples, Index chunk_rows) {
  std::vector<Lifetime> lifetimes;
  for (const auto& [shape, may_overwrite] : program.buffers) {
    const Index rows = samples * shape.rows;
    const Index values =
        (shape.is_chunk ? std::min(rows, chunk_rows) : rows) * (shape.columns + shape.padding);
    lifetimes.push_back({round_up(values * element_bytes(shape.type), kAlignment)});
  }
  const auto include = [&](const TensorSlot& slot, Index time) {
    if (slot.buffer) lifetimes[*slot.buffer].include(time);
  };
  const Index end = std::ssize(program.instructions);
  for (Index time = 0; time < end; ++time)
    program.instructions[time].for_each_slot([&](const TensorSlot& slot) { include(slot, time); });
  include(program.input_gradient, end);
  if (!program.output_gradient.buffer) include(program.output, end);
  return lifetimes;
}

// Joins each buffer that may overwrite another with it. Returns the buffer whose memory each takes.
std::vector<size_t> join_in_place(const Program& program, std::vector<Lifetime>& lifetimes) {
  std::vector<size_t> homes;
  for (const Program::Buffer& buffer : program.buffers) {
    const size_t own = homes.emplace_back(homes.size());
    if (!buffer.may_overwrite) continue;
    const size_t home = homes[*buffer.may_overwrite];
    if (lifetimes[home].last != lifetimes[own].first) continue;
    lifetimes[home].include(std::exchange(lifetimes[own], {}).last);
    homes[own] = home;
  }
  return homes;
}

}  // namespace

// Assigns offsets, largest buffer first: each takes the lowest one free for its whole lifetime.
MemoryPlan::MemoryPlan(const Program& program, Index samples, Index chunk_rows)
    : offsets(program.buffers.size()) {
  std::vector<Lifetime> lifetimes = lifetimes_in(program, samples, chunk_rows);
  const std::vector<size_t> homes = join_in_place(program, lifetimes);
  // The loss's instructions repeat, so what one of them needs, all of them must leave alone.
  const Lifetime loss{0, program.loss.begin, program.loss.end - 1};
  for (Lifetime& lifetime : lifetimes) {
    if (!lifetime.meets(loss)) continue;
    lifetime.include(loss.first);
    lifetime.include(loss.last);
  }
  std::vector<size_t> by_size(lifetimes.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater<>(),
                           [&](size_t buffer) { return lifetimes[buffer].bytes; });
  const auto offset_of = [&](size_t buffer) { return offsets[buffer]; };
  std::vector<size_t> by_offset;
  for (const size_t buffer : by_size) {
    const Lifetime& next = lifetimes[buffer];
    Index offset = 0;
    for (const size_t placed : by_offset) {
      if (!lifetimes[placed].meets(next)) continue;
      if (offset + next.bytes <= offsets[placed]) break;
      offset = std::max(offset, offsets[placed] + lifetimes[placed].bytes);
    }
    offsets[buffer] = offset;
    by_offset.insert(std::ranges::upper_bound(by_offset, offset, {}, offset_of), buffer);
    bytes = std::max(bytes, offset + next.bytes);
  }
  for (size_t buffer = 0; buffer < homes.size(); ++buffer) offsets[buffer] = offsets[homes[buffer]];
}

}  // namespace lockstep
