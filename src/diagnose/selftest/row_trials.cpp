#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

void add_table_checks(Checks& checks) {
  checks.push_back(
      {"gather rows", 0, [](Workbench& on) {
         const ops::GatherRows op{on.float_matrix(), on.indices(on.rows, on.rows), on.matrix()};
         return Trial{op, {op.out}, 8};
       }});
  for (const bool widens : {false, true}) {
    checks.push_back(
        {widens ? "gather rows to fp32" : "gather rows of one type", 0, [=](Workbench& on) {
           const ops::GatherRows op{on.matrix(), on.indices(on.rows, on.rows),
                                    widens ? on.float_matrix() : on.matrix()};
           return Trial{op, {op.out}};
         }});
  }
  checks.push_back({"sum rows", 0, [](Workbench& on) {
                      const ops::SumRows op{on.matrix(), on.multiples(on.rows + 1, 2),
                                            on.indices(2 * on.rows, on.rows), on.multiples(on.rows),
                                            on.float_matrix()};
                      return Trial{op, {op.out}, 16};
                    }});
  checks.push_back({"scale rows", 0,
                    [](Workbench& on) {
                      const ops::ScaleRows op{on.matrix(), on.vector(on.rows)};
                      return Trial{op, {op.values}, 8};
                    },
                    Types::kFp32});
  checks.push_back({"limit columns", 1e-6, [](Workbench& on) {
                      const ops::LimitColumns op{
                          on.float_matrix().flat(), {}, on.rows, on.columns, 1, on.matrix().flat()};
                      return Trial{op, {op.weights, op.working}};
                    }});
  checks.push_back({"sparse adagrad", 1e-6,
                    [](Workbench& on) {
                      const Index table = 2 * on.rows * on.columns;
                      const ops::Update op{.rule = ops::UpdateRule::kAdagrad,
                                           .weights = on.vector(table),
                                           .gradient = on.matrix(),
                                           .first = on.vector(table, 0, 1),
                                           .rate = 0.1F,
                                           .epsilon = 1e-7F,
                                           .ids = on.multiples(on.rows, 2)};
                      return Trial{op, {op.weights, op.first}, 20};
                    },
                    Types::kFp32});
}

void add_tree_checks(Checks& checks) {
  using Kind = ops::NodeProducts::Kind;
  for (const Kind kind : {Kind::kLogits, Kind::kInputGradient, Kind::kNodeGradient}) {
    checks.push_back({"node products " + std::to_string(static_cast<int>(kind) + 1), 1e-4,
                      [=](Workbench& on) {
                        constexpr Index kInputs = 3;
                        const Index nodes = std::min<Index>(on.rows, 7);
                        std::vector<ops::NodeGroup> groups;
                        std::vector<Index> group_of;
                        for (Index node = 0; node < nodes; ++node) {
                          groups.push_back({node, nodes - 1 - node, on.columns,
                                            piece_of({0, on.rows}, node, nodes)});
                          group_of.resize(groups.back().visits.end, node);
                        }
                        const Index node_size = (kInputs + 1) * on.columns;
                        const ops::NodeProducts op{
                            kind,
                            on.upload(groups),
                            on.upload(group_of),
                            on.floats(nodes, node_size),
                            on.floats(on.rows, kInputs),
                            on.matrix(),
                            kind == Kind::kNodeGradient ? on.floats(nodes, node_size)
                            : kind == Kind::kLogits     ? on.matrix()
                                                        : on.floats(on.rows, kInputs),
                            kInputs,
                            on.columns};
                        return Trial{op, {op.out}};
                      },
                      Types::kFp32});
  }
  checks.push_back({"mix paths", 1e-5, [](Workbench& on) {
                      const ops::MixPaths op{on.vector(6 * on.rows, 0, 3),
                                             on.multiples(6 * on.rows),
                                             on.floats(on.rows, 3),
                                             on.vector(on.rows),
                                             on.vector(6 * on.rows),
                                             on.random(on.rows, 3),
                                             3,
                                             2,
                                             0.5F};
                      return Trial{op, {op.losses, op.shares, op.gate_gradient}};
                    }});
}

}  // namespace

void add_row_checks(Checks& checks) {
  add_table_checks(checks);
  add_tree_checks(checks);
}

}  // namespace lockstep::selftest
