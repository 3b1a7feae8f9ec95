#pragma once

#include "collectives/outer/objects.h"

namespace lockstep::outer {

// What a site brings when it starts.
struct Entry {
  int site = 0;
  // It tells one job from another with the same number. With none, the number is not checked.
  std::string identity;
  std::string resumes;  // The digest of the run, if the site goes on from a checkpoint.
};

constexpr const char* kResultName = "result.json";

class NumberInUse : public Error {
 public:
  using Error::Error;
};

// The records of a run in a store: its description, its sites, and what closes a round or the run.
class StoredRun {
 public:
  // `wait` is in seconds, for the store as for other sites.
  StoredRun(const std::string& place, double wait, Signals& signals)
      : store_(place, wait, signals), wait_(wait), signals_(signals) {}

  // One of these comes first. `join` writes the description if there is none, and refuses a site
  // that does not agree with it. `open` only reads.
  void join(const RunDescription& own, const Entry& entry);
  void open();

  const RunDescription& description() const { return description_; }
  PatientStore& store() { return store_; }
  double wait() const { return wait_; }

  // Empty if it is absent. It waits for one that has only begun to arrive.
  std::optional<Record> read(const std::string& name);
  // Returns the record that stands, which may be another site's.
  Record write(const std::string& name, const Record& record);

  // Tells the other sites that this one's update for a round will not come, and asks for that.
  void tell_of_divergence(int site, Index round);
  bool has_diverged(int site, Index round);

  // Whether a copy in progress may be to blame. S3 shows only whole objects.
  bool may_be_arriving(const Unusable& fault) const {
    return fault.may_grow() && !is_s3(store_.place());
  }
  // Throws for an object once it is clear that a copy in progress is not to blame. It was first
  // found so at the time `since`.
  void check_not_lasting(const std::string& name, const Unusable& fault, double since,
                         const std::string& advice) const;
  // Refuses if that site's own description shows why its updates do not fit.
  void check_agrees_with(int site);

 private:
  RunDescription parse(const std::string& name, const Record& record) const;
  void check_agrees(const RunDescription& own, const RunDescription& other,
                    const std::string& whose) const;

  PatientStore store_;
  double wait_;
  Signals& signals_;
  RunDescription description_;
};

}  // namespace lockstep::outer
