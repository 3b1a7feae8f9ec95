#include "src/model/memory_plan.h"

#include <deque>
#include <utility>

namespace lockstep {
namespace {

// cuBLAS picks its kernels by alignment, up to 256 bytes.
constexpr Index kAlignment = 64;

// Stage i runs forward at time i, the loss at time n, and stage i backward at time 2n - i.
struct Lifetime {
  Index size;
  Index first;
  Index last;
  std::vector<Range*> places;  // That get its offset.
};

class Planner {
 public:
  Planner(const std::vector<Stage>& stages, size_t first_trained, MemoryPlan& plan)
      : stages_(stages),
        count_(std::ssize(stages)),
        first_trained_(static_cast<Index>(first_trained)),
        plan_(plan) {}

  void go_forward() {
    Lifetime* values = nullptr;  // Null for the model's input, which is the caller's.
    std::vector<Lifetime*> aside;
    for (Index i = 0; i < count_; ++i) {
      const Stage& stage = stages_[i];
      MemoryUse use = stage.layer->memory_use();
      Lifetime* input = keep(values, i);
      if (stage.wiring == Stage::Wiring::kFork) aside.push_back(values);
      if (stage.wiring == Stage::Wiring::kSwap) std::swap(values, aside.back());
      if (stage.wiring == Stage::Wiring::kJoin) {
        keep(aside.back(), i);
        aside.pop_back();
        use = {.may_overwrite_input = true};
      }
      if (use.is_view) continue;
      const bool trained = i >= first_trained_;
      if (trained && use.keeps_input) keep(input, 2 * count_ - i);
      const bool overwrites = use.may_overwrite_input && input != nullptr && input->last == i &&
                              std::ranges::count(aside, input) == 0;
      values = place(plan_.of_stage[i].output, size_of(stage.layer->output_shape()), i,
                     overwrites ? input : nullptr);
      if (trained && use.keeps_output) keep(values, 2 * count_ - i);
    }
    keep(values, count_);
  }

  void go_backward() {
    if (first_trained_ >= count_) return;
    Lifetime* gradient =
        place(plan_.output_gradient, size_of(stages_.back().layer->output_shape()), count_);
    std::vector<Lifetime*> aside;
    for (Index i = count_; i-- > first_trained_;) {
      const Stage& stage = stages_[i];
      const Index time = 2 * count_ - i;
      const auto fresh = [&] {
        return place(plan_.of_stage[i].input_gradient, stage.input_size, time);
      };
      keep(gradient, time);
      if (stage.wiring == Stage::Wiring::kJoin) aside.push_back(fresh());
      if (stage.wiring == Stage::Wiring::kSwap) std::swap(gradient, aside.back());
      if (stage.wiring == Stage::Wiring::kFork) {
        keep(aside.back(), time);
        aside.pop_back();
      }
      if (!stage.layer->memory_use().gradient_in_place && i > first_trained_) gradient = fresh();
    }
  }

  // The largest go first, each to the lowest place that is free for all its life.
  void arrange() {
    std::ranges::stable_sort(lifetimes_, std::greater<>(), &Lifetime::size);
    std::vector<std::pair<Index, const Lifetime*>> by_offset;
    for (const Lifetime& next : lifetimes_) {
      Index offset = 0;
      for (const auto& [begin, other] : by_offset) {
        if (other->last < next.first || next.last < other->first) continue;
        if (offset + next.size <= begin) break;
        offset = std::max(offset, begin + other->size);
      }
      by_offset.emplace(std::ranges::upper_bound(by_offset, offset, {},
                                                 [](const auto& entry) { return entry.first; }),
                        offset, &next);
      for (Range* range : next.places) *range = {offset, offset + range->size()};
      plan_.size = std::max(plan_.size, offset + next.size);
    }
  }

 private:
  static Lifetime* keep(Lifetime* lifetime, Index until) {
    if (lifetime != nullptr) lifetime->last = std::max(lifetime->last, until);
    return lifetime;
  }

  Lifetime* place(Range& range, Index size, Index time, Lifetime* over = nullptr) {
    range = {0, size};
    plan_.unshared_size += round_up(size, kAlignment);
    if (over == nullptr)
      over = &lifetimes_.emplace_back(Lifetime{round_up(size, kAlignment), time, time});
    over->places.push_back(&range);
    return over;
  }

  const std::vector<Stage>& stages_;
  Index count_;
  Index first_trained_;
  MemoryPlan& plan_;
  std::deque<Lifetime> lifetimes_;
};

}  // namespace

MemoryPlan::MemoryPlan(const std::vector<Stage>& stages, size_t first_trained)
    : of_stage(stages.size()) {
  Planner planner(stages, first_trained, *this);
  planner.go_forward();
  planner.go_backward();
  planner.arrange();
}

}  // namespace lockstep
