#include "src/selftest/trials.h"

namespace lockstep::selftest {
namespace {

using Checks = std::vector<KernelCheck>;

void add_table_checks(Checks& checks) {
  checks.push_back({"gather rows", 0, [](Workbench& on) {
                      const ops::GatherRows op{on.matrix(), on.indices(on.rows, on.rows),
                                               on.matrix(), on.columns};
                      return Trial{op, {op.out}, 8};
                    }});
  checks.push_back({"sum rows", 0, [](Workbench& on) {
                      const ops::SumRows op{on.matrix(),
                                            on.multiples(on.rows + 1, 2),
                                            on.indices(2 * on.rows, on.rows),
                                            on.multiples(on.rows),
                                            on.matrix(),
                                            on.columns};
                      return Trial{op, {op.out}, 16};
                    }});
  checks.push_back({"scale rows", 0, [](Workbench& on) {
                      const ops::ScaleRows op{on.matrix(), on.random(on.rows), on.columns};
                      return Trial{op, {op.values}, 8};
                    }});
  checks.push_back({"limit columns", 1e-6, [](Workbench& on) {
                      const ops::LimitColumns op{on.matrix(), {},         on.rows * on.columns,
                                                 on.rows,     on.columns, 1};
                      return Trial{op, {op.weights}};
                    }});
  checks.push_back({"sparse adagrad", 1e-6, [](Workbench& on) {
                      const Index table = 2 * on.rows * on.columns;
                      const ops::Update op{.rule = ops::UpdateRule::kAdagrad,
                                           .weights = on.random(table),
                                           .gradient = on.matrix(),
                                           .first = on.random(table, 0, 1),
                                           .rate = 0.1F,
                                           .epsilon = 1e-7F,
                                           .ids = on.multiples(on.rows, 2)};
                      return Trial{op, {op.weights, op.first}, 20};
                    }});
}

void add_tree_checks(Checks& checks) {
  using Kind = ops::NodeProducts::Kind;
  for (const Kind kind : {Kind::kLogits, Kind::kInputGradient, Kind::kNodeGradient}) {
    checks.push_back(
        {"node products " + std::to_string(static_cast<int>(kind) + 1), 1e-4, [=](Workbench& on) {
           constexpr Index kInputs = 3;
           const Index nodes = std::min<Index>(on.rows, 7);
           std::vector<ops::NodeGroup> groups;
           std::vector<Index> group_of;
           for (Index node = 0; node < nodes; ++node) {
             groups.push_back(
                 {node, nodes - 1 - node, on.columns, piece_of({0, on.rows}, node, nodes)});
             group_of.resize(groups.back().visits.end, node);
           }
           const Index table = nodes * (kInputs + 1) * on.columns;
           const Index size = kind == Kind::kNodeGradient
                                  ? table
                                  : on.rows * (kind == Kind::kLogits ? on.columns : kInputs);
           const ops::NodeProducts op{kind,
                                      on.upload(groups),
                                      on.upload(group_of),
                                      on.random(table),
                                      on.random(on.rows * kInputs),
                                      on.matrix(),
                                      on.random(size),
                                      kInputs,
                                      on.columns};
           return Trial{op, {op.out}};
         }});
  }
  checks.push_back({"mix paths", 1e-5, [](Workbench& on) {
                      const ops::MixPaths op{on.random(6 * on.rows, 0, 3),
                                             on.multiples(6 * on.rows),
                                             on.random(3 * on.rows),
                                             on.random(on.rows),
                                             on.random(6 * on.rows),
                                             on.random(3 * on.rows),
                                             3,
                                             2,
                                             0.5F};
                      return Trial{op, {op.losses, op.shares, op.gate_gradient}};
                    }});
}

void add_layer_stage_checks(Checks& checks) {
  for (const bool backward : {false, true}) {
    checks.push_back({backward ? "lstm step backward" : "lstm step", 1e-5, [=](Workbench& on) {
                        const Index gates = 4 * on.rows * on.columns;
                        const ops::LstmStep op{backward,         on.random(gates, 0, 1),
                                               on.random(gates), on.random(4 * on.columns),
                                               on.matrix(),      on.matrix(),
                                               on.matrix(),      on.matrix(),
                                               on.matrix(),      on.columns,
                                               4 * on.columns,   on.columns};
                        return Trial{
                            op,
                            {op.gates, op.along, op.cell, op.hidden, op.cell_gradient, op.outputs},
                            backward ? 68.0 : 64.0};
                      }});
  }
  for (int stage = 0; stage <= static_cast<int>(ops::BatchNorm::Stage::kTrack); ++stage) {
    checks.push_back(
        {"batchnorm " + std::to_string(stage + 1), 1e-6, [=](Workbench& on) {
           const auto two = [&] { return on.random(2 * on.columns, 1, 2); };
           const ops::BatchNorm op{static_cast<ops::BatchNorm::Stage>(stage),
                                   on.matrix(),
                                   two(),
                                   two(),
                                   two(),
                                   two(),
                                   two(),
                                   two(),
                                   on.random((on.rows + 1) * on.columns),
                                   on.columns,
                                   3,
                                   1e-5F,
                                   0.1F};
           return Trial{op, {op.out}, op.stage == ops::BatchNorm::Stage::kNormalize ? 8.0 : 0};
         }});
  }
}

}  // namespace

void add_row_checks(Checks& checks) {
  add_table_checks(checks);
  add_tree_checks(checks);
  add_layer_stage_checks(checks);
}

}  // namespace lockstep::selftest
