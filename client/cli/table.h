#ifndef TEMPER_CLIENT_CLI_TABLE_H_
#define TEMPER_CLIENT_CLI_TABLE_H_

#include <string>
#include <vector>

#include "google/protobuf/timestamp.pb.h"

namespace temper {

// Lines of text in aligned columns, made Printable.
class Table {
 public:
  void Add(std::vector<std::string> cells);
  std::string Text() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::vector<size_t> widths_;
};

// In local time.
std::string When(const google::protobuf::Timestamp& time);
std::string Percent(double ratio);

}  // namespace temper

#endif  // TEMPER_CLIENT_CLI_TABLE_H_
