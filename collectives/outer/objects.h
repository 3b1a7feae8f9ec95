#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "collectives/outer/store.h"

// What lies in a store. docs/sites.md describes it.
//
// Each object starts with a *record*: one line of JSON that has a digest of itself. Whoever may
// write to the store is trusted to train honestly, but the bytes are checked as any input's are.
namespace lockstep::outer {

using Record = nlohmann::json;

constexpr int kStoreFormat = 1;
constexpr int kMostSites = 4096;
constexpr Index kMostSamples = Index{1} << 48;
constexpr Index kLongestRecord = Index{64} << 20;

// What is wrong with an object, as in "is damaged: ...".
class Unusable : public Error {
 public:
  // A program that copies a folder may show the start of a file before the rest.
  Unusable(const std::string& complaint, bool may_grow = false)
      : Error(ExitStatus::kFailed, complaint), may_grow_(may_grow) {}
  bool may_grow() const { return may_grow_; }

 private:
  bool may_grow_;
};

std::string seal(Record record);
// Reads the record at the start, and with it its "digest". These functions throw Unusable.
Record unseal(std::string_view object);

// What all sites of a run must agree on.
struct RunDescription {
  Rule rule;
  int min_sites = 1;
  std::vector<TensorInfo> tensors;
  std::vector<std::string> first_digests;       // For each tensor. Empty if they are not known.
  std::map<std::string, std::string> settings;  // The caller's own, by the names that users know.
  std::string digest;                           // Of its record, if it was read from one.

  Record to_record() const;
  static RunDescription from(const Record& record);
  // Phrases such as "the seed is 1 there and 2 here". `this` is here.
  std::vector<std::string> differences_from(const RunDescription& there) const;
};

std::vector<std::string> digests_of_tensors(const Layout& layout, ConstFloats weights);

// Where an update belongs.
struct UpdateAddress {
  std::string run;  // The digest of run.json.
  Index round = 0;
  int site = 0;
  std::string base;  // The digest of the shared weights that it began from.

  std::string name() const { return fmt::format("rounds/{}/site-{}", round, site); }
};

// A large update lies in several objects. The first lists the others, so it is put last.
class UpdateObjects {
 public:
  explicit UpdateObjects(const Layout& layout, Index part_bytes = Index{64} << 20)
      : layout_(layout), part_bytes_(part_bytes) {}

  using Put = std::function<void(const std::string& name, std::string_view bytes)>;
  void write(const UpdateAddress& address, const Update& update, const Put& put) const;

  using Get = std::function<std::optional<std::string>(const std::string& name, Index most)>;
  // Empty if the first object is absent.
  std::optional<Update> read(const UpdateAddress& address, const Get& get) const;

 private:
  const Layout& layout_;
  Index part_bytes_;
};

}  // namespace lockstep::outer
