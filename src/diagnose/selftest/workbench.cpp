#include "src/diagnose/selftest/workbench.h"

namespace lockstep::selftest {

Workbench::Workbench(Device& device, Index matrix_rows, Index matrix_columns, DType element)
    : rows(matrix_rows),
      columns(matrix_columns),
      type(element),
      device_(device),
      stream_(device.make_stream()) {}

Bytes Workbench::zeros(Index bytes) {
  const Bytes array = arrays_.emplace_back(device_, bytes).span();
  stream_->zero(array);
  return array;
}

Tensor Workbench::random(Index row_count, Index column_count, float low, float high) {
  return filled(type, row_count, column_count, low, high);
}

Tensor Workbench::floats(Index row_count, Index column_count, float low, float high) {
  return filled(DType::kFp32, row_count, column_count, low, high);
}

// Longer arrays repeat a stretch of prime length: making them would take longer than the checks.
Tensor Workbench::filled(DType element, Index row_count, Index column_count, float low,
                         float high) {
  constexpr Index kStretch = 300007;
  const Index count = row_count * column_count;
  if (count == 0) return {};
  const Key key = Key(1).with(std::ssize(arrays_));
  std::vector<std::byte> bytes(std::min(count, kStretch) * element_bytes(element));
  const Tensor values(bytes.data(), element, 1, std::min(count, kStretch));
  for (Index i = 0; i < values.size(); ++i) values.write(0, i, low + (high - low) * key.uniform(i));
  const Bytes stretch = upload(bytes);
  const Bytes array = count <= kStretch ? stretch : zeros(count * element_bytes(element));
  for (size_t begin = 0; count > kStretch && begin < array.size(); begin += stretch.size())
    stream_->copy(stretch.first(std::min(stretch.size(), array.size() - begin)),
                  array.subspan(begin));
  return {array.data(), element, row_count, column_count};
}

ConstIndices Workbench::indices(Index count, Index limit) {
  std::vector<Index> values(count);
  for (Index i = 0; i < count; ++i) values[i] = static_cast<Index>(Key(2).bits(i) % limit);
  return upload(values);
}

ConstIndices Workbench::multiples(Index count, Index step) {
  std::vector<Index> values(count);
  for (Index i = 0; i < count; ++i) values[i] = i * step;
  return upload(values);
}

}  // namespace lockstep::selftest
