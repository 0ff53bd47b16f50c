/* Allocates under a limit, then parks the block and wakes it. */

#include <stdio.h>
#include <stdlib.h>
#include <vramp/vramp.h>

static void check(vramp_status status) {
  if (status == VRAMP_OK) return;
  fprintf(stderr, "%s\n", vramp_last_error());
  exit(1);
}

static void report(vramp_device* device, const char* when) {
  vramp_statistics statistics;
  check(vramp_get_statistics(device, &statistics));
  printf("%s: %zu MiB\n", when, statistics.reserved >> 20U);
}

int main(void) {
  vramp_device* device = NULL;
  check(vramp_device_open("auto", &device));

  vramp_manager_options options = VRAMP_DEFAULT_MANAGER_OPTIONS;
  options.hard_limit = (size_t)64 << 20U;
  const vramp_installation_request request = {.options = &options};
  check(vramp_install(device, &request, NULL));

  vramp_stream* stream = NULL;
  void* cache = NULL;
  check(vramp_stream_create(device, &stream));
  check(vramp_allocate(device, (size_t)16 << 20U, stream, "cache", &cache));
  check(vramp_park_tag(device, "cache", NULL));
  report(device, "parked");
  check(vramp_wake_tag(device, "cache"));
  report(device, "awake");

  check(vramp_deallocate(device, cache, stream));
  vramp_stream_destroy(stream);
  return 0;
}
