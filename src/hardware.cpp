#include "src/hardware.h"

#include "ops/machine.h"
#include "src/together.h"

namespace lockstep {
namespace {

constexpr std::array<Named<DeviceChoice>, 3> kDeviceChoices{
    {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}}};

int default_threads(const World& world) {
  const std::vector<CoreSet> everyone = world.gather(allowed_cores());
  std::vector<CoreSet> on_node;
  for (const int rank : world.neighbours()) on_node.push_back(everyone[rank]);
  // Under Slurm each rank may have a control group of its own, but then also cores of its own.
  const int quota_share = std::max(1, core_quota() / static_cast<int>(on_node.size()));
  return std::min(thread_share(everyone[world.rank()], on_node), quota_share);
}

}  // namespace

void add_hardware_flags(cli::Flags& flags, HardwareSettings& settings) {
  flags.topic("Hardware");
  flags.add("device", cli::choice(settings.device, kDeviceChoices), "auto", "Where to compute.");
  flags.add("threads", cli::whole(settings.threads, 1, 1024), "",
            "CPU threads for each rank. Default: its share of the cores it may use.");
  flags.add("timeout", cli::duration(settings.timeout), "5m", "How long to wait for another rank.");
}

std::unique_ptr<Device> open_device(World& world, const HardwareSettings& settings) {
  world.set_timeout(settings.timeout);
  const int share = default_threads(world);
  std::unique_ptr<Device> device;
  together(world, [&] {
    if (settings.device == DeviceChoice::kCuda) refuse("--device cuda: this build has no CUDA.");
    device = make_cpu_device(settings.threads > 0 ? static_cast<int>(settings.threads) : share);
  });
  return device;
}

void print_ranks(const World& world, const Device& device) {
  const std::vector<std::string> devices = world.gather(device.description());
  for (int first = 0, last = 0; first < world.size(); first = ++last) {
    while (last + 1 < world.size() && world.host(last + 1) == world.host(first) &&
           devices[last + 1] == devices[first]) {
      ++last;
    }
    const std::string ranks =
        first == last ? fmt::format("rank {}", first) : fmt::format("ranks {}-{}", first, last);
    say(world, fmt::format("  {:<11} {}  {}", ranks, world.host(first), devices[first]));
  }
}

}  // namespace lockstep
