#include "core/numeric.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace moiety {
namespace {

struct Format {
  DType dtype;
  std::uint16_t infinity;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);
};
constexpr Format kFormats[] = {{DType::kF16, 0x7C00, from_f16, to_f16}, {DType::kBF16, 0x7F80, from_bf16, to_bf16}};

TEST(Numeric, KnownHalves) {
  EXPECT_EQ(from_f16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_f16(0x0400), 0x1p-14F);
  EXPECT_EQ(from_f16(0xBC00), -1);
  EXPECT_EQ(from_f16(0x7BFF), 65504);
  EXPECT_EQ(from_bf16(0xC0A0), -5);
}

TEST(Numeric, EveryValueSurvivesAndEveryMidpointRoundsToEven) {
  for (const Format& format : kFormats) {
    for (std::uint16_t bits = 0; bits + 1 < format.infinity; ++bits) {
      const float low = format.widen(bits);
      const float middle = low + (format.widen(bits + 1) - low) / 2;
      ASSERT_EQ(format.narrow(low), bits);
      ASSERT_EQ(format.narrow(-low), bits | 0x8000);
      ASSERT_EQ(format.narrow(std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(format.narrow(middle), bits + bits % 2);
      ASSERT_EQ(format.narrow(std::nextafter(middle, INFINITY)), bits + 1);
    }
  }
}

TEST(Numeric, NanAndOverflow) {
  for (const Format& format : kFormats) {
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(NAN))));
    EXPECT_EQ(format.widen(format.narrow(-INFINITY)), -INFINITY);
    const float largest = format.widen(format.infinity - 1);
    const float overflow = largest + (largest - format.widen(format.infinity - 2)) / 2;
    const float just_under = std::nextafter(overflow, 0.0F);
    EXPECT_EQ(format.narrow(overflow), format.infinity);
    EXPECT_FALSE(is_finite_as(format.dtype, overflow));
    EXPECT_EQ(format.narrow(just_under), format.infinity - 1);
    EXPECT_TRUE(is_finite_as(format.dtype, just_under));
  }
}

}  // namespace
}  // namespace moiety
