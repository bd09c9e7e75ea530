#ifndef TEMPER_ENGINE_FAMILIES_FAMILIES_H_
#define TEMPER_ENGINE_FAMILIES_FAMILIES_H_

#include <string>
#include <string_view>

#include "engine/model/config.h"

namespace temper::engine {

// Where a model with a vision tower keeps its language model.
inline constexpr char kMultimodalPrefix[] = "model.language_model.";

// Reads a Hugging Face config.json with transformers' defaults. Throws a JobError for whatever
// the engine would not compute as transformers does.
ModelConfig ParseModelConfig(std::string_view text);

// The same file for a model whose embedding and head have grown.
std::string WithVocabularySize(std::string_view text, int64_t size);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_FAMILIES_FAMILIES_H_
