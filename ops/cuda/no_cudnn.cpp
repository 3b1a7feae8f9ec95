// Replaces cudnn.cpp in a build without cuDNN's headers.
#include "ops/cuda/cudnn.h"

namespace lockstep::ops::cuda {

std::string cudnn_version() { fail("this build has no cuDNN."); }
std::unique_ptr<Cudnn> load_cudnn() { fail("this build has no cuDNN."); }

}  // namespace lockstep::ops::cuda
