// What the programs that write HDF5 mean by their attributes, links and chunks.
#include <cmath>
#include <deque>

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

}  // namespace

void apply_conventions(const Handle& file, const Handle& dataset, ArrayLayout& layout) {
  const Handle creation(H5Dget_create_plist(dataset.id()));
  check_all_written(dataset, creation, layout.shape);
  layout.scale = one_number(dataset, "scale_factor", 1);
  layout.offset = one_number(dataset, "add_offset", 0);
  layout.missing = numbers_attribute(dataset, "_FillValue");
  // netCDF fills what was never written with a default for the type, but has none for bytes.
  if (layout.missing.empty() && layout.type.bytes > 1 && has_attribute(file, "_NCProperties")) {
    double fill = 0;
    if (H5Pget_fill_value(creation.id(), H5T_NATIVE_DOUBLE, &fill) >= 0 && fill != 0)
      layout.missing = {fill};
  }
  std::ranges::copy(numbers_attribute(dataset, "missing_value"),
                    std::back_inserter(layout.missing));
  if (layout.type.kind == ElementType::Kind::kSigned && has_attribute(dataset, "_Unsigned") &&
      text_attribute(dataset, "_Unsigned").find_first_of("tT") == 0) {
    layout.type.kind = ElementType::Kind::kUnsigned;
    for (double& mark : layout.missing) mark += mark < 0 ? std::exp2(8 * layout.type.bytes) : 0;
    layout.remarks.emplace_back("unsigned, as _Unsigned says");
  }
  if (has_attribute(dataset, "MATLAB_class"))
    layout.remarks.emplace_back("MATLAB shows its axes in the reverse order");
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
