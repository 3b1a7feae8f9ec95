#pragma once

#include <set>

#include "collectives/outer/stored_run.h"

namespace lockstep::outer {

// A round still lacks a site.
class SitesAbsent : public Error {
 public:
  explicit SitesAbsent(const std::string& message) : Error(ExitStatus::kStopped, message) {}
};

// Rounds between sites that share only a store. Each site puts its update, and looks for the
// others' until it has them. Nothing is listed or locked, and no two clocks are compared.
//
// If the run lets a round close without some sites, the first site to run out of patience puts the
// list of its *members*, and that list stands for all. A round waits for the members of the last
// one, and for sites that have said that they are back.
class StoreExchange : public Exchange {
 public:
  static constexpr int kOnlooker = -1;  // It puts nothing, and waits for no one.

  // The first three must outlive it.
  StoreExchange(const Layout& layout, Signals& signals, StoredRun& run, int site)
      : objects_(layout), signals_(signals), run_(run), site_(site) {}

  // At each start or resume. If `repeats`, the site may compute a round again with another result,
  // and what it put the first time stands. Otherwise that is refused.
  void begin(bool repeats) {
    repeats_ = repeats;
    has_put_anew_ = false;
  }

  Gathered gather(Index round, const std::string& base, std::vector<Update> own) override;
  Index round_to_reach(Index done) override;
  void conclude(Index round, const std::string& digest) override;

  // The round with which the run has ended, or 0.
  Index last_round();

 private:
  using Sites = std::set<int>;

  // What is known of one site's update.
  struct Slot {
    std::optional<Update> update;
    std::string fault;  // With the object's name.
    double fault_since = 0;
  };

  int sites() const { return run_.description().rule.workers; }
  bool may_leave_out() const { return run_.description().min_sites < sites(); }
  UpdateAddress address_of(int site) const;
  std::optional<Update> put_unless_standing(Update own);
  void fetch(int site);
  Sites fetch_missing(const std::optional<Sites>& members);
  std::optional<Sites> members_of(Index round);
  Sites members_in(Index round, const Record& record);
  bool is_expected(int site);
  [[noreturn]] void give_up(const Sites& missing, double waited);
  std::string advice_on_update_of(int site) const;
  std::string describe(const Sites& missing) const;

  UpdateObjects objects_;
  Signals& signals_;
  StoredRun& run_;
  int site_;
  bool repeats_ = true;
  bool has_put_anew_ = false;  // From then on, no update under this site's number can be its own.
  std::map<Index, Sites> members_;
  // Of the round at hand.
  Index round_ = 0;
  std::string base_;
  std::vector<Slot> slots_;
};

}  // namespace lockstep::outer
