#include <algorithm>
#include <cerrno>
#include <cstring>

#include "io/hdf5_calls.h"

#include "ops/base/text.h"

namespace lockstep::io::hdf5 {

std::string last_error() {
  const int system_error = errno;
  if (system_error == ENOSPC || system_error == EDQUOT || system_error == EFBIG ||
      system_error == EIO || system_error == EACCES || system_error == EROFS) {
    return last_system_error();
  }
  std::string text;
  H5Ewalk2(
      H5E_DEFAULT, H5E_WALK_UPWARD,
      [](unsigned /*depth*/, const H5E_error2_t* error, void* out) -> herr_t {
        auto& found = *static_cast<std::string*>(out);
        if (found.empty() && error->desc != nullptr) found = printable(error->desc);
        return 0;
      },
      &text);
  return text.empty() ? "HDF5 gave no reason" : text;
}

namespace {

std::recursive_mutex& library_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

bool is_too_deep(std::string_view path) { return std::ranges::count(path, '/') > 32; }

Handle file_access() {
  H5dont_atexit();  // Its exit handler crashes on a file that could not be closed.
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  H5PLset_loading_state(0);
  errno = 0;
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_file_locking(access.id(), false, true));  // Locks fail on some Lustre and NFS.
  return access;
}

Handle timeless(hid_t list_class) {
  Handle list(H5Pcreate(list_class));
  checked(H5Pset_obj_track_times(list.id(), false));
  return list;
}

Handle text_type(const std::string& text) {
  Handle type(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type.id(), std::max<size_t>(1, text.size())));
  checked(H5Tset_strpad(type.id(), H5T_STR_NULLPAD));
  checked(H5Tset_cset(type.id(), H5T_CSET_UTF8));
  return type;
}

// HDF5 1.10 has no 16-bit floats of its own, but converts any layout that is described to it.
Handle number_type(Stored stored) {
  if (stored == Stored::kInt8) return Handle(H5Tcopy(H5T_STD_I8LE));
  if (stored == Stored::kInt32) return Handle(H5Tcopy(H5T_STD_I32LE));
  Handle type(H5Tcopy(H5T_IEEE_F32LE));
  if (stored == Stored::kFloat32) return type;
  const size_t exponent = stored == Stored::kBfloat16 ? 8 : 5;
  checked(H5Tset_fields(type.id(), 15, 15 - exponent, exponent, 0, 15 - exponent));
  checked(H5Tset_size(type.id(), 2));
  checked(H5Tset_ebias(type.id(), (size_t{1} << (exponent - 1)) - 1));
  return type;
}

void create_groups_of(const Handle& file, const std::string& path) {
  for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    const std::string group = path.substr(0, end);
    if (checked(H5Lexists(file.id(), group.c_str(), H5P_DEFAULT)) > 0) continue;
    Handle(H5Gcreate2(file.id(), group.c_str(), H5P_DEFAULT, timeless(H5P_GROUP_CREATE).id(),
                      H5P_DEFAULT))
        .close();
  }
}

Handle create_dataset(const Handle& file, const std::string& path, hid_t type,
                      const Handle& space) {
  create_groups_of(file, path);
  return Handle(H5Dcreate2(file.id(), path.c_str(), type, space.id(), H5P_DEFAULT,
                           timeless(H5P_DATASET_CREATE).id(), H5P_DEFAULT));
}

void write_scalar_attribute(const Handle& object, const char* name, hid_t type, const void* value) {
  const Handle space(H5Screate(H5S_SCALAR));
  const Handle attribute(H5Acreate2(object.id(), name, type, space.id(), H5P_DEFAULT, H5P_DEFAULT));
  checked(H5Awrite(attribute.id(), type, value));
}

Handle open_scalar_attribute(const Handle& object, const char* name) {
  require(has_attribute(object, name), std::string("the attribute ") + name + " is missing");
  Handle attribute(H5Aopen(object.id(), name, H5P_DEFAULT));
  require(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute.id())).id()) == 1,
          std::string("the attribute ") + name + " is not a single value");
  return attribute;
}

// `read` fills a buffer of the given type. h5py writes text of variable length.
template <class Read>
std::vector<std::string> read_strings(const Handle& type, size_t count, const Read& read) {
  require(H5Tget_class(type.id()) == H5T_STRING, "something that should be text is not");
  std::vector<std::string> texts;
  if (checked(H5Tis_variable_str(type.id())) > 0) {
    std::vector<char*> all(count);
    checked(read(static_cast<void*>(all.data())));
    for (char* letters : all) {
      texts.emplace_back(letters != nullptr ? letters : "");
      H5free_memory(letters);
    }
    return texts;
  }
  const size_t size = H5Tget_size(type.id());
  std::string all(count * size, '\0');
  checked(read(all.data()));
  for (size_t i = 0; i < count; ++i)
    texts.emplace_back(&all[i * size], strnlen(&all[i * size], size));
  return texts;
}

}  // namespace

Handle::Handle(std::int64_t id) : id_(checked(id)) {}

Lock::Lock() : guard_(library_mutex()) {}

