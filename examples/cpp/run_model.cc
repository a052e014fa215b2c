// Runs a fused model with ONNX Runtime's C++ API. One line is ours: RegisterCustomOpsLibrary.
// Usage: run_model LIBORTOPS MODEL, for the fused form of attention.onnxtxt
#include <array>
#include <cmath>
#include <iostream>
#include <vector>

#include "onnxruntime_cxx_api.h"

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "Usage: run_model LIBORTOPS MODEL\n";
    return 2;
  }
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(environment, arguments[2], options);

  // Queries of zeros weigh all keys alike, so each output is the mean of the values 0, 1, ..., 9.
  const std::array<int64_t, 4> shape = {1, 4, 10, 16};
  std::vector<float> zeros(shape[1] * shape[2] * shape[3]);
  std::vector<float> values(zeros.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i / shape[3] % shape[2]);

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto tensor = [&](std::vector<float>& data) {
    return Ort::Value::CreateTensor(memory, data.data(), data.size(), shape.data(), shape.size());
  };
  const std::array input_names = {"q", "k", "v"};
  const std::array inputs = {tensor(zeros), tensor(values), tensor(values)};
  const char* const output_name = "y";
  const auto outputs =
      session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(), &output_name, 1);

  const float first = outputs[0].GetTensorData<float>()[0];
  std::cout << "ONNX Runtime " << Ort::GetVersionString() << ": y[0] = " << first << ", expected 4.5\n";
  return std::abs(first - 4.5F) < 1e-5F ? 0 : 1;
} catch (const Ort::Exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
