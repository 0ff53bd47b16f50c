#ifndef VRAMP_H
#define VRAMP_H

/* The memory manager and suspension for C. Each function is the C++ one of the same name, and keeps
 * its contract. All are thread-safe. */

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The values of vramp::Errc. */
typedef enum vramp_status {
  VRAMP_SYSTEM_ERROR = -1, /* errno says which. */
  VRAMP_OK,
  VRAMP_INVALID_ARGUMENT,
  VRAMP_NOT_FOUND,
  VRAMP_INVALID_FILE,
  VRAMP_FILE_CHANGED,
  VRAMP_OUT_OF_MEMORY,
  VRAMP_NO_DEVICE,
  VRAMP_DEVICE_FAILURE,
  VRAMP_KEEPER_FAILURE,
  VRAMP_TIMED_OUT,
  VRAMP_INTERRUPTED,
  VRAMP_FORKED,
  VRAMP_NOT_ALLOCATED,
  VRAMP_PARKED,
  VRAMP_REFUSED,
  VRAMP_ALREADY_EXISTS,
  VRAMP_WRONG_TYPE,
  VRAMP_TOO_LARGE,
  VRAMP_PEER_DIED,
  VRAMP_PEER_CLOSED,
  VRAMP_CANCELED
} vramp_status;

/* The message of this thread's last failure, valid until its next one. */
const char* vramp_last_error(void);

/* Gives each of this thread's later calls a deadline, where C++ takes one. Negative, as at the
 * start, means none. */
void vramp_set_timeout(int64_t milliseconds);

/* Lives as long as the process. */
typedef struct vramp_device vramp_device;
vramp_status vramp_device_open(const char* name, vramp_device** device);

/* Wherever a stream is taken, NULL means none. */
typedef struct vramp_stream vramp_stream;
vramp_status vramp_stream_create(vramp_device* device, vramp_stream** stream);

/* Names a CUstream that stays the caller's. NULL is CUDA's default stream. */
vramp_status vramp_stream_wrap(void* native_handle, vramp_stream** stream);
void* vramp_stream_native_handle(const vramp_stream* stream, bool never_captured);

/* Only for a stream from vramp_stream_create. */
vramp_status vramp_stream_synchronize(const vramp_stream* stream);
void vramp_stream_destroy(vramp_stream* stream);

/* `tag` and the folder `to` may be NULL. */
vramp_status vramp_allocate(vramp_device* device, size_t bytes, const vramp_stream* stream,
                            const char* tag, void** address);
vramp_status vramp_deallocate(vramp_device* device, void* address, const vramp_stream* stream);
vramp_status vramp_park_tag(vramp_device* device, const char* tag, const char* to);
vramp_status vramp_discard_tag(vramp_device* device, const char* tag);
vramp_status vramp_wake_tag(vramp_device* device, const char* tag);
vramp_status vramp_trim(vramp_device* device, size_t* released);

/* Its blocks go back by vramp_deallocate. */
typedef struct vramp_reservation vramp_reservation;
vramp_status vramp_reserve(vramp_device* device, size_t bytes, const char* tag,
                           vramp_reservation** reservation);
vramp_status vramp_reservation_allocate(vramp_reservation* reservation, size_t bytes,
                                        void** address);
vramp_status vramp_reservation_remaining(const vramp_reservation* reservation, size_t* bytes);
void vramp_reservation_destroy(vramp_reservation* reservation);

typedef struct vramp_statistics {
  size_t live, peak, reserved, largest_free;
} vramp_statistics;

typedef struct vramp_tag_statistics {
  size_t live, peak, reserved;
  bool parked;
} vramp_tag_statistics;

vramp_status vramp_get_statistics(vramp_device* device, vramp_statistics* statistics);
vramp_status vramp_get_tag_statistics(vramp_device* device, const char* tag,
                                      vramp_tag_statistics* statistics);

/* In the order of the names. The arguments are valid during the call. */
vramp_status vramp_for_each_tag(vramp_device* device,
                                void (*visit)(const char* tag,
                                              const vramp_tag_statistics* statistics, void* user),
                                void* user);

#define VRAMP_UNLIMITED SIZE_MAX

typedef enum vramp_base { VRAMP_OWN_POOL, VRAMP_DRIVER_POOL } vramp_base;

/* A bound that does not belong to the base must be VRAMP_UNLIMITED. */
typedef struct vramp_manager_options {
  size_t hard_limit;
  vramp_base base;
  size_t initial;
  size_t maximum;
  size_t release_threshold;
} vramp_manager_options;

#define VRAMP_DEFAULT_MANAGER_OPTIONS \
  {VRAMP_UNLIMITED, VRAMP_OWN_POOL, 0, VRAMP_UNLIMITED, VRAMP_UNLIMITED}

typedef struct vramp_installation_identity {
  uint8_t owner[16];
  uint64_t callback_version;
  uint8_t partition[16];
} vramp_installation_identity;

typedef enum vramp_limit {
  VRAMP_LIMIT_DEVICE,
  VRAMP_LIMIT_HARD_LIMIT,
  VRAMP_LIMIT_POOL_MAXIMUM
} vramp_limit;

typedef struct vramp_allocation_failure {
  vramp_device* device;
  size_t bytes, live, reserved;
  vramp_limit limit;
  int retries;
} vramp_allocation_failure;

/* Positive asks for a retry. Negative says that the callback itself failed, as throwing does in
 * C++. Two callbacks are the same if the function and `user` are. */
typedef int (*vramp_failure_callback)(const vramp_allocation_failure* failure, void* user);

typedef enum vramp_installation_status {
  VRAMP_UNINSTALLED,
  VRAMP_INCOMPLETE,
  VRAMP_UNIDENTIFIED,
  VRAMP_CALLBACK_PANICKED,
  VRAMP_OWNED
} vramp_installation_status;

