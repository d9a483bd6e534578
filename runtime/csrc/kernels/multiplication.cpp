// A block of the right operand stays in the cache while the tiles of the left one pass by. Both are
// read in place, or packed when they are first needed. Each task packs its own operands, which is
// quicker than fetching them from another core's cache. Cores differ in speed, so a task claims its
// piece a stretch at a time, and one that is done claims others'.

#include "multiplication.h"

#include <atomic>
#include <deque>
#include <optional>

#include "functions.h"
#include "multiplier.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip, kRowUnit = Multiplier::kRowUnit;
constexpr Index kMostWords = 256, kMostRows = 8 * kRowUnit, kMostColumns = 192;  // of a block
constexpr Index kMostPlainWords = kLanes == 16 ? 768 : 256;  // AVX-512 comes with a larger cache
constexpr Index kGathered = 128;       // rows of a strip, which then fit the first cache
constexpr Index kLeastWork = 1 << 18;  // multiplications, for a thread
constexpr Index kLeastSlice = 384, kMostSlices = 32;
constexpr Index kMostKept = 200'000;  // words of an operand, where there is a choice
constexpr Index kPackingCost = 48;    // of an element, in multiplications

// The size of the fewest equal parts of at most `most`, in whole units.
Index evenly(Index size, Index most, Index unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

class Blocks : Multiplication {
 public:
  // It shares the threads with its `siblings`, itself among them.
  Blocks(const Multiplication& whole, const Multiplier& multiplier, Index threads, Index siblings)
      : Multiplication(whole), m_(multiplier) {
    const Index items = batch * siblings;
    threads = std::clamp<Index>(items * rows * columns * depth / kLeastWork, 1, threads);
    // Tiles come in thirds, and strips in halves.
    left_in_place_ = lies_well(a, a.matrix.column_step == 1) && rows % (m_.tile_rows / 3) == 0;
    right_in_place_ = lies_well(b, false) && b.matrix.column_step == 1 && columns % kLanes == 0;
    const Index most_words = &m_ == &Multiplier::plain() ? kMostPlainWords : kMostWords;
    const Index most_depth = most_words / kLanes * m_.chunk_depth;
    block_depth_ = evenly(std::max<Index>(depth, 1), most_depth, m_.chunk_depth);
    share_out(items < 4 * threads ? threads / std::gcd(items, threads) : 1);
    pieces_ = batch * ceil_div(rows, block_rows_) * ceil_div(columns, width_);
    per_task_ = ceil_div(pieces_, threads > 1 ? 16 * threads : 1);
    const bool are_few = threads > 1 && pieces_ * siblings < 8 * threads;
    const bool is_flat = block_rows_ < width_ && m_.left_size(block_rows_, depth) <= kMostKept;
    by_rows_ = width_ == block_columns_ && !(are_few && is_flat);
    tapers_ = are_few && (!by_rows_ || m_.right_size(depth, width_) <= kMostKept);
    claimed_ = std::vector<std::atomic<Index>>(pieces_);
  }

  Index tasks() const { return ceil_div(pieces_, per_task_); }

  // Then joins in with the slower threads, if it `may_help`.
  template <typename Test>
  void run(Index task, const Test& may_help) {
    std::optional<Room> room;
    for (Index i = task * per_task_; i < std::min(pieces_, (task + 1) * per_task_); ++i)
      work_on(i, room);
    for (Index i = 0; tapers_ && i < pieces_ && may_help(); ++i) work_on(i, room);
  }

  void help() {
    if (tapers_) run(tasks(), [] { return true; });
  }

  std::atomic<bool> is_finite = true;  // known only of the sums of a multiplier that splits

 private:
  // Some rows of one product of the batch.
  struct Band {
    Index item, first, rows;
  };

  // An operand's packed blocks. If they are needed only once, they all have one place.
  struct Side {
    float* words;
    bool is_packed, is_kept;
  };

  // A task's packed operands. The one that all the stretches of a piece share may serve the next.
  struct Room {
    explicit Room(const Blocks& x)
        : keeps_left(!x.by_rows_),
          keeps_right(x.by_rows_ && x.tapers_),
          left(x.left_in_place_ ? 0
               : keeps_left     ? x.m_.left_size(x.block_rows_, x.depth)
                                : x.m_.left_size(x.tiles_at_once(), x.block_depth_)),
          right(x.right_in_place_
                    ? 0
                    : x.m_.right_size(keeps_right ? x.depth : x.block_depth_, x.block_columns_)) {}

    const bool keeps_left, keeps_right;
    const Scratch left, right;
    std::pair<Index, Index> kept = {-1, 0};  // its item, and its first row or column
  };

  // Rows that are whole pages apart would collide in the cache. To be read across them, a line of
  // it must not be more than a vector.
  bool lies_well(const Operand& x, bool is_read_along) const {
    return &m_ == &Multiplier::plain() && x.is_plain() && !x.matrix.picks &&
           std::max(x.matrix.row_step, x.matrix.column_step) % 1024 &&
           (is_read_along || sizeof(Floats) == kLine);
  }

  // The next of a piece's `length` rows or columns. Stretches taper, so that helpers end together.
  std::pair<Index, Index> claim(Index piece, Index length) {
    const Index unit = !by_rows_ ? kStrip : left_in_place_ ? m_.tile_rows : tiles_at_once();
    const Index least = left_in_place_ ? unit : round_up(4 * m_.tile_rows, unit);
    for (Index first = claimed_[piece], size; first < length;) {
      const Index rest = length - first;
      size = tapers_ && rest >= 2 * least ? round_up(rest / 2, unit) : rest;
      size = std::min(size, by_rows_ ? block_rows_ : block_columns_);
      if (claimed_[piece].compare_exchange_weak(first, first + size)) return {first, size};
    }
    return {length, 0};
  }

  void work_on(Index piece, std::optional<Room>& own) {
    const Index across = ceil_div(columns, width_);
    const Band whole = band(piece / across);
    const Index begin = piece % across * width_, end = std::min(columns, begin + width_);
    const Index length = by_rows_ ? whole.rows : end - begin;
    if (claimed_[piece] == length) return;
    Room& room = own ? *own : own.emplace(*this);
    const std::pair shared{whole.item, by_rows_ ? begin : whole.first};
    for (;; room.kept = shared) {
      const auto [first, size] = claim(piece, length);
      if (!size) return;
      const Side left{room.left.data(), room.kept == shared && room.keeps_left, room.keeps_left},
          right{room.right.data(), room.kept == shared && room.keeps_right, room.keeps_right};
      by_rows_ ? multiply({whole.item, whole.first + first, size}, left, right, begin, end)
               : multiply(whole, left, right, begin + first, begin + first + size);
    }
  }

  Band band(Index number) const {
    const Index each = ceil_div(rows, block_rows_), first = number % each * block_rows_;
    return {number / each, first, std::min(block_rows_, rows - first)};
  }

  // Cuts each product so that this many threads finish soonest. Rows are favoured, for neighbouring
  // kernels share out rows too.
  void share_out(Index threads) {
    const Index strips = ceil_div(columns, kStrip), tiles = ceil_div(rows, m_.tile_rows);
    const bool is_tall = rows >= 128 * threads && 2 * rows > columns;
    const Index most = is_tall ? 1 : std::min(threads, strips);
    for (Index across = 1, best = INT64_MAX; across <= most; ++across) {
      const Index down = round_up(ceil_div(rows, kMostRows), ceil_div(threads, across));
      const Index height = ceil_div(tiles, down) * m_.tile_rows,
                  width = ceil_div(strips, across) * kStrip;
      const Index turns = ceil_div(ceil_div(rows, height) * ceil_div(columns, width), threads);
      const Index cost = turns * (height * width + kPackingCost * (height + width));
      if (cost < best) best = cost, block_rows_ = height, width_ = width;
    }
    block_columns_ = evenly(width_, kMostColumns, kStrip);
  }

  Index depth_from(Index k) const { return std::min(block_depth_, depth - k); }
  Index tiles_at_once() const { return std::lcm<Index>(m_.tile_rows, kLanes); }  // in rows

  Index offset(Index row, Index k) const {
    return m_.left_size(block_rows_, k) + m_.left_size(row, depth_from(k));
  }

  void pack_left(Band band, Index row, Index k, float* to) const {
    const Index height = std::min(tiles_at_once(), band.rows - row), length = depth_from(k);
    if (!length) return;
    const Scratch room(a.room(height, length));
    m_.pack_left(a.item(band.item).block(band.first + row, k, height, length, room.data()), height,
                 length, to);
  }

  void pack_right(const Operand& own, Index k, Index begin, Index end, float* to) const {
    const Index length = depth_from(k);
    if (own.is_plain() && length)
      return m_.pack_right(own.matrix.from(k, begin), length, end - begin, to);
    const Scratch room(own.room(kGathered, kStrip));
    for (Index first = 0; first < length; first += kGathered) {
      for (Index column = begin; column < end; column += kStrip) {
        const Index height = std::min(kGathered, length - first),
                    width = std::min(kStrip, end - column);
        m_.pack_right(own.block(k + first, column, height, width, room.data()), height, width,
                      to + m_.right_size(length, column - begin) + m_.right_size(first, kStrip));
      }
    }
  }

  // Packs it, if need be.
  TileRow::Strips<const float> right_block(const Operand& own, Side right, Index k, Index begin,
                                           Index end) const {
    if (right_in_place_)
      return {own.matrix.floats().from(k, begin).data, own.matrix.row_step, kStrip};
    float* block = right.words + (right.is_kept ? m_.right_size(k, end - begin) : 0);
    if (!right.is_packed) pack_right(own, k, begin, end, block);
    return {block, kStrip, kStrip * m_.words(depth_from(k))};
  }

  // The right operand's block that follows the one at `k`.
  Lookahead next_block(const Operand& own, Index k, Index begin, Index end, Index steps) const {
    const Index width = end - begin;
    if ((k += block_depth_) >= depth) k = 0, begin = end;
    if (begin >= columns || !depth) return {};
    return own.ahead(k, begin, depth_from(k), std::min(width, columns - begin), steps);
  }

  // The tiles that follow those at `row` and `k`.
  Lookahead next_tiles(Band band, Side left, Index row, Index k, Index steps) const {
    if ((row += tiles_at_once()) >= band.rows) row = 0, k += block_depth_;
    if (k >= depth) return {};
    // The processor foresees rows, if it has the time.
    if (left_in_place_ && a.matrix.column_step == 1 && block_columns_ > 2 * kStrip) return {};
    const Index count = std::min(tiles_at_once(), band.rows - row);
    if (left.is_packed && !left_in_place_) {
      const Matrix words{left.words + offset(row, k), Type::kFloat, 0, 1};
      return {words, 1, m_.left_size(count, depth_from(k)), steps};
    }
    return a.item(band.item).ahead(band.first + row, k, count, depth_from(k), steps);
  }

  // `end` is a multiple of a strip, or the last column.
  void multiply(Band band, Side left, Side right, Index begin, Index end) {
    const Multiplier::Turn turn(m_);
    const Index height = m_.tile_rows, tiles = ceil_div(band.rows, height), group = tiles_at_once();
    const Index strips = ceil_div(end - begin, kStrip);
    const bool is_deep = depth > block_depth_;  // then each tile keeps its sums between blocks
    const Scratch sums(height * kStrip * strips * (is_deep ? tiles : 1));
    const Operand own = b.item(band.item), to = result.item(band.item);
    const Matrix added = bias.item(band.item).matrix;
    const bool has_column = added.data && !added.column_step;
    const bool ends_at_once = to.is_plain() && !to.matrix.picks && !has_column && !m_.splits();
    float shifts[kMostColumns] = {};
    if (added.data && !has_column)
      added.from(0, begin).typed([&](auto* x) { convert(x, end - begin, shifts); });
    const Scratch term_left(m_.left_size(group, term.depth)),
        term_right(m_.right_size(term.depth, end - begin));
    if (term.depth)
      m_.pack_right(term.b.from(0, begin), term.depth, end - begin, term_right.data());
    for (Index k = 0; k == 0 || k < depth; k += block_depth_) {
      const Index length = depth_from(k), chunks = m_.chunks(length), words = m_.words(length);
      const Index steps = std::max<Index>(strips * chunks * m_.parts, 1);  // for a tile of rows
      const bool is_last = k + length == depth;
      const auto of_columns = right_block(own, right, k, begin, end);
      Lookaheads ahead;
      if (!right.is_packed) ahead.right = next_block(own, k, begin, end, tiles * steps);
      const Index term_words = k ? 0 : m_.words(term.depth);
      float *tile = sums.data(), *tiles_of_group = nullptr;
      for (Index row = 0, within = 0; row < band.rows; row += height) {
        if (within == 0) {
          if (!left_in_place_) tiles_of_group = left.words + (left.is_kept ? offset(row, k) : 0);
          if (!left.is_packed && !left_in_place_) pack_left(band, row, k, tiles_of_group);
          if (term_words) {
            m_.pack_left(term.a.from(band.first + row, 0), std::min(group, band.rows - row),
                         term.depth, term_left.data());
          }
          ahead.left = next_tiles(band, left, row, k, group / height * steps);
        }
        const Index count = std::min(height, band.rows - row);
        if (const Index rest = std::min(height, band.rows - row - height); is_last && rest > 0)
          ahead.result = to.ahead(band.first + row + height, begin, rest, end - begin, steps);
        const TileRow::Strips<float> own_sums{tile, kStrip, height * kStrip};
        if (term_words) {
          m_.multiply({TileRow::packed(term_left.data() + within * term_words),
                       {term_right.data(), kStrip, kStrip * term_words},
                       own_sums,
                       count,
                       end - begin,
                       term.depth,
                       false},
                      ahead);
        }
        const Strided of_rows = left_in_place_
                                    ? a.item(band.item).matrix.floats().from(band.first + row, k)
                                    : TileRow::packed(tiles_of_group + within * words);
        const Ending ending{to.matrix.from(band.first + row, begin), shifts};
        m_.multiply({of_rows, of_columns, own_sums, count, end - begin, length, k > 0 || term_words,
                     is_last && ends_at_once ? &ending : nullptr},
                    ahead);
        for (Index j = 0; is_last && !ends_at_once && begin + j < end; j += kStrip) {
          finish(tile + j * height, band.item, band.first + row, count, begin + j,
                 {ending.to.from(0, j), shifts + j});
        }
        if (is_deep) tile += strips * height * kStrip;
        if ((within += height) == group) within = 0;
      }
    }
  }

  void finish(float* sums, Index item, Index first, Index count, Index column,
              const Ending& ending) {
    const Matrix added = bias.item(item).matrix;
    for (Index row = 0; added.data && !added.column_step && row < count; ++row) {
      const float shift = Numbers{added.data, added.type}.get(first + row, 1)[0] / m_.unit;
      for (Index i = 0; i < kStrip; ++i) sums[row * kStrip + i] += shift;
    }
    if (m_.splits() && !all_finite(sums, count * kStrip)) is_finite = false;
    const Index width = std::min(kStrip, columns - column);
    if (!result.is_plain()) {
      return result.item(item).scatter(first, column, count, width,
                                       [=, unit = m_.unit](Index i, Index j, Index lanes) {
                                         return load(sums + i * kStrip + j, lanes) * unit;
                                       });
    }
    for (Index row = 0, run; row < count; row += run) {  // of rows that are neighbours
      const Index* picks = ending.to.from(row, 0).picks;
      for (run = picks ? 1 : count; row + run < count && picks[run] == picks[0] + run;) ++run;
      m_.store_tile(sums + row * kStrip, run, width,
                    {ending.to.from(row, 0).unpicked(), ending.bias});
    }
  }

  const Multiplier& m_;
  bool left_in_place_, right_in_place_;
  Index block_rows_, block_columns_, block_depth_;
  Index width_;  // of a piece
  Index pieces_, per_task_;
  bool by_rows_, tapers_;  // how a piece is claimed
  std::vector<std::atomic<Index>> claimed_;
};

// Says whether all the sums are finite.
bool run_together(Call& call, std::deque<Blocks>& parts) {
  Index each = 0;
  for (const Blocks& part : parts) each = std::max(each, part.tasks());
  const Index tasks = parts.size() * each;
  std::atomic<Index> started = 0;
  call.parallel(tasks, [&](Index i) {
    ++started;
    parts[i / each].run(i % each, [&] { return started == tasks; });
    if (started < tasks || parts.size() == 1) return;
    for (Blocks& part : parts) part.help();
  });
  return std::all_of(parts.begin(), parts.end(),
                     [](const Blocks& x) -> bool { return x.is_finite; });
}

// A deep product is cut along its depth, so that no two tasks pack the same numbers. That changes
// the order of its sums, and so depends on its sizes alone.
Index count_slices(const Multiplication& m) {
  const bool has_column = m.bias.matrix.data && !m.bias.matrix.column_step;
  if (m.batch > 1 || !m.result.is_plain() || has_column) return 1;
  // The slices' sums stay a small part of what is read, and a smaller one of a quicker product.
  const Index read = m.depth * (m.rows + m.columns), each = m.rows * m.columns * (m.rounds ? 8 : 4);
  Index slices = 1;
  while (2 * slices <= std::min({read / each, m.depth / kLeastSlice, kMostSlices})) slices *= 2;
  return slices;
}

// Adds up the slices' results, and the bias.
void join(Call& call, const Multiplication& m, const float* parts, Index slices) {
  const Numbers bias{m.bias.matrix.data, m.bias.matrix.type};
  call.in_ranges(m.rows, slices * m.columns, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Numbers to{m.result.matrix.from(row, 0).unpicked().data, m.result.matrix.type};
      each_vector(m.columns, [&](Index j, Index left) {
        Floats sum{};
        for (Index i = 0; i < slices; ++i)
          sum += load(parts + (i * m.rows + row) * m.columns + j, left);
        to.put(j, bias.data ? sum + bias.get(j, left) : sum, left);
      });
    }
  });
}

