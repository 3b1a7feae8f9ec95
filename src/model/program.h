#pragma once

#include "src/model/graph.h"

// A step is a list of instructions. Training runs each node forward, the loss, and then each node
// backward. A block that is recomputed runs forward a second time, just before its backward pass,
// so that what that pass reads need not be kept meanwhile. Inference stops after the loss.
//
// An instruction names every tensor that it reads or writes, and no other. A tensor therefore lives
// from the first instruction that names it to the last, which is all that the memory plan needs.
namespace lockstep {

// A tensor of a program: which buffer holds it, its type, and its shape for one sample.
struct TensorSlot {
  std::optional<size_t> buffer;  // A slot with a shape and no buffer is the caller's input.
  DType type = DType::kFp32;
  Index rows = 0;
  Index columns = 0;
  Index padding = 0;      // Elements after each row.
  bool is_chunk = false;  // The buffer holds only the rows of the chunk at hand.
};

struct Instruction {
  enum class Kind {
    kForward,
    kRecompute,
    kBackward,
    kCopy,    // output = input
    kAdd,     // output = input + residual
    kCaller,  // In place of a loss, the caller reads `input` and writes `grad_input`.
  };

  Kind kind = Kind::kForward;
  size_t node = 0;
  // LayerContext says what these are.
  TensorSlot input;
  TensorSlot residual;
  TensorSlot sum;
  TensorSlot output;
  TensorSlot pre_activation;
  TensorSlot grad_output;
  TensorSlot grad_input;
  std::vector<TensorSlot> scratch;
  bool accumulate_grad_input = false;

  template <class Visit>
  void for_each_slot(const Visit& visit) const {
    for (const TensorSlot* slot :
         {&input, &residual, &sum, &output, &pre_activation, &grad_output, &grad_input})
      visit(*slot);
    for (const TensorSlot& slot : scratch) visit(slot);
  }
};

struct Program {
  struct Buffer {
    TensorSlot shape;
    // It may take this buffer's memory, if the instruction that writes it is the last to read that.
    std::optional<size_t> may_overwrite;
  };

  std::vector<Instruction> instructions;
  std::vector<Buffer> buffers;
  // The instructions of the loss. If the output layer is fused with it, they include that layer's
  // forward and backward passes, and run once for each chunk of rows.
  Range loss;
  bool is_chunked = false;
  // These are for the caller. `output` is empty where it is never whole, or gets overwritten.
  TensorSlot output;
  TensorSlot output_gradient;
  TensorSlot input_gradient;
};

struct CompileOptions {
  enum class Goal { kInference, kTraining, kTrainingWithInputGradient };

  Goal goal = Goal::kInference;
  DType type = DType::kFp32;  // The type of activations and gradients.
  DType output_type = DType::kFp32;
  bool pads_output = false;      // Pad the rows of the output and its gradient to padded_length.
  bool has_input = true;         // False where the first layer takes ids.
  size_t recomputed_blocks = 0;  // The first so many of recomputable_blocks.
};

Program compile(const Graph& graph, const CompileOptions& options);

}  // namespace lockstep
