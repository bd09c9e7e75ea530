// Text for people to read, and identifiers.
#ifndef TEMPER_COMMON_TEXT_H_
#define TEMPER_COMMON_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace temper {

std::string FormatCount(int64_t count);     // 1,234,567
std::string FormatBytes(int64_t bytes);     // 1.5 GiB
std::string FormatSeconds(double seconds);  // 1h 05m
std::string Plural(int64_t count, std::string_view noun);

// The candidate that `word` is most likely a mistyping of, or "" if none is close.
std::string Nearest(std::string_view word, const std::vector<std::string>& candidates);

// Replaces each byte that is no part of a UTF-8 character with "?": protobuf strings hold no other.
std::string ToValidUtf8(std::string_view text);

// Valid UTF-8 of at most `bytes` bytes, which ends in "..." if it was cut.
std::string Abbreviate(std::string_view text, size_t bytes);

// Spells out what could drive a terminal or reorder a line: control characters but newline and tab,
// bidirectional overrides, and bytes that are no UTF-8.
std::string Printable(std::string_view text);

// Whether a team, token or worker may be called this. Such names are safe in paths.
bool IsPlainName(std::string_view name);
inline constexpr std::string_view kPlainNameRule =
    "must be 1 to 64 letters, digits and . _ - @, starting with a letter or digit";

// From the kernel's random source.
std::string RandomHex(int bytes);

}  // namespace temper

#endif  // TEMPER_COMMON_TEXT_H_
