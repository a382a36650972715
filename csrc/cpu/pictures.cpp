#include "core/pictures.h"

#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {
namespace {

constexpr int kReach = 2;  // of the blur
constexpr int kTaps = 2 * kReach + 1;

Launch sized_for(const Launch& launch, const Pictures& pictures) {
  return sized(launch, pictures.count * pictures.height * pictures.width, 1 << 18);
}

// Red, green and blue of a stretch of a row, about the middle grey so that float32 loses little.
struct Colours {
  alignas(64) float planes[3][kFoldWindow];

  SRDW_INLINE Colours(const uint8_t* __restrict pixels, int count) {
    for (int x = 0; x < count; ++x) SRDW_UNROLL
    for (int c = 0; c < 3; ++c) planes[c][x] = float(pixels[3 * x + c] - 128);
  }
  SRDW_INLINE float mixed(const float* mix, int x) const {
    return mix[0] * planes[0][x] + mix[1] * planes[1][x] + mix[2] * planes[2][x];
  }
};

SRDW_INLINE int taps_inside(int at, int size) { return smaller(at, kReach) + smaller(size - 1 - at, kReach) + 1; }

// The last kTaps rows of a plane. Rows and columns outside it are 0.
struct Rows {
  alignas(64) float rows[kTaps][kFoldWindow] = {};

  SRDW_INLINE float* operator[](int y) { return rows[(y + kTaps) % kTaps]; }

  // Calls visit(x, the sum of the square around x in the middle row).
  template <class Visit>
  SRDW_INLINE void box_sums(int width, Visit visit) const {
    alignas(64) float padded[16 + kFoldWindow + kReach];
    float* columns = padded + 16;
    columns[-2] = columns[-1] = columns[width] = columns[width + 1] = 0;
#pragma omp simd
    for (int x = 0; x < width; ++x) columns[x] = (rows[0][x] + rows[1][x]) + (rows[2][x] + rows[3][x]) + rows[4][x];
#pragma omp simd
    for (int x = 0; x < width; ++x)
      visit(x, (columns[x - 2] + columns[x - 1]) + (columns[x] + columns[x + 1]) + columns[x + 2]);
  }
};

// One channel of one window, a row at a time. The detail lags kReach rows behind the input, and its weight as many
// again.
class Folder {
 public:
  Folder(int height, int width) : height_(height), width_(width) {
    for (int x = 0; x < width; ++x) shares_[x] = 1.0f / float(taps_inside(x, width));
  }

  SRDW_INLINE void add(int y, const Colours& colours, const float* mix, float calm, int side, float* weighted_sums,
                       float* weight_sums) {
    float* value = values_[y];
    const float own[3] = {mix[0], mix[1], mix[2]};
#pragma omp simd
    for (int x = 0; x < width_; ++x) value[x] = y < height_ ? colours.mixed(own, x) : 0;
    if ((y -= kReach) < 0) return;
    float *detail = details_[y], *power = powers_[y];
    if (y < height_) {
      const float share = 1.0f / float(taps_inside(y, height_)), *middle = values_[y];
      values_.box_sums(width_, [&](int x, float sum) SRDW_LAMBDA {
        detail[x] = middle[x] - sum * (shares_[x] * share), power[x] = detail[x] * detail[x];
      });
    } else {
      memset(power, 0, width_ * sizeof *power);
    }
    if ((y -= kReach) < 0) return;
    const float share = 1.0f / float(taps_inside(y, height_)), *middle = details_[y];
    alignas(64) float weights[kFoldWindow + kRepeat];
    powers_.box_sums(width_,
                     [&](int x, float sum) SRDW_LAMBDA { weights[x] = 1.0f / (sum * (shares_[x] * share) + calm); });
    memset(weights + width_, 0, kRepeat * sizeof *weights);
    const int row = (y & (side - 1)) * side;
    for (int x = 0; x < width_; x += kRepeat) {
      float *weighted = weighted_sums + row + (x & (side - 1)), *total = weight_sums + row + (x & (side - 1));
#pragma omp simd
      for (int i = 0; i < kRepeat; ++i) weighted[i] += middle[x + i] * weights[x + i], total[i] += weights[x + i];
    }
  }

 private:
  Rows values_, details_, powers_;
  alignas(64) float shares_[kFoldWindow];
  const int height_, width_;
};

}  // namespace

template <>
void run(const Launch& launch, const SumRepeats& op) {
  const Pictures& in = op.pictures;
  const int64_t down = in.down(kFoldWindow), across = in.across(kFoldWindow);
  in_parallel(sized_for(launch, in), in.count * down * across, 1, [&](int64_t window, int64_t) {
    const int64_t top = window / across % down * kFoldWindow, left = window % across * kFoldWindow;
    const int height = int(smaller<int64_t>(kFoldWindow, in.height - top)),
              width = int(smaller<int64_t>(kFoldWindow, in.width - left));
    Folder folders[3] = {{height, width}, {height, width}, {height, width}};
    const int plane = op.side * op.side;
    float* sums = op.sums + window * 2 * op.channels * plane;
    memset(sums, 0, 2 * op.channels * plane * sizeof *sums);
    for (int y = 0; y < height + 2 * kReach; ++y) {
      const uint8_t* row = in.pixels + in.offset(window / across / down, top + smaller(y, height - 1)) + 3 * left;
      for (int at = 0; at < 3 * width; at += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(row) + 6 * in.width + at));
      const Colours colours(row, width);
      for (int c = 0; c < op.channels; ++c)
        folders[c].add(y, colours, op.mix + 3 * c, op.calm, op.side, sums + c * plane,
                       sums + (op.channels + c) * plane);
    }
  });
}

