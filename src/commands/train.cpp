#include "src/train/train.h"
#include "src/commands/command.h"

namespace lockstep {

ExitStatus run_train(Job& job, CommandLine& flags) {
  TrainFlags bound(flags);
  flags.parse(
      "lockstep train --train FILE --train-labels FILE --model LAYERS --out DIR [FLAGS]\n\n"
      "Trains a model. The same command again resumes the run, and so does --out DIR alone.",
      R"help(  mpirun -np 2 lockstep train --train images.gz --train-labels labels.gz --valid-split 0.1 \
    --model "flatten dense(1024) relu dense(outputs)" --lr 0.1 --momentum 0.9 \
    --schedule cosine --epochs 8 --codec 1bit --out runs/mlp
  lockstep train --train x.npy --train-labels y.npy --loss mse --optimizer adam \
    --model "dense(64) tanh dense(outputs)" --out runs/regression
  lockstep train --config examples/mlp.ini --shards 4 --out runs/same-on-1-to-4-ranks
)help");
  return train(job, bound);
}

}  // namespace lockstep
