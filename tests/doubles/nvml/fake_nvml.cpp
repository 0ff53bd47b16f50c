// A libnvidia-ml.so.1 that is a file of its own, as the real one is. Its functions are found in the
// fake driver, which it loads; see fake_processes.cpp.
