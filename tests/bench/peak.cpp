// Prints the GFLOP/s of one core on fp32 multiply-adds that touch no memory.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

int main(int count, char** /*arguments*/) {
  constexpr int kLanes = __BIGGEST_ALIGNMENT__ / sizeof(float);
  constexpr int kChains = 12;  // Enough to hide the latency of two multipliers.
  constexpr int kRounds = 20'000'000;
  using Vector = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
  const Vector factor =
      Vector{} + 0.5F / static_cast<float>(count);  // The compiler cannot know it.
  std::array<Vector, kChains> sums{};
  for (int i = 0; i < kChains; ++i) sums[i] += static_cast<float>(i);
  double best = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2e-9 * kLanes * kChains * kRounds / seconds.count());
  }
  float total = 0;
  for (const Vector& sum : sums) total += sum[0];
  std::printf("%.1f\n", total > 0 ? best : 0);
}
