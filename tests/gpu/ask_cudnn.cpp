// Asks the real cuDNN whether it has a deterministic engine for each graph on standard input, as
// the simulator writes them to SIMULATED_GRAPHS. Prints a line of JSON for each, with the
// workspace that the simulator assumed, and the real one or else the refusal.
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
    lockstep::Index assumed = 0;
    std::cin.read(reinterpret_cast<char*>(&assumed), sizeof(assumed));
    fmt::print(R"({{"kind": {}, "type": {}, "sizes": [{}, {}], "assumed": {}, )",
               static_cast<int>(spec.kind), static_cast<int>(spec.tensors[0].type),
               spec.tensors[0].sizes, spec.tensors[1].sizes, assumed);
    try {
      fmt::print("\"workspace\": {}}}\n",
                 workspace_on(spec, std::stoi(arguments[1]), arguments[2]));
    } catch (const NoPlan& refusal) {
      fmt::print("\"refusal\": {:?}}}\n", std::string_view(refusal.what()));
    }
  }
}
