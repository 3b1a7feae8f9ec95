#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/convert/onnx/builder.h"

// The three parts of an exported graph, which together do what `predict` does.
namespace lockstep::onnx_export {

// Adds the graph's input, and returns it as the first layer takes it.
Value add_input(GraphBuilder& graph, const Task& task);
Value add_picture_input(GraphBuilder& graph, const Task& task);  // It gives values up to 255.
// Values keep Lockstep's layout, with the channels last. Refuses a layer that it cannot express.
Value add_layers(GraphBuilder& graph, const SavedModel& saved, const io::Checkpoint& weights,
                 const Value& input);
void add_outputs(GraphBuilder& graph, const Task& task, const Value& last);

}  // namespace lockstep::onnx_export
