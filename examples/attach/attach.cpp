// Makes a model resident, attaches to it, and prints where its tensors are.

#include <vramp/vramp.hpp>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: attach MODEL\n";
    return 2;
  }
  try {
    vramp::load(argv[1], "example", vramp::Device::open("auto"));
    const vramp::Bundle weights = vramp::attach("example");  // Any process can do this now.
    vramp::drop("example");  // The memory stays for as long as `weights` does.
    for (const vramp::Tensor& tensor : weights.tensors()) {
      std::cout << tensor.name() << ": " << to_string(tensor.dtype()) << ", " << tensor.bytes()
                << " bytes at " << tensor.data() << " on " << tensor.device().name() << '\n';
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
