#include "src/job/hardware.h"

#include <map>

#include "collectives/transports/nccl.h"
#include "ops/base/machine.h"
#include "ops/gpu.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

constexpr std::array<Named<DeviceChoice>, 3> kDeviceChoices{
    {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}}};

constexpr std::array<Named<Backend>, 3> kBackends{
    {{"auto", Backend::kAuto}, {"mpi", Backend::kNetwork}, {"nccl", Backend::kNccl}}};

template <class... Args>
[[noreturn]] void refuse_all(fmt::format_string<Args...> format, Args&&... args) {
  throw SharedError(ExitStatus::kBadInput, fmt::format(format, std::forward<Args>(args)...));
}

// The first complaint of any rank, naming that rank unless all have one.
std::string first_complaint(const Job& job, const std::string& mine) {
  const std::vector<std::string> all = job.all_gather(mine);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return "";
  if (std::ranges::none_of(all, &std::string::empty)) return *first;
  return fmt::format("on {}, {}", rank_name(job, static_cast<int>(first - all.begin())), *first);
}

int default_threads(const Job& job) {
  const std::vector<CoreSet> everyone = job.all_gather(allowed_cores());
  std::vector<CoreSet> on_node;
  for (const int rank : job.neighbours()) on_node.push_back(everyone[rank]);
  // Under Slurm each rank may have a control group of its own, but then also cores of its own.
  const int quota_share = std::max(1, core_quota() / static_cast<int>(on_node.size()));
  return std::min(thread_share(everyone[job.rank()], on_node), quota_share);
}

void open_cpu(const Job& job, const HardwareSettings& settings, Hardware& hardware) {
  if (settings.backend == Backend::kNccl) refuse_all("--transport nccl needs GPUs.");
  const int threads = hardware.threads;
  run_and_share_errors(job, [&] { hardware.device = make_cpu_device(threads); });
  const bool crowded = threads > 1 && allowed_cores().count() == 1;
  const std::string warning =
      first_complaint(job, !crowded ? ""
                                    : fmt::format("{} threads are bound to one core. Use mpirun "
                                                  "--bind-to none, or srun --cpus-per-task {}.",
                                                  threads, threads));
  if (!warning.empty()) hardware.remarks.push_back("warning: " + warning);
}

// Empty if every rank has a GPU to itself. As for NCCL, ranks that differ in NCCL_HOSTID count as
// on different hosts, which lets a test run NCCL on one GPU.
std::string shared_gpu(const Job& job, const Gpu& mine) {
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> hosts =
      job.all_gather(std::string(host_id != nullptr ? host_id : ""));
  const std::vector<std::string> uuids = job.all_gather(mine.uuid);
  std::map<std::pair<std::string, std::string>, int> users;
  for (int rank = 0; rank < job.size(); ++rank) {
    const auto [user, is_first] = users.try_emplace({hosts[rank], uuids[rank]}, rank);
    if (is_first) continue;
    return fmt::format("{} and {} would share {}.", rank_name(job, user->second),
                       rank_name(job, rank), uuids[rank]);
  }
  return "";
}

bool all_nodes_have_nvlink(const Job& job, const Gpu& mine) {
  const std::vector<std::string> bus_ids = job.all_gather(mine.bus_id);
  const std::vector<int>& node_of = job.topology().node_of;
  std::vector<std::string> on_node;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank != job.rank() && node_of[rank] == node_of[job.rank()])
      on_node.push_back(bus_ids[rank]);
  }
  return first_complaint(job, reaches_by_nvlink(mine, on_node) ? "" : "no").empty();
}

