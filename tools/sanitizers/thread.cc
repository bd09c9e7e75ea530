// Linked into the daemons under the thread sanitizer, which cannot see into the prebuilt Abseil.
// These definitions take the place of its mutex's, tell the sanitizer, and call the real ones.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);

// gRPC's own atomics are unseen too, so its calls of memcpy and free would all look like races.
extern "C" const char* __tsan_default_options() {  // NOLINT(bugprone-reserved-identifier)
  return "ignore_noninstrumented_modules=1 detect_deadlocks=0";
}

namespace {

// The next definition of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* Real() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// Around a call that may give the mutex up, and may take it. Such a call evaluates other threads'
// conditions, under a lock that the sanitizer does not know it to hold.
class Handover {
 public:
  Handover(absl::Mutex* gives, absl::Mutex* takes) : takes_(takes) {
    if (gives != nullptr) __tsan_release(gives);
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  }
  ~Handover() {
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    if (takes_ != nullptr) __tsan_acquire(takes_);
  }

 private:
  absl::Mutex* takes_;
};

using Timeout = absl::synchronization_internal::KernelTimeout;

}  // namespace

void absl::Mutex::lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto real = Real<void(Mutex*)>();
  const Handover handover(nullptr, this);
  real(this);
}

void absl::Mutex::unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto real = Real<void(Mutex*)>();
  const Handover handover(this, nullptr);
  real(this);
}

void absl::ReleasableMutexLock::Release() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::exchange(mu_, nullptr)->unlock();
}

bool absl::Mutex::AwaitCommon(const Condition& condition, Timeout timeout) {
  static const auto real = Real<bool(Mutex*, const Condition&, Timeout)>();
  const Handover handover(this, this);
  return real(this, condition, timeout);
}

bool absl::Mutex::LockWhenCommon(const Condition& condition, Timeout timeout, bool write) {
  static const auto real = Real<bool(Mutex*, const Condition&, Timeout, bool)>();
  const Handover handover(nullptr, this);
  return real(this, condition, timeout, write);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, Timeout timeout) {
  static const auto real = Real<bool(CondVar*, Mutex*, Timeout)>();
  const Handover handover(mutex, mutex);
  return real(this, mutex, timeout);
}
