#include "engine/step/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/model/activations.h"

namespace temper::engine {
namespace {

// A piece of the model's work, and what is queued right after it.
struct Work {
  Action action;
  bool completes_gradient = false;
  std::vector<Action> fetches, rest;
};

// The first entry stands for the step's start.
std::vector<Work> ListWork(const ScheduleShape& shape) {
  const int embedding = shape.layers;
  const int head = shape.tied ? embedding : embedding + 1;
  std::vector<Work> work(1);
  for (int pass = 0; pass < shape.passes; ++pass) {
    const auto add = [&](Action::Kind kind, int unit, bool completes) {
      work.push_back(
          {{kind, pass, unit}, completes && shape.backward && shape.units[unit].trained});
    };
    const auto move = [&](Action::Kind kind, int n) {
      if (!shape.backward || n < 0 || !LeavesDevice(n, shape.layers)) return;
      work.back().rest.push_back({kind, pass, n});
    };
    add(Action::kEmbed, embedding, false);
    move(Action::kStashInput, 0);
    for (int n = 0; n < shape.layers; ++n) {
      add(Action::kForward, n, false);
      move(Action::kStashStages, n);
      move(Action::kStashInput, n + 1);
    }
    // A tied head's gradient waits in its buffer for the embedding's.
    add(Action::kHead, head, !shape.tied);
    if (!shape.backward) continue;
    for (int n = shape.layers - 1; n >= 0; --n) {
      add(Action::kBackward, n, true);
      move(Action::kRestore, n - 2);
    }
    add(Action::kEmbedBackward, embedding, true);
  }
  return work;
}

// The first two layers stay in their buffers for the next row's forward pass.
bool WantsTransposes(const ScheduleShape& shape, const Action& action) {
  return action.kind == Action::kBackward && shape.units[action.unit].transposable &&
         (action.unit >= 2 || action.pass == shape.passes - 1);
}

void AddFetches(const ScheduleShape& shape, std::vector<Work>& work) {
  struct Buffer {
    int unit = -1;
    size_t last_reader = 0;
  };
  std::map<int, Buffer> buffers;
  std::map<int, Work*> last_uses;  // By unit.
  size_t after = 0;
  for (size_t w = 1; w < work.size(); ++w) {
    Action& action = work[w].action;
    const int number = shape.units[action.unit].weight_buffer;
    if (number < 0 || action.kind == Action::kEmbedBackward) continue;
    Buffer& buffer = buffers[number];
    Work* const last_use = std::exchange(last_uses[action.unit], &work[w]);
    action.transposed = last_use != nullptr && last_use->action.transposed;
    if (buffer.unit != action.unit) {
      // Fetches keep the order of their uses, so that none holds up a more urgent one.
      after = std::max(after, buffer.last_reader);
      if (last_use != nullptr && action.transposed != WantsTransposes(shape, action)) {
        // This reads the buffer, and so goes before the fetch that takes it over.
        Action transpose = last_use->action;
        transpose.kind = Action::kTranspose;
        last_use->fetches.insert(last_use->fetches.begin(), transpose);
        action.transposed = !action.transposed;
      }
      work[after].fetches.push_back(
          {Action::kFetch, action.pass, action.unit, last_use != nullptr});
    }
    buffer = {action.unit, w};
  }
}

void AddReductions(const ScheduleShape& shape, std::vector<Work>& work) {
  std::map<int, Work*> last_users;
  for (Work& each : work) {
    if (!each.completes_gradient) continue;
    const Action& action = each.action;
    each.rest.push_back({Action::kReduce, action.pass, action.unit});
    const int number = shape.units[action.unit].gradient_buffer;
    if (number < 0) continue;
    if (action.pass > 0) {
      last_users.at(number)->rest.push_back({Action::kFetchGradients, action.pass, action.unit});
    }
    last_users[number] = &each;
  }
}

}  // namespace

std::vector<Action> ScheduleStep(const ScheduleShape& shape) {
  std::vector<Work> work = ListWork(shape);
  AddFetches(shape, work);
  AddReductions(shape, work);
  std::vector<Action> actions;
  for (const Work& each : work) {
    if (each.action.unit >= 0) actions.push_back(each.action);
    actions.insert(actions.end(), each.fetches.begin(), each.fetches.end());
    actions.insert(actions.end(), each.rest.begin(), each.rest.end());
  }
  return actions;
}

}  // namespace temper::engine
