// The order of one step's work on the compute and communication streams.
#ifndef TEMPER_ENGINE_STEP_SCHEDULE_H_
#define TEMPER_ENGINE_STEP_SCHEDULE_H_

#include <cstdint>
#include <vector>

namespace temper::engine {

// Even layers use weight buffer 0 and gradient buffer 0, and odd layers 1. The embedding and the
// head, which are several layers large, take turns in a pair of their own.
inline constexpr int kTableBuffer = 2;
inline constexpr int kBufferCount = 3;

struct Action {
  enum Kind : uint8_t {
    // On the compute stream.
    kBegin,  // Follows all earlier work, such as the last update.
    kEmbed,
    kForward,
    kHead,
    kBackward,
    kEmbedBackward,
    kEnd,  // Precedes all later work.
    // On the communication stream.
    kGather,
    kReduce,
  };

  Kind kind;
  int round = 0;  // Which of the rank's micro-batches.
  int unit = -1;  // As in ParameterLayout, so a layer's unit is its number.
  int buffer = -1;
  int after = -1;  // The action on the other stream that must end first, if any.
  bool awaited = false;

  bool communicates() const { return kind >= kGather; }
};

struct ScheduleShape {
  int layers = 0;
  bool tied = false;
  int rounds = 0;
  bool backward = true;
  bool frozen = false;  // The sharded units have no gradients.
};

// Actions in the order that the host queues them. Each gather is queued as soon as its buffer is
// free, and a unit that is still in its buffer is not gathered again.
std::vector<Action> ScheduleStep(const ScheduleShape& shape);

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_STEP_SCHEDULE_H_
