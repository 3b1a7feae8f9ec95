// Data sets of numbers that other programs wrote.
#ifdef LOCKSTEP_HAS_LZF
#include <lzf.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>

#include "io/array.h"
#include "io/file_watch.h"
#include "io/hdf5_calls.h"
#include "io/scratch.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

using hdf5::checked;
using hdf5::Handle;
using hdf5::require;

constexpr Index kSmallestBlock = Index{1} << 18;
constexpr Index kLargestChunk = Index{128} << 20;
constexpr Index kLargestLoaded = Index{16} << 20;  // More goes to a temporary file.

// h5py's own filter. Its third parameter is the size of a chunk.
void register_lzf() {
#ifdef LOCKSTEP_HAS_LZF
  const auto unpack = [](unsigned /*flags*/, size_t count, const unsigned* parameters, size_t bytes,
                         size_t* available, void** buffer) -> size_t {
    if (count < 3 || parameters[2] > kLargestChunk) return 0;
    void* unpacked = H5allocate_memory(parameters[2], false);
    const size_t size =
        unpacked == nullptr ? 0 : lzf_decompress(*buffer, bytes, unpacked, parameters[2]);
    if (size > 0) {
      std::swap(*buffer, unpacked);
      *available = parameters[2];
    }
    H5free_memory(unpacked);
    return size;
  };
  const H5Z_class2_t filter{H5Z_CLASS_T_VERS, 32000, 0, 1, "lzf", nullptr, nullptr, unpack};
  checked(H5Zregister(&filter));
#endif
}

void check_filters(const Handle& creation) {
  register_lzf();
  for (int i = 0; i < H5Pget_nfilters(creation.id()); ++i) {
    std::array<char, 64> name{};
    const H5Z_filter_t filter = H5Pget_filter2(creation.id(), i, nullptr, nullptr, nullptr,
                                               name.size() - 1, name.data(), nullptr);
    require(H5Zfilter_avail(filter) > 0,
            fmt::format("it needs the filter {} ({}), and plug-ins are not loaded. Write it with "
                        "gzip compression",
                        filter, printable(name.data())));
  }
}

// Returns nothing for a type that HDF5 must convert.
std::optional<ElementType> plain_type(const Handle& type) {
  using enum ElementType::Kind;
  const H5T_class_t family = H5Tget_class(type.id());
  const int bytes = static_cast<int>(H5Tget_size(type.id()));
  if (family == H5T_ENUM && bytes == 1) return ElementType{kBool};
  require(family == H5T_INTEGER || family == H5T_FLOAT || family == H5T_ENUM,
          "it holds text, records or something else, not numbers");
  if (!std::has_single_bit<unsigned>(bytes) || bytes > 8 ||
      H5Tget_precision(type.id()) != 8U * bytes)
    return {};
  const std::endian order =
      H5Tget_order(type.id()) == H5T_ORDER_BE ? std::endian::big : std::endian::little;
  if (family != H5T_FLOAT)
    return ElementType{H5Tget_sign(type.id()) == H5T_SGN_NONE ? kUnsigned : kSigned, bytes, order};
  const size_t ieee_bias = bytes == 2 ? 15 : bytes == 4 ? 127 : 1023;
  if (H5Tget_ebias(type.id()) != ieee_bias) return {};
  return ElementType{kFloat, bytes, order};
}

void read_samples(const Handle& dataset, const Handle& type, Range samples, Bytes out,
                  const std::string& name) {
  errno = 0;
  try {
    const std::vector<Index> shape = hdf5::shape_of(dataset);
    std::vector<hsize_t> start(shape.size());
    std::vector<hsize_t> count(shape.begin(), shape.end());
    start[0] = samples.begin;
    count[0] = samples.size();
    const Handle from(H5Dget_space(dataset.id()));
    checked(H5Sselect_hyperslab(from.id(), H5S_SELECT_SET, start.data(), nullptr, count.data(),
                                nullptr));
    const Handle to(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr));
    checked(H5Dread(dataset.id(), type.id(), to.id(), from.id(), H5P_DEFAULT, out.data()));
  } catch (const hdf5::Failure& failure) {
    refuse("{} is damaged near sample {}: {}.", name, samples.begin, failure.what());
  }
}

// Whole rows of chunks, so that each chunk is unpacked once.
Index samples_in_block(const Handle& creation, const ArrayLayout& layout, Index sample_bytes) {
  std::vector<hsize_t> chunk(layout.shape.size(), 1);
  if (H5Pget_layout(creation.id()) == H5D_CHUNKED)
    checked(H5Pget_chunk(creation.id(), static_cast<int>(chunk.size()), chunk.data()));
  double chunk_bytes = layout.type.bytes;
  for (const hsize_t extent : chunk) chunk_bytes *= static_cast<double>(extent);
  const Index rows = std::clamp<Index>(static_cast<Index>(chunk[0]), 1, layout.shape[0]);
  require(chunk_bytes <= kLargestChunk,
          fmt::format("its chunks have {} each, past the limit of {}. Write it with smaller chunks",
                      format_bytes(chunk_bytes), format_bytes(kLargestChunk)));
  return round_up(ceil_div(kSmallestBlock, sample_bytes), rows);
}

}  // namespace

Array hdf5_array(const Handle& file, const std::string& path, const std::string& name,
                 Mapping contents, bool raw_values) {
  const hdf5::Lock lock;
  Handle dataset = hdf5::open_own_dataset(file, path);
  const Handle creation(H5Dget_create_plist(dataset.id()));
  check_filters(creation);
  Handle type(H5Dget_type(dataset.id()));
  const std::optional<ElementType> plain = plain_type(type);
  ArrayLayout layout{plain.value_or(ElementType{ElementType::Kind::kFloat, 8, std::endian::native}),
                     hdf5::shape_of(dataset)};
  const Index bytes = layout.checked_bytes(name);
  const auto stored = static_cast<Index>(H5Dget_storage_size(dataset.id()));
  require(stored > 0, "no values were ever written to it");
  if (!raw_values) hdf5::apply_conventions(file, dataset, layout);
  hsize_t file_bytes = 0;
  checked(H5Fget_filesize(file.id(), &file_bytes));
  check_expansion(name, std::min(stored, static_cast<Index>(file_bytes)), bytes);

  const haddr_t offset = H5Dget_offset(dataset.id());
  if (const ConstBytes all = contents.bytes(); plain && offset != HADDR_UNDEF && !all.empty()) {
    require(offset <= all.size() && static_cast<size_t>(bytes) <= all.size() - offset,
            "it claims more than the file holds");
    return {name, layout, Source::Body{std::move(contents), all.subspan(offset, bytes)}};
  }
  const Index samples = layout.shape.front();
  const Index block = samples_in_block(creation, layout, bytes / samples);
  if (!plain) type = Handle(H5Tcopy(H5T_NATIVE_DOUBLE));
  const auto unpack = [&, size = bytes / samples](Bytes out) {
    for_each_piece(samples, block, [&](Range some) {
      read_samples(dataset, type, some, out.subspan(some.begin * size), name);
    });
  };
  // Chunks cannot be read in a random order at any speed, and a file is often sorted by class.
  const bool is_large = bytes > kLargestLoaded && contents.watch() != nullptr;
  Mapping memory = is_large
                       ? unpack_to_scratch(name, contents.watch()->identity() + path, bytes, unpack)
                       : Mapping::anonymous(bytes);
  const Bytes all = memory.bytes().first(bytes);
  if (is_large) {
    layout.block = block;
  } else {
    unpack(all);
  }
  return {name, layout, Source::Body{std::move(memory), all}};
}

}  // namespace lockstep::io
