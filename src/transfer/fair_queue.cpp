#include "transfer/fair_queue.hpp"

#include <algorithm>

namespace vramp::detail {

void FairQueue::push(std::deque<Task> tasks) {
  if (tasks.empty()) return;
  const bool single = tasks.size() == 1;
  const MutexLock lock(mutex_);
  const auto turn = std::find_if(turns_.begin(), turns_.end(), [&](const auto& queued) {
    return queued.front().job == tasks.front().job;
  });
  if (turn == turns_.end()) {
    turns_.push_back(std::move(tasks));
  } else {
    const auto earlier = [](const Task& left, const Task& right) {
      return left.position < right.position;
    };
    for (Task& task : tasks) {
      const auto place = std::upper_bound(turn->begin(), turn->end(), task, earlier);
      turn->insert(place, std::move(task));
    }
  }
  purge_locked();
  if (single) {
    filled_.notify_one();
  } else {
    filled_.notify_all();
  }
}

std::optional<Task> FairQueue::try_pop() {
  const MutexLock lock(mutex_);
  return take();
}

std::vector<Task> FairQueue::try_pop_run(const std::function<bool(const Task&)>& accept) {
  const MutexLock lock(mutex_);
  purge_locked();
  std::vector<Task> run;
  for (auto turn = turns_.begin(); turn != turns_.end(); ++turn) {
    for (; !turn->empty() && accept(turn->front()); turn->pop_front()) {
      run.push_back(std::move(turn->front()));
    }
    if (run.empty()) continue;
    end_turn(turn);
    break;
  }
  return run;
}

bool FairQueue::empty() {
  const MutexLock lock(mutex_);
  return turns_.empty();
}

std::optional<Task> FairQueue::pop() {
  MutexLock lock(mutex_);
  for (;;) {
    if (auto task = take(); task || closed_) return task;
    filled_.wait(lock);
  }
}

void FairQueue::purge() {
  const MutexLock lock(mutex_);
  purge_locked();
}

void FairQueue::close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  filled_.notify_all();
}

std::optional<Task> FairQueue::take() {
  purge_locked();
  if (turns_.empty()) return std::nullopt;
  Task task = std::move(turns_.front().front());
  turns_.front().pop_front();
  end_turn(turns_.begin());
  return task;
}

void FairQueue::end_turn(std::list<std::deque<Task>>::iterator turn) {
  if (turn->empty()) {
    turns_.erase(turn);
  } else {
    turns_.splice(turns_.end(), turns_, turn);
  }
}

void FairQueue::purge_locked() {
  turns_.remove_if([](const std::deque<Task>& turn) {
    Job& job = *turn.front().job;
    if (!job.failed()) return false;
    job.settle(turn.size());
    return true;
  });
}

}  // namespace vramp::detail
