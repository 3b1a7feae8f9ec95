#include "src/convert/keras/wiring.h"

#include <map>

namespace lockstep {
namespace {

constexpr std::string_view kOnWiring =
    "Only a plain chain of layers can be imported, with residual blocks that end in an Add of two.";

// Keras 2 has ["name", 0, 0, {}], and Keras 3 has that list without its last item.
void find_sources(const Json& json, std::vector<std::string>& names) {
  if (json.is_array() && json.size() >= 3 && json[0].is_string() && json[1].is_number()) {
    names.push_back(json[0]);
  } else if (json.is_structured()) {
    for (const Json& item : json) find_sources(item, names);
  }
}

// Keras lists each layer after its sources, and the input first.
class Wiring {
 public:
  explicit Wiring(const Json& layers) : layers_(layers), is_placed_(layers.size()) {
    for (size_t index = 0; index < layers.size(); ++index) {
      const Json& layer = layers.at(index);
      sources_.push_back(layer.contains("inbound_nodes") ? named_in(layer["inbound_nodes"])
                         : index > 0                     ? std::vector{index - 1}
                                                         : std::vector<size_t>());
      const size_t needed = index == 0 ? 0 : layer.at("class_name") == "Add" ? 2 : 1;
      if (sources_[index].size() != needed)
        complain(index,
                 fmt::format("it takes {}.", count_of(std::ssize(sources_[index]), "input")));
      before_.push_back(needed == 0 ? 0
                                    : last_shared(sources_[index].front(), sources_[index].back()));
      indices_[layer.at("config").at("name")] = index;
    }
  }

  std::vector<WiredLayer> chain_to(const Json& outputs) {
    const size_t last = layers_.size() - 1;
    if (!outputs.is_null() && named_in(outputs) != std::vector{last})
      refuse("its output is not just that of its last layer. {}", kOnWiring);
    std::vector<WiredLayer> all = chain(0, last);
    all.insert(all.begin(), WiredLayer{});
    if (const auto unused = std::find(is_placed_.begin() + 1, is_placed_.end(), false);
        unused != is_placed_.end())
      complain(unused - is_placed_.begin(), "its output is not used.");
    return all;
  }

 private:
  [[noreturn]] void complain(size_t index, std::string_view complaint) const {
    const Json& layer = layers_.at(index);
    refuse(R"(layer "{}" ({}): {} {})", printable(layer.at("config").at("name").get<std::string>()),
           printable(layer.at("class_name").get<std::string>()), complaint, kOnWiring);
  }

  std::vector<size_t> named_in(const Json& json) const {
    std::vector<std::string> names;
    find_sources(json, names);
    std::vector<size_t> found;
    for (const std::string& name : names) {
      if (!indices_.contains(name))
        refuse(R"("{}" is used before it is made, or twice. {})", printable(name), kOnWiring);
      found.push_back(indices_.at(name));
    }
    return found;
  }

  // The last layer through which every way to these two leads.
  size_t last_shared(size_t one, size_t other) const {
    while (one != other) {
      size_t& later = one > other ? one : other;
      later = before_[later];
    }
    return one;
  }

  // The layers after `from`, up to `to`.
  std::vector<WiredLayer> chain(size_t from, size_t to) {
    std::vector<WiredLayer> layers;
    for (size_t index = to; index != from; index = before_[index]) {
      if (is_placed_[index]) complain(index, "its output goes into blocks that overlap.");
      is_placed_[index] = true;
      WiredLayer& layer = layers.emplace_back(WiredLayer{index});
      if (sources_[index].size() < 2) continue;
      layer.branch = chain(before_[index], sources_[index][0]);
      layer.shortcut = chain(before_[index], sources_[index][1]);
      if (layer.shortcut.size() > layer.branch.size()) std::swap(layer.branch, layer.shortcut);
      if (layer.branch.empty()) complain(index, "it adds a value to itself.");
    }
    std::ranges::reverse(layers);
    return layers;
  }

  const Json& layers_;
  std::map<std::string, size_t> indices_;
  std::vector<std::vector<size_t>> sources_;
  std::vector<size_t> before_;  // A layer's source, or for an Add the start of its block.
  std::vector<bool> is_placed_;
};

}  // namespace

std::vector<WiredLayer> wire_keras_layers(const Json& layers, const Json& outputs) {
  return Wiring(layers).chain_to(outputs);
}

}  // namespace lockstep