typedef enum vramp_installation_retry {
  VRAMP_INSTALLABLE,
  VRAMP_RETRYABLE,
  VRAMP_REUSABLE,
  VRAMP_PERMANENTLY_UNUSABLE
} vramp_installation_retry;

typedef enum vramp_installation_cause {
  VRAMP_CAUSE_NONE,
  VRAMP_CAUSE_CURRENT_RESOURCE_REPLACED,
  VRAMP_CAUSE_FAILURE_CALLBACK_PANICKED,
  VRAMP_CAUSE_FAILURE_CALLBACK_MISSING,
  VRAMP_CAUSE_IDENTITY_MISSING,
  VRAMP_CAUSE_CURRENT_RESOURCE_INSTALL_FAILED,
  VRAMP_CAUSE_OPTIONS_MISMATCH,
  VRAMP_CAUSE_IDENTITY_MISMATCH,
  VRAMP_CAUSE_CALLBACK_BINDING_MISMATCH
} vramp_installation_cause;

typedef struct vramp_installation_state {
  size_t device_ordinal;
  vramp_installation_status status;
  vramp_installation_retry retry;
  vramp_installation_cause cause;
  vramp_manager_options effective_options; /* Meaningless while uninstalled. */
  bool has_identity;
  vramp_installation_identity identity;
  uint64_t installation_generation; /* 0 while uninstalled. */
  bool failure_callback_installed;
  bool current_resource_installed;
  bool failure_callback_panicked;
} vramp_installation_state;

/* Any pointer in it may be NULL. */
typedef struct vramp_installation_request {
  const vramp_manager_options* options;
  vramp_failure_callback on_failure;
  void* user;
  const vramp_installation_identity* identity;
} vramp_installation_request;

typedef struct vramp_installation {
  bool reused;
  vramp_installation_state state;
} vramp_installation;

/* `reply` may be NULL. With VRAMP_REFUSED, its state says why. */
vramp_status vramp_install(vramp_device* device, const vramp_installation_request* request,
                           vramp_installation* reply);
vramp_status vramp_get_installation_state(vramp_device* device, vramp_installation_state* state);

typedef enum vramp_handover {
  VRAMP_HANDOVER_GRANTED,
  VRAMP_HANDOVER_NOT_NOW,
  VRAMP_HANDOVER_NEVER
} vramp_handover;

/* A resource written in C. A stream that it is given is valid during the call. */
typedef struct vramp_resource_functions {
  vramp_status (*allocate)(void* user, size_t bytes, const vramp_stream* stream, void** address);
  vramp_status (*deallocate)(void* user, void* address, size_t bytes, const vramp_stream* stream);
  vramp_handover (*hand_over)(void* user); /* NULL grants it. */
  void (*destroy)(void* user);             /* After the last reference; may be NULL. */
} vramp_resource_functions;

/* One reference to a resource. Each that a function gives out needs vramp_resource_release. */
typedef struct vramp_resource vramp_resource;
vramp_status vramp_resource_create(const vramp_resource_functions* functions, void* user,
                                   vramp_resource** resource);
vramp_status vramp_resource_allocate(vramp_resource* resource, size_t bytes,
                                     const vramp_stream* stream, void** address);
vramp_status vramp_resource_deallocate(vramp_resource* resource, void* address, size_t bytes,
                                       const vramp_stream* stream);
void vramp_resource_release(vramp_resource* resource);

vramp_status vramp_current_resource(vramp_device* device, vramp_resource** resource);

/* A NULL `resource` means the manager. `previous` may be NULL. */
vramp_status vramp_set_current_resource(vramp_device* device, vramp_resource* resource,
                                        vramp_resource** previous);

/* CUprocessState. Other values can occur. */
typedef uint32_t vramp_process_state;
enum {
  VRAMP_PROCESS_RUNNING = 0,
  VRAMP_PROCESS_LOCKED = 1,
  VRAMP_PROCESS_CHECKPOINTED = 2,
  VRAMP_PROCESS_FAILED = 3,
  VRAMP_PROCESS_CHECKPOINTING = 4,
  VRAMP_PROCESS_RESTORING = 5,
  VRAMP_PROCESS_PARKED = 1 << 16 /* vramp's own, which the check below rejects. */
};

/* 20 bytes hold any name. */
vramp_status vramp_process_state_name(vramp_process_state state, char* name, size_t size);
vramp_status vramp_check_process_state(vramp_process_state state);

/* vramp::SuspendOptions. All zero, or a null pointer to it, is the default. */
typedef struct vramp_suspend_options {
  const char* to;
  bool keep_context;
  bool keep_copy;

  /* Called, before a success is returned, with each remark for the user on what was slow or unsafe.
   */
  void (*on_note)(const char* note, void* user);
  void* user;
} vramp_suspend_options;

/* The process that `vramp run --name` started. */
vramp_status vramp_find_process(const char* name, int* pid);

/* On a process and its descendants. Here and below, a negative time means for ever. */
vramp_status vramp_get_process_state(int pid, vramp_process_state* state);
vramp_status vramp_suspend(int pid, int64_t timeout_ms, const vramp_suspend_options* options);
vramp_status vramp_resume(int pid, int64_t wait_ms);

typedef struct vramp_gpu_move {
  const char* from;
  const char* to;
} vramp_gpu_move;

/* vramp::Process: on one process, with no checks. */
vramp_status vramp_process_restore_thread_id(int pid, int* thread);
vramp_status vramp_process_lock(int pid, int64_t timeout_ms);
vramp_status vramp_process_checkpoint(int pid);
vramp_status vramp_process_restore(int pid, const vramp_gpu_move* moves, size_t count);
vramp_status vramp_process_unlock(int pid);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
