add_library(lockstep_src STATIC
  evaluation.cpp hardware.cpp known_sum.cpp library_plans.cpp replica.cpp saved_model.cpp
  scoring.cpp share_checkpoint.cpp together.cpp version.cpp
  bench/advice.cpp bench/measure.cpp
  cli/flags.cpp cli/value.cpp
  commands/bench.cpp commands/command.cpp commands/eval.cpp commands/generate.cpp
  commands/import.cpp commands/inspect.cpp commands/predict.cpp commands/quantize.cpp
  commands/report.cpp commands/selftest.cpp commands/train.cpp
  data/array_dataset.cpp data/corpus.cpp data/images.cpp data/loader.cpp data/new_data.cpp
  data/schema.cpp data/subset.cpp data/table_dataset.cpp data/table_settings.cpp data/task.cpp
  data/text_dataset.cpp data/vocabulary.cpp
  int8/calibration.cpp int8/weights.cpp
  keras/description.cpp keras/weights.cpp
  model/graph.cpp model/layer.cpp model/loss.cpp model/model.cpp model/parameters.cpp
  model/spec.cpp model/window.cpp
  model/layers/attention.cpp model/layers/batchnorm.cpp model/layers/dropout.cpp
  model/layers/embedding.cpp model/layers/layernorm.cpp model/layers/linear.cpp
  model/layers/lstm.cpp model/layers/pointwise.cpp model/layers/pool.cpp
  model/layers/softmax_tree.cpp model/layers/view.cpp
  model/passes/causality.cpp model/passes/fusion.cpp model/passes/int8.cpp
  model/passes/memory_plan.cpp
  output/layer_table.cpp output/metrics_log.cpp output/out_folder.cpp output/progress.cpp
  output/starts.cpp output/summary.cpp output/tensorboard.cpp output/trace_report.cpp
  report/chart.cpp report/history.cpp report/page.cpp
  selftest/collectives.cpp selftest/kernels.cpp selftest/library_trials.cpp
  selftest/network_trials.cpp
  selftest/norm_trials.cpp selftest/row_trials.cpp selftest/training.cpp selftest/trials.cpp
  selftest/workbench.cpp
  training/carried_state.cpp training/exchange_plan.cpp training/initial_model.cpp
  training/optimizer.cpp training/rate_schedule.cpp training/reducer.cpp training/resume.cpp
  training/run.cpp training/saved_run.cpp training/saver.cpp training/settings.cpp
  training/setup.cpp training/stepper.cpp training/stop_watch.cpp training/touched_rows.cpp
  training/train_data.cpp training/voter.cpp)
target_compile_definitions(lockstep_src PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_src
  PUBLIC lockstep_collectives lockstep_io nlohmann_json::nlohmann_json
  PRIVATE Boost::program_options)

add_library(lockstep_main OBJECT main.cpp)
target_link_libraries(lockstep_main PRIVATE lockstep_src)

add_executable(lockstep $<TARGET_OBJECTS:lockstep_main>)
target_link_libraries(lockstep PRIVATE lockstep_src lockstep_gpu)
target_link_options(lockstep PRIVATE LINKER:--build-id)
set_target_properties(lockstep PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
