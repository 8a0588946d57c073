#include "tests/kernels/kernel_test.h"

namespace fp8serve::kernel_test {
namespace {

using EmbedTest = DeviceTest;
FP8SERVE_ON_ALL_DEVICES(EmbedTest);

constexpr int64_t kTableRows = 11;

// A table on the device, and what its entries mean.
struct KnownTable {
  Table table;
  Values values;
};

KnownTable MakeTable(Rig& rig, DType dtype, int64_t columns, Blocks blocks, uint64_t seed) {
  const StoredMatrix stored =
      Store(RandomBlocks(kTableRows, columns, blocks, seed, 0.5), columns, dtype, blocks);
  const HostMatrix& host = stored.host;
  return {{rig.Parameter(dtype, columns, stored.codes),
           IsFp8(dtype) ? rig.Put(host.scales) : nullptr, host.block_rows, host.block_columns},
          Round(stored.values, DType::kFp32)};
}

KnownTable ChooseTable(const RowCase& c, uint64_t seed) {
  constexpr Blocks kBlocks[] = {{0, 0}, {1, 0}, {4, 32}};
  const DType dtype = kStorageDTypes[c.choose.Below(std::size(kStorageDTypes))];
  return MakeTable(c.rig, dtype, c.columns, kBlocks[c.choose.Below(3)], seed);
}

TEST_P(EmbedTest, SumsTablesOfEveryDtype) {
  ForEachRowCase(device(), [](const RowCase& c) {
    if (!c.out.sink().values.present()) return;
    TokenList tokens = PackSequences({static_cast<int32_t>(c.rig.live_rows())});
    for (TokenInfo& token : tokens) {
      token.token_id = c.choose.Below(kTableRows);
      token.position = c.choose.Below(kTableRows);
      token.token_type = c.choose.Below(kTableRows);
    }
    tokens.back().token_id = kTableRows - 1;
    const bool given = c.choose.Below(4) == 0;
    const KnownTable words = given ? KnownTable{.values = c.RandomRows(1)} : ChooseTable(c, 1);
    const KnownTable positions = c.choose.Below(3) > 0 ? ChooseTable(c, 2) : KnownTable{};
    const KnownTable types = c.choose.Flip() ? ChooseTable(c, 3) : KnownTable{};
    const EmbedOp op = {.tokens = c.rig.Tokens(tokens),
                        .words = words.table,
                        .embeds = given ? c.rig.Input(c.dtype, c.columns, words.values) : Matrix{},
                        .multiplier = c.choose.Flip() ? 1.0F : 2.7F,
                        .positions = positions.table,
                        .types = types.table,
                        .sink = c.out.sink(),
                        .faults = kFaults};
    c.rig.Run({op});
    EXPECT_TRUE(c.out.Holds(ExpectEmbed(op, tokens, words.values, positions.values, types.values)))
        << "words: " << (given ? "given" : DTypeName(op.words.rows.dtype));
  });
}

TEST_P(EmbedTest, RoundsEachTermBeforeTheSum) {
  // In BF16 the word is 1 and the position -1, so only the type is left.
  Rig rig(device(), 1);
  const CheckedSink out(rig, 1, {.values = DType::kBf16});
  rig.Run({EmbedOp{.tokens = rig.Tokens({{.sequence_end = 1, .position = 1, .token_id = 2}}),
                   .words = {rig.Parameter(DType::kFp32, 1, {7, 8, 1.003})},
                   .positions = {rig.Parameter(DType::kFp32, 1, {9, -0.999})},
                   .types = {rig.Parameter(DType::kFp16, 1, {0x1p-7})},
                   .sink = out.sink(),
                   .faults = kFaults}});
  EXPECT_TRUE(out.Holds(Exactly({0x1p-7})));
}

}  // namespace
}  // namespace fp8serve::kernel_test