void open_gpu(const Job& job, const HardwareSettings& settings, const std::vector<Gpu>& visible,
              Hardware& hardware) {
  // A rank that sees only its own GPU sees it as the first.
  const Gpu& gpu = visible[job.topology().local_rank(job.rank()) % visible.size()];
  std::string obstacle = shared_gpu(job, gpu);
  if (!obstacle.empty() && !settings.share_gpus) {
    refuse_all("{} Start one rank for each GPU, or add --share-gpus or --device cpu.", obstacle);
  }
  run_and_share_errors(job, [&] { hardware.device = make_cuda_device(gpu, job.timeout()); });
  const std::string warning =
      first_complaint(job, allowed_cores().count() > 1
                               ? ""
                               : "the threads that feed the GPU are bound to one core. Use "
                                 "mpirun --bind-to none, or srun --cpus-per-task 4 or more.");
  if (!warning.empty()) hardware.remarks.push_back("warning: " + warning);
  if (job.size() == 1 || settings.backend == Backend::kNetwork) {
    hardware.topology.inside = Interconnect::kPcie;
    return;
  }
  if (obstacle.empty()) obstacle = first_complaint(job, nccl_obstacle());
  if (!obstacle.empty() && settings.backend == Backend::kNccl)
    refuse_all("--transport nccl: {}", obstacle);
  if (!obstacle.empty()) hardware.remarks.push_back("not using NCCL: " + obstacle);
  hardware.backend = obstacle.empty() ? Backend::kNccl : Backend::kNetwork;
  const bool linked = obstacle.empty() && all_nodes_have_nvlink(job, gpu);
  hardware.topology.inside = linked ? Interconnect::kNvLink : Interconnect::kPcie;
}

}  // namespace

void add_hardware_flags(cli::Flags& flags, HardwareSettings& settings) {
  flags.topic("Hardware");
  flags.add("device", cli::choice(settings.device, kDeviceChoices), "auto",
            "Where to compute. auto takes GPUs if there are any.");
  flags.add("transport", cli::choice(settings.backend, kBackends), "auto",
            "What moves the bytes. It changes no bit.");
  flags.add("share-gpus", cli::on_off(settings.share_gpus), "",
            "Let several ranks use one GPU. NCCL cannot serve those.");
  flags.add("threads", cli::whole(settings.threads, 1, 1024), "",
            "CPU threads for each rank. Beside a GPU they prepare batches. Default: its share of "
            "the cores it may use.");
  flags.add("timeout", cli::duration(settings.timeout), "5m",
            "How long to wait for a rank that is alive.");
  flags.add("heartbeat-timeout", cli::duration(settings.heartbeat_timeout), "30s",
            "A rank that sends no heartbeat for this long counts as lost, which ends the job.");
}

Hardware open_hardware(Job& job, const HardwareSettings& settings) {
  job.set_timeout(settings.timeout);
  job.start_heartbeat(settings.heartbeat_timeout);
  Hardware hardware{.backend = settings.backend, .topology = job.topology()};
  const int share = default_threads(job);
  hardware.threads = settings.threads > 0 ? static_cast<int>(settings.threads) : share;
  VisibleGpus visible{.why_none = "--device is cpu"};
  run_and_share_errors(job, [&] {
    if (settings.device != DeviceChoice::kCpu) visible = find_gpus();
  });
  const std::string why_none = first_complaint(job, visible.why_none);
  if (why_none.empty()) {
    open_gpu(job, settings, visible.gpus, hardware);
  } else {
    // Going on with CPUs because one node has lost its GPU would waste all the others.
    const bool some_have_one = !first_complaint(job, visible.gpus.empty() ? "" : "has one").empty();
    if (settings.device == DeviceChoice::kCuda || some_have_one) {
      refuse_all("--device {} found no GPU: {}. Use --device cpu to do without.",
                 name_in(kDeviceChoices, settings.device), why_none);
    }
    if (settings.device == DeviceChoice::kAuto)
      hardware.remarks.push_back(fmt::format("using the CPU: {}.", why_none));
    open_cpu(job, settings, hardware);
  }
  hardware.multiplies_bf16 =
      first_complaint(job, hardware.device->multiplies(DType::kBf16) ? "" : "no").empty();
  return hardware;
}

void print_ranks(const Job& job, const Hardware& hardware) {
  const std::vector<std::string> devices = job.all_gather(hardware.device->description());
  for (int first = 0, last = 0; first < job.size(); first = ++last) {
    while (last + 1 < job.size() && job.hosts()[last + 1] == job.hosts()[first] &&
           devices[last + 1] == devices[first]) {
      ++last;
    }
    const std::string ranks =
        first == last ? fmt::format("rank {}", first) : fmt::format("ranks {}-{}", first, last);
    say(job, fmt::format("  {:<11} {}  {}", ranks, job.hosts()[first], devices[first]));
  }
  for (const std::string& remark : hardware.remarks) say(job, "  " + remark);
}

}  // namespace lockstep