bool in_slices(Call& call, const Multiplication& whole, const Multiplier& m, Index slices) {
  const Index size = whole.rows * whole.columns;
  const Index length = round_up(ceil_div(whole.depth, slices), 2 * kLanes);
  const Scratch sums(slices * size);
  std::deque<Blocks> parts;
  for (Index k = 0; k < whole.depth; k += length) {
    const Matrix to{sums.data() + k / length * size, Type::kFloat, whole.columns, 1};
    const Multiplication part{1,
                              whole.rows,
                              whole.columns,
                              std::min(length, whole.depth - k),
                              whole.rounds,
                              whole.a.from(0, k),
                              whole.b.from(k, 0),
                              to,
                              {},
                              k ? Multiplication::Term{} : whole.term};
    parts.emplace_back(part, m, call.threads(), slices);
  }
  const bool is_finite = run_together(call, parts);
  join(call, whole, sums.data(), parts.size());
  return is_finite;
}

}  // namespace

void Multiplication::run(Call& call) const {
  const bool is_large = std::min({rows, columns, depth}) >= 24;
  Multiplier::choose(rounds, is_large, [&](const Multiplier& m) -> bool {
    if (const Index slices = count_slices(*this); slices > 1)
      return in_slices(call, *this, m, slices);
    std::deque<Blocks> whole;
    whole.emplace_back(*this, m, call.threads(), 1);
    return run_together(call, whole);
  });
}

}  // namespace tilegrad
