#pragma once

#include "io/checkpoint.h"

namespace lockstep {

// scale * a * b, for some columns of a matrix.
struct LowRank {
  std::vector<float> a;  // (the matrix's rows, rank)
  std::vector<float> b;  // (rank, columns)
  Range columns;
  double scale = 1;
};

// The sum is in fp32, since 16 bits would round most of an adapter away. It is worked out as it is
// read.
io::NamedArray plus_low_rank(const io::NamedArray& matrix, LowRank change);

// The adapters of a checkpoint, by the path of the matrix that each changes.
std::vector<std::pair<std::string, LowRank>> read_adapters(const io::Checkpoint& checkpoint);

// Makes it the checkpoint of a model with no adapter and the same outputs.
void merge_adapters(io::Checkpoint& checkpoint);

}  // namespace lockstep
