#pragma once

// churn(words, round): one block for each word, which becomes word * 6364136223846793005 + round.
// spin(nanoseconds).
inline constexpr const char* kTestKernels = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry churn(.param .u64 words, .param .u64 round) {
  .reg .u32 block;
  .reg .u64 address, offset, word, added;
  ld.param.u64 address, [words];
  ld.param.u64 added, [round];
  mov.u32 block, %ctaid.x;
  mul.wide.u32 offset, block, 8;
  add.u64 address, address, offset;
  ld.u64 word, [address];
  mad.lo.u64 word, word, 6364136223846793005, added;
  st.u64 [address], word;
  ret;
}

.visible .entry spin(.param .u64 nanoseconds) {
  .reg .pred early;
  .reg .u64 now, end;
  ld.param.u64 end, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
}
)";
