// Gemm and MatMul. The left operand is read in place or packed first; the right one is packed a
// block at a time, which stays in the cache while the rows pass by. A result does not depend on how
// the work is split.

#include <cstring>
#include <utility>

#include "multiplier.h"
#include "products.h"
#include "zero_rows.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip, kRowUnit = Multiplier::kRowUnit;
constexpr Index kMostWords = 256, kMostRows = 8 * kRowUnit, kMostColumns = 192;  // of a block
constexpr Index kTasksPerThread = 2, kLeastWork = 1 << 18;  // the second in multiplications

constexpr Index kLeastToSpare = 1 << 22;
constexpr Index kDeepestDirect = 1024;  // longer sums are more accurate in blocks

// The size of the fewest equal parts of at most `most`, in whole units.
Index evenly(Index size, Index most, Index unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

struct Settings {
  bool flips_a, flips_b;
  bool rounds;  // both operands to bfloat16, whatever they are stored as
  Type result_type;
};

class Product : Settings {
 public:
  Product(const Settings& settings, Call& call)
      : Settings(settings), multiplier_(Multiplier::of(rounds)) {
    const Tensor &a = call.input(0), &b = call.input(1);
    require(a.shape.size() >= 2 && b.shape.size() >= 2, "both operands must be matrices");
    rows_ = a.shape.end()[flips_a - 2], depth_ = a.shape.end()[!flips_a - 2];
    columns_ = b.shape.end()[!flips_b - 2];
    Shape shape = a.shape.size() < b.shape.size() ? b.shape : a.shape;
    shape.end()[-2] = rows_, shape.back() = columns_;
    batch_ = product(shape, 0, shape.size() - 2);
    a_step_ = a.shape.size() > 2 ? rows_ * depth_ : 0;
    b_step_ = b.shape.size() > 2 ? depth_ * columns_ : 0;
    a_ = Matrix::of(a, rows_ * depth_ * (a_step_ ? batch_ : 1), a.shape.back());
    b_ = Matrix::of(b, depth_ * columns_ * (b_step_ ? batch_ : 1), b.shape.back());
    if (flips_a) a_ = a_.transposed();
    if (flips_b) b_ = b_.transposed();
    if (call.input_count() > 2) bias_ = Matrix::of(call.input(2), columns_, 0);
    result_ = {call.output<void>(0, shape), result_type, columns_, 1};
    for (const Matrix& x : {a_, b_, result_, bias_.data ? bias_ : a_})
      require(rounds || x.type == Type::kFloat, "only a product that rounds takes bfloat16");
    if (!b_step_ && !flips_a) rows_ *= std::exchange(batch_, 1);
  }

  void run(Call& call) {
    const Index work = batch_ * rows_ * columns_ * depth_;
    if (work <= kLeastWork && depth_ <= kDeepestDirect && !rounds) return directly();
    if (work >= kLeastToSpare && batch_ == 1 && std::min({rows_, depth_, columns_}) > 1)
      spare_zeros(call);
    const Index threads = std::clamp<Index>(work / kLeastWork, 1, call.threads());
    const Index tasks = threads > 1 ? threads * kTasksPerThread : 1;
    // Tiles come in thirds. Rows that are whole pages apart would collide in the cache.
    is_in_place_ = !rounds && !flips_a && !a_.picks && depth_ % kLanes == 0 && depth_ % 1024 &&
                   rows_ % (multiplier_.tile_rows / 3) == 0;
    const Index most_depth = kMostWords / kLanes * multiplier_.chunk_depth;
    block_depth_ = evenly(std::max<Index>(depth_, 1), most_depth, multiplier_.chunk_depth);
    const Index shares = ceil_div(tasks, batch_ * ceil_div(columns_, kStrip));
    block_rows_ =
        evenly(rows_, std::min(kMostRows, ceil_div(rows_, shares)), multiplier_.tile_rows);
    const Index bands = batch_ * ceil_div(rows_, block_rows_);
    bands >= tasks ? band_by_band(call, bands, threads) : together(call, bands, tasks);
    if (result_.picks) repeat_last_row(call);
  }

 private:
  // Some rows of one product of the batch.
  struct Band {
    Index item, first, rows;
  };

  void spare_zeros(Call& call) {
    if (!flips_a) spared_ = {call, a_, rows_, depth_};
    if (flips_a && !flips_b) spared_ = {call, a_.transposed(), depth_, rows_, b_, columns_};
    if (spared_.others.empty()) return;
    a_.picks = (flips_a ? b_ : result_).picks = spared_.others.data();
    (flips_a ? depth_ : rows_) = spared_.others.size();
  }

  void repeat_last_row(Call& call) const {
    Matrix all = result_;
    all.picks = nullptr;
    call.in_ranges(spared_.zeros.size(), columns_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        std::memcpy(all.from(spared_.zeros[i], 0).data, all.from(spared_.others.back(), 0).data,
                    columns_ * all.width());
      }
    });
  }

  // Packing the left operand would be most of a small product's time.
  void directly() const {
    const Scratch memory(Packed::size(depth_, columns_));
    for (Index i = 0; i < batch_; ++i) {
      const Packed b(memory.data(), b_.after(i * b_step_).floats(), depth_, columns_);
      tilegrad::multiply(a_.after(i * a_step_).floats(), b, rows_, columns_, depth_,
                         static_cast<float*>(result_.from(i * rows_, 0).data), columns_,
                         bias_.floats());
    }
  }

  Band band(Index number) const {
    const Index each = ceil_div(rows_, block_rows_), first = number % each * block_rows_;
    return {number / each, first, std::min(block_rows_, rows_ - first)};
  }

  void band_by_band(Call& call, Index bands, Index threads) const {
    const Index length = ceil_div(bands, threads > 1 ? 8 * kTasksPerThread * threads : 1);
    call.parallel(ceil_div(bands, length), [&](Index task) {
      const Scratch left(packed_size());
      for (Index i = task * length; i < std::min(bands, (task + 1) * length); ++i) {
        for (Index k = 0; k < depth_; k += block_depth_)
          pack(band(i), 0, block_rows_, k, left.data());
        for (Index column = 0; column < columns_; column += kMostColumns)
          multiply(band(i), left.data(), column, std::min(columns_, column + kMostColumns));
      }
    });
  }

  // With few bands, the threads share them packed.
  void together(Call& call, Index bands, Index tasks) const {
    const Index size = packed_size();
    const Scratch left(bands * size);
    const Index parts = ceil_div(block_rows_, kRowUnit), layers = ceil_div(depth_, block_depth_);
    call.parallel(is_in_place_ ? 0 : bands * layers * parts, [&](Index task) {
      const Index i = task / (layers * parts), k = task / parts % layers * block_depth_;
      pack(band(i), task % parts * kRowUnit, kRowUnit, k, left.data() + i * size);
    });
    const Index strips = ceil_div(columns_, kStrip);
    const Index wanted = round_up(bands * ceil_div(columns_, kMostColumns), tasks);
    const Index blocks = std::min(strips, ceil_div(wanted, bands));
    call.parallel(bands * blocks, [&](Index task) {
      const Index i = task / blocks, block = task % blocks;
      multiply(band(i), left.data() + i * size, block * strips / blocks * kStrip,
               std::min(columns_, (block + 1) * strips / blocks * kStrip));
    });
  }

  Index packed_size() const {
    return is_in_place_ ? 0 : multiplier_.left_size(block_rows_, depth_);
  }

  Index depth_from(Index k) const { return std::min(block_depth_, depth_ - k); }

  Index offset(Index row, Index k) const {
    return multiplier_.left_size(block_rows_, k) + multiplier_.left_size(row, depth_from(k));
  }

  void pack(Band band, Index row, Index count, Index k, float* left) const {
    if (row >= band.rows || is_in_place_) return;
    multiplier_.pack_left(a_.after(band.item * a_step_).from(band.first + row, k),
                          std::min(count, band.rows - row), depth_from(k), left + offset(row, k));
  }

  // `end` is a multiple of a strip, or the last column.
  void multiply(Band band, const float* left, Index begin, Index end) const {
    const Multiplier::Turn turn(multiplier_);
    const Index height = multiplier_.tile_rows, tiles = ceil_div(band.rows, height);
    const bool is_deep = depth_ > block_depth_;  // then each tile keeps its sums between blocks
    const Scratch right(multiplier_.right_size(block_depth_, end - begin));
    const Scratch sums(height * (is_deep ? tiles * round_up(end - begin, kStrip) : kStrip));
    const Matrix b = b_.after(band.item * b_step_);
    const Matrix result = result_.from(band.item * rows_ + band.first, 0);
    for (Index k = 0; k == 0 || k < depth_; k += block_depth_) {
      const Index depth = depth_from(k), chunks = multiplier_.chunks(depth);
      const bool is_last = k + depth == depth_;
      float* tile = sums.data();
      if (depth) multiplier_.pack_right(b.from(k, begin), depth, end - begin, right.data());
      const Index next_k = is_last ? 0 : k + depth, next = is_last ? end : begin;
      Lookahead ahead;
      if (next < columns_ && depth) {
        ahead = {b.from(next_k, next).unpicked(), depth_from(next_k),
                 std::min(end - begin, columns_ - next),
                 tiles * chunks * ceil_div(end - begin, kStrip)};
      }
      const Index step = is_in_place_ ? depth_ : 0;
      const float* at = step ? a_.after(band.item * a_step_).from(band.first, k).floats().data
                             : left + offset(0, k);
      for (Index row = 0; row < band.rows;
           row += height, at += height * (step ? step : chunks * kLanes)) {
        const Index rows = std::min(height, band.rows - row);
        for (Index column = begin; column < end; column += kStrip) {
          const float* strip = right.data() + (column - begin) * chunks * kLanes;
          if (step && row + 2 * height <= band.rows) {  // a share of the next tile's rows
            const Index strips = ceil_div(end - begin, kStrip), i = (column - begin) / kStrip;
            for (Index r = i * height / strips; r < (i + 1) * height / strips; ++r) {
              for (Index c = 0; c < depth; c += kLine / sizeof(float))
                __builtin_prefetch(at + (height + r) * step + c, 0, 2);
            }
          }
          if (is_last) prefetch(result.from(row, column).unpicked(), rows);
          multiplier_.multiply_tile(at, step, strip, rows, chunks, tile, kStrip, k > 0, ahead);
          if (is_last) finish(tile, rows, column, result.from(row, column));
          if (is_deep) tile += height * kStrip;
        }
      }
    }
  }

  static void prefetch(Matrix result, Index rows) {
    const char* row = static_cast<char*>(result.data);
    for (; rows > 0; --rows, row += result.row_step * result.width()) {
      __builtin_prefetch(row, 1, 2);
      __builtin_prefetch(row + kStrip * result.width() - 1, 1, 2);
    }
  }

  void finish(const float* sums, Index rows, Index column, Matrix result) const {
    const Index width = std::min(kStrip, columns_ - column),
                rest = std::max<Index>(width - kLanes, 0);
    Floats bias[2] = {};
    if (bias_.data) {
      bias_.from(0, column).typed(
          [&](auto* x) { bias[0] = load(x, width), bias[1] = load(x + width - rest, rest); });
    }
    for (Index row = 0, run; row < rows; row += run) {  // of rows that are neighbours
      const Index* picks = result.from(row, 0).picks;
      for (run = picks ? 1 : rows; row + run < rows && picks[run] == picks[0] + run;) ++run;
      multiplier_.store_tile(sums + row * kStrip, bias[0], bias[1], run, width,
                             result.from(row, 0).unpicked());
    }
  }

  const Multiplier& multiplier_;
  Matrix a_, b_, bias_{}, result_;
  ZeroRows spared_;
  bool is_in_place_;  // whether the left operand is read as it lies
  Index batch_, rows_, columns_, depth_, a_step_, b_step_, block_rows_, block_depth_;
};

Kernel make(const Attributes& attributes) {
  const Settings settings{attributes.integer("transA") != 0, attributes.integer("transB") != 0,
                          attributes.integer("rounds") != 0,
                          attributes.integer("narrow") ? Type::kBFloat16 : Type::kFloat};
  return [=](Call& call) { Product(settings, call).run(call); };
}

const Operator kOperator{"Product", make};

}  // namespace
}  // namespace tilegrad
