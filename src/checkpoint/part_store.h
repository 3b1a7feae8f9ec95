#pragma once

#include "src/checkpoint/run_folder.h"
#include "src/checkpoint/saved_run.h"
#include "src/job/job.h"

namespace lockstep {

// The files of a run's parts. Workers at other sites write theirs to file systems of their own, so
// the leader, who alone knows which parts are needed, has all ranks see to what they can see.
// Every rank calls each function, and only the leader's lists of files count.
class PartStore {
 public:
  PartStore(const Job& job, io::Path folder);

  const io::Path& folder() const { return folder_; }  // This rank's --out.

  // For each rank, whether its --out is the very folder that the leader has taken.
  std::vector<bool> share_leaders_folder() const;

  // Refuses the run if a rank that writes a worker's parts cannot do so.
  void check_writable(bool writes) const;
  void copy(FileNames files, const io::Path& from, const io::Path& to) const;
  void remove(FileNames files) const;
  // Removes what killed jobs have left. Only the leader looks, unless the run `has_workers`.
  void remove_all_but(const std::optional<FileNames>& in_use, bool has_workers) const;

  // Looks for the workers' parts of a checkpoint in its folder, and in --out. Returns what is wrong
  // with the first that no rank has whole, or nothing.
  std::string locate(const std::vector<WorkerPart>& parts, const io::Path& folder);
  // After that: returns the state of each of these workers that has all its parts. Those that only
  // another rank has are sent over.
  std::map<int, io::Checkpoint> fetch(const std::set<int>& workers);

 private:
  struct Located : WorkerPart {
    int holder = -1;  // A rank that has it whole.
    io::Path folder;  // Where this rank has it whole, if it has looked.
  };

  FileNames from_leader(const FileNames& files) const;
  std::string verify(Located& part) const;
  void transfer(Located& part, int receiver) const;

  const Job& job_;
  io::Path folder_;
  bool is_first_here_;  // Of the ranks on this machine with this folder.
  std::vector<io::Path> searched_;
  std::vector<Located> located_;
};

}  // namespace lockstep
