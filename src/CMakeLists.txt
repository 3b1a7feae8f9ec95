add_library(lockstep_src STATIC
  checkpoint/adapters.cpp
  checkpoint/go_back.cpp checkpoint/open.cpp checkpoint/part_store.cpp checkpoint/replica_check.cpp
  checkpoint/restore.cpp checkpoint/run_folder.cpp checkpoint/saved_model.cpp
  checkpoint/saved_run.cpp checkpoint/saver.cpp checkpoint/slice_exchange.cpp
  commands/bench.cpp commands/chat.cpp commands/command.cpp commands/eval.cpp commands/export.cpp
  commands/generate.cpp commands/import.cpp commands/inspect.cpp commands/predict.cpp
  commands/quantize.cpp commands/replay.cpp commands/report.cpp commands/selftest.cpp commands/supervise.cpp
  commands/tokenize.cpp commands/train.cpp
  convert/export.cpp convert/model_card.cpp
  convert/huggingface/architecture.cpp convert/huggingface/config.cpp convert/huggingface/export.cpp
  convert/huggingface/peft.cpp convert/huggingface/resnet.cpp
  convert/huggingface/import.cpp convert/huggingface/tokenizer_files.cpp
  convert/huggingface/weight_files.cpp
  convert/keras/description.cpp convert/keras/import.cpp convert/keras/weights.cpp
  convert/keras/wiring.cpp
  data/array_dataset.cpp data/corpus.cpp data/data_kind.cpp data/documents.cpp data/images.cpp data/loader.cpp
  data/new_data.cpp data/picture_check.cpp data/picture_dataset.cpp data/resize.cpp data/schema.cpp
  data/table_dataset.cpp data/table_settings.cpp data/task.cpp data/text_dataset.cpp
  data/vocabulary.cpp
  data/examples/example_dataset.cpp data/examples/examples.cpp data/examples/helper.cpp
  data/tokenizer/added_tokens.cpp data/tokenizer/bpe.cpp data/tokenizer/encoder.cpp
  data/tokenizer/pattern.cpp data/tokenizer/settings.cpp
  data/tokenizer/tokenize.cpp data/tokenizer/tokenizer.cpp
  data/training/arrays.cpp data/training/class_weights.cpp data/training/data_settings.cpp
  data/training/hold_out.cpp data/training/pictures.cpp data/training/tables.cpp data/training/texts.cpp
  data/training/train_data.cpp
  diagnose/known_sum.cpp
  diagnose/bench/advice.cpp diagnose/bench/measure.cpp
  diagnose/selftest/collectives.cpp diagnose/selftest/kernels.cpp
  diagnose/selftest/library_trials.cpp diagnose/selftest/llama_trials.cpp
  diagnose/selftest/network_trials.cpp diagnose/selftest/norm_trials.cpp
  diagnose/selftest/row_trials.cpp diagnose/selftest/training.cpp diagnose/selftest/trials.cpp
  diagnose/selftest/workbench.cpp
  infer/chat.cpp
  infer/class_tally.cpp infer/evaluation.cpp infer/footprint.cpp infer/generate.cpp infer/library_plans.cpp
  infer/outputs.cpp infer/predict.cpp infer/predictor.cpp infer/sampling.cpp
  infer/scoring.cpp
  infer/int8/calibration.cpp infer/int8/quantize.cpp infer/int8/weights.cpp
  job/datagrams.cpp job/flag_value.cpp job/flags.cpp job/hardware.cpp job/heartbeat.cpp job/job.cpp
  job/process.cpp job/stall_probe.cpp job/stop_conditions.cpp job/shared_errors.cpp job/version.cpp
  model/graph.cpp model/layer.cpp model/layer_table.cpp model/model.cpp
  model/parameters.cpp model/partition.cpp model/program.cpp model/spec.cpp model/window.cpp
  model/layers/attention.cpp model/layers/batchnorm.cpp model/layers/dropout.cpp
  model/layers/embedding.cpp model/layers/head_norm.cpp
  model/layers/layernorm.cpp model/layers/linear.cpp
  model/layers/loss.cpp model/layers/lstm.cpp model/layers/piecewise_linear.cpp
  model/layers/pointwise.cpp model/layers/pool.cpp model/layers/rotary.cpp
  model/layers/softmax_tree.cpp model/layers/swiglu.cpp model/layers/view.cpp
  model/layers/zeropad.cpp
  model/passes/causality.cpp model/passes/freezing.cpp model/passes/fusion.cpp model/passes/int8.cpp
  model/passes/adapters.cpp model/passes/backward_needs.cpp model/passes/memory_plan.cpp
  monitor/class_scores.cpp monitor/metrics_log.cpp monitor/progress.cpp monitor/scores.cpp
  monitor/run_files.cpp monitor/run_log.cpp
  monitor/starts.cpp monitor/summary.cpp monitor/tensorboard.cpp monitor/trace_report.cpp
  monitor/report/chart.cpp monitor/report/history.cpp monitor/report/page.cpp
  optim/muon.cpp optim/optimizer.cpp optim/rate_schedule.cpp
  supervise/host_file.cpp supervise/launch.cpp supervise/slurm.cpp
  supervise/supervisor.cpp
  sync/exchange_plan.cpp sync/gather.cpp sync/host_weights.cpp sync/outer_loop.cpp sync/partition_plan.cpp
  sync/reducer.cpp sync/round_reports.cpp sync/rounds.cpp sync/touched_rows.cpp sync/vote.cpp sync/worker.cpp
  train/definition.cpp train/flags.cpp train/initial_model.cpp train/loop.cpp
  train/memory.cpp train/overview.cpp train/replay.cpp train/resolve.cpp train/resume.cpp
  train/sampler.cpp train/site.cpp train/starting_point.cpp train/trainer.cpp train/train.cpp)
# The helper that renders chats is part of the program, so that no installation can lack it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS data/examples/render.py)
file(READ data/examples/render.py script)
file(CONFIGURE OUTPUT generated/src/data/examples/render.py.inc
  CONTENT "R\"python(@script@)python\"" @ONLY)
target_include_directories(lockstep_src PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_compile_definitions(lockstep_src PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
# Some builds of Oniguruma have a regcomp of their own, which must not stand in for the C library's.
target_link_libraries(lockstep_src
  PUBLIC lockstep_collectives lockstep_io nlohmann_json::nlohmann_json
  PRIVATE Boost::program_options -Wl,-lc PkgConfig::Oniguruma)

if(ONNX_FOUND)
  add_library(lockstep_onnx STATIC
    convert/onnx/builder.cpp convert/onnx/ends.cpp convert/onnx/export.cpp convert/onnx/layers.cpp
    convert/onnx/pictures.cpp)
  target_link_libraries(lockstep_onnx PRIVATE lockstep_io ${onnx_library} protobuf::libprotobuf)
  target_link_libraries(lockstep_src PRIVATE lockstep_onnx)
  target_link_libraries(lockstep_onnx PRIVATE lockstep_src)
  target_compile_options(lockstep_onnx PRIVATE -O1)  # It only fills in messages.
else()
  target_sources(lockstep_src PRIVATE convert/onnx/no_onnx.cpp)
endif()

add_library(lockstep_main OBJECT main.cpp)
target_link_libraries(lockstep_main PRIVATE lockstep_src)

add_executable(lockstep $<TARGET_OBJECTS:lockstep_main>)
target_link_libraries(lockstep PRIVATE lockstep_src lockstep_gpu)
target_link_options(lockstep PRIVATE LINKER:--build-id=sha1)
set_target_properties(lockstep PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
