#pragma once

#include "collectives/world.h"
#include "src/model/model.h"
#include "src/sync/exchange_plan.h"

// What layers carry from batch to batch belongs to a stream of the text, not to a rank. A rank has
// room for all streams, and keeps those of its shards up to date.
namespace lockstep {

// Every rank calls it. Only the leader's checkpoint gains arrays.
void save_carried(const World& world, const ExchangePlan& plan, const Model& model, Stream& stream,
                  Index streams, io::Checkpoint& checkpoint);

// State of another shape, as after a change of --batch, is left at zero.
void load_carried(const Model& model, Stream& stream, const io::Checkpoint& checkpoint);

}  // namespace lockstep
