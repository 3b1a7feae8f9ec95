#include "src/model/parameters.h"

#include <algorithm>
#include <atomic>

#include "collectives/tensor_codec.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {
namespace {

enum class Region { kCompressed, kMin4Bit, kSmall, kVectors, kStatistics, kTables, kFrozen };

Region region_of(const Parameter& parameter) {
  if (parameter.is_frozen) return Region::kFrozen;
  if (parameter.role == Parameter::Role::kTable) return Region::kTables;
  if (parameter.role == Parameter::Role::kStatistics) return Region::kStatistics;
  const Compression compression = compression_for(std::ssize(parameter.shape),
                                                  size_of(parameter.shape), parameter.is_embedding);
  if (compression == Compression::kNone)
    return parameter.shape.size() < 2 ? Region::kVectors : Region::kSmall;
  return compression == Compression::kMin4Bit ? Region::kMin4Bit : Region::kCompressed;
}

Tensor as_matrix(const Parameter& parameter, const Tensor& flat) {
  const bool is_table = parameter.role == Parameter::Role::kTable;
  return flat.with_columns(is_table ? parameter.width() : parameter.shape.back());
}

// No two models share a version, since one may get the memory that another had.
Index new_version() {
  static std::atomic<Index> last = 0;
  return ++last;
}

}  // namespace

void check_size(const Shape& shape) {
  constexpr double kLargest = 0x1p40;
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()) > kLargest) {
    refuse("an array of shape {} does not fit in memory.", format_shape(shape));
  }
}

Parameters::Parameters(std::vector<Parameter*> in_model_order)
    : parameters_(std::move(in_model_order)) {
  constexpr Index kCacheLine = 16;
  Index end = 0;
  const auto lay_out = [&](Region region, Index alignment) {
    std::for_each(parameters_.rbegin(), parameters_.rend(), [&](Parameter* parameter) {
      if (region_of(*parameter) != region) return;
      parameter->range = {end, end + size_of(parameter->shape)};
      end = round_up(parameter->range.end, alignment);
    });
    return end;
  };
  compressed_end_ = lay_out(Region::kCompressed, kBlock);
  fp32_.begin = lay_out(Region::kMin4Bit, kBlock);
  decaying_end_ = lay_out(Region::kSmall, kCacheLine);
  trained_end_ = lay_out(Region::kVectors, kCacheLine);
  fp32_.end = lay_out(Region::kStatistics, kCacheLine);
  flat_size_ = lay_out(Region::kTables, kCacheLine);
  lay_out(Region::kFrozen, kCacheLine);
  std::ranges::copy_if(parameters_, std::back_inserter(tables_), [](const Parameter* parameter) {
    return region_of(*parameter) == Region::kTables;
  });
}

Index Parameters::count() const {
  Index total = 0;
  for (const Parameter* parameter : parameters_) total += parameter->range.size();
  return total;
}

void Parameters::place_frozen(ops::Workspace& memory, DType working_type, bool copies) {
  for (Parameter* parameter : parameters_) {
    if (!parameter->is_frozen) continue;
    const auto take = [&](DType type) {
      return as_matrix(*parameter, memory.matrix(type, 1, parameter->range.size()));
    };
    // A GPU's convolutions take only weights of the images' type.
    const bool widens = working_type == DType::kFp32 && parameter->shape.size() == 2;
    const DType read = widens ? parameter->stored_type : working_type;
    parameter->working = parameter->values = take(parameter->is_operand ? read : DType::kFp32);
    if (copies && parameter->shape.size() == 1) parameter->working = take(working_type);
  }
}

void Parameters::allocate(Device& device, Stream& stream, Index batch, DType working_type,
                          Partition partition) {
  const bool copies = working_type != DType::kFp32 && !device.is_host();
  partition_ = std::move(partition);
  held_ = partition_.held(flat_size());
  masters_ = partition_.divides_master ? held_ : Partition().held(flat_size());
  values_ = Buffer<float>(device, masters_.size());
  stream.zero(values());
  if (copies) {
    working_memory_ = {device, trained_end_ * element_bytes(working_type)};
    working_ = {working_memory_.span().data(), working_type, 1, trained_end_};
  }
  for (Parameter* parameter : parameters_) {
    if (parameter->is_frozen) continue;
    const Range range = parameter->range;
    const Tensor copy = range.end <= working_.size()
                            ? as_matrix(*parameter, working_.column_range(range))
                            : Tensor();
    const bool is_divided = partition_.divides_master && !partition_.is_everyones(range);
    parameter->values = is_divided ? copy : as_matrix(*parameter, master(range));
    parameter->working = copy.empty() ? parameter->values : copy;
  }
  ops::Workspace counted;
  place_frozen(counted, working_type, copies);
  frozen_memory_ = {device, counted.used()};
  ops::Workspace memory(frozen_memory_.span());
  place_frozen(memory, working_type, copies);

  if (batch == 0) return;
  for (Parameter* parameter : parameters_) {
    if (!parameter->is_frozen || parameter->is_operand) continue;
    const Floats unused = unused_gradients_.emplace_back(device, parameter->range.size()).span();
    stream.zero(unused);
    parameter->gradient = as_matrix(*parameter, unused);
  }
  Index end = fp32_.end;
  for (Parameter* table : tables_) {
    table->gradient_begin = round_up(end, kBlock);
    end = table->gradient_of(std::min(table->shape.front(), batch * table->rows_of_a_sample)).end;
  }
  Buffer<float> gradient(device, end);
  stream.zero(gradient.span());
  keep_gradient_in(gradient.span());
  own_gradient_ = std::move(gradient);
}

