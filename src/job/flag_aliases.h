#pragma once

#include <array>

#include "ops/base/text.h"

namespace lockstep::cli {

// What other trainers call our flags. They are not accepted, but a refusal points to our name.
inline constexpr std::array<Named<std::string_view>, 22> kOtherNames{{
    {"lr", "learning-rate learningrate base-lr max-lr"},
    {"batch",
     "batch-size batchsize bs b train-batch-size global-batch-size per-device-train-batch-size"},
    {"micro-batch",
     "micro-batch-size gradient-accumulation-steps grad-accum accumulate-grad-batches"},
    {"epochs", "num-epochs n-epochs num-train-epochs max-epochs"},
    {"steps", "max-steps num-steps train-steps max-iters iters iterations num-iterations"},
    {"out",
     "o output output-dir outdir out-dir output-file save-dir log-dir logdir checkpoint-dir "
     "resume"},
    {"from", "resume-from resume-from-checkpoint"},
    {"init", "pretrained model-name-or-path init-from weights checkpoint"},
    {"train", "data dataset data-dir data-path train-file train-data input"},
    {"valid", "val validation val-data validation-file eval-data dev"},
    {"valid-split", "val-split validation-split test-size"},
    {"valid-every", "eval-steps eval-interval eval-every val-check-interval"},
    {"checkpoint-every", "save-steps save-every save-interval"},
    {"keep", "save-total-limit"},
    {"weight-decay", "wd l2"},
    {"warmup", "warmup-steps warmup-iters num-warmup-steps"},
    {"schedule", "scheduler lr-scheduler lr-scheduler-type"},
    {"clip-norm", "max-grad-norm grad-clip clip-grad clip-grad-norm gradient-clip-val"},
    {"context", "block-size seq-len seq-length sequence-length max-seq-length"},
    {"precision", "dtype amp bf16 fp16 mixed-precision"},
    {"threads", "num-workers workers"},
    {"length", "max-new-tokens max-tokens max-length"},
}};

}  // namespace lockstep::cli
