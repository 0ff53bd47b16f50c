#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "base/mutex.hpp"
#include "transfer/task.hpp"

namespace vramp::detail {

/// Hands out tasks from each job in turn, so that a small transfer never waits behind a large one.
/// Tasks of a job that has failed are settled instead. Thread-safe.
class FairQueue {
 public:
  /// `tasks` all belong to one job, and are in order. A job's tasks come out by position however
  /// they were pushed, which keeps the reads of a disk sequential.
  void push(std::deque<Task> tasks);

  std::optional<Task> try_pop();

  /// One turn: the next tasks of the first job whose next one `accept` takes, for as long as it
  /// does.
  std::vector<Task> try_pop_run(const std::function<bool(const Task&)>& accept);
  [[nodiscard]] bool empty();

  /// Waits for a task; returns nothing once closed.
  std::optional<Task> pop();

  /// Settles the tasks of failed jobs now, however busy the workers are.
  void purge();
  void close();

 private:
  std::optional<Task> take() REQUIRES(mutex_);
  void end_turn(std::list<std::deque<Task>>::iterator turn) REQUIRES(mutex_);
  void purge_locked() REQUIRES(mutex_);

  Mutex mutex_;
  std::condition_variable filled_;
  std::list<std::deque<Task>> turns_ GUARDED_BY(mutex_);  // One for each job, never empty.
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace vramp::detail