Handle::~Handle() {
  const Lock lock;
  if (id_ >= 0) H5Idec_ref(id_);
}

void Handle::close() { checked(H5Idec_ref(std::exchange(id_, -1))); }

Handle create_file(const Path& path) {
  const Handle access = file_access();
  checked(H5Pset_libver_bounds(access.id(), H5F_LIBVER_V18, H5F_LIBVER_V18));
  return Handle(H5Fcreate(path.c_str(), H5F_ACC_EXCL, timeless(H5P_FILE_CREATE).id(), access.id()));
}

Handle create_numbers(const Handle& file, const std::string& path, std::span<const Index> shape,
                      Stored as) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
  return create_dataset(file, path, number_type(as).id(), space);
}

void write_rows(const Handle& dataset, Range rows, ConstBytes bytes) {
  const std::vector<Index> shape = shape_of(dataset);
  std::vector<hsize_t> start(shape.size());
  std::vector<hsize_t> counts(shape.begin(), shape.end());
  start.at(0) = rows.begin;
  counts.at(0) = rows.size();
  const Handle in_file(H5Dget_space(dataset.id()));
  checked(H5Sselect_hyperslab(in_file.id(), H5S_SELECT_SET, start.data(), nullptr, counts.data(),
                              nullptr));
  const Handle in_memory(H5Screate_simple(static_cast<int>(counts.size()), counts.data(), nullptr));
  checked(H5Dwrite(dataset.id(), Handle(H5Dget_type(dataset.id())).id(), in_memory.id(),
                   in_file.id(), H5P_DEFAULT, bytes.data()));
}

Handle write_numbers(const Handle& file, const std::string& path, std::span<const Index> shape,
                     ConstFloats values, Stored as) {
  Handle dataset = create_numbers(file, path, shape, as);
  if (!values.empty()) {
    checked(H5Dwrite(dataset.id(), H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  }
  return dataset;
}

Handle write_texts(const Handle& file, const std::string& path,
                   const std::vector<std::string>& texts) {
  const Handle type = text_type("");
  checked(H5Tset_size(type.id(), H5T_VARIABLE));
  std::vector<const char*> all;
  all.reserve(texts.size());
  for (const std::string& text : texts) all.push_back(text.c_str());
  const hsize_t count = all.size();
  Handle dataset =
      create_dataset(file, path, type.id(), Handle(H5Screate_simple(1, &count, nullptr)));
  checked(H5Dwrite(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, all.data()));
  return dataset;
}

Handle write_text(const Handle& file, const std::string& path, const std::string& text) {
  const Handle type = text_type(text);
  Handle dataset = create_dataset(file, path, type.id(), Handle(H5Screate(H5S_SCALAR)));
  checked(H5Dwrite(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, text.c_str()));
  return dataset;
}

void write_external_link(const Handle& file, const std::string& path, const std::string& other) {
  create_groups_of(file, path);
  checked(H5Lcreate_external(other.c_str(), path.c_str(), file.id(), path.c_str(), H5P_DEFAULT,
                             H5P_DEFAULT));
}

void write_attribute(const Handle& object, const char* name, const std::string& text) {
  write_scalar_attribute(object, name, text_type(text).id(), text.c_str());
}

void write_attribute(const Handle& object, const char* name, Index number) {
  write_scalar_attribute(object, name, H5T_NATIVE_INT64, &number);
}

Handle open_file(const Path& path) {
  return Handle(H5Fopen(path.c_str(), H5F_ACC_RDONLY, file_access().id()));
}

// A header of the user's, as MATLAB writes one, may come before the signature.
bool is_hdf5(std::string_view contents) {
  for (size_t at = 0; at < contents.size(); at = std::max<size_t>(512, 2 * at)) {
    if (contents.substr(at).starts_with("\x89HDF\r\n\x1a\n")) return true;
  }
  return false;
}

Handle open_image(ConstBytes contents) {
  const Handle access = file_access();
  checked(H5Pset_fapl_core(access.id(), contents.size(), false));
  checked(H5Pset_file_image(access.id(), const_cast<std::byte*>(contents.data()), contents.size()));
  return Handle(
      H5Fopen("/dev/null/image", H5F_ACC_RDONLY, access.id()));  // No file may have the name.
}

std::vector<std::string> datasets_in(const Handle& file) {
  constexpr size_t kMostLinks = size_t{1} << 16;
  std::vector<std::string> paths;
  const auto note = [](hid_t /*root*/, const char* path, const H5L_info_t* link,
                       void* out) -> herr_t {
    auto& found = *static_cast<std::vector<std::string>*>(out);
    if (link->type == H5L_TYPE_HARD) found.emplace_back(path);
    return found.size() > kMostLinks || is_too_deep(path) ? 1 : 0;
  };
  require(checked(H5Lvisit(file.id(), H5_INDEX_NAME, H5_ITER_INC, note, &paths)) == 0,
          "it is past the limit of 65,536 objects, or of 32 groups inside each other");
  std::erase_if(paths, [&](const std::string& path) {
    return H5Iget_type(open_object(file, path).id()) != H5I_DATASET;
  });
  return paths;
}

bool has_attribute(const Handle& object, const char* name) {
  return checked(H5Aexists(object.id(), name)) > 0;
}

std::string text_attribute(const Handle& object, const char* name) {
  open_scalar_attribute(object, name);
  return texts_attribute(object, name).front();
}

std::vector<std::string> texts_attribute(const Handle& object, const char* name) {
  const Handle attribute(H5Aopen(object.id(), name, H5P_DEFAULT));
  const Handle type(H5Aget_type(attribute.id()));
  const auto count = static_cast<size_t>(
      checked(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute.id())).id())));
  if (count == 0) return {};
  require(count <= (size_t{1} << 26) / std::max<size_t>(1, H5Tget_size(type.id())),
          std::string("the attribute ") + name + " is too large");
  return read_strings(type, count,
                      [&](void* buffer) { return H5Aread(attribute.id(), type.id(), buffer); });
}

