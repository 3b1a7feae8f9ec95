#pragma once

#include "ops/base/types.h"

// The sparse codec, after SparseLoCo (arXiv 2508.15706). It keeps the largest values of a chunk, at
// 2 bits each. A chunk of n values, of which up to k are kept, is stored as:
//   two floats  the small and the large magnitude
//   2 k bits    for each kept value, its sign and which magnitude it has
//   l k bits    the low l bits of each index, where l = floor(log2(n / k))
//   the rest    bit (index >> l) + i is set for the i-th kept value
// The last two are Elias-Fano's code. Its size depends only on n and k, and is within 0.7 bits an
// index of the least possible. Zeros are never kept, so rows that no step has touched stay exact.
namespace lockstep::outer {

constexpr Index kSparseChunk = 4096;

Index sparse_bytes(Index values, Index kept);
// The values must be finite.
void encode_sparse(ConstFloats values, Index kept, Bytes wire);
// Returns false for bytes that no encoder writes.
bool decode_sparse(ConstBytes wire, Index kept, Floats values);

}  // namespace lockstep::outer
