#ifndef TEMPER_TESTS_COMMON_FOLDER_H_
#define TEMPER_TESTS_COMMON_FOLDER_H_

#include "common/system.h"
#include "common/text.h"
#include "gtest/gtest.h"

namespace temper {

// Gives each test an empty folder of its own.
class FolderTest : public ::testing::Test {
 protected:
  FolderTest() { fs::create_directory(dir_); }
  ~FolderTest() override { fs::remove_all(dir_); }

  const fs::path dir_ = fs::canonical(::testing::TempDir()) / ("temper-" + RandomHex(6));
};

}  // namespace temper

#endif  // TEMPER_TESTS_COMMON_FOLDER_H_
