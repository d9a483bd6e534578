#pragma once

// For what Python or onnxruntime looks up by name. All else in the libraries is hidden.
#define EXPORTED extern "C" __attribute__((visibility("default")))