void Parameters::keep_gradient_in(Floats memory) {
  own_gradient_ = {};
  gradient_ = memory;
  for (Parameter* parameter : parameters_) {
    if (parameter->is_frozen) continue;
    Range range = parameter->range;
    if (parameter->role == Parameter::Role::kTable) {
      const Index rows = (std::ssize(memory) - parameter->gradient_begin) / parameter->width();
      range = {parameter->gradient_begin, parameter->gradient_begin + rows * parameter->width()};
    }
    parameter->gradient = as_matrix(*parameter, slice(memory, range));
  }
}

void Parameter::draw(Key key, Index first, Floats out) const {
  for (Index i = first; float& value : out) {
    value = initial_bound > 0 ? (2 * key.uniform(i) - 1) * initial_bound
                              : static_cast<float>(ones.contains(i));
    ++i;
  }
}

void Parameter::initialize(Stream& stream, Key key, const StateTensor& entry) const {
  std::vector<float> drawn;
  for_each_piece(range.size(), Index{1} << 20, [&](Range piece) {
    drawn.resize(piece.size());
    draw(key, piece.begin, drawn);
    entry.write(stream, piece.begin, drawn);
  });
}

void Parameters::initialize(Stream& stream, Key key) {
  const StateDict state = state_dict();
  for (Index number = 0; number < std::ssize(parameters_); ++number)
    parameters_[number]->initialize(stream, key.with(number), state[number]);
  refresh_working_copy(stream);
}

void Parameters::refresh_working_copy(Stream& stream) {
  for (const Range range : masters_.within({0, working_.size()}))
    stream.run(ops::cast(master(range), working_.column_range(range)));
  const Index version = new_version();
  for (Parameter* parameter : parameters_) {
    if (parameter->is_frozen && parameter->working.data != parameter->values.data)
      stream.run(ops::cast(parameter->values, parameter->working));
    parameter->version = version;
  }
}

void Parameters::note_new_working_copy() {
  const Index version = new_version();
  for (Parameter* parameter : parameters_) {
    if (!parameter->is_frozen) parameter->version = version;
  }
}

void Parameters::fix_for_decoding() {
  for (Parameter* parameter : parameters_) parameter->is_for_decoding = true;
}

void Parameters::track_statistics(Stream& stream, ConstFloats summed_gradient,
                                  Index samples) const {
  for (const Parameter* statistics : parameters_) {
    if (statistics->role != Parameter::Role::kStatistics || statistics->is_frozen) continue;
    stream.run(ops::TrackStatistics{
        ConstTensor(slice(summed_gradient, statistics->range)).with_columns(statistics->width()),
        statistics->values, static_cast<float>(samples * statistics->rows_of_a_sample),
        statistics->momentum});
  }
}

void Parameters::clear_padding(Stream& stream, Floats flat) const {
  for (const Parameter* parameter : parameters_) {
    const Range padding{parameter->range.end, round_up(parameter->range.end, kBlock)};
    if (parameter->range.begin < fp32_.begin && !padding.empty()) stream.zero(slice(flat, padding));
  }
}

void Parameters::clear_unused(Stream& stream, Floats sum) const {
  for (const Parameter* parameter : parameters_) {
    const Index first = parameter->range.end - parameter->unused_values;
    const Range noisy{first, std::min(parameter->range.end, round_up(first, kBlock))};
    if (parameter->range.begin < fp32_.begin && !noisy.empty()) stream.zero(slice(sum, noisy));
  }
}

void Parameters::add_to(StateDict& state, const std::string& folder, Floats flat,
                        Index length) const {
  for (const Parameter* parameter : parameters_) {
    if (parameter->range.end > length) continue;
    state.push_back({folder + "/" + parameter->name,
                     parameter->shape,
                     {0, parameter->range.size()},
                     flat.empty() ? flat : slice(flat, parameter->range)});
  }
}

StateTensor Parameters::entry_for(const Parameter& parameter, const std::string& folder,
                                  Floats buffer, const PackedRanges& packed) const {
  const Range whole = parameter.range;
  StateTensor entry{folder + "/" + parameter.name, parameter.shape, {0, whole.size()}};
  if (partition_.is_everyones(whole)) {
    entry.values = slice(buffer, packed.place_of(whole));
    return entry;
  }
  for (const auto& [range, owner] : partition_.owners_in(whole)) {
    const bool is_shared = owner == Partition::kEveryone;
    entry.slices.push_back({{range.begin - whole.begin, range.end - whole.begin},
                            is_shared ? StateTensor::kAll : partition_.ranks[owner],
                            is_shared || owner == partition_.member
                                ? slice(buffer, packed.place_of(range))
                                : Floats()});
  }
  return entry;
}

StateDict Parameters::state_dict() const {
  wait_for_weights(nullptr);
  StateDict state;
  for (const Parameter* parameter : parameters_) {
    const Tensor own = parameter->values.flat();
    StateTensor& tensor = state.emplace_back(
        StateTensor{"model/" + parameter->name, parameter->shape, {0, parameter->range.size()}});
    tensor.is_frozen = parameter->is_frozen;
    if (own.is_16_bit()) {
      if (!parameter->is_frozen) tensor = entry_for(*parameter, "model", values(), masters_);
      tensor.narrow = own;
    } else if (!own.empty()) {
      tensor.values = {own.get<float>(), static_cast<size_t>(own.size())};
    }
  }
  return state;
}

}  // namespace lockstep
