#pragma once

#include <optional>

#include "collectives/outer/exchange.h"

// A store holds objects that never change, under names such as rounds/7/site-0.
namespace lockstep::outer {

// Another attempt may succeed. A store throws any other Error for what will not mend itself.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& reason) : Error(ExitStatus::kStopped, reason) {}
};

// Any thread may call it.
class Store {
 public:
  virtual ~Store() = default;

  // Of a longer object it returns `most` + 1 bytes.
  virtual std::optional<std::string> get(const std::string& name, Index most) = 0;
  // Returns false if there is such an object already.
  virtual bool put(const std::string& name, std::string_view bytes) = 0;
  // It is known to have had objects, so a folder that is not there counts as unreachable.
  virtual void expect_objects() {}
};

std::unique_ptr<Store> open_folder_store(const std::string& folder);
// It takes its key and its server from the AWS_* variables. `patience` bounds a silence.
std::unique_ptr<Store> open_s3_store(const std::string& url, double patience, Signals& signals);

// Refuses what is neither a folder nor s3://BUCKET/PREFIX, without repeating it: it may hold a key.
void check_store_name(const std::string& place);
inline bool is_s3(const std::string& place) { return place.starts_with("s3://"); }

// A store whose calls are tried again, less and less often, for up to `patience` seconds.
class PatientStore {
 public:
  PatientStore(const std::string& place, double patience, Signals& signals);

  std::optional<std::string> get(const std::string& name, Index most);
  // After a lost reply it may return false for an object that is its own.
  bool put(const std::string& name, std::string_view bytes);

  void expect_objects() { store_->expect_objects(); }

  const std::string& place() const { return place_; }
  std::string path_of(const std::string& name) const { return place_ + "/" + name; }

 private:
  void retry(const std::function<void()>& call);

  std::string place_;
  double patience_;
  Signals& signals_;
  std::unique_ptr<Store> store_;
  std::atomic<bool> is_down_ = false;
};

// The pause before the next look at a store, after a wait of so many seconds.
double poll_interval(double waited);

}  // namespace lockstep::outer
