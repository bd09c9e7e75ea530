// The part of a layer between its input and output projections.
#ifndef TEMPER_ENGINE_MODEL_MIXERS_H_
#define TEMPER_ENGINE_MODEL_MIXERS_H_

#include "engine/model/activations.h"
#include "engine/model/parameters.h"
#include "engine/ops/ops.h"

namespace temper::engine {

// Computes those of kPrepared, kMixed and kGated that are in `stages`, from kProjected.
void MixerForward(Ops& ops, const OpsShape& shape, Mixer mixer, const LayerTensors& weights,
                  const LayerActivations& x, Stages stages);

// From the gradient of kGated in x.d_mixed to x.d_projected.
void MixerBackward(Ops& ops, const OpsShape& shape, Mixer mixer, const LayerTensors& weights,
                   const LayerActivations& x, const LayerTensors& gradients);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_MIXERS_H_
