#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

void add_layer_norm_checks(Checks& checks) {
  for (const bool adds : {false, true}) {
    checks.push_back({adds ? "add and layernorm" : "layernorm", 1e-4, [=](Workbench& on) {
                        const ops::LayerNorm op{on.matrix(),
                                                on.vector(on.columns),
                                                on.vector(on.columns),
                                                on.floats(on.rows, 2),
                                                on.matrix(),
                                                0.01F,
                                                adds ? on.matrix() : Tensor(),
                                                adds ? on.matrix() : Tensor()};
                        return Trial{op, {op.out, op.moments, op.sum}, adds ? 16.0 : 8.0};
                      }});
  }
  checks.push_back({"layernorm backward", 1e-4, [](Workbench& on) {
                      const ops::LayerNormBackward op{on.matrix(),           on.vector(on.columns),
                                                      on.floats(on.rows, 2), on.matrix(),
                                                      on.matrix(),           on.rows % 2 == 0};
                      return Trial{op, {op.grad_input}, op.accumulate ? 16.0 : 12.0};
                    }});
  checks.push_back({"layernorm to gain", 1e-4, [](Workbench& on) {
                      const ops::LayerNormParameterGradients op{
                          on.matrix(1, 2),       on.floats(on.rows, 2, 0, 1), on.matrix(0, 1),
                          on.vector(on.columns), on.vector(on.columns),       true};
                      return Trial{op, {op.grad_gain, op.grad_bias}, 8};
                    }});
}

Tensor pair(Workbench& on) { return on.floats(2, on.columns, 1, 2); }

void add_batch_norm_checks(Checks& checks) {
  checks.push_back({"batchnorm sums", 1e-4, [](Workbench& on) {
                      const ops::BatchNormSums op{on.matrix(0, 1), pair(on)};
                      return Trial{op, {op.sums}, 4};
                    }});
  checks.push_back({"batchnorm moments", 1e-6, [](Workbench& on) {
                      const ops::BatchNormMoments op{on.matrix(),     pair(on), pair(on),
                                                     pair(on),        pair(on), 1e-5F,
                                                     on.rows % 2 == 0};
                      return Trial{op, {op.moments, op.report}};
                    }});
  checks.push_back({"batchnorm, add and relu", 1e-6, [](Workbench& on) {
                      const ops::BatchNorm op{
                          on.matrix(),
                          pair(on),
                          on.vector(on.columns),
                          on.matrix(),
                          {on.vector(on.columns), ops::Activation::kRelu, on.matrix()}};
                      return Trial{op, {op.out}, 12};
                    }});
  checks.push_back({"batchnorm to gain", 1e-4, [](Workbench& on) {
                      const ops::BatchNormGradientSums op{
                          {ops::Activation::kRelu, on.matrix(), on.matrix(0, 1)},
                          on.matrix(2, 3),
                          pair(on),
                          on.vector(on.columns),
                          on.vector(on.columns)};
                      return Trial{op, {op.grad_bias, op.grad_gain, op.activation.gradient}, 16};
                    }});
  checks.push_back({"batchnorm backward", 1e-6, [](Workbench& on) {
                      const ops::BatchNormBackward op{on.matrix(),
                                                      pair(on),
                                                      on.vector(on.columns),
                                                      on.vector(on.columns),
                                                      on.vector(on.columns),
                                                      on.matrix(),
                                                      on.matrix()};
                      return Trial{op, {op.grad_input}, 12};
                    }});
  checks.push_back({"running statistics", 1e-6,
                    [](Workbench& on) {
                      const ops::TrackStatistics op{pair(on), pair(on), 3, 0.1F};
                      return Trial{op, {op.running}};
                    },
                    Types::kFp32});
}

}  // namespace

void add_norm_checks(Checks& checks) {
  add_layer_norm_checks(checks);
  add_batch_norm_checks(checks);
}

}  // namespace lockstep::selftest
