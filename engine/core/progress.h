#ifndef TEMPER_ENGINE_CORE_PROGRESS_H_
#define TEMPER_ENGINE_CORE_PROGRESS_H_

#include <atomic>
#include <cstdint>

namespace temper::engine {

// Grows whenever any thread of this process gets work done. The supervisor tells a slow rank from
// a stalled one by it.
inline std::atomic<int64_t> progress_count = 0;
inline void NoteProgress() { progress_count.fetch_add(1, std::memory_order_relaxed); }

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_CORE_PROGRESS_H_