Index number_attribute(const Handle& object, const char* name) {
  Index number = 0;
  checked(H5Aread(open_scalar_attribute(object, name).id(), H5T_NATIVE_INT64, &number));
  return number;
}

Handle open_object(const Handle& file, const std::string& path) {
  const std::string shown = "/" + printable(path);
  std::string reached;
  for (const std::string& part : split(path, '/')) {
    if (part.empty()) continue;
    reached.append("/").append(part);
    require(checked(H5Lexists(file.id(), reached.c_str(), H5P_DEFAULT)) > 0, shown + " is missing");
    H5L_info_t link;
    checked(H5Lget_info(file.id(), reached.c_str(), &link, H5P_DEFAULT));
    require(link.type == H5L_TYPE_HARD, shown + " is a link to somewhere else");
  }
  return Handle(H5Oopen(file.id(), reached.empty() ? "/" : reached.c_str(), H5P_DEFAULT));
}

bool has_link(const Handle& file, const std::string& path) {
  const size_t slash = path.rfind('/');
  try {
    const Handle group = open_object(file, slash == std::string::npos ? "" : path.substr(0, slash));
    return H5Lexists(group.id(), path.substr(slash + 1).c_str(), H5P_DEFAULT) > 0;
  } catch (const Failure&) {
    return false;
  }
}

Handle open_own_dataset(const Handle& file, const std::string& path) {
  const std::string shown = "/" + printable(path);
  Handle dataset = open_object(file, path);
  require(H5Iget_type(dataset.id()) == H5I_DATASET, shown + " is a group, not a data set");
  const Handle creation(H5Dget_create_plist(dataset.id()));
  require(H5Pget_layout(creation.id()) != H5D_VIRTUAL && H5Pget_external_count(creation.id()) == 0,
          shown + " is not stored plainly in this file");
  return dataset;
}

Handle open_dataset(const Handle& file, const std::string& path) {
  const std::string shown = "/" + printable(path);
  Handle dataset = open_own_dataset(file, path);
  const Handle creation(H5Dget_create_plist(dataset.id()));
  require(H5Pget_nfilters(creation.id()) == 0, shown + " needs a filter");
  require(H5Pget_layout(creation.id()) == H5D_CONTIGUOUS,
          shown + " is not stored plainly in this file");

  hsize_t file_bytes = 0;
  checked(H5Fget_filesize(file.id(), &file_bytes));
  auto bytes = static_cast<double>(H5Tget_size(Handle(H5Dget_type(dataset.id())).id()));
  for (const Index extent : shape_of(dataset))
    bytes *= static_cast<double>(static_cast<hsize_t>(extent));
  require(bytes <= static_cast<double>(file_bytes), shown + " claims more than the file holds");
  return dataset;
}

std::vector<Index> shape_of(const Handle& dataset) {
  const Handle space(H5Dget_space(dataset.id()));
  std::vector<hsize_t> extents(checked(H5Sget_simple_extent_ndims(space.id())));
  checked(H5Sget_simple_extent_dims(space.id(), extents.data(), nullptr));
  return {extents.begin(), extents.end()};
}

Stored type_of_numbers(const Handle& dataset) {
  const Handle type(H5Dget_type(dataset.id()));
  for (const Stored stored :
       {Stored::kFloat32, Stored::kBfloat16, Stored::kFloat16, Stored::kInt8}) {
    if (H5Tequal(type.id(), number_type(stored).id()) > 0) return stored;
  }
  throw Failure("an array is not fp32, bf16, fp16 or int8");
}

Index offset_of_numbers(const Handle& dataset) {
  const haddr_t offset = H5Dget_offset(dataset.id());
  require(offset < haddr_t{1} << 62 || std::ranges::count(shape_of(dataset), 0) > 0,
          "an array has no values");
  return static_cast<Index>(offset);
}

std::string read_text(const Handle& dataset) {
  require(shape_of(dataset).empty(), "something that should be one text is an array");
  const Handle type(H5Dget_type(dataset.id()));
  return read_strings(type, 1,
                      [&](void* buffer) {
                        return H5Dread(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT,
                                       buffer);
                      })
      .front();
}

}  // namespace lockstep::io::hdf5
