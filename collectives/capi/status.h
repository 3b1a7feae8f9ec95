#pragma once

#include <functional>

#include "collectives/capi/lockstep.h"
#include "ops/codec_ops.h"

// What the files behind lockstep.h share.
namespace lockstep {

// Turns what `work` throws into a status, and keeps its message for lockstep_last_error.
lockstep_status status_of(const std::function<void()>& work);

Codec codec_of(lockstep_codec codec);  // Refuses an unknown one.
void check_group(const lockstep_group& group);
// Calls the group's all_to_all, and fails if that does.
void call_all_to_all(const lockstep_group& group, ConstBytes send, const size_t* send_bytes,
                     Bytes receive, const size_t* receive_bytes, void* stream);

}  // namespace lockstep
