#include "engine/core/error.h"

#include <algorithm>
#include <cerrno>
#include <initializer_list>
#include <system_error>

namespace temper::engine {
namespace {

bool HasErrno(const std::exception& error, std::initializer_list<int> numbers) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return system != nullptr && std::ranges::count(numbers, system->code().value()) > 0;
}

}  // namespace

Owner OwnerOf(const std::exception& error) {
  if (const auto* typed = dynamic_cast<const Error*>(&error)) return typed->owner();
  return HasErrno(error, {EIO, ESTALE, ENOSPC, EDQUOT, ETIMEDOUT, ENOTCONN, EAGAIN})
             ? Owner::kPassing
             : Owner::kUnknown;
}

bool ShowsDamage(const std::exception& error) {
  return dynamic_cast<const DamagedFile*>(&error) != nullptr ||
         HasErrno(error, {ENOENT, ENOTDIR, EISDIR});
}

}  // namespace temper::engine
