// The buffers that a row of tokens passes through.
#ifndef TEMPER_ENGINE_MODEL_ACTIVATIONS_H_
#define TEMPER_ENGINE_MODEL_ACTIVATIONS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/model/layout.h"

namespace temper::engine {

// The bytes of one layer's LayerArenas. Its input is in `kept`, unless it goes to the host.
struct LayerBytes {
  LayerBytes(const ModelConfig& config, const Layer& layer, const RowSettings& settings,
             Homes homes);

  int64_t kept = 0;
  int64_t stashed_input = 0;
  int64_t stashed = 0;
  int64_t lasting = 0;
  int64_t transient = 0;
  int64_t scales = 0;
};

// What goes to the host leaves through one of two places on the device, taken in turn. The last
// two layers' is still there when the backward pass begins.
inline bool LeavesDevice(int layer, int layers) { return layer < layers - 2; }

struct ActivationBytes {
  ActivationBytes(const ModelConfig& config, const ModelLayout& layout, const RowSettings& settings,
                  std::span<const LayerBytes* const> layers);

  int64_t kept = 0;  // Layer after layer.
  int64_t staging = 0;
  int64_t host = 0;
  int64_t workspace = 0;
};

// Memory of ActivationBytes' sizes.
struct ActivationMemory {
  Tensor kept, staging, host, workspace;
};

// Bytes that wait on the host between the passes. Both are empty if there are none.
struct Stash {
  // The stretches that a row of so many tokens uses.
  std::vector<Stash> Used(int64_t tokens) const;

  Tensor device;
  Tensor host;
  std::vector<Tensor> by_token;  // The matrices within `device` that have a row a token, in order.
};

struct HeadBuffers {
  // These share memory with the layers' workspace.
  HeadBuffers(const ModelConfig& config, const ModelLayout& layout, const RowSettings& settings,
              Arena& workspace);

  Tensor normed, picked, logits;
  LoraBuffers lora;
};

struct Activations {
  // The references must outlive this.
  Activations(const ModelConfig& config, const ModelLayout& layout, const RowSettings& settings,
              const std::vector<Homes>& homes, const ActivationMemory& memory);

  std::vector<LayerPass> layers;
  std::vector<LayerEdges> edges;
  std::vector<Stash> stashed_inputs, stashed_stages;  // For each layer.
  std::optional<HeadBuffers> head;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_MODEL_ACTIVATIONS_H_
