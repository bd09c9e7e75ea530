#include "common/text.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "absl/log/absl_check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "utf8_validity.h"

namespace temper {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

bool IsContinuation(char byte) { return (byte & 0xc0) == 0x80; }

// Of one valid UTF-8 character.
uint32_t CodePoint(std::string_view character) {
  uint32_t code = character[0] & (0xff >> character.size());
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3f);
  return code;
}

}  // namespace

std::string FormatCount(int64_t count) {
  std::string text = absl::StrCat(count);
  for (int at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) text.insert(at, ",");
  return text;
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

std::string FormatSeconds(double seconds) {
  const auto whole = static_cast<int64_t>(std::clamp(seconds, 0.0, 1e12));
  if (whole < 60) return absl::StrFormat("%ds", whole);
  if (whole < 3600) return absl::StrFormat("%dm %02ds", whole / 60, whole % 60);
  if (whole < 86400) return absl::StrFormat("%dh %02dm", whole / 3600, whole / 60 % 60);
  return absl::StrFormat("%dd %02dh", whole / 86400, whole / 3600 % 24);
}

std::string Plural(int64_t count, std::string_view noun) {
  return absl::StrCat(FormatCount(count), " ", noun, count == 1 ? "" : "s");
}

std::string Nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string lower = absl::AsciiStrToLower(word.substr(0, 100));
  std::string nearest;
  size_t least = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    size_t distance = EditDistance(lower, candidate);
    // "warmup" for warmup_steps, "num_train_epochs" for epochs.
    if (std::min(lower.size(), candidate.size()) >= 4 &&
        (absl::StrContains(candidate, lower) || absl::StrContains(lower, candidate))) {
      distance = std::min<size_t>(distance, 2);
    }
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

std::string ToValidUtf8(std::string_view text) {
  std::string valid;
  while (true) {
    const size_t good = utf8_range::SpanStructurallyValid(text);
    valid.append(text.substr(0, good));
    if (good == text.size()) return valid;
    valid += '?';
    text.remove_prefix(good + 1);
  }
}

std::string Abbreviate(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return ToValidUtf8(text);
  constexpr std::string_view kMark = "...";
  size_t end = bytes - kMark.size();
  while (end > 0 && IsContinuation(text[end])) --end;
  return absl::StrCat(ToValidUtf8(text.substr(0, end)), kMark);
}

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const std::string_view character = text.substr(0, std::max(1, std::countl_one(lead)));
    const bool valid = utf8_range::IsStructurallyValid(character);
    if (!valid || (absl::ascii_iscntrl(lead) && lead != '\n' && lead != '\t')) {
      absl::StrAppendFormat(&printable, "\\x%02x", lead);
      text.remove_prefix(1);
      continue;
    }
    const uint32_t code = CodePoint(character);
    if ((code >= 0x80 && code <= 0x9f) || (code >= 0x202a && code <= 0x202e) ||
        (code >= 0x2066 && code <= 0x2069)) {
      absl::StrAppendFormat(&printable, "\\u%04x", code);
    } else {
      printable += character;
    }
    text.remove_prefix(character.size());
  }
  return printable;
}

bool IsPlainName(std::string_view name) {
  return !name.empty() && name.size() <= 64 && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(
             name, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-@", c); });
}

std::string RandomHex(int bytes) {
  std::string raw(bytes, '\0');
  ABSL_CHECK_EQ(getrandom(raw.data(), raw.size(), 0), bytes);
  return absl::BytesToHexString(raw);
}

}  // namespace temper
