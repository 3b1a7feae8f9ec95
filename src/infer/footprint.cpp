#include "src/infer/footprint.h"

#include "src/data/loader.h"

namespace lockstep {
namespace {

// What HDF5 and oneDNN take once they are used, as measured.
constexpr double kLibraryGrowth = 8 << 20;

using Parts = std::vector<std::pair<double, std::string>>;

Parts host_parts(const Footprint& footprint) {
  return {{footprint.program, "the program and its data"},
          {footprint.staging, "staging"},
          {footprint.outer_loop, "local steps"},
          {footprint.save, "a save on rank 0"}};
}

Parts device_parts(const Footprint& footprint, const std::string& of_activations, bool is_host) {
  Parts parts{{footprint.state(), "weights and their state"},
              {footprint.activations, "the activations of " + of_activations},
              {footprint.workspace, "workspaces"},
              {footprint.exchange, "the exchange"}};
  if (is_host) std::ranges::move(host_parts(footprint), std::back_inserter(parts));
  return parts;
}

std::string as_lines(const Parts& parts) {
  std::string lines;
  for (const auto& [bytes, name] : parts) {
    if (bytes > 0) lines += fmt::format("\n  {:>10} for {}", format_bytes(bytes), name);
  }
  return lines;
}

// It leaves out the small change.
std::string as_sentence(const Parts& parts) {
  const double least = 0.01 * std::ranges::max(parts).first;
  std::vector<std::string> listed;
  for (const auto& [bytes, name] : parts) {
    if (bytes > least) listed.push_back(fmt::format("{} for {}", format_bytes(bytes), name));
  }
  return join(listed, ", ");
}

}  // namespace

MetaRun::MetaRun(Device& device, Model built, const Task& task, const Capacity& capacity,
                 const std::set<PassShape>& passes)
    : meta(device), stream(meta.make_stream()), model(std::move(built)) {
  model.allocate(meta, *stream, capacity);
  const Index input_size = size_of(task.input);
  for (const PassShape& shape : passes) {
    const std::vector<Range> segments(shape.length > 0 ? 1 : 0, {0, shape.length});
    const auto count = [&](Index of_a_sample) {
      return shape.length > 0 ? shape.length : shape.samples * of_a_sample;
    };
    const std::vector<Index> ids(task.ids > 0 ? count(input_size) : 0);
    const std::vector<Index> labels(count(task.labels_in_sample()));
    const Pass pass{.stream = *stream,
                    .samples = shape.samples,
                    .training = shape.training,
                    .accumulate = shape.accumulate,
                    .tokens = {ids, labels},
                    .segments = segments};
    model.forward(pass, {nullptr, DType::kFp32, 1, ids.empty() ? shape.samples * input_size : 0});
    if (shape.training) model.backward(pass);
  }
  const double batches = Loader::bytes_needed(task, capacity.samples);
  footprint.weights = static_cast<double>(model.parameters().weight_bytes());
  footprint.gradients = static_cast<double>(model.parameters().gradient().size_bytes());
  footprint.activations = static_cast<double>(meta.allocated(Memory::kDevice)) + batches -
                          footprint.weights - footprint.gradients;
  footprint.workspace = static_cast<double>(device.workspace_bytes(meta.library_ops()));
  footprint.program = static_cast<double>(resident_bytes());
  footprint.workspace += device.is_host() ? kLibraryGrowth : 0;
  footprint.staging =
      static_cast<double>(meta.allocated(Memory::kHost)) + (device.is_host() ? 0 : batches);
}

MemoryBudget::MemoryBudget(const Job& job, const Device& device)
    : is_host_(device.is_host()),
      ranks_(job.all_gather(OfRank{device.available_bytes(), available_host_memory(),
                                   std::ssize(job.neighbours()), job.neighbours().front() == 0})) {}

double MemoryBudget::host_need(const Footprint& footprint) const {
  return footprint.on_host() + (is_host_ ? footprint.on_device() : 0);
}

double MemoryBudget::device_need(const Footprint& footprint) const {
  return is_host_ ? host_need(footprint) : footprint.on_device();
}

// The ranks of a machine share its memory evenly, once the leader has taken that of a save.
double MemoryBudget::host_supply(const Footprint& footprint) const {
  double least = std::numeric_limits<double>::infinity();
  for (const OfRank& rank : ranks_) {
    const double shared =
        static_cast<double>(rank.host.shared) - (rank.is_near_leader ? footprint.save : 0);
    const double own =
        static_cast<double>(rank.host.own) - (&rank == ranks_.data() ? footprint.save : 0);
    least = std::min({least, shared / static_cast<double>(rank.neighbours), own});
  }
  return least + footprint.program + footprint.save;
}

double MemoryBudget::device_supply(const Footprint& footprint) const {
  if (is_host_) return host_supply(footprint);
  return static_cast<double>(std::ranges::min(ranks_, {}, &OfRank::device).device);
}

std::string MemoryBudget::describe(const Footprint& footprint,
                                   const std::string& of_activations) const {
  std::string on_device =
      fmt::format("memory: {} on each rank{}{}", format_bytes(device_need(footprint)),
                  is_host_ ? " at most" : "'s GPU",
                  as_lines(device_parts(footprint, of_activations, is_host_)));
  if (is_host_) return on_device;
  return fmt::format("{}\nhost memory: {} on each rank at most{}", on_device,
                     format_bytes(host_need(footprint)), as_lines(host_parts(footprint)));
}

std::string MemoryBudget::shortfall(const Footprint& footprint,
                                    const std::string& of_activations) const {
  const auto say = [](const char* kind, double supply, double need, const Parts& parts) {
    return fmt::format("the model does not fit in {}: each rank has {}, and needs {} ({}).", kind,
                       format_bytes(supply), format_bytes(need), as_sentence(parts));
  };
  if (device_need(footprint) <= device_supply(footprint))
    return say("host memory", host_supply(footprint), host_need(footprint), host_parts(footprint));
  return say(is_host_ ? "memory" : "GPU memory", device_supply(footprint), device_need(footprint),
             device_parts(footprint, of_activations, is_host_));
}

}  // namespace lockstep
