// Data sets of numbers that other programs wrote.
#ifdef LOCKSTEP_HAS_LZF
#include <lzf.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>

#include "io/array.h"
#include "io/hdf5_calls.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

using hdf5::checked;
using hdf5::Handle;
using hdf5::require;

constexpr Index kSmallestBlock = Index{1} << 18;
constexpr Index kLargestBlock = Index{128} << 20;
constexpr Index kLargestLoaded = Index{16} << 20;

// h5py's own filter. Its third parameter is the size of a chunk.
void register_lzf() {
#ifdef LOCKSTEP_HAS_LZF
  const auto unpack = [](unsigned /*flags*/, size_t count, const unsigned* parameters, size_t bytes,
                         size_t* available, void** buffer) -> size_t {
    if (count < 3 || parameters[2] > kLargestBlock) return 0;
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

// Reads runs of samples, from any thread.
class SampleReader {
 public:
  SampleReader(std::string name, Handle dataset, Handle type)
      : name_(std::move(name)), dataset_(std::move(dataset)), type_(std::move(type)) {}

  void read(Range samples, Bytes out) const {
    const hdf5::Lock lock;
    errno = 0;
    try {
      const std::vector<Index> shape = hdf5::shape_of(dataset_);
      std::vector<hsize_t> start(shape.size());
      std::vector<hsize_t> count(shape.begin(), shape.end());
      start[0] = samples.begin;
      count[0] = samples.size();
      const Handle from(H5Dget_space(dataset_.id()));
      checked(H5Sselect_hyperslab(from.id(), H5S_SELECT_SET, start.data(), nullptr, count.data(),
                                  nullptr));
      const Handle to(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr));
      checked(H5Dread(dataset_.id(), type_.id(), to.id(), from.id(), H5P_DEFAULT, out.data()));
    } catch (const hdf5::Failure& failure) {
      refuse("{} is damaged near sample {}: {}.", name_, samples.begin, failure.what());
    }
  }

 private:
  std::string name_;
  Handle dataset_;
  Handle type_;
};

Index samples_in_block(const Handle& creation, const ArrayLayout& layout, Index sample_bytes) {
  std::vector<hsize_t> chunk(layout.shape.size(), 1);
  if (H5Pget_layout(creation.id()) == H5D_CHUNKED)
    checked(H5Pget_chunk(creation.id(), static_cast<int>(chunk.size()), chunk.data()));
  double chunk_bytes = layout.type.bytes;
  for (const hsize_t extent : chunk) chunk_bytes *= static_cast<double>(extent);
  const Index rows = std::clamp<Index>(static_cast<Index>(chunk[0]), 1, layout.shape[0]);
  require(rows * sample_bytes <= kLargestBlock && chunk_bytes <= kLargestBlock,
          fmt::format("its chunks span {} of {} each, past the limit of {}. Write it with chunks "
                      "of a few whole samples",
                      count_of(rows, "sample"), format_bytes(static_cast<double>(sample_bytes)),
                      format_bytes(kLargestBlock)));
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
  const auto reader = std::make_shared<SampleReader>(
      name, std::move(dataset), plain ? std::move(type) : Handle(H5Tcopy(H5T_NATIVE_DOUBLE)));
  if (bytes > kLargestLoaded) {
    return {
        name, layout, Source::Body{std::move(contents)},  // Kept for its watch.
        std::make_unique<BlockCache>(samples, bytes / samples, block,
                                     [reader](Range some, Bytes out) { reader->read(some, out); })};
  }
  Mapping memory = Mapping::anonymous(bytes);
  const Bytes all = memory.bytes();
  reader->read({0, samples}, all);
  return {name, layout, Source::Body{std::move(memory), all}};
}

}  // namespace lockstep::io
