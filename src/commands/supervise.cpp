#include "src/commands/command.h"
#include "src/supervise/launch.h"
#include "src/supervise/supervisor.h"

namespace lockstep {

ExitStatus run_supervise(Job& /*job*/, CommandLine& flags) {
  io::Path host_file;
  supervise::Policy policy{
      environment("LOCKSTEP", std::filesystem::read_symlink("/proc/self/exe"))};
  flags.add("hostfile", cli::path(host_file), "",
            "Launch with mpirun on the hosts of this file, in lines such as: node1 slots=4. "
            "Without it, on the nodes of the Slurm job.");
  flags.add("min-nodes", cli::whole(policy.min_nodes, 1), "",
            "The fewest nodes to go on with. Default: LOCKSTEP_MIN_NODES, or half of all.");
  flags.add(
      "max-restarts", cli::whole(policy.max_restarts, 0), "",
      "How often to start again without a new checkpoint. Default: LOCKSTEP_MAX_RESTARTS, or 5.");
  flags.add("array-seeds", cli::on_off(policy.takes_seed_from_array), "",
            "In a job array, train with the task's number as the seed, into OUT/seed-N.");
  const Words command = flags.take_command();
  flags.parse(
      "lockstep supervise [FLAGS] COMMAND [ITS FLAGS]\n\nLaunches a command on all nodes. If train "
      "loses a rank, it starts it again on the nodes that\nstill answer, and under Slurm it "
      "requeues a run that was stopped. The scripts in slurm/ call it.",
      "  lockstep supervise --hostfile hosts.txt train --config my.ini --shards 16 --out "
      "runs/long\n"
      "  lockstep supervise selftest\n");
  if (command.empty()) refuse("a command is needed, such as train. See lockstep supervise --help.");
  if (command.front() == "deputy" && command.size() == 3) {  // The supervisor starts these itself.
    supervise::act_as_deputy(command[1], command[2]);
    return ExitStatus::kDone;
  }
  const auto take_variable = [&](const char* name, const char* variable) {
    const cli::Flag& flag = *std::ranges::find(flags.all(), name, &cli::Flag::name);
    if (!flag.given() && !environment(variable).empty()) flag.set(environment(variable), variable);
  };
  take_variable("min-nodes", "LOCKSTEP_MIN_NODES");
  take_variable("max-restarts", "LOCKSTEP_MAX_RESTARTS");
  if (host_file.empty() && environment("SLURM_JOB_ID").empty())
    refuse("outside a Slurm job, supervise needs --hostfile.");
  supervise::pass_on_signals();
  const auto cluster =
      host_file.empty() ? supervise::slurm_allocation() : supervise::hosts_of_file(host_file);
  return static_cast<ExitStatus>(
      command.front() == "train"
          ? supervise::supervise_training(*cluster, policy, {command.begin() + 1, command.end()})
          : supervise::supervise_command(*cluster, policy, command));
}

}  // namespace lockstep
