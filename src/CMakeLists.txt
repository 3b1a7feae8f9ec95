add_library(lockstep_src STATIC
  evaluation.cpp hardware.cpp known_sum.cpp replica.cpp share_checkpoint.cpp together.cpp
  version.cpp
  bench/advice.cpp bench/measure.cpp
  cli/flags.cpp cli/value.cpp
  commands/bench.cpp commands/command.cpp commands/eval.cpp commands/generate.cpp
  commands/inspect.cpp commands/selftest.cpp commands/train.cpp
  data/array_dataset.cpp data/corpus.cpp data/loader.cpp data/text_dataset.cpp data/vocabulary.cpp
  model/loss.cpp model/model.cpp model/parameters.cpp model/spec.cpp
  model/layers/activation.cpp model/layers/batchnorm.cpp model/layers/dense.cpp
  model/layers/dropout.cpp model/layers/embedding.cpp model/layers/lstm.cpp
  model/layers/softmax_tree.cpp model/layers/view.cpp
  output/layer_table.cpp output/metrics_log.cpp output/out_folder.cpp output/progress.cpp
  output/summary.cpp output/trace_report.cpp
  selftest/collectives.cpp selftest/kernels.cpp selftest/row_trials.cpp selftest/training.cpp
  selftest/trials.cpp
  training/carried_state.cpp training/exchange_plan.cpp training/optimizer.cpp
  training/rate_schedule.cpp training/reducer.cpp training/resume.cpp training/run.cpp
  training/saved_run.cpp training/saver.cpp training/settings.cpp training/setup.cpp
  training/stepper.cpp training/stop_watch.cpp training/touched_rows.cpp training/train_data.cpp
  training/voter.cpp)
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