template <>
void run(const Launch& launch, const CellVariances& op) {
  constexpr int kHalf = kCell / 2;
  const Pictures& in = op.pictures;
  const int64_t down = in.down(kCell), across = in.across(kCell);
  const float mix[3] = {op.mix[0], op.mix[1], op.mix[2]};
  in_parallel(sized_for(launch, in), in.count * down, 1, [&](int64_t band, int64_t) {
    const int64_t top = band % down * kCell;
    const int height = int(smaller<int64_t>(kCell, in.height - top)), halves = (height + kHalf - 1) / kHalf;
    for (int64_t left = 0; left < in.width; left += kFoldWindow) {
      const int width = int(smaller<int64_t>(kFoldWindow, in.width - left));
      alignas(64) float variances[kFoldWindow / kHalf] = {};
      for (int half = 0; half < halves; ++half) {
        const int rows = smaller(kHalf, height - half * kHalf);
        alignas(64) float sums[kFoldWindow] = {}, squares[kFoldWindow] = {};
        for (int y = 0; y < rows; ++y) {
          const Colours colours(in.pixels + in.offset(band / down, top + half * kHalf + y) + 3 * left, width);
#pragma omp simd
          for (int x = 0; x < width; ++x)
            sums[x] += colours.mixed(mix, x), squares[x] += colours.mixed(mix, x) * colours.mixed(mix, x);
        }
#pragma omp simd
        for (int quarter = 0; quarter < kFoldWindow / kHalf; ++quarter) {
          const int x = quarter * kHalf;
          const float share = 1.0f / float(rows * larger(1, smaller(kHalf, width - x)));
          const float mean = (sums[x] + sums[x + 1] + sums[x + 2] + sums[x + 3]) * share;
          variances[quarter] += (squares[x] + squares[x + 1] + squares[x + 2] + squares[x + 3]) * share - mean * mean;
        }
      }
      for (int x = 0; x < width; x += kCell)
        op.variances[band * across + (left + x) / kCell] =
            (variances[x / kHalf] + variances[x / kHalf + 1]) / float(halves * (width - x > kHalf ? 2 : 1));
    }
  });
}

template <>
void run(const Launch& launch, const AddRepeats& op) {
  constexpr int kValues = 3 * kRepeat, kNear = kRepeat / kCell + 2;
  const Pictures& in = op.pictures;
  const int64_t down = in.down(kCell), across = in.across(kCell);
  // How much each of the cells near a repeat counts for each of its values.
  alignas(64) float shares[kNear][kValues];
  for (int near = 0; near < kNear; ++near)
    for (int i = 0; i < kValues; ++i)
      shares[near][i] = larger(0.0f, 1 - fabsf((float(i / 3) + 0.5f) / kCell + 0.5f - float(near)));
  in_parallel(sized_for(launch, in), in.count * in.height, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t picture = row / in.height, y = row % in.height, below = (y + kCell / 2) / kCell;
      const float* upper = op.gains + (picture * down + larger<int64_t>(below - 1, 0)) * across;
      const float* lower = op.gains + (picture * down + smaller(below, down - 1)) * across;
      const float* tile_row = op.tiles + (picture * op.side + y % op.side) * op.side * 3;
      const float way = (float((y + kCell / 2) % kCell) + 0.5f) / kCell;
      const auto gain = [&](int64_t cell) SRDW_LAMBDA {
        cell = larger<int64_t>(0, smaller(cell, across - 1));
        return upper[cell] + (lower[cell] - upper[cell]) * way;
      };
      for (int64_t left = 0; left < in.width; left += kFoldWindow) {
        const int width = int(smaller<int64_t>(kFoldWindow, in.width - left));
        alignas(64) float gains[kFoldWindow / kCell + 2], changes[3 * kFoldWindow];
        for (int cell = 0; cell < kFoldWindow / kCell + 2; ++cell) gains[cell] = gain(left / kCell + cell - 1);
        for (int x = 0, column = int(left % op.side); x < width; x += kRepeat) {
          const float *own = gains + x / kCell, *tile = tile_row + 3 * column;
          if ((column += kRepeat) == op.side) column = 0;
#pragma omp simd
          for (int i = 0; i < kValues; ++i)
            changes[3 * x + i] = tile[i] * ((own[0] * shares[0][i] + own[1] * shares[1][i]) +
                                            (own[2] * shares[2][i] + own[3] * shares[3][i]));
        }
        const uint8_t* from = in.pixels + in.offset(picture, y) + 3 * left;
        uint8_t* to = op.marked + (from - in.pixels);
#pragma omp simd
        for (int i = 0; i < 3 * width; ++i) {
          const float raised = changes[i] + float(from[i]) + 0.5f, positive = raised > 0 ? raised : 0;
          to[i] = uint8_t(int32_t(positive < 255 ? positive : 255));
        }
      }
    }
  });
}

}  // namespace srdw::SRDW_BACKEND
