// Asks the real cuDNN whether it has a deterministic engine for each graph on standard input, as
// the simulator writes them to SIMULATED_GRAPHS. Prints a line for each.
//
// Usage: ask_cudnn ARCHITECTURE PROPERTIES     such as 90, and cuDNN's JSON for an H100
#include <fmt/ranges.h>

#include <iostream>

#include "ops/cuda/cudnn.h"

int main(int count,
         char** arguments) {  // NOLINT(bugprone-exception-escape): any other fault fails the test.
  using namespace lockstep::ops::cuda;
  if (count != 3) return 2;
  for (GraphSpec spec; std::cin.read(reinterpret_cast<char*>(&spec), sizeof(spec));) {
    fmt::print("kind {} in type {} of {} and {}: ", static_cast<int>(spec.kind),
               static_cast<int>(spec.tensors[0].type), spec.tensors[0].sizes,
               spec.tensors[1].sizes);
    try {
      check_support(spec, std::stoi(arguments[1]), arguments[2]);
      fmt::print("supported\n");
    } catch (const NoPlan& refusal) {
      fmt::print("{}\n", refusal.what());
    }
  }
}
