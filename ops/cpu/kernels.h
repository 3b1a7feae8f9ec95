#pragma once

#include <string>

#include "ops/cpu/thread_pool.h"
#include "ops/op.h"

namespace lockstep::ops::cpu {

// Values in one task of a memory-bound op: enough to hide the cost of handing it out.
constexpr Index kTaskValues = Index{1} << 15;

constexpr Index kInt8TilePixels = 256;

// Calls kernel(op, range) for the tiles of 0 .. length-1.
template <class Kernel, class Chosen>
void run_tiles(ThreadPool& pool, Kernel* kernel, const Chosen& op, Index length,
               Index tile = kTaskValues) {
  pool.for_tiles(length, tile, [&](Range range) { kernel(op, range); });
}

void run(ThreadPool& pool, const Zero& op);
void run(ThreadPool& pool, const Copy& op);
void run(ThreadPool& pool, const AddUp& op);
void run(ThreadPool& pool, const Matmul& op);
void run(ThreadPool& pool, const NodeProducts& op);
void run(ThreadPool& pool, const Attention& op);
void run(ThreadPool& pool, const Int8Convolve& op);
void run(ThreadPool& pool, const Update& op);
void run(ThreadPool& pool, const Ballot& op);
void run(ThreadPool& pool, const Encode& op);
void run(ThreadPool& pool, const DecodeSum& op);

void run_rows(ThreadPool& pool, const Op& op, Extent extent);
void run(ThreadPool& pool, const RowOp auto& op) { run_rows(pool, op, op.extent()); }

void run_whole_rows(ThreadPool& pool, const Op& op, Extent extent);
void run(ThreadPool& pool, const WholeRowOp auto& op) { run_whole_rows(pool, op, op.whole_rows()); }

void run_columns(ThreadPool& pool, const Op& op, const ColumnTotals& totals);
void run(ThreadPool& pool, const ColumnOp auto& op) { run_columns(pool, op, op.totals()); }

// For a part of a task.
template <class Chosen>
void run_here(const Chosen& op) {
  ThreadPool alone(1);
  run(alone, op);
}

// Works out part of a product, at most kPackedColumns wide. Null where oneDNN serves.
constexpr Index kPackedColumns = 256;
using TileProduct = void (*)(const Matmul& op, Range rows, Range columns);
TileProduct packed_product();

// The instruction set that the vector kernels dispatch to.
std::string vector_target();
bool uses_plain_kernels();

}  // namespace lockstep::ops::cpu
