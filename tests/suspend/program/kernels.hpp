#pragma once

// churn(words, round): one block for each word, which becomes word * 6364136223846793005 + round.
// spin(nanoseconds).
// meet(own, others, round): stores the round in its own word, and waits until the other has it too.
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

.visible .entry meet(.param .u64 own, .param .u64 others, .param .u64 round) {
  .reg .pred behind;
  .reg .u64 address, wanted, seen;
  ld.param.u64 wanted, [round];
  ld.param.u64 address, [own];
  st.volatile.u64 [address], wanted;
  membar.sys;
  ld.param.u64 address, [others];
again:
  ld.volatile.u64 seen, [address];
  setp.lt.u64 behind, seen, wanted;
  @behind bra again;
  ret;
}
)";
