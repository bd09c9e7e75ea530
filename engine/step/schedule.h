// The order in which the host queues one step's work. Streams derives the waits from the memory
// that each piece touches, so this order decides only how much can overlap.
#ifndef TEMPER_ENGINE_STEP_SCHEDULE_H_
#define TEMPER_ENGINE_STEP_SCHEDULE_H_

#include <cstdint>
#include <vector>

namespace temper::engine {

struct Action {
  enum Kind : uint8_t {
    // The model's.
    kEmbed,
    kForward,
    kHead,
    kBackward,
    kEmbedBackward,
    // The state's.
    kFetch,
    kTranspose,
    kFetchGradients,
    kReduce,
    // A layer's activations, to the host and back.
    kStashInput,
    kStashStages,
    kRestore,
  };

  Kind kind;
  int pass = 0;
  int unit = -1;            // As in ModelLayout, so a layer's unit is its number.
  bool again = false;       // The weights were fetched before in this step.
  bool transposed = false;  // The unit's buffer holds its matrices' transposes.

  bool computes() const { return kind <= kEmbedBackward; }
};

struct ScheduleShape {
  struct Unit {
    // As in UnitMemory.
    int weight_buffer = -1;
    int gradient_buffer = -1;
    bool trained = true;
    // Whether its backward pass can do with the transposes alone, and its shard can become theirs.
    bool transposable = false;
  };

  int layers = 0;
  bool tied = false;
  int passes = 0;
  bool backward = true;
  std::vector<Unit> units;
};

// Whatever goes into a buffer is queued as soon as the buffer is free, and what is still in its
// buffer is not fetched again. A transposable unit is fetched as transposes for a backward pass,
// unless it stays in its buffer for a forward pass.
std::vector<Action> ScheduleStep(const ScheduleShape& shape);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_SCHEDULE_H_
