// Products on a CPU that multiplies bf16. oneDNN's fastest kernels, for AVX512-BF16 and for AMX,
// want dense blocks that fit the second-level cache, and a right operand in a packed layout of
// their own.
#include <map>

#include "ops/cpu/kernels.h"
#include "ops/cpu/onednn.h"
#include "ops/cpu/packed_weights.h"

namespace lockstep::ops::cpu {
namespace {

constexpr Index kBlockRows = 256;
constexpr Index kBlockColumns = 256;
constexpr Index kBlockDepth = 512;
constexpr Index kPanel = 64;  // The width of a panel of columns in the packed layouts.

onednn::Layout layout_of(DType type, Index rows, Index columns, onednn::Tag tag) {
  return {{rows, columns}, onednn::type_of(type), tag};
}

// A product of dense blocks, with an fp32 result.
struct BlockProduct {
  Index rows;
  Index columns;
  Index depth;
  onednn::Tag right = onednn::Tag::any;  // `any` stands for the packed layout.
  bool accumulate = false;

  auto operator<=>(const BlockProduct&) const = default;
};

dnnl::matmul::primitive_desc describe(const BlockProduct& block, const onednn::Layout& right) {
  dnnl::primitive_attr attributes;
  if (block.accumulate) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  return onednn::describer<dnnl::matmul>(
      layout_of(DType::kBf16, block.rows, block.depth, onednn::Tag::ab), right,
      layout_of(DType::kFp32, block.rows, block.columns, onednn::Tag::ab))(attributes);
}

// One packed layout serves blocks of any number of rows.
const onednn::Layout& packed_layout(Index depth, Index columns) {
  thread_local std::map<std::pair<Index, Index>, onednn::Layout> layouts;
  const std::pair key(depth, columns);
  if (const auto found = layouts.find(key); found != layouts.end()) return found->second;
  const onednn::Layout open = layout_of(DType::kBf16, depth, columns, onednn::Tag::any);
  return layouts[key] = describe({kBlockRows, columns, depth}, open).weights_desc();
}

const onednn::Kernel& kernel_for(const BlockProduct& block) {
  thread_local std::map<BlockProduct, onednn::Kernel> kernels;
  if (const auto found = kernels.find(block); found != kernels.end()) return found->second;
  const onednn::Layout right =
      block.right == onednn::Tag::any
          ? packed_layout(block.depth, block.columns)
          : layout_of(DType::kBf16, block.depth, block.columns, block.right);
  return kernels[block] = {describe(block, right), {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}};
}

// Returns the operand as a contiguous row-major matrix of bf16, copied to `scratch` if needed.
const std::byte* dense(const Operand& operand, Scratch& scratch) {
  thread_local Scratch rounded;
  const ConstTensor matrix =
      as_type(DType::kBf16, operand.matrix, operand.transposed ? rounded : scratch);
  if (!operand.transposed && matrix.is_contiguous()) return matrix.data;
  const Tensor copy = scratch.matrix(matrix.type, operand.rows(), operand.columns());
  operand.transposed ? transpose_block(matrix, copy) : copy_block(matrix, copy);
  return copy.data;
}

void pack(const Operand& right, std::byte* packed) {
  thread_local std::map<std::pair<Index, Index>, onednn::Kernel> kernels;
  thread_local Scratch scratch;
  const std::pair key(right.rows(), right.columns());
  if (!kernels.contains(key)) {
    kernels[key] =
        onednn::make_reorder(layout_of(DType::kBf16, key.first, key.second, onednn::Tag::ab),
                             packed_layout(key.first, key.second));
  }
  kernels[key].run({dense(right, scratch), packed});
}

// Cuts a dimension into equal blocks and a shorter last one, so that few kernels are needed.
struct Cuts {
  Cuts(Index whole, Index most, Index unit)
      : length(whole),
        size(std::min(whole, round_up(ceil_div(whole, ceil_div(whole, most)), unit))) {}

  Index count() const { return ceil_div(length, size); }
  Range operator[](Index i) const { return {i * size, std::min(length, (i + 1) * size)}; }

  Index length;
  Index size;
};

class Bf16Product {
 public:
  Bf16Product(const Matmul& op, Index most_columns)
      : op_(op),
        rows_(op.out.rows, kBlockRows, 32),
        columns_(op.out.columns, most_columns, kPanel),
        depths_(op.depth(), needs_no_copy(op) ? op.depth() : kBlockDepth, 32) {}

  // oneDNN packs each block as it goes.
  void multiply_unpacked(ThreadPool& pool) const { multiply(pool, {0, columns_.count()}, {}); }

