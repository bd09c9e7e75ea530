#include "engine/step/schedule.h"

#include <algorithm>
#include <array>

namespace temper::engine {
namespace {

struct Work {
  Action action;
  bool reads_weights = false;
  bool writes_gradient = false;
  bool completes_gradient = false;
};

std::vector<Work> ListWork(const ScheduleShape& shape) {
  const int embedding = shape.layers;
  const int head = shape.tied ? embedding : embedding + 1;
  const bool trains = shape.backward && !shape.frozen;
  std::vector<Work> work = {{{Action::kBegin}}};
  for (int round = 0; round < shape.rounds; ++round) {
    work.push_back({{Action::kEmbed, round, embedding, kTableBuffer}, true});
    for (int n = 0; n < shape.layers; ++n) {
      work.push_back({{Action::kForward, round, n, n % 2}, true});
    }
    // A tied head's gradient waits in its buffer for the embedding's.
    work.push_back(
        {{Action::kHead, round, head, kTableBuffer}, true, trains, trains && !shape.tied});
    if (!shape.backward) continue;
    for (int n = shape.layers - 1; n >= 0; --n) {
      work.push_back({{Action::kBackward, round, n, n % 2}, true, trains, trains});
    }
    if (!trains) continue;
    work.push_back({{Action::kEmbedBackward, round, embedding, kTableBuffer}, false, true, true});
  }
  return work;
}

// For each piece of work, the later pieces whose weights can be gathered once it has ended.
std::vector<std::vector<int>> ReleaseGathers(const std::vector<Work>& work) {
  std::vector<std::vector<int>> released(work.size());
  std::array<int, kBufferCount> resident = {-1, -1, -1};
  std::array<int, kBufferCount> last_reader = {0, 0, 0};
  int release = 0;
  for (int w = 0; w < std::ssize(work); ++w) {
    if (!work[w].reads_weights) continue;
    const Action& action = work[w].action;
    if (resident[action.buffer] != action.unit) {
      // Gathers keep the order of their uses, so that none holds up a more urgent one.
      release = std::max(release, last_reader[action.buffer]);
      released[release].push_back(w);
      resident[action.buffer] = action.unit;
    }
    last_reader[action.buffer] = w;
  }
  return released;
}

}  // namespace

std::vector<Action> ScheduleStep(const ScheduleShape& shape) {
  const std::vector<Work> work = ListWork(shape);
  const std::vector<std::vector<int>> released = ReleaseGathers(work);

  std::vector<Action> actions;
  int last_communication = -1;
  const auto queue = [&](Action action, int after) {
    action.after = after;
    if (after >= 0) actions[after].awaited = true;
    actions.push_back(action);
    const int index = static_cast<int>(actions.size()) - 1;
    if (action.communicates()) last_communication = index;
    return index;
  };
  const auto communicate = [&](Action::Kind kind, Action action, int after) {
    action.kind = kind;
    return queue(action, after);
  };

  std::vector<int> gather_for(work.size(), -1);
  std::array<int, kBufferCount> last_reduce = {-1, -1, -1};
  for (size_t w = 0; w < work.size(); ++w) {
    const Action& action = work[w].action;
    // A stream runs in order, so waiting for the later of two actions covers both.
    const int reduce = work[w].writes_gradient ? last_reduce[action.buffer] : -1;
    const int index = queue(action, std::max(gather_for[w], reduce));
    for (const int later : released[w]) {
      gather_for[later] = communicate(Action::kGather, work[later].action, index);
    }
    if (work[w].completes_gradient) {
      last_reduce[action.buffer] = communicate(Action::kReduce, action, index);
    }
  }
  queue({Action::kEnd}, last_communication);
  return actions;
}

}  // namespace temper::engine
