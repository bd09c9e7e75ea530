#ifndef TEMPER_SERVER_PAGING_H_
#define TEMPER_SERVER_PAGING_H_

#include <algorithm>

#include "common/status.h"

namespace temper {

// The size of a page of a list, for a request's `page_size`.
inline absl::StatusOr<int> PageSize(int asked) {
  if (asked < 0) return BadField("page_size", "must be 0 or more");
  return asked == 0 ? 50 : std::min(asked, 500);
}

}  // namespace temper

#endif  // TEMPER_SERVER_PAGING_H_