  void multiply_weights(ThreadPool& pool, PackedWeights& cache) const {
    const Range all{0, columns_.count()};
    const PackedWeights::Copy copy = cache.find(
        op_.right.matrix, op_.right.version,
        {op_.right.transposed ? 1 : 0, depths_.size, columns_.size}, all.size() * strip_bytes());
    if (copy.is_stale) pack_strips(pool, all, copy.bytes);
    multiply(pool, all, copy.bytes);
  }

  // Packs as many columns at a time as the last-level cache should hold.
  void multiply_in_groups(ThreadPool& pool) const {
    constexpr Index kPackedBytes = Index{8} << 20;
    thread_local Scratch scratch;
    const Cuts groups(columns_.count(), std::max<Index>(1, kPackedBytes / strip_bytes()), 1);
    const Bytes packed = scratch.take<std::byte>(groups.size * strip_bytes());
    for (Index group = 0; group < groups.count(); ++group) {
      pack_strips(pool, groups[group], packed);
      multiply(pool, groups[group], packed);
    }
  }

 private:
  // Whether the left operand can be read in place, with its block still fitting the cache.
  static bool needs_no_copy(const Matmul& op) {
    return !op.left.transposed && op.left.matrix.is_contiguous() && op.depth() <= 8 * kBlockDepth;
  }

  Index block_bytes() const {
    return round_up(static_cast<Index>(packed_layout(depths_.size, columns_.size).get_size()), 64);
  }
  Index strip_bytes() const { return depths_.count() * block_bytes(); }

  void pack_strips(ThreadPool& pool, Range strips, Bytes packed) const {
    const Index bytes = block_bytes();
    pool.for_each(strips.size() * depths_.count(), [&](Index i) {
      pack(op_.right.block(depths_[i % depths_.count()],
                           columns_[strips.begin + i / depths_.count()]),
           &packed[i * bytes]);
    });
  }

  // Tiles go down the columns, so that a thread keeps one strip of the right operand in its cache.
  void multiply(ThreadPool& pool, Range strips, ConstBytes packed) const {
    const Index bytes = packed.empty() ? 0 : strip_bytes();
    pool.for_each_with_progress(strips.size() * rows_.count(), [&](Index tile) {
      const Index strip = tile / rows_.count();
      multiply_tile(rows_[tile % rows_.count()], columns_[strips.begin + strip],
                    packed.subspan(strip * bytes, bytes));
    });
  }

  void multiply_tile(Range rows, Range columns, ConstBytes strip) const {
    thread_local std::array<Scratch, 3> scratch;
    const Tensor out = op_.out.block(rows, columns);
    const bool in_place = !out.is_16_bit() && out.is_contiguous();
    const Tensor sums = in_place ? out : scratch[0].matrix(DType::kFp32, out.rows, out.columns);
    for (Index i = 0; i < depths_.count(); ++i) {
      BlockProduct block{out.rows, out.columns, depths_[i].size()};
      block.accumulate = i > 0 || (in_place && op_.accumulate);
      const std::byte* right = nullptr;
      if (strip.empty()) {
        right = dense({op_.right.block(depths_[i], columns).matrix}, scratch[2]);
        block.right = op_.right.transposed ? onednn::Tag::ba : onednn::Tag::ab;
      } else {
        right = &strip[i * std::ssize(strip) / depths_.count()];
      }
      kernel_for(block).run(
          {dense(op_.left.block(rows, depths_[i]), scratch[1]), right, sums.data});
    }
    store_sums(sums, out, op_.epilogue.block(rows, columns), op_.accumulate);
  }

  const Matmul& op_;
  Cuts rows_;
  Cuts columns_;
  Cuts depths_;
};

}  // namespace

void multiply_bf16(ThreadPool& pool, const Matmul& op, PackedWeights* cache) {
  // Inside a task, wide blocks let the result be written in place.
  if (cache == nullptr) return Bf16Product(op, 4 * kBlockColumns).multiply_unpacked(pool);
  // With few rows, as in one step of an LSTM, narrow strips keep more threads busy.
  const bool is_flat = op.out.rows <= kBlockRows / 2;
  const Bf16Product product(
      op, is_flat ? std::clamp(op.out.columns / 8 / kPanel * kPanel, kPanel, kBlockColumns)
                  : kBlockColumns);
  const bool is_weight = op.right.version != 0;
  if (is_weight && op.right.matrix.size() <= PackedWeights::kMostValues)
    return product.multiply_weights(pool, *cache);
  is_weight || op.out.rows > kBlockRows ? product.multiply_in_groups(pool)
                                        : product.multiply_unpacked(pool);
}

}  // namespace lockstep::ops::cpu
