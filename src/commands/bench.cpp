#include <nlohmann/json.hpp>

#include "src/commands/command.h"
#include "src/diagnose/bench/advice.h"

namespace lockstep {
namespace {

template <class T, class Parse>
cli::Value list_of(std::vector<T>& target, std::string placeholder, Parse parse) {
  return {std::move(placeholder),
          [&target, parse](const std::string& text) {
            target.clear();
            for (const std::string& item : split(text, ','))
              target.push_back(parse(std::string(trim(item))));
          },
          [] { return std::string(); }};
}

Index parse_size(std::string text) {
  Index unit = 1;
  for (const auto& [suffix, bytes] :
       std::array<Named<Index>, 3>{{{"KiB", 1 << 10}, {"MiB", 1 << 20}, {"GiB", 1 << 30}}}) {
    if (!text.ends_with(suffix)) continue;
    text.resize(text.size() - suffix.size());
    unit = bytes;
  }
  return cli::parse_whole(text, unit == 1 ? 4 : 1, (Index{1} << 40) / unit) * unit;
}

std::string row_of(const bench::Result& result) {
  return fmt::format("{:>10}  {:<15}{:<6}{:>11.3f}{:>9.2f}x{:>10.3f}{:>12}{:>10.2g}\n",
                     format_bytes(static_cast<double>(result.bytes)), result.name,
                     name_in(kCodecs, result.codec), 1e3 * result.seconds, result.speed_up,
                     result.bus_bandwidth / 1e9,
                     format_bytes(static_cast<double>(result.bytes_sent)), result.error);
}

nlohmann::ordered_json json_of(const Job& job, const std::vector<bench::Result>& results,
                               double round_trip, const bench::Advice& advice,
                               const bench::Advice& local) {
  nlohmann::ordered_json json{{"ranks", job.size()},
                              {"nodes", job.topology().nodes()},
                              {"round_trip_ms", 1e3 * round_trip}};
  for (const bench::Result& result : results) {
    json["results"].push_back({{"bytes", result.bytes},
                               {"allreduce", result.name},
                               {"codec", name_in(kCodecs, result.codec)},
                               {"ms", 1e3 * result.seconds},
                               {"speed_up", result.speed_up},
                               {"bus_gb_per_s", result.bus_bandwidth / 1e9},
                               {"bytes_sent", result.bytes_sent},
                               {"error", result.error}});
  }
  json["recommended"] = {{"flags", advice.flags}, {"reason", advice.reason}};
  json["local_steps"] = {{"flags", local.flags}, {"reason", local.reason}};
  return json;
}

}  // namespace

ExitStatus run_bench(Job& job, CommandLine& flags) {
  bench::Plan plan;
  HardwareSettings settings;
  bool json = false;
  double step_seconds = 0;
  flags.add("sizes", list_of(plan.sizes, "BYTES,...", parse_size), "4KiB,256KiB,16MiB",
            "Of the vectors in fp32, with KiB, MiB or GiB.");
  flags.add("allreduce",
            list_of(plan.algorithms, "NAME,...",
                    [](const std::string& name) { return value_in(kAlgorithms, name); }),
            "auto,ring,tree,butterfly,direct,hierarchical",
            "The algorithms to time beside the library's own.");
  flags.add("codec",
            list_of(plan.codecs, "NAME,...",
                    [](const std::string& name) { return value_in(kCodecs, name); }),
            "fp32,fp16,4bit,2bit,1bit", "The codecs to time.");
  flags.add("time", cli::duration(plan.seconds_each), "0.3s",
            "How long to repeat each case. It runs at least seven times.");
  flags.add(
      "step-time", cli::duration(step_seconds), "0.2s",
      "How long your model's step takes on one rank alone. It decides the advice on local steps.");
  flags.add("json", cli::on_off(json), "", "Print the results as JSON.");
  add_hardware_flags(flags, settings);
  flags.parse(
      "lockstep bench [FLAGS]\n\n"
      "Checks and times allreduces beside MPI_Allreduce, or ncclAllReduce on GPUs, and "
      "recommends\n"
      "flags for this cluster.",
      "  mpirun -np 8 lockstep bench\n  srun --mpi=pmix lockstep bench --sizes 100MiB --codec "
      "fp16,1bit --json\n");

  if (job.size() < 2)
    throw SharedError(ExitStatus::kBadInput,
                      "bench needs two or more ranks. Start it with mpirun or srun.");
  const Hardware hardware = open_hardware(job, settings);
  print_ranks(job, hardware);
  const bool prints = job.is_leader() && !json;
  const double round_trip = bench::measure_round_trip(job);
  if (prints) print_out("A round trip takes {:.3g} ms.\n\n", 1e3 * round_trip);
  if (prints)
    print_out("{:>10}  {:<15}{:<6}{:>11}{:>10}{:>10}{:>12}{:>10}\n", "size", "allreduce", "codec",
              "ms", "speed", "bus GB/s", "sent", "error");
  std::vector<bench::Result> results;
  bench::measure(job, hardware, plan, [&](const bench::Result& result) {
    results.push_back(result);
    if (prints) print_out("{}", row_of(result));
    std::fflush(stdout);
  });
  const bench::Advice advice = bench::advise(results);
  if (prints) print_out("\nRecommended: {}\n{}\n", advice.flags, advice.reason);
  const bench::Advice local =
      bench::advise_local_steps(results, step_seconds, job.size(), round_trip);
  if (prints) print_out("\nLocal steps: {}\n{}\n", local.flags, local.reason);
  if (job.is_leader() && json)
    print_out("{}\n", json_of(job, results, round_trip, advice, local).dump(2));
  return ExitStatus::kDone;
}

}  // namespace lockstep
