// What the programs that write HDF5 mean by their attributes, links and chunks.
#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "io/array.h"
#include "io/hdf5_calls.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io::hdf5 {
namespace {

std::vector<double> numbers_attribute(const Handle& object, const char* name) {
  if (!has_attribute(object, name)) return {};
  const Handle attribute(H5Aopen(object.id(), name, H5P_DEFAULT));
  const hssize_t count = H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute.id())).id());
  std::vector<double> numbers(std::clamp<hssize_t>(count, 0, 64));
  require(count > 0 && count == std::ssize(numbers) &&
              H5Aread(attribute.id(), H5T_NATIVE_DOUBLE, numbers.data()) >= 0,
          fmt::format("its attribute {} is not a number", name));
  return numbers;
}

double one_number(const Handle& object, const char* name, double otherwise) {
  const std::vector<double> numbers = numbers_attribute(object, name);
  require(numbers.size() <= 1, fmt::format("its attribute {} is not one number", name));
  return numbers.empty() ? otherwise : numbers.front();
}

// HDF5 reads a chunk that was never written as the fill value, and says nothing.
void check_all_written(const Handle& dataset, const Handle& creation,
                       const std::vector<Index>& shape) {
  if (H5Pget_layout(creation.id()) != H5D_CHUNKED) return;
  std::vector<hsize_t> chunk(shape.size());
  checked(H5Pget_chunk(creation.id(), static_cast<int>(chunk.size()), chunk.data()));
  Index needed = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    needed *= ceil_div(shape[axis], std::max<Index>(1, static_cast<Index>(chunk[axis])));
  hsize_t written = 0;
  checked(H5Dget_num_chunks(dataset.id(), Handle(H5Dget_space(dataset.id())).id(), &written));
  require(
      static_cast<Index>(written) >= needed,
      fmt::format("{} of its {} were never written. The program that wrote it may have stopped "
                  "early; if not, resize it to the samples that it holds",
                  with_commas(needed - static_cast<Index>(written)), count_of(needed, "chunk")));
}

// What netCDF leaves where nothing was written. Its conventions give bytes no such value.
std::vector<double> default_fill(const ElementType& type) {
  if (type.bytes == 1) return {};
  if (type.kind == ElementType::Kind::kFloat) return {9.9692099683868690e+36};
  const double count = std::exp2(8 * type.bytes);
  return {type.kind == ElementType::Kind::kSigned ? 1 - count / 2 : count - 1};
}

void find_missing_marks(const Handle& file, const Handle& dataset, bool is_unsigned,
                        ArrayLayout& layout) {
  const ElementType& type = layout.type;
  const bool is_float = type.kind == ElementType::Kind::kFloat;
  // An attribute is often a double, and -999.9 is another number as a float.
  const auto in_stored_type = [&](double mark) -> double {
    if (is_float && type.bytes == 4 && std::abs(mark) <= std::numeric_limits<float>::max())
      return static_cast<float>(mark);
    return is_unsigned && mark < 0 ? mark + std::exp2(8 * type.bytes) : mark;
  };
  layout.missing = numbers_attribute(dataset, "_FillValue");
  const bool is_netcdf =
      has_attribute(file, "_NCProperties") || has_attribute(dataset, "_Netcdf4Dimid") ||
      has_attribute(dataset, "_Netcdf4Coordinates") || has_attribute(file, "Conventions");
  if (layout.missing.empty() && is_netcdf) layout.missing = default_fill(type);
  std::ranges::copy(numbers_attribute(dataset, "missing_value"),
                    std::back_inserter(layout.missing));
  std::ranges::transform(layout.missing, layout.missing.begin(), in_stored_type);

  for (const std::string_view name : {"valid_min", "valid_max", "valid_range"}) {
    std::vector<double> ends = numbers_attribute(dataset, name.data());
    if (ends.empty()) continue;
    require(ends.size() == (name == "valid_range" ? 2 : 1),
            fmt::format("its attribute {} has {}", name, count_of(std::ssize(ends), "number")));
    // For packed integers, a range of floats is one of the unpacked values.
    const Handle attribute(H5Aopen(dataset.id(), name.data(), H5P_DEFAULT));
    const bool is_unpacked = !is_float && layout.is_packed() &&
                             H5Tget_class(Handle(H5Aget_type(attribute.id())).id()) == H5T_FLOAT;
    for (size_t i = 0; i < ends.size(); ++i) {
      const bool is_least = (name != "valid_max" && i == 0) != (is_unpacked && layout.scale < 0);
      (is_least ? layout.least_valid : layout.most_valid) =
          is_unpacked ? std::round((ends[i] - layout.offset) / layout.scale)
                      : in_stored_type(ends[i]);
    }
  }
}

}  // namespace

void apply_conventions(const Handle& file, const Handle& dataset, ArrayLayout& layout) {
  const Handle creation(H5Dget_create_plist(dataset.id()));
  check_all_written(dataset, creation, layout.shape);
  layout.scale = one_number(dataset, "scale_factor", 1);
  layout.offset = one_number(dataset, "add_offset", 0);
  const bool is_unsigned = layout.type.kind == ElementType::Kind::kSigned &&
                           has_attribute(dataset, "_Unsigned") &&
                           text_attribute(dataset, "_Unsigned").find_first_of("tT") == 0;
  find_missing_marks(file, dataset, is_unsigned, layout);
  if (is_unsigned) {
    layout.type.kind = ElementType::Kind::kUnsigned;
    layout.remarks.emplace_back("unsigned, as _Unsigned says");
  }
  layout.is_matlab = has_attribute(dataset, "MATLAB_class");
  // Writers disagree on what these mean, even on whether the offset comes first.
  for (const char* name :
       {"scaling_factor", "scale", "gain", "offset", "BSCALE", "BZERO", "Slope", "Intercept"}) {
    if (has_attribute(dataset, name))
      layout.remarks.push_back(fmt::format("its attribute {} is not applied", name));
  }
}

std::string follow_soft_links(const Handle& file, const std::string& path) {
  constexpr int kMostLinks = 16;
  const std::vector<std::string> parts = split(path, '/');
  std::deque<std::string> ahead(parts.begin(), parts.end());
  std::string reached;
  for (int links = 0; !ahead.empty();) {
    const std::string part = ahead.front();
    ahead.pop_front();
    if (part.empty() || part == ".") continue;
    const std::string next = reached.empty() ? part : fmt::format("{}/{}", reached, part);
    H5L_info_t link{};
    if (!has_link(file, next) || H5Lget_info(file.id(), next.c_str(), &link, H5P_DEFAULT) < 0 ||
        link.type != H5L_TYPE_SOFT) {
      reached = next;
      continue;
    }
    require(++links <= kMostLinks, "its soft links go round in a circle");
    std::string target(link.u.val_size, '\0');
    checked(H5Lget_val(file.id(), next.c_str(), target.data(), target.size(), H5P_DEFAULT));
    target.resize(std::min(target.size(), target.find('\0')));
    if (target.starts_with('/')) reached.clear();
    const std::vector<std::string> more = split(target, '/');
    ahead.insert(ahead.begin(), more.begin(), more.end());
  }
  return reached;
}

}  // namespace lockstep::io::hdf5
