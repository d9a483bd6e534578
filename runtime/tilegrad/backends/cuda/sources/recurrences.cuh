// An LSTM or a GRU, whose sequences take one block each. The constants kGates, kWidth and kReverse
// come before this. A thread belongs to one unit of one gate, and keeps some weights in registers.

constexpr int kThreads = kGates * kWidth, kSaved = 5;
constexpr int kRoom = kThreads <= 512 ? 80 : 24, kHeld = kWidth < kRoom ? kWidth : kRoom;
constexpr bool kIsLstm = kGates == 4;

template <int kApart>
struct Weights {
  DEVICE explicit Weights(const float* start) : first(start) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) held[k] = first[k * kApart];
  }

  DEVICE float times(const float* vector) const {
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < kHeld; ++k) sums[k % 4] = fmaf(held[k], vector[k], sums[k % 4]);
#pragma unroll 16
    for (int k = kHeld; k < kWidth; ++k) sums[0] = fmaf(first[k * kApart], vector[k], sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  const float* first;
  float held[kHeld];
};

DEVICE float sigmoid(float x) { return 1 / (1 + exp(-x)); }

// The weight is transposed. A GRU has no cells.
DEVICE void forward(Index time, const float* driven, const float* weight, const float* bias,
                    const float* first_hidden, const float* first_cell, float* outputs,
                    float* saved, float* last_hidden, float* last_cell) {
  __shared__ __align__(16) float hidden[kWidth], gates[kThreads];
  const int thread = threadIdx.x, gate = thread / kWidth;
  const Index own = Index(blockIdx.x) * kWidth + thread;
  const Weights<kThreads> weights(weight + thread);
  const float offset = bias[thread];
  float cell = kIsLstm && !gate ? first_cell[own] : 0;
  if (!gate) hidden[thread] = first_hidden[own];
  __syncthreads();
  for (Index turn = 0; turn < time; ++turn) {
    const Index row = (kReverse ? time - 1 - turn : turn) * Index(gridDim.x) + blockIdx.x;
    const float* given = driven + row * kThreads + thread;
    const float ours = *given, candidate = !kIsLstm && !gate ? given[2 * kWidth] : 0;
    const float theirs = weights.times(hidden) + offset;
    float* kept = saved + row * kSaved * kWidth + thread;
    gates[thread] = *kept = gate != 2 ? sigmoid(ours + theirs)
                            : kIsLstm ? tanh(ours + theirs)
                                      : theirs;
    __syncthreads();
    if (!gate) {
      const float a = gates[thread], b = gates[kWidth + thread], c = gates[2 * kWidth + thread];
      kept[4 * kWidth] = kIsLstm ? cell : hidden[thread];
      if (kIsLstm) {
        cell = b * cell + a * c;
        hidden[thread] = gates[(kGates - 1) * kWidth + thread] * tanh(cell);
      } else {
        const float fresh = kept[3 * kWidth] = tanh(candidate + a * c);
        hidden[thread] = fresh + b * (hidden[thread] - fresh);
      }
      outputs[row * kWidth + thread] = hidden[thread];
    }
    __syncthreads();
  }
  if (!gate) last_hidden[own] = hidden[thread];
  if (!gate && kIsLstm) last_cell[own] = cell;
}

// In an LSTM, the state's share of the gates has the same gradient as the inputs'.
DEVICE void backward(Index time, const float* saved, const float* weight, const float* of_outputs,
                     const float* of_last_hidden, const float* of_last_cell, float* of_driven,
                     float* of_fed_back, float* of_first_hidden, float* of_first_cell) {
  __shared__ __align__(16) float gates[kThreads], shares[kThreads];
  const int thread = threadIdx.x, gate = thread / kWidth;
  const Index own = Index(blockIdx.x) * kWidth + thread;
  const Weights<kWidth> weights(weight + gate * kWidth * kWidth + thread % kWidth);
  float of_hidden = !gate ? of_last_hidden[own] : 0;
  float of_cell = kIsLstm && !gate ? of_last_cell[own] : 0;
  for (Index turn = 0; turn < time; ++turn) {
    const Index row = (kReverse ? turn : time - 1 - turn) * Index(gridDim.x) + blockIdx.x;
    if (!gate) {
      const float* kept = saved + row * kSaved * kWidth + thread;
      const float a = kept[0], b = kept[kWidth], c = kept[2 * kWidth], d = kept[3 * kWidth];
      const float old = kept[4 * kWidth], g = of_hidden + of_outputs[row * kWidth + thread];
      if (kIsLstm) {
        const float squashed = tanh(b * old + a * c);
        of_cell += g * d * (1 - squashed * squashed);
        gates[thread] = of_cell * c * a * (1 - a);
        gates[kWidth + thread] = of_cell * old * b * (1 - b);
        gates[2 * kWidth + thread] = of_cell * a * (1 - c * c);
        gates[(kGates - 1) * kWidth + thread] = g * squashed * d * (1 - d);
        of_cell *= b, of_hidden = 0;
      } else {
        const float of_candidate = g * (1 - b) * (1 - d * d);
        gates[thread] = of_candidate * c * a * (1 - a);
        gates[kWidth + thread] = g * (old - d) * b * (1 - b);
        gates[2 * kWidth + thread] = of_candidate * a;
        of_driven[row * kThreads + 2 * kWidth + thread] = of_candidate;
        of_hidden = g * b;
      }
    }
    __syncthreads();
    if (kIsLstm || gate != 2) of_driven[row * kThreads + thread] = gates[thread];
    if (!kIsLstm) of_fed_back[row * kThreads + thread] = gates[thread];
    shares[thread] = weights.times(gates + gate * kWidth);
    __syncthreads();
    for (int k = 0; k < kGates && !gate; ++k) of_hidden += shares[k * kWidth + thread];
  }
  if (!gate) of_first_hidden[own] = of_hidden;
  if (!gate && kIsLstm) of_first_cell[own] = of_cell;
}
