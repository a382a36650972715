// One step of an optimiser on the weights inside a mask. The arithmetic follows torch.optim's.
#pragma once

#include "core/table.h"

namespace srdw {

// Goes with a span whose data is a parameter, and whose count is the size of that parameter's mask.
struct Slot {
  const int64_t* offsets;  // of the masked weights, in elements; null if they are consecutive
  void* states[2];         // arrays of F::Real, one value for each masked weight
  int64_t* step;
  // Each step first fills in the rest, on the device, so that a captured graph stays current.
  const char* gradient;  // null to skip the parameter
  int64_t packed;        // whether the gradient is laid out like a state array, not like the parameter
  double unscale, lr, first_factor, second_factor;
};

// By squaring, because pow() rounds differently on each back end.
SRDW_INLINE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

// A rule's begin() counts the step and sets the slot's factors. Its Update then serves each of the slot's weights.
struct Adam {
  static constexpr int kStates = 2;
  double beta1, beta2, eps, weight_decay;

  SRDW_INLINE void begin(Slot& slot) const {
    const int64_t step = ++*slot.step;
    slot.first_factor = slot.lr / (1 - power(beta1, step));
    slot.second_factor = 1 / sqrt(1 - power(beta2, step));
  }

  template <class Real>
  struct Update {
    Real decay, rate1, beta2, rate2, eps, step_size, correction;

    SRDW_INLINE Update(const Adam& rule, const Slot& slot)
        : decay(1 - slot.lr * rule.weight_decay),
          rate1(1 - rule.beta1),
          beta2(rule.beta2),
          rate2(1 - rule.beta2),
          eps(rule.eps),
          step_size(slot.first_factor),
          correction(slot.second_factor) {}

    SRDW_INLINE Real operator()(Real weight, Real gradient, Real& mean, Real& square) const {
      mean += rate1 * (gradient - mean);
      square = square * beta2 + rate2 * gradient * gradient;
      return weight * decay - step_size * mean / (square_root(square) * correction + eps);
    }
  };
};

template <bool kMomentum>
struct Sgd {
  static constexpr int kStates = kMomentum;
  double momentum, dampening, weight_decay;
  bool nesterov;

  // The first step with momentum takes the gradient undamped.
  SRDW_INLINE void begin(Slot& slot) const {
    if (kMomentum) slot.first_factor = ++*slot.step == 1 ? 1 : 1 - dampening;
  }

  template <class Real>
  struct Update {
    Real lr, weight_decay, momentum, share;
    bool nesterov;

    SRDW_INLINE Update(const Sgd& rule, const Slot& slot)
        : lr(slot.lr),
          weight_decay(rule.weight_decay),
          momentum(rule.momentum),
          share(slot.first_factor),
          nesterov(rule.nesterov) {}

    SRDW_INLINE Real operator()(Real weight, Real gradient, Real& velocity, Real&) const {
      gradient += weight_decay != 0 ? weight_decay * weight : 0;
      if (!kMomentum) return weight - lr * gradient;
      velocity = velocity * momentum + share * gradient;
      return weight - lr * (nesterov ? gradient + momentum * velocity : velocity);
    }
  };
};

// What all rules share. Each pointer may be null.
struct StepSettings {
  Slot* slots;
  double lr;
  const double* lr_tensor;  // replaces lr
  const float* grad_scale;  // these two come from torch.amp.GradScaler
  const float* found_inf;
  bool maximize;
};

template <class Rule>
struct MaskedStep {
  StepSettings settings;
  Rule rule;
  // In host memory, one for each span: the gradient's address, negated if it is packed, or 0 if there is none.
  const int64_t* gradients;

  SRDW_INLINE void begin(int64_t owner, int64_t gradient) const {
    Slot& slot = settings.slots[owner];
    if (settings.found_inf && *settings.found_inf != 0) gradient = 0;
    slot.packed = gradient < 0;
    slot.gradient = reinterpret_cast<const char*>(gradient < 0 ? -gradient : gradient);
    if (!gradient) return;
    slot.unscale = (settings.maximize ? -1.0 : 1.0) / (settings.grad_scale ? *settings.grad_scale : 1.0f);
    slot.lr = settings.lr_tensor ? *settings.lr_tensor : settings.lr;
    rule.begin(slot);
  }
};

// A slot as one tile sees it. Indices count masked weights from the tile's start.
template <class F, class Rule>
struct MaskedTile {
  using Real = typename F::Real;
  typename Rule::template Update<Real> update;
  Real unscale;
  char* weights;
  const char* gradients;
  const int64_t* offsets;
  Real* states[2];
  int64_t start;
  bool packed;

  SRDW_INLINE MaskedTile(const Rule& rule, const Slot& slot, const Tile& tile)
      : update(rule, slot),
        unscale(slot.unscale),
        weights(tile.span->data),
        gradients(slot.gradient),
        offsets(slot.offsets),
        states{static_cast<Real*>(slot.states[0]), static_cast<Real*>(slot.states[1])},
        start(tile.start),
        packed(slot.packed) {}

  SRDW_INLINE int64_t offset(int64_t i) const { return offsets ? offsets[start + i] : start + i; }
  SRDW_INLINE Real packed_gradient(int64_t i) const { return reinterpret_cast<const Real*>(gradients)[start + i]; }

  template <int kState>
  SRDW_INLINE Real load(int64_t i) const {
    return kState < Rule::kStates ? states[kState][start + i] : 0;
  }

  // Stores the new states and returns the new weight.
  SRDW_INLINE typename F::Word step(int64_t i, typename F::Word weight, Real gradient, Real first, Real second) const {
    const Real updated = update(value_of<F>(weight), gradient * unscale, first, second);
    if (Rule::kStates > 0) states[0][start + i] = first;
    if (Rule::kStates > 1) states[1][start + i] = second;
    return pattern_of<F>(updated);
  }
};

}  // namespace srdw
