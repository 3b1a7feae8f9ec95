#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <sstream>

#include "io/text_file.h"
#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "src/job/flag_value.h"
#include "src/supervise/cluster.h"

namespace lockstep::supervise {
namespace {

Words words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

class HostFile : public Cluster {
 public:
  explicit HostFile(const io::Path& path) {
    constexpr Index kLargestHostFile = Index{1} << 20;
    for (std::string line : split(io::read_whole_text(path, kLargestHostFile), '\n')) {
      std::ranges::replace(line, '=', ' ');
      const Words words = words_of(line.substr(0, line.find('#')));
      if (words.empty()) continue;
      const std::string& host = words.front();
      // Anything else could pass for an option of ssh, or for a list of hosts.
      const auto is_plain = [](unsigned char letter) {
        return std::isalnum(letter) != 0 ||
               std::string_view("_.@-").find(static_cast<char>(letter)) != std::string::npos;
      };
      if (host.starts_with('-') || !std::ranges::all_of(host, is_plain))
        refuse(R"({}: "{}" is not the name of a host.)", path.string(), printable(host));
      if (!slots_.contains(host)) all_hosts.push_back(host);
      const auto key = std::ranges::find(words, "slots");
      try {
        slots_[host] += key == words.end()
                            ? 1
                            : cli::parse_whole(key + 1 == words.end() ? "" : key[1], 1, 1 << 20);
      } catch (const Error& error) {
        refuse("{}: the slots of {}: {}", path.string(), host, error.what());
      }
    }
    if (all_hosts.empty()) refuse("{} names no host.", path.string());
    if (const std::string ssh = environment("LOCKSTEP_SSH"); !ssh.empty()) {
      for (const char* name : {"OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"})
        setenv(name, ssh.c_str(), 1);
    }
    // With it, a restart takes the folder over at once.
    setenv("LOCKSTEP_JOB_ID", fmt::format("{}{}", std::time(nullptr), getpid()).c_str(), 1);
  }

  Words first_hosts() const override { return those_that_answer(all_hosts); }

  Words launcher(const Words& hosts, Index most_ranks) const override {
    Words list;
    Index slots = 0;
    for (const std::string& host : hosts) {
      list.push_back(fmt::format("{}:{}", host, slots_.at(host)));
      slots += slots_.at(host);
    }
    Words words = words_of(environment("LOCKSTEP_MPIRUN", "mpirun --bind-to none"));
    words.insert(words.end(),
                 {"--host", join(list, ","), "-np", std::to_string(std::min(slots, most_ranks)),
                  "-x", "LOCKSTEP_JOB_ID"});
    // Only their names stand on the command line.
    for (const char* name : {"LOCKSTEP_RESTARTS", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY",
                             "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION",
                             "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_CA_BUNDLE"}) {
      if (!environment(name).empty()) words.insert(words.end(), {"-x", name});
    }
    return words;
  }

  Words probe(const std::string& host) const override {
    if (host == "localhost" || host == host_name()) return {"true"};
    Words words = words_of(environment("LOCKSTEP_SSH", "ssh -o BatchMode=yes"));
    words.insert(words.end(), {host, "true"});
    return words;
  }

  bool is_cancelled(bool signalled) const override { return signalled; }

 private:
  std::map<std::string, Index> slots_;
};

}  // namespace

std::unique_ptr<Cluster> hosts_of_file(const io::Path& path) {
  return std::make_unique<HostFile>(path);
}

}  // namespace lockstep::supervise
